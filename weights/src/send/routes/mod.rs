//! The ways in which a slot gets from a trainer to a worker.
//!
//! Each has an [`Outlet`] in the trainer and an [`Inlet`] in the worker. The worker asks for a route
//! by an [`Opening`], and the trainer answers with what the worker needs to reach it.

mod ipc;
mod pair;
mod ring;
mod store;

use std::ffi::CString;
use std::fmt;
use std::ops::AddAssign;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::str::FromStr;
use std::time::Duration;

use ascend_tensor::{Device, PhysicalId, Tensor};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
pub(super) use store::{Buckets, SMALLEST_BUCKET};
use uuid::Uuid;
use yr_transport::Handle;

use super::Means;
use crate::packer::ALIGNMENT;
use crate::{Error, ErrorKind, Result, invalid};

/// Four of these stay in the cache between the trainer's write and the worker's read.
const CACHED_SLOT: usize = 1 << 20;
/// Beyond this, a device's or the store's cost for each slot no longer shows.
const LARGE_SLOT: usize = 16 << 20;
/// What all the slots of a process take, outside the store.
const WINDOW: usize = 128 << 20;

/// A way from a trainer to a worker. They are listed from the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Route {
    /// From NPU to NPU within a host, by device IPC.
    Ipc,
    /// From NPU to NPU, by an HCCL communicator of the two.
    Hccl,
    /// Within a host, by a small ring in shared memory.
    Ring,
    /// Through the store.
    Store,
}

