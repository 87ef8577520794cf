//! Chooses the process's one simulator: the shared library if it is there, else this copy.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::NonNull;
use std::sync::OnceLock;

use crate::abi;
use crate::settings::variable;

/// The file in a simulated CANN folder that holds the simulator.
pub const SHARED_LIBRARY: &str = "libascend_sim.so";

type Lookup = unsafe extern "C" fn(*const c_char) -> *mut c_void;

#[derive(Clone, Copy)]
pub(crate) enum Instance {
    Linked,
    Shared(Lookup),
}

static CHOSEN: OnceLock<Instance> = OnceLock::new();

/// The address of a simulated CANN function, such as `c"aclrtMalloc"`.
///
/// The first call settles which instance serves this process: see [`is_shared`].
pub fn symbol(name: &CStr) -> Option<NonNull<c_void>> {
    CHOSEN.get_or_init(Instance::probe).find(name)
}

/// Whether the simulator in use is the shared library, which native code in this process (such as
/// the datasystem's device plugin) reaches too.
///
/// That is so if a simulated CANN folder is already loaded, on the loader's path, or named by
/// `ASCEND_HOME_PATH`.
pub fn is_shared() -> bool {
    matches!(Instance::current(), Instance::Shared(_))
}

impl Instance {
    /// Settles nothing, because the caller may yet load a folder by its path.
    pub(crate) fn current() -> Self {
        CHOSEN.get().copied().unwrap_or_else(Self::probe)
    }

    fn probe() -> Self {
        let in_home = || open(format!("{}/lib64/{SHARED_LIBRARY}", variable("ASCEND_HOME_PATH")?));
        open(SHARED_LIBRARY.to_owned()).or_else(in_home).map_or(Self::Linked, Self::Shared)
    }

    pub(crate) fn find(self, name: &CStr) -> Option<NonNull<c_void>> {
        match self {
            Self::Linked => abi::find(name),
            // SAFETY: the library is never unloaded, and `name` is a C string.
            Self::Shared(lookup) => NonNull::new(unsafe { lookup(name.as_ptr()) }),
        }
    }
}

fn open(path: String) -> Option<Lookup> {
    let path = CString::new(path).ok()?;
    // SAFETY: both names are C strings. A library of this name is `ascend-sim-cdylib`, whose one
    // export has the type `Lookup`.
    unsafe {
        let library = NonNull::new(libc::dlopen(path.as_ptr(), libc::RTLD_NOW))?;
        let lookup = libc::dlsym(library.as_ptr(), c"ascend_sim_symbol".as_ptr());
        std::mem::transmute::<*mut c_void, Option<Lookup>>(lookup)
    }
}
