//! Publishing and pulling weights.

use std::collections::HashMap;
use std::ffi::c_char;

use ::ray_ascend_weights::{PublishOptions, Publisher, PullOptions, Puller, withdraw};
use ascend_tensor::{DType, Tensor};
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
pub struct ray_ascend_publish_options<'a> {
    size: usize,
    /// This trainer's number, and how many must publish a version for it to be whole: 1 by default.
    rank: usize,
    world_size: usize,
    /// RAY_ASCEND_FLOAT32, RAY_ASCEND_BFLOAT16 or RAY_ASCEND_FLOAT16, to store all three as that.
    cast: i64,
    /// If not 0, a worker that holds the last version reads only what has changed since.
    deltas: u64,
    /// If not 0, vouches that the ranks which give this number are one run of the job, so that none
    /// waits for the others. Raise it whenever the job goes back to a checkpoint.
    attempt: u64,
    /// The names of the local tensors that are left out of the cast.
    keep_float32: *const *const c_char,
    keep_float32_count: usize,
    /// How long to wait for the other ranks to come, and again to finish. Ten minutes by default.
    wait_ms: u64,
    /// Any text that this job's ranks share and no other job has, or NULL.
    job: Text<'a>,
    /// If not 0, the last so many versions are held for workers that lag.
    keep: usize,
}

// SAFETY: it is a size, integers and raw pointers, without padding.
unsafe impl Extensible for ray_ascend_publish_options<'_> {
    const FIRST_SIZE: usize = 64;
}

/// The options of `ray_ascend_weights_pull`.
#[repr(C)]
pub struct ray_ascend_pull_options<'a> {
    size: usize,
    /// If not 0, only `version` will do. By default it is the newest whole one.
    has_version: u64,
    version: u64,
    /// How long to wait for it and for the team. Ten minutes by default.
    wait_ms: u64,
    /// RAY_ASCEND_FLOAT32, RAY_ASCEND_BFLOAT16 or RAY_ASCEND_FLOAT16, to let all three go into that.
    cast: i64,
    /// If not 0, all the weights are read even where their changes would do.
    forget: u64,
    /// The name of this worker's engine, or NULL. A team's workers all pull at the same time, and
    /// take one version or all fail. One that holds only a part of the model needs this or a version.
    team: Text<'a>,
    /// This worker's number in the team, and how many it has.
    rank: usize,
    world_size: usize,
    /// For a team, as in ray_ascend_publish_options.
    job: Text<'a>,
    /// If not 0, a version is refused that has tensors of which this worker holds nothing.
    strict: u64,
}

// SAFETY: it is a size, integers and raw pointers, without padding.
unsafe impl Extensible for ray_ascend_pull_options<'_> {
    const FIRST_SIZE: usize = 48;
}

impl ray_ascend_pull_options<'_> {
    /// A bad cast is told to the team, and that takes all the other options.
    fn without_cast(&self) -> Result<PullOptions> {
        let mut options = PullOptions::new().strict(self.strict != 0);
        if self.has_version != 0 {
            options = options.version(self.version);
        }
        if let Some(wait) = milliseconds(self.wait_ms) {
            options = options.wait(wait);
        }
        match self.team.optional("team")? {
            Some(team) => options = options.team(team, self.rank, self.world_size),
            None if self.rank != 0 || self.world_size != 0 => {
                return Err(Error::invalid("`rank` and `world_size` are a team's: set `team` too"));
            }
            None => (),
        }
        if let Some(job) = self.job.optional("job")? {
            options = options.job(job);
        }
        Ok(options)
    }

    pub(crate) fn all(&self) -> Result<PullOptions> {
        let options = self.without_cast()?;
        Ok(match read_cast(self.cast)? {
            Some(dtype) => options.cast(dtype),
            None => options,
        })
    }
}

/// What `ray_ascend_weights_describe` fills in.
#[repr(C)]
pub struct ray_ascend_weights_info {
    size: usize,
    /// 0 before the first pull or receive, and after one that failed midway.
    has_version: u64,
    /// The pulled or received version that the tensors hold all of.
    version: u64,
    /// What all the pulls and receives so far have read, of weights and of changes.
    bytes_read: u64,
    /// What all the sends and receives so far have moved by each route.
    bytes_by_ipc: u64,
    bytes_by_hccl: u64,
    bytes_by_ring: u64,
    bytes_by_store: u64,
}

// SAFETY: it is a size and more integers, without padding.
unsafe impl Extensible for ray_ascend_weights_info {
    const FIRST_SIZE: usize = 32;
}

