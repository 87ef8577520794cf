//! An HCCL communicator of one trainer and one worker. A lost peer fails only its own.
//!
//! A device makes one communicator at a time, and waits in that for its peer. So that no circle of
//! such waits can form, the worker takes its process's turn before it asks, and the trainer takes its
//! own after that.

use std::time::Duration;

use ascend_tensor::trial::{SAMPLE_BYTES, Verdict, pattern};
use ascend_tensor::{DType, Tensor};
use hccl::{Communicator, Options, RootInfo};
use parking_lot::MutexGuard;
use uuid::Uuid;
use yr_transport::Handle;

use super::{Access, Inlet, Outlet, Pack, Routes, Unpack};
use crate::{Error, ErrorKind, Result};

/// Each communicator takes streams and memory that the model's own need too.
pub(super) const MOST_PEERS: usize = 64;
/// HCCL takes twice this for each communicator, where its default would be 400 MB.
const BUFFER_MB: u32 = 4;
const TIME_TO_JOIN: Duration = Duration::from_secs(120);
const TIME_FOR_A_SLOT: Duration = Duration::from_secs(30);
const TRAINER: usize = 0;
const WORKER: usize = 1;

#[derive(Debug)]
pub(super) struct Pair {
    pub(super) id: Uuid,
    communicator: Communicator,
}

/// One side's end for one call.
struct End<'k> {
    /// Empty while the two may be out of step, and for good once they are.
    kept: &'k mut Option<Pair>,
    slot: Tensor,
    timeout: Duration,
}

struct Sending<'k> {
    end: End<'k>,
    routes: &'k Routes<'k>,
    next: Option<Next<'k>>,
}

/// What a trainer does once it has answered.
enum Next<'k> {
    Join(Uuid, RootInfo, MutexGuard<'k, ()>),
    Send(usize),
}

pub(super) fn outlet<'k>(
    routes: &'k Routes,
    slot_bytes: usize,
    theirs: Option<Uuid>,
    kept: &'k mut Option<Pair>,
    is_wanted: impl Fn() -> bool,
) -> Result<(Access, Box<dyn Outlet + 'k>)> {
    kept.take_if(|pair| Some(pair.id) != theirs);
    let end = End::new(routes, slot_bytes, kept)?;
    let (access, next) = match end.kept {
        Some(pair) => (Access::Hccl(pair.id, None), None),
        None => {
            let (id, turn) = (Uuid::new_v4(), take_turn(routes)?);
            // HCCL can't stop waiting for a peer, and the device makes no other meanwhile.
            if !is_wanted() {
                return Err(failure("the worker has left"));
            }
            let root = RootInfo::generate(routes.npu()?).map_err(failure)?;
            (Access::Hccl(id, Some(root.as_bytes().into())), Some(Next::Join(id, root, turn)))
        }
    };
    Ok((access, Box::new(Sending { end, routes, next })))
}

pub(super) fn take_turn<'k>(routes: &'k Routes) -> Result<MutexGuard<'k, ()>> {
    let turn = routes.pairing.try_lock_until(deadline::after(routes.silence / 3));
    turn.ok_or_else(|| failure("the NPU is still making communicators with other peers"))
}

pub(super) fn inlet<'k>(
    routes: &Routes,
    slot_bytes: usize,
    id: Uuid,
    root: Option<Vec<u8>>,
    kept: &'k mut Option<Pair>,
) -> Result<Box<dyn Inlet + 'k>> {
    if let Some(root) = root {
        *kept = None;
        let root = RootInfo::from_bytes(&root).map_err(failure)?;
        *kept = Some(Pair::join(routes, id, &root, WORKER)?);
    }
    Ok(Box::new(End::new(routes, slot_bytes, kept)?))
}

impl Pair {
    fn join(routes: &Routes, id: Uuid, root: &RootInfo, rank: usize) -> Result<Self> {
        // Both sides work each size out from one order, so they can't disagree.
        let options = Options::new().name("weights").check(false).buffer_size_mb(BUFFER_MB);
        let options = options.timeout(TIME_TO_JOIN.min(routes.silence / 3));
        let (device, given) = (routes.npu()?, pattern(SAMPLE_BYTES));
        let joined = Communicator::from_root_info(device, root, rank, 2, &options);
        let (communicator, mut sample) =
            (joined.map_err(failure)?, device.zeros(DType::U8, &[SAMPLE_BYTES])?);
        // Each pair has links of its own, so each has a trial.
        let hasty = communicator.with_timeout(time_for_a_slot(routes));
        if rank == TRAINER {
            sample.write_bytes(&given)?;
            hasty.send(&sample, WORKER).map_err(failure)?;
        } else {
            hasty.recv(&mut sample, TRAINER).map_err(failure)?;
        }
        match Verdict::of(&sample.to_bytes()?, &given) {
            Verdict::Works => Ok(Self { id, communicator }),
            wrong => Err(failure(wrong)),
        }
    }
}

impl<'k> End<'k> {
    fn new(routes: &Routes, slot_bytes: usize, kept: &'k mut Option<Pair>) -> Result<Self> {
        let timeout = time_for_a_slot(routes);
        Ok(Self { kept, slot: routes.npu()?.empty(DType::U8, &[slot_bytes])?, timeout })
    }

    fn transfer(
        &mut self,
        bytes: usize,
        call: impl FnOnce(&Communicator, &mut Tensor) -> hccl::Result<()>,
    ) -> Result<()> {
        let pair = self.kept.take().ok_or_else(|| failure("the communicator has failed"))?;
        let communicator = pair.communicator.with_timeout(self.timeout);
        call(&communicator, &mut *self.slot.slice_mut(..bytes)?).map_err(failure)?;
        *self.kept = Some(pair);
        Ok(())
    }
}

impl Outlet for Sending<'_> {
    fn fill(&mut self, _: usize, bytes: usize, pack: Pack) -> Result<Option<Handle>> {
        pack(&mut self.end.slot)?;
        self.next = Some(Next::Send(bytes));
        Ok(None)
    }

    fn after_answer(&mut self) -> Result<()> {
        match self.next.take() {
            Some(Next::Join(id, root, _turn)) => {
                *self.end.kept = Some(Pair::join(self.routes, id, &root, TRAINER)?);
                Ok(())
            }
            Some(Next::Send(bytes)) => {
                self.end.transfer(bytes, |pair, slot| pair.send(slot, WORKER))
            }
            None => Ok(()),
        }
    }
}

impl Inlet for End<'_> {
    fn take(&mut self, _: usize, bytes: usize, _: Option<Handle>, unpack: Unpack) -> Result<()> {
        self.transfer(bytes, |pair, slot| pair.recv(slot, TRAINER))?;
        unpack(&self.slot)
    }
}

/// A transfer must give up while the link still waits, so that another route can take over.
fn time_for_a_slot(routes: &Routes) -> Duration {
    TIME_FOR_A_SLOT.min(routes.silence / 3)
}

fn failure(cause: impl ToString) -> Error {
    ErrorKind::Device.because(cause.to_string())
}
