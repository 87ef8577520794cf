//! What the datasystem does to the actors beside it.

use std::process;

use ray_ascend::yr::Worker;
use ray_ascend::{Tensor, remote};
use testkit::Thread;

use crate::support::{Peer, ray, value};

/// The threads of a process that runs the datasystem, which outrank its main thread. Ray starts
/// threads of its own before it lowers an actor's priority, so the `earlier` ones are left out.
fn favoured_threads(process: u32, earlier: &[Thread]) -> Vec<(String, i32)> {
    let threads = testkit::threads(process);
    assert!(threads.iter().any(|thread| thread.name == "ZmqEpoll"));
    let usual = threads[0].nice;
    let is_new = |thread: &Thread| earlier.iter().all(|known| known.name != thread.name);
    let favoured = threads.into_iter().filter(|thread| thread.nice < usual && is_new(thread));
    favoured.map(|thread| (thread.name, thread.nice)).collect()
}

/// Starts a worker as a `Store`'s actor does, at the low priority that Ray gives its workers.
#[remote]
fn favoured_threads_after_a_transfer() -> anyhow::Result<Vec<(String, i32)>> {
    let earlier = testkit::threads(process::id());
    let worker = Worker::start()?;
    let (client, sent) = (worker.connect()?, vec![7u8; 1 << 20]);
    let owner = client.put([&Tensor::from_slice(&sent, &[sent.len()])?])?;
    assert!(client.get(owner.handle())?.as_slice()[0].as_bytes()? == sent);
    let of_worker = favoured_threads(worker.stats().pid.unwrap(), &[]);
    Ok([of_worker, favoured_threads(process::id(), &earlier)].concat())
}

/// The datasystem's locks spin, so a thread that outranks a lock's holder keeps it from running.
#[test]
fn no_thread_of_a_worker_or_a_client_outranks_the_others() {
    let actor = Peer::remote().spawn(ray()).unwrap();
    assert_eq!(value(favoured_threads_after_a_transfer::remote().run_in(&actor)), []);
}
