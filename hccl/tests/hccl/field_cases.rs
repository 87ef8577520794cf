//! Failures that people have met with HCCL and its like, each with the right behaviour.

use std::{mem, thread};

use ascend_sim::Limit;
use ascend_sim_cdylib::{Layout, Toolkit};
use ascend_tensor::DType;
use hccl::ErrorKind::{Mismatch, Rendezvous, Runtime, TimedOut, Unsupported};
use hccl::ReduceOp::Sum;
use hccl::{Communicator, RootInfo, Transfer};

use crate::job::{Job, SHORT, assert_fails, options, own_address};

const PORT_VARIABLES: [&str; 2] = ["HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE"];

#[test]
fn a_group_made_on_one_thread_broadcasts_from_a_fresh_one() {
    Job::simulated(2).run(|rank| {
        let group = rank.join();
        // The first call sets up links on a helper thread; the second is made on the caller's.
        for root in [0, 0, 1] {
            let mut weights = rank.upload(&[rank.rank as i32; 4]);
            thread::scope(|scope| {
                scope.spawn(|| group.broadcast(&mut weights, root).unwrap()).join().unwrap()
            });
            assert_eq!(weights.to_vec::<i32>().unwrap(), [root as i32; 4]);
        }
        thread::spawn(|| drop(group)).join().unwrap();
        assert_eq!(ascend_sim::live().communicators, 0);
    });
}

#[test]
fn both_library_layouts_load_and_a_missing_libhcomm_is_named() {
    let split = || Toolkit::new(Layout::Split);
    for (toolkit, is_whole) in [
        (Toolkit::new(Layout::Classic), true),
        (split(), true),
        (split().without("libhcomm.so"), false),
    ] {
        let root = tempfile::tempdir().unwrap();
        if testkit::role().is_none() {
            toolkit.install(root.path()).unwrap();
        }
        Job::plain(2).env("ASCEND_HOME_PATH", root.path().to_str().unwrap()).run(|rank| {
            let joined = rank.try_join(rank.device(), &options());
            if is_whole {
                let mut data = rank.upload(&[3; 4]);
                joined.unwrap().all_reduce(&mut data, Sum).unwrap();
                assert_eq!(data.to_vec::<i32>().unwrap(), [6; 4]);
            } else {
                let kind = if rank.rank == 0 { Unsupported } else { Rendezvous };
                assert_fails(joined, kind, &["no function HcclGetRootInfo", "libhcomm.so"]);
            }
        });
    }
}

#[test]
fn without_the_config_function_only_options_are_unsupported() {
    Job::simulated(2).env("RAY_ASCEND_SIM_FAULTS", "HcclCommInitRootInfoConfig=missing").run(
        |rank| {
            rank.join().barrier().unwrap();
            let configured = rank.try_join(rank.device(), &options().deterministic(true));
            assert_fails(configured, Unsupported, &["unsupported", "HcclCommInitRootInfoConfig"]);
        },
    );
}

#[test]
fn a_taken_host_port_names_its_variable_on_every_rank() {
    Job::simulated(2).env("RAY_ASCEND_SIM_HOST", &own_address()).run(|rank| {
        let _pending = (rank.rank == 0).then(|| RootInfo::generate(rank.device()).unwrap());
        let kind = if rank.rank == 0 { Runtime } else { Rendezvous };
        assert_fails(
            rank.try_join(rank.device(), &options()),
            kind,
            &["HcclGetRootInfo", "error 11", "60000", PORT_VARIABLES[0]],
        );
    });
}

#[test]
fn groups_of_two_processes_share_a_device_with_automatic_ports() {
    for is_automatic in [false, true] {
        let job = Job::simulated(2).env("RAY_ASCEND_SIM_HOST", &own_address());
        let variables = PORT_VARIABLES.iter().filter(|_| is_automatic);
        variables.fold(job, |job, variable| job.env(variable, "auto")).run(|rank| {
            let device = ascend_tensor::Device::open(ascend_tensor::DeviceIndex(0)).unwrap();
            let alone = || Communicator::new(device, &mut rank.aside(29502, 0, 1), &options());
            let _first = (rank.rank == 0).then(|| alone().unwrap());
            rank.meet();
            match rank.rank {
                1 if is_automatic => alone().unwrap().barrier().unwrap(),
                1 => assert_fails(alone(), Runtime, &PORT_VARIABLES),
                _ => {}
            }
            rank.meet();
        });
    }
}

#[test]
fn a_rank_that_is_late_for_the_first_all_reduce_is_a_timeout_though_its_code_is_6() {
    Job::simulated(2).run(|rank| {
        let group = rank.join();
        if rank.rank == 0 {
            ascend_sim::set_limit(Limit::ConnectMs, 100);
            let result = group.all_reduce(&mut rank.upload(&[1; 4]), Sum);
            assert_eq!(result.as_ref().unwrap_err().vendor_code(), Some(6));
            assert_fails(
                result,
                TimedOut,
                &["all_reduce on rank 0", "EI0006", "HCCL_CONNECT_TIMEOUT"],
            );
        }
        rank.meet();
    });
}

