//! Collectives that combine the ranks' elements, in equal parts.

use ascend_tensor::{DType, Tensor};

use super::{check_list_length, on_root};
use crate::buffer::Buffer;
use crate::plan::Plan;
use crate::program::Function;
use crate::{Communicator, Mode, ReduceOp, Result};

/// HCCL wants an output on every rank, so those that get no result lend it scratch memory.
fn unused_output(plan: &mut Plan<'_, '_>, input: Buffer) -> Result<Buffer> {
    plan.scratch(input.dtype(), input.len())
}

impl<M: Mode> Communicator<M> {
    /// Replaces `tensor` on every rank with the reduction of all ranks' tensors.
    pub fn all_reduce(&self, tensor: &mut Tensor, op: ReduceOp) -> Result<M::Output> {
        self.run("all_reduce", move |plan| {
            let buffer = plan.update(tensor)?;
            plan.collective(Function::AllReduce { op }, buffer, buffer)
        })
    }

    /// Like [`all_reduce`](Self::all_reduce), leaving `input` as it is.
    pub fn all_reduce_into(
        &self,
        input: &Tensor,
        output: &mut Tensor,
        op: ReduceOp,
    ) -> Result<M::Output> {
        self.run("all_reduce", move |plan| {
            let input = plan.read(input)?;
            let output = plan.write(output)?.expect_like(input)?;
            plan.collective(Function::AllReduce { op }, input, output)
        })
    }

    /// Replaces `tensor` on `root` with the reduction of all ranks' tensors. The others keep
    /// theirs.
    pub fn reduce(&self, tensor: &mut Tensor, op: ReduceOp, root: usize) -> Result<M::Output> {
        self.run("reduce", move |plan| {
            let is_root = plan.is_root(root)?;
            let input = if is_root { plan.update(tensor)? } else { plan.read(tensor)? };
            let output = if is_root { input } else { unused_output(plan, input)? };
            plan.collective(Function::Reduce { op, root }, input, output)
        })
    }

    /// Like [`reduce`](Self::reduce), into `root`'s `output`. The other ranks' `output` is ignored.
    pub fn reduce_into(
        &self,
        input: &Tensor,
        output: Option<&mut Tensor>,
        op: ReduceOp,
        root: usize,
    ) -> Result<M::Output> {
        self.run("reduce", move |plan| {
            let input = plan.read(input)?;
            let output = if plan.is_root(root)? {
                plan.write(on_root("output", output)?)?.expect_like(input)?
            } else {
                unused_output(plan, input)?
            };
            plan.collective(Function::Reduce { op, root }, input, output)
        })
    }

    /// Reduces all ranks' `input`, and gives part `r` of the result to rank `r`.
    pub fn reduce_scatter(
        &self,
        input: &Tensor,
        output: &mut Tensor,
        op: ReduceOp,
    ) -> Result<M::Output> {
        self.run("reduce_scatter", move |plan| {
            let output = plan.write(output)?;
            let input = plan.read(input)?.expect_parts("input", plan.world_size, output)?;
            plan.collective(Function::ReduceScatter { op }, input, output)
        })
    }

    /// Like [`reduce_scatter`](Self::reduce_scatter), into each rank's own part of `tensor`.
    pub fn reduce_scatter_in_place(&self, tensor: &mut Tensor, op: ReduceOp) -> Result<M::Output> {
        self.run("reduce_scatter", move |plan| {
            let whole = plan.update(tensor)?;
            let own = whole.chunk(plan.rank, plan.per_rank(whole)?);
            plan.collective(Function::ReduceScatter { op }, whole, own)
        })
    }

    /// Like [`reduce_scatter`](Self::reduce_scatter), from one tensor for each rank.
    pub fn reduce_scatter_list<'t>(
        &self,
        inputs: impl IntoIterator<Item = &'t Tensor>,
        output: &mut Tensor,
        op: ReduceOp,
    ) -> Result<M::Output> {
        self.run("reduce_scatter", move |plan| {
            let output = plan.write(output)?;
            let joined = plan.scratch(output.dtype(), plan.for_all_ranks(output.len()))?;
            let mut count = 0;
            for input in inputs {
                let input = plan.read(input)?;
                input.expect("input", output.dtype(), output.len(), "the same as the output")?;
                plan.copy(joined.chunk(count, output.len()), input);
                count += 1;
            }
            check_list_length("inputs", count, plan.world_size)?;
            plan.collective(Function::ReduceScatter { op }, joined, output)
        })
    }

    /// Ends once every rank has called it and all earlier operations here are done.
    pub fn barrier(&self) -> Result<M::Output> {
        // Unlike `HcclBarrier`, this exists on every chip and in every version.
        self.run("barrier", |plan| {
            let token = plan.scratch(DType::I32, 1)?;
            plan.collective(Function::AllReduce { op: ReduceOp::Max }, token, token)
        })
    }
}
