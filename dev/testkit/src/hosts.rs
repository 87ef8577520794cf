use std::ffi::OsStr;
use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::{io, panic, thread};

/// A network namespace with loopback and one interface, `eth0`. Files and processes are shared.
///
/// It has no name and no link to the machine's own network, and vanishes with its last user.
#[derive(Clone, Debug)]
pub struct Host {
    namespace: Arc<File>,
    ip: IpAddr,
}

/// Two new hosts, joined by a veth pair. This needs root, or the root of a user namespace, which
/// `cargo xtask test` arranges.
pub fn two_hosts() -> [Host; 2] {
    let hosts = [1, 2].map(Host::numbered);
    hosts[0]
        .configure(&format!("link add eth0 type veth peer name eth0 netns {}", hosts[1].path()));
    hosts.iter().for_each(Host::come_up);
    hosts
}

/// Like [`two_hosts`], for more. The first one's `eth0` is the switch that joins them.
pub fn hosts<const N: usize>() -> [Host; N] {
    let hosts = std::array::from_fn(|index| Host::numbered(index as u8 + 1));
    hosts[0].configure("link add eth0 type bridge");
    for (port, host) in hosts.iter().enumerate().skip(1) {
        let peer = host.path();
        hosts[0].configure(&format!("link add port{port} type veth peer name eth0 netns {peer}"));
        hosts[0].configure(&format!("link set port{port} master eth0 up"));
    }
    hosts.iter().for_each(Host::come_up);
    hosts
}

impl Host {
    fn numbered(number: u8) -> Self {
        let namespace = on_own_thread(|| {
            // SAFETY: `unshare` touches no memory, and moves only this thread.
            check(unsafe { libc::unshare(libc::CLONE_NEWNET) })?;
            File::open("/proc/thread-self/ns/net")
        });
        let namespace =
            namespace.expect("no network namespace: run as root, or `cargo xtask test`");
        Self { namespace: Arc::new(namespace), ip: Ipv4Addr::new(10, 77, 0, number).into() }
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.namespace.as_raw_fd())
    }

    fn come_up(&self) {
        self.configure(&format!("address add {}/24 dev eth0", self.ip));
        self.configure("link set lo up");
        self.set_link(true);
    }

    /// What this host has sent through `eth0` so far, with the packets' headers.
    pub fn bytes_sent(&self) -> u64 {
        let table = self.run(|| std::fs::read_to_string("/proc/thread-self/net/dev")).unwrap();
        let counters = table.lines().find_map(|line| line.trim().strip_prefix("eth0:")).unwrap();
        counters.split_whitespace().nth(8).unwrap().parse().unwrap()
    }

    /// The same host, known by the address 10.77.0.`number`, which `eth0` gains.
    pub fn with_address(&self, number: u8) -> Self {
        let ip = Ipv4Addr::new(10, 77, 0, number).into();
        self.configure(&format!("address replace {ip}/24 dev eth0"));
        Self { ip, ..self.clone() }
    }

    /// The address of `eth0`.
    pub fn ip(&self) -> IpAddr {
        self.ip
    }

    /// A command that runs on this host.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.adopt(Command::new(program))
    }

    /// Makes `command` run on this host.
    pub fn adopt(&self, mut command: Command) -> Command {
        let host = self.clone();
        // SAFETY: the closure makes one async-signal-safe call.
        unsafe { command.pre_exec(move || host.enter()) };
        command
    }

    /// Runs `work` on a thread that is on this host, as are the sockets, threads and processes
    /// that it makes. A library's older threads are not, so give native clients a process.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            self.enter().expect("cannot enter the host's namespace");
            work()
        })
    }

    /// Plugs the cable in, or pulls it.
    pub fn set_link(&self, is_up: bool) {
        self.configure(if is_up { "link set eth0 up" } else { "link set eth0 down" });
    }

    fn configure(&self, words: &str) {
        let status = self.command("ip").args(words.split(' ')).status();
        assert!(
            status.expect("cannot run `ip`: install iproute2").success(),
            "`ip {words}` failed"
        );
    }

    fn enter(&self) -> io::Result<()> {
        // SAFETY: `setns` touches no memory, and moves only this thread.
        check(unsafe { libc::setns(self.namespace.as_raw_fd(), libc::CLONE_NEWNET) })
    }
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|cause| panic::resume_unwind(cause))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn hosts_meet_by_address_and_have_their_own_loopback() {
        let [first, second] = two_hosts();
        let listener = first.run(|| TcpListener::bind("0.0.0.0:7000").unwrap());
        second.run(|| {
            assert!(TcpStream::connect("127.0.0.1:7000").is_err());
            TcpStream::connect((first.ip(), 7000)).unwrap();
        });
        assert_eq!(listener.accept().unwrap().1.ip(), second.ip());

        let shown = second.command("ip").args(["address", "show", "eth0"]).output().unwrap();
        assert!(String::from_utf8_lossy(&shown.stdout).contains(&second.ip().to_string()));
    }
}
