//! Device memory that the other processes of a host can copy from, with no call to HCCL.
//!
//! The driver takes the memory away from its importers when the exporter closes it or dies, and a
//! copy that is still under way then faults. So the two sides must agree on when to close.
//!
//! Each export has a known *sample* after its bytes, for an importer's [trial](crate::trial).
//!
//! For the crates of this project. Not a stable API.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering;
use std::time::Instant;

use ascend_acl_sys as sys;
use parking_lot::Mutex;

use crate::bulk::{self, Rows};
use crate::runtime::call;
use crate::trial::{FastRoute, SAMPLE_BYTES, Verdict, pattern};
use crate::{DType, Device, Error, PhysicalId, Result, Stream, Tensor};

/// The driver exports only from the start of a page. A smaller allocation may share one.
const SMALLEST_EXPORT: usize = 2 << 20;
const A3: &str = "Ascend910_93";
/// With the terminator.
const KEY_BYTES: usize = 65;

/// The keys that this process has open, each with its tensor if it is an export.
///
/// It is locked for every call, since CANN up to 9.1 changes its own list of them with no lock.
static OPEN: Mutex<BTreeMap<CString, Option<Tensor>>> = Mutex::new(BTreeMap::new());

/// Keeps a tensor alive, unchanged and open to any process that knows its key.
#[derive(Debug)]
pub struct Export(OpenKey);

/// Closes a key when dropped.
#[derive(Debug)]
struct OpenKey {
    device: Device,
    key: CString,
}

/// A `uint8` tensor that can be exported, of which the first so many `bytes` are the caller's. Its
/// memory goes straight back to the driver, since it may be as large as a model, and another
/// allocator such as torch's may need it.
pub fn allocate(device: Device, bytes: usize) -> Result<Tensor> {
    let sample = sample_after(DType::U8.byte_len(&[bytes])?);
    let mut tensor = Tensor::from_memory(device.allocate_once(sample.end.max(SMALLEST_EXPORT))?);
    tensor.slice_mut(sample)?.write_bytes(&pattern(SAMPLE_BYTES))?;
    Ok(tensor)
}

fn sample_after(bytes: usize) -> Range<usize> {
    let start = bytes.next_multiple_of(SAMPLE_BYTES);
    start..start + SAMPLE_BYTES
}

impl Export {
    /// Takes a tensor from [`allocate`], once queued work has written it.
    pub fn new(tensor: &Tensor) -> Result<Self> {
        let on_cpu = || Error::invalid("an export", "the tensor is on the CPU");
        let device = tensor.device().ok_or_else(on_cpu)?;
        let (start, size) = (tensor.ptr_for_reading()?.cast_mut().cast(), tensor.byte_len());
        // The readers are not known yet, so they cannot be listed.
        let flags = sys::ACL_RT_IPC_MEM_EXPORT_FLAG_DISABLE_PID_VALIDATION as u64;
        let (_context, mut key, mut open) = (device.bind()?, [0u8; KEY_BYTES + 1], OPEN.lock());
        let text = key.as_mut_ptr().cast();
        // SAFETY: the tensor has `size` bytes, and the key has room.
        let outcome = unsafe {
            call!(device.acl(), aclrtIpcMemGetExportKey(start, size, text, KEY_BYTES, flags))
        };
        let key = CStr::from_bytes_until_nul(&key).unwrap_or_default().to_owned();
        // A call that fails at the flag has already made its key, which must then be closed.
        if !key.is_empty() {
            open.insert(key.clone(), Some(tensor.clone()));
        }
        drop(open);
        let export = Self(OpenKey { device, key });
        outcome.map(|()| export)
    }

    /// What [`import`] needs. It names other memory, or none, on any other host.
    pub fn key(&self) -> &CStr {
        &self.0.key
    }
}

/// A `uint8` tensor of at least this size that stays exported for as long as it lives, and its key.
/// Whoever writes it must take turns with its importers, or they copy undefined bytes.
pub fn export_writable(device: Device, bytes: usize) -> Result<(Tensor, CString)> {
    let mut memory = allocate(device, bytes)?;
    let (start, size) = (memory.ptr_for_writing()?, memory.byte_len());
    let export = Export::new(&memory)?;
    let key = export.key().to_owned();
    // SAFETY: the export keeps the memory alive, and this is the only tensor that can write it.
    let tensor =
        unsafe { Tensor::from_raw_parts(start, DType::U8, &[size], Some(device), export) }?;
    Ok((tensor, key))
}

