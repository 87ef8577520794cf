//! The ways of making a communicator.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};
use std::{fmt, fs, ptr};

use ascend_tensor::Device;
use hccl_sys::{Functions, HcclComm};

use crate::background::BackgroundCall;
use crate::chip::Chip;
use crate::endpoint::Identity;
use crate::error::{STOPPED, call};
use crate::library::{self, DeviceLocks};
use crate::raw::RawCommunicator;
use crate::{Communicator, Error, ErrorKind, Options, Rendezvous, Result, RootInfo, handshake};

/// Far above any cluster. A rendezvous takes time and memory for each rank, present or not.
const MAX_WORLD_SIZE: usize = 1 << 20;
/// The id that the ranks outside a sub-communicator pass.
const NOT_A_MEMBER: u64 = 0xFFFF_FFFF;

impl Communicator {
    /// Joins a communicator whose ranks meet through `rendezvous`. Every rank calls this.
    ///
    /// Absent ranks, ranks that share a device, and one rank's failure are reported to all.
    pub fn new(
        device: Device,
        rendezvous: &mut (impl Rendezvous + ?Sized),
        options: &Options,
    ) -> Result<Self> {
        let (rank, world_size) = (rendezvous.rank(), rendezvous.world_size());
        handshake::join(device, rendezvous, options)
            .map_err(|error| joining(error, device, rank, world_size, options))
    }

    /// Joins a communicator whose [`RootInfo`] the caller has passed around. Every rank calls this.
    ///
    /// HCCL cannot stop waiting for a rank that never comes, so prefer [`new`](Self::new).
    pub fn from_root_info(
        device: Device,
        root: &RootInfo,
        rank: usize,
        world_size: usize,
        options: &Options,
    ) -> Result<Self> {
        Self::join_root(device, root, rank, world_size, options)
            .map_err(|error| joining(error, device, rank, world_size, options))
    }

    pub(crate) fn join_root(
        device: Device,
        root: &RootInfo,
        rank: usize,
        world_size: usize,
        options: &Options,
    ) -> Result<Self> {
        check_rank(rank, world_size)?;
        let (root, config, rank, size) =
            (root.raw(), options.config(), rank as u32, world_size as u32);
        // SAFETY: the pointers are to live values, and a call that succeeds makes a communicator.
        let raw = create(vec![device], options.timeout, move |hccl| unsafe {
            let mut comm = ptr::null_mut();
            match &config {
                Some(config) => {
                    call!(hccl, HcclCommInitRootInfoConfig(size, &root, rank, config, &mut comm))
                }
                None => call!(hccl, HcclCommInitRootInfo(size, &root, rank, &mut comm)),
            }?;
            Ok(RawCommunicator::new(hccl, device, comm))
        })?;
        Self::from_raw(raw, rank as usize, world_size, None, options)
    }

    /// Joins the ranks that a rank table, HCCL's JSON file, describes. HCCL allows one per process.
    pub fn from_rank_table(
        device: Device,
        table: impl AsRef<Path>,
        rank: usize,
        options: &Options,
    ) -> Result<Self> {
        let table = table.as_ref();
        let join = || {
            let unreadable = |cause: &dyn fmt::Display| {
                Error::invalid(format!("cannot read it: {cause}. Check the path"))
            };
            let path = fs::File::open(table)
                .and_then(|_| table.canonicalize())
                .map_err(|cause| unreadable(&cause))?;
            let path =
                CString::new(path.as_os_str().as_bytes()).map_err(|cause| unreadable(&cause))?;
            let id = u32::try_from(rank).map_err(|_| Error::invalid("no table has such a rank"))?;
            let mut config = options.config();
            // SAFETY: the pointers are to live values, and a call that succeeds makes a
            // communicator.
            let (raw, size) = create(vec![device], options.timeout, move |hccl| unsafe {
                let (mut comm, mut size) = (ptr::null_mut(), 0);
                match &mut config {
                    Some(config) => call!(
                        hccl,
                        HcclCommInitClusterInfoConfig(path.as_ptr(), id, config, &mut comm)
                    ),
                    None => call!(hccl, HcclCommInitClusterInfo(path.as_ptr(), id, &mut comm)),
                }?;
                let raw = RawCommunicator::new(hccl, device, comm);
                call!(hccl, HcclGetRankSize(comm, &mut size))?;
                Ok((raw, size as usize))
            })?;
            check_rank(rank, size)?;
            Self::from_raw(raw, rank, size, None, options)
        };
        join().map_err(|error: Error| {
            error.during(format_args!("joining rank table {} as rank {rank}", table.display()))
        })
    }

    /// Makes a rank of each of this process's `devices`, in order. Use each from its own thread.
    pub fn for_devices(devices: &[Device], options: &Options) -> Result<Vec<Self>> {
        let join = || {
            let mut indices: Vec<_> =
                devices.iter().map(|device| device.index().0.cast_signed()).collect();
            if devices.is_empty() || BTreeSet::from_iter(&indices).len() < devices.len() {
                return Err(Error::invalid("list at least one device, and each device once"));
            }
            if options.config().is_some() {
                return Err(Error::invalid(
                    "HCCL takes no buffer, determinism or RDMA options here: set its variables instead",
                ));
            }
            let members = devices.to_vec();
            // SAFETY: both arrays have an entry per device, and success makes a communicator in
            // each.
            let raws = create(devices.to_vec(), options.timeout, move |hccl| unsafe {
                let mut comms: Vec<HcclComm> = vec![ptr::null_mut(); members.len()];
                call!(
                    hccl,
                    HcclCommInitAll(members.len() as u32, indices.as_mut_ptr(), comms.as_mut_ptr())
                )?;
                let own = |(device, comm)| RawCommunicator::new(hccl, device, comm);
                Ok(Vec::from_iter(members.into_iter().zip(comms).map(own)))
            })?;
            let wrap = |(rank, raw)| Self::from_raw(raw, rank, devices.len(), None, options);
            raws.into_iter().enumerate().map(wrap).collect()
        };
        join().map_err(|error: Error| {
            error.during(format_args!("making group {:?} of {devices:?}", options.name))
        })
    }

