//! Collectives over many tensors, packed into a reused bucket so that they take few HCCL calls.
//!
//! The calls depend only on the tensors' dtypes and lengths, so all ranks plan the same ones.

use std::mem;

use ascend_tensor::{DType, Tensor};

use crate::plan::{Buffer, Plan, With};
use crate::program::Function;
use crate::{Communicator, Mode, ReduceOp, Result};

const BUCKET_BYTES: usize = 32 << 20;
/// A tensor of this size is worth a call of its own, which saves its two copies.
const DIRECT_BYTES: usize = BUCKET_BYTES / 4;

/// A tensor, with the allocation that it lies in.
type Member = (Buffer, usize);

/// Neighbouring tensors, which one copy moves to or from the bucket.
struct Run {
    address: *mut u8,
    allocation: usize,
    offset: usize,
    bytes: usize,
}

struct Packer {
    function: Function,
    with: With,
    packs: bool,
    unpacks: bool,
    /// What the bucket's bytes are sent as.
    dtype: DType,
    runs: Vec<Run>,
}

impl Packer {
    fn pack_all(mut self, plan: &mut Plan<'_, '_>, members: Vec<Member>) -> Result<()> {
        let bucket = plan.scratch(DType::U8, BUCKET_BYTES)?.address;
        for (buffer, allocation) in members.into_iter().filter(|(buffer, _)| buffer.len > 0) {
            let (address, bytes) = (buffer.address, buffer.bytes());
            if bytes >= DIRECT_BYTES {
                plan.call(self.function, buffer, buffer, buffer.len, self.with)?;
                continue;
            }
            let dtype = if self.with.op.is_some() { buffer.dtype } else { DType::U8 };
            if dtype != self.dtype || self.filled() + bytes > BUCKET_BYTES {
                self.flush(plan, bucket)?;
                self.dtype = dtype;
            }
            let offset = self.filled();
            match self.runs.last_mut() {
                Some(run)
                    if run.allocation == allocation
                        && run.address.wrapping_add(run.bytes) == address =>
                {
                    run.bytes += bytes
                }
                _ => self.runs.push(Run { address, allocation, offset, bytes }),
            }
        }
        self.flush(plan, bucket)
    }

    fn filled(&self) -> usize {
        self.runs.last().map_or(0, |run| run.offset + run.bytes)
    }

    fn flush(&mut self, plan: &mut Plan<'_, '_>, bucket: *mut u8) -> Result<()> {
        let len = self.filled() / self.dtype.size();
        let packed = Buffer { address: bucket, dtype: self.dtype, len };
        let runs = mem::take(&mut self.runs);
        if runs.is_empty() {
            return Ok(());
        }
        for run in runs.iter().filter(|_| self.packs) {
            plan.copy(bucket.wrapping_add(run.offset), run.address, run.bytes);
        }
        plan.call(self.function, packed, packed, len, self.with)?;
        for run in runs.iter().filter(|_| self.unpacks) {
            plan.copy(run.address, bucket.wrapping_add(run.offset), run.bytes);
        }
        Ok(())
    }
}

impl<M: Mode> Communicator<M> {
    /// Like a [`broadcast`](Self::broadcast) of each tensor, in one HCCL call per 32 MiB.
    ///
    /// Every rank passes the same dtypes and lengths in the same order, as the values of a
    /// `BTreeMap` are. If one tensor is refused, none is touched.
    pub fn broadcast_many<'t>(
        &self,
        tensors: impl IntoIterator<Item = &'t mut Tensor>,
        root: usize,
    ) -> Result<M::Output> {
        self.run("broadcast_many", move |plan| {
            let is_root = plan.is_root(root)?;
            let mut members = Vec::new();
            for tensor in tensors {
                let allocation = tensor.allocation_id();
                let buffer = if is_root { plan.read(tensor)? } else { plan.write(tensor)? };
                plan.claim(format_args!("{buffer} as tensor {}", members.len()));
                members.push((buffer, allocation));
            }
            let (function, with) = (Function::Broadcast, With { op: None, peer: root });
            Packer {
                function,
                with,
                packs: is_root,
                unpacks: !is_root,
                dtype: DType::U8,
                runs: Vec::new(),
            }
            .pack_all(plan, members)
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
            plan.claim(format_args!("the {op}"));
            let mut members = Vec::new();
            for tensor in tensors {
                let allocation = tensor.allocation_id();
                let buffer = plan.update(tensor)?;
                plan.claim(format_args!("{buffer} as tensor {}", members.len()));
                members.push((buffer, allocation));
            }
            members.sort_by_key(|(buffer, _)| buffer.dtype);
            let (function, with) = (Function::AllReduce, With { op: Some(op), peer: 0 });
            Packer {
                function,
                with,
                packs: true,
                unpacks: true,
                dtype: DType::U8,
                runs: Vec::new(),
            }
            .pack_all(plan, members)
        })
    }
}
