//! Work that a library queues with raw calls of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use ascend_tensor::{DType, Device, DeviceIndex, Error, Event, Result, Stream, Submission, Tensor};
use cann::CopyKind;
use testkit::PATIENCE;

use crate::{filled, simulated};

const SHORT: Duration = Duration::from_millis(300);

/// Launches `count` copies of 256 bytes.
fn copies(work: Submission, to: *mut u8, from: *const u8, count: usize) -> Result<Event> {
    let kind = CopyKind::ACL_MEMCPY_DEVICE_TO_DEVICE;
    // SAFETY: the tests pass addresses that `work` has given them, with that many bytes.
    let copy = |stream| unsafe { cann::queue_copy(to, from, 256, kind, stream) };
    work.launch(|stream| (0..count).try_for_each(|_| Ok(copy(stream)?)))
}

fn repeat(
    stream: &Stream,
    (target, source): (&mut Tensor, &Tensor),
    count: usize,
    timeout: Duration,
) -> Result<Event> {
    let mut work = stream.begin("repeat", timeout)?;
    let (to, from) = (work.update(target)?, work.read(source)?);
    work.add_tasks(count, 0);
    copies(work, to, from, count)
}

/// Lifts the faults, and lets all work up to `last` end while its stream is not looked at.
fn run_unobserved(device: Device, last: &Event) {
    ascend_sim::clear_faults();
    let (acl, _context) = (&cann::Cann::get().unwrap().acl, device.bind().unwrap());
    let mut foreign = std::ptr::null_mut();
    // SAFETY: the pointer is to a live variable, and the stream is then live.
    unsafe {
        assert_eq!(acl.aclrtCreateStream(&mut foreign), Ok(0));
        last.hold_back_raw(foreign).unwrap();
        assert_eq!(acl.aclrtSynchronizeStreamWithTimeout(foreign, -1), Ok(0));
    }
}

#[test]
fn a_failure_among_several_ended_pieces_is_found_after_any_successes() {
    simulated(|device| {
        let (stream, source) = (Stream::new(device).unwrap(), filled(device, 1));
        let mut targets = [0; 3].map(|byte| filled(device, byte));
        for fails in [false, false, true] {
            ascend_sim::inject("aclrtRecordEvent@1=stall").unwrap();
            if fails {
                ascend_sim::inject("aclrtMemcpyAsync@1=fail").unwrap();
            }
            let events = targets.each_mut().map(|target| stream.copy(target, &source).unwrap());
            run_unobserved(device, &events[2]);
            assert_eq!(targets[0].to_bytes().ok(), (!fails).then(|| vec![1; 256]));
            assert_eq!(events[0].wait().is_err(), fails);
        }
    });
}

#[test]
fn a_copy_is_judged_while_a_later_one_is_stuck() {
    simulated(|device| {
        for fails in [false, true] {
            let (stream, source) = (Stream::new(device).unwrap(), filled(device, 1));
            let [mut first, mut second] = [0, 0].map(|byte| filled(device, byte));
            ascend_sim::inject("aclrtMemcpyAsync@2=stall").unwrap();
            if fails {
                ascend_sim::inject("aclrtMemcpyAsync@1=fail").unwrap();
            }
            // Begun first, since beginning looks at the stream while it still has only one piece.
            let mut later = stream.begin("later", PATIENCE).unwrap();
            let early = stream.copy(&mut first, &source).unwrap();
            let (to, from) = (later.write(&mut second).unwrap(), later.read(&source).unwrap());
            let later = copies(later, to, from, 1).unwrap();
            assert_eq!(first.to_bytes().ok(), (!fails).then(|| vec![1; 256]));
            assert_eq!(early.wait().is_err(), fails);
            assert_eq!(later.is_done().ok(), (!fails).then_some(false));
            ascend_sim::clear_faults();
            assert_eq!(second.to_bytes().ok(), (!fails).then(|| vec![1; 256]));
        }
    });
}

#[test]
fn work_is_judged_by_its_answer_and_a_rejection_fails_later_work() {
    simulated(|device| {
        for byte in [1, 2] {
            let (stream, source) = (Stream::new(device).unwrap(), filled(device, byte));
            let mut target = filled(device, 0);
            ascend_sim::inject("aclrtMemcpyAsync@1=stall").unwrap();
            let mut work = stream.begin("ask", PATIENCE).unwrap();
            let wants_ones = |answer: &[u8]| {
                if answer == [1; 256] { Ok(()) } else { Err(format!("got {}", answer[0])) }
            };
            assert!(work.judge(filled(device, 0), wants_ones).is_err());
            let to = work.judge(device.pinned(DType::U8, &[256]).unwrap(), wants_ones).unwrap();
            let (from, kind) = (work.read(&source).unwrap(), CopyKind::ACL_MEMCPY_DEVICE_TO_HOST);
            // SAFETY: `work` has given both addresses, with that many bytes.
            let copy = |stream| Ok(unsafe { cann::queue_copy(to, from, 256, kind, stream) }?);
            let asked: Result<Event> = work.launch(copy);
            let later = stream.copy(&mut target, &source).unwrap();
            ascend_sim::clear_faults();

            let outcomes = [later.wait(), asked.unwrap().wait()];
            let is_rejected = |outcome: &Result<()>| matches!(outcome, Err(Error::Rejected(why)) if why == "got 2");
            assert!(outcomes.iter().all(|one| if byte == 1 {
                one.is_ok()
            } else {
                is_rejected(one)
            }));
            assert_eq!(target.to_bytes().ok(), (byte == 1).then(|| vec![1; 256]));
        }
    });
}

