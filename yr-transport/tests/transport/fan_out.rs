//! How many bytes leave a sender's host when many read its object at once.

use std::thread;

use testkit::{Process, hosts, wait_until};
use yr_transport::{Handle, WorkerOptions};

use crate::peer::{Contents, Order, Peer, connect_to};

/// A store has room for a copy for each of its readers, in case none is shared.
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
fn many_who_read_at_once_cost_the_sender_two_copies_and_get_nothing_after_the_release() {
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
        let sent = hosts[0].bytes_sent() - before;
        for reader in &mut readers {
            let error = reader.get(&handle, CONTENTS).unwrap_err();
            assert!(error.starts_with("Expired"), "{error}");
        }
        sent as f64 / (CONTENTS.1 * CONTENTS.2) as f64
    };
    for places in [&[1; 8][..], &[1, 2, 3, 4]] {
        // On a busy machine a relay may be too slow, and its readers then go to the sender.
        wait_until("the readers relay to each other", || {
            let copies = copies_sent(places.iter().copied().map(peer).collect());
            println!("{copies:.2} copies were sent to the hosts {places:?}");
            (1.0..2.2).contains(&copies)
        });
    }
}
