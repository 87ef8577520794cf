//! What a worker can learn of published weights, and bring to its host, without a pull.

use std::ffi::{CString, c_char, c_void};

use ::ray_ascend_weights::{Prefetch, Published, newest};
use yr_transport::Tensors;

use crate::arguments::{Text, answer, create, read_options, required};
use crate::client::ray_ascend_client;
use crate::received::ray_ascend_tensors;
use crate::status::{Error, free, guard, ray_ascend_status};
use crate::weights::{ray_ascend_pull_options, ray_ascend_weights};

/// A prefetch that is under way or over.
pub struct ray_ascend_prefetch(Prefetch);

/// Whether any version is whole under `name`, and if so the number of the newest. It does not wait.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_weights_newest(
    client: Option<&ray_ascend_client>,
    name: Text,
    has_version: Option<&mut u64>,
    version: Option<&mut u64>,
) -> ray_ascend_status {
    guard(|| {
        let (has_version, version) =
            (required("has_version", has_version)?, required("version", version)?);
        let found = newest(&required("client", client)?.0, name.required("name")?)?;
        (*has_version, *version) = (found.is_some().into(), found.unwrap_or(0));
        Ok(())
    })
}

/// Waits for a version as a pull does, and gives a CPU tensor of zeros for each one that it has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_weights_allocate(
    client: Option<&ray_ascend_client>,
    name: Text,
    options: *const ray_ascend_pull_options,
    out: Option<&mut *mut ray_ascend_tensors>,
) -> ray_ascend_status {
    create(out, || {
        // SAFETY: C's promise about sized structs.
        let options = unsafe { read_options(options) }?.all()?;
        let found =
            Published::find(&required("client", client)?.0, name.required("name")?, &options)?;
        let tensors = Tensors::new(&found.zeros()?)?;
        ray_ascend_tensors::new(tensors)
    })
}

/// Begins to bring this worker's share of a version into host memory, on another thread. It writes no
/// tensor, and ends an earlier prefetch. A pull of that version, with the same cast, is then one
/// local copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_weights_prefetch(
    weights: Option<&ray_ascend_weights>,
    client: Option<&ray_ascend_client>,
    options: *const ray_ascend_pull_options,
    out: Option<&mut *mut ray_ascend_prefetch>,
) -> ray_ascend_status {
    create(out, || {
        let (weights, client) = (required("weights", weights)?, &required("client", client)?.0);
        // SAFETY: C's promise about sized structs.
        let options = unsafe { read_options(options) }?.all()?;
        let puller = &mut weights.sides()?.1;
        weights.reading(|named| Ok(ray_ascend_prefetch(puller.prefetch(client, named?, &options)?)))
    })
}

/// Whether `ray_ascend_prefetch_wait` would return at once.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_prefetch_is_over(
    prefetch: Option<&ray_ascend_prefetch>,
    out: Option<&mut u64>,
) -> ray_ascend_status {
    answer(out, || Ok(required("prefetch", prefetch)?.0.outcome().is_some().into()))
}

/// Waits until the version is on this host, and gives its number.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_prefetch_wait(
    prefetch: Option<&ray_ascend_prefetch>,
    out: Option<&mut u64>,
) -> ray_ascend_status {
    answer(out, || Ok(required("prefetch", prefetch)?.0.wait()?))
}

/// Frees it. The prefetch itself goes on.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_prefetch_free(prefetch: Option<Box<ray_ascend_prefetch>>) {
    free(prefetch);
}

/// Calls `each` with `context`, and the name of each published tensor of which the last pull took
/// nothing. A name is valid during its call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_weights_not_taken(
    weights: Option<&ray_ascend_weights>,
    client: Option<&ray_ascend_client>,
    each: Option<unsafe extern "C" fn(context: *mut c_void, name: *const c_char)>,
    context: *mut c_void,
) -> ray_ascend_status {
    guard(|| {
        let (each, client) = (required("each", each)?, &required("client", client)?.0);
        let names = required("weights", weights)?.sides()?.1.not_taken(client)?;
        for name in names {
            let name =
                CString::new(name).map_err(|_| Error::invalid("a name has a NUL: rename it"))?;
            // SAFETY: C's promise about its function.
            unsafe { each(context, name.as_ptr()) };
        }
        Ok(())
    })
}
