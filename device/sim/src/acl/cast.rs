//! `aclnnCast`, the one operator that runs here, with its tensor descriptions and executors.

use std::collections::HashMap;

use half::{bf16, f16};

use super::block::Span;
use super::ordering::Uses;
use super::queue;
use crate::abi::{In, OpaqueId, Out};
use crate::chip::Chip;
use crate::error::{Result, acl, aclnn};
use crate::settings::{Quirk, SETTINGS};
use crate::state::{self, State};

const FLOAT: i32 = 0;
const FLOAT16: i32 = 1;
const BFLOAT16: i32 = 27;
/// The row-major formats: NCHW, NHWC, ND, NCDHW and NCL.
const PLAIN_FORMATS: [i32; 5] = [0, 1, 2, 30, 47];
const MOST_AXES: usize = 8;
/// What the 950's kernels ask for, whatever their work.
const KERNEL_WORKSPACE: usize = 16 << 20;
/// How much of a workspace is left as garbage. All of it would only take time.
const SPOILED_WORKSPACE: usize = 4096;

#[derive(Default)]
pub(crate) struct Operators {
    /// Streams that are made from now on turn an infinity into the largest number. If it is unset,
    /// the chip decides.
    saturates: Option<bool>,
    pub(crate) tensors: HashMap<OpaqueId, Description>,
    pub(crate) executors: HashMap<OpaqueId, Executor>,
}

/// An `aclTensor`.
#[derive(Clone)]
pub(crate) struct Description {
    pub(crate) extent: Vec<usize>,
    pub(crate) strides: Vec<usize>,
    pub(crate) dtype: i32,
    pub(crate) size: usize,
    /// The address of the first element.
    pub(crate) start: usize,
    pub(crate) storage: usize,
    pub(crate) storage_bytes: usize,
}

pub(crate) struct Executor {
    device: usize,
    from: OpaqueId,
    to: OpaqueId,
    workspace: usize,
}

impl Operators {
    pub(crate) fn saturates(&self) -> bool {
        self.saturates.unwrap_or(SETTINGS.chip.is_first_generation())
    }

    fn tensor(&self, handle: OpaqueId) -> Result<&Description> {
        let gone = || misuse!(aclnn::NULL_POINTER, "{handle} is no live tensor");
        self.tensors.get(&handle).ok_or_else(gone)
    }
}

/// Mode 0 saturates, and mode 1 has infinities and NaNs.
pub(crate) fn set_overflow_mode(mode: u32) -> Result {
    require!(mode < 2, acl::BAD_PARAMETER, "{mode} is no overflow mode");
    let (chip, saturates) = (SETTINGS.chip, mode == 0);
    if if saturates { chip == Chip::Ascend950 } else { chip.is_first_generation() } {
        return Err(failure!(acl::NOT_SUPPORTED, "this chip lacks overflow mode {mode}"));
    }
    state::lock().operators.saturates = Some(saturates);
    Ok(())
}

pub(crate) fn element_size(dtype: i32, format: i32) -> Result<usize> {
    let size = match dtype {
        2 | 4 | 12 => Some(1),
        FLOAT16 | 6 | 7 | BFLOAT16 => Some(2),
        FLOAT | 3 | 8 => Some(4),
        9 | 10 | 11 | 16 => Some(8),
        17 => Some(16),
        _ => None,
    };
    let size = size.filter(|_| PLAIN_FORMATS.contains(&format));
    size.ok_or_else(|| failure!(acl::NOT_SUPPORTED, "dtype {dtype} in format {format}"))
}

pub(crate) fn natural(number: i64) -> Result<usize> {
    usize::try_from(number).map_err(|_| misuse!(aclnn::INVALID, "{number} is negative"))
}

pub(crate) fn naturals(numbers: In<i64>, len: usize) -> Result<Vec<usize>> {
    numbers.to_vec(len)?.into_iter().map(natural).collect()
}

pub(crate) fn add_tensor(tensor: Description) -> Result<OpaqueId> {
    require!(tensor.storage.is_multiple_of(32), aclnn::INVALID, "the storage is not aligned to 32");
    let fits = tensor.start + tensor.reach() <= tensor.storage + tensor.storage_bytes;
    require!(fits, aclnn::INVALID, "the view reaches beyond its storage");
    let handle = OpaqueId::fresh();
    state::lock().operators.tensors.insert(handle, tensor);
    Ok(handle)
}

pub(crate) fn destroy_tensor(handle: OpaqueId) -> Result {
    let operators = &mut state::lock().operators;
    let was_live = operators.tensors.remove(&handle).is_some();
    require!(was_live || handle == OpaqueId::NULL, aclnn::INVALID, "{handle} is no live tensor");
    Ok(())
}

pub(crate) fn take_executor(handle: OpaqueId) -> Result<Executor> {
    let gone = || misuse!(aclnn::NULL_POINTER, "{handle} is no executor, or has been used");
    state::lock().operators.executors.remove(&handle).ok_or_else(gone)
}

impl Description {
    fn bytes(&self) -> usize {
        self.extent.iter().product::<usize>() * self.size
    }

    /// The bytes from the start of its first element to the end of its last.
    fn reach(&self) -> usize {
        if self.bytes() == 0 {
            return 0;
        }
        let steps = self.extent.iter().zip(&self.strides).map(|(length, step)| (length - 1) * step);
        (steps.sum::<usize>() + 1) * self.size
    }

    /// The workspace for a contiguous copy of it, unless it is contiguous.
    fn copy_bytes(&self) -> usize {
        let mut axes = self.extent.iter().zip(&self.strides).rev();
        let dense = axes.try_fold(1, |inner, (&length, &step)| {
            (length == 1 || step == inner).then_some(inner * length)
        });
        if dense.is_some() { 0 } else { self.bytes().next_multiple_of(512) }
    }

