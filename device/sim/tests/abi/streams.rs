//! Deferred work, and the ways to wait for it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use ascend_sim::{calls, inject};

use crate::client::*;
use crate::job::{Job, eventually, on_device};

const SYNC: u32 = 1;
const TIMED: u32 = 8;

/// A stream with a queued write of 9 to a buffer that holds 0.
fn pending_write() -> (usize, usize) {
    let (stream, buffer) = (new_stream(), upload(&[0_u8]));
    ok!(aclrtMemsetAsync(buffer, 1, 9, 1, stream));
    (stream, buffer)
}

fn recorded_on(stream: usize) -> usize {
    let event = get!(out => aclrtCreateEventExWithFlag(out, SYNC));
    ok!(aclrtRecordEvent(event, stream));
    event
}

#[test]
fn a_blocking_copy_does_not_wait_and_is_recorded() {
    on_device(|| {
        let (stream, buffer) = pending_write();
        assert_eq!(download::<u8>(buffer, 1), [0]);
        assert_misuse("reads memory that a queued aclrtMemsetAsync writes");
        ok!(aclrtSynchronizeStream(stream));
        assert_eq!(download::<u8>(buffer, 1), [9]);
    });
}

#[test]
fn every_way_of_waiting_runs_the_work_and_proves_it() {
    let waits: [fn(usize); 5] = [
        |_| ok!(aclrtSynchronizeDevice()),
        |stream| ok!(aclrtDestroyStream(stream)),
        |stream| ok!(aclrtSynchronizeEvent(recorded_on(stream))),
        |stream| {
            let status = || get!(out => aclrtStreamQuery(stream, out));
            assert_eq!(status(), 1);
            eventually(|| (status() == 0).then_some(()));
        },
        |stream| {
            let event = recorded_on(stream);
            let status = || get!(out => aclrtQueryEventStatus(event, out));
            assert_eq!(status(), 0);
            eventually(|| (status() == 1).then_some(()));
        },
    ];
    on_device(|| {
        for wait in waits {
            let (stream, buffer) = pending_write();
            wait(stream);
            assert_eq!(download::<u8>(buffer, 1), [9]);
        }
    });
}

#[test]
fn an_event_covers_only_what_came_before_it() {
    on_device(|| {
        let (stream, buffer) = pending_write();
        let event = recorded_on(stream);
        ok!(aclrtMemsetAsync(buffer, 1, 10, 1, stream));
        ok!(aclrtSynchronizeEvent(event));
        assert_eq!(download::<u8>(buffer, 1), [9]);
        assert_misuse("nothing has waited");
    });
}

#[test]
fn streams_are_ordered_only_by_events() {
    on_device(|| {
        let ((writer, buffer), reader, copy) = (pending_write(), new_stream(), allocate(1));
        misused!(0, "no event orders", aclrtMemcpyAsync(copy, 1, buffer, 1, ON_DEVICE, reader));
        ok!(aclrtSynchronizeStream(reader));
        assert_eq!(download::<u8>(copy, 1), [0]);

        let (between, event) = (new_stream(), recorded_on(writer));
        ok!(aclrtStreamWaitEvent(between, event));
        ok!(aclrtDestroyEvent(event));
        ok!(aclrtStreamWaitEvent(reader, recorded_on(between)));
        ok!(aclrtMemcpyAsync(copy, 1, buffer, 1, ON_DEVICE, reader));
        ok!(aclrtSynchronizeStream(reader));
        assert_eq!(download::<u8>(copy, 1), [9]);
        ok!(aclrtFree(buffer));
    });
}

#[test]
fn shared_reads_and_separate_ranges_are_no_race() {
    on_device(|| {
        let buffer = upload(&[7_u8, 0, 0]);
        for offset in [1, 2] {
            ok!(aclrtMemcpyAsync(buffer + offset, 1, buffer, 1, ON_DEVICE, new_stream()));
        }
        assert_eq!(download::<u8>(buffer, 1), [7]);
        ok!(aclrtSynchronizeDevice());
        assert_eq!(download::<u8>(buffer, 3), [7; 3]);
    });
}

