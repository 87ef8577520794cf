//! What the transport must achieve, and the table of all targets.

use std::fmt;

use anyhow::Result;

use super::chart::{Bar, Panel};
use super::lab::{Lab, Mode, Peer, Workload};
use super::sync;

const MANY: Workload = Workload(9216, 32 << 10);
const LARGE: Workload = Workload(1, 256 << 20);
const HUGE: Workload = Workload(1, 10 * LARGE.1);
const TINY: Workload = Workload(1, 4 << 10);
const MIB: f64 = (1 << 20) as f64;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Row {
    /// 9216 x 32 KiB
    Many,
    /// 1 x 256 MiB
    Large,
    /// 1 x 4 KiB
    Tiny,
    /// Tensors that are written inside the store
    InPlace,
    /// The first transfer after start-up
    First,
    /// Between two network namespaces, with a worker in each
    TwoHosts,
    /// Ten times the tensors, and ten times the bytes
    Scaling,
    /// Memory beyond the store
    Memory,
    /// What four readers cost the sender
    Readers,
    /// A model from two FSDP2 trainers to tensor-parallel workers
    Sync,
    /// The plan for 50,000 tensors from 256 trainers to 128 workers
    Planning,
}

#[derive(Clone, Copy)]
pub(super) enum Figure {
    Seconds(f64),
    Bytes(f64),
}

/// A target: `ours` may be at most `limit` times the yardstick.
pub(super) struct Check {
    case: String,
    ours: Figure,
    limit: f64,
    yardstick: (String, Figure),
}

impl Row {
    pub(super) fn shared_with_peers(self) -> Option<Workload> {
        match self {
            Self::Many => Some(MANY),
            Self::Large => Some(LARGE),
            Self::Tiny => Some(TINY),
            _ => None,
        }
    }

    pub(super) fn checks(self, lab: &mut Lab, sync: &sync::Case) -> Result<Vec<Check>> {
        use Figure::{Bytes, Seconds};

        let mut checks = Vec::new();
        let mut check = |case: String, ours, limit, name: &str, yardstick| {
            checks.push(Check::new(case, ours, limit, name, yardstick));
        };
        match self {
            Self::Sync => return sync.checks(&lab.program),
            Self::Planning => return sync::planning_checks(),
            Self::Many => {
                let ours = lab.ours(MANY, Mode::Default)?;
                let memcpy = Seconds(ours.memcpy_s);
                check(MANY.to_string(), Seconds(ours.median_s), 1.1, "memcpy", memcpy);
            }
            Self::Large => {
                let ours = lab.ours(LARGE, Mode::Default)?;
                let (time, numpy) =
                    (Seconds(ours.median_s), lab.peer(Peer::Numpy, LARGE, Mode::Default)?);
                check(LARGE.to_string(), time, 0.95, "memcpy", Seconds(ours.memcpy_s));
                check(LARGE.to_string(), time, 1.0, "Ray with numpy", Seconds(numpy));
            }
            Self::Tiny => {
                let time = Seconds(lab.ours(TINY, Mode::Default)?.median_s);
                let numpy = Seconds(lab.peer(Peer::Numpy, TINY, Mode::Default)?);
                check(TINY.to_string(), time, 0.35, "Ray with numpy", numpy);
            }
            Self::InPlace => {
                for workload in [MANY, LARGE] {
                    let ours = lab.ours(workload, Mode::InPlace)?;
                    let case = format!("{workload}, in place");
                    check(case, Seconds(ours.median_s), 0.33, "memcpy", Seconds(ours.memcpy_s));
                }
            }
            Self::First => {
                for workload in [MANY, LARGE, HUGE] {
                    let ours = lab.ours(workload, Mode::Default)?;
                    let case = format!("{workload}, first transfer");
                    check(case, Seconds(ours.first_s), 2.5, "memcpy", Seconds(ours.memcpy_s));
                }
            }
            Self::TwoHosts => {
                let ours = lab.ours(MANY, Mode::TwoHosts)?;
                let (time, tcp) = (Seconds(ours.median_s), Seconds(ours.tcp_s.unwrap_or(f64::NAN)));
                check(format!("{MANY}, two hosts"), time, 1.5, "one TCP stream", tcp);
                let upstream = Seconds(lab.peer(Peer::Upstream, MANY, Mode::TwoHosts)?);
                check(format!("{MANY}, two hosts"), time, 0.2, "Python ray-ascend", upstream);
            }
            Self::Scaling => {
                let more = (MANY, Workload(10 * MANY.0, MANY.1));
                for (base, tenfold) in [more, (LARGE, HUGE)] {
                    let mut time = |workload| lab.ours(workload, Mode::Default);
                    let [before, after] = [time(base)?, time(tenfold)?].map(|ours| ours.median_s);
                    let name = base.to_string();
                    check(tenfold.to_string(), Seconds(after), 12.0, &name, Seconds(before));
                }
            }
            Self::Memory => {
                for workload in [MANY, LARGE] {
                    let ours = lab.ours(workload, Mode::Default)?;
                    let allowed = Bytes(0.05 * workload.bytes() + 32.0 * MIB);
                    for (side, bytes) in
                        [("sender", ours.sender_extra_bytes), ("reader", ours.reader_extra_bytes)]
                    {
                        let case = format!("{workload}, {side}'s memory");
                        check(case, Bytes(bytes), 1.0, "5% of the payload + 32 MiB", allowed);
                    }
                }
            }
            Self::Readers => {
                let copied = Bytes(lab.ours(MANY, Mode::FourReaders)?.stored_bytes);
                let case = format!("{MANY}, sender's copy for four readers");
                check(case, copied, 1.0, "the payload", Bytes(MANY.bytes()));
            }
        }
        Ok(checks)
    }

