//! Pinning ordinary host memory, so that a device can copy straight to and from it.
//!
//! A registration lasts for one call, and is never kept. The store's worker gives freed pages back
//! to the kernel, and a device would go on using the old ones while everyone else saw new ones.

use std::ffi::CStr;
use std::ops::Range;
use std::time::Instant;
use std::{io, mem, ptr};

use ascend_acl_sys as sys;
use parking_lot::Mutex;

use super::plan::Unpinned;
use crate::cpu::page_size;
use crate::runtime::call;
use crate::trial::FastRoute;
use crate::usage::overlap;
use crate::{Device, Error, Result, Stream};

/// For less than this, a CPU's copy is taken to be cheaper than two calls to the driver.
const LEAST_BYTES_PER_RANGE: usize = 512 << 10;
const CANNOT_PIN: &str = "pinning such pages needs CANN 9.2 and its driver";

/// The pages that calls under way have registered. Not every CANN refuses to register one twice.
static REGISTERED: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());

/// Unregisters its ranges when dropped.
pub(super) struct Registration {
    device: Device,
    ranges: Vec<Range<usize>>,
    /// How many of those ACL has taken.
    taken: usize,
}

impl Registration {
    /// Registers the pages of all the `tensors` for a copy of so many `bytes`, or none of them, as
    /// when another thread has one.
    ///
    /// # Safety
    /// Their allocations stay mapped while the result lives.
    pub(super) unsafe fn of(
        device: Device,
        tensors: Vec<Unpinned>,
        bytes: usize,
        deadline: Option<Instant>,
    ) -> Option<Self> {
        let ranges = page_ranges(tensors);
        let is_wanted = ranges.is_empty()
            || bytes / ranges.len() >= LEAST_BYTES_PER_RANGE
                && FastRoute::Registration.passes(device, deadline);
        // SAFETY: the caller's promise.
        is_wanted.then(|| unsafe { Self::new(device, ranges) }.ok())?
    }

    /// # Safety
    /// The ranges are disjoint whole pages, which stay mapped while the result lives.
    pub(super) unsafe fn new(device: Device, ranges: Vec<Range<usize>>) -> Result<Self> {
        let _context = device.bind()?;
        let mut registered = REGISTERED.lock();
        if registered.iter().any(|theirs| ranges.iter().any(|ours| overlap(ours, theirs))) {
            return Err(Error::Unavailable("another thread has registered those pages".to_owned()));
        }
        registered.extend_from_slice(&ranges);
        drop(registered);
        let mut registration = Self { device, ranges, taken: 0 };
        for range in &registration.ranges {
            // SAFETY: the caller's promise.
            unsafe { register(device, range) }?;
            registration.taken += 1;
        }
        Ok(registration)
    }

    /// Ends it, unless the stream's work may still use the pages.
    pub(super) fn end_after(self, stream: &Stream) {
        if stream.last_event().is_abandoned() {
            mem::forget(self);
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let Ok(_context) = self.device.bind() else { return };
        for range in &self.ranges[..self.taken] {
            let start = ptr::with_exposed_provenance_mut(range.start);
            // SAFETY: we registered this range, and the work that used it has ended.
            let _ = unsafe { self.device.acl().aclrtHostUnregister(start) };
        }
        REGISTERED.lock().retain(|range| !self.ranges.contains(range));
    }
}

/// Disjoint ranges of whole pages. The tensors of one allocation share a range, with all between.
fn page_ranges(mut tensors: Vec<Unpinned>) -> Vec<Range<usize>> {
    let page = page_size();
    tensors.sort_unstable_by_key(|tensor| tensor.addresses.start);
    let (mut ranges, mut last_allocation) = (Vec::<Range<usize>>::new(), None);
    for Unpinned { addresses, allocation } in tensors {
        let pages = addresses.start / page * page..addresses.end.next_multiple_of(page);
        let is_same = last_allocation.replace(allocation) == Some(allocation);
        match ranges.last_mut() {
            Some(last) if is_same || pages.start <= last.end => last.end = last.end.max(pages.end),
            _ => ranges.push(pages),
        }
    }
    ranges
}

/// # Safety
/// The device's context is current, and the pages are mapped. Pinning changes no byte.
unsafe fn register(device: Device, pages: &Range<usize>) -> Result<()> {
    let (start, size) = (ptr::with_exposed_provenance_mut(pages.start), pages.len() as u64);
    // SAFETY: the caller's promise.
    unsafe {
        call!(device.acl(), aclrtHostRegisterV2(start, size, sys::ACL_HOST_REG_PINNED as u32))
    }
}

/// One page of shared memory, as the store's are.
pub(super) struct Page(usize);

impl Page {
    pub(super) fn new(protection: libc::c_int) -> Result<Self> {
        let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
        // SAFETY: a new mapping disturbs no other.
        match unsafe { libc::mmap(ptr::null_mut(), page_size(), protection, flags, -1, 0) } {
            libc::MAP_FAILED => Err(Error::Unavailable(io::Error::last_os_error().to_string())),
            start => Ok(Self(start.expose_provenance())),
        }
    }

    pub(super) fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0)
    }

    pub(super) fn range(&self) -> Range<usize> {
        self.0..self.0 + page_size()
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and whoever used it kept this alive.
        unsafe { libc::munmap(self.start().cast(), page_size()) };
    }
}

/// Why a copy with registered memory must not even be tried here, since it could fault.
///
/// Before CANN 9.2, and with a driver that can't pin, a registration only records its range. Copies
/// then lose their safeguard for pageable memory. No call tells which it is, but only a record can
/// be made of a page that has no memory.
pub fn why_not(device: Device) -> Result<Option<String>> {
    if !kernel_can_pin() {
        return Ok(Some("pinning such pages needs Linux 5.19, CANN 9.2 and its driver".to_owned()));
    }
    let (page, _context) = (Page::new(libc::PROT_NONE)?, device.bind()?);
    // SAFETY: the page is mapped for this alone, and nothing reads or writes it.
    if let Err(error) = unsafe { register(device, &page.range()) } {
        return Ok(error.is_unsupported().then(|| CANNOT_PIN.to_owned()));
    }
    // SAFETY: it has just been registered.
    let _ = unsafe { device.acl().aclrtHostUnregister(page.start().cast()) };
    Ok(Some(CANNOT_PIN.to_owned()))
}

/// The driver does not trust Linux before 5.19 to keep such pages in place.
fn kernel_can_pin() -> bool {
    // SAFETY: `utsname` is plain data, which `uname` fills with C strings.
    let release = unsafe {
        let mut system: libc::utsname = mem::zeroed();
        libc::uname(&mut system);
        CStr::from_ptr(system.release.as_ptr()).to_string_lossy().into_owned()
    };
    let mut numbers = release.split(|one: char| !one.is_ascii_digit()).flat_map(str::parse::<u32>);
    (numbers.next(), numbers.next()) >= (Some(5), Some(19))
}
