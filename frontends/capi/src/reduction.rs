//! Collectives that combine the ranks' elements.

use hccl::ReduceOp;

use crate::arguments::array;
use crate::group::{ray_ascend_group, ray_ascend_stream, run};
use crate::status::{Error, Result, ray_ascend_status};
use crate::tensor::{Target, ray_ascend_tensor, read, read_all, write_all};

/// A reduction: `RAY_ASCEND_SUM` and its neighbours.
pub type ray_ascend_op = i32;

pub const RAY_ASCEND_SUM: ray_ascend_op = 1;
pub const RAY_ASCEND_PRODUCT: ray_ascend_op = 2;
pub const RAY_ASCEND_MAX: ray_ascend_op = 3;
pub const RAY_ASCEND_MIN: ray_ascend_op = 4;

fn reduce_op(op: ray_ascend_op) -> Result<ReduceOp> {
    match op {
        RAY_ASCEND_SUM => Ok(ReduceOp::Sum),
        RAY_ASCEND_PRODUCT => Ok(ReduceOp::Product),
        RAY_ASCEND_MAX => Ok(ReduceOp::Max),
        RAY_ASCEND_MIN => Ok(ReduceOp::Min),
        _ => Err(Error::invalid(format!("{op} is no reduction: pass one such as RAY_ASCEND_SUM"))),
    }
}

/// Fills `output`, which may be `input`, with the reduction of all ranks' `input`.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_all_reduce(
    group: Option<&ray_ascend_group>,
    input: Option<&ray_ascend_tensor>,
    output: Target,
    op: ray_ascend_op,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| {
        if output.is(input) {
            return Ok(group.all_reduce(&mut *output.write("output")?, reduce_op(op)?)?);
        }
        let (input, mut output) = (read("input", input)?, output.write("output")?);
        Ok(group.all_reduce_into(&input, &mut output, reduce_op(op)?)?)
    })
}

/// An all-reduce of each tensor in place, packed into few HCCL calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_all_reduce_many(
    group: Option<&ray_ascend_group>,
    tensors: *const *mut ray_ascend_tensor,
    count: usize,
    op: ray_ascend_op,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| {
        // SAFETY: C's promise about arrays.
        let mut tensors =
            write_all("tensors", unsafe { Target::array("tensors", tensors, count) }?)?;
        Ok(group.all_reduce_many(tensors.iter_mut().map(|tensor| &mut **tensor), reduce_op(op)?)?)
    })
}

/// An all-reduce whose result goes only to `root`. Elsewhere `output` is ignored, and may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_reduce(
    group: Option<&ray_ascend_group>,
    input: Option<&ray_ascend_tensor>,
    output: Target,
    op: ray_ascend_op,
    root: usize,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| {
        let is_root = group.rank() == root;
        if is_root && output.is(input) {
            return Ok(group.reduce(&mut *output.write("output")?, reduce_op(op)?, root)?);
        }
        let input = read("input", input)?;
        let mut output = is_root.then(|| output.write("output")).transpose()?;
        Ok(group.reduce_into(&input, output.as_deref_mut(), reduce_op(op)?, root)?)
    })
}

/// Reduces all ranks' `input`, and gives part r of the result to rank r.
/// If `output` is `input`, that goes to the rank's own part of it.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_reduce_scatter(
    group: Option<&ray_ascend_group>,
    input: Option<&ray_ascend_tensor>,
    output: Target,
    op: ray_ascend_op,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| {
        if output.is(input) {
            return Ok(
                group.reduce_scatter_in_place(&mut *output.write("output")?, reduce_op(op)?)?
            );
        }
        let (input, mut output) = (read("input", input)?, output.write("output")?);
        Ok(group.reduce_scatter(&input, &mut output, reduce_op(op)?)?)
    })
}

/// A reduce-scatter from one tensor for each rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_reduce_scatter_list(
    group: Option<&ray_ascend_group>,
    inputs: *const *mut ray_ascend_tensor,
    count: usize,
    output: Target,
    op: ray_ascend_op,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| {
        // SAFETY: C's promise about arrays.
        let inputs = read_all("inputs", unsafe { Target::array("inputs", inputs, count) }?)?;
        Ok(group.reduce_scatter_list(
            inputs.iter().map(|input| &**input),
            &mut *output.write("output")?,
            reduce_op(op)?,
        )?)
    })
}

/// A reduce-scatter in which rank r gets `counts[r]` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_reduce_scatter_v(
    group: Option<&ray_ascend_group>,
    input: Option<&ray_ascend_tensor>,
    output: Target,
    counts: *const usize,
    world_size: usize,
    op: ray_ascend_op,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| {
        // SAFETY: C's promise about arrays.
        let counts = unsafe { array("counts", counts, world_size) }?;
        let (input, mut output) = (read("input", input)?, output.write("output")?);
        Ok(group.reduce_scatter_v(&input, &mut output, counts, reduce_op(op)?)?)
    })
}

/// Ends once every rank has called it, and the group's earlier operations are done.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_barrier(
    group: Option<&ray_ascend_group>,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| Ok(group.barrier()?))
}
