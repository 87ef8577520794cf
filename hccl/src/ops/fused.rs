//! Collectives over many tensors, packed into a reused bucket so that they take few HCCL calls.
//!
//! The calls depend only on the tensors' dtypes and lengths, so all ranks plan the same ones. HCCL
//! sees only a bucket's size, and so cannot tell if their lists differ. The check compares those.

use std::mem;

use ascend_tensor::{DType, Tensor};

use crate::buffer::Buffer;
use crate::plan::Plan;
use crate::program::Function;
use crate::{Communicator, Mode, ReduceOp, Result};

const BUCKET_BYTES: usize = 32 << 20;
/// A tensor of this size gets a call of its own, which saves copying it into the bucket and back.
const OWN_CALL_BYTES: usize = BUCKET_BYTES / 4;

/// Neighbouring tensors, which one copy moves to or from the bucket.
struct Run {
    tensors: Buffer,
    allocation: usize,
    offset: usize,
}

struct Packer {
    function: Function,
    /// Whether this rank copies its tensors into the bucket before each call.
    packs: bool,
    /// Whether it copies them back out afterwards.
    unpacks: bool,
    /// What the bucket's bytes are sent as.
    dtype: DType,
    runs: Vec<Run>,
}

impl Packer {
    fn new(function: Function, packs: bool, unpacks: bool) -> Self {
        Self { function, packs, unpacks, dtype: DType::U8, runs: Vec::new() }
    }

    fn pack_all<'a, 't: 'a>(
        mut self,
        plan: &mut Plan<'a, '_>,
        tensors: impl IntoIterator<Item = &'t mut Tensor>,
    ) -> Result<()> {
        let mut located = Vec::new();
        for (index, tensor) in tensors.into_iter().enumerate() {
            if let Some(description) = &mut plan.description {
                description.with_listed(index, tensor);
            }
            let allocation = tensor.allocation_id();
            let buffer = match (self.packs, self.unpacks) {
                (true, true) => plan.update(tensor)?,
                (true, false) => plan.read(tensor)?,
                (false, _) => plan.write(tensor)?,
            };
            located.push((buffer, allocation));
        }
        let is_reduced = self.function.op().is_some();
        if is_reduced {
            located.sort_by_key(|(buffer, _)| buffer.dtype());
        }
        let bucket = plan.scratch(DType::U8, BUCKET_BYTES)?;
        for (buffer, allocation) in located.into_iter().filter(|(buffer, _)| buffer.len() > 0) {
            let bytes = buffer.bytes();
            if bytes >= OWN_CALL_BYTES {
                plan.call(self.function, buffer, buffer, buffer.len())?;
                continue;
            }
            let dtype = if is_reduced { buffer.dtype() } else { DType::U8 };
            if dtype != self.dtype || self.filled() + bytes > BUCKET_BYTES {
                self.flush(plan, bucket)?;
                self.dtype = dtype;
            }
            let offset = self.filled();
            if let Some(run) = self.runs.last_mut().filter(|run| run.allocation == allocation)
                && let Some(joined) = run.tensors.join(buffer)
            {
                run.tensors = joined;
            } else {
                self.runs.push(Run { tensors: buffer, allocation, offset });
            }
        }
        self.flush(plan, bucket)
    }

    fn filled(&self) -> usize {
        self.runs.last().map_or(0, |run| run.offset + run.tensors.bytes())
    }

    fn flush(&mut self, plan: &mut Plan<'_, '_>, bucket: Buffer) -> Result<()> {
        let packed = bucket.part(0, self.filled()).cast(self.dtype);
        let place = |run: &Run| bucket.part(run.offset, run.tensors.bytes());
        let runs = mem::take(&mut self.runs);
        if runs.is_empty() {
            return Ok(());
        }
        for run in runs.iter().filter(|_| self.packs) {
            plan.copy(place(run), run.tensors);
        }
        plan.call(self.function, packed, packed, packed.len())?;
        for run in runs.iter().filter(|_| self.unpacks) {
            plan.copy(run.tensors, place(run));
        }
        Ok(())
    }
}

impl<M: Mode> Communicator<M> {
    /// Like a [`broadcast`](Self::broadcast) of each tensor, in one HCCL call per 32 MiB.
    ///
    /// Every rank passes the same dtypes and lengths in the same order, as the values of a
    /// `BTreeMap` are. If one tensor is refused, none is touched.
    ///
    /// If the lists differ, all ranks fail with [`Mismatch`](crate::ErrorKind::Mismatch). Tensors
    /// have no names, so nothing can tell if two of one dtype and shape have changed places.
    pub fn broadcast_many<'t>(
        &self,
        tensors: impl IntoIterator<Item = &'t mut Tensor>,
        root: usize,
    ) -> Result<M::Output> {
        self.run("broadcast_many", move |plan| {
            let is_root = plan.is_root(root)?;
            Packer::new(Function::Broadcast { root }, is_root, !is_root).pack_all(plan, tensors)
        })
    }

    /// Like an [`all_reduce`](Self::all_reduce) of each tensor, in one HCCL call per 32 MiB of each
    /// dtype. The rules of [`broadcast_many`](Self::broadcast_many) apply.
    pub fn all_reduce_many<'t>(
        &self,
        tensors: impl IntoIterator<Item = &'t mut Tensor>,
        op: ReduceOp,
    ) -> Result<M::Output> {
        self.run("all_reduce_many", move |plan| {
            plan.must_agree(format_args!("the {op}"));
            Packer::new(Function::AllReduce { op }, true, true).pack_all(plan, tensors)
        })
    }
}