    fn span(&self, state: &State, device: usize) -> Result<Span> {
        let storage = own_memory(state, device, self.storage, self.storage_bytes)?;
        Ok(storage.slice(self.start - self.storage, self.reach()))
    }
}

fn own_memory(state: &State, device: usize, address: usize, len: usize) -> Result<Span> {
    let span = state.resolve_on(device, address, len)?;
    require!(span.block.import().is_none(), aclnn::INVALID, "an operator takes no imported memory");
    Ok(span)
}

/// The first phase.
pub(crate) fn prepare(
    from: OpaqueId,
    dtype: i32,
    to: OpaqueId,
    workspace_bytes: Out<usize>,
    executor: Out<OpaqueId>,
) -> Result {
    workspace_bytes.check().and(executor.check())?;
    let mut state = state::lock();
    let device = state.context()?.device;
    let (source, target) = (state.operators.tensor(from)?, state.operators.tensor(to)?);
    require!(source.extent.len() <= MOST_AXES, aclnn::INVALID, "more than {MOST_AXES} axes");
    require!(source.extent == target.extent, aclnn::INVALID, "the shapes differ");
    require!(target.dtype == dtype, aclnn::INVALID, "the output is not of dtype {dtype}");
    if SETTINGS.chip.is_first_generation() && [source.dtype, dtype].contains(&BFLOAT16) {
        return Err(failure!(aclnn::INVALID, "this chip has no bfloat16"));
    }
    if source.dtype != dtype && !matches!((source.dtype, dtype), (FLOAT, FLOAT16 | BFLOAT16)) {
        let why = "the simulator casts only float32, to bfloat16 or float16";
        return Err(failure!(acl::NOT_SUPPORTED, "{why}"));
    }
    // A source may be sliced and then transposed.
    let workspace = KERNEL_WORKSPACE + 2 * source.copy_bytes() + target.copy_bytes();
    let workspace = workspace * if SETTINGS.has(Quirk::LargeWorkspace) { 16 } else { 1 };
    let handle = OpaqueId::fresh();
    state.operators.executors.insert(handle, Executor { device, from, to, workspace });
    workspace_bytes.set(workspace).and(executor.set(handle))
}

/// The second phase.
pub(crate) fn launch(workspace: usize, bytes: usize, executor: Executor, on: OpaqueId) -> Result {
    let mut state = state::lock();
    let Executor { device, from, to, workspace: asked } = executor;
    let stream = queue::admit(&mut state, on)?;
    let is_same = state.context()?.device == device;
    require!(is_same, aclnn::INVALID, "the executor was made on device {device}");
    require!(bytes >= asked, aclnn::INVALID, "the workspace has {bytes} of {asked} bytes");
    let (from, to) = (state.operators.tensor(from)?.clone(), state.operators.tensor(to)?.clone());
    if from.bytes() == 0 {
        return Ok(());
    }
    let (source, target) = (from.span(&state, device)?, to.span(&state, device)?);
    let workspace = own_memory(&state, device, workspace, bytes)?;
    let overlaps =
        source.overlaps(&target) || workspace.overlaps(&source) || workspace.overlaps(&target);
    require!(!overlaps, aclnn::INVALID, "the input, the output and the workspace must lie apart");
    let saturates = state.streams.get(&stream).is_some_and(|stream| stream.saturates);
    let uses = Uses::new(&[&source], &[&target, &workspace]);
    let work = move |_: &_| {
        workspace.slice(0, SPOILED_WORKSPACE).spoil();
        let kernel = Kernel { from, to, saturates };
        // SAFETY: each span covers the reach of its description, and the two lie apart.
        unsafe { kernel.run(0, source.pointer(), target.pointer()) };
        target.garble(Quirk::GarbledCast);
        Ok(())
    };
    state.enqueue(stream, uses, work).map(drop)
}

struct Kernel {
    from: Description,
    to: Description,
    saturates: bool,
}

impl Kernel {
    /// Does the axes from `axis` on.
    ///
    /// # Safety
    /// The pointers are to elements from which those axes stay within two separate spans.
    unsafe fn run(&self, axis: usize, source: *const u8, target: *mut u8) {
        let Self { from, to, .. } = self;
        let step = |side: &Description| side.strides.get(axis).map_or(0, |step| step * side.size);
        let (from_step, to_step) = (step(from), step(to));
        for at in 0..from.extent.get(axis).copied().unwrap_or(1) {
            // SAFETY: the caller's promise.
            unsafe {
                let (source, target) = (source.add(at * from_step), target.add(at * to_step));
                if axis + 1 < from.extent.len() {
                    self.run(axis + 1, source, target);
                } else if from.dtype == to.dtype {
                    target.copy_from_nonoverlapping(source, to.size);
                } else {
                    let value = source.cast::<f32>().read_unaligned();
                    target.cast::<u16>().write_unaligned(self.round(value));
                }
            }
        }
    }

    /// To the nearest, and on a tie to the even one. A NaN keeps neither its sign nor its payload.
    fn round(&self, value: f32) -> u16 {
        let (bits, infinity) = match self.to.dtype {
            BFLOAT16 => (bf16::from_f32(value).to_bits(), bf16::INFINITY.to_bits()),
            _ => (f16::from_f32(value).to_bits(), f16::INFINITY.to_bits()),
        };
        match (value.is_nan(), self.saturates) {
            (true, true) => 0,
            (true, false) => 0x7FFF,
            (false, true) if bits & 0x7FFF == infinity => bits - 1,
            (false, _) => bits,
        }
    }
}
