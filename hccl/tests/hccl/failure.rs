//! Dead, late and absent peers, and a runtime that fails.

use std::thread;
use std::time::Duration;

use ascend_tensor::{DType, Error as TensorError, Stream};
use hccl::Communicator;
use hccl::ErrorKind::{InvalidInput, OutOfMemory, Poisoned, Rendezvous, Runtime, TimedOut};
use hccl::ReduceOp::{Max, Sum};
use testkit::{PATIENCE, wait_until};

use crate::job::{Job, Rank, SHORT, assert_fails, options, upload};

/// A group whose all-reduce of four integers has its links, and so only queues.
pub(crate) fn warm(rank: &Rank) -> Communicator {
    let group = rank.join();
    group.all_reduce(&mut rank.upload(&[1; 4]), Sum).unwrap();
    group
}

pub(crate) fn assert_works(group: &Communicator) {
    let mut ones = upload(group.device(), &[1; 4]);
    group.all_reduce(&mut ones, Sum).unwrap();
    assert_eq!(ones.to_vec::<i32>().unwrap(), [group.world_size() as i32; 4]);
}

pub(crate) fn leaked(rank: &Rank) -> usize {
    rank.device().memory_info().unwrap().leaked
}

/// Lets a deadline pass while nobody looks at the work. A longer pause would change nothing.
fn pass_unobserved(timeout: Duration) {
    thread::sleep(timeout);
}

#[test]
fn the_survivors_of_a_killed_rank_time_out_and_rebuild() {
    Job::simulated(3).losing(2).run_on_each_chip(|rank| {
        let (group, mut data) = (warm(rank), rank.upload(&[1; 4]));
        rank.meet();
        if rank.rank == 2 {
            ascend_sim::inject("HcclAllReduce=die").unwrap();
        }
        let place = format!("all_reduce on rank {} of 3 in group \"default\"", rank.rank);
        assert_fails(
            group.with_timeout(SHORT).all_reduce(&mut data, Sum),
            TimedOut,
            &[&place, "within 300ms", "make a new one"],
        );
        assert_fails(group.barrier(), Poisoned, &["all_reduce did not finish"]);
        assert!(matches!(data.to_vec::<i32>(), Err(TensorError::Undefined)));
        group.destroy().unwrap();

        let group =
            Communicator::new(rank.device(), &mut rank.aside(29500, rank.rank, 2), &options())
                .unwrap();
        assert_fails(group.all_reduce(&mut data, Sum), InvalidInput, &["undefined"]);
        if rank.rank == 0 {
            data.write_bytes(&[7; 16]).unwrap();
        }
        group.broadcast(&mut data, 0).unwrap();
        assert_eq!((data.to_bytes().unwrap(), leaked(rank)), (vec![7; 16], 0));
    });
}

#[test]
fn a_first_use_without_its_peer_is_interrupted_at_the_deadline() {
    Job::simulated(2).run_on_each_chip(|rank| {
        let (group, mut weights) = (rank.join(), rank.upload(&[5; 4]));
        if rank.rank == 0 {
            assert_fails(
                group.with_timeout(SHORT).broadcast(&mut weights, 0),
                TimedOut,
                &["broadcast on rank 0", "dead, late"],
            );
            assert_eq!((weights.to_vec::<i32>().unwrap(), leaked(rank)), (vec![5; 4], 0));
        }
        rank.meet();
        drop(group);
        assert_works(&rank.join());
    });
}

#[test]
fn poison_from_another_thread_ends_a_blocked_call() {
    Job::simulated(2).run_on_each_chip(|rank| {
        for (op, function) in [(Sum, "aclrtRecordEvent"), (Max, "HcclAllReduce")] {
            // The sum waits for its event, and the new max waits inside HCCL for its links.
            let group = if op == Sum { warm(rank) } else { rank.join_unchecked() };
            if rank.rank == 0 {
                let before = ascend_sim::calls(function);
                thread::scope(|scope| {
                    let blocked = scope.spawn(|| group.all_reduce(&mut rank.upload(&[1; 4]), op));
                    wait_until("the call is made", || ascend_sim::calls(function) > before);
                    group.poison("rank 1 died");
                    assert_fails(blocked.join().unwrap(), Poisoned, &["all_reduce", "rank 1 died"]);
                });
                assert_fails(group.health_check(), Poisoned, &["rank 1 died"]);
            }
            rank.meet();
        }
    });
}

