//! Sockets that carry lines of JSON: a Unix socket within a host, and TCP between hosts.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::watch::{TICK, Watch};
use crate::{Error, ErrorKind, Result, json};

/// Every trainer may connect before the worker makes its call.
const BACKLOG: i32 = 4096;
const CONNECT_TIME: Duration = Duration::from_secs(3);
/// A host whose kernel answers nothing for this long is lost. A frozen process's kernel does answer.
const LOST_AFTER: Duration = Duration::from_secs(30);
const PROBE_PERIOD: Duration = Duration::from_secs(5);
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Where a worker listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    /// The name of its Unix socket, which exists only on its own host.
    pub(super) id: Uuid,
    pub(super) tcp: SocketAddr,
    /// A caller must know it, so that a stranger at the port gets nothing written.
    pub(super) token: Uuid,
}

#[derive(Debug)]
pub(super) struct Listener {
    pub(super) address: Address,
    /// The Unix socket, and then the TCP one.
    pub(super) sockets: [OwnedFd; 2],
}

#[derive(Debug)]
pub(super) struct Link {
    socket: OwnedFd,
    /// The one that made it.
    process: u32,
    /// Whether it is a Unix socket, which can carry a file.
    pub(super) is_local: bool,
    /// Who is at the other end, for errors.
    pub(super) peer: String,
    /// What has arrived of the next lines. The first `searched` bytes end none.
    unread: Vec<u8>,
    searched: usize,
    /// The last that came with a line.
    pub(super) file: Option<OwnedFd>,
}

impl Address {
    fn unix(&self) -> io::Result<(OwnedFd, SocketAddrUnix)> {
        let name = SocketAddrUnix::new_abstract_name(format!("ray-ascend-{}", self.id).as_bytes())?;
        Ok((net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?, name))
    }
}

impl Listener {
    pub(super) fn new(host: &str) -> io::Result<Self> {
        let tcp = TcpListener::bind((host, 0))?;
        tcp.set_nonblocking(true)?;
        let address = Address { id: Uuid::new_v4(), tcp: tcp.local_addr()?, token: Uuid::new_v4() };
        let (unix, name) = address.unix()?;
        net::bind(&unix, &name)?;
        let sockets = [unix, tcp.into()];
        sockets.iter().try_for_each(|socket| net::listen(socket, BACKLOG))?;
        Ok(Self { address, sockets })
    }

    /// A link that is waiting to be taken, if there is one.
    pub(super) fn accept(&self) -> io::Result<Option<Link>> {
        for (socket, is_local) in self.sockets.iter().zip([true, false]) {
            match net::accept_with(socket, FLAGS) {
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => (),
                socket => return Link::new(socket?, is_local).map(Some),
            }
        }
        Ok(None)
    }
}

/// Closing it would tell the peer nothing while a forked child has a copy.
impl Drop for Link {
    fn drop(&mut self) {
        if self.process == process::id() {
            let _ = net::shutdown(&self.socket, net::Shutdown::Write);
        }
    }
}

impl Link {
    pub(super) fn connect(address: &Address) -> io::Result<Self> {
        let (unix, name) = address.unix()?;
        match net::connect(&unix, &name) {
            Ok(()) => Self::new(unix, true),
            Err(_) => {
                Self::new(TcpStream::connect_timeout(&address.tcp, CONNECT_TIME)?.into(), false)
            }
        }
    }

    fn new(socket: OwnedFd, is_local: bool) -> io::Result<Self> {
        if !is_local {
            sockopt::set_tcp_nodelay(&socket, true)?;
            sockopt::set_socket_keepalive(&socket, true)?;
            sockopt::set_tcp_keepidle(&socket, PROBE_PERIOD)?;
            sockopt::set_tcp_keepintvl(&socket, PROBE_PERIOD)?;
            sockopt::set_tcp_user_timeout(&socket, LOST_AFTER.as_millis() as u32)?;
        }
        let (peer, unread, searched, file) = Default::default();
        Ok(Self { socket, process: process::id(), is_local, peer, unread, searched, file })
    }

    /// If the peer has gone, this succeeds, and the next [`hear`](Self::hear) tells why it went.
    pub(super) fn say(
        &self,
        message: &impl Serialize,
        mut file: Option<BorrowedFd>,
        watch: &Watch,
    ) -> Result<()> {
        let line = json::encode(message)? + "\n";
        let (mut rest, mut progressed) = (line.as_bytes(), Instant::now());
        while !rest.is_empty() {
            match self.write(rest, file) {
                Ok(count) => (rest, file, progressed) = (&rest[count..], None, Instant::now()),
                Err(Errno::AGAIN | Errno::INTR) => self.wait(PollFlags::OUT, progressed, watch)?,
                Err(Errno::PIPE | Errno::CONNRESET) => break,
                Err(error) => return Err(self.lost(Some(error))),
            }
        }
        Ok(())
    }