#[test]
fn work_that_would_block_in_acl_times_out_first() {
    // By the number of pieces, by their tasks, and by one piece's tasks behind another stream.
    for (name, pieces, tasks) in [("pieces", 256, 1), ("tasks", 2, 900), ("alone", 0, 3000)] {
        crate::in_child(name, &[("RAY_ASCEND_SIM", "1")], || {
            let device = Device::open(DeviceIndex(0)).unwrap();
            let [stream, other] = [(); 2].map(|()| Stream::new(device).unwrap());
            let [first, mut middle, mut end] = [1, 0, 0].map(|byte| filled(device, byte));
            ascend_sim::inject("aclrtMemcpyAsync@1=stall").unwrap();
            other.copy(&mut middle, &first).unwrap();
            for _ in 0..pieces {
                repeat(&stream, (&mut end, &middle), tasks, PATIENCE).unwrap();
            }
            let late = repeat(&stream, (&mut end, &middle), tasks, SHORT);
            assert!(matches!(late, Err(Error::TimedOut { timeout: SHORT, .. })));
            assert_eq!(ascend_sim::calls("aclrtMemcpyAsync"), 1 + (pieces * tasks) as u64);
            assert!(matches!(stream.synchronize(), Err(Error::TimedOut { .. })));
        });
    }
}

#[test]
fn a_launch_is_told_whether_it_may_block_and_finished_work_makes_room() {
    simulated(|device| {
        let stream = Stream::new(device).unwrap();
        let may_block = |tasks, doubtful| {
            let (mut work, mut may_block) = (stream.begin("nothing", PATIENCE).unwrap(), false);
            work.add_tasks(tasks, doubtful);
            let launched = work.launch_anywhere(|launch| {
                may_block = launch.may_block();
                // SAFETY: this is the launch's own closure.
                unsafe { launch.finish() }
            });
            launched.map(|_| may_block).unwrap()
        };
        for _ in 0..2 {
            ascend_sim::inject("aclrtRecordEvent@1=stall").unwrap();
            let told = [(500, 500), (400, 400), (0, 200), (1500, 0)].map(|(a, b)| may_block(a, b));
            assert_eq!(told, [false, false, true, true]);
            ascend_sim::clear_faults();
            stream.synchronize().unwrap();
        }
    });
}

#[test]
fn neighbours_in_foreign_memory_may_be_used_together_and_overlaps_may_not() {
    simulated(|device| {
        let (stream, whole) = (Stream::new(device).unwrap(), device.zeros(DType::U8, &[512]));
        let whole = Arc::new(whole.unwrap());
        let part = |offset| {
            let start = whole.as_ptr().cast_mut().wrapping_add(offset);
            // SAFETY: the bytes are the owner's, and work that would clash is refused.
            unsafe { Tensor::from_raw_parts(start, DType::U8, &[256], Some(device), whole.clone()) }
        };
        for (to, from, is_allowed) in
            [(0, 256, true), (256, 0, true), (0, 255, false), (255, 0, false)]
        {
            let (mut target, mut source) = (part(to).unwrap(), part(from).unwrap());
            source.write_bytes(&[to as u8 ^ 9; 256]).unwrap();
            match stream.copy(&mut target, &source) {
                Ok(_) => assert!(is_allowed && target.to_bytes().unwrap() == [to as u8 ^ 9; 256]),
                Err(error) => assert!(!is_allowed && error.to_string().contains("overlap")),
            }
        }
    });
}

#[test]
fn scratch_memory_is_large_enough_and_is_kept_unless_it_is_large() {
    simulated(|device| {
        let (stream, source) = (Stream::new(device).unwrap(), filled(device, 1));
        for bytes in [256, 1 << 20, 4096, 33 << 20] {
            let mut work = stream.begin("scratch", PATIENCE).unwrap();
            let (scratch, from) = (work.scratch(bytes).unwrap(), work.read(&source).unwrap());
            copies(work, scratch.wrapping_add(bytes - 256), from, 1).unwrap().wait().unwrap();
            device.release_cached_memory();
            assert_eq!(ascend_sim::live().device_buffers, 2);
        }
        assert_eq!(ascend_sim::calls("aclrtMalloc"), 4);
        assert!(ascend_sim::live().device_bytes < 2 << 20);
        assert_eq!(ascend_sim::calls("aclrtCreateEventExWithFlag"), 1);
    });
}

