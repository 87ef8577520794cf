//! The TCP rendezvous on its own, between threads.

use std::io::Write;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::process::Command;
use std::thread;
use std::time::Duration;

use hccl::{ErrorKind, Rendezvous, RendezvousError, TcpRendezvous};
use testkit::{PATIENCE, Process, wait_until};

use crate::job::{Job, SHORT, assert_fails, own_address};

const PORT: u16 = 29500;
type Outcome = Result<Vec<Vec<u8>>, RendezvousError>;

fn arrive(
    address: &str,
    rank: usize,
    size: usize,
    timeout: Duration,
) -> thread::JoinHandle<Outcome> {
    let mut rendezvous = TcpRendezvous::new(address, PORT, rank, size).unwrap();
    thread::spawn(move || rendezvous.all_gather(&[rank as u8], timeout))
}

fn failure(member: thread::JoinHandle<Outcome>) -> String {
    member.join().unwrap().unwrap_err().to_string()
}

#[test]
fn strangers_and_ranks_that_gave_up_do_not_disturb_a_round() {
    let address = own_address();
    let root = arrive(&address, 0, 3, PATIENCE);
    wait_until("rank 0 listens", || TcpStream::connect((&*address, PORT)).is_ok());
    let [_silent, mut talkative] = [(); 2].map(|()| TcpStream::connect((&*address, PORT)).unwrap());
    talkative.write_all(b"GET /health HTTP/1.1\r\n\r\n").unwrap();
    wait_until("a hasty rank learns who is missing", || {
        arrive(&address, 1, 3, SHORT).join().unwrap() == Err(RendezvousError::Missing(vec![2]))
    });
    for member in [arrive(&address, 1, 3, PATIENCE), arrive(&address, 2, 3, PATIENCE), root] {
        assert_eq!(member.join().unwrap().unwrap(), [[0], [1], [2]]);
    }
}

#[test]
fn rank_0_can_take_a_free_port() {
    let mut root = TcpRendezvous::on_free_port("127.0.0.1", 2).unwrap();
    let mut other = TcpRendezvous::new("127.0.0.1", root.port(), 1, 2).unwrap();
    let other = thread::spawn(move || other.all_gather(b"b", PATIENCE));
    assert_eq!(root.all_gather(b"a", PATIENCE).unwrap(), [b"a", b"b"]);
    assert_eq!(other.join().unwrap().unwrap(), [b"a", b"b"]);
}

#[test]
fn repeated_ranks_and_different_sizes_are_told_to_all() {
    let address = own_address();
    for member in [0, 1, 1].map(|rank| arrive(&address, rank, 3, PATIENCE)) {
        assert!(failure(member).contains("two processes are rank 1"));
    }
    for member in [(0, 2), (1, 4)].map(|(rank, size)| arrive(&address, rank, size, PATIENCE)) {
        assert!(failure(member).contains("rank 1 has a world size of 4, but rank 0 has 2"));
    }
}

#[test]
fn a_port_that_another_program_has_is_named() {
    let address = own_address();
    let other = TcpListener::bind((&*address, PORT)).unwrap();
    assert!(failure(arrive(&address, 0, 2, PATIENCE)).contains("cannot listen on port 29500"));
    let visitor = arrive(&address, 1, 2, PATIENCE);
    let (mut socket, _) = other.accept().unwrap();
    socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
    assert!(failure(visitor).contains("another program is listening"));
}

#[test]
fn a_silent_name_server_does_not_outlast_the_deadline() {
    /// A network of the child's own, whose resolver waits for longer than a test's patience.
    const SCRIPT: &str = r#"set -e
ip link set lo up && mount -t tmpfs none /dev/shm
printf 'nameserver 127.0.0.1\noptions timeout:30 attempts:5\n' > /dev/shm/resolv.conf
mount --bind /dev/shm/resolv.conf /etc/resolv.conf && exec "$0" "$@""#;

    if testkit::role().is_some() {
        let _silent = UdpSocket::bind("127.0.0.1:53").unwrap();
        return testkit::say(failure(arrive("head.invalid", 1, 2, SHORT)));
    }
    let child = testkit::test_as(thread::current().name().unwrap(), "visitor");
    let mut command = Command::new("unshare");
    command.args(["--net", "--mount", "sh", "-c", SCRIPT]);
    let said = Process::spawn(testkit::wrap(command, &child)).hear();
    assert!(said.contains("head.invalid:29500 (the name server did not answer)"), "{said}");
}

#[test]
fn rank_0_is_found_by_its_name() {
    let [host, _] = testkit::two_hosts();
    for member in host.run(|| [1, 0].map(|rank| arrive("localhost", rank, 2, PATIENCE))) {
        assert_eq!(member.join().unwrap().unwrap(), [[0], [1]]);
    }
}

#[test]
fn a_bad_variable_is_named() {
    for (name, value, phrase) in [
        ("MASTER_PORT", "70000", "MASTER_PORT=\"70000\" is not valid"),
        ("WORLD_SIZE", "0", "world of size 0"),
        ("WORLD_SIZE", "4000000000", "at most 1048576 ranks"),
    ] {
        Job::plain(1)
            .env(name, value)
            .run(|_| assert_fails(TcpRendezvous::from_env(), ErrorKind::InvalidInput, &[phrase]));
    }
}
