//! Ranks that are late, dead, deferred or in disagreement.

use std::thread;

use ascend_sim::{Limit, set_limit};

use crate::client::*;
use crate::job::{Endpoint, Job, Rank, eventually};

/// Two ranks that have set up their links for a broadcast, and a buffer that holds rank 0's `[1]`.
fn linked_pair(rank: &Rank) -> (Endpoint, usize) {
    let (group, buffer) = (rank.join(), upload(&[1 + rank.id as i32]));
    ok!(HcclBroadcast(buffer, 1, I32, 0, group.comm, group.stream));
    assert_eq!(group.read::<i32>(buffer, 1), [1]);
    (group, buffer)
}

#[test]
fn a_waiting_peer_releases_the_operation_and_nothing_after_it() {
    Job::of(2).run(|rank| {
        let (group, _) = linked_pair(rank);
        let (buffer, copy) = (upload(&[5 + rank.id as i32]), upload(&[0]));
        ok!(HcclBroadcast(buffer, 1, I32, 0, group.comm, group.stream));
        if rank.id == 1 {
            assert_eq!(group.read::<i32>(buffer, 1), [5]);
            return rank.meet("received");
        }
        ok!(aclrtMemcpyAsync(copy, 4, buffer, 4, ON_DEVICE, group.stream));
        rank.meet("received");
        assert_eq!(download::<i32>(copy, 1), [0]);
        assert_misuse("nothing has waited");
    });
}

#[test]
fn an_early_free_is_caught_even_if_the_operation_has_run() {
    Job::of(2).run(|rank| {
        let (group, buffer) = linked_pair(rank);
        ok!(HcclBroadcast(buffer, 1, I32, 0, group.comm, group.stream));
        if rank.id == 1 {
            ok!(aclrtSynchronizeStream(group.stream));
        }
        rank.meet("received");
        if rank.id == 0 {
            misused!(0, "frees memory that a queued HcclBroadcast reads", aclrtFree(buffer));
            misused!(0, "has a queued operation", HcclCommDestroy(group.comm));
        }
    });
}

#[test]
fn sends_are_not_buffered() {
    Job::of(2).env("RAY_ASCEND_SIM_EXEC_MS", "200").run(|rank| {
        let Endpoint { comm, stream } = rank.join();
        ok!(HcclSend(allocate(1), 1, U8, 1 - rank.id, comm, stream));
        ok!(HcclRecv(allocate(1), 1, U8, 1 - rank.id, comm, stream));
        fails!(507_048, "a queued HcclSend failed: EI0002", aclrtSynchronizeStream(stream));
        misused!(5, "its own peer", HcclSend(allocate(1), 1, U8, rank.id, comm, stream));
    });
}

#[test]
fn sends_and_receives_pair_up_in_order() {
    Job::of(2).run(|rank| {
        let (group, buffer) = (rank.join(), upload(&[[1, 2], [0, 0]][rank.id]));
        for offset in [0, 4] {
            match rank.id {
                0 => ok!(HcclSend(buffer + offset, 1, I32, 1, group.comm, group.stream)),
                _ => ok!(HcclRecv(buffer + 4 - offset, 1, I32, 0, group.comm, group.stream)),
            }
        }
        assert_eq!(group.read::<i32>(buffer, 2), [[1, 2], [2, 1]][rank.id]);
    });
}

#[test]
fn a_barrier_blocks_the_stream_and_not_the_host() {
    Job::of(2).run(|rank| {
        let Endpoint { comm, stream } = rank.join();
        ok!(HcclBarrier(comm, stream));
        if rank.id == 0 {
            ok!(HcclBarrier(comm, stream));
            fails!(507_046, "busy", aclrtSynchronizeStreamWithTimeout(stream, 100));
        }
        rank.meet("timed out");
        if rank.id == 1 {
            ok!(HcclBarrier(comm, stream));
        }
        ok!(aclrtSynchronizeStream(stream));
    });
}

#[test]
fn a_dead_peer_looks_slow_until_the_exec_timeout() {
    Job::of(2).expecting_signal(1, libc::SIGKILL).run(|rank| {
        let (Endpoint { comm, stream }, buffer) = linked_pair(rank);
        if rank.id == 1 {
            ascend_sim::inject("HcclBroadcast=die").unwrap();
        }
        ok!(HcclBroadcast(buffer, 1, I32, 0, comm, stream));
        fails!(507_046, "busy", aclrtSynchronizeStreamWithTimeout(stream, 300));
        assert_eq!(get!(out => HcclGetCommAsyncError(comm, out)), 0);
        ok!(aclrtStreamAbort(stream));

        set_limit(Limit::ExecMs, 50);
        ok!(HcclBroadcast(buffer, 1, I32, 0, comm, stream));
        fails!(507_048, "waited for rank 1", aclrtSynchronizeStream(stream));
        ok!(aclrtFree(buffer));
        ok!(HcclCommDestroy(comm));
    });
}

#[test]
fn a_late_first_use_times_out_as_not_found() {
    Job::of(2).run(|rank| {
        let (Endpoint { comm, stream }, buffer) = linked_pair(rank);
        set_limit(Limit::ConnectMs, 100);
        if rank.id == 1 {
            rank.meet("gave up");
        }
        fails!(6, "EI0006", HcclAllReduce(buffer, buffer, 1, I32, SUM, comm, stream));
        rank.meet("gave up");
    });
}

