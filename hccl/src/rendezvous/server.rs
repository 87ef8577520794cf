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
struct Connection {
    socket: TcpStream,
    received: Vec<u8>,
    /// The missing ranks that it was last told of.
    reported_missing: Vec<usize>,
}

impl Connection {
    /// Reads what has arrived. Returns whether the other side is still there, and may be a rank.
    fn receive(&mut self) -> bool {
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

    /// Errors are ignored: they mean that the rank has left, which the next `receive` or the next
    /// round finds out.
    fn send(&mut self, reply: &[u8]) {
        let _ = self.socket.set_nonblocking(false).and_then(|()| self.socket.write_all(reply));
        let _ = self.socket.set_nonblocking(true);
    }
}

/// Waits for a request from every other rank, and answers each with all the messages. `listener` is
/// non-blocking.
pub(super) fn gather(
    listener: &TcpListener,
    world_size: usize,
    own: &[u8],
    deadline: Instant,
) -> Result<Vec<Vec<u8>>, RendezvousError> {
    let mut connections = Vec::new();
    let mut next_report = Instant::now();
    let reply = loop {
        if let Err(reason) = accept_all(listener, &mut connections) {
            break Reply::Refused(reason);
        }
        if deadline::interrupt::check().is_err() {
            break Reply::Refused("rank 0 was interrupted. Join again".to_owned());
        }
        connections.retain_mut(Connection::receive);
        let messages = match messages_by_rank(&connections, world_size, own) {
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
        // Tell the others who is missing, so that one whose deadline comes before ours can say so.
        if now >= next_report {
            next_report = now + REPORT_INTERVAL;
            let report = Reply::Waiting(missing.clone()).encode();
            for rank in ranks(&mut connections).filter(|rank| rank.reported_missing != missing) {
                rank.send(&report);
                rank.reported_missing.clone_from(&missing);
            }
        }
        thread::sleep(POLL);
    };
    let bytes = reply.encode();
    ranks(&mut connections).for_each(|rank| rank.send(&bytes));
    reply.into()
}

/// The connections that have sent a whole request.
fn ranks(connections: &mut [Connection]) -> impl Iterator<Item = &mut Connection> {
    connections.iter_mut().filter(|connection| connection.request().is_some())
}

fn accept_all(listener: &TcpListener, connections: &mut Vec<Connection>) -> Result<(), String> {
    loop {
        let accepted = listener.accept().and_then(|(socket, _)| {
            socket.set_nonblocking(true)?;
            socket.set_nodelay(true)?;
            socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
            Ok(socket)
        });
        match accepted {
            Ok(socket) => connections.push(Connection {
                socket,
                received: Vec::new(),
                reported_missing: Vec::new(),
            }),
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

fn messages_by_rank<'a>(
    connections: &'a [Connection],
    world_size: usize,
    own: &'a [u8],
) -> Result<BTreeMap<usize, &'a [u8]>, String> {
    let mut messages = BTreeMap::from([(0, own)]);
    for Request { rank, world_size: claimed, message } in
        connections.iter().filter_map(Connection::request)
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
