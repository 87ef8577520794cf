//! What CANN does once something fails, as its source shows, and what a caller must still get.

use std::pin::Pin;
use std::task::{Context, Waker};
use std::thread;

use ascend_tensor::{DType, Device, DeviceIndex, Error as TensorError, Stream};
use hccl::ErrorKind::{InvalidInput, Poisoned, Runtime, TimedOut};
use hccl::ReduceOp::Sum;
use hccl::{Communicator, RootInfo};
use testkit::wait_until;

use crate::failure::{assert_works, leaked, warm};
use crate::job::{A3, Job, SHORT, assert_fails, options, upload};

/// The three ways of having HCCL run operations on a stream of its own.
fn with_own_streams(ranks: usize) -> [Job; 3] {
    let mode = |mode| Job::simulated(ranks).env("HCCL_OP_EXPANSION_MODE", mode);
    [Job::simulated(ranks).env("RAY_ASCEND_SIM_CHIP", A3), mode("AI_CPU"), mode("HOST_TS")]
}

#[test]
fn a_late_peer_cannot_touch_tensors_that_were_handed_back() {
    for job in with_own_streams(2) {
        job.run(|rank| {
            for is_poisoned in [false, true] {
                let (group, mut data) = (warm(rank), rank.upload(&[1; 4]));
                if rank.rank == 0 {
                    if is_poisoned {
                        let work = group.queued().all_reduce(&mut data, Sum).unwrap();
                        assert!(!work.wait_timeout(SHORT).unwrap());
                        group.poison("given up");
                    } else {
                        let late = group.with_timeout(SHORT).all_reduce(&mut data, Sum);
                        assert_fails(late, TimedOut, &["make a new one"]);
                    }
                    data.write_bytes(&[7; 16]).unwrap();
                    rank.meet();
                    rank.meet();
                    assert_eq!((data.to_bytes().unwrap(), leaked(rank)), (vec![7; 16], 0));
                } else {
                    rank.meet();
                    let late = group.with_timeout(SHORT).all_reduce(&mut data, Sum);
                    rank.meet();
                    assert_fails(late, TimedOut, &[]);
                }
            }
        });
    }
}

#[test]
fn tensors_stay_off_limits_if_hccl_cannot_be_stopped() {
    Job::simulated(1).run_on_each_chip(|rank| {
        let (group, input, mut output) = (warm(rank), rank.upload(&[1; 4]), rank.upload(&[0; 4]));
        ascend_sim::inject("HcclAllReduce=stall,HcclCommDestroy=4").unwrap();
        let late = group.with_timeout(SHORT).all_reduce_into(&input, &mut output, Sum);
        assert_fails(late, TimedOut, &["may still use the operation's tensors", "restart"]);
        assert_fails(group.destroy(), Runtime, &["HcclCommDestroy failed"]);
        assert_eq!(input.to_vec::<i32>().unwrap(), [1; 4]);
        for mut tensor in [input, output] {
            assert!(matches!(tensor.write_bytes(&[0; 16]), Err(TensorError::Leaked)));
        }
    });
}

#[test]
fn a_failed_task_that_stops_the_device_is_answered_with_a_restart() {
    let fail = |group: &Communicator| {
        ascend_sim::inject("HcclAllReduce@1=fail").unwrap();
        group.all_reduce(&mut upload(group.device(), &[1; 4]), Sum)
    };
    Job::simulated(1).env("RAY_ASCEND_SIM_CHIP", A3).run(|rank| {
        let group = warm(rank);
        assert_fails(fail(&group), Runtime, &["507013", "restart this process"]);
        assert!(!group.barrier().unwrap_err().to_string().contains("make a new one"));
        let again = rank.try_join(rank.device(), &options()).and_then(|group| group.barrier());
        assert_fails(again, Runtime, &["restart this process"]);
    });
    Job::simulated(1).run(|rank| {
        assert_fails(fail(&warm(rank)), Runtime, &["507013", "make a new one"]);
        assert_works(&rank.join());
    });
}

#[test]
fn a_repeated_all_to_all_v_between_hosts_keeps_its_deadline() {
    Job::simulated(2).on_a_host_each().losing(1).run_on_each_chip(|rank| {
        let (group, input) = (rank.join(), rank.upload(&[10 + rank.rank as i32; 2]));
        let mut output = rank.upload(&[0; 2]);
        group.all_to_all_v(&input, &[1, 1], &mut output, &[1, 1]).unwrap();
        assert_eq!(output.to_vec::<i32>().unwrap(), [10, 11]);
        if rank.rank == 1 {
            // It dies after the ranks have compared their counts, so rank 0 waits inside HCCL.
            ascend_sim::inject("HcclAlltoAllV=die").unwrap();
        }
        let hasty = group.with_timeout(10 * SHORT);
        let alone = hasty.all_to_all_v(&input, &[1, 1], &mut output, &[1, 1]);
        assert_fails(alone, TimedOut, &["all_to_all_v", "make a new one"]);
        assert_eq!((ascend_sim::calls("HcclAlltoAllV"), leaked(rank)), (2, 0));
    });
}