#[test]
fn events_obey_their_flags() {
    on_device(|| {
        let (stream, mut elapsed) = (new_stream(), -1.0_f32);
        let timed = get!(out => aclrtCreateEventExWithFlag(out, TIMED));
        ok!(aclrtRecordEvent(timed, stream));
        misused!(107_000, "ACL_EVENT_SYNC", aclrtStreamWaitEvent(stream, timed));
        misused!(
            507_006,
            "nothing has waited",
            aclrtEventElapsedTime(&raw mut elapsed, timed, timed)
        );
        ok!(aclrtSynchronizeStream(stream));
        ok!(aclrtEventElapsedTime(&raw mut elapsed, timed, timed));
        assert_eq!(elapsed, 0.0);

        let plain = get!(out => aclrtCreateEvent(out));
        misused!(107_000, "not been recorded", aclrtStreamWaitEvent(stream, plain));
        ok!(aclrtRecordEvent(plain, stream));
        ok!(aclrtStreamWaitEvent(stream, plain));
        misused!(107_000, "reset it first", aclrtRecordEvent(plain, stream));
        ok!(aclrtResetEvent(plain, stream));
        ok!(aclrtRecordEvent(plain, stream));
    });
}

#[test]
fn a_timeout_is_not_completion() {
    on_device(|| {
        inject("aclrtMemsetAsync=stall").unwrap();
        let (stream, buffer) = pending_write();
        fails!(507_046, "busy", aclrtSynchronizeStreamWithTimeout(stream, 20));
        fails!(507_047, "pending", aclrtSynchronizeEventWithTimeout(recorded_on(stream), 20));
        misused!(107_000, "positive or -1", aclrtSynchronizeStreamWithTimeout(stream, 0));
        ascend_sim::clear_faults();
        ok!(aclrtSynchronizeStream(stream));
        assert_eq!(download::<u8>(buffer, 1), [9]);
    });
}

#[test]
fn an_abort_discards_the_work_and_tells_its_waiters() {
    on_device(|| {
        inject("aclrtMemsetAsync=stall").unwrap();
        // The waiter may come only after an abort, and then rightly finds an idle stream.
        eventually(|| {
            let ((stream, buffer), before) = (pending_write(), calls("aclrtSynchronizeEvent"));
            let event = recorded_on(stream);
            let waiter = thread::spawn(move || c!(aclrtSynchronizeEvent(event)));
            eventually(|| (calls("aclrtSynchronizeEvent") > before).then_some(()));
            ok!(aclrtStreamAbort(stream));
            assert_eq!(download::<u8>(buffer, 1), [0]);
            (waiter.join().unwrap() == 107_023).then_some(())
        });
        let (stream, buffer) = pending_write();
        ok!(aclrtDestroyStreamForce(stream));
        assert_eq!(download::<u8>(buffer, 1), [0]);
    });
}

#[test]
fn a_failure_shows_once_at_stream_synchronization_and_work_goes_on() {
    on_device(|| {
        inject("aclrtMemsetAsync@1=fail").unwrap();
        let (stream, buffer) = pending_write();
        ok!(aclrtMemsetAsync(buffer, 1, 10, 1, stream));
        ok!(aclrtSynchronizeEvent(recorded_on(stream)));
        fails!(507_013, "injected", aclrtSynchronizeStream(stream));
        ok!(aclrtSynchronizeStream(stream));
        assert_eq!(download::<u8>(buffer, 1), [10]);
    });
}

#[test]
fn stop_on_failure_on_one_stream_stops_its_whole_context_for_good() {
    on_device(|| {
        ok!(aclrtSetStreamFailureMode(new_stream(), 1));
        // An abort is no failure.
        ok!(aclrtStreamAbort(pending_write().0));
        let earlier = recorded_on(new_stream());

        inject("aclrtMemsetAsync@1=fail").unwrap();
        let (stream, buffer) = pending_write();
        ok!(aclrtMemsetAsync(buffer, 1, 10, 1, stream));
        fails!(507_013, "injected", aclrtSynchronizeStream(stream));
        ok!(aclrtStreamAbort(stream));
        assert_eq!(download::<u8>(buffer, 1), [0]);
        fails!(507_013, "has stopped", aclrtMemsetAsync(buffer, 1, 10, 1, new_stream()));
        fails!(507_013, "has stopped", aclrtQueryEventStatus(earlier, &mut 0_u32 as *mut u32));
    });
}

