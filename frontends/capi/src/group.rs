//! Joining, watching and leaving a communicator, which the C API calls a group.

use std::ffi::c_void;

use hccl::{Communicator, Options, Queued, TcpRendezvous, Work};

use crate::arguments::{Extensible, Text, answer, create, milliseconds, read_options, required};
use crate::device::{self, ray_ascend_device};
use crate::status::{Error, Result, free, guard, ray_ascend_status};

/// One rank's membership of a group of NPUs. All ranks call the same collectives in the same order.
///
/// Any failure but a refusal poisons the group: free it on every rank, and join anew.
pub struct ray_ascend_group(Communicator<Queued>);

/// NULL makes an operation block until it is done. With an `aclrtStream` in the default context of
/// the group's device it is queued instead: after that stream's earlier work, before its later.
/// If the ranks disagree about a queued call, `ray_ascend_group_synchronize` fails.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct ray_ascend_stream(*mut c_void);

/// For a group's `check`. It saves one small exchange a call, but ranks that disagree about a call
/// may then get wrong data.
pub const RAY_ASCEND_UNCHECKED: u64 = 255;

/// The options of `ray_ascend_group_join`.
#[repr(C)]
pub struct ray_ascend_group_options<'a> {
    size: usize,
    /// Rank 0's machine. If NULL, this and the next three come from MASTER_ADDR, MASTER_PORT, RANK
    /// and WORLD_SIZE.
    host: Text<'a>,
    /// A free TCP port there.
    port: usize,
    rank: usize,
    world_size: usize,
    /// What errors call the group.
    name: Text<'a>,
    /// For each step of joining, and for each operation. Five minutes by default.
    timeout_ms: u64,
    /// Replaces HCCL_BUFFSIZE.
    buffer_size_mb: u64,
    /// If not 0, a reduction gives the same bits on every run.
    deterministic: u64,
    /// The ranks compare every call, unless this is RAY_ASCEND_UNCHECKED.
    check: u64,
}

// SAFETY: it is a size, integers and raw pointers, without padding.
unsafe impl Extensible for ray_ascend_group_options<'_> {
    const FIRST_SIZE: usize = 80;
}

impl ray_ascend_group_options<'_> {
    fn rendezvous(&self) -> Result<TcpRendezvous> {
        let Self { port, rank, world_size, .. } = *self;
        let Some(host) = self.host.optional("host")? else {
            if (port, rank, world_size) != (0, 0, 0) {
                return Err(Error::invalid(
                    "`port`, `rank` and `world_size` need a `host`: set all four, or none",
                ));
            }
            return Ok(TcpRendezvous::from_env()?);
        };
        let port = u16::try_from(port)
            .map_err(|_| Error::invalid(format!("{port} is no port: pass one from 1 to 65535")))?;
        Ok(TcpRendezvous::new(host, port, rank, world_size)?)
    }

    fn settings(&self) -> Result<Options> {
        let mut options = Options::new().check(self.check != RAY_ASCEND_UNCHECKED);
        options = self.name.optional("name")?.into_iter().fold(options, Options::name);
        options = milliseconds(self.timeout_ms).into_iter().fold(options, Options::timeout);
        if self.buffer_size_mb != 0 {
            let too_large = |_| Error::invalid("`buffer_size_mb` is above any memory: lower it");
            options = options.buffer_size_mb(self.buffer_size_mb.try_into().map_err(too_large)?);
        }
        Ok(if self.deterministic != 0 { options.deterministic(true) } else { options })
    }
}

/// Runs the body of an exported operation, in the way that `stream` asks for.
pub(crate) fn run(
    group: Option<&ray_ascend_group>,
    stream: ray_ascend_stream,
    queue: impl FnOnce(&Communicator<Queued>) -> Result<Work>,
) -> ray_ascend_status {
    guard(|| {
        let group = &required("group", group)?.0;
        if stream.0.is_null() {
            return Ok(queue(&group.agreeing_first())?.wait()?);
        }
        // Report a poisoned communicator as such. `wait_for_raw` would give its first error again.
        group.health_check()?;
        // SAFETY: only C makes a `ray_ascend_stream`, and promises that it is in this context.
        unsafe {
            group.stream().wait_for_raw(stream.0)?;
            Ok(queue(group)?.event().hold_back_raw(stream.0)?)
        }
    })
}

/// Joins a group whose ranks meet at a TCP port of rank 0. They may start in any order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_group_join(
    device: ray_ascend_device,
    options: *const ray_ascend_group_options,
    out: Option<&mut *mut ray_ascend_group>,
) -> ray_ascend_status {
    create(out, || {
        // SAFETY: C's promise about sized structs.
        let options = unsafe { read_options(options) }?;
        let (mut rendezvous, settings) = (options.rendezvous()?, options.settings()?);
        let group = Communicator::new(device::npu(device)?, &mut rendezvous, &settings)?;
        Ok(ray_ascend_group(group.queued()))
    })
}

/// This member's number, from 0.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_group_rank(
    group: Option<&ray_ascend_group>,
    out: Option<&mut usize>,
) -> ray_ascend_status {
    answer(out, || Ok(required("group", group)?.0.rank()))
}

/// The number of members.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_group_world_size(
    group: Option<&ray_ascend_group>,
    out: Option<&mut usize>,
) -> ray_ascend_status {
    answer(out, || Ok(required("group", group)?.0.world_size()))
}

/// Waits for the queued operations, each until its deadline, and reports their failure.
/// Call it before waiting for a stream that they were given: that wait does neither.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_group_synchronize(
    group: Option<&ray_ascend_group>,
) -> ray_ascend_status {
    guard(|| Ok(required("group", group)?.0.synchronize()?))
}

/// Fails the group's unfinished and later operations with `reason`, as when a member has died.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_group_poison(
    group: Option<&ray_ascend_group>,
    reason: Text,
) -> ray_ascend_status {
    guard(|| {
        required("group", group)?.0.poison(reason.required("reason")?);
        Ok(())
    })
}

/// Leaves a group without waiting for a peer. Queued operations go on while the process lives.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_group_free(group: Option<Box<ray_ascend_group>>) {
    free(group);
}
