//! The transport's client: put, get and delete.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use yr_transport::{Client, ClientOptions, Format, Handle, PutOptions};

use crate::arguments::{
    Extensible, Text, array, array_mut, create, milliseconds, read_options, required,
};
use crate::device::{self, ray_ascend_device};
use crate::owner::ray_ascend_owner;
use crate::received::ray_ascend_tensors;
use crate::status::{Error, RAY_ASCEND_ERROR_MALFORMED, Result, free, guard, ray_ascend_status};
use crate::tensor::{Target, ray_ascend_tensor, read_all, write_all};

/// A connection to a datasystem worker.
pub struct ray_ascend_client(pub(crate) Client);

/// The options of `ray_ascend_client_connect`.
#[repr(C)]
pub struct ray_ascend_client_options<'a> {
    size: usize,
    /// "host:port". By default YR_DS_WORKER_HOST and YR_DS_WORKER_PORT, with YR_DS_TOKEN.
    address: Text<'a>,
    /// For a worker that checks tokens.
    token: Text<'a>,
    /// For any one request to the worker. Ten seconds by default.
    timeout_ms: u64,
    /// How long this client's objects outlast it if it is killed. Thirty seconds by default.
    lease_ms: u64,
}

// SAFETY: it is a size, integers and raw pointers, without padding.
unsafe impl Extensible for ray_ascend_client_options<'_> {
    const FIRST_SIZE: usize = 40;
}

/// The options of `ray_ascend_put`. Each is on if it is not 0.
#[repr(C)]
pub struct ray_ascend_put_options {
    size: usize,
    /// Writes Python ray-ascend's layout, with a key for each tensor.
    upstream_format: u64,
    /// Stages NPU tensors in the store at once, instead of keeping a snapshot on the device.
    through_host: u64,
    /// Stores even an object of up to 16 KiB, which otherwise stays in its handle for good.
    never_inline: u64,
}

// SAFETY: it is a size and more integers, without padding.
unsafe impl Extensible for ray_ascend_put_options {
    const FIRST_SIZE: usize = 32;
}

fn parse(handle: Text) -> Result<Handle> {
    serde_json::from_str(handle.required("handle")?).map_err(|cause| {
        let text =
            format!("`handle` names no object ({cause}): pass the whole text of a put's handle");
        Error::new(RAY_ASCEND_ERROR_MALFORMED, text)
    })
}

/// # Safety
/// `names` is null, or points to `count` pointers that are each null or a string.
pub(crate) unsafe fn read_names<'a>(
    names: *const *const c_char,
    count: usize,
) -> Result<Option<Vec<&'a str>>> {
    if names.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller's promise, and `Text` is laid out as such a pointer.
    let names = unsafe { array::<Text>("names", names.cast(), count) }?;
    names.iter().map(|name| name.required("names")).collect::<Result<_>>().map(Some)
}

/// Connects to a worker. Only one on this host shares its memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_client_connect(
    options: *const ray_ascend_client_options,
    out: Option<&mut *mut ray_ascend_client>,
) -> ray_ascend_status {
    create(out, || {
        // SAFETY: C's promise about sized structs.
        let given = unsafe { read_options(options) }?;
        let mut options = match given.address.optional("address")? {
            Some(address) => ClientOptions::new(address),
            None => ClientOptions::from_env()?,
        };
        options = given.token.optional("token")?.into_iter().fold(options, ClientOptions::token);
        options = milliseconds(given.timeout_ms).into_iter().fold(options, ClientOptions::timeout);
        options = milliseconds(given.lease_ms).into_iter().fold(options, ClientOptions::lease);
        Ok(ray_ascend_client(options.connect()?))
    })
}

/// Connects to the worker that the variables name, or else to the one that this library runs for
/// this user on this host, as a Ray job does.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_client_find(
    out: Option<&mut *mut ray_ascend_client>,
) -> ray_ascend_status {
    create(out, || Ok(ray_ascend_client(Client::find()?)))
}

/// Frees a client. Its owners and the tensors that it got stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_client_free(client: Option<Box<ray_ascend_client>>) {
    free(client);
}

