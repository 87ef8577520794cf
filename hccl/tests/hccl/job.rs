//! Runs a test's body once for each rank, in child processes.

use std::cell::Cell;
use std::fmt::Debug;
use std::net::Ipv4Addr;
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{env, process, thread};

use ascend_tensor::{Device, DeviceIndex, Element, Tensor};
use hccl::{Communicator, ErrorKind, Options, Rendezvous, TcpRendezvous};
use testkit::{PATIENCE, Process};

/// A deadline that is meant to pass.
pub(crate) const SHORT: Duration = Duration::from_millis(300);

/// The number of real NPUs that the conformance suite is to use in place of the simulator.
pub(crate) fn real_npus() -> Option<usize> {
    env::var("RAY_ASCEND_TEST_NPUS").ok().map(|count| count.parse().expect("a number of NPUs"))
}

/// A loopback address that no other test uses, so that a fixed port is free on it.
pub(crate) fn own_address() -> String {
    static USED: AtomicU32 = AtomicU32::new(0);
    let number =
        (process::id() % 8000 + 1) << 11 | (USED.fetch_add(1, Ordering::Relaxed) % 2000 + 1);
    Ipv4Addr::from(127 << 24 | number).to_string()
}

pub(crate) const A3: &str = "Ascend910_9391";

#[derive(Clone)]
pub(crate) struct Job {
    ranks: usize,
    variables: Vec<(String, String)>,
    doomed: Option<usize>,
    has_a_host_each: bool,
}

impl Job {
    pub(crate) fn simulated(ranks: usize) -> Self {
        Self::plain(ranks).env("RAY_ASCEND_SIM", "8")
    }

    /// A job that finds CANN as a user's program would.
    pub(crate) fn plain(ranks: usize) -> Self {
        Self { ranks, variables: Vec::new(), doomed: None, has_a_host_each: false }
    }

    pub(crate) fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Expects this rank to be killed.
    pub(crate) fn losing(self, rank: usize) -> Self {
        Self { doomed: Some(rank), ..self }
    }

    /// Makes the simulator see each rank on a host of its own.
    pub(crate) fn on_a_host_each(self) -> Self {
        Self { has_a_host_each: true, ..self }
    }

    /// Runs as A2 and as A3, which fail in different ways.
    pub(crate) fn run_on_each_chip(self, body: impl Fn(&Rank)) {
        for chip in ["Ascend910B3", A3] {
            self.clone().env("RAY_ASCEND_SIM_CHIP", chip).run(&body);
        }
    }

    /// Passes if `body` does on every rank, and the simulator saw no rule broken.
    pub(crate) fn run(self, body: impl FnOnce(&Rank)) {
        thread_local!(static JOBS: Cell<u32> = const { Cell::new(0) });
        let job = JOBS.replace(JOBS.get() + 1).to_string();
        match testkit::role() {
            None => self.launch(&job),
            Some(role) if role == job => {
                body(&Rank { rank: env::var("RANK").unwrap().parse().unwrap(), size: self.ranks });
                assert_eq!(ascend_sim::take_misuse(), [""; 0]);
                testkit::say("passed");
            }
            Some(_) => {}
        }
    }

    fn launch(&self, job: &str) {
        let (test, address) = (thread::current(), own_address());
        let start = |rank: usize| {
            let mut command = testkit::test_as(test.name().unwrap(), job);
            command.env_remove("RAY_ASCEND_SIM");
            command.env("MASTER_ADDR", &address).env("MASTER_PORT", "29500");
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", self.ranks.to_string());
            command.envs(self.variables.iter().cloned());
            if self.has_a_host_each {
                command.env("RAY_ASCEND_SIM_HOST", format!("{address}-{rank}"));
            }
            Process::spawn(command)
        };
        for (rank, mut process) in
            Vec::from_iter((0..self.ranks).map(start)).into_iter().enumerate()
        {
            if self.doomed == Some(rank) {
                assert_eq!(process.finish().signal(), Some(9), "rank {rank} was to be killed");
            } else {
                assert_eq!(process.hear(), "passed");
            }
        }
    }
}

pub(crate) struct Rank {
    pub(crate) rank: usize,
    pub(crate) size: usize,
}

impl Rank {
    pub(crate) fn device(&self) -> Device {
        Device::open(DeviceIndex(self.rank as u32)).unwrap()
    }

    pub(crate) fn join(&self) -> Communicator {
        self.try_join(self.device(), &options()).unwrap()
    }

    /// A group whose calls go straight to HCCL.
    pub(crate) fn join_unchecked(&self) -> Communicator {
        self.try_join(self.device(), &options().check(false)).unwrap()
    }

    pub(crate) fn try_join(&self, device: Device, options: &Options) -> hccl::Result<Communicator> {
        Communicator::new(device, &mut TcpRendezvous::from_env()?, options)
    }

    /// A rendezvous at another port than the group's.
    pub(crate) fn aside(&self, port: u16, rank: usize, size: usize) -> TcpRendezvous {
        TcpRendezvous::new(&env::var("MASTER_ADDR").unwrap(), port, rank, size).unwrap()
    }

    /// Waits for all ranks to get here, without HCCL.
    pub(crate) fn meet(&self) {
        self.aside(29501, self.rank, self.size).all_gather(&[], PATIENCE).unwrap();
    }

    pub(crate) fn upload<T: Element>(&self, elements: &[T]) -> Tensor {
        upload(self.device(), elements)
    }
}

pub(crate) fn options() -> Options {
    Options::new().timeout(PATIENCE)
}

pub(crate) fn upload<T: Element>(device: Device, elements: &[T]) -> Tensor {
    device.upload(&Tensor::from_slice(elements, &[elements.len()]).unwrap()).unwrap()
}

#[track_caller]
pub(crate) fn assert_fails<T: Debug>(result: hccl::Result<T>, kind: ErrorKind, phrases: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for phrase in phrases {
        assert!(error.to_string().contains(phrase), "no {phrase:?} in: {error}");
    }
}