#[test]
fn a_reduce_of_floats_and_integers_names_both() {
    Job::simulated(2).run(|rank| {
        let group = rank.join();
        let mut data =
            if rank.rank == 0 { rank.upload(&[1.0f32; 4]) } else { rank.upload(&[1i32; 4]) };
        let before = data.to_bytes().unwrap();
        assert_fails(
            group.reduce(&mut data, Sum, 0),
            Mismatch,
            &["of float32 x 4", "of int32 x 4"],
        );
        assert_eq!(data.to_bytes().unwrap(), before);
    });
}

#[test]
fn bools_move_and_unsupported_reductions_are_refused() {
    Job::simulated(2).run(|rank| {
        let (group, mut mask) = (rank.join(), rank.upload(&[rank.rank == 0, false, true]));
        for dtype in [DType::U8, DType::F64, DType::Bool] {
            let mut data = rank.device().zeros(dtype, &[4]).unwrap();
            assert_fails(
                group.all_reduce(&mut data, Sum),
                Unsupported,
                &[&format!("sum of {dtype}")],
            );
        }
        assert_eq!(ascend_sim::calls("HcclAllReduce"), 0);
        group.broadcast(&mut mask, 0).unwrap();
        assert_eq!(mask.to_vec::<bool>().unwrap(), [true, false, true]);
    });
}

#[test]
fn sending_to_each_other_fails_and_an_exchange_does_not() {
    Job::simulated(2).run(|rank| {
        let (group, other) = (rank.join(), 1 - rank.rank);
        let (own, mut received) = (rank.upload(&[rank.rank as i32; 4]), rank.upload(&[9; 4]));
        group
            .exchange([Transfer::Send(&own, other), Transfer::Recv(&mut received, other)])
            .unwrap();
        assert_eq!(received.to_vec::<i32>().unwrap(), [other as i32; 4]);
        assert_fails(group.send(&own, other), Mismatch, &["from rank 0 to rank 1"]);
        let unchecked = rank.join_unchecked().with_timeout(SHORT);
        assert_fails(unchecked.send(&own, other), TimedOut, &["send on rank"]);
        rank.meet();
    });
}

#[test]
fn buffers_that_are_dropped_or_read_in_flight_stay_right() {
    Job::simulated(2).run(|rank| {
        let (group, device) = (rank.join(), rank.device());
        group.broadcast(&mut rank.upload(&[0; 64]), 0).unwrap();
        let mut weights = rank.upload(&[7 - rank.rank as i32; 64]);
        if rank.rank == 0 {
            mem::forget(group.queued().broadcast(&mut weights, 0).unwrap());
            drop(weights);
            // This would take over the dropped memory, and then it would be freed.
            drop(rank.upload(&[-1; 64]));
            device.release_cached_memory();
            rank.meet();
            group.synchronize().unwrap();
        } else {
            rank.meet();
            group.queued().broadcast(&mut weights, 0).unwrap();
            assert_eq!(weights.to_vec::<i32>().unwrap(), [7; 64]);
        }
    });
}

#[test]
fn a_rendezvous_names_who_is_missing_and_can_be_retried() {
    // Ranks 0 and 1 must overlap for rank 1 to learn that it is rank 2 who is missing.
    for (absent, timeout) in [(0, SHORT), (2, 10 * SHORT)] {
        Job::simulated(3).run(|rank| {
            rank.meet();
            if rank.rank != absent {
                let phrases = [
                    "Unable to meet other processes at the rendezvous store",
                    "missing ranks [",
                    &format!("{absent}]"),
                ];
                assert_fails(
                    rank.try_join(rank.device(), &options().timeout(timeout)),
                    Rendezvous,
                    &phrases,
                );
            }
            rank.meet();
            rank.join().barrier().unwrap();
        });
    }
}

#[test]
fn a_name_is_reused_while_a_slow_rank_still_has_the_old_group() {
    Job::simulated(2).run(|rank| {
        let mut old_groups = Vec::new();
        for incarnation in 0..3 {
            let group = rank.try_join(rank.device(), &options().name("weights")).unwrap();
            let mut data = rank.upload(&[incarnation]);
            group.all_reduce(&mut data, Sum).unwrap();
            assert_eq!(data.to_vec::<i32>().unwrap(), [2 * incarnation]);
            if rank.rank == 1 {
                old_groups.push(group);
            }
        }
        assert_eq!(ascend_sim::live().communicators, 3 * rank.rank as u64);
    });
}
