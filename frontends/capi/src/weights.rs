//! Publishing and pulling weights.

use std::collections::HashMap;
use std::ffi::c_char;

use ::ray_ascend_weights::{PublishOptions, Publisher, PullOptions, Puller, withdraw};
use ascend_tensor::DType;
use parking_lot::{Mutex, MutexGuard};

use crate::arguments::{
    Extensible, Text, answer, create, describe, milliseconds, read_options, required,
};
use crate::client::{ray_ascend_client, read_names};
use crate::dtype;
use crate::layout::ray_ascend_layout;
use crate::status::{Error, Result, free, guard, ray_ascend_status};
use crate::tensor::{Target, ray_ascend_tensor, read};

/// One process's share of a model's weights. If two threads' calls on it meet, one is refused.
pub struct ray_ascend_weights {
    tensors: Vec<(String, ray_ascend_tensor)>,
    /// More names of those tensors, each with its tensor's place. A tensor can be locked only once.
    aliases: Vec<(String, usize)>,
    sides: Mutex<(Publisher, Puller)>,
}

/// The options of `ray_ascend_weights_publish`.
#[repr(C)]
pub struct ray_ascend_publish_options {
    size: usize,
    /// This trainer's number, and how many must publish a version for it to be whole: 1 by default.
    rank: usize,
    world_size: usize,
    /// RAY_ASCEND_BFLOAT16 or RAY_ASCEND_FLOAT16, to store float32 tensors as that.
    cast: i64,
    /// If not 0, a worker that holds the last version reads only what has changed since.
    deltas: u64,
    /// Which run of the job this is, from 1. Only ranks that give the same number make a version
    /// together. By default a rank that has restarted, or publishes a number again, starts a new
    /// attempt, and the others follow when they next publish.
    attempt: u64,
    /// The names of the local tensors that are left out of the cast.
    keep_float32: *const *const c_char,
    keep_float32_count: usize,
}

// SAFETY: it is a size, integers and a raw pointer, without padding.
unsafe impl Extensible for ray_ascend_publish_options {
    const FIRST_SIZE: usize = 64;
}

/// The options of `ray_ascend_weights_pull`.
#[repr(C)]
pub struct ray_ascend_pull_options {
    size: usize,
    /// If not 0, only `version` will do. By default it is the newest whole one.
    has_version: u64,
    version: u64,
    /// How long to wait for it to be whole. Ten minutes by default.
    wait_ms: u64,
    /// RAY_ASCEND_BFLOAT16 or RAY_ASCEND_FLOAT16, to let published float32 go into such tensors.
    cast: i64,
    /// Set it if you have written the tensors since the last pull, so that all of them are read.
    forget: u64,
}

// SAFETY: it is a size and more integers, without padding.
unsafe impl Extensible for ray_ascend_pull_options {
    const FIRST_SIZE: usize = 48;
}

/// What `ray_ascend_weights_describe` fills in.
#[repr(C)]
pub struct ray_ascend_weights_info {
    size: usize,
    /// 0 before the first pull, and after one that failed midway.
    has_version: u64,
    /// The pulled version that the tensors hold all of.
    version: u64,
    /// What all the pulls so far have read, of weights and of changes.
    bytes_read: u64,
}

// SAFETY: it is a size and more integers, without padding.
unsafe impl Extensible for ray_ascend_weights_info {
    const FIRST_SIZE: usize = 32;
}

impl ray_ascend_weights {
    fn sides(&self) -> Result<MutexGuard<'_, (Publisher, Puller)>> {
        let in_use = "`weights` is in use by another thread: make one call on it at a time";
        self.sides.try_lock().ok_or_else(|| Error::invalid(in_use))
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        self.tensors.iter().map(|(name, _)| name).chain(self.aliases.iter().map(|(name, _)| name))
    }
}

fn read_cast(number: i64) -> Result<Option<DType>> {
    (number != 0).then(|| dtype::from_number(number.try_into().unwrap_or(-1))).transpose()
}

/// The weights that trainers and workers know by `name`, made of these named tensors on any
/// devices.
///
/// It keeps the tensors alive. One that `layout` lacks, or all if that is NULL, is the whole of the
/// checkpoint's tensor of its own name. A tensor that is given under two names is tied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_weights_new(
    name: Text,
    layout: Option<&ray_ascend_layout>,
    names: *const *const c_char,
    tensors: *const *mut ray_ascend_tensor,
    count: usize,
    out: Option<&mut *mut ray_ascend_weights>,
) -> ray_ascend_status {
    create(out, || {
        let (name, layout) =
            (name.required("name")?, layout.map(ray_ascend_layout::to_layout).unwrap_or_default());
        // SAFETY: C's promise about arrays.
        let (names, given) =
            unsafe { (read_names(names, count)?, Target::array("tensors", tensors, count)?) };
        let names = required("names", names.or((count == 0).then(Vec::new)))?;
        let (mut tensors, mut aliases, mut places) = (Vec::new(), Vec::new(), HashMap::new());
        for (name, tensor) in names.into_iter().zip(given) {
            let tensor = required("tensors", tensor.0)?;
            match *places.entry(tensor.id()).or_insert(tensors.len()) {
                place if place < tensors.len() => aliases.push((name.to_owned(), place)),
                _ => tensors.push((name.to_owned(), tensor.clone())),
            }
        }
        let sides = Mutex::new((Publisher::new(name, layout.clone()), Puller::new(name, layout)));
        Ok(ray_ascend_weights { tensors, aliases, sides })
    })
}

