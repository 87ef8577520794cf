//! Rendezvous: a root collects every rank's address once, and then the ranks connect pairwise.

use std::io;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Instant;

use serde::Deserialize;
use serde_json::{Value, json};

use super::ports::{self, Port};
use super::socket::{self, Listener};
use crate::error::{Error, Result, hccl};
use crate::settings::SETTINGS;

const ROOT_INFO_BYTES: usize = 4108;
/// Where a root info stops looking like HCCL's.
const OWN_FIELDS: usize = 72;

pub(crate) type RootInfo = [u8; ROOT_INFO_BYTES];

/// Where ranks meet.
pub(super) struct Root {
    pub(super) token: u64,
    pub(super) address: String,
}

/// One rank, as the others learn of it.
#[derive(Clone, Deserialize)]
pub(super) struct Member {
    pub(super) host: String,
    physical_id: u32,
    address: String,
    token: u64,
}

/// The socket on which a rank waits for the others to connect.
pub(super) struct PeerListener {
    listener: Listener,
    pub(super) member: Member,
}

pub(super) fn system_error(error: io::Error) -> Error {
    failure!(hccl::SYSCALL, "the simulator cannot make a socket or a thread: {error}")
}

impl Root {
    /// Starts a thread that serves one meeting.
    pub(super) fn open(listener: Listener, port: Option<Port>, deadline: Instant) -> Result<Self> {
        let root = Self { token: listener.token, address: listener.address.clone() };
        let serve = move || {
            let mut callers = Vec::new();
            let reply = gather(&listener, deadline, &mut callers);
            // Before the reply, so that whoever has finished can use the port again.
            drop((listener, port));
            let reply = reply.unwrap_or_else(|e| json!({ "code": e.code, "text": e.text }));
            for caller in &callers {
                _ = socket::send(caller, &reply, deadline + socket::PATIENCE);
            }
        };
        thread::Builder::new().name("sim-root".into()).spawn(serve).map_err(system_error)?;
        Ok(root)
    }

    /// Starts like HCCL's, with an address as text, a port and a mode of 1. The rest has zeros and
    /// uses every byte, to catch a copy that stops early.
    pub(super) fn encode(&self) -> RootInfo {
        let mut info = [0xC5; ROOT_INFO_BYTES];
        let fields = [&self.token.to_ne_bytes()[..], self.address.as_bytes(), &[0]].concat();
        info[..10].copy_from_slice(b"127.0.0.1\0");
        info[64..OWN_FIELDS].copy_from_slice(&[0x60, 0xEA, 0, 0, 1, 0, 0, 0]);
        info[OWN_FIELDS..][..fields.len()].copy_from_slice(&fields);
        info
    }

    pub(super) fn decode(info: &RootInfo) -> Result<Self> {
        let parse = || {
            let (token, rest) = info[OWN_FIELDS..].split_first_chunk()?;
            let address = std::ffi::CStr::from_bytes_until_nul(rest).ok()?.to_str().ok()?;
            Some(Self { token: u64::from_ne_bytes(*token), address: address.to_owned() })
        };
        parse().filter(|root| root.encode() == *info).ok_or_else(|| {
            misuse!(
                hccl::PARA,
                "the root info is not the {ROOT_INFO_BYTES} bytes from HcclGetRootInfo"
            )
        })
    }

    /// Blocks until all ranks have come. Like HCCL, it keeps calling a root that is gone.
    pub(super) fn attend(
        &self,
        listener: &PeerListener,
        size: usize,
        rank: usize,
        deadline: Instant,
    ) -> Result<Vec<Member>> {
        let greeting = json!([size, rank, listener.member.to_json()]);
        let mut was_reached = false;
        while socket::remaining(deadline).is_ok() {
            if let Ok(root) = socket::call(&self.address, self.token, greeting.clone(), deadline) {
                was_reached = true;
                if let Ok(reply) = socket::receive(&root, deadline) {
                    return parse_reply(&reply);
                }
            }
            thread::sleep(socket::PATIENCE);
        }
        Err(match was_reached {
            true => absent(),
            false => failure!(
                hccl::TCP_CONNECT,
                "EI0015: cannot reach the root: it has ended, or its root info was used before"
            ),
        })
    }
}

fn absent() -> Error {
    failure!(hccl::TIMEOUT, "EI0015: not all ranks arrived within HCCL_CONNECT_TIMEOUT")
}

fn parse_reply(reply: &Value) -> Result<Vec<Member>> {
    Vec::deserialize(reply).map_err(|_| {
        let code = reply["code"].as_i64().map_or(hccl::INTERNAL, |code| code as i32);
        failure!(code, "{}", reply["text"].as_str().unwrap_or("the root's reply is garbled"))
    })
}

fn gather(listener: &Listener, deadline: Instant, callers: &mut Vec<UnixStream>) -> Result<Value> {
    let mut arrivals: Vec<(usize, usize, Value)> = Vec::new();
    // Ranks that disagree about the size are told once the smaller number has come.
    while arrivals.iter().all(|&(size, ..)| arrivals.len() < size) {
        let (caller, greeting) = listener.accept(deadline).map_err(|_| absent())?;
        let Ok(arrival) = serde_json::from_value(greeting) else { continue };
        callers.push(caller);
        arrivals.push(arrival);
    }
    arrivals.sort_by_key(|&(_, rank, _)| rank);
    for (index, (size, rank, member)) in arrivals.iter().enumerate() {
        for (other_size, other_rank, other) in &arrivals[..index] {
            let problem = if size != other_size {
                format!(
                    "rank {other_rank} expects {other_size} ranks, and rank {rank} expects {size}"
                )
            } else if rank == other_rank {
                format!("two callers claim rank {rank}")
            } else if member[0] == other[0] && member[1] == other[1] {
                format!("ranks {other_rank} and {rank} are both on physical device {}", member[1])
            } else {
                continue;
            };
            return Err(failure!(hccl::PARA, "EI0014: {problem}"));
        }
    }
    Ok(arrivals.into_iter().map(|(.., member)| member).collect())
}

impl Member {
    /// The fields in their order, as `Deserialize` reads them.
    pub(super) fn to_json(&self) -> Value {
        json!([self.host, self.physical_id, self.address, self.token])
    }
}

impl PeerListener {
    pub(super) fn new(device: usize) -> Result<Self> {
        let listener = Listener::anonymous().map_err(system_error)?;
        let member = Member {
            host: ports::host(),
            physical_id: SETTINGS.visible[device],
            address: listener.address.clone(),
            token: listener.token,
        };
        Ok(Self { listener, member })
    }

    /// Calls the lower ranks and is called by the higher ones. Gives a socket for each but itself.
    pub(super) fn connect(
        self,
        members: &[Member],
        rank: usize,
        deadline: Instant,
    ) -> Result<Vec<Option<UnixStream>>> {
        let connect = || {
            let mut sockets: Vec<_> = members.iter().map(|_| None).collect();
            for (peer, member) in members[..rank].iter().enumerate() {
                sockets[peer] =
                    Some(socket::call(&member.address, member.token, rank.into(), deadline)?);
            }
            for _ in rank + 1..members.len() {
                let (caller, peer) = self.listener.accept(deadline)?;
                let slot = peer.as_u64().and_then(|peer| sockets.get_mut(peer as usize));
                *slot.ok_or(io::ErrorKind::InvalidData)? = Some(caller);
            }
            Ok(sockets)
        };
        connect().map_err(|error: io::Error| {
            failure!(hccl::TCP_CONNECT, "EI0015: a rank left during the rendezvous: {error}")
        })
    }
}
