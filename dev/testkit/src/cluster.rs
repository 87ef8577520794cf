use std::fs;
use std::process::Command;

use tether::Tether;

use crate::{Host, RayInstall, threads, two_hosts};

/// A Ray cluster that the driver did not start. Its head is at 10.77.0.1, and each later node has
/// the next address, on a second host.
#[derive(Debug)]
pub struct Cluster {
    hosts: [Host; 2],
    /// Each node, with its raylet's process id.
    nodes: Vec<Option<(Tether, u32)>>,
}

impl Cluster {
    /// The head's address.
    pub const ADDRESS: &str = "10.77.0.1:6379";

    /// Starts the head with these flags of `ray start`, and these variables.
    pub fn start(ray: &RayInstall, flags: &[&str], variables: &[(&str, &str)]) -> Self {
        let mut cluster = Self { hosts: two_hosts(), nodes: Vec::new() };
        cluster.keep(ray.start(Some(&cluster.hosts[0]), &[&["--head"], flags].concat(), variables));
        cluster
    }

    /// Adds a node, and waits until it has joined.
    pub fn add(&mut self, ray: &RayInstall, flags: &[&str], variables: &[(&str, &str)]) {
        let host = self.hosts[1].with_address(self.nodes.len() as u8 + 1);
        let flags = [&["--address", Self::ADDRESS], flags].concat();
        self.keep(ray.start(Some(&host), &flags, variables));
    }

    /// Kills a node. The head is number 0.
    pub fn remove(&mut self, number: usize) {
        self.nodes[number] = None;
    }

    /// The process id of a node's raylet.
    pub fn raylet(&self, number: usize) -> u32 {
        self.nodes[number].as_ref().unwrap().1
    }

    /// Makes `command` a driver that runs on the head's host, and uses `ray`.
    pub fn driver(&self, ray: &RayInstall, command: Command) -> Command {
        let mut command = self.hosts[0].adopt(command);
        ray.configure(&mut command).env("RAY_ADDRESS", Self::ADDRESS);
        command
    }

    /// Fails if a raylet has ended.
    #[track_caller]
    pub fn assert_unharmed(&self) {
        for (node, raylet) in self.nodes.iter().flatten() {
            // A dead process that is not yet reaped has one thread.
            assert!(threads(*raylet).len() > 1 && node.is_running(), "{}", node.log_tail());
        }
    }

    fn keep(&mut self, node: Tether) {
        let parent = format!("PPid:\t{}\n", node.id().unwrap());
        let is_raylet = |id: &u32| {
            let status = fs::read_to_string(format!("/proc/{id}/status")).unwrap_or_default();
            status.starts_with("Name:\traylet\n") && status.contains(&parent)
        };
        let processes = fs::read_dir("/proc").unwrap().flatten();
        let raylet =
            processes.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(is_raylet);
        self.nodes.push(Some((node, raylet.expect("the node has no raylet"))));
    }
}
