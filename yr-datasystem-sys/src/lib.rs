//! Raw access to the OpenYuanrong datasystem's client. Programs use `yr-transport` instead.
//!
//! The datasystem ships a C++ API only. This crate embeds a C bridge to it, compiles that against
//! the installed [`SDK`] on first use, and opens the result. `bridge/bridge.h` states each
//! function's contract.
//!
//! This crate serves the other ray-ascend crates. It promises no stable API.

use std::path::PathBuf;
use std::sync::OnceLock;

use sdk_loader::{Bridge, Installed, Library, Progress, Result, Sdk, Wheels};

#[allow(missing_docs, non_camel_case_types)]
mod bindings;

pub use bindings::*;

/// The datasystem: the worker program, the client library and its headers.
pub const SDK: Sdk = Sdk {
    name: "datasystem",
    variable: "RAY_ASCEND_DATASYSTEM_DIR",
    package: "yr/datasystem",
    marker: "lib/libdatasystem.so",
    distributions: &["openyuanrong-datasystem"],
    wheels: Wheels::UnpackedFor("3.11"),
    pinned: "0.8.1",
    tested: &["0.8.1"],
};

/// The C bridge to [`SDK`].
pub const BRIDGE: Bridge = Bridge {
    name: "datasystem",
    files: &[
        ("bridge.h", include_str!("../bridge/bridge.h")),
        ("guard.h", include_str!("../bridge/guard.h")),
        ("bridge.cc", include_str!("../bridge/bridge.cc")),
        ("mend.cc", include_str!("../bridge/mend.cc")),
        ("original.h", include_str!("../bridge/original.h")),
        ("dead_workers.cc", include_str!("../bridge/dead_workers.cc")),
        ("device_manager.h", include_str!("../bridge/device_manager.h")),
        ("events.cc", include_str!("../bridge/events.cc")),
        ("links.cc", include_str!("../bridge/links.cc")),
    ],
    include_dir: "include",
    lib_dir: "lib",
    flags: &[
        "-D_GLIBCXX_USE_CXX11_ABI=1",
        "-fno-access-control",
        // The only call of a newer compiler's that GCC 10's C++ library lacks, as on openEuler.
        "-D__throw_bad_array_new_length=__throw_bad_alloc",
        "-ldatasystem",
        "-ldl",
        "-pthread",
    ],
};

/// Mends of [`SDK`]'s worker program, which are preloaded into it.
pub const WORKER_MENDS: Bridge = Bridge {
    name: "datasystem-worker",
    files: &[
        ("original.h", include_str!("../bridge/original.h")),
        ("frozen_clients.cc", include_str!("../bridge/frozen_clients.cc")),
        ("marks.cc", include_str!("../bridge/marks.cc")),
        ("membership.cc", include_str!("../bridge/membership.cc")),
        ("unasked_head.cc", include_str!("../bridge/unasked_head.cc")),
        ("unknown_hosts.cc", include_str!("../bridge/unknown_hosts.cc")),
    ],
    flags: &["-D_GLIBCXX_USE_CXX11_ABI=1", "-ldl"],
    ..BRIDGE
};

/// Installs the datasystem unless it is there, and builds the bridge. Safe to repeat.
pub fn setup(progress: Progress) -> Result<Installed> {
    let sdk = SDK.find_or_install(progress)?;
    if !BRIDGE.is_compiled(&sdk) {
        progress(&format!("Building the bridge to datasystem {}", sdk.version));
    }
    BRIDGE.build(&sdk)?;
    WORKER_MENDS.build(&sdk)?;
    Ok(sdk)
}

/// The bridge's functions. The first call finds the SDK, and builds the bridge if it must.
pub fn functions() -> Result<&'static Functions> {
    static FUNCTIONS: OnceLock<Functions> = OnceLock::new();
    if let Some(functions) = FUNCTIONS.get() {
        return Ok(functions);
    }
    let library = open(BRIDGE.build(&SDK.find()?)?)?;
    // SAFETY: the bindings were generated from the header that this library implements.
    let functions = unsafe { Functions::resolve(|name| library.symbol(name)) }?;
    let logs = sdk_loader::home()?.join("logs");
    Ok(FUNCTIONS.get_or_init(|| {
        // SAFETY: the text outlives the call, and no client exists yet.
        unsafe { functions.yr_configure(logs.to_string_lossy().as_ref().into()) };
        functions
    }))
}

fn open(bridge: PathBuf) -> Result<Library> {
    // In an ordinary C++ actor, Ray's copies of gRPC and protobuf would displace the datasystem's.
    let ray_is_global = Library::global_scope().symbol(c"_ZN3ray8ShutdownEv").is_some();
    // SAFETY: the initialisers are the bridge's and the datasystem's, which only set up statics.
    unsafe { if ray_is_global { Library::open_deep_bound(bridge) } else { Library::open(bridge) } }
}

impl From<&str> for yr_text {
    fn from(text: &str) -> Self {
        Self { data: text.as_ptr().cast(), length: text.len() }
    }
}
