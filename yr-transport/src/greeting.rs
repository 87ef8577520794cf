//! Asks a worker on any host for a sign of life.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use ascend_tensor::cpu::in_parallel;

/// For a call that has failed already, and should end soon.
const SHORT_PATIENCE: Duration = Duration::from_millis(500);

/// Those of `workers` that are dead, frozen, out of reach or very slow. It asks all at once, and
/// takes about a second at most, so it suits finding out why a call has failed.
pub fn silent_workers(workers: impl IntoIterator<Item = SocketAddr>) -> Vec<SocketAddr> {
    let if_silent = |worker| greet(worker, SHORT_PATIENCE).err().map(|_| worker);
    in_parallel(usize::MAX, workers, if_silent).into_iter().flatten().collect()
}

/// A worker speaks first on each new connection. A frozen one's kernel only accepts it.
pub(crate) fn greet(worker: SocketAddr, patience: Duration) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&worker, patience)?;
    stream.set_read_timeout(Some(patience))?;
    stream.read_exact(&mut [0]).map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => io::Error::other(format!("no answer within {patience:?}")),
        _ => error,
    })
}

/// Whether its host says that nothing listens at `address`. A frozen or lost server is not down.
pub(crate) fn is_down(address: SocketAddr) -> bool {
    let probe = TcpStream::connect_timeout(&address, Duration::from_millis(50));
    probe.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}
