//! A rendezvous that needs only a TCP port on rank 0's machine.

use std::io::{self, BufReader, ErrorKind, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{env, thread};

use super::wire::{MAX_MESSAGE_BYTES, Reply, Request};
use super::{Rendezvous, RendezvousError, server};
use crate::create::check_rank;
use crate::{Error, Result};

const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// So that one dead address of a host does not use up the time of its others.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Ranks meet at a TCP port of rank 0, and may start in any order.
///
/// Rank 0 listens from its first round until this is dropped. Like HCCL's own ports, this one has
/// no authentication, so use it on a trusted network.
#[derive(Debug)]
pub struct TcpRendezvous {
    host: String,
    port: u16,
    rank: usize,
    world_size: usize,
    listener: Option<TcpListener>,
}

impl TcpRendezvous {
    /// `host` is a name or an IP address of rank 0's machine.
    pub fn new(host: &str, port: u16, rank: usize, world_size: usize) -> Result<Self> {
        check_rank(rank, world_size)?;
        let host = host.trim_start_matches('[').trim_end_matches(']');
        if host.is_empty() || port == 0 {
            return Err(Error::invalid(format!(
                "ranks cannot meet at {host:?}, port {port}: give rank 0's address and a fixed port"
            )));
        }
        Ok(Self { host: host.to_owned(), port, rank, world_size, listener: None })
    }

    /// For rank 0, which listens at once on a free port of its address `host`. Tell the other ranks
    /// that [`port`](Self::port).
    pub fn on_free_port(host: &str, world_size: usize) -> Result<Self> {
        let own = Self { port: 0, ..Self::new(host, 1, 0, world_size)? };
        let bound = own.listen().and_then(|listener| Ok((listener.local_addr()?.port(), listener)));
        let (port, listener) = bound.map_err(|cause| {
            Error::invalid(format!("rank 0 cannot listen on {host}: {cause}. Check the address"))
        })?;
        Ok(Self { port, listener: Some(listener), ..own })
    }

    /// The port at which the ranks meet.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Reads `MASTER_ADDR`, `MASTER_PORT`, `RANK` and `WORLD_SIZE`.
    pub fn from_env() -> Result<Self> {
        let host: String = variable("MASTER_ADDR", "the address of rank 0's machine")?;
        let port = variable("MASTER_PORT", "a free TCP port on rank 0's machine")?;
        let rank = variable("RANK", "this process's number, from 0")?;
        Self::new(&host, port, rank, variable("WORLD_SIZE", "the number of processes")?)
    }

    fn listen(&self) -> io::Result<TcpListener> {
        let everywhere = || {
            TcpListener::bind((Ipv6Addr::UNSPECIFIED, self.port))
                .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, self.port)))
        };
        // Listen on the given address only if it is one of ours. A name is no guide: a machine's
        // own often resolves to loopback, and a Kubernetes service's is not on this machine.
        let listener = if self.host == "localhost" || self.host.parse::<IpAddr>().is_ok() {
            TcpListener::bind((&*self.host, self.port)).or_else(|error| {
                if error.kind() == ErrorKind::AddrNotAvailable { everywhere() } else { Err(error) }
            })
        } else {
            everywhere()
        }?;
        listener.set_nonblocking(true).map(|()| listener)
    }

    /// Rank 0's addresses, or `None` if the name lookup is still silent after `timeout`.
    fn resolve(&self, timeout: Duration) -> Option<io::Result<Vec<SocketAddr>>> {
        if let Ok(ip) = self.host.parse() {
            return Some(Ok(vec![SocketAddr::new(ip, self.port)]));
        }
        let name = (self.host.clone(), self.port);
        let lookup = move || name.to_socket_addrs().map(Vec::from_iter);
        match deadline::run("hccl-lookup", timeout, lookup) {
            Err(deadline::Error::NoThread(error)) => Some(Err(error)),
            answer => answer.ok(),
        }
    }

    /// Sends one request to rank 0, and returns its final reply. Meanwhile `missing` follows rank
    /// 0's reports.
    fn ask(
        &self,
        addresses: &[SocketAddr],
        message: &[u8],
        deadline: Instant,
        missing: &mut Vec<usize>,
    ) -> io::Result<Reply> {
        let mut socket = connect(addresses, deadline)?;
        socket.set_write_timeout(Some(time_left(deadline)?))?;
        socket.write_all(
            &Request { rank: self.rank, world_size: self.world_size, message }.encode(),
        )?;
        let mut replies = BufReader::new(&socket);
        loop {
            while replies.buffer().is_empty() && !has_news(&socket, deadline)? {}
            socket.set_read_timeout(Some(time_left(deadline)?))?;
            match Reply::read(&mut replies, self.world_size)? {
                Reply::Waiting(ranks) => *missing = ranks,
                last => return Ok(last),
            }
        }
    }

    /// A round on any rank but 0. It connects again until the deadline, since rank 0 may start
    /// later.
    fn gather_through_rank_0(
        &self,
        message: &[u8],
        deadline: Instant,
    ) -> Result<Vec<Vec<u8>>, RendezvousError> {
        let (host, port) = (&self.host, self.port);
        let (mut missing, mut unreachable) = (vec![0], None);
        while let Ok(left) = time_left(deadline) {
            let Some(addresses) = self.resolve(left) else {
                unreachable.get_or_insert(io::Error::other("the name server did not answer"));
                break;
            };
            match addresses.and_then(|found| self.ask(&found, message, deadline, &mut missing)) {
                Ok(reply) => return reply.into(),
                Err(error) if error.kind() == ErrorKind::InvalidData => {
                    return Err(RendezvousError::Failed(format!(
                        "another program is listening at {host}:{port}. Choose another MASTER_PORT"
                    )));
                }
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {}
                // Rank 0 has not started, or is between two attempts.
                Err(error) => {
                    (missing, unreachable) = (vec![0], Some(error));
                    thread::sleep(RETRY_INTERVAL);
                }
            }
        }
        match unreachable
            .filter(|error| missing == [0] && error.kind() != ErrorKind::ConnectionRefused)
        {
            Some(cause) => Err(RendezvousError::Failed(format!(
                "missing ranks [0]: cannot reach {host}:{port} ({cause}). Check MASTER_ADDR, \
                 and that rank 0 is running"
            ))),
            None => Err(RendezvousError::Missing(missing)),
        }
    }
}

