//! Casts and strided copies within a device, by CANN's `aclnnCast`.
//!
//! That operator gathers its source, casts it unless the dtypes are the same, and scatters it into
//! its target. A call has two phases: the first makes an *executor* and asks for a *workspace*, and
//! the second queues the kernels and uses the executor up. `aclInit` is all the set-up it needs.
//!
//! For the crates of this project. Not a stable API.

pub(crate) mod trial;

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;

use ascend_acl_sys::aclrtFloatOverflowMode as Overflow;
use ascend_acl_sys::operators::{self as sys, Functions};

use crate::runtime::call;
use crate::stream::TIMEOUT;
use crate::trial::FastRoute;
use crate::{DType, Device, Error, Result, Stream, Tensor, ipc};

const OPERATION: &str = "a cast on the device";

/// The most axes of one cast.
pub const MOST_AXES: usize = 8;
/// The most bytes that one cast may read, for the workspace to be enough.
pub const MOST_BYTES: usize = 3 << 20;
/// A kernel asks for up to 16 MiB for itself. A slice, a transpose and a cast each leave a copy.
const WORKSPACE_BYTES: usize = (17 << 20) + 3 * MOST_BYTES;
/// Those three kernels, the one that scatters, and a copy of each one's parameters.
const TASKS: usize = 8;
/// What CANN asks of the address that a description's offset counts from.
const STORAGE_ALIGNMENT: usize = 32;

/// Where a box of elements lies in a tensor, which is taken as flat memory of this dtype.
#[derive(Clone, Copy, Debug)]
pub struct Strided<'a> {
    /// The elements' type, whatever the tensor's own.
    pub dtype: DType,
    /// The first element.
    pub start: usize,
    /// How many elements it is to the next along each axis.
    pub strides: &'a [usize],
}

/// A stream on which casts give the bits of [`Kernel`](crate::cpu::Kernel), but for those of a NaN.
#[derive(Debug)]
pub struct Caster {
    operators: &'static Functions,
    stream: Stream,
    workspace: Tensor,
}

/// Why CANN did not take a cast. The stream is unharmed, and a part of the box may be written.
pub type Refusal = Error;

/// Whether an operator may be given this tensor's memory as elements of `dtype`.
pub fn can_reach(tensor: &Tensor, dtype: DType) -> bool {
    !tensor.is_cpu()
        && !ipc::is_imported(tensor)
        && tensor.address().addr().is_multiple_of(dtype.size())
}

impl Caster {
    /// Fails if this CANN or this device cannot cast so, or has no room for the workspace.
    pub fn new(device: Device) -> Result<Self> {
        if !FastRoute::Cast.passes(device, None) {
            return Err(Error::Unavailable(format!("{device} does without {}", FastRoute::Cast)));
        }
        Self::untried(device)
    }

    fn untried(device: Device) -> Result<Self> {
        let (_context, mut mode) = (device.bind()?, Overflow::ACL_RT_OVERFLOW_MODE_UNDEF);
        // SAFETY: the pointer is to a live variable.
        unsafe { call!(device.acl(), aclrtGetDeviceSatMode(&mut mode)) }?;
        // This also rules out the 910 and the 310P, whose kernels may write past a tensor's end.
        if mode != Overflow::ACL_RT_OVERFLOW_MODE_INFNAN {
            let problem = format!("{device} saturates, so its casts would lose infinities");
            return Err(Error::Unavailable(problem));
        }
        let operators = cann::operators().map_err(|error| Error::Unavailable(error.to_string()))?;
        let (stream, workspace) =
            (Stream::new(device)?, device.empty(DType::U8, &[WORKSPACE_BYTES])?);
        Ok(Self { operators, stream, workspace })
    }

    /// The stream that runs the casts.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Queues a copy of a box between two tensors that an operator [can reach](can_reach). The
    /// dtypes are the same, or else float32 and bfloat16 or float16.
    pub fn queue(
        &mut self,
        extent: &[usize],
        (source, from): (&Tensor, Strided),
        (target, to): (&mut Tensor, Strided),
    ) -> Result<Result<(), Refusal>> {
        let [from_code, to_code] = codes(from.dtype, to.dtype)?;
        let device = self.stream.device();
        let (read, written) =
            (from.addresses(extent, source, device)?, to.addresses(extent, target, device)?);
        let source = source.view(from.start * from.dtype.size(), DType::U8, &[read.len()])?;
        target.check_writable()?;

        let mut work = self.stream.begin(OPERATION, TIMEOUT)?;
        work.hold(&source, true, false);
        work.hold_part(target, written.clone());
        work.add_tasks(TASKS, 0);
        let (workspace, operators) = (work.write(&mut self.workspace)?, self.operators);
        let mut answer = Ok(());
        let attempt = |stream| {
            let input = Description::new(operators, extent, from, from_code, read)?;
            let output = Description::new(operators, extent, to, to_code, written.clone())?;
            // SAFETY: the work holds the workspace and both boxes, which lie within their tensors,
            // and refuses to launch if they overlap.
            unsafe { input.cast_into(&output, workspace, stream) }?;
            let usage = &target.memory().usage;
            if usage.is_damaged() {
                to.for_each_run(extent, written.start, &mut |run| usage.overwrite(&run));
            }
            Ok(())
        };
        work.launch(|stream| {
            answer = attempt(stream);
            Ok::<_, Error>(())
        })?;
        Ok(answer)
    }
}

