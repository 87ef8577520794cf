//! Questions and answers over TCP, between processes that know each other's secret.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A connection that has been silent for this long is closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection has this long to send the secret.
const SECRET_TIMEOUT: Duration = Duration::from_secs(3);
/// Bounds the threads that connections can take.
const MOST_CONNECTIONS: usize = 1024;
const ACCEPTED: u8 = 1;
const REFUSED: u8 = 0;

/// Where one process listens. The secret also tells it from a later process on the same port.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Address {
    pub(crate) socket: SocketAddr,
    #[serde(with = "serde_bytes")]
    secret: [u8; 16],
}

/// Answers questions on a free port, until it is dropped.
pub(super) struct Listener {
    pub(super) address: Address,
    is_closed: Arc<AtomicBool>,
}

impl Listener {
    pub(super) fn start(
        host: &str,
        answer: impl Fn(&[u8]) -> Vec<u8> + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let listener = TcpListener::bind((host, 0))?;
        let secret = uuid::Uuid::new_v4().into_bytes();
        let (address, is_closed) =
            (Address { socket: listener.local_addr()?, secret }, Arc::default());
        let (closed, answer): (Arc<AtomicBool>, _) = (Arc::clone(&is_closed), Arc::new(answer));
        let accept = move || {
            for stream in listener.incoming().take_while(|_| !closed.load(Ordering::SeqCst)) {
                match stream {
                    Ok(stream) if Arc::strong_count(&answer) <= MOST_CONNECTIONS => {
                        let answer = Arc::clone(&answer);
                        let _ =
                            deadline::spawn("ray-line", move || serve(stream, secret, &*answer));
                    }
                    Ok(_) => (),
                    // The process may be out of descriptors.
                    Err(_) => thread::sleep(Duration::from_millis(100)),
                }
            }
        };
        deadline::spawn("ray-line", accept).map_err(io::Error::other)?;
        Ok(Self { address, is_closed })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.is_closed.store(true, Ordering::SeqCst);
        // Wakes the thread, which then sees that.
        let _ = TcpStream::connect_timeout(&self.address.socket, Duration::from_millis(100));
    }
}

fn serve(
    mut stream: TcpStream,
    secret: [u8; 16],
    answer: &dyn Fn(&[u8]) -> Vec<u8>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    set_timeout(&stream, SECRET_TIMEOUT)?;
    let mut given = [0; 16];
    stream.read_exact(&mut given)?;
    // As one number, so that the time taken says nothing of where they differ.
    if u128::from_ne_bytes(given) != u128::from_ne_bytes(secret) {
        return stream.write_all(&[REFUSED]);
    }
    stream.write_all(&[ACCEPTED])?;
    set_timeout(&stream, IDLE_TIMEOUT)?;
    loop {
        let question = receive(&mut stream)?;
        send(&mut stream, &answer(&question))?;
    }
}

/// A connection that is made when it is needed.
pub(super) struct Link {
    address: Address,
    stream: Option<TcpStream>,
}

impl Link {
    pub(super) fn new(address: Address) -> Self {
        Self { address, stream: None }
    }

    /// The question must be harmless to repeat. `timeout` is for each step. The error is
    /// `ConnectionRefused` if the process no longer listens there.
    pub(super) fn ask(&mut self, question: &[u8], timeout: Duration) -> io::Result<Vec<u8>> {
        let exchange = |mut stream| {
            send(&mut stream, question)?;
            Ok::<_, io::Error>((receive(&mut stream)?, stream))
        };
        // The other side may have closed an idle connection.
        let (answer, stream) = match self.stream.take().map(exchange) {
            Some(Ok(answered)) => answered,
            _ => exchange(self.connect(timeout)?)?,
        };
        self.stream = Some(stream);
        Ok(answer)
    }

    fn connect(&self, timeout: Duration) -> io::Result<TcpStream> {
        let mut stream = TcpStream::connect_timeout(&self.address.socket, timeout)?;
        stream.set_nodelay(true)?;
        set_timeout(&stream, timeout)?;
        stream.write_all(&self.address.secret)?;
        let mut verdict = [REFUSED];
        stream.read_exact(&mut verdict)?;
        if verdict == [ACCEPTED] {
            Ok(stream)
        } else {
            Err(io::ErrorKind::ConnectionRefused.into())
        }
    }
}

fn set_timeout(stream: &TcpStream, timeout: Duration) -> io::Result<()> {
    stream.set_read_timeout(Some(timeout))?;
    stream.set_write_timeout(Some(timeout))
}

fn send(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u64).to_le_bytes(), message].concat())
}

fn receive(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let (mut length, mut message) = ([0; 8], Vec::new());
    stream.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if stream.take(length).read_to_end(&mut message)? as u64 == length {
        Ok(message)
    } else {
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}

#[cfg(test)]
mod tests {
    use testkit::{PATIENCE, wait_until};

    use super::*;

    #[test]
    fn only_the_secret_is_answered_and_only_while_the_listener_lives() {
        let listener = Listener::start("127.0.0.1", |question| question.repeat(2)).unwrap();
        let address = listener.address;
        let ask = |address| Link::new(address).ask(b"ab", PATIENCE).map_err(|error| error.kind());
        assert_eq!(ask(address).unwrap(), b"abab");
        assert_eq!(
            ask(Address { secret: [0; 16], ..address }),
            Err(io::ErrorKind::ConnectionRefused)
        );
        drop(listener);
        wait_until("the port closes", || ask(address) == Err(io::ErrorKind::ConnectionRefused));
    }
}
