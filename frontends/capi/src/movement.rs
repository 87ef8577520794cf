//! Collectives that only move data.

use crate::arguments::array;
use crate::group::{ray_ascend_group, ray_ascend_stream, run};
use crate::status::ray_ascend_status;
use crate::tensor::{Target, ray_ascend_tensor, read, write_all};

/// Overwrites `tensor` on every other rank with `root`'s.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_broadcast(
    group: Option<&ray_ascend_group>,
    tensor: Target,
    root: usize,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| Ok(group.broadcast(&mut *tensor.write("tensor")?, root)?))
}

/// A broadcast of each tensor, packed into few HCCL calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_broadcast_many(
    group: Option<&ray_ascend_group>,
    tensors: *const *mut ray_ascend_tensor,
    count: usize,
    root: usize,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| {
        // SAFETY: C's promise about arrays.
        let mut tensors =
            write_all("tensors", unsafe { Target::array("tensors", tensors, count) }?)?;
        Ok(group.broadcast_many(tensors.iter_mut().map(|tensor| &mut **tensor), root)?)
    })
}

/// Fills `output` with all ranks' `input`, in rank order.
/// If `output` is `input`, each rank contributes its own part of it.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_all_gather(
    group: Option<&ray_ascend_group>,
    input: Option<&ray_ascend_tensor>,
    output: Target,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| {
        if output.is(input) {
            return Ok(group.all_gather_in_place(&mut *output.write("output")?)?);
        }
        let (input, mut output) = (read("input", input)?, output.write("output")?);
        Ok(group.all_gather(&input, &mut output)?)
    })
}

/// An all-gather into one tensor for each rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_all_gather_list(
    group: Option<&ray_ascend_group>,
    input: Option<&ray_ascend_tensor>,
    outputs: *const *mut ray_ascend_tensor,
    count: usize,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| {
        // SAFETY: C's promise about arrays.
        let mut outputs =
            write_all("outputs", unsafe { Target::array("outputs", outputs, count) }?)?;
        Ok(group.all_gather_list(
            &*read("input", input)?,
            outputs.iter_mut().map(|output| &mut **output),
        )?)
    })
}

/// An all-gather in which rank r has `counts[r]` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_all_gather_v(
    group: Option<&ray_ascend_group>,
    input: Option<&ray_ascend_tensor>,
    output: Target,
    counts: *const usize,
    world_size: usize,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| {
        // SAFETY: C's promise about arrays.
        let counts = unsafe { array("counts", counts, world_size) }?;
        let (input, mut output) = (read("input", input)?, output.write("output")?);
        Ok(group.all_gather_v(&input, &mut output, counts)?)
    })
}

/// Fills `root`'s `output` with all ranks' `input`. Elsewhere `output` is ignored, and may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_gather(
    group: Option<&ray_ascend_group>,
    input: Option<&ray_ascend_tensor>,
    output: Target,
    root: usize,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| {
        let input = read("input", input)?;
        let mut output = (group.rank() == root).then(|| output.write("output")).transpose()?;
        Ok(group.gather(&input, output.as_deref_mut(), root)?)
    })
}

/// Gives part r of `root`'s `input` to rank r. Elsewhere `input` is ignored, and may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_scatter(
    group: Option<&ray_ascend_group>,
    input: Option<&ray_ascend_tensor>,
    output: Target,
    root: usize,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| {
        let input = (group.rank() == root).then(|| read("input", input)).transpose()?;
        Ok(group.scatter(input.as_deref(), &mut *output.write("output")?, root)?)
    })
}

/// Sends part r of `input` to rank r, and puts what rank r sends in part r of `output`.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_all_to_all(
    group: Option<&ray_ascend_group>,
    input: Option<&ray_ascend_tensor>,
    output: Target,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| {
        let (input, mut output) = (read("input", input)?, output.write("output")?);
        Ok(group.all_to_all(&input, &mut output)?)
    })
}

/// An all-to-all that sends `input_counts[r]` elements to rank r, and receives `output_counts[r]`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_all_to_all_v(
    group: Option<&ray_ascend_group>,
    input: Option<&ray_ascend_tensor>,
    output: Target,
    input_counts: *const usize,
    output_counts: *const usize,
    world_size: usize,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| {
        // SAFETY: C's promise about arrays.
        let (sent, received) = unsafe {
            (
                array("input_counts", input_counts, world_size)?,
                array("output_counts", output_counts, world_size)?,
            )
        };
        let (input, mut output) = (read("input", input)?, output.write("output")?);
        Ok(group.all_to_all_v(&input, sent, &mut output, received)?)
    })
}