/// Stores a snapshot of the tensors as one rank's share of `version`, and waits for nobody.
///
/// The store must have room for two versions. The newest whole one outlasts its trainers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_weights_publish(
    weights: Option<&ray_ascend_weights>,
    client: Option<&ray_ascend_client>,
    version: u64,
    options: *const ray_ascend_publish_options,
) -> ray_ascend_status {
    guard(|| {
        let (weights, client) = (required("weights", weights)?, &required("client", client)?.0);
        // SAFETY: C's promises about sized structs and arrays.
        let (given, uncast) = unsafe {
            let given = read_options(options)?;
            let uncast = read_names(given.keep_float32, given.keep_float32_count)?;
            (given, uncast.unwrap_or_default())
        };
        let options = PublishOptions::new(given.rank, given.world_size.max(1));
        let options = options.deltas(given.deltas != 0).keep_float32(uncast);
        let options = read_cast(given.cast)?.into_iter().fold(options, PublishOptions::cast);
        let options = if given.attempt != 0 { options.attempt(given.attempt) } else { options };

        let locked = weights.tensors.iter().map(|(name, tensor)| read(name, Some(tensor)));
        let locked = locked.collect::<Result<Vec<_>>>()?;
        let tensors = locked.iter().chain(weights.aliases.iter().map(|(_, place)| &locked[*place]));
        let named = weights.names().zip(tensors.map(|tensor| &**tensor));
        Ok(weights.sides()?.0.publish(client, version, named, &options)?)
    })
}

/// Overwrites the tensors with a whole version, and gives its number. If they hold that one
/// already, nothing is read.
///
/// It fails with RAY_ASCEND_ERROR_TIMEOUT if the wait ends, and with RAY_ASCEND_ERROR_EXPIRED if
/// the version has been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_weights_pull(
    weights: Option<&ray_ascend_weights>,
    client: Option<&ray_ascend_client>,
    options: *const ray_ascend_pull_options,
    out: Option<&mut u64>,
) -> ray_ascend_status {
    answer(out, || {
        let (weights, client) = (required("weights", weights)?, &required("client", client)?.0);
        // SAFETY: C's promise about sized structs.
        let given = unsafe { read_options(options) }?;
        let options =
            milliseconds(given.wait_ms).into_iter().fold(PullOptions::new(), PullOptions::wait);
        let options = read_cast(given.cast)?.into_iter().fold(options, PullOptions::cast);
        let options = if given.has_version != 0 { options.version(given.version) } else { options };

        let puller = &mut weights.sides()?.1;
        let locked = weights.tensors.iter().map(|(name, tensor)| Target(Some(tensor)).write(name));
        let mut locked = locked.collect::<Result<Vec<_>>>()?;
        let mut clones: Vec<_> =
            weights.aliases.iter().map(|(_, place)| locked[*place].clone()).collect();
        if given.forget != 0 {
            puller.forget();
        }
        let tensors = locked.iter_mut().map(|tensor| &mut **tensor).chain(&mut clones);
        Ok(puller.pull(client, weights.names().zip(tensors), &options.same_tensors(true))?)
    })
}

/// Which version the tensors hold.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_weights_describe(
    weights: Option<&ray_ascend_weights>,
    out: *mut ray_ascend_weights_info,
) -> ray_ascend_status {
    let find = || {
        let puller = &required("weights", weights)?.sides()?.1;
        let (version, bytes_read) = (puller.version(), puller.stats().bytes_read);
        let (has_version, version) = (version.is_some().into(), version.unwrap_or(0));
        Ok(ray_ascend_weights_info { size: 0, has_version, version, bytes_read })
    };
    // SAFETY: C's promise about sized structs.
    unsafe { describe(out, find) }
}

/// Frees the weights. What was published stays in the store.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_weights_free(weights: Option<Box<ray_ascend_weights>>) {
    free(weights);
}

/// Deletes every version that was published under `name`. Call it when no trainer is publishing.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_weights_withdraw(
    client: Option<&ray_ascend_client>,
    name: Text,
) -> ray_ascend_status {
    guard(|| Ok(withdraw(&required("client", client)?.0, name.required("name")?)?))
}
