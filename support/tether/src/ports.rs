use std::io;
use std::net::{IpAddr, TcpListener};

/// Distinct ports that are free at this moment. Another process can still take one first, so a
/// server that then fails to bind deserves another try.
pub fn free_ports<const N: usize>(host: IpAddr) -> io::Result<[u16; N]> {
    let mut ports = [0; N];
    let mut listeners = Vec::with_capacity(N);
    for port in &mut ports {
        let listener = TcpListener::bind((host, 0))?;
        *port = listener.local_addr()?.port();
        listeners.push(listener);
    }
    Ok(ports)
}

/// Fails if a server could not listen on this port.
pub fn check_port(host: IpAddr, port: u16) -> io::Result<()> {
    TcpListener::bind((host, port)).map(drop)
}
