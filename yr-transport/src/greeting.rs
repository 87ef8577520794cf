//! Asks a worker on any host for a sign of life.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

/// A worker speaks first on each new connection. A frozen one's kernel only accepts it.
pub(crate) fn greet(worker: SocketAddr, patience: Duration) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&worker, patience)?;
    stream.set_read_timeout(Some(patience))?;
    stream.read_exact(&mut [0]).map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => io::Error::other(format!("no answer within {patience:?}")),
        _ => error,
    })
}