#[test]
fn waiting_for_a_while_leaves_the_work_running() {
    Job::simulated(2).run_on_each_chip(|rank| {
        let (group, mut data) = (warm(rank), rank.upload(&[3; 4]));
        let early = (rank.rank == 0).then(|| group.queued().all_reduce(&mut data, Sum).unwrap());
        early
            .as_ref()
            .inspect(|work| assert!(!work.wait_timeout(Duration::from_millis(20)).unwrap()));
        rank.meet();
        early.map_or_else(|| group.all_reduce(&mut data, Sum), pollster::block_on).unwrap();
        group.poison("too late to matter");
        assert_eq!(data.to_vec::<i32>().unwrap(), [6; 4]);
    });
}

#[test]
fn finished_work_is_done_though_its_deadline_has_passed_and_later_work_is_stuck() {
    Job::simulated(1).run_on_each_chip(|rank| {
        let (group, mut first, mut second) =
            (warm(rank), rank.upload(&[1; 4]), rank.upload(&[2; 4]));
        ascend_sim::inject("HcclAllReduce@2=stall").unwrap();
        let work = group.with_timeout(10 * SHORT).queued().all_reduce(&mut first, Sum).unwrap();
        group.queued().all_reduce(&mut second, Sum).unwrap();
        pass_unobserved(10 * SHORT);
        assert!(work.is_done().unwrap());
        group.poison("the later work is given up");
        assert_eq!(first.to_vec::<i32>().unwrap(), [1; 4]);
    });
}

#[test]
fn work_that_hccl_gave_up_on_is_not_taken_for_done_behind_later_work() {
    // On A3 a failed task stops the device, so there the stream itself can tell.
    Job::simulated(1).env("HCCL_EXEC_TIMEOUT", "3").run(|rank| {
        let (group, mut first, mut second) =
            (warm(rank), rank.upload(&[1; 4]), rank.upload(&[2; 4]));
        ascend_sim::inject("HcclAllReduce@1=fail,HcclAllReduce@2=stall").unwrap();
        let work = group.queued().all_reduce(&mut first, Sum).unwrap();
        group.queued().all_reduce(&mut second, Sum).unwrap();
        // The first ends without a result, as if its peer had never come.
        pass_unobserved(Duration::from_secs(3));
        assert!(work.wait().is_err());
        assert!(matches!(first.to_vec::<i32>(), Err(TensorError::Undefined)));
    });
}

#[test]
fn dropping_a_communicator_waits_for_no_peer_and_its_work_still_runs() {
    Job::simulated(2).run_on_each_chip(|rank| {
        let (group, mut data) = (warm(rank), rank.upload(&[4; 4]));
        if rank.rank == 0 {
            group.queued().all_reduce(&mut data, Sum).unwrap();
            drop(group);
            assert_eq!(ascend_sim::calls("HcclCommDestroy"), 0);
            rank.meet();
            wait_until("it is destroyed", || {
                !cann::HcclReservation::exists(rank.device().index().0)
            });
        } else {
            rank.meet();
            group.all_reduce(&mut data, Sum).unwrap();
        }
        assert_eq!(data.to_vec::<i32>().unwrap(), [8; 4]);
    });
}

#[test]
fn synchronize_reports_queued_work_that_fails() {
    Job::simulated(1).run_on_each_chip(|rank| {
        let (group, mut data) = (warm(rank), rank.upload(&[1; 4]));
        ascend_sim::inject("HcclAllReduce=stall").unwrap();
        group.with_timeout(10 * SHORT).queued().all_reduce(&mut data, Sum).unwrap();
        assert_fails(group.synchronize(), TimedOut, &["synchronize on rank 0", group.name()]);
    });
}

