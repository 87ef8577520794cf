//! Opening a device, and binding its context to a thread.

mod allocate;
mod pool;

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fmt, ptr};

use ascend_acl_sys::{self as sys, Functions};
use cann::Visit;
use parking_lot::Mutex;

pub use allocate::MemoryInfo;
use pool::Pool;

use crate::runtime::{Runtime, call};
use crate::stream::Queue;
use crate::{DeviceIndex, Error, PhysicalId, Result, Stream};

/// One NPU. It is cheap to copy, and any thread may use it.
///
/// A device stays open until the process ends: a reset would also destroy what others in the
/// process, such as torch_npu, keep on it.
#[derive(Clone, Copy)]
pub struct Device(&'static State);

struct State {
    acl: &'static Functions,
    index: DeviceIndex,
    physical_id: PhysicalId,
    chip_name: String,
    context: Context,
    npu_pool: Pool,
    pinned_pool: Pool,
    /// The device's streams, which an allocation asks for the memory of their finished work.
    queues: Mutex<Vec<Weak<Queue>>>,
    leaked_bytes: AtomicUsize,
    has_stopped: AtomicBool,
}

struct Context(sys::aclrtContext);

// SAFETY: ACL lets any number of threads make one context current.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Device {
    /// The number of devices that this process can see. The first call loads and starts CANN.
    pub fn count() -> Result<u32> {
        Ok(Runtime::get()?.device_count)
    }

    /// Opens the device at a position among the visible ones.
    pub fn open(index: DeviceIndex) -> Result<Self> {
        static OPEN: Mutex<Vec<Device>> = Mutex::new(Vec::new());
        let runtime = Runtime::get()?;
        if index.0 >= runtime.device_count {
            let count = runtime.device_count;
            return Err(Error::Unavailable(format!(
                "there is no NPU at index {index}: this process sees {count}, numbered from 0. \
                 Open an id that Ray assigned with `Device::open_physical`"
            )));
        }
        let mut open = OPEN.lock();
        if let Some(&device) = open.iter().find(|device| device.index() == index) {
            return Ok(device);
        }
        let device = Self::start(runtime, index)?;
        open.push(device);
        Ok(device)
    }

    /// Opens a device by its number on the machine, which is what Ray assigns.
    pub fn open_physical(id: PhysicalId) -> Result<Self> {
        let runtime = Runtime::get()?;
        let count = runtime.device_count;
        match &runtime.visible {
            Some(visible) => Self::open(visible.index_of(id).ok_or_else(|| {
                Error::Unavailable(format!(
                    "NPU {id} is hidden by ASCEND_RT_VISIBLE_DEVICES={visible}: add it to that \
                     list before the process starts"
                ))
            })?),
            None if id.0 < count => Self::open(DeviceIndex(id.0)),
            None => Err(Error::Unavailable(format!(
                "there is no NPU {id}: this machine has {count}, numbered from 0"
            ))),
        }
    }

    /// The device's position among the visible ones.
    pub fn index(self) -> DeviceIndex {
        self.0.index
    }

    /// The device's number on the machine.
    pub fn physical_id(self) -> PhysicalId {
        self.0.physical_id
    }

    /// CANN's name for the chip, such as `Ascend910B3`.
    pub fn chip_name(self) -> &'static str {
        &self.0.chip_name
    }

    /// Makes the device's context current on this thread until the guard is dropped.
    ///
    /// Only raw calls to CANN need this. Everything in this crate does it by itself.
    pub fn bind(self) -> Result<BoundContext> {
        let (acl, context) = (self.acl(), self.0.context.0);
        let mut guard = BoundContext::save(acl)?;
        if guard.previous == context {
            guard.previous = ptr::null_mut();
        } else {
            // SAFETY: we never reset the device, so its context lives.
            unsafe { call!(acl, aclrtSetCurrentContext(context)) }?;
        }
        Ok(guard)
    }

    /// Whether a failed task has stopped the device for the rest of this process's life, as it does
    /// on A3 and beside torch_npu. A fresh stream then takes no work.
    #[doc(hidden)]
    pub fn has_stopped(self) -> bool {
        let refuses_work = |stream: Stream| {
            let work = stream.begin("probe", Duration::from_secs(10));
            let event = work.and_then(|work| work.launch(|_| Ok::<_, Error>(())));
            matches!(event.and_then(|event| event.wait()), Err(Error::Acl { .. }))
        };
        if !self.0.has_stopped.load(Ordering::Relaxed) && Stream::new(self).is_ok_and(refuses_work)
        {
            self.0.has_stopped.store(true, Ordering::Relaxed);
        }
        self.0.has_stopped.load(Ordering::Relaxed)
    }

    /// The one device of a model of ACL.
    #[cfg(test)]
    pub(crate) fn over(acl: Functions) -> Self {
        let runtime = Runtime { acl: Box::leak(Box::new(acl)), device_count: 1, visible: None };
        Self::start(&runtime, DeviceIndex(0)).unwrap()
    }

    pub(crate) fn acl(self) -> &'static Functions {
        self.0.acl
    }

    pub(crate) fn add_queue(self, queue: &Arc<Queue>) {
        let mut queues = self.0.queues.lock();
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(Arc::downgrade(queue));
    }

    /// Makes each stream let go of the memory of its finished work.
    fn collect_finished(self) {
        let queues: Vec<_> = self.0.queues.lock().iter().filter_map(Weak::upgrade).collect();
        queues.iter().for_each(|queue| queue.advance());
    }

    pub(crate) fn count_leak(self, bytes: usize) {
        self.0.leaked_bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    fn start(runtime: &Runtime, index: DeviceIndex) -> Result<Self> {
        let acl = runtime.acl;
        let _restore = BoundContext::save(acl)?;
        let mut context = ptr::null_mut();
        // SAFETY: the index is in range, the pointer is to a live variable, and the name is either
        // null or a C string that ACL keeps.
        let chip_name = unsafe {
            call!(acl, aclrtSetDevice(index.0.cast_signed()))?;
            call!(acl, aclrtGetCurrentContext(&mut context))?;
            let name = acl.aclrtGetSocName()?;
            if name.is_null() { c"unknown" } else { CStr::from_ptr(name) }
        };
        cann::guard_exit();
        let listed =
            runtime.visible.as_ref().and_then(|visible| visible.ids().get(index.0 as usize));
        let state = State {
            acl,
            index,
            physical_id: listed.copied().unwrap_or(PhysicalId(index.0)),
            chip_name: chip_name.to_string_lossy().into_owned(),
            context: Context(context),
            npu_pool: Pool::default(),
            pinned_pool: Pool::default(),
            queues: Mutex::default(),
            leaked_bytes: AtomicUsize::new(0),
            has_stopped: AtomicBool::new(false),
        };
        Ok(Self(Box::leak(Box::new(state))))
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "npu:{}", self.index())?;
        if self.index().0 != self.physical_id().0 {
            write!(f, " (physical id {})", self.physical_id())?;
        }
        Ok(())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self}, {})", self.chip_name())
    }
}

/// Gives the thread its previous context back when dropped. See [`Device::bind`].
///
/// ACL cannot unbind a thread, so one that had no context keeps the device's.
#[derive(Debug)]
#[must_use = "the previous context comes back when this is dropped"]
pub struct BoundContext {
    acl: &'static Functions,
    previous: sys::aclrtContext,
    _visit: Visit,
}

impl BoundContext {
    fn save(acl: &'static Functions) -> Result<Self> {
        let exiting = || Error::Unavailable("the process is exiting, and CANN with it".to_owned());
        let visit = Visit::begin().ok_or_else(exiting)?;
        let mut previous = ptr::null_mut();
        // SAFETY: the pointer is to a live variable.
        if unsafe { acl.aclrtGetCurrentContext(&mut previous) } != Ok(sys::ACL_SUCCESS) {
            previous = ptr::null_mut();
        }
        Ok(Self { acl, previous, _visit: visit })
    }
}

impl Drop for BoundContext {
    fn drop(&mut self) {
        if !self.previous.is_null() {
            // SAFETY: this context was current on this thread when the guard was made.
            let _ = unsafe { self.acl.aclrtSetCurrentContext(self.previous) };
        }
    }
}
