//! Pinning ordinary host memory, so that a device can copy straight to and from it.
//!
//! A registration lasts for one call, and is never kept. The store's worker gives freed pages back
//! to the kernel, and a device would go on using the old ones while everyone else saw new ones.

use std::ffi::CStr;
use std::ops::Range;
use std::sync::OnceLock;
use std::{mem, ptr};

use ascend_acl_sys as sys;
use parking_lot::Mutex;

use super::plan::Unpinned;
use crate::Device;
use crate::runtime::call;
use crate::usage::overlap;

/// For less than this, a CPU's copy is taken to be cheaper than two calls to the driver.
const LEAST_BYTES_PER_RANGE: usize = 512 << 10;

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
    pub(super) unsafe fn of(device: Device, tensors: Vec<Unpinned>, bytes: usize) -> Option<Self> {
        let (ranges, _context) = (page_ranges(tensors), device.bind().ok()?);
        let is_worth_it = || bytes / ranges.len() >= LEAST_BYTES_PER_RANGE;
        if !(ranges.is_empty() || is_worth_it() && kernel_can_pin() && really_pins(device)) {
            return None;
        }
        let mut registration = Self::reserve(device, ranges)?;
        for range in &registration.ranges {
            let (start, size) = (ptr::with_exposed_provenance_mut(range.start), range.len() as u64);
            let flags = sys::ACL_HOST_REG_PINNED as u32;
            // SAFETY: each page holds some of a live allocation. Pinning changes no byte.
            unsafe { call!(device.acl(), aclrtHostRegisterV2(start, size, flags)) }.ok()?;
            registration.taken += 1;
        }
        Some(registration)
    }

    fn reserve(device: Device, ranges: Vec<Range<usize>>) -> Option<Self> {
        let mut registered = REGISTERED.lock();
        if registered.iter().any(|theirs| ranges.iter().any(|ours| overlap(ours, theirs))) {
            return None;
        }
        registered.extend_from_slice(&ranges);
        Some(Self { device, ranges, taken: 0 })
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

fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Before CANN 9.2, and with a driver that can't pin, a registration only records its range. Copies
/// then lose their safeguard for pageable memory. No call tells which it is, but only a record can
/// be made of a page that has no memory.
fn really_pins(device: Device) -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    // SAFETY: the page is mapped for this alone, and nothing reads or writes it.
    *ANSWER.get_or_init(|| unsafe {
        let (size, flags) = (page_size(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let page = libc::mmap(ptr::null_mut(), size, libc::PROT_NONE, flags, -1, 0);
        if page == libc::MAP_FAILED {
            return false;
        }
        let pinned = sys::ACL_HOST_REG_PINNED as u32;
        let is_refused =
            call!(device.acl(), aclrtHostRegisterV2(page, size as u64, pinned)).is_err();
        if !is_refused {
            let _ = device.acl().aclrtHostUnregister(page);
        }
        libc::munmap(page, size);
        is_refused
    })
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