#[test]
fn overlapping_submission_is_recorded_and_destroy_interrupts_link_set_up() {
    Job::of(2).run(|rank| {
        let (Endpoint { comm, stream }, buffer) = linked_pair(rank);
        if rank.id == 0 {
            let stuck = thread::spawn(move || {
                ok!(aclrtSetDevice(0));
                fails!(4, "interrupted", HcclBarrier(comm, stream));
            });
            eventually(|| {
                assert_eq!(c!(HcclBroadcast(buffer, 1, I32, 9, comm, stream)), 1);
                let misuse = ascend_sim::take_misuse().join("\n");
                misuse.contains("another thread is submitting").then_some(())
            });
            eventually(|| (c!(HcclCommDestroy(comm)) == 0).then_some(()));
            stuck.join().unwrap();
        }
        rank.meet("done");
    });
}

#[test]
fn a_mismatch_is_an_error_only_at_first_use() {
    Job::of(2).run(|rank| {
        let (group, buffer) = linked_pair(rank);
        let (Endpoint { comm, stream }, dtype) = (&group, [F32, I32][rank.id]);
        misused!(1, "1 x f32", HcclReduce(buffer, buffer, 1, dtype, SUM, 0, *comm, *stream));

        ok!(HcclBroadcast(buffer, 1, dtype, 0, *comm, *stream));
        assert_eq!(group.read::<i32>(buffer, 1) == [1], rank.id == 0);
        assert_misuse("HcclBroadcast(1 x i32, root 0)");
    });
}

#[test]
fn one_communicator_on_two_streams_needs_an_event() {
    Job::of(1).run(|rank| {
        let (Endpoint { comm, stream }, other) = (rank.join(), new_stream());
        ok!(HcclBarrier(comm, stream));
        misused!(0, "on another stream", HcclBarrier(comm, other));
        let event = get!(out => aclrtCreateEvent(out));
        ok!(aclrtRecordEvent(event, other));
        ok!(aclrtStreamWaitEvent(stream, event));
        ok!(HcclBarrier(comm, stream));
    });
}

#[test]
fn bad_arguments_are_refused() {
    Job::of(2).run(|rank| {
        let Endpoint { comm, stream } = rank.join();
        let (a, b, host) = (allocate(16), allocate(16), [0_i32; 4]);
        misused!(1, "overrun", HcclAllGather(a, b, 3, I32, comm, stream));
        misused!(1, "host memory", HcclBroadcast(host.as_ptr(), 4, I32, 0, comm, stream));
        misused!(1, "not one of 2", HcclBroadcast(a, 4, I32, 2, comm, stream));
        misused!(1, "above", HcclBroadcast(a, 1_u64 << 35, U8, 0, comm, stream));
        misused!(1, "not aligned", HcclAllReduce(a + 1, b, 1, I32, SUM, comm, stream));
        misused!(1, "overlap", HcclAllReduce(a, a + 4, 2, I32, SUM, comm, stream));
        misused!(1, "overlap", HcclAlltoAll(a, 1, I32, a, 1, I32, comm, stream));
        misused!(2, "null", HcclReduce(a, 0, 1, I32, SUM, 0, comm, stream));
        misused!(2, "stream is null", HcclBarrier(comm, 0));
        let (counts, offsets) = ([1_u64, 1], [0_u64, 1]);
        let (counts, offsets) = (counts.as_ptr(), offsets.as_ptr());
        misused!(1, "overlap", HcclAllGatherV(a, 1, a, counts, offsets, I32, comm, stream));
        misused!(1, "entry is 1", HcclAllGatherV(a, 2, b, counts, offsets, I32, comm, stream));
        misused!(1, "on the host", HcclAllGatherV(a, 1, b, a, offsets, I32, comm, stream));
        misused!(5, "Prod", HcclReduceScatterV(a, counts, offsets, b, 1, I32, 1, comm, stream));

        let from_fresh_thread =
            move || misused!(15, "no current context", HcclBarrier(comm, stream));
        thread::spawn(from_fresh_thread).join().unwrap();
        get!(out => aclrtCreateContext(out, rank.id));
        misused!(1, "another context", HcclBarrier(comm, new_stream()));
        rank.meet("done");
    });
}

#[test]
fn an_abort_does_not_stop_an_operation_on_hccls_own_stream() {
    for (variable, value) in [
        ("RAY_ASCEND_SIM_CHIP", "Ascend910_9391"),
        ("HCCL_OP_EXPANSION_MODE", "AI_CPU"),
        ("HCCL_OP_EXPANSION_MODE", "HOST_TS"),
    ] {
        Job::of(2).env(variable, value).run(|rank| {
            let ((group, _), buffer) = (linked_pair(rank), upload(&[5 + rank.id as i32]));
            if rank.id == 0 {
                rank.meet("aborted");
                ok!(HcclBroadcast(buffer, 1, I32, 0, group.comm, group.stream));
                ok!(aclrtSynchronizeStream(group.stream));
            } else {
                ok!(HcclBroadcast(buffer, 1, I32, 0, group.comm, group.stream));
                fails!(507_046, "busy", aclrtSynchronizeStreamWithTimeout(group.stream, 200));
                ok!(aclrtStreamAbort(group.stream));
                rank.meet("aborted");
                eventually(|| (download::<i32>(buffer, 1) == [5]).then_some(()));
                assert!(ascend_sim::take_misuse()[0].contains("a queued HcclBroadcast writes"));
                ok!(HcclCommDestroy(group.comm));
                ok!(aclrtFree(buffer));
            }
            rank.meet("done");
        });
    }
}
