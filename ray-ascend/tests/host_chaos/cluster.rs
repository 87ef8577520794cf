//! The hosts, and the servers on them.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpStream};
use std::process::Stdio;
use std::{env, fs};

use ray_ascend::Store;
use ray_ascend::ray::Ray;
use ray_ascend::yr::WorkerOptions;
use testkit::{Host, Process, RayInstall, hear, say, signal, test_as, threads, wait_until};

use crate::member::Member;
use crate::plan::Site;

pub(crate) const RAY_ADDRESS: &str = "10.77.0.1:6379";
const ETCD_ADDRESS: &str = "10.77.0.1:2379";
/// Room for a few versions, so that a leak soon fills it.
const STORE_MB: u64 = 96;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    Metastore,
    Etcd,
    /// The job's `Store` starts the workers, and the members are actors.
    Ray,
}

pub(crate) struct Cluster {
    test: String,
    mode: Mode,
    /// For the next host's worker.
    options: WorkerOptions,
    job: Option<(Store, Ray)>,
    machines: BTreeMap<Site, Machine>,
    etcd: Option<Process>,
    hosts_made: u16,
    pub(crate) switch: Host,
}

struct Machine {
    host: Host,
    server: Server,
}

enum Server {
    /// Runs [`keep_store`].
    Store(Process),
    /// `ray start`, which ends with the guard.
    Node { id: u32, _guard: Box<dyn Send> },
}

impl Cluster {
    pub(crate) fn new(test: String, mode: Mode) -> Self {
        let (options, switch) = (WorkerOptions::new().size_mb(STORE_MB), Host::switch());
        let (job, machines, etcd) = Default::default();
        Self { test, mode, options, job, machines, etcd, hosts_made: 0, switch }
    }

    pub(crate) fn sites(&self) -> Vec<Site> {
        self.machines.keys().copied().collect()
    }

    pub(crate) fn host(&self, site: Site) -> Option<Host> {
        self.machines.get(&site).map(|machine| machine.host.clone())
    }

    /// Starts a host with a new address, and its members. The head must come first.
    pub(crate) fn add(&mut self, site: Site) -> [Member; 2] {
        self.hosts_made += 1;
        let host = if site == Site::Head { Host::own() } else { Host::unplugged() };
        let host = self.switch.plug(host, self.hosts_made);
        if (site, self.mode) == (Site::Head, Mode::Etcd) {
            self.start_etcd(&host);
        }
        let (server, members) = match self.mode {
            Mode::Ray => self.start_node(site, &host),
            _ => self.start_store(site, &host),
        };
        self.machines.insert(site, Machine { host, server });
        members
    }

    /// The link goes first, so that no peer is told of a closed connection.
    pub(crate) fn kill(&mut self, site: Site) {
        let Machine { host, server: _server } = self.machines.remove(&site).unwrap();
        host.set_link(false);
        host.signal_all(libc::SIGKILL);
    }

    /// Stops the host's server in good order, and then switches the host off.
    pub(crate) fn retire(&mut self, site: Site) {
        let Machine { host, server } = self.machines.remove(&site).unwrap();
        match server {
            Server::Store(keeper) => assert!(keeper.finish().success()),
            Server::Node { id, _guard } => {
                signal(id, libc::SIGTERM);
                wait_until("the node has ended", || !host.processes().contains(&id));
            }
        }
        host.signal_all(libc::SIGKILL);
        host.set_link(false);
    }

    pub(crate) fn kill_heads_worker(&self) {
        let is_worker = |id: &u32| {
            let program = fs::read_link(format!("/proc/{id}/exe"));
            program.is_ok_and(|program| program.ends_with("datasystem_worker"))
        };
        let worker = self.machines[&Site::Head].host.processes().into_iter().find(is_worker);
        let worker = worker.expect("the head has no worker");
        signal(worker, libc::SIGKILL);
        // A dead process that is not yet reaped has one thread.
        wait_until("the head's worker has ended", || threads(worker).len() <= 1);
    }

    fn start_etcd(&mut self, host: &Host) {
        let mut etcd = host.command("etcd");
        etcd.arg("--data-dir").arg(env::temp_dir().join("etcd")).stderr(Stdio::null());
        etcd.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        let urls = |role| format!("--{role}-client-urls=http://{ETCD_ADDRESS}");
        etcd.args(["listen", "advertise"].map(urls));
        self.etcd = Some(Process::spawn(etcd));
        wait_until("etcd listens", || TcpStream::connect(ETCD_ADDRESS).is_ok());
        self.options = self.options.clone().etcd(ETCD_ADDRESS);
    }

    fn start_store(&mut self, site: Site, host: &Host) -> (Server, [Member; 2]) {
        let command = |role| host.adopt(test_as(&self.test, role));
        let mut keeper = Process::spawn(command("store"));
        keeper.say(serde_json::to_string(&self.options.clone().host(host.ip())).unwrap());
        let (store, metastore): (SocketAddr, Option<SocketAddr>) =
            serde_json::from_str(&keeper.hear()).unwrap();
        let members = site.roles().map(|role| Member::process(role, command("member"), store));
        self.options = metastore.into_iter().fold(self.options.clone(), WorkerOptions::join);
        (Server::Store(keeper), members)
    }

    fn start_node(&mut self, site: Site, host: &Host) -> (Server, [Member; 2]) {
        let flags: &[_] =
            if site == Site::Head { &["--head"] } else { &["--address", RAY_ADDRESS] };
        let guard = RayInstall::pinned().start(Some(host), flags, &[]);
        let (_, ray) = self.job.get_or_insert_with(|| {
            let ray = ray_ascend::init().unwrap();
            (Store::start_with(&ray, &self.options).unwrap(), ray)
        });
        let (address, mut node) = (host.ip().to_string(), None);
        wait_until("Ray lists the node", || {
            node = ray.usable_nodes().unwrap().into_iter().find(|node| node.address == address);
            node.is_some()
        });
        let node = node.unwrap();
        // Ray's errors name a node by its id alone.
        println!("  {site:?} at {address} is node {}", node.id);
        let members = site.roles().map(|role| Member::actor(role, ray, &node));
        (Server::Node { id: guard.id().unwrap(), _guard: Box::new(guard) }, members)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // After a failure, a host may still be frozen.
        self.machines.values().for_each(|machine| machine.host.signal_all(libc::SIGCONT));
        self.job = None;
        while self.machines.pop_last().is_some() {}
    }
}

/// The life of the child that has a host's worker, until its input is closed.
pub(crate) fn keep_store() {
    let options: WorkerOptions = serde_json::from_str(&hear().unwrap()).unwrap();
    let worker = options.start().unwrap();
    say(serde_json::to_string(&(worker.address(), worker.metastore())).unwrap());
    hear();
}
