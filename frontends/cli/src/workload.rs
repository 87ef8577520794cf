//! What a timed transfer moves.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use ray_ascend::{DType, Tensor};
use serde::{Deserialize, Serialize};

/// A reader takes one byte in every this many, whatever the machine's page size.
pub const PAGE: usize = 4096;
const UNITS: [(&str, usize); 4] = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)];

/// So many tensors of so many bytes each.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Workload {
    /// The number of tensors.
    pub count: usize,
    /// The size of each.
    pub bytes: usize,
}

impl Workload {
    /// The size of all the tensors.
    pub fn total(self) -> usize {
        self.count * self.bytes
    }

    /// The tensors, each with an allocation of its own.
    pub fn tensors(self) -> Result<Vec<Tensor>> {
        (0..self.count).map(|_| Ok(Tensor::zeros(DType::U8, &[self.bytes])?)).collect()
    }
}

/// The byte that fills a tensor in a run, so that stale or missing data is noticed.
#[inline]
pub fn mark(run: usize, index: usize) -> u8 {
    1 + ((run + index) % 255) as u8
}

/// Fills each tensor with its [`mark`].
pub fn stamp(tensors: &mut [Tensor], run: usize) -> Result<()> {
    for (index, tensor) in tensors.iter_mut().enumerate() {
        tensor.as_bytes_mut()?.fill(mark(run, index));
    }
    Ok(())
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
