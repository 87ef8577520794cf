//! How many bytes leave a sender's host when many read its object at once.

use std::thread;

use testkit::{Process, hosts};
use yr_transport::{Handle, WorkerOptions};

use crate::peer::{Contents, Order, Peer, connect_to};

/// So that a host's store has room for a copy for each of its readers.
const CONTENTS: Contents = (1, 3, 32 << 20);

fn all_get(readers: &mut [Peer], handle: &Handle) {
    thread::scope(|scope| {
        for reader in readers {
            scope.spawn(|| reader.get(handle, CONTENTS).unwrap());
        }
    });
}

#[test]
#[ignore = "slow"]
fn many_read_at_once_and_none_takes_more_than_one_copy() {
    let hosts = hosts::<5>();
    let start = |index: usize, options: WorkerOptions| {
        hosts[index].run(|| options.host(hosts[index].ip()).size_mb(1024).start()).unwrap()
    };
    let mut workers = vec![start(0, WorkerOptions::new())];
    let joining = WorkerOptions::new().join(workers[0].metastore().unwrap());
    workers.extend((1..5).map(|index| start(index, joining.clone())));
    let peer = |index: usize| {
        let command = connect_to(Peer::patient_command(), workers[index].address());
        let mut peer = Peer(Process::spawn(hosts[index].adopt(command)));
        // It answers once it has connected, so that all start their gets together.
        peer.ask(Order::Release).unwrap();
        peer
    };
    let mut sender = peer(0);
    let mut copies_sent = |mut readers: Vec<Peer>| {
        let (handle, before) = (sender.put(CONTENTS), hosts[0].bytes_sent());
        all_get(&mut readers, &handle);
        sender.ask(Order::Release).unwrap();
        (hosts[0].bytes_sent() - before) as f64 / (CONTENTS.1 * CONTENTS.2) as f64
    };
    let to_one_host = copies_sent([1; 8].map(peer).into());
    let to_four_hosts = copies_sent([1, 2, 3, 4].map(peer).into());
    println!("copies sent: {to_one_host:.2} to one host, {to_four_hosts:.2} to four");
    // A host's readers share a transfer only where theirs overlap.
    assert!((1.0..8.8).contains(&to_one_host) && (4.0..4.4).contains(&to_four_hosts));
}
