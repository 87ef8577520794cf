//! Which fast routes have been seen to work on each device of this process.
//!
//! Each route rests on a reading of the vendor's documents. So its first use tries it on a few bytes
//! of our own, and compares them. One that is refused or wrong stays off, and the next takes over.
//!
//! A task that faults can stop the device for good. Where an older machine would answer so, and not
//! by a refusal, its version decides and nothing is launched: see `registration` and `cast`.
//!
//! For the crates of this project. Not a stable API.

use std::fmt;
use std::time::Instant;

use parking_lot::Mutex;

use crate::{Device, Error, PhysicalId, Result, bulk, cast};

/// The size of a [`pattern`] that crosses between processes.
pub const SAMPLE_BYTES: usize = 256;

static VERDICTS: Mutex<Vec<(Device, FastRoute, Verdict)>> = Mutex::new(Vec::new());

/// A way to move bytes that another can replace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FastRoute {
    /// Copies straight to and from ordinary host memory.
    Registration,
    /// Many copies in one call.
    Batch,
    /// Many rows in one call, to or from the host.
    StridedWithHost,
    /// The same within the device.
    StridedWithin,
    /// Casts and transposes by an operator.
    Cast,
    /// Copies from what another process has exported on this NPU.
    Import(PhysicalId),
    /// Objects by the datasystem's HCCL links.
    ObjectsByHccl,
}

/// How a trial ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The bytes were right.
    Works,
    /// This machine lacks the route, for this reason.
    Refused(String),
    /// It reported success, with other bytes.
    Wrong,
}

impl Verdict {
    /// Compares what has arrived with what should have.
    pub fn of(arrived: &[u8], expected: &[u8]) -> Self {
        if arrived == expected { Self::Works } else { Self::Wrong }
    }

    /// Takes the route's own error. Lack of time or memory says nothing of it, and stays one.
    pub(crate) fn after(error: Error) -> Result<Self> {
        match error {
            Error::TimedOut { .. } | Error::OutOfMemory { .. } => Err(error),
            _ => Ok(Self::Refused(error.to_string())),
        }
    }

    /// Goes on to another part of the trial, if all has worked so far.
    pub(crate) fn and(self, next: impl FnOnce() -> Result<Self>) -> Result<Self> {
        if self == Self::Works { next() } else { Ok(self) }
    }
}

impl FastRoute {
    /// Those that a process can try alone, by [`Self::try_now`].
    pub const LOCAL: [Self; 5] =
        [Self::Registration, Self::Batch, Self::StridedWithHost, Self::StridedWithin, Self::Cast];

    /// What its trial has found, if there has been one.
    pub fn verdict(self, device: Device) -> Option<Verdict> {
        let verdicts = VERDICTS.lock();
        verdicts.iter().find(|one| (one.0, one.1) == (device, self)).map(|one| one.2.clone())
    }

    /// Whether a trial has turned it off.
    pub fn is_off(self, device: Device) -> bool {
        self.verdict(device).is_some_and(|verdict| verdict != Verdict::Works)
    }

    /// Keeps a verdict. Nothing turns a route back on.
    pub(crate) fn keep(self, device: Device, verdict: Verdict) {
        let mut verdicts = VERDICTS.lock();
        match verdicts.iter_mut().find(|one| (one.0, one.1) == (device, self)) {
            Some((.., kept @ Verdict::Works)) => *kept = verdict,
            Some(_) => (),
            None => verdicts.push((device, self, verdict)),
        }
    }

    /// Keeps a verdict, and says so if that turns the route off.
    pub fn judge(self, device: Device, verdict: Verdict) {
        self.keep(device, verdict.clone());
        if verdict != Verdict::Works {
            deadline::log::warn_once(&format!("{device} does without {self}"), verdict);
        }
    }

    /// Whether a [local](Self::LOCAL) route may be used, after its trial if that is still due.
    pub(crate) fn passes(self, device: Device, deadline: Option<Instant>) -> bool {
        matches!(self.try_by(device, deadline), Ok(Verdict::Works))
    }

    /// Has the trial of a [local](Self::LOCAL) route take place, unless it has.
    pub fn try_now(self, device: Device) -> Result<Verdict> {
        self.try_by(device, None)
    }

    /// Threads that come together each try, so that none waits beyond its deadline. A trial that
    /// ends in an error is repeated.
    fn try_by(self, device: Device, deadline: Option<Instant>) -> Result<Verdict> {
        if self.verdict(device).is_none() {
            let verdict = match self {
                Self::Cast => cast::trial::run(device)?,
                _ => bulk::trial::run(self, device, deadline)?,
            };
            self.judge(device, verdict);
        }
        Ok(self.verdict(device).unwrap_or(Verdict::Wrong))
    }
}

/// Bytes of which none is 0, and which don't repeat at any power of two.
pub fn pattern(bytes: usize) -> Vec<u8> {
    (0..bytes).map(|at| (at * 37 % 251) as u8 + 1).collect()
}

impl fmt::Display for FastRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Registration => "registered memory",
            Self::Batch => "batched copies",
            Self::StridedWithHost => "strided copies with the host",
            Self::StridedWithin => "strided copies within the device",
            Self::Cast => "casts by an operator",
            Self::Import(npu) => return write!(f, "IPC from NPU {npu}"),
            Self::ObjectsByHccl => "HCCL for objects",
        })
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Works => "it works",
            Self::Refused(reason) => reason,
            Self::Wrong => {
                "a trial gave wrong bytes. Report that, with `ray-ascend selftest`'s file"
            }
        })
    }
}