#[test]
fn a_dropped_parent_lasts_until_its_sub_communicators_work_is_done() {
    Job::simulated(1).run_on_each_chip(|rank| {
        let (parent, mut data) = (rank.join(), rank.upload(&[4; 4]));
        let part = parent.subgroup(&[0], &options()).unwrap().unwrap();
        ascend_sim::inject("HcclAllReduce=stall").unwrap();
        let work = part.queued().all_reduce(&mut data, Sum).unwrap();
        drop((parent, part));
        assert_eq!(ascend_sim::live().communicators, 2);
        ascend_sim::clear_faults();
        work.wait().unwrap();
        wait_until("both are destroyed", || ascend_sim::live().communicators == 0);
        assert_eq!(data.to_vec::<i32>().unwrap(), [4; 4]);
    });
}

#[test]
fn work_that_fails_on_the_device_is_never_taken_for_done() {
    Job::simulated(1).run_on_each_chip(|rank| {
        let (group, mut data) = (warm(rank), rank.upload(&[1; 4]));
        ascend_sim::inject("HcclAllReduce@1=fail").unwrap();
        assert_fails(group.all_reduce(&mut data, Sum), Runtime, &["507013", "all_reduce"]);
        assert!(matches!(data.to_vec::<i32>(), Err(TensorError::Undefined)));
    });
}

#[test]
fn a_failed_transfer_is_not_taken_for_done_behind_later_work() {
    // On A3 a failed task stops the device, so there the stream itself can tell.
    Job::simulated(1).run(|rank| {
        let (group, mut first, mut second) =
            (warm(rank), rank.upload(&[1; 4]), rank.upload(&[1; 4]));
        ascend_sim::inject("HcclAllReduce@1=fail,HcclAllReduce@2=stall,HcclGetCommAsyncError=fail")
            .unwrap();
        let work = group.queued().all_reduce(&mut first, Sum).unwrap();
        let _ = group.queued().all_reduce(&mut second, Sum);
        assert_fails(work.wait(), Poisoned, &["an RDMA transfer failed with HCCL error 21"]);
        assert!(matches!(first.to_vec::<i32>(), Err(TensorError::Undefined)));
    });
}

#[test]
fn a_failure_that_only_acl_knows_of_is_not_taken_for_done_behind_later_work() {
    // With 20 ahead of it, the failed work shares its raw stream with the later work.
    for ahead in [0, 3, 20] {
        Job::simulated(2).run(|rank| {
            let group = warm(rank);
            let mut tensors = Vec::from_iter((0..ahead + 2).map(|at| rank.upload(&[at as i32; 4])));
            if rank.rank == 1 {
                // It starts late, and never makes the last two calls.
                rank.meet();
                tensors[..ahead].iter_mut().for_each(|data| group.all_reduce(data, Sum).unwrap());
                return rank.meet();
            }
            ascend_sim::inject(&format!("HcclAllReduce@{}=fail", ahead + 1)).unwrap();
            let hasty = group.with_timeout(20 * SHORT);
            let queue = |data| hasty.queued().all_reduce(data, Sum).unwrap();
            let works = Vec::from_iter(tensors.iter_mut().map(queue));
            rank.meet();

            assert!(works[ahead].wait().is_err());
            assert!(matches!(tensors[ahead].to_vec::<i32>(), Err(TensorError::Undefined)));
            for at in 0..ahead.min(3) {
                works[at].wait().unwrap();
                assert_eq!(tensors[at].to_vec::<i32>().unwrap(), [2 * at as i32; 4]);
            }
            rank.meet();
        });
    }
}

#[test]
fn a_failure_reaches_the_copies_that_waited_for_it() {
    Job::simulated(1).run_on_each_chip(|rank| {
        let (group, mut data) = (warm(rank), rank.upload(&[1; 4]));
        let (stream, mut result) =
            (Stream::new(rank.device()).unwrap(), rank.device().pinned(DType::I32, &[4]).unwrap());
        ascend_sim::inject("HcclAllReduce=stall").unwrap();
        group.queued().all_reduce(&mut data, Sum).unwrap();
        let download = stream.copy(&mut result, &data).unwrap();
        group.poison("given up");
        assert!(download.wait().unwrap_err().to_string().contains("given up"));
        assert!(matches!(result.as_bytes(), Err(TensorError::Undefined)));
    });
}

