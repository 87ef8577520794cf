//! A server gets its ports, whatever else asks for them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;

use tether::Tether;

const HOST: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const SERVER: &str = "
import socket, sys, time
server = socket.create_server(('127.0.0.1', int(sys.argv[1])))
print('listening', flush=True)
while True: server.accept()[0].sendall(b'ours')";

fn serve(tether: &mut Tether, port: u16) -> io::Result<u16> {
    tether.spawn(Command::new("python3").args(["-c", SERVER, &port.to_string()]))?;
    let listens = || (tether.log_tail() == "listening").then_some(port);
    tether.wait_until(Duration::from_secs(60), listens)
}

#[test]
fn a_server_that_loses_its_port_starts_on_another() {
    let mut thieves = Vec::new();
    let (_tether, port) = Tether::on_free_ports("test-", HOST, |tether, [port]| {
        let thief = (thieves.len() < 2).then(|| TcpListener::bind((HOST, port)).unwrap());
        let started = serve(tether, port);
        // The first stays, and the second is gone before anyone looks.
        thieves.push(thief.filter(|_| thieves.is_empty()));
        started
    })
    .unwrap();
    assert_eq!(thieves.len(), 3);
    assert_eq!(io::read_to_string(TcpStream::connect((HOST, port)).unwrap()).unwrap(), "ours");
}

#[test]
fn other_failures_are_not_tried_again_and_lost_ports_not_for_ever() {
    for (loses_port, expected_tries) in [(false, 1), (true, 5)] {
        let mut thieves = Vec::new();
        let started = Tether::on_free_ports("test-", HOST, |_, [port]| {
            thieves.push(loses_port.then(|| TcpListener::bind((HOST, port)).unwrap()));
            Err::<(), _>(io::Error::other("it says nothing"))
        });
        assert_eq!(started.unwrap_err().to_string(), "it says nothing");
        assert_eq!(thieves.len(), expected_tries);
    }
}
