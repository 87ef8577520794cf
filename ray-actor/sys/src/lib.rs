//! Raw access to Ray's C++ worker. Programs use `ray-actor` instead.
//!
//! This crate embeds a C bridge to Ray's C++ API, compiles it against the installed [`SDK`] on
//! first use, and opens the result. `bridge/bridge.h` states each function's contract.
//!
//! This crate serves the other ray-ascend crates. It promises no stable API.

use std::path::Path;
use std::sync::OnceLock;

use sdk_loader::{Bridge, Installed, Library, Progress, Result, Sdk, Wheels};

#[allow(missing_docs, non_camel_case_types)]
mod bindings;

pub use bindings::*;

/// Ray with its C++ worker.
pub const SDK: Sdk = Sdk {
    name: "Ray",
    variable: "RAY_ASCEND_RAY_DIR",
    package: "ray",
    marker: "cpp/lib/libray_api.so",
    distributions: &["ray-cpp", "ray"],
    wheels: Wheels::Runnable,
    pinned: "2.61.0",
    tested: &["2.48", "2.54", "2.55", "2.61"],
};

/// The C bridge to [`SDK`].
pub const BRIDGE: Bridge = Bridge {
    name: "ray",
    files: &[
        ("bridge.h", include_str!("../bridge/bridge.h")),
        ("unpublished.h", include_str!("../bridge/unpublished.h")),
        ("overrides.h", include_str!("../bridge/overrides.h")),
        ("overrides.cc", include_str!("../bridge/overrides.cc")),
        ("failures.h", include_str!("../bridge/failures.h")),
        ("failures.cc", include_str!("../bridge/failures.cc")),
        ("bridge.cc", include_str!("../bridge/bridge.cc")),
    ],
    include_dir: "cpp/include",
    lib_dir: "cpp/lib",
    flags: &["-D_GLIBCXX_USE_CXX11_ABI=0", "-lray_api", "-pthread", "-ldl"],
};

/// Installs Ray unless it is there, and builds the bridge. Safe to repeat.
pub fn setup(progress: Progress) -> Result<Installed> {
    let sdk = SDK.find_or_install(progress)?;
    if !BRIDGE.path(&sdk)?.exists() {
        progress(&format!("Building the bridge to Ray {}", sdk.version));
    }
    BRIDGE.build(&sdk)?;
    Ok(sdk)
}

/// The bridge's functions. A process holds one Ray: that of the first call.
///
/// `copy` is the bridge as another machine built it for this version of Ray. With it, this machine
/// needs no compiler.
pub fn functions(sdk: &Installed, copy: Option<&Path>) -> Result<&'static Functions> {
    static FUNCTIONS: OnceLock<Functions> = OnceLock::new();
    if let Some(functions) = FUNCTIONS.get() {
        return Ok(functions);
    }
    let is_built = BRIDGE.path(sdk).is_ok_and(|own| own.exists());
    // SAFETY: the initialisers are the bridge's and Ray's, which only set up statics.
    let library = unsafe {
        match copy.filter(|_| !is_built) {
            Some(copy) => Library::open_with_dependency(copy, &sdk.root.join(SDK.marker)),
            None => Library::open(BRIDGE.build(sdk)?),
        }
    }?;
    // SAFETY: the bindings were generated from the header that this library implements.
    let functions = unsafe { Functions::resolve(|name| library.symbol(name)) }?;
    Ok(FUNCTIONS.get_or_init(|| functions))
}

impl<T: AsRef<[u8]> + ?Sized> From<&T> for rb_bytes {
    fn from(bytes: &T) -> Self {
        let bytes = bytes.as_ref();
        Self { data: bytes.as_ptr().cast(), length: bytes.len() }
    }
}
