//! Rank 0's side of a round of the TCP rendezvous.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use super::RendezvousError;
use super::wire::{MAX_MESSAGE_BYTES, Reply, Request};

const POLL: Duration = Duration::from_millis(1);
/// The least time between two reports of who is missing.
const REPORT_INTERVAL: Duration = Duration::from_millis(20);
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection, which may be from a rank, from one that has given up, or from a port scanner.
struct Visitor {
    socket: TcpStream,
    received: Vec<u8>,
    knows_missing: Vec<usize>,
}

impl Visitor {
    /// Takes in what has arrived. Returns whether the visitor is still there and may be a rank.
    fn listen(&mut self) -> bool {
        let read =
            (&self.socket).take(2 * MAX_MESSAGE_BYTES as u64).read_to_end(&mut self.received);
        let is_open = read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        is_open
            && !Request::decode(&self.received)
                .is_err_and(|error| error.kind() == ErrorKind::InvalidData)
    }

    fn request(&self) -> Option<Request<'_>> {
        Request::decode(&self.received).ok()
    }

    /// A visitor that cannot be told has left, which the next look at it or the next round shows.
    fn tell(&mut self, reply: &[u8]) {
        let _ = self.socket.set_nonblocking(false).and_then(|()| self.socket.write_all(reply));
        let _ = self.socket.set_nonblocking(true);
    }
}

/// `listener` does not block.
pub(super) fn gather(
    listener: &TcpListener,
    world_size: usize,
    own: &[u8],
    deadline: Instant,
) -> Result<Vec<Vec<u8>>, RendezvousError> {
    let mut visitors = Vec::new();
    let mut next_report = Instant::now();
    let reply = loop {
        if let Err(reason) = admit(listener, &mut visitors) {
            break Reply::Refused(reason);
        }
        visitors.retain_mut(Visitor::listen);
        let messages = match roll_call(&visitors, world_size, own) {
            Ok(messages) => messages,
            Err(reason) => break Reply::Refused(reason),
        };
        if messages.len() == world_size {
            break Reply::Gathered(messages.into_values().map(<[u8]>::to_vec).collect());
        }
        let missing: Vec<_> = (0..world_size).filter(|rank| !messages.contains_key(rank)).collect();
        let now = Instant::now();
        if now >= deadline {
            break Reply::GaveUp(missing);
        }
        // A rank with an earlier deadline than ours can then name the missing ones too.
        if now >= next_report {
            next_report = now + REPORT_INTERVAL;
            let report = Reply::Waiting(missing.clone()).encode();
            for visitor in visitors
                .iter_mut()
                .filter(|visitor| visitor.request().is_some() && visitor.knows_missing != missing)
            {
                visitor.tell(&report);
                visitor.knows_missing.clone_from(&missing);
            }
        }
        thread::sleep(POLL);
    };
    let bytes = reply.encode();
    visitors
        .iter_mut()
        .filter(|visitor| visitor.request().is_some())
        .for_each(|visitor| visitor.tell(&bytes));
    reply.into()
}

fn admit(listener: &TcpListener, visitors: &mut Vec<Visitor>) -> Result<(), String> {
    loop {
        let accepted = listener.accept().and_then(|(socket, _)| {
            socket.set_nonblocking(true)?;
            socket.set_nodelay(true)?;
            socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
            Ok(socket)
        });
        match accepted {
            Ok(socket) => {
                visitors.push(Visitor { socket, received: Vec::new(), knows_missing: Vec::new() })
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => {
                return Err(format!(
                    "rank 0 cannot accept a connection: {error}. It needs an open file for each rank"
                ));
            }
        }
    }
}

fn roll_call<'a>(
    visitors: &'a [Visitor],
    world_size: usize,
    own: &'a [u8],
) -> Result<BTreeMap<usize, &'a [u8]>, String> {
    let mut messages = BTreeMap::from([(0, own)]);
    for Request { rank, world_size: claimed, message } in
        visitors.iter().filter_map(Visitor::request)
    {
        if claimed != world_size || rank >= world_size {
            return Err(format!(
                "rank {rank} has a world size of {claimed}, but rank 0 has {world_size}. Give \
                 every rank the same WORLD_SIZE"
            ));
        }
        if messages.insert(rank, message).is_some() {
            return Err(format!(
                "two processes are rank {rank}. Give each its own RANK, and each job its own \
                 MASTER_PORT"
            ));
        }
    }
    Ok(messages)
}

impl From<Reply> for Result<Vec<Vec<u8>>, RendezvousError> {
    fn from(reply: Reply) -> Self {
        match reply {
            Reply::Gathered(messages) => Ok(messages),
            Reply::Waiting(ranks) | Reply::GaveUp(ranks) => Err(RendezvousError::Missing(ranks)),
            Reply::Refused(reason) => Err(RendezvousError::Failed(reason)),
        }
    }
}
