//! Collectives that only move data, in equal parts.

use ascend_tensor::Tensor;

use super::{check_list_length, on_root};
use crate::plan::{RECV, SEND};
use crate::program::Function;
use crate::{Communicator, Mode, Result};

impl<M: Mode> Communicator<M> {
    /// Overwrites `tensor` on every other rank with `root`'s.
    ///
    /// The root's tensor is only read, so it may be a shared or read-only one.
    pub fn broadcast(&self, tensor: &mut Tensor, root: usize) -> Result<M::Output> {
        self.run("broadcast", move |plan| {
            let buffer = if plan.is_root(root)? { plan.read(tensor)? } else { plan.write(tensor)? };
            plan.collective(Function::Broadcast { root }, buffer, buffer)
        })
    }

    /// Fills `output` with all ranks' `input`, in rank order.
    pub fn all_gather(&self, input: &Tensor, output: &mut Tensor) -> Result<M::Output> {
        self.run("all_gather", move |plan| {
            let input = plan.read(input)?;
            let output = plan.write(output)?.expect_parts("output", plan.world_size, input)?;
            plan.collective(Function::AllGather, input, output)
        })
    }

    /// Like [`all_gather`](Self::all_gather), where each rank's input is its own part of `tensor`.
    pub fn all_gather_in_place(&self, tensor: &mut Tensor) -> Result<M::Output> {
        self.run("all_gather", move |plan| {
            let whole = plan.update(tensor)?;
            let own = whole.chunk(plan.rank, plan.per_rank(whole)?);
            plan.collective(Function::AllGather, own, whole)
        })
    }

    /// Like [`all_gather`](Self::all_gather), into one tensor for each rank.
    pub fn all_gather_list<'t>(
        &self,
        input: &Tensor,
        outputs: impl IntoIterator<Item = &'t mut Tensor>,
    ) -> Result<M::Output> {
        self.run("all_gather", move |plan| {
            let input = plan.read(input)?;
            let gathered = plan.scratch(input.dtype(), plan.for_all_ranks(input.len()))?;
            plan.collective(Function::AllGather, input, gathered)?;
            let mut count = 0;
            for output in outputs {
                let output = plan.write(output)?.expect_like(input)?;
                plan.copy(output, gathered.chunk(count, input.len()));
                count += 1;
            }
            check_list_length("outputs", count, plan.world_size)
        })
    }

    /// Gives part `r` of `root`'s `input` to rank `r`. The other ranks' `input` is ignored.
    pub fn scatter(
        &self,
        input: Option<&Tensor>,
        output: &mut Tensor,
        root: usize,
    ) -> Result<M::Output> {
        self.run("scatter", move |plan| {
            let output = plan.write(output)?;
            let input = if plan.is_root(root)? {
                let input = plan.read(on_root("input", input)?)?;
                input.expect_parts("input", plan.world_size, output)?
            } else {
                output.absent()
            };
            plan.collective(Function::Scatter { root }, input, output)
        })
    }

    /// Fills `root`'s `output` with all ranks' `input`. The other ranks' `output` is ignored.
    pub fn gather(
        &self,
        input: &Tensor,
        output: Option<&mut Tensor>,
        root: usize,
    ) -> Result<M::Output> {
        // HCCL has no gather of its own.
        self.run("gather", move |plan| {
            let input = plan.read(input)?;
            plan.must_agree(input);
            if plan.is_root(root)? {
                let output = plan.write(on_root("output", output)?)?;
                output.expect_parts("output", plan.world_size, input)?;
                plan.copy(output.chunk(root, input.len()), input);
                for peer in (0..plan.world_size).filter(|&peer| peer != root) {
                    plan.batch(RECV, output.chunk(peer, input.len()), peer)?;
                }
            } else {
                plan.batch(SEND, input, root)?;
            }
            plan.finish_batch()
        })
    }

    /// Sends part `r` of `input` to rank `r`, and puts what rank `r` sends in part `r` of `output`.
    pub fn all_to_all(&self, input: &Tensor, output: &mut Tensor) -> Result<M::Output> {
        self.run("all_to_all", move |plan| {
            let input = plan.read(input)?;
            let output = plan.write(output)?.expect_like(input)?;
            plan.must_agree(input);
            plan.call(Function::AllToAll, input, output, plan.per_rank(input)?)
        })
    }
}
