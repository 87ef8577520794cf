//! Ranks that disagree about a call. Each test first makes a matching call, after which HCCL
//! compares nothing by itself.

use ascend_tensor::Tensor;
use hccl::ErrorKind::{Mismatch, Poisoned};
use hccl::ReduceOp::{Max, Sum};
use hccl::{Communicator, Options};

use crate::job::{Job, Rank, assert_fails, options};

/// Tensors that each hold a number of their own.
fn numbered(rank: &Rank, shapes: &[&[usize]]) -> Vec<Tensor> {
    let upload = |(index, shape): (usize, &&[usize])| {
        let elements = vec![(10 * rank.rank + index) as i32; shape.iter().product()];
        rank.device().upload(&Tensor::from_slice(&elements, shape).unwrap()).unwrap()
    };
    shapes.iter().enumerate().map(upload).collect()
}

fn contents(tensors: &[Tensor]) -> Vec<Vec<i32>> {
    tensors.iter().map(|tensor| tensor.to_vec().unwrap()).collect()
}

#[test]
fn a_list_in_another_order_fails_in_every_rank_and_changes_nothing() {
    type Call = fn(&Communicator, &mut [Tensor]) -> hccl::Result<()>;
    let calls: [Call; 4] = [
        |group, tensors| group.broadcast_many(tensors, 0),
        |group, tensors| group.all_reduce_many(tensors, Sum),
        |group, tensors| group.queued().broadcast_many(tensors, 0)?.wait(),
        |group, tensors| group.queued().all_reduce_many(tensors, Sum)?.wait(),
    ];
    let lists: [([&[usize]; 2], _); 2] = [
        ([&[1], &[3]], ["int32 x 1 as tensor 0", "int32 x 3 as tensor 0", "rank 2 has"]),
        ([&[2, 3], &[3, 2]], ["[2, 3] as tensor 0", "[3, 2] as tensor 0", "rank 2 has"]),
    ];
    Job::simulated(3).run(|rank| {
        for (call, (shapes, phrases)) in calls.iter().flat_map(|call| lists.map(|it| (call, it))) {
            let (group, mut tensors) = (rank.join(), numbered(rank, &shapes));
            call(&group, &mut numbered(rank, &shapes)).unwrap();
            if rank.rank == 2 {
                tensors.reverse();
            }
            let before = contents(&tensors);
            assert_fails(call(&group, &mut tensors), Mismatch, &phrases);
            assert_eq!(contents(&tensors), before);
            assert_fails(group.barrier(), Poisoned, &["the ranks disagree"]);
        }
    });
}

#[test]
fn lists_agree_whatever_their_shapes_and_whoever_queues() {
    Job::simulated(2).run_on_each_chip(|rank| {
        let group = rank.join();
        for _ in 0..2 {
            let shapes: [&[usize]; 2] = if rank.rank == 0 { [&[2, 2], &[1]] } else { [&[4], &[]] };
            let mut tensors = numbered(rank, &shapes);
            match rank.rank {
                0 => group.all_reduce_many(&mut tensors, Sum).unwrap(),
                _ => drop(group.queued().all_reduce_many(&mut tensors, Sum).unwrap()),
            }
            assert_eq!(contents(&tensors), [vec![10; 4], vec![12]]);
        }
        // Agreeing takes one exchange a call.
        assert_eq!(ascend_sim::calls("HcclAllGather"), 2);
    });
}

#[test]
fn uneven_counts_that_two_ranks_disagree_on_fail_in_the_third_too() {
    Job::simulated(3).run(|rank| {
        let (group, input) = (rank.join(), rank.upload(&[rank.rank as i32; 3]));
        let mut output = rank.upload(&[9; 3]);
        group.all_to_all_v(&input, &[1; 3], &mut output, &[1; 3]).unwrap();
        let counts = if rank.rank == 2 { [2, 0, 1] } else { [1; 3] };
        assert_fails(
            group.all_to_all_v(&input, &[1; 3], &mut output, &counts),
            Mismatch,
            &["rank 0 has int32 x 1 from rank 0 to rank 2 where rank 2 has int32 x 2 from"],
        );
        assert_eq!(output.to_vec::<i32>().unwrap(), [0, 1, 2]);
    });
}

#[test]
fn a_chip_without_transfers_is_checked_too() {
    Job::simulated(2).env("RAY_ASCEND_SIM_CHIP", "Ascend310P3").run(|rank| {
        let group = rank.try_join(rank.device(), &options().check(true)).unwrap();
        let mut data = rank.upload(&[1; 4]);
        group.all_reduce(&mut data, Sum).unwrap();
        let result = group.all_reduce(&mut data, [Sum, Max][rank.rank]);
        assert_fails(result, Mismatch, &["the sum of", "the max of"]);
        assert_eq!(data.to_vec::<i32>().unwrap(), [2; 4]);
    });
}

#[test]
fn a_rank_that_prefers_check_mode_joins_peers_in_either_mode() {
    let prefers = || options().prefer_check();
    let cases: [(Options, _); 3] =
        [(prefers(), true), (options().check(true), true), (options(), false)];
    Job::simulated(2).run(|rank| {
        for (peers, is_checked) in cases {
            let own = if rank.rank == 0 { prefers() } else { peers };
            let group = rank.try_join(rank.device(), &own).unwrap();
            let (before, mut data) = (ascend_sim::calls("HcclAllGather"), rank.upload(&[1; 4]));
            group.all_reduce(&mut data, Sum).unwrap();
            assert_eq!(data.to_vec::<i32>().unwrap(), [2; 4]);
            assert_eq!(ascend_sim::calls("HcclAllGather") > before, is_checked);
        }
    });
}
