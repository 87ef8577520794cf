//! Device memory that other processes of the host can use.
//!
//! An export is a *ticket*: an anonymous file that describes the memory, and that others reach
//! through the exporter's `/proc`. So it goes when the exporter closes it or dies, which is when
//! the driver unmaps the memory from its importers. Each importer holds a shared lock on it.

use std::collections::hash_map::Entry;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::json;

use super::block::{Block, Origin, Place};
use super::memory::fresh_device_address;
use crate::abi::{Out, Text};
use crate::control::Limit;
use crate::error::{Result, acl};
use crate::hccl::ports::{digest, host};
use crate::hccl::socket::{path_for_others, random};
use crate::monitor;
use crate::settings::{Quirk, SETTINGS};
use crate::state::{self, State};

/// With the terminator.
const KEY_BYTES: usize = 65;
const ANY_PROCESS: u64 = 1;
const ENABLE_PEER_ACCESS: u64 = 1;
const PEER_PROCESSES: u64 = 32;

/// A key that this process has to close.
pub(crate) struct Opened {
    address: usize,
    ticket: File,
}

pub(crate) struct Import {
    pub(crate) bytes: MmapRaw,
    /// Whether the memory is on another device than the importer's.
    pub(crate) is_from_peer: bool,
    key: String,
}

impl Import {
    pub(crate) fn is_alive(&self) -> bool {
        ticket_path(&self.key).is_some()
    }
}

impl State {
    /// The driver has room for only a few processes with peer access between two devices.
    /// A seat is a socket's name, which the kernel frees when its process ends.
    fn take_peer_seat(&mut self, devices: [u32; 2]) -> Result {
        let seats = SETTINGS.limit(Limit::PeerProcesses).unwrap_or(PEER_PROCESSES);
        let take = |seat| {
            let name = format!("ascend-sim-peer-{:x}-{seat}", digest((host(), devices)));
            UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()
        };
        if let Entry::Vacant(none) = self.peer_seats.entry(devices) {
            let full =
                || failure!(acl::INTERNAL, "{seats} processes have that peer access already");
            none.insert((0..seats).find_map(take).ok_or_else(full)?);
        }
        Ok(())
    }

    pub(super) fn is_exported(&self, address: usize) -> bool {
        self.ipc.values().any(|opened| opened.address == address)
    }
}

pub(super) fn anonymous_file(name: &str) -> io::Result<File> {
    Ok(memfd_create(format!("ascend-sim-{name}"), MemfdFlags::CLOEXEC)?.into())
}

/// A key is a token and a path. The token is also in the file's name, since paths are reused.
fn ticket_path(key: &str) -> Option<&str> {
    let (token, path) = key.split_once(':')?;
    let file = fs::read_link(path).ok()?;
    file.to_str()?.starts_with(&format!("/memfd:ascend-sim-{token} ")).then_some(path)
}

pub(crate) fn export(address: usize, size: usize, key: Out<u8>, room: usize, flags: u64) -> Result {
    key.check()?;
    let mut state = state::lock();
    let device = state.context()?.device;
    require!(room == KEY_BYTES, acl::BAD_PARAMETER, "a key takes {KEY_BYTES} bytes, not {room}");
    require!(flags <= ANY_PROCESS, acl::BAD_PARAMETER, "{flags:#x} is no flag");
    require!(size > 0, acl::BAD_PARAMETER, "the size is 0");
    let block = state.resolve_on(device, address, size)?.block;
    require!(
        block.address == address && matches!(block.origin, Origin::Allocated(_)),
        acl::BAD_PARAMETER,
        "{address:#x} is not what aclrtMalloc gave"
    );
    let issue = || -> io::Result<_> {
        let (token, bytes) = (format!("{:016x}", random()), path_for_others(block.share()?)?);
        let mut ticket = anonymous_file(&token)?;
        let text = json!([bytes, size, SETTINGS.visible[device], host(), flags == ANY_PROCESS]);
        ticket.write_all(text.to_string().as_bytes())?;
        Ok((format!("{token}:{}", path_for_others(&ticket)?), ticket))
    };
    let (text, ticket) = issue().map_err(|error| failure!(acl::INTERNAL, "no file: {error}"))?;
    key.set_text(&text, room)?;
    state.ipc.insert(text, Opened { address, ticket });
    Ok(())
}

