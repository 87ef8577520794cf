//! The ways to make a communicator.

use std::collections::HashSet;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use serde::Deserialize;
use serde_json::json;

use super::communicator::{self, ActiveCall, Activity, Communicator, Origin};
use super::config::Config;
use super::link::{Links, Mailbox};
use super::meeting::{Member, PeerListener, Root, RootInfo, system_error};
use super::ports::{self, Port};
use super::rank_table::RankTable;
use super::socket::{self, Listener};
use crate::abi::{In, OpaqueId, Out, Text};
use crate::acl::device::{self, Context};
use crate::chip::Chip;
use crate::error::{Result, hccl};
use crate::monitor;
use crate::settings::{Quirk, SETTINGS};
use crate::state;

const NOT_A_MEMBER: u64 = 0xFFFF_FFFF;

/// A communicator in the making.
struct Creation {
    context: Context,
    config: Config,
    port: Arc<Port>,
    listener: PeerListener,
    deadline: Instant,
    _call: ActiveCall,
}

impl Creation {
    fn begin(context: Context, config: Option<In<u8>>) -> Result<Self> {
        let config = Config::read(config)?;
        let call = ActiveCall::begin(context.device, Activity::Creating, OpaqueId::NULL);
        let listener = PeerListener::new(context.device)?;
        let mut state = state::lock();
        if !SETTINGS.has(Quirk::LateBuffers) {
            state.check_memory(context.device, config.footprint())?;
        }
        state.check_stream_left(context.device)?;
        let share = &mut state.devices[context.device].hccl;
        let port = match share.port.upgrade() {
            Some(port) => port,
            None => Arc::new(ports::bind_device_port(context.device)?),
        };
        share.port = Arc::downgrade(&port);
        let deadline = Instant::now() + config.connect_timeout();
        Ok(Self { context, config, port, listener, deadline, _call: call })
    }

    fn here(config: Option<In<u8>>) -> Result<Self> {
        let context = state::lock().context()?;
        Self::begin(context, config)
    }

    fn meet(self, root: &Root, size: usize, rank: usize, origin: Origin) -> Result<OpaqueId> {
        let members = root.attend(&self.listener, size, rank, self.deadline)?;
        self.finish(&members, rank, origin)
    }

    fn finish(self, members: &[Member], rank: usize, origin: Origin) -> Result<OpaqueId> {
        let Self { context, config, port, listener, deadline, _call } = self;
        let links = Links::new(listener.connect(members, rank, deadline)?).map_err(system_error)?;
        let communicator = Communicator {
            context,
            config,
            origin,
            rank,
            hosts: members.iter().map(|member| member.host.clone()).collect(),
            mail: members.iter().map(|_| Mailbox::default()).collect(),
            links: Arc::new(links),
            linked: HashSet::new(),
            collectives: 0,
            last_operation: None,
            own_stream: None,
            has_buffers: !SETTINGS.has(Quirk::LateBuffers),
            threads_in_link_setup: 0,
            _port: port,
        };
        communicator.register()
    }
}

pub(crate) fn root_info(info: Out<RootInfo>) -> Result {
    info.check()?;
    let device = state::lock().context()?.device;
    communicator::THREAD_DEVICE.set(Some(device));
    let port = ports::bind_host_port(device)?;
    let deadline = Instant::now() + Config::read(None)?.connect_timeout();
    let listener = Listener::anonymous().map_err(system_error)?;
    info.set(Root::open(listener, Some(port), deadline)?.encode())
}

pub(crate) fn from_root_info(
    size: u32,
    info: In<RootInfo>,
    rank: u32,
    config: Option<In<u8>>,
    new: Out<OpaqueId>,
) -> Result {
    new.check()?;
    require!(rank < size, hccl::PARA, "rank {rank} is not one of {size}");
    let root = Root::decode(&info.get()?)?;
    let creation = Creation::here(config)?;
    if state::lock().spent_roots.contains(&(root.token, rank)) {
        monitor::report("a root info serves one communicator, and this one has been used");
    }
    let handle = creation.meet(&root, size as usize, rank as usize, Origin::RootInfo)?;
    state::lock().spent_roots.insert((root.token, rank));
    new.set(handle)
}

