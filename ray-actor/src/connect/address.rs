//! From what the user wrote to a head that answers.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

const DEFAULT_PORT: u16 = 6379;
/// An HTTP/2 client's greeting, and an empty SETTINGS frame.
const GREETING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
const SETTINGS_FRAME: u8 = 4;

/// The head's address, and ours as it sees it. The error is a cause and a fix.
pub(super) fn reach(address: &str, timeout: Duration) -> Result<(SocketAddr, SocketAddr), String> {
    let address = match address {
        "auto" => running_cluster()?,
        url if url.contains("://") => {
            return Err("that is a URL for Python's client or the jobs API. Give the head's \
                        host:port (usually port 6379), on a node of the cluster"
                .to_owned());
        }
        host if !host.contains(':') => format!("{host}:{DEFAULT_PORT}"),
        address => address.to_owned(),
    };
    // A name lookup takes no timeout of its own.
    let outcome = match deadline::run("ray-address", timeout, move || greet(&address, timeout)) {
        Err(deadline::Error::TimedOut) => Err(format!("nothing answered within {timeout:?}")),
        outcome => outcome.unwrap_or_else(|error| Err(error.to_string())),
    };
    let fix = "Check the address and that `ray start --head` runs there, or unset RAY_ADDRESS for \
               a private local cluster";
    outcome.map_err(|cause| format!("{cause}. {fix}"))
}

fn greet(address: &str, timeout: Duration) -> Result<(SocketAddr, SocketAddr), String> {
    let mut candidates: Vec<_> =
        address.to_socket_addrs().map_err(|error| error.to_string())?.collect();
    candidates.sort_by_key(SocketAddr::is_ipv6);
    let head = *candidates.first().ok_or("the name has no address")?;
    let head = outward_form(head, timeout).unwrap_or(head);
    let mut stream =
        TcpStream::connect_timeout(&head, timeout).map_err(|error| error.to_string())?;
    let ours = stream.local_addr().map_err(|error| error.to_string())?;

    let uses_tls = sdk_loader::is_true("RAY_USE_TLS");
    let mut frame = [0; 9];
    let is_grpc = uses_tls
        || stream.set_read_timeout(Some(timeout)).is_ok()
            && stream.write_all(GREETING).is_ok()
            && stream.read_exact(&mut frame).is_ok()
            && frame[3] == SETTINGS_FRAME;
    if is_grpc { Ok((head, ours)) } else { Err("what listens there is not Ray's head".to_owned()) }
}

/// A head that listens beyond loopback has named its node after the machine's outward address,
/// and a driver must do the same.
fn outward_form(head: SocketAddr, timeout: Duration) -> Option<SocketAddr> {
    let socket = UdpSocket::bind("0.0.0.0:0").ok().filter(|_| head.ip().is_loopback())?;
    // This only looks up the default route, and sends nothing. The address is for documentation.
    socket.connect("192.0.2.1:9").ok()?;
    let outward = SocketAddr::new(socket.local_addr().ok()?.ip(), head.port());
    TcpStream::connect_timeout(&outward, timeout / 4).ok().map(|_| outward)
}

/// The address that `ray start` left on this machine.
fn running_cluster() -> Result<String, String> {
    if let Some(address) = env::var("RAY_ADDRESS").ok().filter(|address| address.contains(':')) {
        return Ok(address);
    }
    let temp = env::var_os("RAY_TMPDIR").map_or_else(env::temp_dir, PathBuf::from);
    let file = temp.join("ray/ray_current_cluster");
    let address = fs::read_to_string(&file).map_err(|error| {
        format!(
            "no cluster is named in {} ({error}). Run `ray start`, or give the head's host:port",
            file.display()
        )
    })?;
    Ok(address.trim().to_owned())
}
