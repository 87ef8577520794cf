//! The planner against a naive gather and slice, and the ready layouts against known shapes.

mod blocks;
mod plans;
mod ready;

use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Every index of a box, in row-major order.
fn indices(extent: &[usize]) -> Vec<Vec<usize>> {
    extent.iter().fold(vec![vec![]], |outer, &length| {
        outer.iter().flat_map(|index| (0..length).map(|at| [index, &[at][..]].concat())).collect()
    })
}

/// Where each element of a block is read and written.
fn pairs(block: &reshard::Block) -> Vec<(usize, usize)> {
    let pair = |index: Vec<usize>| {
        (block.from.starting_at(&index).start, block.to.starting_at(&index).start)
    };
    indices(&block.extent).into_iter().map(pair).collect()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: reshard::Result<T>, words: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(words), "{words:?} is not in: {message}");
}
