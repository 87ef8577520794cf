//! Sending and receiving weights.

use ::ray_ascend_weights::{ReceiveOptions, Route, SendOptions};

use crate::arguments::{Extensible, Text, answer, milliseconds, read_options, required};
use crate::client::ray_ascend_client;
use crate::status::{Error, Result, guard, ray_ascend_status};
use crate::weights::{ray_ascend_weights, read_cast};

/// The ways from a trainer to a worker, from the best. They are bits.
pub type ray_ascend_routes = u64;
pub const RAY_ASCEND_ROUTE_IPC: ray_ascend_routes = 1;
pub const RAY_ASCEND_ROUTE_HCCL: ray_ascend_routes = 2;
pub const RAY_ASCEND_ROUTE_RING: ray_ascend_routes = 4;
pub const RAY_ASCEND_ROUTE_STORE: ray_ascend_routes = 8;

const ROUTES: [(ray_ascend_routes, Route); 4] = [
    (RAY_ASCEND_ROUTE_IPC, Route::Ipc),
    (RAY_ASCEND_ROUTE_HCCL, Route::Hccl),
    (RAY_ASCEND_ROUTE_RING, Route::Ring),
    (RAY_ASCEND_ROUTE_STORE, Route::Store),
];

/// The options of `ray_ascend_weights_send`.
#[repr(C)]
pub struct ray_ascend_send_options<'a> {
    size: usize,
    /// This trainer's number, how many there are, and how many workers receive. Each count is 1 by
    /// default.
    rank: usize,
    world_size: usize,
    workers: usize,
    /// RAY_ASCEND_BFLOAT16 or RAY_ASCEND_FLOAT16, to let float32 go into the workers' such tensors.
    cast: i64,
    /// The routes that are not to be taken.
    avoid: ray_ascend_routes,
    /// How long to wait for the others to come, and for each of their steps. Ten minutes by default.
    wait_ms: u64,
    /// As in ray_ascend_publish_options.
    job: Text<'a>,
}

// SAFETY: it is a size, integers and a raw pointer, without padding.
unsafe impl Extensible for ray_ascend_send_options<'_> {
    const FIRST_SIZE: usize = 64;
}

/// The options of `ray_ascend_weights_receive`.
#[repr(C)]
pub struct ray_ascend_receive_options {
    size: usize,
    /// This worker's number among all that the trainers send to, and how many those are: 1 by default.
    rank: usize,
    world_size: usize,
    /// As in ray_ascend_send_options.
    wait_ms: u64,
}

// SAFETY: it is a size and more integers, without padding.
unsafe impl Extensible for ray_ascend_receive_options {
    const FIRST_SIZE: usize = 32;
}

/// Sends the tensors straight to the workers, as one rank's share of `version`.
///
/// Every trainer makes this call while every worker receives. A refusal by one fails it in all. A
/// lost worker is named in the error, and the others still get the version.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_weights_send(
    weights: Option<&ray_ascend_weights>,
    client: Option<&ray_ascend_client>,
    version: u64,
    options: *const ray_ascend_send_options,
) -> ray_ascend_status {
    guard(|| {
        let (weights, client) = (required("weights", weights)?, &required("client", client)?.0);
        // SAFETY: C's promise about sized structs.
        let given = unsafe { read_options(options) }?;
        let mut options =
            SendOptions::new(given.rank, given.world_size.max(1), given.workers.max(1));
        if let Some(wait) = milliseconds(given.wait_ms) {
            options = options.wait(wait);
        }
        if let Some(job) = given.job.optional("job")? {
            options = options.job(job);
        }
        let prepare = || -> Result<_> {
            if given.avoid >> ROUTES.len() != 0 {
                return Err(Error::invalid(
                    "`avoid` has a bit of no route: use RAY_ASCEND_ROUTE_*",
                ));
            }
            let avoided = ROUTES.iter().filter(|(bit, _)| given.avoid & bit != 0);
            let mut options =
                avoided.fold(options.clone(), |options, (_, route)| options.avoid(*route));
            if let Some(dtype) = read_cast(given.cast)? {
                options = options.cast(dtype);
            }
            Ok(options)
        };
        let publisher = &mut weights.sides()?.0;
        weights.reading(|named| {
            let (options, named) =
                named.and_then(|named| Ok((prepare()?, named))).inspect_err(|error| {
                    publisher.refuse_send(client, Some(version), error.text(), &options)
                })?;
            Ok(publisher.send(client, version, named, &options)?)
        })
    })
}

/// Overwrites the tensors with what the trainers send meanwhile, and gives its version.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_weights_receive(
    weights: Option<&ray_ascend_weights>,
    client: Option<&ray_ascend_client>,
    options: *const ray_ascend_receive_options,
    out: Option<&mut u64>,
) -> ray_ascend_status {
    answer(out, || {
        let (weights, client) = (required("weights", weights)?, &required("client", client)?.0);
        // SAFETY: C's promise about sized structs.
        let given = unsafe { read_options(options) }?;
        let mut options = ReceiveOptions::new(given.rank, given.world_size.max(1));
        if let Some(wait) = milliseconds(given.wait_ms) {
            options = options.wait(wait);
        }
        let puller = &mut weights.sides()?.1;
        weights.writing(|named| {
            let named =
                named.inspect_err(|error| puller.refuse_receive(client, error.text(), &options))?;
            Ok(puller.receive(client, named, &options)?)
        })
    })
}
