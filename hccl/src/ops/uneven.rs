//! Collectives whose parts differ in length. Parts lie one after another, in rank order.

use ascend_tensor::{DType, Tensor};

use super::check_list_length;
use crate::buffer::Buffer;
use crate::chip::wire_type;
use crate::plan::{Plan, RECV, SEND, checked_count};
use crate::program::{Function, Step};
use crate::{Communicator, Mode, ReduceOp, Result};

const OWN_COUNT: &str = "this rank's entry of the counts";

/// Adds the counts and offsets of `buffer`'s parts to the program, if they cover it exactly.
fn add_table(
    plan: &mut Plan<'_, '_>,
    role: &str,
    buffer: Buffer,
    dtype: DType,
    counts: &[usize],
) -> Result<()> {
    check_list_length("counts", counts.len(), plan.world_size)?;
    let total = counts.iter().fold(0, |total, &count| count.saturating_add(total));
    buffer.expect(role, dtype, total, "the sum of its counts")?;
    let (_, parts) = wire_type(dtype, false);
    for &count in counts {
        plan.program.tables.push(checked_count(count * parts)?);
    }
    let mut offset = 0;
    for &count in counts {
        plan.program.tables.push(offset);
        offset += (count * parts) as u64;
    }
    Ok(())
}

/// Adds the call even if this rank has no elements, since its peers may wait for it.
fn add_call(
    plan: &mut Plan<'_, '_>,
    function: Function,
    mut buffers: [Buffer; 2],
    len: usize,
) -> Result<()> {
    if buffers.iter().any(|buffer| buffer.len() == 0) {
        // HCCL wants two real and different addresses even for no elements.
        let stand_ins = plan.scratch(DType::U8, 128)?;
        for (index, buffer) in buffers.iter_mut().enumerate() {
            if buffer.len() == 0 {
                *buffer = stand_ins.part(index * 64, 0).cast(buffer.dtype());
            }
        }
    }
    let call = plan.checked_call(function, buffers[0], buffers[1], len)?;
    plan.program.steps.push(Step::Call(call));
    Ok(())
}

impl<M: Mode> Communicator<M> {
    /// Like [`all_gather`](Self::all_gather), where rank `r` has `counts[r]` elements.
    pub fn all_gather_v(
        &self,
        input: &Tensor,
        output: &mut Tensor,
        counts: &[usize],
    ) -> Result<M::Output> {
        self.run("all_gather_v", move |plan| {
            let (input, output) = (plan.read(input)?, plan.write(output)?);
            add_table(plan, "output", output, input.dtype(), counts)?;
            input.expect("input", input.dtype(), counts[plan.rank], OWN_COUNT)?;
            plan.must_agree(format_args!("{} x {counts:?}", input.dtype()));
            add_call(plan, Function::AllGatherV, [input, output], input.len())
        })
    }

    /// Like [`reduce_scatter`](Self::reduce_scatter), where rank `r` gets `counts[r]` elements.
    pub fn reduce_scatter_v(
        &self,
        input: &Tensor,
        output: &mut Tensor,
        counts: &[usize],
        op: ReduceOp,
    ) -> Result<M::Output> {
        self.run("reduce_scatter_v", move |plan| {
            let (input, output) = (plan.read(input)?, plan.write(output)?);
            add_table(plan, "input", input, input.dtype(), counts)?;
            output.expect("output", input.dtype(), counts[plan.rank], OWN_COUNT)?;
            plan.must_agree(format_args!("the {op} of {} x {counts:?}", input.dtype()));
            add_call(plan, Function::ReduceScatterV { op }, [input, output], output.len())
        })
    }

    /// Like [`all_to_all`](Self::all_to_all), sending `input_counts[r]` elements to rank `r` and
    /// receiving `output_counts[r]` from it.
    pub fn all_to_all_v(
        &self,
        input: &Tensor,
        input_counts: &[usize],
        output: &mut Tensor,
        output_counts: &[usize],
    ) -> Result<M::Output> {
        self.run("all_to_all_v", move |plan| {
            let (input, output) = (plan.read(input)?, plan.write(output)?);
            add_table(plan, "input", input, input.dtype(), input_counts)?;
            add_table(plan, "output", output, input.dtype(), output_counts)?;
            let kept = output.part(0, output_counts[plan.rank]);
            kept.expect(
                "output's own part",
                input.dtype(),
                input_counts[plan.rank],
                "what this rank sends to itself",
            )?;
            if let Some(description) = &mut plan.description {
                description.with_all(input.dtype());
                for (peer, (&sent, &received)) in input_counts.iter().zip(output_counts).enumerate()
                {
                    description.with_peer(plan.rank, peer, SEND, input.part(0, sent));
                    description.with_peer(plan.rank, peer, RECV, output.part(0, received));
                }
            }
            add_call(plan, Function::AllToAllV, [input, output], 0)
        })
    }
}
