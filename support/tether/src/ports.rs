//! Ports for servers that must be told which to listen on.

use std::io;
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Socket, Type};

/// A port that is bound but not listened on. The kernel then gives it to nobody who asks for a
/// free port or makes a connection, while a server that sets `SO_REUSEADDR`, as nearly all do, can
/// still listen on it. Until one does, connections to it are refused.
#[derive(Debug)]
pub struct ReservedPort {
    _socket: Socket,
    /// The port's number.
    pub number: u16,
}

impl ReservedPort {
    /// Reserves a free port of `host` until the result is dropped.
    pub fn new(host: IpAddr) -> io::Result<Self> {
        let reserve = || {
            let address = SocketAddr::new(host, 0);
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            socket.bind(&address.into())?;
            // Only now, or the kernel might have picked a port that is reserved already.
            socket.set_reuse_address(true)?;
            let bound = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidData)?;
            Ok(Self { _socket: socket, number: bound.port() })
        };
        reserve().map_err(|error: io::Error| {
            let fix = "Give an address of this machine";
            io::Error::new(error.kind(), format!("cannot listen on {host}: {error}. {fix}"))
        })
    }
}

pub(crate) fn reserve<const N: usize>(host: IpAddr) -> io::Result<([u16; N], Vec<ReservedPort>)> {
    let held = (0..N).map(|_| ReservedPort::new(host)).collect::<io::Result<Vec<_>>>()?;
    Ok((std::array::from_fn(|index| held[index].number), held))
}

/// Fails if a server could not listen on this port.
pub fn check_port(host: IpAddr, port: u16) -> io::Result<()> {
    // Without listening: a fork by another thread could keep that socket open in the server's way.
    let address = SocketAddr::new(host, port);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())
}