    /// Says a last thing if that needs no wait.
    pub(super) fn say_in_parting(&self, message: &impl Serialize) {
        if let Ok(line) = json::encode(message) {
            // If it is lost, the peer sees the link end instead.
            let _ = self.write((line + "\n").as_bytes(), None);
        }
    }

    pub(super) fn hear<T: DeserializeOwned>(&mut self, watch: &Watch) -> Result<T> {
        let mut progressed = Instant::now();
        loop {
            let before = self.unread.len();
            if let Some(message) = self.try_hear(usize::MAX)? {
                return Ok(message);
            } else if self.unread.len() > before {
                progressed = Instant::now();
            }
            self.wait(PollFlags::IN, progressed, watch)?;
        }
    }

    /// The next message, if all of it has arrived.
    pub(super) fn try_hear<T: DeserializeOwned>(&mut self, most_bytes: usize) -> Result<Option<T>> {
        loop {
            if let Some(end) = self.unread[self.searched..].iter().position(|&byte| byte == b'\n') {
                let line = Vec::from_iter(self.unread.drain(..=self.searched + end));
                self.searched = 0;
                return serde_json::from_slice(&line).map(Some).map_err(|_| self.is_confused());
            }
            self.searched = self.unread.len();
            if self.searched > most_bytes {
                return Err(self.is_confused());
            }
            match self.read() {
                Ok(0) | Err(Errno::CONNRESET) => return Err(self.lost(None)),
                Ok(_) | Err(Errno::INTR) => (),
                Err(Errno::AGAIN) => return Ok(None),
                Err(error) => return Err(self.lost(Some(error))),
            }
        }
    }

    /// Whether the peer has closed it, even if some of its lines are unread.
    pub(super) fn has_ended(&self) -> bool {
        wait_for([self.as_fd()], PollFlags::RDHUP, Duration::ZERO)
    }

    /// The error for a message that makes no sense here.
    pub(super) fn is_confused(&self) -> Error {
        let advice = "Run the same release in the trainers and the workers";
        ErrorKind::Malformed.because(format!("{} said something unexpected. {advice}", self.peer))
    }

    fn lost(&self, cause: Option<Errno>) -> Error {
        let what =
            cause.map_or("died or left".to_owned(), |cause| format!("was cut off ({cause})"));
        ErrorKind::WorkerUnavailable.because(format!(
            "{} {what} during the call. Make the call again in every rank, once all of them run",
            self.peer
        ))
    }

    fn wait(&self, event: PollFlags, progressed: Instant, watch: &Watch) -> Result<()> {
        watch.check()?;
        if wait_for([self.as_fd()], event, TICK) || progressed.elapsed() < watch.silence {
            return Ok(());
        }
        Err(ErrorKind::TimedOut.because(format!(
            "{} has said nothing for {:?}. Check that it runs, or raise the timeout",
            self.peer, watch.silence
        )))
    }

    fn write(&self, bytes: &[u8], file: Option<BorrowedFd>) -> Result<usize, Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut files = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            files.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        net::sendmsg(&self.socket, &[IoSlice::new(bytes)], &mut files, flags)
    }

    fn read(&mut self) -> Result<usize, Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut files, mut bytes) = (RecvAncillaryBuffer::new(&mut space), [0; 8 << 10]);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let got =
            net::recvmsg(&self.socket, &mut [IoSliceMut::new(&mut bytes)], &mut files, flags)?;
        self.unread.extend_from_slice(&bytes[..got.bytes]);
        if let Some(RecvAncillaryMessage::ScmRights(mut files)) = files.drain().next() {
            self.file = files.next();
        }
        Ok(got.bytes)
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Whether one of the sockets has the event, or has failed, within a short time.
pub(super) fn wait_for<'a>(
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
    event: PollFlags,
    time: Duration,
) -> bool {
    let mut all =
        Vec::from_iter(sockets.into_iter().map(|one| PollFd::from_borrowed_fd(one, event)));
    let time = Timespec::try_from(time).unwrap_or_default();
    poll(&mut all, Some(&time)).is_ok_and(|ready| ready > 0)
}