pub(crate) fn from_rank_table(
    path: Text,
    rank: u32,
    config: Option<In<u8>>,
    new: Out<OpaqueId>,
) -> Result {
    new.check()?;
    let RankTable { physical_ids, token } = RankTable::read(&path.get()?)?;
    let creation = Creation::here(config)?;
    let (device, rank) = (creation.context.device, rank as usize);
    let listed = physical_ids.get(rank);
    let listed =
        *listed.ok_or_else(|| failure!(hccl::PARA, "EI0004: the table has no rank {rank}"))?;
    let current = SETTINGS.visible[device];
    if listed != u64::from(current) {
        return Err(failure!(
            hccl::PARA,
            "EI0004: rank {rank} is listed on device {listed}, not {current}"
        ));
    }
    let is_repeat =
        |other: &Communicator| other.origin == Origin::RankTable && other.context.device == device;
    if state::lock().communicators.values().any(is_repeat) {
        return Err(failure!(
            hccl::UNAVAIL,
            "the device already has a communicator from a rank table"
        ));
    }
    let root = match rank {
        0 => Root::open(Listener::named(token).map_err(system_error)?, None, creation.deadline)?,
        _ => Root { token, address: socket::path_for(token).display().to_string() },
    };
    new.set(creation.meet(&root, physical_ids.len(), rank, Origin::RankTable)?)
}

pub(crate) fn for_devices(count: u32, devices: In<i32>, new: Out<OpaqueId>) -> Result {
    new.check()?;
    let visible = SETTINGS.visible.len();
    require!((1..=visible).contains(&(count as usize)), hccl::PARA, "{count} of {visible} devices");
    let devices = devices.to_vec(count as usize)?;
    let mut creations = Vec::new();
    for (rank, &index) in devices.iter().enumerate() {
        require!(!devices[..rank].contains(&index), hccl::PARA, "device {index} is listed twice");
        let context = state::lock().default_context(device::index(index)?);
        let context = context.ok_or_else(|| misuse!(hccl::RUNTIME, "device {index} is not set"))?;
        creations.push(Creation::begin(context, None)?);
    }
    let members: Vec<_> =
        creations.iter().map(|creation| creation.listener.member.clone()).collect();
    let outcomes: Vec<Result<OpaqueId>> = thread::scope(|scope| {
        let members = &members;
        let finish = |(rank, creation): (usize, Creation)| {
            scope.spawn(move || creation.finish(members, rank, Origin::RootInfo))
        };
        let threads: Vec<_> = creations.into_iter().enumerate().map(finish).collect();
        threads.into_iter().flat_map(|thread| thread.join()).collect()
    });
    match outcomes.iter().cloned().collect::<Result<Vec<_>>>() {
        Ok(handles) => new.set_all(&handles),
        Err(error) => {
            outcomes.into_iter().flatten().for_each(communicator::remove);
            Err(error)
        }
    }
}

pub(crate) fn split(
    parent: In<OpaqueId>,
    size: u32,
    ranks: In<u32>,
    id: u64,
    rank: u32,
    config: In<u8>,
    new: Out<OpaqueId>,
) -> Result {
    if ranks.is_null() && id == NOT_A_MEMBER {
        return Ok(());
    }
    new.check()?;
    require!(SETTINGS.chip != Chip::Ascend310P, hccl::NOT_SUPPORT, "310P has no sub-communicators");
    require!(id != NOT_A_MEMBER, hccl::PARA, "id {id:#x} is for ranks that stay outside");
    let parent = parent.get()?;
    let (origin, parent_rank, parent_size) = {
        let mut state = state::lock();
        let parent = state.own_communicator(parent)?;
        (parent.origin, parent.rank, parent.size())
    };
    require!(origin != Origin::Split, hccl::NOT_SUPPORT, "a sub-communicator cannot be split");
    require!(size as usize <= parent_size, hccl::PARA, "{size} of {parent_size} ranks");
    let ranks: Vec<_> =
        ranks.to_vec(size as usize)?.into_iter().map(|rank| rank as usize).collect();
    for (index, member) in ranks.iter().enumerate() {
        let is_valid = *member < parent_size && !ranks[..index].contains(member);
        require!(is_valid, hccl::PARA, "rank {member} is repeated or not one of {parent_size}");
    }
    let rank = rank as usize;
    require!(
        ranks.get(rank) == Some(&parent_rank),
        hccl::PARA,
        "entry {rank} of {ranks:?} is not the caller's rank, {parent_rank}"
    );
    let creation = Creation::here(Some(config))?;
    let note = json!([ranks, creation.listener.member.to_json()]);
    let notes = communicator::trade_notes(parent, &format!("split {id}"), &note, &ranks)?;
    let member = |theirs: &serde_json::Value| {
        require!(theirs[0] == note[0], hccl::PARA, "members list {} and {}", note[0], theirs[0]);
        Member::deserialize(&theirs[1]).map_err(|_| failure!(hccl::INTERNAL, "a garbled note"))
    };
    let members = notes.iter().map(member).collect::<Result<Vec<_>>>()?;
    new.set(creation.finish(&members, rank, Origin::Split)?)
}