pub(crate) fn import(new: Out<usize>, key: Text, flags: u64) -> Result {
    new.check()?;
    let (key, mut state) = (key.get()?, state::lock());
    let device = state.context()?.device;
    require!(flags <= ENABLE_PEER_ACCESS, acl::BAD_PARAMETER, "{flags:#x} is no flag");
    // CANN answers a second import from its own records, and then closes both with the first.
    require!(!state.ipc.contains_key(&key), acl::BAD_PARAMETER, "this process has the key open");
    let open = || -> Option<_> {
        let ticket = File::open(ticket_path(&key)?).ok()?;
        ticket.lock_shared().ok()?;
        let (bytes, size, owner, owners_host, is_for_all): (String, usize, u32, String, bool) =
            serde_json::from_reader(&ticket).ok()?;
        let bytes = File::options().read(true).write(true).open(bytes).ok()?;
        // The paths may have been given to other files meanwhile.
        ticket_path(&key)?;
        let bytes = MmapOptions::new().len(size).map_raw(&bytes).ok()?;
        Some((ticket, bytes, owner, owners_host, is_for_all))
    };
    let (ticket, bytes, owner, owners_host, is_for_all) =
        open().ok_or_else(|| failure!(acl::BAD_PARAMETER, "nothing is exported under this key"))?;
    require!(owners_host == host(), acl::BAD_PARAMETER, "the key is of another host");
    require!(is_for_all, acl::BAD_PARAMETER, "this process is not on the exporter's list");
    if SETTINGS.has(Quirk::OwnContainer) {
        return Err(failure!(acl::BAD_PARAMETER, "the key is of another container"));
    }
    let is_from_peer = owner != SETTINGS.visible[device];
    let has_access =
        state.devices[device].peers.iter().any(|&peer| SETTINGS.visible[peer] == owner);
    let is_other_die = SETTINGS.has(Quirk::TwoDies) && owner == SETTINGS.visible[device] ^ 1;
    if is_other_die && flags == ENABLE_PEER_ACCESS {
        return Err(failure!(acl::NOT_SUPPORTED, "the dies of one card are no peers"));
    }
    require!(
        !is_from_peer || is_other_die || has_access || flags == ENABLE_PEER_ACCESS,
        acl::BAD_PARAMETER,
        "device {device} has no peer access to the exporter's"
    );
    if is_from_peer && flags == ENABLE_PEER_ACCESS {
        state.take_peer_seat([SETTINGS.visible[device], owner])?;
    }
    let address = fresh_device_address(bytes.len());
    let import = Import { bytes, is_from_peer, key: key.clone() };
    state.add_allocation(Block::imported(import, device, address)?);
    state.ipc.insert(key, Opened { address, ticket });
    new.set(address)
}

pub(crate) fn close(key: Text) -> Result {
    let (key, mut state) = (key.get()?, state::lock());
    let place = Place::Device(state.context()?.device);
    let whole = state.ipc.get(&key).and_then(|opened| state.starting_at(opened.address));
    let whole = whole.filter(|whole| whole.block.place == place);
    let Some((whole, opened)) = whole.and_then(|whole| Some((whole, state.ipc.remove(&key)?)))
    else {
        return Err(misuse!(acl::BAD_PARAMETER, "the key is not open on the current device"));
    };
    if whole.block.import().is_some() {
        state.remove_allocation(&whole, "closes");
    } else if opened.ticket.try_lock().is_err() {
        monitor::report("an importer has not closed the key yet");
    }
    // A child that is being started may have the descriptor too, which would keep the lock.
    _ = opened.ticket.unlock();
    Ok(())
}
