//! Ranks that disagree about a call. Each test first makes a matching call, after which HCCL
//! compares nothing by itself.

use ascend_tensor::Error::Undefined;
use ascend_tensor::Tensor;
use hccl::Communicator;
use hccl::ErrorKind::{Mismatch, Poisoned};
use hccl::ReduceOp::{Max, Sum};

use crate::job::{Job, Rank, assert_fails};

/// A queued operation may start before the verdict of its check, and the simulator then sees it.
fn forgive_the_operation(group: Communicator, function: &str) {
    drop(group);
    let misuse = ascend_sim::take_misuse();
    assert!(misuse.iter().all(|line| line.contains(function)), "{misuse:?}");
}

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
        |group, tensors| group.queued().agreeing_first().broadcast_many(tensors, 0)?.wait(),
        |group, tensors| group.queued().agreeing_first().all_reduce_many(tensors, Sum)?.wait(),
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
        let group = rank.join();
        let mut data = rank.upload(&[1; 4]);
        group.all_reduce(&mut data, Sum).unwrap();
        let result = group.all_reduce(&mut data, [Sum, Max][rank.rank]);
        assert_fails(result, Mismatch, &["the sum of", "the max of"]);
        assert_eq!(data.to_vec::<i32>().unwrap(), [2; 4]);
    });
}

#[test]
fn a_single_call_that_differs_fails_in_every_rank_whoever_queues() {
    Job::simulated(3).run(|rank| {
        // In turn no rank, one, two and all of them queue.
        for queuing in 0..=3 {
            let (group, mut data) = (rank.join(), rank.upload(&[1; 4]));
            group.all_reduce(&mut data, Sum).unwrap();
            group.all_reduce(&mut data, Max).unwrap();
            let (op, queues) = (if rank.rank == 2 { Max } else { Sum }, rank.rank < queuing);
            let result = match queues {
                true => group.queued().all_reduce(&mut data, op).and_then(|work| work.wait()),
                false => group.all_reduce(&mut data, op),
            };
            assert_fails(
                result,
                Mismatch,
                &["the ranks disagree", &format!("the {op} of int32 x 4")],
            );
            match data.to_vec::<i32>() {
                Ok(data) => assert_eq!(data, [3; 4]),
                Err(error) => assert!(queues && matches!(error, Undefined), "{error}"),
            }
            assert_fails(group.barrier(), Poisoned, &["the ranks disagree"]);
            forgive_the_operation(group, "HcclAllReduce");
        }
    });
}

#[test]
fn a_queued_transfer_of_another_dtype_fails_at_both_ends() {
    Job::simulated(2).run(|rank| {
        let group = rank.join();
        let (mut whole, mut real) = (rank.upload(&[1; 4]), rank.upload(&[1f32; 4]));
        let result = if rank.rank == 0 {
            group.send(&whole, 1).unwrap();
            group.send(&whole, 1)
        } else {
            group.recv(&mut whole, 0).unwrap();
            group.queued().recv(&mut real, 0).and_then(|work| work.wait())
        };
        assert_fails(result, Mismatch, &["is in a different call", "x 4 from rank 0 to rank 1"]);
        assert_ne!(real.to_vec::<f32>().ok(), Some(vec![f32::from_bits(1); 4]));
        forgive_the_operation(group, "HcclRecv");
    });
}

#[test]
fn a_disagreement_is_found_among_more_queued_calls_than_there_are_streams() {
    Job::simulated(2).run(|rank| {
        let (group, mut tensors) = (rank.join(), numbered(rank, &[&[4][..]; 30]));
        for root in 0..2 {
            group.broadcast(&mut tensors[0], root).unwrap();
        }
        // Nothing moves until rank 0 comes, so all of rank 1's calls are queued at once.
        if rank.rank == 0 {
            rank.meet();
        }
        let queue = |(index, tensor)| {
            group.queued().broadcast(tensor, if index == 20 { rank.rank } else { 0 })
        };
        let works: Vec<_> = tensors.iter_mut().enumerate().map(queue).collect();
        if rank.rank == 1 {
            rank.meet();
        }
        for (index, work) in works.into_iter().enumerate() {
            match work.and_then(|work| work.wait()) {
                Ok(()) => {
                    assert!(index < 20, "call {index} succeeded");
                    assert_eq!(tensors[index].to_vec::<i32>().unwrap(), [index as i32; 4]);
                }
                Err(error) => assert!(error.to_string().contains("ranks 0 and 1"), "{error}"),
            }
        }
        forgive_the_operation(group, "HcclBroadcast");
    });
}
