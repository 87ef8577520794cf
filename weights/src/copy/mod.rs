//! Strided copies between tensors on any devices, with a cast on the way.

pub(crate) mod device;
mod direct;
mod host;
mod operator;
pub(crate) mod parallel;

use std::ops::Range;

use ascend_tensor::cpu::{Kernel, TASK_BYTES};
use ascend_tensor::{DType, Tensor};
use reshard::{Block, View};
use serde::{Deserialize, Serialize};

use self::parallel::Write;
use crate::{Result, invalid};

/// A copy from one tensor of a list to one of another. Each is taken as flat memory of the dtype
/// given here, whatever its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// The place of the tensor that is read, and the dtype to read.
    pub from: (usize, DType),
    /// The place of the tensor that is written, and the dtype to write.
    pub to: (usize, DType),
    /// The elements.
    pub block: Block,
}

/// Whether it is one of the dtypes that are cast to each other.
pub(crate) fn is_cast(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::BF16 | DType::F16)
}

/// Fails unless weights can be cast to `dtype`.
pub fn check_cast(dtype: DType) -> Result<()> {
    let problem =
        || invalid(format!("nothing is cast to {dtype}. Ask for float32, bfloat16 or float16"));
    is_cast(dtype).then_some(()).ok_or_else(problem)
}

/// Does the jobs, in any order, and gives how many of their bytes an NPU copied by itself. Nothing
/// is written if one reaches outside its tensors.
pub fn copy(sources: &[&Tensor], targets: &mut [&mut Tensor], jobs: &[Job]) -> Result<u64> {
    write::<false>(sources, targets, jobs)
}

/// Like [`copy`], for a small target that is about to be read.
pub(crate) fn copy_into_cache(
    sources: &[&Tensor],
    targets: &mut [&mut Tensor],
    jobs: &[Job],
) -> Result<u64> {
    write::<true>(sources, targets, jobs)
}

fn write<const INTO_CACHE: bool>(
    sources: &[&Tensor],
    targets: &mut [&mut Tensor],
    jobs: &[Job],
) -> Result<u64> {
    for job in jobs {
        let (source, target) = (sources.get(job.from.0), targets.get(job.to.0));
        job.check_bounds(source.copied(), target.map(|one| &**one))?;
    }
    let others = direct::copy(sources, targets, jobs)?;
    let others = operator::copy(sources, targets, others)?;
    let by_device = jobs.iter().map(Job::bytes_read).sum::<usize>()
        - others.iter().copied().map(Job::bytes_read).sum::<usize>();
    let (mut writes, mut through_host) = (Vec::new(), Vec::new());
    for job in others {
        let (source, target) = (sources[job.from.0], &*targets[job.to.0]);
        let (from, to) = (job.from.1, job.to.1);
        let kernel = Kernel::new(from, to).ok_or_else(|| {
            invalid(format!("{from} is not cast to {to}. Use one dtype on both sides"))
        })?;
        if !source.is_cpu() || !target.is_cpu() {
            through_host.push((job, kernel));
            continue;
        }
        for mut block in job.tasks() {
            let bytes = bytes_of(&block.to, &block.extent, to.size());
            block.to.start = 0;
            writes.push(Write {
                target: job.to.0,
                bytes,
                task: (source.as_bytes()?, block, kernel),
            });
        }
    }
    device::copy(sources, targets, &through_host)?;
    parallel::write(targets, writes, |(source, block, kernel), bytes| {
        host::write::<INTO_CACHE>(source, bytes, block, *kernel);
    })?;
    Ok(by_device as u64)
}

/// From the first to the last byte of a box whose elements have this size.
pub(crate) fn bytes_of(view: &View, extent: &[usize], size: usize) -> Range<usize> {
    let span = view.span(extent);
    span.start * size..span.end * size
}

impl Job {
    /// The bytes that it reads.
    pub fn bytes_read(&self) -> usize {
        self.block.elements() * self.from.1.size()
    }

    /// Its elements in writing order, in blocks that each suit one thread.
    pub(crate) fn tasks(&self) -> Vec<Block> {
        self.block.in_writing_order().split(usize::MAX, TASK_BYTES / self.to.1.size())
    }

    pub(crate) fn check_bounds(
        &self,
        source: Option<&Tensor>,
        target: Option<&Tensor>,
    ) -> Result<()> {
        let Self { from, to, block } = self;
        let fits = |tensor: Option<&Tensor>, view, dtype: DType| {
            let end = bytes_of(view, &block.extent, dtype.size()).end;
            tensor.is_some_and(|tensor| end <= tensor.byte_len())
        };
        if fits(source, &block.from, from.1) && fits(target, &block.to, to.1) {
            return Ok(());
        }
        Err(crate::malformed("a piece lies outside its buffer"))
    }
}
