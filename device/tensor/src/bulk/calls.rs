//! ACL's three ways to copy. The plain one takes over wherever another is missing or refuses.

use std::ffi::c_void;

use ascend_acl_sys::{self as sys, aclrtMemLocation, aclrtMemLocationType};
use cann::{Cann, CopyKind as Kind};

use super::plan::RawCopy;
use crate::runtime::call;
use crate::{Device, Error, Result};

/// A few copies are better queued, since a batch blocks for as long as the device likes.
const BATCH_FROM: usize = 16;
// ACL's limits.
const MOST_IN_BATCH: usize = 4096;
const MOST_STRIDED_WIDTH: usize = 5_000_000;
const MOST_STRIDED_ROWS: usize = 5 << 20;

/// `may_stride` says of a kind of copy whether its rows may go in one call.
///
/// # Safety
/// `stream` is a live stream of the current context. The copies' memory is pinned where it is the
/// host's, and stays valid until the stream has made them.
pub(super) unsafe fn queue(
    copies: &[RawCopy],
    stream: *mut c_void,
    may_stride: &dyn Fn(Kind) -> bool,
) -> Result<()> {
    for copy in copies {
        for first in (0..copy.count).step_by(MOST_STRIDED_ROWS) {
            let part = copy.rows(first, MOST_STRIDED_ROWS);
            if part.count > 1 && part.width <= MOST_STRIDED_WIDTH && may_stride(part.kind) {
                // SAFETY: the caller's promise.
                match unsafe { queue_strided(&part, stream) } {
                    Ok(()) => continue,
                    // The trial's rows were small, and a chip may have limits of its own.
                    Err(Error::Acl {
                        code: sys::ACL_ERROR_INVALID_PARAM | sys::ACL_ERROR_RT_PARAM_INVALID,
                        ..
                    }) => (),
                    Err(error) if error.is_unsupported() => (),
                    Err(error) => return Err(error),
                }
            }
            for RawCopy { to, from, width, kind, .. } in
                (0..part.count).map(|row| part.rows(row, 1))
            {
                // SAFETY: the caller's promise.
                unsafe { cann::queue_copy(to, from, width, kind, stream) }?;
            }
        }
    }
    Ok(())
}

/// # Safety
/// As for [`queue`].
pub(super) unsafe fn queue_strided(copy: &RawCopy, stream: *mut c_void) -> Result<()> {
    let RawCopy { kind, to, from, to_pitch, from_pitch, width, count } = *copy;
    let Cann { acl, .. } = Cann::get().map_err(|error| Error::Unavailable(error.to_string()))?;
    let (to, from) = (to.cast(), from.cast());
    // SAFETY: the caller's promise.
    unsafe {
        call!(acl, aclrtMemcpy2dAsync(to, to_pitch, from, from_pitch, width, count, kind, stream))
    }
}

/// Whether so many of the copies could go by [`batch`] that it may pay.
pub(super) fn suit_batch(copies: &[RawCopy]) -> bool {
    let fits = |copy: &&RawCopy| copy.count == 1 && copy.kind != Kind::ACL_MEMCPY_DEVICE_TO_DEVICE;
    copies.iter().filter(fits).nth(BATCH_FROM - 1).is_some()
}

/// Makes those copies now that are worth a batch, and takes them out. Gives whether there were any.
///
/// This is the blocking call, since the queued one only loops over plain copies.
///
/// # Safety
/// The device's context is current. The copies' memory is valid, and no queued work uses it.
pub(super) unsafe fn batch(device: Device, copies: &mut Vec<RawCopy>) -> bool {
    let before = copies.len();
    for kind in [Kind::ACL_MEMCPY_HOST_TO_DEVICE, Kind::ACL_MEMCPY_DEVICE_TO_HOST] {
        let fits = |copy: &RawCopy| copy.kind == kind && copy.count == 1;
        let batched: Vec<_> = copies.iter().copied().filter(fits).collect();
        // SAFETY: the caller's promise.
        let succeeds = |part| unsafe { copy_batch(device, part) }.is_ok();
        // Repeating a copy does no harm, and a real failure will show again.
        if batched.len() >= BATCH_FROM && batched.chunks(MOST_IN_BATCH).all(succeeds) {
            copies.retain(|copy| !fits(copy));
        }
    }
    copies.len() < before
}

/// # Safety
/// As for [`batch`]. Each copy is one row, and all are of one kind.
pub(super) unsafe fn copy_batch(device: Device, copies: &[RawCopy]) -> Result<()> {
    let Some(&RawCopy { kind, .. }) = copies.first() else { return Ok(()) };
    let host = aclrtMemLocation { id: 0, type_: aclrtMemLocationType::ACL_MEM_LOCATION_TYPE_HOST };
    let npu = aclrtMemLocation {
        id: device.index().0,
        type_: aclrtMemLocationType::ACL_MEM_LOCATION_TYPE_DEVICE,
    };
    let (to, from) =
        if kind == Kind::ACL_MEMCPY_HOST_TO_DEVICE { (npu, host) } else { (host, npu) };
    let attribute = &mut sys::aclrtMemcpyBatchAttr { dstLoc: to, srcLoc: from, rsv: [0; 16] };
    let mut to: Vec<*mut c_void> = copies.iter().map(|copy| copy.to.cast()).collect();
    let mut from: Vec<*mut c_void> =
        copies.iter().map(|copy| copy.from.cast_mut().cast()).collect();
    let mut sizes: Vec<usize> = copies.iter().map(|copy| copy.width).collect();
    let (to, from, sizes) = (to.as_mut_ptr(), from.as_mut_ptr(), sizes.as_mut_ptr());
    let (acl, count) = (device.acl(), copies.len());
    // SAFETY: the arrays have an item for each copy, and one attribute covers them from copy 0 on.
    unsafe {
        call!(acl, aclrtMemcpyBatch(to, sizes, from, sizes, count, attribute, &mut 0, 1, &mut 0))
    }
}
