use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::{CommandExt, parent_id};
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

/// For a network that changes while a test runs.
impl Host {
    /// A new host that is joined to nothing.
    pub fn unplugged() -> Self {
        Self::numbered(0)
    }

    /// The [unplugged](Self::unplugged) host on which this process was started by its parent.
    pub fn own() -> Self {
        let namespace = Arc::new(File::open("/proc/self/ns/net").unwrap());
        let host = Self { namespace, ip: Ipv4Addr::UNSPECIFIED.into() };
        assert!(!host.runs(parent_id()), "this process was not given a host of its own");
        host
    }

    /// A switch that is nothing else, so that any host's link can be cut without harm to the rest.
    pub fn switch() -> Self {
        let switch = Self::unplugged();
        switch.configure("link add switch up type bridge");
        switch
    }

    /// Joins an unplugged host to this [switch](Self::switch). Number 1 gets the address 10.77.0.1.
    pub fn plug(&self, host: Self, number: u16) -> Self {
        let [high, low] = number.to_be_bytes();
        let host = Self { ip: Ipv4Addr::new(10, 77, high, low).into(), ..host };
        let (port, peer) = (host.port(), host.path());
        self.configure(&format!("link add {port} type veth peer name eth0 netns {peer}"));
        self.configure(&format!("link set {port} master switch up"));
        host.configure(&format!("address add {}/16 dev eth0", host.ip));
        host.configure("link set lo up");
        host.set_link(true);
        host
    }

    /// Limits a host's link to this [switch](Self::switch) in both directions, or lifts the limit.
    pub fn limit_rate(&self, host: &Self, megabits: Option<u32>) {
        for (end, device) in [(self, &*host.port()), (host, "eth0")] {
            let words = match megabits {
                Some(rate) => {
                    format!(
                        "qdisc add dev {device} root tbf rate {rate}mbit burst 128kb latency 50ms"
                    )
                }
                None => format!("qdisc delete dev {device} root"),
            };
            end.iproute2("tc", &words);
        }
    }

    /// The live processes on this host, other than the caller. The test made the host, so it
    /// started them all.
    pub fn processes(&self) -> Vec<u32> {
        let entries = fs::read_dir("/proc").unwrap().flatten();
        let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        ids.filter(|&id| id != std::process::id() && self.runs(id)).collect()
    }

    /// Signals each of its [processes](Self::processes), also those that are forked meanwhile.
    pub fn signal_all(&self, signal: libc::c_int) {
        let mut signalled = Vec::new();
        loop {
            let mut rest = self.processes();
            rest.retain(|id| !signalled.contains(id));
            if rest.is_empty() {
                return;
            }
            for id in rest {
                // SAFETY: `kill` touches no memory. It fails only if the process has just ended.
                unsafe { libc::kill(id.cast_signed(), signal) };
                signalled.push(id);
            }
        }
    }

    fn runs(&self, process: u32) -> bool {
        let own = self.namespace.metadata().unwrap().ino();
        fs::metadata(format!("/proc/{process}/ns/net")).is_ok_and(|its| its.ino() == own)
    }

    /// The name of the switch's end of this host's cable.
    fn port(&self) -> String {
        format!("to{}", self.ip)
    }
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
        let table = self.run(|| fs::read_to_string("/proc/thread-self/net/dev")).unwrap();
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
        self.iproute2("ip", words);
    }

    fn iproute2(&self, program: &str, words: &str) {
        let status = self.command(program).args(words.split(' ')).status();
        let status = status.unwrap_or_else(|_| panic!("cannot run `{program}`: install iproute2"));
        assert!(status.success(), "`{program} {words}` failed");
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
