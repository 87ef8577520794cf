//! The C API. It has no Rust API: see `include/ray_ascend.h`, which is generated from this crate.
//!
//! C promises that each pointer is null or valid for the call. So a parameter is an `Option` of a
//! reference, or a wrapper that only C can make, and only arrays and foreign memory need `unsafe`.

// The names are C's, and cbindgen reads only what is `pub`.
#![allow(non_camel_case_types, unreachable_pub)]

#[cfg(panic = "abort")]
compile_error!("the C API turns panics into statuses, so it needs `panic = \"unwind\"`");

// cbindgen writes the header in this order. Blank lines keep rustfmt from sorting it.
mod arguments;
mod status;

mod device;
mod dtype;
mod tensor;

mod dlpack;
mod group;
mod movement;
mod reduction;
mod transfer;

mod client;
mod owner;
mod received;

mod layout;
mod weights;
mod weights_ahead;
mod weights_send;

/// Goes up when a release adds to this header. Nothing in it is ever changed or removed.
pub const RAY_ASCEND_ABI_VERSION: u32 = 1;

/// The library's `RAY_ASCEND_ABI_VERSION`. It serves any header of that version or a lower one.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_abi_version() -> u32 {
    RAY_ASCEND_ABI_VERSION
}