/// How many bytes have taken each [`Route`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct RouteBytes {
    pub ipc: u64,
    pub hccl: u64,
    pub ring: u64,
    pub store: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Opening {
    pub(super) route: Route,
    /// The trainer may choose smaller slots.
    pub(super) most_bytes: usize,
    /// The communicator that the worker has with this trainer.
    pair: Option<Uuid>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Opened {
    pub(super) slot_bytes: usize,
    access: Access,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Access {
    /// The physical id of the trainer's NPU, and the export's key.
    Ipc(u32, CString),
    /// The communicator's id, and for a new one its root info.
    Hccl(Uuid, Option<Vec<u8>>),
    /// The ring's id. Its file comes with the message.
    Ring(Uuid),
    Store,
}

/// Fills a slot's memory from the trainer's tensors, or the worker's tensors from that.
type Pack<'a> = &'a dyn Fn(&mut Tensor) -> Result<()>;
type Unpack<'a> = &'a dyn Fn(&Tensor) -> Result<()>;

pub(super) trait Outlet {
    /// What goes with the answer to the opening.
    fn file(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Makes the slot of this number and size ready for the worker.
    fn fill(&mut self, number: usize, bytes: usize, pack: Pack) -> Result<Option<Handle>>;

    /// Does what the worker must join in, and so can only follow each answer.
    fn after_answer(&mut self) -> Result<()> {
        Ok(())
    }
}

pub(super) trait Inlet {
    /// Takes a slot that the trainer has filled.
    fn take(&mut self, number: usize, bytes: usize, at: Option<Handle>, then: Unpack)
    -> Result<()>;
}

/// What the routes keep for one peer from call to call.
#[derive(Debug, Default)]
pub(super) struct Kept {
    ring: Option<ring::Ring>,
    pair: Option<pair::Pair>,
    /// A trainer's exported slots.
    exported: Vec<Tensor>,
}

/// What the routes of one call share.
#[derive(Debug)]
pub(super) struct Routes<'a> {
    means: Means<'a>,
    pub(super) device: Option<Device>,
    sides: Sides,
    silence: Duration,
    /// Held while a communicator is made. See [`pair`].
    pairing: Mutex<()>,
    buckets: Buckets,
}

/// How many ranks a call has on this process's side, and on the other.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sides {
    pub(super) own: usize,
    pub(super) other: usize,
}

impl Sides {
    fn larger(self) -> usize {
        self.own.max(self.other)
    }
}

impl Route {
    pub(super) const ALL: [Self; 4] = [Self::Ipc, Self::Hccl, Self::Ring, Self::Store];

    /// How many slots a worker asks for ahead.
    pub(super) fn depth(self) -> usize {
        if self == Self::Ring { 4 } else { 2 }
    }

    /// Whether it can join two processes with the NPUs of these physical ids.
    pub(super) fn can_join(self, npus: [Option<u32>; 2], is_local: bool) -> bool {
        let have_npus = npus.iter().all(Option::is_some);
        match self {
            Self::Ipc => have_npus && is_local,
            Self::Hccl => have_npus && !(is_local && npus[0] == npus[1]),
            Self::Ring => is_local,
            Self::Store => true,
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Route {
    type Err = Error;

    /// Takes its name in lower case.
    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|route| route.to_string() == name);
        found.ok_or_else(|| {
            invalid(format!("there is no route {name:?}. Give ipc, hccl, ring or store"))
        })
    }
}

impl RouteBytes {
    pub(super) fn add(&mut self, route: Route, bytes: usize) {
        *match route {
            Route::Ipc => &mut self.ipc,
            Route::Hccl => &mut self.hccl,
            Route::Ring => &mut self.ring,
            Route::Store => &mut self.store,
        } += bytes as u64;
    }
}

impl AddAssign for RouteBytes {
    fn add_assign(&mut self, Self { ipc, hccl, ring, store }: Self) {
        (self.ipc, self.hccl) = (self.ipc + ipc, self.hccl + hccl);
        (self.ring, self.store) = (self.ring + ring, self.store + store);
    }
}

impl Kept {
    /// After a lane has failed, the two may be out of step, so their communicator goes. The worker
    /// may also be copying still, and would fault if the export were closed.
    pub(super) fn end_call(&mut self, has_succeeded: bool) {
        match has_succeeded {
            true => self.exported.clear(),
            false => self.pair = None,
        }
    }
}

impl<'a> Routes<'a> {
    pub(super) fn new(
        means: Means<'a>,
        device: Option<Device>,
        sides: Sides,
        silence: Duration,
    ) -> Self {
        let (pairing, buckets) = Default::default();
        Self { means, device, sides, silence, pairing, buckets }
    }

    /// Those that a trainer offers, from the best.
    pub(super) fn offered(&self, avoided: &[Route]) -> Vec<Route> {
        let has_too_many =
            self.sides.larger() > pair::MOST_PEERS && self.means.hccl_device.is_none();
        let is_fit =
            |route: &Route| !(avoided.contains(route) || *route == Route::Hccl && has_too_many);
        Route::ALL.into_iter().filter(is_fit).collect()
    }

    /// A worker's request for a route. Keep the guard until [`inlet`](Self::inlet) has returned.
    pub(super) fn opening(
        &self,
        route: Route,
        kept: &Kept,
        has_npu_side: bool,
    ) -> Result<(Opening, Option<MutexGuard<'_, ()>>)> {
        let share = WINDOW / self.sides.larger() / route.depth();
        let most_bytes = match route {
            Route::Ring if !has_npu_side => share.min(CACHED_SLOT),
            Route::Store => store::bucket_bytes(&(self.means.store)()?, self.sides),
            _ => share.min(LARGE_SLOT),
        };
        let pair = kept.pair.as_ref().map(|pair| pair.id);
        let turn = (route == Route::Hccl).then(|| pair::take_turn(self)).transpose()?;
        Ok((Opening { route, most_bytes, pair }, turn))
    }

    /// A trainer's end, for the order of this hash. `is_wanted` says whether the worker still waits.
    pub(super) fn outlet<'k>(
        &'k self,
        Opening { route, most_bytes, pair }: Opening,
        kept: &'k mut Kept,
        order: u64,
        is_wanted: impl Fn() -> bool,
    ) -> Result<(Opened, Box<dyn Outlet + 'k>)> {
        let mut slot_bytes = most_bytes.clamp(ALIGNMENT, LARGE_SLOT) / ALIGNMENT * ALIGNMENT;
        let (access, outlet): (_, Box<dyn Outlet>) = match route {
            Route::Ipc => ipc::outlet(self.npu()?, slot_bytes, &mut kept.exported)?,
            Route::Hccl => pair::outlet(self, slot_bytes, pair, &mut kept.pair, is_wanted)?,
            Route::Ring => ring::outlet(slot_bytes, &mut kept.ring)?,
            Route::Store => {
                let client = (self.means.store)()?;
                slot_bytes = slot_bytes.min(store::bucket_bytes(&client, self.sides));
                (Access::Store, store::outlet(client, &self.buckets, (order, slot_bytes)))
            }
        };
        Ok((Opened { slot_bytes, access }, outlet))
    }

    /// A worker's end. `file` is what came with the answer.
    pub(super) fn inlet<'k>(
        &self,
        Opened { slot_bytes, access }: Opened,
        file: Option<OwnedFd>,
        kept: &'k mut Kept,
    ) -> Result<Box<dyn Inlet + 'k>> {
        match access {
            Access::Ipc(npu, key) => ipc::inlet(self.npu()?, slot_bytes, (PhysicalId(npu), &key)),
            Access::Hccl(id, root) => pair::inlet(self, slot_bytes, id, root, &mut kept.pair),
            Access::Ring(id) => ring::inlet(slot_bytes, id, file, &mut kept.ring),
            Access::Store => Ok(Box::new((self.means.store)()?)),
        }
    }

    fn npu(&self) -> Result<Device> {
        self.device.ok_or_else(|| ErrorKind::Device.because("this process has no tensor on an NPU"))
    }
}