    /// Every contestant's time, in the rows that have peers.
    pub(super) fn panel(self, lab: &mut Lab) -> Result<Option<Panel>> {
        let (workload, mode, place) = match (self, self.shared_with_peers()) {
            (Self::TwoHosts, _) => (MANY, Mode::TwoHosts, "between two hosts"),
            (_, Some(workload)) => (workload, Mode::Default, "on one host"),
            _ => return Ok(None),
        };
        let ours = lab.ours(workload, mode)?;
        let mut bars = vec![Bar { name: "ray-ascend for Rust", seconds: ours.median_s }];
        let mut peers = vec![(Peer::Upstream, "Python ray-ascend")];
        if mode == Mode::Default {
            peers.splice(..0, [(Peer::Numpy, "Ray with numpy"), (Peer::Torch, "Ray with torch")]);
        }
        for (peer, name) in peers {
            bars.push(Bar { name, seconds: lab.peer(peer, workload, mode)? });
        }
        if matches!(self, Self::Many | Self::Large) {
            bars.push(Bar { name: "memcpy", seconds: ours.memcpy_s });
        }
        Ok(Some(Panel { title: format!("{workload} {place}"), bars }))
    }
}

impl Check {
    pub(super) fn new(
        case: impl Into<String>,
        ours: Figure,
        limit: f64,
        name: &str,
        yardstick: Figure,
    ) -> Self {
        Self { case: case.into(), ours, limit, yardstick: (name.to_owned(), yardstick) }
    }

    fn ratio(&self) -> f64 {
        let value = |(Figure::Seconds(value) | Figure::Bytes(value))| value;
        value(self.ours) / value(self.yardstick.1)
    }

    pub(super) fn is_met(&self) -> bool {
        self.ratio() <= self.limit
    }
}

/// The checks, in Markdown.
pub(super) fn table(checks: &[Check]) -> String {
    let line = |check: &Check| {
        let Check { case, ours, limit, yardstick: (name, figure) } = check;
        let (ratio, verdict) = (check.ratio(), if check.is_met() { "met" } else { "**missed**" });
        let digits = if *limit < 0.2 { 3 } else { 2 };
        format!(
            "| {case} | {ours} | {name}: {figure} | {ratio:.digits$} | ≤ {limit} | {verdict} |\n"
        )
    };
    let head = "| Case | Ours | Beside | Ratio | Target | |\n|---|--:|---|--:|--:|---|\n";
    head.to_owned() + &checks.iter().map(line).collect::<String>()
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Seconds(seconds @ ..1e-5) => write!(f, "{:.0} ns", seconds * 1e9),
            Self::Seconds(seconds @ ..0.01) => write!(f, "{:.2} ms", seconds * 1e3),
            Self::Seconds(seconds @ ..0.1) => write!(f, "{:.1} ms", seconds * 1e3),
            Self::Seconds(seconds) => write!(f, "{:.0} ms", seconds * 1e3),
            Self::Bytes(bytes) => write!(f, "{:.1} MiB", bytes / MIB),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_met_up_to_its_limit_and_no_further() {
        let check = |seconds| Check {
            case: MANY.to_string(),
            ours: Figure::Seconds(seconds),
            limit: 1.5,
            yardstick: ("memcpy".to_owned(), Figure::Seconds(0.0625)),
        };
        let table = table(&[0.09375, 0.125, f64::NAN].map(check));
        let lines: Vec<_> = table.lines().skip(2).collect();
        assert_eq!(lines[0], "| 9216 × 32 KiB | 93.8 ms | memcpy: 62.5 ms | 1.50 | ≤ 1.5 | met |");
        assert!(lines[1..].iter().all(|line| line.ends_with("**missed** |")));
    }
}