#[test]
fn filling_the_stream_behind_a_stalled_peer_keeps_the_deadline() {
    // Many short operations; one that, with its event, is just what a stream holds; a longer one.
    for (tensors, rounds) in [(31, 256), (1023, 2), (3000, 1)] {
        Job::simulated(1).run_on_each_chip(|rank| {
            let group = rank.join();
            let mut tensors = Vec::from_iter((0..tensors).map(|_| rank.upload(&[1; 4])));
            group.all_reduce_many(&mut tensors, Sum).unwrap();
            ascend_sim::inject("HcclAllReduce=stall").unwrap();
            let hasty = group.with_timeout(10 * SHORT).queued();
            let queued =
                (0..rounds).try_for_each(|_| hasty.all_reduce_many(&mut tensors, Sum).map(drop));
            let error = queued.unwrap_err();
            assert!(matches!(error.kind(), TimedOut | Poisoned), "{error}");
            assert!(error.to_string().contains(" within "), "{error}");
            assert_eq!(leaked(rank), 0);
        });
    }
}

#[test]
fn a_copy_waits_for_room_in_a_full_stream_only_until_a_deadline() {
    Job::simulated(1).run(|rank| {
        let (group, source, mut target) = (rank.join(), rank.upload(&[2; 4]), rank.upload(&[0; 4]));
        let mut tensors = Vec::from_iter((0..1023).map(|_| rank.upload(&[1; 4])));
        ascend_sim::inject("aclrtMemcpyAsync@1=stall").unwrap();
        group.with_timeout(10 * SHORT).queued().all_reduce_many(&mut tensors, Sum).unwrap();
        let copy = group.stream().copy(&mut target, &source);
        assert!(matches!(copy, Err(TensorError::TimedOut { operation: "all_reduce_many", .. })));
        assert_eq!(target.to_vec::<i32>().unwrap(), [0; 4]);
    });
}

#[test]
fn as_much_work_as_fits_is_queued_before_the_peer_begins() {
    Job::simulated(2).run_on_each_chip(|rank| {
        for (group, most) in [(rank.join(), 128), (rank.join_unchecked(), 256)] {
            group.all_reduce(&mut rank.upload(&[1; 4]), Sum).unwrap();
            let mut tensors = Vec::from_iter((0..most).map(|number| rank.upload(&[number; 4])));
            if rank.rank == 1 {
                rank.meet();
            }
            for tensor in &mut tensors {
                group.queued().all_reduce(tensor, Sum).unwrap();
            }
            if rank.rank == 0 {
                rank.meet();
            }
            for (number, tensor) in (0..).zip(&tensors) {
                assert_eq!(tensor.to_vec::<i32>().unwrap(), [2 * number; 4]);
            }
        }
    });
}

#[test]
fn work_that_depends_on_another_stream_is_queued_before_the_peer_begins() {
    Job::simulated(8).run(|rank| {
        let (group, other) = (warm(rank).queued(), Stream::new(rank.device()).unwrap());
        let (ones, mut tensors) = (rank.upload(&[1; 4]), [(); 40].map(|()| rank.upload(&[0; 4])));
        if rank.rank > 0 {
            rank.meet();
        }
        for tensor in &mut tensors {
            group.stream().wait_for(&other.copy(tensor, &ones).unwrap()).unwrap();
            group.all_reduce(tensor, Sum).unwrap();
        }
        if rank.rank == 0 {
            rank.meet();
        }
        tensors.iter().for_each(|sum| assert_eq!(sum.to_vec::<i32>().unwrap(), [8; 4]));
    });
}

#[test]
fn a_slow_stop_holds_up_no_executor_and_no_allocation() {
    Job::simulated(1).run_on_each_chip(|rank| {
        let (group, mut data) = (warm(rank), rank.upload(&[1; 4]));
        ascend_sim::inject("HcclAllReduce=stall,HcclCommDestroy=hang").unwrap();
        let mut work = group.with_timeout(SHORT).queued().all_reduce(&mut data, Sum).unwrap();
        wait_until("HCCL is being stopped", || {
            assert!(Pin::new(&mut work).poll(&mut Context::from_waker(Waker::noop())).is_pending());
            ascend_sim::calls("HcclCommDestroy") == 1
        });
        rank.device().zeros(DType::U8, &[1 << 20]).unwrap();
        ascend_sim::clear_faults();
        assert_fails(pollster::block_on(work), TimedOut, &["make a new one"]);
    });
}