#[test]
fn a_library_is_stopped_once_and_only_if_there_is_work() {
    simulated(|device| {
        for (has_work, can_stop) in [(false, false), (true, true), (true, false)] {
            let stops = Arc::new(AtomicUsize::new(0));
            let counter = Arc::clone(&stops);
            let stream = Stream::new(device).unwrap().stopped_by(move |_| {
                counter.fetch_add(1, Ordering::Relaxed);
                can_stop
            });
            let (source, mut target) = (filled(device, 1), filled(device, 0));
            if has_work {
                ascend_sim::inject("aclrtMemcpyAsync@1=stall").unwrap();
                stream.copy(&mut target, &source).unwrap();
            }
            stream.abort("a test");
            assert!(stream.synchronize().is_err());
            let is_lost = has_work && !can_stop;
            assert_eq!(stops.load(Ordering::Relaxed), usize::from(has_work));
            assert_eq!(stream.last_event().is_abandoned(), is_lost);
            assert_eq!(matches!(target.write_bytes(&[2; 256]), Err(Error::Leaked)), is_lost);
        }
    });
}

#[test]
fn an_abandoned_stream_and_its_memory_are_never_freed() {
    simulated(|device| {
        let stream = Stream::new(device).unwrap().stopped_by(|_| false);
        let mut target = filled(device, 0);
        ascend_sim::inject("aclrtMemcpyAsync=stall").unwrap();
        stream.copy(&mut target, &filled(device, 1)).unwrap();
        stream.abort("a test");
        assert!(matches!(target.write_bytes(&[2; 256]), Err(Error::Leaked)));
        drop((stream, target));
        device.release_cached_memory();
        let live = ascend_sim::live();
        assert_eq!((live.streams, live.events, live.device_buffers), (1, 1, 2));
    });
}

#[test]
fn a_librarys_check_fails_work_that_has_ended_behind_a_busy_stream() {
    simulated(|device| {
        let stream = Stream::for_library(device, || Err("a link is down".to_owned()));
        let (stream, source) = (stream.unwrap(), filled(device, 1));
        let [mut first, mut second] = [0, 0].map(|byte| filled(device, byte));
        ascend_sim::inject("aclrtMemcpyAsync@2=stall").unwrap();
        // Begun first, since beginning looks at the stream while it still has only one piece.
        let mut later = stream.begin("later", PATIENCE).unwrap();
        let early = stream.copy(&mut first, &source).unwrap();
        let (to, from) = (later.write(&mut second).unwrap(), later.read(&source).unwrap());
        copies(later, to, from, 1).unwrap();
        assert!(matches!(early.wait(), Err(Error::Aborted(reason)) if reason == "a link is down"));
        assert!(matches!(first.to_bytes(), Err(Error::Undefined)));
    });
}

#[test]
fn work_that_misses_its_deadline_fails_and_so_does_work_that_waits_for_it() {
    simulated(|device| {
        let [stream, other] = [(); 2].map(|()| Stream::new(device).unwrap());
        let [source, mut middle, mut end] = [1, 0, 0].map(|byte| filled(device, byte));
        ascend_sim::inject("aclrtMemcpyAsync@1=stall").unwrap();
        repeat(&stream, (&mut middle, &source), 1, 10 * SHORT).unwrap();
        let late = other.copy(&mut end, &middle).unwrap().wait_timeout(PATIENCE);
        assert!(matches!(late, Err(Error::TimedOut { operation: "repeat", .. })));
        assert!(matches!(end.to_bytes(), Err(Error::Undefined)));
    });
}

#[test]
fn a_reader_waits_for_the_last_of_a_streams_writes() {
    simulated(|device| {
        let [stream, other] = [(); 2].map(|()| Stream::new(device).unwrap());
        let [one, two, mut middle, mut end] = [1, 2, 0, 0].map(|byte| filled(device, byte));
        ascend_sim::inject("aclrtMemcpyAsync@1=stall").unwrap();
        stream.copy(&mut middle, &one).unwrap();
        stream.copy(&mut middle, &two).unwrap();
        other.copy(&mut end, &middle).unwrap();
        // This must not wait on the host.
        other.wait_for(&stream.last_event()).unwrap();
        ascend_sim::clear_faults();
        assert_eq!(end.to_bytes().unwrap(), [2; 256]);
    });
}

#[test]
fn work_that_ran_on_a_failed_result_fails_too() {
    simulated(|device| {
        let [stream, other] = [(); 2].map(|()| Stream::new(device).unwrap());
        let [source, mut middle, mut end] = [1, 0, 0].map(|byte| filled(device, byte));
        ascend_sim::inject("aclrtMemcpyAsync@1=fail,aclrtRecordEvent@1=stall").unwrap();
        stream.copy(&mut middle, &source).unwrap();
        let later = other.copy(&mut end, &middle).unwrap();
        run_unobserved(device, &later);
        assert!(matches!(later.wait(), Err(Error::Acl { code: 507_013, .. })));
        assert!(matches!(end.to_bytes(), Err(Error::Undefined)));
    });
}

#[test]
fn a_dropped_submission_lets_go_of_its_tensors() {
    simulated(|device| {
        let (stream, source) = (Stream::new(device).unwrap(), filled(device, 1));
        stream.begin("nothing", PATIENCE).unwrap().read(&source).unwrap();
        drop(source);
        device.release_cached_memory();
        assert_eq!(ascend_sim::live().device_buffers, 0);
    });
}
