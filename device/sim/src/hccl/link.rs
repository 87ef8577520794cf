//! The sockets between a rank and its peers.
//!
//! A transfer takes three frames. The sender's *offer* and the receiver's *request* each release
//! the other side's deferred work; the *data* follows only the request, so no send is buffered.
//! A thread per peer reads frames, and puts data straight into its destination.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::socket;
use crate::abi::OpaqueId;
use crate::acl::block::Span;
use crate::acl::ordering::Position;
use crate::state::{self, State};

const NOTE: u64 = 0;
const OFFER: u64 = 1;
const REQUEST: u64 = 2;
const DATA: u64 = 3;

/// A frame starts with its kind, its tag, and the lengths of its text and of its data.
type Header = [[u8; 8]; 4];

/// Names a transfer between two ranks, in one direction. Both count it the same way.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Tag(u64);

impl Tag {
    pub(super) fn collective(number: u64, round: u64) -> Self {
        Self(number << 2 | round << 1)
    }

    pub(super) fn point_to_point(number: u64) -> Self {
        Self(number << 1 | 1)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Direction {
    Send,
    Receive,
}

pub(super) enum Frame<'a> {
    /// A topic and its content, for link set-up.
    Note(&'a str, &'a Value),
    Offer(Tag),
    Request(Tag),
    /// With the sender's description of the operation.
    Data(Tag, &'a str, &'a Span),
}

/// What a peer has sent and asked for.
#[derive(Default)]
pub(super) struct Mailbox {
    /// Each with its topic, oldest first.
    notes: Vec<(String, Value)>,
    /// Our transfers that the peer is waiting for.
    pub(super) wanted: HashSet<(Direction, Tag)>,
    /// Our queued transfers that it is not yet waiting for.
    pub(super) deferred: HashMap<(Direction, Tag), Position>,
    pub(super) destinations: HashMap<Tag, Span>,
    /// The description and the length of each piece of data that has come.
    pub(super) arrived: HashMap<Tag, (String, usize)>,
    /// Point-to-point transfers queued so far, by direction.
    pub(super) transfers: [u64; 2],
}

impl Mailbox {
    pub(super) fn has_note(&self, topic: &str) -> bool {
        self.notes.iter().any(|(about, _)| about == topic)
    }

    pub(super) fn take_note(&mut self, topic: &str) -> Option<Value> {
        let oldest = self.notes.iter().position(|(about, _)| about == topic)?;
        Some(self.notes.remove(oldest).1)
    }
}

impl State {
    pub(super) fn mailbox(&mut self, communicator: OpaqueId, peer: usize) -> Option<&mut Mailbox> {
        Some(&mut self.communicators.get_mut(&communicator)?.mail[peer])
    }
}

struct Wire {
    socket: UnixStream,
    writing: Mutex<()>,
}

pub(super) struct Links {
    /// By rank. There is none to ourselves.
    wires: Vec<Option<Arc<Wire>>>,
    readers: Mutex<Vec<JoinHandle<()>>>,
}

impl Links {
    pub(super) fn new(sockets: Vec<Option<UnixStream>>) -> io::Result<Self> {
        for socket in sockets.iter().flatten() {
            socket.set_write_timeout(Some(socket::PATIENCE))?;
            // Fewer, larger writes mean fewer task switches. The kernel caps the size.
            _ = rustix::net::sockopt::set_socket_send_buffer_size(socket, 2 << 20);
        }
        let wire = |socket| Arc::new(Wire { socket, writing: Mutex::new(()) });
        let wires = sockets.into_iter().map(|socket| socket.map(wire)).collect();
        Ok(Self { wires, readers: Mutex::default() })
    }

    pub(super) fn listen(&self, communicator: OpaqueId) -> io::Result<()> {
        for (peer, wire) in self.wires.iter().enumerate() {
            let Some(wire) = wire.clone() else { continue };
            let read = move || while read_frame(&wire.socket, communicator, peer).is_ok() {};
            self.readers.lock().push(thread::Builder::new().name("sim-link".into()).spawn(read)?);
        }
        Ok(())
    }

    /// Closes every socket for good. No byte lands afterwards. Needs the state unlocked.
    pub(super) fn sever(&self) {
        for wire in self.wires.iter().flatten() {
            _ = wire.socket.shutdown(Shutdown::Both);
        }
        for reader in self.readers.lock().drain(..) {
            _ = reader.join();
        }
    }

    pub(super) fn send(
        &self,
        peer: usize,
        frame: &Frame,
        may_go_on: &dyn Fn() -> bool,
    ) -> io::Result<()> {
        let wire = self.wires[peer].as_ref().ok_or(ErrorKind::NotConnected)?;
        let (kind, Tag(tag), text, data) = match *frame {
            Frame::Note(topic, note) => (NOTE, Tag(0), json!([topic, note]).to_string(), None),
            Frame::Offer(tag) => (OFFER, tag, String::new(), None),
            Frame::Request(tag) => (REQUEST, tag, String::new(), None),
            Frame::Data(tag, description, data) => (DATA, tag, description.to_owned(), Some(data)),
        };
        let data_len = data.map_or(0, |data| data.len);
        let header: Header = [kind, tag, text.len() as u64, data_len as u64].map(u64::to_ne_bytes);
        let head = [header.as_flattened(), text.as_bytes()].concat();
        let _writing = loop {
            match wire.writing.try_lock_for(socket::PATIENCE) {
                Some(writing) => break writing,
                None if may_go_on() => {}
                None => return Err(ErrorKind::TimedOut.into()),
            }
        };
        // SAFETY: `head` and the span both outlive the calls, and hold the stated lengths.
        unsafe {
            socket::write_all(&wire.socket, head.as_ptr(), head.len(), may_go_on)?;
            data.map_or(Ok(()), |data| {
                socket::write_all(&wire.socket, data.pointer(), data.len, may_go_on)
            })
        }
    }
}

fn read_frame(mut socket: &UnixStream, communicator: OpaqueId, peer: usize) -> io::Result<()> {
    let mut header = Header::default();
    socket.read_exact(header.as_flattened_mut())?;
    let [kind, tag, text_len, data_len] = header.map(u64::from_ne_bytes);
    let mut text = String::new();
    socket.take(text_len).read_to_string(&mut text)?;
    let (tag, len) = (Tag(tag), data_len as usize);

    if kind == DATA {
        let mut state = state::lock();
        let destination =
            state.mailbox(communicator, peer).and_then(|mail| mail.destinations.remove(&tag));
        drop(state);
        match destination.filter(|destination| destination.len == len) {
            // SAFETY: the span holds `len` bytes.
            Some(span) => unsafe { socket::read_exact(socket, span.pointer(), len)? },
            None => _ = io::copy(&mut socket.take(data_len), &mut io::sink())?,
        }
    }

    let mut state = state::lock();
    let mail = state.mailbox(communicator, peer).ok_or(ErrorKind::NotConnected)?;
    match kind {
        NOTE => mail.notes.push(serde_json::from_str(&text)?),
        DATA => _ = mail.arrived.insert(tag, (text, len)),
        _ => {
            let ours = (if kind == OFFER { Direction::Receive } else { Direction::Send }, tag);
            mail.wanted.insert(ours);
            if let Some(position) = mail.deferred.remove(&ours) {
                state.release(position);
            }
        }
    }
    state::announce_change();
    Ok(())
}
