//! The Ascend simulator as a folder that looks like a CANN installation.
//!
//! Native code, Python and this project's own loader can all use such a folder. Its libraries are
//! thin forwarders to one `libascend_sim.so`, so a process has a single simulator, which
//! `ascend_sim`'s controls reach too.
//!
//! ```
//! use ascend_sim_cdylib::{Layout, Toolkit};
//!
//! let folder = tempfile::tempdir()?;
//! let cann = Toolkit::new(Layout::Split).without("HcclBarrier").install(folder.path())?;
//! assert!(cann.libraries().join("libhcomm.so").exists());
//!
//! let mut client = std::process::Command::new("my-program");
//! client.envs(cann.variables());
//! # Ok::<(), std::io::Error>(())
//! ```

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{self, NonNull};

mod layout;
mod toolkit;

pub use layout::Layout;
pub use toolkit::{Installed, Toolkit};

/// The shared library's one export: `dlsym` for the simulated functions.
///
/// # Safety
///
/// `name` must be a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn ascend_sim_symbol(name: *const c_char) -> *mut c_void {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) };
    ascend_sim::export::find(name).map_or(ptr::null_mut(), NonNull::as_ptr)
}
