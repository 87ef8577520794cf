//! Every operation on 1 to 8 ranks, against values worked out on the host.

mod creation;
mod movement;
mod reduction;

use ascend_tensor::{DType, Device, Tensor};
use hccl::Communicator;

use crate::job::{Job, Rank, real_npus};

fn job(ranks: usize) -> Job {
    if real_npus().is_some() { Job::plain(ranks) } else { Job::simulated(ranks) }
}

fn on_each_world_size(body: impl Fn(&Rank, &Communicator)) {
    for ranks in 1..=real_npus().unwrap_or(8) {
        job(ranks).run(|rank| {
            let group = rank.join();
            assert_eq!((group.rank(), group.world_size()), (rank.rank, rank.size));
            body(rank, &group);
            group.destroy().unwrap();
        });
    }
}

/// `len` elements that differ for each `seed`, and do not repeat within a buffer.
fn noise(seed: usize, dtype: DType, len: usize) -> Vec<u8> {
    let mut state = (seed as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as u8
    };
    (0..len * dtype.size()).map(|_| next()).collect()
}

fn tensor(device: Device, dtype: DType, bytes: &[u8]) -> Tensor {
    device
        .upload(&Tensor::from_bytes(bytes, dtype, &[bytes.len() / dtype.size()]).unwrap())
        .unwrap()
}

#[track_caller]
fn assert_holds(tensor: &Tensor, expected: &[u8]) {
    assert!(tensor.to_bytes().unwrap() == expected, "{tensor:?} has the wrong bytes");
}
