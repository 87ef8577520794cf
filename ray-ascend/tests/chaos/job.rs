//! The job as a user would run it: a store, two trainers, two workers, and syncs between them.

use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use ray_ascend::ray::{Config, ObjectRef, Ray, Value};
use ray_ascend::yr::{Worker, WorkerOptions};
use ray_ascend::{Transport, WeightSync};
use testkit::{PATIENCE, wait_until};

use crate::shard::{NAME, Shard, ShardHandle};

/// A sync has many buckets, each large enough to lie in the store's shared memory.
const BUCKET_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Route {
    Best,
    Hccl,
    /// Send and receive with no driver, through the store.
    Store,
    Deltas,
    /// Publish and pull.
    Pull,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Setup {
    pub(crate) route: Route,
    /// They share out the rows.
    pub(crate) trainers: usize,
    /// By columns. Otherwise each holds everything.
    pub(crate) are_workers_sharded: bool,
    pub(crate) on_npu: bool,
}

pub(crate) struct Job {
    pub(crate) trainers: [ShardHandle; 2],
    pub(crate) workers: [ShardHandle; 2],
    /// What the trainers were last given.
    pub(crate) version: u64,
    recoveries: u64,
    /// Started here and not by `Store`, which doesn't tell its process id.
    pub(crate) store: Worker,
    ray: Ray,
}

impl Job {
    pub(crate) fn start() -> Self {
        let config = Config::new().address("local").default_env("RAY_ASCEND_SIM", "4");
        let ray = config.local_resource("NPU", 4.0).init().unwrap();
        let store = WorkerOptions::new().size_mb(512).start().unwrap();
        let spawn = |()| {
            let actor = Shard::remote().resource("NPU", 1).max_restarts(u32::MAX);
            let actor = actor.env("YR_DS_WORKER_HOST", store.address().ip().to_string());
            actor.env("YR_DS_WORKER_PORT", store.address().port().to_string()).spawn(&ray).unwrap()
        };
        let (trainers, workers) = ([(); 2].map(spawn), [(); 2].map(spawn));
        Self { trainers, workers, version: 0, recoveries: 0, store, ray }
    }

    /// Gives the actors their weights, unless they have them.
    pub(crate) fn arrange(&mut self, setup: Setup) {
        let (trainers, on_npu) = (&self.trainers[..setup.trainers], setup.on_npu);
        let shards = if setup.are_workers_sharded { self.workers.len() } else { 1 };
        let rows = trainers.iter().enumerate();
        let rows = rows.map(|(rank, trainer)| trainer.hold(0, rank, trainers.len(), on_npu));
        let columns = self.workers.iter().enumerate();
        finish(rows.chain(columns.map(|(rank, one)| one.hold(1, rank % shards, shards, on_npu))));
    }

    /// Trains a new version and starts to send it. The thread is left behind if it hangs.
    pub(crate) fn start_sync(&mut self, setup: Setup, timeout: Duration) -> Receiver<Result<()>> {
        self.version += 1;
        let (ray, version, attempt) = (self.ray.clone(), self.version, self.recoveries);
        let (trainers, workers) = (self.trainers[..setup.trainers].to_vec(), self.workers.clone());
        finish(trainers.iter().map(|trainer| trainer.train(version)));

        let sync = WeightSync::new(NAME)
            .via(if setup.route == Route::Hccl { Transport::Hccl } else { Transport::Yr })
            .deltas(setup.route == Route::Deltas)
            .bucket_bytes(BUCKET_BYTES)
            .timeout(timeout);
        let send = move || {
            let sent = match (setup.route, &trainers[..]) {
                (Route::Pull, _) => publish_and_pull(&trainers, &workers, attempt, timeout)?,
                (Route::Store, _) => send_and_receive(&trainers, &workers, timeout)?,
                (_, [trainer]) => sync.send(&ray, trainer, &workers)?,
                _ => sync.send_from(&ray, &trainers, &workers)?,
            };
            ensure!(sent == version, "the workers got version {sent} and not {version}");
            Ok(())
        };
        let (sender, outcome) = mpsc::channel();
        thread::spawn(move || sender.send(send()));
        outcome
    }

    /// What the docs prescribe after a failure: wait for the restarts, and publish as a new attempt.
    pub(crate) fn recover(&mut self, setup: Setup) {
        wait_until("the store is back", || self.store.stats().pid.is_some());
        finish(self.trainers.iter().chain(&self.workers).map(|actor| actor.ready()));
        self.recoveries += 1;
        self.arrange(setup);
    }
}

/// Gives the oldest version that a worker got.
fn publish_and_pull(
    trainers: &[ShardHandle],
    workers: &[ShardHandle],
    attempt: u64,
    timeout: Duration,
) -> Result<u64> {
    let ranks = trainers.iter().enumerate();
    let published =
        all(ranks.map(|(rank, one)| one.publish(rank, trainers.len(), attempt)), timeout);
    // Workers know nothing of a failed publish, and pull anyway.
    let pulled = all(workers.iter().map(|worker| worker.pull()), timeout);
    Ok(published.and(pulled)?.into_iter().min().unwrap())
}

/// Gives the oldest version that a worker got.
fn send_and_receive(
    trainers: &[ShardHandle],
    workers: &[ShardHandle],
    timeout: Duration,
) -> Result<u64> {
    // With no driver, only the end of a wait tells that a rank has died before its call.
    let wait = timeout.min(PATIENCE / 3);
    let ranks = workers.iter().enumerate();
    let received = Vec::from_iter(ranks.map(|(rank, one)| one.receive(rank, workers.len(), wait)));
    let ranks = trainers.iter().enumerate();
    let sent =
        all(ranks.map(|(rank, one)| one.send(rank, trainers.len(), workers.len(), wait)), 2 * wait);
    Ok(sent.and(all(received.into_iter(), 2 * wait))?.into_iter().min().unwrap())
}

/// Makes all the calls before it waits for one.
fn all<T: Value>(calls: impl Iterator<Item = ObjectRef<T>>, timeout: Duration) -> Result<Vec<T>> {
    Vec::from_iter(calls).into_iter().map(|call| Ok(call.get_timeout(timeout)?)).collect()
}

#[track_caller]
pub(crate) fn finish<T: Value>(calls: impl Iterator<Item = ObjectRef<T>>) -> Vec<T> {
    all(calls, PATIENCE).unwrap()
}
