//! The one CANN of a process, which tensors, collectives and the transport all share.
//!
//! CANN is Huawei's toolkit for Ascend NPUs. It holds ACL, the runtime, and HCCL, the collective
//! library. Nothing is linked: [`Cann::get`] finds it, or the simulator, when the program runs.
//!
//! This crate serves the other ray-ascend crates. It promises no stable API.

mod calls;
mod exit;
mod libraries;
mod operators;
mod reservation;

use std::sync::OnceLock;

use ascend_acl_sys::Functions;

pub use calls::{CallError, CopyKind, check, queue_copy, recent_error_text};
pub use exit::{Visit, guard_exit};
pub use libraries::{Libraries, LoadError};
pub use operators::operators;
pub use reservation::{HcclReservation, HcclUse};

static CANN: OnceLock<Cann> = OnceLock::new();

/// ACL, loaded for good but not necessarily initialised.
#[derive(Debug)]
pub struct Cann {
    /// Where ACL came from. HCCL is [opened beside it](Libraries::open_hccl).
    pub libraries: Libraries,
    /// ACL's functions.
    pub acl: Functions,
}

impl Cann {
    /// The process's CANN. The first call that succeeds decides which one that is.
    ///
    /// While `RAY_ASCEND_SIM` is set it is the simulator, and real CANN is never opened. Otherwise
    /// it is the first of: a copy that is already loaded, such as torch_npu's; the one under
    /// `ASCEND_HOME_PATH` or `ASCEND_TOOLKIT_HOME`; the one on the loader's path; and the one under
    /// `/usr/local/Ascend` or `~/Ascend`.
    pub fn get() -> Result<&'static Self, LoadError> {
        if let Some(cann) = CANN.get() {
            return Ok(cann);
        }
        let libraries = Libraries::open_acl()?;
        // SAFETY: the signatures are generated from CANN's headers, and CANN is never unloaded.
        let acl = unsafe { Functions::resolve(|name| libraries.symbol(name)) };
        Ok(CANN.get_or_init(|| Self { libraries, acl }))
    }
}