    /// Makes a communicator of some of this one's `ranks`, numbered anew in the order given. List
    /// each host's ranks together.
    ///
    /// Every listed rank calls this with the same list. Any other may, and gets `None`.
    /// A sub-communicator cannot be divided again.
    pub fn subgroup(&self, ranks: &[usize], options: &Options) -> Result<Option<Self>> {
        self.divide(ranks, options).map_err(|error| self.endpoint().explain("subgroup", error))
    }

    fn divide(&self, ranks: &[usize], options: &Options) -> Result<Option<Self>> {
        self.endpoint().check()?;
        if self.guard.parent.is_some() || self.endpoint().chip == Chip::Ascend310P {
            let message = "unsupported: HCCL divides no sub-communicator, and nothing on 310P. Use \
                 `Communicator::new`";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let distinct: BTreeSet<_> =
            ranks.iter().filter(|&&rank| rank < self.world_size()).collect();
        if ranks.is_empty() || distinct.len() < ranks.len() {
            return Err(Error::invalid(format!(
                "{ranks:?} must be different ranks of this group, and at least one"
            )));
        }
        let position = ranks.iter().position(|&rank| rank == self.rank());
        let (device, parent, id) =
            (self.device(), Arc::clone(&self.endpoint().raw), self.next_subgroup_id(ranks));
        let mut config = options.config().unwrap_or_default();
        let mut ids = Vec::from_iter(ranks.iter().map(|&rank| rank as u32));
        // SAFETY: the pointers are to live values, and a member's success makes a communicator.
        let raw = create(vec![device], options.timeout, move |hccl| unsafe {
            let parent = parent.enter(None)?;
            let (mut global, mut comm, size) =
                (parent.pointer()?, ptr::null_mut(), ids.len() as u32);
            let (ids, id) =
                position.map_or((ptr::null_mut(), NOT_A_MEMBER), |_| (ids.as_mut_ptr(), id));
            let rank = position.unwrap_or(0) as u32;
            call!(
                hccl,
                HcclCreateSubCommConfig(&mut global, size, ids, id, rank, &mut config, &mut comm)
            )?;
            Ok(position.map(|_| RawCommunicator::new(hccl, device, comm)))
        })?;
        let Some((raw, rank)) = raw.zip(position) else { return Ok(None) };
        Self::from_raw(raw, rank, ranks.len(), Some(Arc::clone(&self.guard)), options).map(Some)
    }

    /// The id of the next sub-communicator of `ranks`, which all of them must pass to HCCL. It
    /// depends only on the list and on how often that was used, so they agree without talking.
    fn next_subgroup_id(&self, ranks: &[usize]) -> u64 {
        let mut made = self.guard.subgroups.lock();
        let count = made.entry(ranks.to_vec()).or_default();
        *count += 1;
        let mix = |hash: u64, word: u64| {
            (hash ^ word).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(29)
        };
        // The top bit keeps it from being `NOT_A_MEMBER`.
        ranks.iter().map(|&rank| rank as u64).fold(mix(0, *count), mix) | 1 << 63
    }
}

fn joining(
    error: Error,
    device: Device,
    rank: usize,
    world_size: usize,
    options: &Options,
) -> Error {
    let identity = Identity { name: options.name.clone(), rank, world_size };
    let error = error.during(format_args!("joining as {identity}"));
    let has_stopped = error.kind() == ErrorKind::Runtime && device.has_stopped();
    if has_stopped { error.advising(STOPPED) } else { error }
}

pub(crate) fn check_rank(rank: usize, world_size: usize) -> Result<()> {
    if world_size > MAX_WORLD_SIZE {
        return Err(Error::invalid(format!(
            "a group has at most {MAX_WORLD_SIZE} ranks, not {world_size}: check the world size"
        )));
    }
    if rank < world_size {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "rank {rank} is not in a world of size {world_size}: ranks go from 0 to one less than the size"
    )))
}

/// Runs `init`, which blocks until all ranks have called it, in the first device's context.
fn create<T: Send + 'static>(
    mut devices: Vec<Device>,
    timeout: Duration,
    init: impl FnOnce(&'static Functions) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (hccl, deadline, first) = (library::load()?, deadline::after(timeout), devices[0]);
    // Always lock devices in the same order, so that two calls cannot deadlock.
    devices.sort_by_key(|device| device.index());
    let reserve = |&device| library::reserve(device, deadline);
    let reservations = devices.iter().map(reserve).collect::<Result<Vec<_>>>()?;
    // Beforehand, because a root info works once, so we cannot retry after running out.
    devices.iter().copied().for_each(library::make_room);
    let mut call = BackgroundCall::start(first, move || {
        let lock = |&device| DeviceLocks::of(device).lock_creating(deadline);
        let _held = (devices.iter().map(lock).collect::<Result<Vec<_>>>()?, reservations);
        static GUARD: Once = Once::new();
        init(hccl).inspect(|_| GUARD.call_once(cann::guard_exit))
    })?;
    call.wait(deadline.saturating_duration_since(Instant::now())).unwrap_or_else(|| {
        let message = format!(
            "HCCL was still waiting for the other ranks after {timeout:?}: one is dead, late \
             or out of reach"
        );
        Err(Error::stuck(message))
    })
}