#[test]
fn cached_memory_makes_way_for_buffers_that_hccl_takes_late() {
    let job = Job::simulated(1).env("RAY_ASCEND_SIM_QUIRKS", "late-buffers");
    job.env("RAY_ASCEND_SIM_MEMORY_MB", "500").run_on_each_chip(|rank| {
        let group = rank.join();
        drop(rank.device().empty(DType::U8, &[200 << 20]).unwrap());
        assert_works(&group);
    });
}

#[test]
fn a_cann_that_wants_aligned_copies_is_named_as_the_cause() {
    Job::simulated(1).env("RAY_ASCEND_SIM_QUIRKS", "aligned-copies").run_on_each_chip(|rank| {
        let mut tensors = [rank.upload(&[1; 16]), rank.upload(&[2; 3]), rank.upload(&[3; 16])];
        rank.join().all_reduce_many(&mut tensors[..2], Sum).unwrap();
        assert_eq!(tensors[1].to_vec::<i32>().unwrap(), [2; 3]);
        let unaligned = rank.join().all_reduce_many(&mut tensors, Sum);
        assert_fails(unaligned, Runtime, &["multiple of 64", "CANN 9.1"]);
    });
}

#[test]
fn one_thread_drives_the_communicators_of_two_devices() {
    Job::simulated(1).run_on_each_chip(|rank| {
        let groups = [0, 1].map(|index| {
            let device = Device::open(DeviceIndex(index)).unwrap();
            Communicator::new(device, &mut rank.aside(29502, 0, 1), &options()).unwrap()
        });
        groups.iter().cycle().take(6).for_each(assert_works);
    });
}

#[test]
fn a_communicator_outlives_a_call_that_hccl_has_not_seen_yet() {
    Job::simulated(1).run_on_each_chip(|rank| {
        let (group, mut data) = (rank.join(), rank.upload(&[1; 4]));
        ascend_sim::inject("HcclAllReduce=spin").unwrap();
        thread::scope(|scope| {
            let blocked = scope.spawn(|| group.all_reduce(&mut data, Sum));
            wait_until("the call is made", || ascend_sim::calls("HcclAllReduce") == 1);
            group.poison("given up");
            assert_fails(blocked.join().unwrap(), Poisoned, &["restart this process"]);
        });
        assert_eq!(ascend_sim::calls("HcclCommDestroy"), 0);
        assert!(matches!(data.write_bytes(&[0; 16]), Err(TensorError::Leaked)));
    });
}

#[test]
fn a_communicator_outlives_the_calls_that_hccl_does_not_guard() {
    Job::simulated(2).run(|rank| {
        let group = rank.join_unchecked();
        let (input, mut output) = (rank.upload(&[1]), rank.upload(&[0; 2]));
        if rank.rank == 0 {
            thread::scope(|scope| {
                let blocked = scope.spawn(|| group.all_gather_v(&input, &mut output, &[1, 1]));
                wait_until("the call is made", || ascend_sim::calls("HcclAllGatherV") == 1);
                group.poison("given up");
                assert_fails(blocked.join().unwrap(), Poisoned, &["restart this process"]);
            });
            assert_eq!(ascend_sim::calls("HcclCommDestroy"), 0);
        }
        rank.meet();
    });
}

#[test]
fn bytes_that_are_no_root_info_never_reach_hccl() {
    Job::simulated(1).run(|rank| {
        let genuine = RootInfo::generate(rank.device()).unwrap();
        assert_eq!(RootInfo::from_bytes(genuine.as_bytes()).unwrap(), genuine);
        for (damaged, byte) in [(0..64, b'7'), (68..69, 2)] {
            let mut bytes = genuine.as_bytes().to_vec();
            bytes[damaged].fill(byte);
            assert_fails(RootInfo::from_bytes(&bytes), InvalidInput, &["RootInfo::as_bytes"]);
        }
    });
}

#[test]
fn our_threads_leave_cann_alone_once_the_process_exits() {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> i32;
    }
    // Registered before CANN is loaded, so it runs when CANN's own state would be gone.
    extern "C" fn after_cann() {
        let calls = || ["acl*", "Hccl*"].map(ascend_sim::calls);
        let before = calls();
        thread::sleep(SHORT);
        testkit::say(if calls() == before { "passed" } else { "CANN was called" });
    }
    Job::simulated(1).run(|rank| {
        assert_eq!(atexit(after_cann), 0);
        let (group, mut data) = (warm(rank), rank.upload(&[1; 4]));
        let mut copy = rank.upload(&[0; 4]);
        ascend_sim::inject("HcclAllReduce=stall").unwrap();
        group.queued().all_reduce(&mut data, Sum).unwrap();
        // Dropping each of these leaves a thread that polls its work.
        Stream::new(rank.device()).unwrap().copy(&mut copy, &data).unwrap();
        drop(group);
        std::process::exit(0);
    });
}
