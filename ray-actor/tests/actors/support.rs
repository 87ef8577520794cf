use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fs, process, thread};

use ray_actor::{Config, Context, ErrorKind, ObjectRef, Ray, actor, remote};
use serde::{Deserialize, Serialize};
use testkit::wait_until;

/// One cluster for all the tests. It ends with the process.
pub(crate) fn ray() -> &'static Ray {
    static RAY: LazyLock<Ray> = LazyLock::new(|| {
        let config = Config::new().address("local").local_resource("CPU", 4.0);
        let config = config
            .local_resource("NPU", 4.0)
            .local_resource("DCU", 2.0)
            .local_resource("slot", 1.0);
        config.local_resource("object_store_memory", 300e6).init().unwrap()
    });
    &RAY
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) name: String,
    pub(crate) scores: BTreeMap<String, Option<f32>>,
}

pub(crate) struct Counter(i64);

#[actor]
impl Counter {
    pub(crate) fn new(start: i64) -> Result<Self, String> {
        if start < 0 { Err(format!("{start} is negative")) } else { Ok(Self(start)) }
    }

    fn add(&mut self, amount: i64) -> i64 {
        self.0 += amount;
        self.0
    }

    fn add_to(&self, other: CounterHandle, amount: i64) -> ray_actor::Result<i64> {
        other.add(amount).get()
    }

    fn add_all(&mut self, amounts: Vec<ObjectRef<i64>>) -> Vec<Result<i64, ErrorKind>> {
        amounts.iter().map(|one| Ok(self.add(one.get().map_err(|error| error.kind())?))).collect()
    }

    /// An error may borrow from the actor, or only be printable.
    fn borrowed_error(&self) -> Result<i64, Box<dyn std::error::Error + '_>> {
        Err(Box::new(std::sync::PoisonError::new(&self.0)))
    }

    fn boxed_error(&self) -> Result<i64, Box<dyn std::error::Error>> {
        Err("boxed".into())
    }

    fn parse(&self, text: &str) -> Result<i64, std::num::ParseIntError> {
        text.parse()
    }

    fn echo(&self, record: Record, (): (), text: &str) -> (Record, String) {
        (record, text.to_owned())
    }

    fn repeat(&self, text: &str, times: usize) -> String {
        text.repeat(times)
    }

    fn explode(&self) -> i64 {
        panic!("the fuse blew");
    }

    fn sleep(&self, time: Duration) -> i64 {
        thread::sleep(time);
        self.0
    }

    fn abort(&self) -> i64 {
        testkit::signal(process::id(), libc::SIGKILL);
        unreachable!()
    }
}

#[remote]
pub(crate) fn variable(name: &str) -> Option<String> {
    env::var(name).ok()
}

#[remote]
pub(crate) fn accelerators(resource: &str) -> ray_actor::Result<Vec<String>> {
    Context::current().unwrap().accelerator_ids(resource)
}

/// Blocks its actor until the test opens it.
pub(crate) struct Gate(tempfile::TempDir);

impl Gate {
    /// Returns once `actor` is blocked.
    pub(crate) fn block(actor: &CounterHandle) -> (Self, ObjectRef<()>) {
        let gate = Self(tempfile::tempdir().unwrap());
        let call = wait_at::remote(gate.0.path()).run_in(actor);
        wait_until("the actor is at the gate", || gate.0.path().join("reached").exists());
        (gate, call)
    }

    pub(crate) fn open(&self) {
        fs::write(self.0.path().join("open"), "").unwrap();
    }
}

#[remote]
fn wait_at(gate: &Path) {
    fs::write(gate.join("reached"), "").unwrap();
    wait_until("the gate opens", || gate.join("open").exists());
}
