//! Small values, by which processes find each other.

use std::thread;

use yr_transport::{Client, WorkerOptions};

use crate::support::*;

#[test]
fn a_claim_has_one_winner_among_hosts() {
    let head = worker(64);
    let other = WorkerOptions::new().size_mb(64).join(head.metastore().unwrap()).start().unwrap();
    let clients = [&head, &other].map(|worker| patient(worker).connect().unwrap());
    for round in 0..30 {
        let key = format!("claim-{round}");
        let claim = |(number, client): (usize, &Client)| {
            client.claim_value(&key, number.to_string(), testkit::PATIENCE).unwrap()
        };
        let won = thread::scope(|scope| {
            let claims = clients.iter().enumerate().map(|one| scope.spawn(move || claim(one)));
            Vec::from_iter(Vec::from_iter(claims).into_iter().map(|one| one.join().unwrap()))
        });
        assert!(won == [true, false] || won == [false, true], "{won:?}");
        assert_eq!(Vec::from_iter(clients.iter().enumerate().map(claim)), won);
    }
}
