//! Asks a worker on any host for a sign of life.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

/// For a call that has failed already, and should end soon.
const SHORT_PATIENCE: Duration = Duration::from_millis(500);

/// Those of `workers` that are dead, frozen or out of reach, or very slow. It asks all at once. For
/// the crates of this project; not a stable API.
#[doc(hidden)]
pub fn silent_workers(workers: impl IntoIterator<Item = SocketAddr>) -> Vec<SocketAddr> {
    thread::scope(|scope| {
        let ask = |worker| {
            let if_silent = move || greet(worker, SHORT_PATIENCE).err().map(|_| worker);
            thread::Builder::new().name("yr-greet".into()).spawn_scoped(scope, if_silent).ok()
        };
        let asking = Vec::from_iter(workers.into_iter().filter_map(ask));
        asking.into_iter().filter_map(|thread| thread.join().ok()?).collect()
    })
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