/// CANN's names for the two sides. Without a cast they are integers, whose bits no kernel changes.
fn codes(from: DType, to: DType) -> Result<[sys::aclDataType; 2]> {
    Ok(match (from, to) {
        (DType::F32, DType::BF16) => [sys::ACL_FLOAT, sys::ACL_BF16],
        (DType::F32, DType::F16) => [sys::ACL_FLOAT, sys::ACL_FLOAT16],
        _ if from != to => Err(Error::invalid(OPERATION, format!("{from} is not cast to {to}")))?,
        _ => match to.size() {
            1 => [sys::ACL_INT8; 2],
            2 => [sys::ACL_INT16; 2],
            4 => [sys::ACL_INT32; 2],
            8 => [sys::ACL_INT64; 2],
            _ => [sys::ACL_COMPLEX128; 2],
        },
    })
}

impl Strided<'_> {
    /// From the box's first byte to its last, if an operator on `device` may use them.
    fn addresses(&self, extent: &[usize], tensor: &Tensor, device: Device) -> Result<Range<usize>> {
        let last = extent.iter().zip(self.strides).try_fold(self.start, |at, (length, &stride)| {
            at.checked_add(length.checked_sub(1)?.checked_mul(stride)?)
        });
        let (size, first) = (self.dtype.size(), tensor.address().addr());
        let is_usable = tensor.device() == Some(device)
            && can_reach(tensor, self.dtype)
            && extent.len() == self.strides.len()
            && self.dtype.byte_len(extent).is_ok_and(|bytes| bytes <= MOST_BYTES);
        match last.filter(|&last| is_usable && last < tensor.byte_len() / size) {
            Some(last) => Ok(first + self.start * size..first + (last + 1) * size),
            None => {
                let problem = format!("{device} cannot use {extent:?} at {self:?} of {tensor:?}");
                Err(Error::invalid(OPERATION, problem))
            }
        }
    }

    /// Visits the addresses of each contiguous piece of a box that starts at address `first`.
    fn for_each_run(&self, extent: &[usize], first: usize, visit: &mut impl FnMut(Range<usize>)) {
        let size = self.dtype.size();
        match (extent, self.strides) {
            ([length], [1]) => visit(first..first + length * size),
            ([length, extent @ ..], [stride, strides @ ..]) => {
                let inner = Strided { strides, ..*self };
                for at in 0..*length {
                    inner.for_each_run(extent, first + at * stride * size, visit);
                }
            }
            _ => visit(first..first + size),
        }
    }
}

/// An `aclTensor`, which only describes memory.
struct Description {
    operators: &'static Functions,
    raw: *mut sys::aclTensor,
    dtype: sys::aclDataType,
}

impl Description {
    fn new(
        operators: &'static Functions,
        extent: &[usize],
        place: Strided,
        dtype: sys::aclDataType,
        addresses: Range<usize>,
    ) -> Result<Self> {
        // An axis of length 1 would count against CANN's limit.
        let axes = extent.iter().zip(place.strides).filter(|(length, _)| **length > 1);
        let (mut extent, mut strides): (Vec<_>, Vec<_>) =
            axes.map(|(&length, &stride)| (length as i64, stride as i64)).unzip();
        if extent.is_empty() {
            (extent, strides) = (vec![1], vec![1]);
        }
        // Allocations are aligned to more than this, so the storage starts within the same one.
        let storage = addresses.start / STORAGE_ALIGNMENT * STORAGE_ALIGNMENT;
        let [offset, stored] = [addresses.start, addresses.end]
            .map(|address| ((address - storage) / place.dtype.size()) as i64);
        // SAFETY: the call copies the arrays, which have the stated lengths, and reads no storage.
        let raw = unsafe {
            operators.aclCreateTensor(
                extent.as_ptr(),
                extent.len() as u64,
                dtype,
                strides.as_ptr(),
                offset,
                sys::ACL_FORMAT_ND,
                &stored,
                1,
                ptr::with_exposed_provenance_mut(storage),
            )
        }?;
        if raw.is_null() {
            return Err(Error::Unavailable("aclCreateTensor gave no tensor".to_owned()));
        }
        Ok(Self { operators, raw, dtype })
    }

    /// # Safety
    /// `stream` is a live stream of the current context. Until it has run the cast, both described
    /// boxes and the `WORKSPACE_BYTES` at `workspace` stay valid, apart, and free of other writers.
    unsafe fn cast_into(&self, to: &Self, workspace: *mut u8, stream: *mut c_void) -> Result<()> {
        let (operators, mut bytes, mut executor) = (self.operators, 0, ptr::null_mut());
        // SAFETY: both descriptions are live, and the pointers are to live variables.
        unsafe {
            call!(
                operators,
                aclnnCastGetWorkspaceSize(self.raw, to.dtype, to.raw, &mut bytes, &mut executor)
            )
        }?;
        if bytes > WORKSPACE_BYTES as u64 {
            // SAFETY: the executor is ours and unused. If CANN refuses, it is only leaked.
            let _ = unsafe { operators.aclDestroyAclOpExecutor(executor) };
            let problem = format!("aclnnCast wants a workspace of {bytes} bytes");
            return Err(Error::Unavailable(problem));
        }
        // SAFETY: the caller's promise. The executor is not used again, whatever the outcome.
        unsafe { call!(operators, aclnnCast(workspace.cast(), bytes, executor, stream)) }
    }
}

impl Drop for Description {
    fn drop(&mut self) {
        // SAFETY: it is ours, and queued kernels have their own copy of what it says.
        let _ = unsafe { self.operators.aclDestroyTensor(self.raw) };
    }
}