#[test]
fn a_launch_into_a_full_stream_blocks() {
    on_device(|| {
        inject("aclrtMemsetAsync@1=stall").unwrap();
        let ((stream, buffer), context) =
            (pending_write(), get!(out => aclrtGetCurrentContext(out)));
        (1..2048).for_each(|_| ok!(aclrtMemsetAsync(buffer, 1, 10, 1, stream)));
        let launch = std::thread::spawn(move || {
            ok!(aclrtSetCurrentContext(context));
            ok!(aclrtMemsetAsync(buffer, 1, 11, 1, stream));
        });
        crate::job::eventually(|| (ascend_sim::calls("aclrtMemsetAsync") == 2049).then_some(()));
        fails!(507_046, "still busy", aclrtSynchronizeStreamWithTimeout(stream, 50));
        assert!(!launch.is_finished());
        ascend_sim::clear_faults();
        launch.join().unwrap();
        ok!(aclrtSynchronizeStream(stream));
        assert_eq!(download::<u8>(buffer, 1), [11]);
    });
}

#[test]
fn streams_and_events_run_out() {
    Job::of(1).env("RAY_ASCEND_SIM_CHIP", "Ascend310P3").run(|rank| {
        rank.set_device();
        let mut last = 0_usize;
        for (function, limit, code) in
            [("aclrtCreateEvent", 1023, 207_007), ("aclrtCreateStream", 1024, 207_008)]
        {
            let codes: Vec<_> =
                (0..=limit).map(|_| call(function, &[&raw mut last as usize]) as i32).collect();
            assert_eq!(codes, [vec![0; limit], vec![code]].concat());
        }
        ok!(aclrtDestroyStream(last));
        new_stream();
    });
}

#[test]
fn a_notify_wait_may_be_queued_before_its_record() {
    on_device(|| {
        let ((writer, buffer), reader, copy) = (pending_write(), new_stream(), allocate(1));
        let notify = get!(out => rtNotifyCreate(0, out));
        ok!(rtNotifyWait(notify, reader));
        fails!(507_046, "busy", aclrtSynchronizeStreamWithTimeout(reader, 20));
        ok!(rtNotifyRecord(notify, writer));
        ok!(aclrtMemcpyAsync(copy, 1, buffer, 1, ON_DEVICE, reader));
        ok!(aclrtSynchronizeStream(reader));
        assert_eq!(download::<u8>(copy, 1), [9]);
    });
}

#[test]
fn a_callback_runs_on_the_subscribed_thread_after_the_work() {
    static RECEIVED: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn callback(data: usize) {
        RECEIVED.store(data, Ordering::SeqCst);
    }
    on_device(|| {
        let ((stream, buffer), callback) = (pending_write(), callback as *const ());
        misused!(107_015, "no thread", aclrtLaunchCallback(callback, 77, 1, stream));
        // SAFETY: `pthread_self` has no preconditions.
        ok!(aclrtSubscribeReport(unsafe { libc::pthread_self() }, stream));
        ok!(aclrtLaunchCallback(callback, 77, 1, stream));
        assert_eq!(thread::spawn(|| c!(aclrtProcessReport(20))).join().unwrap(), 507_012);
        fails!(507_046, "busy", aclrtSynchronizeStreamWithTimeout(stream, 20));
        ok!(aclrtProcessReport(-1_i32));
        assert_eq!((RECEIVED.load(Ordering::SeqCst), download::<u8>(buffer, 1)), (77, vec![9]));
        ok!(aclrtSynchronizeStream(stream));
    });
}