/// Stores a snapshot of tensors, all on the CPU or all on one NPU, as one object.
/// If `names` is NULL, they are named "0", "1" and so on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_put(
    client: Option<&ray_ascend_client>,
    names: *const *const c_char,
    tensors: *const *mut ray_ascend_tensor,
    count: usize,
    options: *const ray_ascend_put_options,
    out: Option<&mut *mut ray_ascend_owner>,
) -> ray_ascend_status {
    create(out, || {
        let client = &required("client", client)?.0;
        // SAFETY: C's promises about arrays and sized structs.
        let (names, tensors, given) = unsafe {
            (
                read_names(names, count)?,
                Target::array("tensors", tensors, count)?,
                read_options(options)?,
            )
        };
        let format = if given.upstream_format != 0 { Format::Upstream } else { Format::Packed };
        let options = PutOptions::new().format(format).through_host(given.through_host != 0);
        let options = if given.never_inline != 0 { options.inline_limit(0) } else { options };

        let tensors = read_all("tensors", tensors)?;
        let tensors = tensors.iter().map(|tensor| &**tensor);
        ray_ascend_owner::new(match names {
            Some(names) => client.put_with(names.into_iter().zip(tensors), &options)?,
            None => client.put_with(tensors, &options)?,
        })
    })
}

/// An object's tensors: on `RAY_ASCEND_CPU` as read-only views of the store's shared memory, and on
/// an NPU as writable copies. They stay valid after the object's release.
///
/// A view changes if a foreign client writes to the store, or if this process is frozen for longer
/// than the worker's `client_dead_timeout_s`. `ray_ascend_get_into` makes a copy instead.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_get(
    client: Option<&ray_ascend_client>,
    handle: Text,
    device: ray_ascend_device,
    out: Option<&mut *mut ray_ascend_tensors>,
) -> ray_ascend_status {
    create(out, || {
        let (client, handle) = (&required("client", client)?.0, parse(handle)?);
        ray_ascend_tensors::new(match device::npu_or_cpu(device)? {
            Some(npu) => client.get_on(&handle, npu)?,
            None => client.get(&handle)?,
        })
    })
}

/// These rows of each of an object's columns, as writable CPU tensors. The ragged column `x` is the
/// tensors `x:values` and `x:offsets`. From another host, little more than those rows crosses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_get_rows(
    client: Option<&ray_ascend_client>,
    handle: Text,
    rows: *const usize,
    count: usize,
    out: Option<&mut *mut ray_ascend_tensors>,
) -> ray_ascend_status {
    create(out, || {
        let (client, handle) = (&required("client", client)?.0, parse(handle)?);
        // SAFETY: C's promise about arrays.
        ray_ascend_tensors::new(client.get_rows(&handle, unsafe { array("rows", rows, count) }?)?)
    })
}

/// Like `ray_ascend_get` on the CPU for each handle, with few requests. `out` has room for `count`
/// pointers, and is written only on success.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_get_many(
    client: Option<&ray_ascend_client>,
    handles: *const *const c_char,
    count: usize,
    out: *mut *mut ray_ascend_tensors,
) -> ray_ascend_status {
    guard(|| {
        // SAFETY: C's promise about arrays, and `Text` is laid out as a pointer to a string.
        let (handles, out) = unsafe {
            (
                array::<Text>("handles", handles.cast(), count)?,
                array_mut("out", out.cast::<MaybeUninit<_>>(), count)?,
            )
        };
        let handles = handles.iter().copied().map(parse).collect::<Result<Vec<_>>>()?;
        let objects = required("client", client)?.0.get_many(&handles)?;
        let objects =
            objects.into_iter().map(ray_ascend_tensors::new).collect::<Result<Vec<_>>>()?;
        for (place, object) in out.iter_mut().zip(objects) {
            place.write(Box::into_raw(Box::new(object)));
        }
        Ok(())
    })
}

/// Overwrites tensors, all on the CPU or all on one NPU, with an object's of these names.
/// If `names` is NULL, there must be a tensor for each of the object's, in order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_get_into(
    client: Option<&ray_ascend_client>,
    handle: Text,
    names: *const *const c_char,
    tensors: *const *mut ray_ascend_tensor,
    count: usize,
) -> ray_ascend_status {
    guard(|| {
        let (client, handle) = (&required("client", client)?.0, parse(handle)?);
        // SAFETY: C's promise about arrays.
        let (names, tensors) =
            unsafe { (read_names(names, count)?, Target::array("tensors", tensors, count)?) };
        let mut tensors = write_all("tensors", tensors)?;
        let tensors = tensors.iter_mut().map(|tensor| &mut **tensor);
        Ok(match names {
            Some(names) => client.get_into(&handle, names.into_iter().zip(tensors)),
            None => client.get_into(&handle, tensors),
        }?)
    })
}

/// Deletes an object, whoever put it. One that is gone already is no error.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_delete(
    client: Option<&ray_ascend_client>,
    handle: Text,
) -> ray_ascend_status {
    guard(|| Ok(required("client", client)?.0.delete(&parse(handle)?)?))
}
