//! What the datasystem does to the actors beside it.

use ray_ascend::yr::Worker;
use ray_ascend::{Tensor, remote};

use crate::support::{Peer, ray, value};

/// The threads of a process that runs the datasystem whose priority is not its main thread's.
fn odd_threads(process: u32) -> Vec<(String, i32)> {
    let threads = testkit::threads(process);
    assert!(threads.iter().any(|thread| thread.name == "ZmqEpoll"));
    let usual = threads[0].nice;
    let odd = threads.into_iter().filter(|thread| thread.nice != usual);
    odd.map(|thread| (thread.name, thread.nice)).collect()
}

/// Starts a worker as a `Store`'s actor does, at the low priority that Ray gives its workers.
#[remote]
fn odd_threads_after_a_transfer() -> anyhow::Result<Vec<(String, i32)>> {
    let worker = Worker::start()?;
    let (client, sent) = (worker.connect()?, vec![7u8; 1 << 20]);
    let owner = client.put([&Tensor::from_slice(&sent, &[sent.len()])?])?;
    assert!(client.get(owner.handle())?.as_slice()[0].as_bytes()? == sent);
    Ok(odd_threads(worker.stats().pid.unwrap()))
}

/// The datasystem's locks spin, so a thread that outranks a lock's holder keeps it from running.
#[test]
fn no_thread_of_the_datasystem_outranks_the_others() {
    let actor = Peer::remote().spawn(ray()).unwrap();
    assert_eq!(value(odd_threads_after_a_transfer::remote().run_in(&actor)), []);
}
