//! Weight syncs on real Ray and the real datasystem, with simulated NPUs, while a worker, a trainer
//! or the store is killed or frozen.
//!
//! `RAY_ASCEND_TEST_CHAOS_SEED` chooses other rounds, and `RAY_ASCEND_TEST_CHAOS_ROUNDS` more of
//! them. A seed fixes each fault and how far into its sync it comes, but not how processes are
//! scheduled. So a failure may take a few runs to come back.

mod job;
mod model;
mod plan;
mod round;
mod shard;

use std::env;

use crate::job::Job;
use crate::plan::{Plan, SHORT_RUN};

/// By chance, a fault may come too late for its sync, and is then tried earlier. Or it may come
/// before the first write.
const MOST_TRIES: usize = 20;

#[test]
#[ignore = "slow"]
fn no_fault_hangs_a_sync_mixes_versions_or_spoils_the_next_sync() {
    let seed = setting("RAY_ASCEND_TEST_CHAOS_SEED").unwrap_or(1);
    let rounds = setting("RAY_ASCEND_TEST_CHAOS_ROUNDS").unwrap_or(0).max(SHORT_RUN);
    let (mut plan, mut job) = (Plan::new(seed), Job::start());

    let mut was_half_written = false;
    for number in 1..=rounds {
        let mut round = plan.next_round();
        // The harness shows this if the test fails, so the last such line names the round.
        println!("seed {seed}, round {number}: {round:?}");
        let landed = (0..MOST_TRIES).find_map(|_| {
            let landed = round.play(&mut job);
            round.percent = round.percent * 3 / 4;
            landed
        });
        was_half_written |= landed.expect("the fault never came during a sync").left_half_written;
    }

    // A mixture can be seen only if some sync has failed between its first write and its last.
    let mut extra = (0..MOST_TRIES).filter_map(|_| {
        let round = plan.trainers_death();
        println!("seed {seed}, an extra round: {round:?}");
        round.play(&mut job)
    });
    assert!(was_half_written || extra.any(|one| one.left_half_written), "no sync failed midway");
}

fn setting(name: &str) -> Option<u64> {
    let text = env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is {text:?}. Set it to a number")))
}