impl ray_ascend_weights {
    pub(crate) fn sides(&self) -> Result<MutexGuard<'_, (Publisher, Puller)>> {
        let in_use = "`weights` is in use by another thread: make one call on it at a time";
        self.sides.try_lock().ok_or_else(|| Error::invalid(in_use))
    }

    /// Gives `work` the tensors with their names, or why they can't be read.
    pub(crate) fn reading<T>(&self, work: impl FnOnce(Result<Vec<(&String, &Tensor)>>) -> T) -> T {
        let locked = self.tensors.iter().map(|(name, tensor)| read(name, Some(tensor)));
        let locked = match locked.collect::<Result<Vec<_>>>() {
            Ok(locked) => locked,
            Err(error) => return work(Err(error)),
        };
        let tensors = locked.iter().chain(self.aliases.iter().map(|(_, place)| &locked[*place]));
        work(Ok(self.names().zip(tensors.map(|tensor| &**tensor)).collect()))
    }

    /// The same for overwriting them.
    pub(crate) fn writing<T>(
        &self,
        work: impl FnOnce(Result<Vec<(&String, &mut Tensor)>>) -> T,
    ) -> T {
        let locked = self.tensors.iter().map(|(name, tensor)| Target(Some(tensor)).write(name));
        let mut locked = match locked.collect::<Result<Vec<_>>>() {
            Ok(locked) => locked,
            Err(error) => return work(Err(error)),
        };
        let mut clones =
            Vec::from_iter(self.aliases.iter().map(|(_, place)| locked[*place].clone()));
        let tensors = locked.iter_mut().map(|tensor| &mut **tensor).chain(&mut clones);
        work(Ok(self.names().zip(tensors).collect()))
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        self.tensors.iter().map(|(name, _)| name).chain(self.aliases.iter().map(|(name, _)| name))
    }
}

pub(crate) fn read_cast(number: i64) -> Result<Option<DType>> {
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

/// Stores a snapshot of the tensors as one rank's share of `version`.
///
/// Every rank makes this call at the same time, and it returns once the version is whole. If it fails
/// in one rank, it fails in all. With an `attempt`, no rank waits.
///
/// The store must have room for two versions, or `keep` and one. The newest whole one outlasts its trainers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_weights_publish(
    weights: Option<&ray_ascend_weights>,
    client: Option<&ray_ascend_client>,
    version: u64,
    options: *const ray_ascend_publish_options,
) -> ray_ascend_status {
    guard(|| {
        let (weights, client) = (required("weights", weights)?, &required("client", client)?.0);
        // SAFETY: C's promise about sized structs.
        let given = unsafe { read_options(options) }?;
        let mut options = PublishOptions::new(given.rank, given.world_size.max(1));
        if given.keep != 0 {
            options = options.keep(given.keep);
        }
        if given.attempt != 0 {
            options = options.attempt(given.attempt);
        }
        if let Some(wait) = milliseconds(given.wait_ms) {
            options = options.wait(wait);
        }
        if let Some(job) = given.job.optional("job")? {
            options = options.job(job);
        }

        let prepare = || -> Result<_> {
            // SAFETY: C's promise about arrays.
            let uncast = unsafe { read_names(given.keep_float32, given.keep_float32_count) }?;
            let mut options = options.clone().deltas(given.deltas != 0);
            if let Some(dtype) = read_cast(given.cast)? {
                options = options.cast(dtype);
            }
            Ok(options.keep_float32(uncast.unwrap_or_default()))
        };
        let publisher = &mut weights.sides()?.0;
        weights.reading(|named| {
            let (options, named) =
                named.and_then(|named| Ok((prepare()?, named))).inspect_err(|error| {
                    publisher.refuse(client, Some(version), error.text(), &options)
                })?;
            Ok(publisher.publish(client, version, named, &options)?)
        })
    })
}

/// Overwrites the tensors with a whole version, and gives its number.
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
        let for_refusal = given.without_cast()?;
        let puller = &mut weights.sides()?.1;
        weights.writing(|named| {
            let (options, named) = named
                .and_then(|named| Ok((given.all()?, named)))
                .inspect_err(|error| puller.refuse(client, error.text(), &for_refusal))?;
            if given.forget != 0 {
                puller.forget();
            }
            Ok(puller.pull(client, named, &options)?)
        })
    })
}

/// Which version the tensors hold, and what has been moved.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_weights_describe(
    weights: Option<&ray_ascend_weights>,
    out: *mut ray_ascend_weights_info,
) -> ray_ascend_status {
    let find = || {
        let (publisher, puller) = &*required("weights", weights)?.sides()?;
        let (version, mut moved) = (puller.version(), publisher.bytes_sent());
        moved += puller.stats().bytes_by_route;
        Ok(ray_ascend_weights_info {
            size: 0,
            has_version: version.is_some().into(),
            version: version.unwrap_or(0),
            bytes_read: puller.stats().bytes_read,
            bytes_by_ipc: moved.ipc,
            bytes_by_hccl: moved.hccl,
            bytes_by_ring: moved.ring,
            bytes_by_store: moved.store,
        })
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
