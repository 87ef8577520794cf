//! Starting ACL, and turning its codes into errors.

use std::ptr;
use std::sync::OnceLock;

use ascend_acl_sys::{self as sys, Functions};
use parking_lot::Mutex;

use crate::{Error, Result, VisibleDevices};

/// Calls an ACL function, and turns a missing symbol or an error code into an [`Error`].
macro_rules! call {
    ($acl:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $crate::acl::check(stringify!($function), $acl.$function($($argument),*))
    };
}
pub(crate) use call;

/// Whether devices are simulated ones, as they are while `RAY_ASCEND_SIM` is set.
///
/// Their timings say nothing about an NPU. Asking loads CANN, so later changes to the variable
/// have no effect.
pub fn is_simulated() -> bool {
    sys::Cann::get().is_ok_and(sys::Cann::is_simulated)
}

/// Whether other native code in the process, such as the datasystem's device plugin, can use our
/// device addresses. It cannot without CANN, or with the simulator that is linked into the program.
#[doc(hidden)]
pub fn is_runtime_shared() -> bool {
    sys::Cann::get().is_ok_and(sys::Cann::is_shared)
}

/// ACL, initialised. It is never finalized, because others in the process may be using it.
pub(crate) struct Runtime {
    pub(crate) acl: &'static Functions,
    pub(crate) device_count: u32,
    /// As CANN read it, once, at its start.
    pub(crate) visible: Option<VisibleDevices>,
}

impl Runtime {
    pub(crate) fn get() -> Result<&'static Self> {
        static RUNTIME: OnceLock<Runtime> = OnceLock::new();
        static STARTING: Mutex<()> = Mutex::new(());
        let _starting = STARTING.lock();
        if let Some(runtime) = RUNTIME.get() {
            return Ok(runtime);
        }
        let runtime = Self::start()?;
        Ok(RUNTIME.get_or_init(|| runtime))
    }

    fn start() -> Result<Self> {
        let visible = VisibleDevices::from_env()?;
        let acl = sys::load().map_err(|error| Error::Unavailable(error.to_string()))?;
        // SAFETY: a null path means no configuration file.
        match unsafe { call!(acl, aclInit(ptr::null())) } {
            Ok(()) | Err(Error::Acl { code: sys::ACL_ERROR_REPEAT_INITIALIZE, .. }) => {}
            Err(error) => return Err(error),
        }
        let mut device_count = 0;
        // SAFETY: the pointer is to a live integer.
        match unsafe { call!(acl, aclrtGetDeviceCount(&mut device_count)) } {
            Ok(()) | Err(Error::Acl { code: sys::ACL_ERROR_RT_NO_DEVICE, .. }) => {}
            Err(error) => return Err(error),
        }
        if let Some(visible) = &visible {
            visible.check_all_found(device_count)?;
        }
        Ok(Self { acl, device_count, visible })
    }
}

#[inline]
pub(crate) fn check(
    function: &'static str,
    result: Result<sys::aclError, sys::MissingSymbol>,
) -> Result<()> {
    match result? {
        sys::ACL_SUCCESS => Ok(()),
        code => Err(failure(function, code)),
    }
}

#[cold]
fn failure(function: &'static str, code: sys::aclError) -> Error {
    let advice = match code {
        sys::ACL_ERROR_RT_MEMORY_ALLOCATION => "Free some tensors",
        sys::ACL_ERROR_RT_NO_STREAM_RESOURCE | sys::ACL_ERROR_RT_NO_EVENT_RESOURCE => {
            "The device has run out of streams or events: drop the streams and communicators \
             that are not in use"
        }
        _ => "Check the device with `npu-smi info`, and CANN's log under ~/ascend/log",
    };
    let detail = match sys::recent_error_text() {
        Some(text) => format!(" ({text}). {advice}"),
        None => format!(". {advice}"),
    };
    Error::Acl { function, code, detail }
}
