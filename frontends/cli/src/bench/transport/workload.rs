//! So many tensors of so many bytes.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

const UNITS: [(&str, usize); 4] = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)];

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Workload {
    pub(super) count: usize,
    pub(super) bytes: usize,
}

impl Workload {
    pub(super) fn total(self) -> usize {
        self.count * self.bytes
    }
}

impl FromStr for Workload {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (count, size) = text.split_once('x')?;
            let (size, unit) = UNITS
                .iter()
                .find_map(|(name, unit)| Some((size.strip_suffix(name)?, *unit)))
                .unwrap_or((size, 1));
            Some(Self {
                count: count.parse().ok()?,
                bytes: size.parse::<usize>().ok()?.checked_mul(unit)?,
            })
        };
        let workload = parse().context("give COUNTxSIZE, such as 9216x32KiB")?;
        let total = workload.count.checked_mul(workload.bytes);
        ensure!(
            total.is_some_and(|total| (1..=1 << 40).contains(&total)),
            "give from 1 byte to 1 TiB in all"
        );
        Ok(workload)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, unit) = UNITS
            .into_iter()
            .find(|(_, unit)| self.bytes.is_multiple_of(*unit))
            .unwrap_or(UNITS[3]);
        write!(f, "{}x{}{name}", self.count, self.bytes / unit)
    }
}