/// A read-only tensor of the exported bytes, for [queued](crate::bulk::queue) copies on `device`
/// alone. Success shows that the export still exists.
///
/// A process gets only one import of a key at a time. CANN would answer a second from its records,
/// and close both with the first.
///
/// # Safety
/// The key was made on this host, for memory that was [allocated](allocate) for this many `bytes`.
pub unsafe fn import(
    device: Device,
    (exporter, key): (PhysicalId, &CStr),
    bytes: usize,
    deadline: Option<Instant>,
) -> Result<Tensor> {
    let (route, sample) = (FastRoute::Import(exporter), sample_after(bytes));
    let wrong = || Error::Unavailable(Verdict::Wrong.to_string());
    if route.is_off(device) {
        return Err(wrong());
    }
    // A refusal may concern only this exporter, as in another container. So it turns nothing off.
    // SAFETY: the caller's promise.
    let whole = unsafe { open(device, (exporter, key), sample.end) }?;
    if is_imported(&whole) && route.verdict(device).is_none() {
        let (stream, mut own) = (Stream::new(device)?, device.zeros(DType::U8, &[SAMPLE_BYTES])?);
        let copy = [Rows::one((0, sample.start), (0, 0), SAMPLE_BYTES)];
        bulk::queue(&stream, &[&whole], &mut [&mut own], &copy, deadline)?.wait()?;
        route.keep(device, Verdict::of(&own.to_bytes()?, &pattern(SAMPLE_BYTES)));
    }
    if route.is_off(device) { Err(wrong()) } else { whole.slice(..bytes) }
}

/// # Safety
/// The key was made on this host, for at least this many `bytes`.
unsafe fn open(
    device: Device,
    (exporter, key): (PhysicalId, &CStr),
    bytes: usize,
) -> Result<Tensor> {
    let (_context, mut open) = (device.bind()?, OPEN.lock());
    match open.get(key) {
        // ACL is not documented to import a process's own export.
        Some(Some(own)) if own.device() == Some(device) => {
            return Ok(own.view(0, DType::U8, &[bytes])?.into_read_only());
        }
        Some(_) => return Err(Error::invalid("an import", "this process has the key open")),
        None => {}
    }
    let mut start = ptr::null_mut();
    // SAFETY: the pointer is to a live variable, and the key is a C string.
    let mut import = |flags| unsafe {
        call!(device.acl(), aclrtIpcMemImportByKey(&mut start, key.as_ptr(), flags))
    };
    // The flag also reaches a device that is not among the visible ones. The two dies of an A3 card
    // need no peer access, and may refuse it. Between any others, a copy without it could fault.
    let is_one_card = || {
        device.chip_name().starts_with(A3)
            && exporter.on_host() / 2 == device.physical_id().on_host() / 2
    };
    import(sys::ACL_RT_IPC_MEM_IMPORT_FLAG_ENABLE_PEER_ACCESS as u64)
        .or_else(|first| if is_one_card() { import(0).map_err(|_| first) } else { Err(first) })?;
    open.insert(key.to_owned(), None);
    drop(open);
    let owner = OpenKey { device, key: key.to_owned() };
    // SAFETY: the addresses are ours until `owner` closes them, and its exporter writes it only in turns.
    unsafe { Tensor::from_raw_parts(start.cast(), DType::U8, &[bytes], Some(device), owner) }
        .inspect(|tensor| tensor.memory().is_imported.store(true, Ordering::Relaxed))
        .map(Tensor::into_read_only)
}

/// Whether the tensor's memory is another process's, so that only a queued copy to this device may
/// read it.
pub fn is_imported(tensor: &Tensor) -> bool {
    tensor.memory().is_imported.load(Ordering::Relaxed)
}

impl Drop for OpenKey {
    fn drop(&mut self) {
        let (Ok(_context), mut open) = (self.device.bind(), OPEN.lock()) else { return };
        // SAFETY: this process opened the key, and none of its work uses an import of it any more.
        let close = || unsafe { call!(self.device.acl(), aclrtIpcMemClose(self.key.as_ptr())) };
        // If that fails, others may still reach an export's memory, so it stays in the list.
        if open.contains_key(&self.key) && close().is_ok() {
            let exported = open.remove(&self.key);
            drop((open, exported));
        }
    }
}
