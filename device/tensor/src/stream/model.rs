//! Checks the proof in [`queue`](super::queue) with a model checker.
//!
//! The code under test is the real one, on a [small model of ACL](acl) in which the checker decides
//! when the device takes each step. Whenever memory is freed, or given to the host, the model says
//! whether any task could still touch it.

mod acl;

use std::sync::Arc;
use std::time::Duration;

use testkit::model::{check, thread};

use self::acl::{Cell, Task, with_device, world};
use crate::{Error, Event, Result, Stream, Tensor};

/// Never reached, since a model has no clock.
const TIMEOUT: Duration = Duration::from_secs(3600);

/// Queues `task`, which writes `target` and reads `source`.
fn queue(
    stream: &Stream,
    target: &mut Tensor,
    source: Option<&Tensor>,
    task: Task,
) -> Result<Event> {
    let mut work = stream.begin("model", TIMEOUT)?;
    work.write(target)?;
    source.map(|source| work.read(source)).transpose()?;
    work.launch(|raw| {
        world(|world| world.push(raw, task));
        Ok(())
    })
}

/// What the host reads, or `None` if it is refused.
fn read(tensor: &Tensor, cell: Cell) -> Option<u8> {
    tensor.ptr_for_reading().ok()?;
    Some(world(|world| world.read(cell)))
}

fn abort_at_any_time(stream: &Arc<Stream>) -> thread::JoinHandle<()> {
    let stream = Arc::clone(stream);
    thread::spawn(move || stream.abort("a test"))
}

#[test]
fn memory_is_idle_when_it_is_read_or_freed_while_streams_are_aborted() {
    check(|| {
        with_device(|device| {
            let [first, second] = [(); 2].map(|()| Arc::new(Stream::new(device).unwrap()));
            let [(mut middle, from), (mut end, to)] = [(); 2].map(|()| acl::tensor(device));
            let aborter = abort_at_any_time(&first);
            let written = queue(&first, &mut middle, None, Task::Write(from, 7));
            let copied = queue(&second, &mut end, Some(&middle), Task::Copy { from, to });
            drop((middle, second));
            if let (Ok(written), Ok(copied)) = (written, copied) {
                let arrived = read(&end, to);
                assert_eq!(arrived, copied.wait().is_ok().then_some(7));
                assert!(arrived.is_none() || written.wait().is_ok());
            }
            aborter.join().unwrap();
        });
    });
}

#[test]
fn a_failure_that_acl_reports_once_reaches_every_thread() {
    check(|| {
        with_device(|device| {
            let (stream, (mut target, cell)) = (Stream::new(device).unwrap(), acl::tensor(device));
            let event = queue(&stream, &mut target, None, Task::Fail).unwrap();
            let watch = |event: Event| thread::spawn(move || event.wait());
            let watchers = [event.clone(), event].map(watch);
            assert_eq!(read(&target, cell), None);
            for watcher in watchers {
                assert!(matches!(watcher.join().unwrap(), Err(Error::Acl { .. })));
            }
        });
    });
}

#[test]
fn failed_work_is_never_done_whatever_is_queued_around_it() {
    check(|| {
        with_device(|device| {
            let stream = Stream::new(device).unwrap();
            let [(mut early, one), (mut failed, two), (mut late, three)] =
                [(); 3].map(|()| acl::tensor(device));
            queue(&stream, &mut early, None, Task::Write(one, 1)).unwrap();
            queue(&stream, &mut failed, None, Task::Fail).unwrap();
            let reader = thread::spawn(move || read(&failed, two));
            let _ = queue(&stream, &mut late, None, Task::Write(three, 3));
            assert_eq!((read(&early, one), reader.join().unwrap()), (Some(1), None));
        });
    });
}

#[test]
fn no_thread_synchronises_a_stream_that_another_is_launching_into() {
    check(|| {
        with_device(|device| {
            let stream = Stream::new(device).unwrap();
            let [(mut early, cell), (mut late, other)] = [(); 2].map(|()| acl::tensor(device));
            queue(&stream, &mut early, None, Task::Write(cell, 1)).unwrap();
            let reader = thread::spawn(move || read(&early, cell));
            queue(&stream, &mut late, None, Task::Write(other, 2)).unwrap();
            assert_eq!((reader.join().unwrap(), read(&late, other)), (Some(1), Some(2)));
        });
    });
}

/// A library's work goes on beside the stream until the library is stopped, which may fail.
fn poison_a_library(can_stop: bool) {
    with_device(|device| {
        let stop = move |abort: &dyn Fn()| {
            abort();
            world(|world| world.is_library_stopped = can_stop);
            can_stop
        };
        let stream = Arc::new(Stream::new(device).unwrap().stopped_by(stop));
        let [(mut first, one), (mut second, two)] = [(); 2].map(|()| acl::tensor(device));
        let work = queue(&stream, &mut first, None, Task::Post(one)).unwrap();
        let aborter = abort_at_any_time(&stream);
        let writer = thread::spawn(move || match first.ptr_for_writing() {
            Ok(_) => world(|world| assert!(can_stop && world.is_idle(one))),
            Err(error) => assert!(!can_stop && matches!(error, Error::Leaked)),
        });
        // The owner of foreign memory reuses it as soon as it is told of the failure.
        let told = move |cell| assert!(!can_stop || world(|world| world.is_idle(cell)));
        let watcher = thread::spawn(move || work.wait().map_err(|_| told(one)).unwrap_err());
        let later = queue(&stream, &mut second, None, Task::Post(two));
        later.and_then(|later| later.wait()).unwrap_err();
        [one, two].into_iter().for_each(told);
        [aborter, writer, watcher].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn nobody_hears_of_a_failure_before_the_library_is_stopped() {
    check(|| poison_a_library(true));
}

#[test]
fn the_memory_of_a_library_that_cannot_be_stopped_is_never_reused() {
    check(|| poison_a_library(false));
}
