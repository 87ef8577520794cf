//! Starting ACL, once for the whole process.

use std::ptr;

use ascend_acl_sys::{self as sys, Functions};
use cann::Cann;
use parking_lot::Mutex;

use crate::{Error, Result, VisibleDevices};

/// Calls an ACL function, and turns a missing symbol or an error code into an [`Error`].
macro_rules! call {
    ($acl:expr, $function:ident($($argument:expr),* $(,)?)) => {
        cann::check(stringify!($function), $acl.$function($($argument),*))
            .map_err($crate::Error::from)
    };
}
pub(crate) use call;

/// Whether devices are simulated ones, as they are while `RAY_ASCEND_SIM` is set.
///
/// Their timings say nothing about an NPU. Asking loads CANN, so later changes to the variable
/// have no effect.
pub fn is_simulated() -> bool {
    Cann::get().is_ok_and(|cann| cann.libraries.is_simulated())
}

/// ACL, initialised. It is never finalized, because others in the process may be using it.
pub(crate) struct Runtime {
    pub(crate) acl: &'static Functions,
    pub(crate) device_count: u32,
    /// `ASCEND_RT_VISIBLE_DEVICES` as it was when ACL started, which is the only time ACL reads it.
    pub(crate) visible: Option<VisibleDevices>,
}

impl Runtime {
    /// Starts ACL on the first call, and again on later ones if that failed.
    pub(crate) fn get() -> Result<&'static Self> {
        static RUNTIME: Mutex<Option<&Runtime>> = Mutex::new(None);
        let mut runtime = RUNTIME.lock();
        match *runtime {
            Some(started) => Ok(started),
            None => Ok(runtime.insert(Box::leak(Box::new(Self::start()?)))),
        }
    }

    fn start() -> Result<Self> {
        let visible = VisibleDevices::from_env()?;
        let acl = &Cann::get().map_err(|error| Error::Unavailable(error.to_string()))?.acl;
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
