//! A store that is small, or frozen. Each test runs itself again, as a driver with its own store.

use std::iter;
use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Duration;

use anyhow::{Context as _, Result};
use ray_ascend::ray::{self, Config, ObjectRef, Ray};
use ray_ascend::yr::WorkerOptions;
use ray_ascend::{Error, ErrorKind, Store, Tensor, actor};
use testkit::{PATIENCE, role, test_as, wait_until};

use crate::support::{assert_says, failure, value};

const MIB: usize = 1 << 20;

struct Maker;

#[actor]
impl Maker {
    fn new() -> Self {
        Self
    }

    fn make(&self, byte: u8, mib: usize) -> Result<Tensor> {
        Ok(Tensor::from_vec(vec![byte; mib * MIB], &[mib, MIB])?)
    }

    fn holds(&self, tensor: Tensor, byte: u8) -> Result<bool> {
        Ok(tensor.as_bytes()? == vec![byte; 16 * MIB])
    }

    fn fetch_from(&self, other: MakerHandle, mib: usize) -> Result<()> {
        other.make(0, mib).get().map(drop).context("no batch")
    }
}

fn with_own_store(
    size_mb: u64,
    variables: &[(&str, &str)],
    body: fn(&Ray, &Store, [MakerHandle; 2]),
) {
    if role().is_none() {
        let mut driver = test_as(std::thread::current().name().unwrap(), "driver");
        return assert!(driver.envs(variables.iter().copied()).status().unwrap().success());
    }
    let ray = Config::new().address("local").init().unwrap();
    let store = Store::start_with(&ray, &WorkerOptions::new().size_mb(size_mb)).unwrap();
    body(&ray, &store, [(); 2].map(|()| Maker::remote().spawn(&ray).unwrap()));
}

#[track_caller]
fn root_kind<T: ray::Value + std::fmt::Debug>(call: ObjectRef<T>) -> ErrorKind {
    Error::from(failure(call)).kind()
}

#[test]
#[ignore = "slow"]
fn two_hundred_results_of_16_mib_pass_through_512_mib() {
    with_own_store(512, &[], |_, _, [sender, reader]| {
        let ask = || (0..200).map(|byte| (byte, sender.make(byte, 16))).collect::<Vec<_>>();
        let results = ask();
        let is_held_back = || sender.waiting_for().is_ok_and(|waits| waits.len() > 1);
        wait_until("the store is full", is_held_back);
        let reads: Vec<_> =
            results.into_iter().map(|(byte, one)| reader.holds(one, byte)).collect();
        assert!(reads.into_iter().all(value));
        for (byte, one) in ask() {
            assert!(value(one).as_bytes().unwrap() == vec![byte; 16 * MIB]);
        }
    });
}

#[test]
#[ignore = "slow"]
fn what_can_never_fit_is_refused_and_the_kind_survives_every_hop() {
    with_own_store(128, &[("RAY_ASCEND_STORE_WAIT", "1")], |ray, store, [sender, reader]| {
        let error = failure(reader.holds(sender.make(0, 129), 0));
        assert_eq!(error.kind(), ray::ErrorKind::ArgumentFailed);
        assert!(error.to_string().starts_with("the store is too small"), "{error}");
        assert_says(&error, "130 MiB can never fit in the store");
        assert_eq!(Error::from(error).kind(), ErrorKind::StoreFull);
        assert_eq!(root_kind(reader.fetch_from(&sender, 129)), ErrorKind::StoreFull);

        let held = [1, 2, 3, 4].map(|byte| sender.make(byte, 16));
        let stats = || store.stats().unwrap()[ray.node_address()];
        wait_until("the store reports them", || stats().used_bytes >= Some(64 << 20));
        assert_eq!((stats().capacity_bytes, stats().clients), (128 << 20, Some(1)));
        let refused = failure(sender.make(5, 70));
        assert_says(&refused, "Ask for fewer results ahead of their readers");
        assert_eq!(Error::from(refused).kind(), ErrorKind::StoreFull);

        assert!((1..).zip(held).all(|(byte, one)| value(reader.holds(one, byte))));
        assert_eq!(value(sender.make(6, 70)).byte_len(), 70 * MIB);
    });
}

fn worker_process() -> u32 {
    let address = ray_ascend::store_client().map(|client| client.store_stats().unwrap()).unwrap();
    let flag = format!("--shared_memory_size_mb={}\0", address.capacity_bytes >> 20);
    let has_flag = |pid: &u32| {
        std::fs::read_to_string(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|line| line.contains(&flag))
    };
    let all = std::fs::read_dir("/proc").unwrap().flatten();
    let all = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(has_flag);
    let [only] = all.collect::<Vec<_>>()[..] else { panic!("the size names no single worker") };
    only
}

#[test]
#[ignore = "slow"]
fn a_frozen_store_blocks_no_poll_and_no_timeout() {
    // No other test's store has this size.
    with_own_store(211, &[], |_, _, [sender, reader]| {
        let (result, worker) = (sender.make(7, 16), worker_process());
        assert!(value(reader.holds(&result, 7)));
        testkit::freeze(worker);

        // A get that waited for the worker's own timeout would have another kind.
        let late = result.get_timeout(Duration::from_millis(500)).unwrap_err();
        assert_eq!(late.kind(), ray::ErrorKind::TimedOut);
        let mut awaited = pin!(result.clone().into_future());
        assert!(awaited.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(async {
            result.ready().await;
            assert!(tokio::time::timeout(Duration::from_millis(500), &mut awaited).await.is_err());
        });

        let read = reader.holds(&result, 7);
        let waits = || format!("{:?}", reader.waiting_for().unwrap());
        wait_until("the reader blames the worker", || waits().contains("the datasystem worker at"));
        assert_eq!(
            Error::from(runtime.block_on(awaited).unwrap_err()).kind(),
            ErrorKind::Unavailable
        );
        assert_eq!(root_kind(read), ErrorKind::Unavailable);

        // Short waits take over one fetch, and so learn of its failure too.
        let mut waits =
            iter::repeat_with(|| result.get_timeout(Duration::from_millis(100)).unwrap_err())
                .take(900);
        let ended = waits.find(|error| error.kind() != ray::ErrorKind::TimedOut).unwrap();
        assert_eq!(ErrorKind::from(&ended), ErrorKind::Unavailable);

        testkit::thaw(worker);
        assert!(result.get_timeout(PATIENCE).unwrap().as_bytes().unwrap() == vec![7; 16 * MIB]);
    });
}