#[test]
fn a_call_that_never_returns_is_left_behind_with_its_buffers() {
    Job::simulated(1).run_on_each_chip(|rank| {
        let (group, mut data) = (rank.join(), rank.upload(&[1; 4]));
        ascend_sim::inject("HcclAllReduce=hang,HcclCommDestroy=20").unwrap();
        assert_fails(
            group.with_timeout(10 * SHORT).all_reduce(&mut data, Sum),
            TimedOut,
            &["restart this process"],
        );
        assert!(matches!(data.write_bytes(&[0; 16]), Err(TensorError::Leaked)));
        drop((data, group));
        rank.device().release_cached_memory();
        assert_eq!((leaked(rank), ascend_sim::live().device_buffers), (16, 1));
    });
}

#[test]
fn an_init_that_is_stuck_is_left_behind_and_cleaned_up_if_it_returns() {
    Job::simulated(1).run_on_each_chip(|rank| {
        ascend_sim::inject("HcclCommInitRootInfo=hang").unwrap();
        let hasty = options().timeout(SHORT);
        assert_fails(rank.try_join(rank.device(), &hasty), TimedOut, &["restart this process"]);
        wait_until("HCCL is called", || ascend_sim::calls("HcclCommInitRootInfo") == 1);
        assert_fails(rank.try_join(rank.device(), &hasty), TimedOut, &["has not returned"]);
        ascend_sim::clear_faults();
        wait_until("the late communicator is destroyed", || {
            !cann::HcclReservation::exists(rank.device().index().0)
        });
        assert_eq!(ascend_sim::live().communicators, 0);
        assert_works(&rank.join());
    });
}

#[test]
fn a_rank_that_cannot_join_tells_the_others() {
    Job::simulated(2).run_on_each_chip(|rank| {
        let first = ascend_tensor::Device::open(ascend_tensor::DeviceIndex(0)).unwrap();
        assert_fails(
            rank.try_join(first, &options()),
            InvalidInput,
            &["ranks 0 and 1 both use NPU 0"],
        );
        assert_fails(
            rank.try_join(rank.device(), &options().check(rank.rank == 1)),
            InvalidInput,
            &["turned `check` off"],
        );
        if rank.rank == 1 {
            ascend_sim::inject("aclrtCreateStream@1=207008").unwrap();
        }
        let kind = if rank.rank == 1 { Runtime } else { Rendezvous };
        assert_fails(rank.try_join(rank.device(), &options()), kind, &["run out of streams"]);
        assert_eq!(ascend_sim::live().communicators, 0);
        assert_works(&rank.join());
    });
}

#[test]
fn running_out_of_memory_says_what_takes_it() {
    Job::simulated(1).env("RAY_ASCEND_SIM_MEMORY_MB", "40").run_on_each_chip(|rank| {
        assert_fails(rank.try_join(rank.device(), &options()), OutOfMemory, &["HCCL_BUFFSIZE"]);
        drop(rank.device().empty(DType::U8, &[32 << 20]).unwrap());
        let group = rank.try_join(rank.device(), &options().buffer_size_mb(8)).unwrap();
        assert_fails(
            group.broadcast_many([&mut rank.upload(&[1; 4])], 0),
            OutOfMemory,
            &["on npu:0"],
        );
        assert_works(&group);
    });
}

#[test]
fn destroy_drains_retries_and_may_be_repeated() {
    Job::simulated(2).run_on_each_chip(|rank| {
        let (group, mut data) = (warm(rank), rank.upload(&[2; 4]));
        group.queued().all_reduce(&mut data, Sum).unwrap();
        ascend_sim::inject("HcclCommDestroy@1=20").unwrap();
        group.destroy().unwrap();
        group.destroy().unwrap();
        assert_eq!((group.timeout(), group.with_timeout(SHORT).timeout()), (PATIENCE, SHORT));
        assert_eq!(
            (data.to_vec::<i32>().unwrap(), ascend_sim::calls("HcclCommDestroy")),
            (vec![4; 4], 2)
        );
        assert!(!cann::HcclReservation::exists(rank.device().index().0));
        assert_fails(group.barrier(), Poisoned, &["destroyed"]);
    });
}

#[test]
fn threads_with_groups_on_one_device_take_turns() {
    Job::simulated(1).run_on_each_chip(|rank| {
        let groups = [warm(rank), warm(rank)];
        thread::scope(|scope| {
            for group in groups.iter().cycle().take(4) {
                scope.spawn(|| (0..200).for_each(|_| assert_works(group)));
            }
        });
    });
}
