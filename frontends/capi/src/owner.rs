//! What a put returns.

use std::ffi::{CString, c_char};
use std::time::Duration;

use yr_transport::Owner;

use crate::arguments::{answer, required};
use crate::status::{Error, RAY_ASCEND_ERROR_INTERNAL, Result, free, guard, ray_ascend_status};

/// Keeps an object in the store, until it is released, detached or freed.
pub struct ray_ascend_owner {
    /// `None` once it is released or detached.
    owner: Option<Owner>,
    handle: CString,
}

impl ray_ascend_owner {
    pub(crate) fn new(owner: Owner) -> Result<Self> {
        let json = serde_json::to_vec(owner.handle()).ok().and_then(|json| CString::new(json).ok());
        let handle =
            json.ok_or_else(|| Error::new(RAY_ASCEND_ERROR_INTERNAL, "a handle has no JSON form"))?;
        Ok(Self { owner: Some(owner), handle })
    }
}

fn end(owner: Option<&mut ray_ascend_owner>) -> Result<Owner> {
    let ended = || Error::invalid("the owner was released or detached already: free it");
    required("owner", owner)?.owner.take().ok_or_else(ended)
}

/// What readers need to get the object: one line of JSON, as Rust and `ray-ascend store` use it.
/// The text is valid until the owner is freed.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_owner_handle(
    owner: Option<&ray_ascend_owner>,
    out: Option<&mut *const c_char>,
) -> ray_ascend_status {
    answer(out, || Ok(required("owner", owner)?.handle.as_ptr()))
}

/// Deletes the object, and waits until no reader can get it. The owner must still be freed.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_owner_release(
    owner: Option<&mut ray_ascend_owner>,
) -> ray_ascend_status {
    guard(|| Ok(end(owner)?.release()?))
}

/// Leaves the object in the store for `ttl_ms`, rounded up to seconds, or with `UINT64_MAX` until
/// it is deleted. If this fails, the object is deleted. The owner must still be freed.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_owner_detach(
    owner: Option<&mut ray_ascend_owner>,
    ttl_ms: u64,
) -> ray_ascend_status {
    let ttl = if ttl_ms == u64::MAX { Duration::MAX } else { Duration::from_millis(ttl_ms) };
    guard(|| Ok(end(owner)?.detach(ttl).map(drop)?))
}

/// Frees an owner. Unless it was detached, that deletes the object, without waiting.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_owner_free(owner: Option<Box<ray_ascend_owner>>) {
    free(owner);
}
