//! Seeing what a job does, and getting it out of a collective.

use std::sync::{Arc, Mutex};

use ray_ascend::collective::GroupOptions;
use ray_ascend::{Error, ErrorKind, Group, Tensor, WeightSync, collective, remote, store_client};
use testkit::wait_until;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::util::SubscriberInitExt;

use crate::support::{assert_says, contents, failure, finish, on_npus, ray, sums, value};

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn traced(work: impl FnOnce()) -> String {
    let (log, format) =
        (Log::default(), tracing_subscriber::fmt().with_max_level(LevelFilter::TRACE));
    let writer = log.clone();
    let _subscriber = format.with_writer(move || writer.clone()).finish().set_default();
    work();
    String::from_utf8(log.0.lock().unwrap().clone()).unwrap()
}

#[remote]
fn trace_of_transfers() -> String {
    traced(|| {
        let (client, tensor) =
            (store_client().unwrap(), Tensor::from_vec(vec![1u8; 50_000], &[50_000]).unwrap());
        client.get(client.put([&tensor]).unwrap().handle()).unwrap();
        let group = collective::get("traced").unwrap();
        group.broadcast(&mut group.device().upload(&tensor).unwrap(), 1).unwrap();
    })
}

#[test]
fn puts_gets_collectives_and_syncs_are_traced_with_bytes_peers_and_time() {
    let peers @ [source, target] = &on_npus();
    let _group = Group::create(ray(), "traced", peers).unwrap();
    let [trace, _] =
        peers.each_ref().map(|peer| trace_of_transfers::remote().run_in(peer)).map(value);
    finish([source.register(1, false, 5), source.train(2), target.register(0, false, 5)]);
    let sync =
        traced(|| assert_eq!(WeightSync::new("model").send(ray(), source, [target]).unwrap(), 2));

    let lines: Vec<_> = trace.lines().chain(sync.lines()).collect();
    for parts in [
        &["put{bytes=50000 tensors=1 worker=127.0.0.1:", "object=Handle(ra-"][..],
        &["get{worker=127.0.0.1:", "bytes=50000"],
        &[
            r#"collective{operation="broadcast" group="traced" rank=0 world_size=2 bytes=50000 peer=1}"#,
        ],
        &[r#"sync{name="model" transport=Yr sources=1 targets=1 version=2 bytes=379"#],
    ] {
        let has_all =
            |line: &&str| parts.iter().chain(&["done elapsed="]).all(|part| line.contains(part));
        assert!(lines.iter().any(has_all), "{parts:?} is not in {lines:#?}");
    }
}

#[test]
fn the_driver_sees_a_rank_in_a_collective_and_aborts_the_group() {
    let peers @ [waiting, absent] = &on_npus();
    let group = Group::create(ray(), "aborted", peers).unwrap();
    // HCCL blocks at another point in an operation's first use than in later ones.
    let first = waiting.sum("aborted");
    let blames = |one: &ray_ascend::ray::Waiting| {
        one.what == r#"all_reduce on rank 0 of 2 in group "aborted""#
    };
    let wait_until_blocked =
        || wait_until("it waits", || waiting.waiting_for().unwrap().iter().any(blames));
    wait_until_blocked();
    assert_eq!([absent.sum("aborted"), first].map(value), [3, 3]);

    let stuck = waiting.sum("aborted");
    wait_until_blocked();
    group.abort("rank 1 has no batch");
    let error = failure(stuck);
    assert_says(&error, "the group was aborted: rank 1 has no batch");
    assert_eq!(Error::from(error).kind(), ErrorKind::GroupFailed);

    let _again = Group::create(ray(), "aborted", peers).unwrap();
    assert_eq!(sums(peers, "aborted"), [3, 3]);
}

#[tokio::test]
async fn a_group_is_made_and_weights_are_synced_from_async_code() {
    let peers @ [source, target] = &on_npus();
    let _group = Group::create_async(ray(), "async", peers, &GroupOptions::new()).await.unwrap();
    assert_eq!(sums(peers, "async"), [3, 3]);
    finish([source.register(1, true, 5), source.train(9), target.register(0, true, 5)]);
    let sync = tokio::spawn(WeightSync::new("model").send_async(ray(), [source], [target]));
    assert_eq!(sync.await.unwrap().unwrap(), 9);
    assert!(target.weights().await.unwrap().0 == (Some(9), contents(9)));
}
