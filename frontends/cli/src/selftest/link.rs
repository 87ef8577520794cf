//! How the commands on two machines keep in step.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use hccl::{Rendezvous, TcpRendezvous};
use ray_ascend::yr::{Worker, WorkerOptions};

pub(super) struct Link {
    /// Which of the two this machine is.
    pub(super) side: usize,
    hosts: [IpAddr; 2],
    meeting: TcpRendezvous,
    store: Option<Worker>,
    /// The other machine has stayed away once, and is not waited for again.
    is_broken: bool,
}

pub(super) fn parse_hosts(text: &str) -> Result<[IpAddr; 2], &'static str> {
    let hosts: Option<Vec<_>> = text.split(',').map(|host| host.trim().parse().ok()).collect();
    let hosts = hosts.and_then(|hosts| <[IpAddr; 2]>::try_from(hosts).ok());
    hosts.filter(|[a, b]| a != b).ok_or("give two machines' addresses, as in 10.0.0.1,10.0.0.2")
}

impl Link {
    pub(super) fn new(hosts: [IpAddr; 2], port: u16) -> Result<Self> {
        let [first, second] = hosts;
        let side = match hosts.map(|host| UdpSocket::bind((host, 0)).is_ok()) {
            [true, false] => Ok(0),
            [false, true] => Ok(1),
            _ => Err(anyhow!(
                "just one of {first} and {second} must be this machine's. Mend --hosts, and start \
                 a container with `--network host`"
            )),
        }?;
        let meeting = TcpRendezvous::new(&first.to_string(), port, side, 2)?;
        Ok(Self { side, hosts, meeting, store: None, is_broken: false })
    }

    pub(super) fn childrens_meeting(&self) -> SocketAddr {
        SocketAddr::new(self.hosts[0], self.meeting.port() + 1)
    }

    pub(super) fn meet(&mut self, wait: Duration) -> Result<()> {
        self.swap("", wait).map(drop)
    }

    /// Starts this machine's worker in a cluster of the two, and gives its address.
    pub(super) fn join_stores(&mut self, wait: Duration, size_mb: u64) -> Result<SocketAddr> {
        eprintln!("Waiting for the same command on {}", self.hosts[1 - self.side]);
        self.meet(wait)?;
        let options = WorkerOptions::new().size_mb(size_mb).host(self.hosts[self.side]);
        let head = (self.side == 0).then(|| options.start()).transpose();
        let own = head.iter().flatten().find_map(Worker::metastore).map(|at| at.to_string());
        let [metastore, _] = self.swap(&own.unwrap_or_default(), wait)?;
        let join = || -> Result<_> {
            let metastore = metastore.parse().ok().context("the other machine has no store")?;
            Ok(options.join(metastore).start()?)
        };
        let store = head?.map_or_else(join, Ok);
        let [_, joined] = self.swap(if store.is_ok() { "joined" } else { "" }, wait)?;
        let address = self.store.insert(store?).address();
        (!joined.is_empty()).then_some(address).context("the other machine could not join")
    }

    /// Gives each side's text.
    fn swap(&mut self, text: &str, wait: Duration) -> Result<[String; 2]> {
        let other = self.hosts[1 - self.side];
        let wait = if self.is_broken { Duration::ZERO } else { wait };
        let both = self.meeting.all_gather(text.as_bytes(), wait);
        self.is_broken |= both.is_err();
        let both = both.with_context(|| format!("{other} did not come"))?;
        Ok([0, 1].map(|side| String::from_utf8_lossy(&both[side]).into_owned()))
    }
}
