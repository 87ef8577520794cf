use std::error::Error as _;
use std::ffi::{CStr, c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::ptr::NonNull;

use libloading::os::unix;

use crate::{Error, Result};

/// The address of something in a library.
pub type Symbol = NonNull<c_void>;

/// A shared library that is never unloaded, since the SDKs leave threads running in theirs.
#[derive(Debug)]
pub struct Library(ManuallyDrop<unix::Library>);

impl Library {
    /// Opens a library, keeping its symbols out of the global scope.
    /// A bare file name is looked for on the loader's path.
    ///
    /// # Safety
    /// The library's initialisers run, and must be sound.
    pub unsafe fn open(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::open_with(path.as_ref(), 0) }
    }

    /// Like [`Library::open`], but the library prefers its own dependencies' symbols to those that
    /// are already global. AddressSanitizer refuses this.
    ///
    /// # Safety
    /// As for [`Library::open`].
    pub unsafe fn open_deep_bound(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::open_with(path.as_ref(), libc::RTLD_DEEPBIND) }
    }

    /// Opens a [bridge](crate::Bridge) that was built elsewhere, against this machine's copy of the
    /// SDK's library. A bridge looks beside itself first, so both are linked into a new folder.
    ///
    /// # Safety
    /// As for [`Library::open`].
    pub unsafe fn open_with_dependency(bridge: &Path, dependency: &Path) -> Result<Self> {
        let failed = |error: std::io::Error| Error::Open {
            path: bridge.to_owned(),
            cause: error.to_string(),
        };
        let folder = tempfile::tempdir().map_err(failed)?;
        let link = |file: &Path| folder.path().join(file.file_name().unwrap_or_default());
        for file in [bridge, dependency] {
            symlink(file, link(file)).map_err(failed)?;
        }
        // SAFETY: the caller's promise.
        unsafe { Self::open(link(bridge)) }
    }

    /// The library of this name, if something in the process has loaded it already.
    pub fn loaded(name: impl AsRef<Path>) -> Option<Self> {
        // SAFETY: with RTLD_NOLOAD no initialiser runs.
        unsafe { Self::open_with(name.as_ref(), libc::RTLD_NOLOAD) }.ok()
    }

    /// The process's global scope: the program and all that was loaded globally.
    pub fn global_scope() -> Self {
        Self(ManuallyDrop::new(unix::Library::this()))
    }

    /// Looks a symbol up in this library and its dependencies.
    pub fn symbol(&self, name: &CStr) -> Option<Symbol> {
        // SAFETY: the symbol is only taken as an address.
        let symbol = unsafe { self.0.get::<*mut c_void>(name.to_bytes_with_nul()) };
        NonNull::new(symbol.ok()?.into_raw())
    }

    unsafe fn open_with(path: &Path, flags: c_int) -> Result<Self> {
        let flags = flags | libc::RTLD_NOW | libc::RTLD_LOCAL;
        // SAFETY: the caller vouches for the initialisers, and finalisers run only at exit.
        let library = unsafe { unix::Library::open(Some(path), flags) }.map_err(|error| {
            let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
            Error::Open { path: path.to_owned(), cause }
        })?;
        Ok(Self(ManuallyDrop::new(library)))
    }
}