impl Rendezvous for TcpRendezvous {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn all_gather(
        &mut self,
        message: &[u8],
        timeout: Duration,
    ) -> Result<Vec<Vec<u8>>, RendezvousError> {
        let deadline = deadline::after(timeout);
        if message.len() > MAX_MESSAGE_BYTES {
            return Err(RendezvousError::Failed(format!(
                "a message may have {MAX_MESSAGE_BYTES} bytes, not {}",
                message.len()
            )));
        }
        if self.world_size == 1 {
            return Ok(vec![message.to_vec()]);
        }
        if self.rank != 0 {
            return self.gather_through_rank_0(message, deadline);
        }
        let listener = self.listener.take().map_or_else(|| self.listen(), Ok).map_err(|cause| {
            RendezvousError::Failed(format!(
                "rank 0 cannot listen on port {}: {cause}. Choose a MASTER_PORT that is free; \
                 torchrun keeps its own",
                self.port
            ))
        })?;
        server::gather(self.listener.insert(listener), self.world_size, message, deadline)
    }
}

fn connect(addresses: &[SocketAddr], deadline: Instant) -> io::Result<TcpStream> {
    let mut failure = ErrorKind::NotFound.into();
    for address in addresses {
        match TcpStream::connect_timeout(address, time_left(deadline)?.min(CONNECT_TIMEOUT)) {
            // If nobody listens and the kernel picks that same port for our end, TCP connects the
            // socket to itself.
            Ok(socket) if socket.local_addr()? == *address => {
                failure = ErrorKind::ConnectionRefused.into()
            }
            Ok(socket) => return Ok(socket),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// Waits only a moment for something to read, so that an interrupt is noticed.
fn has_news(socket: &TcpStream, deadline: Instant) -> io::Result<bool> {
    socket.set_read_timeout(Some(time_left(deadline)?.min(RETRY_INTERVAL)))?;
    let is_silence =
        |error: io::Error| matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted);
    Ok(!socket.peek(&mut [0]).is_err_and(is_silence))
}

/// An interrupt leaves no time.
fn time_left(deadline: Instant) -> io::Result<Duration> {
    let left = deadline.saturating_duration_since(Instant::now());
    if left.is_zero() || deadline::interrupt::check().is_err() {
        Err(ErrorKind::TimedOut.into())
    } else {
        Ok(left)
    }
}

fn variable<T: FromStr>(name: &str, meaning: &str) -> Result<T> {
    let value = env::var(name)
        .map_err(|_| Error::invalid(format!("{name} is not set: set it to {meaning}")))?;
    value
        .trim()
        .parse()
        .map_err(|_| Error::invalid(format!("{name}={value:?} is not valid: set it to {meaning}")))
}
