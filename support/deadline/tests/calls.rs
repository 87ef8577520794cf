//! Calls that return, block and panic.

use std::sync::mpsc;
use std::thread::{self, Builder};
use std::time::Duration;

use deadline::{Background, Call, Error, Pool};

const SHORT: Duration = Duration::from_millis(5);
const LONG: Duration = Duration::from_secs(60);

#[test]
fn a_call_that_timed_out_can_be_waited_for_again() {
    let (release, released) = mpsc::channel();
    let mut call = Call::start(Builder::new(), move || released.recv()).unwrap();
    assert!(matches!(call.wait_and_join(SHORT), Err(Error::TimedOut)));
    release.send(7).unwrap();
    assert_eq!(call.wait_and_join(Duration::MAX).unwrap(), Ok(7));
}

#[test]
fn an_abandoned_call_runs_on_and_its_result_is_dropped() {
    let ((release, released), (result, dropped)) = (mpsc::channel(), mpsc::channel());
    let job = move || {
        result.send(released.recv()).unwrap();
        result
    };
    assert!(matches!(deadline::run("blocked", SHORT, job), Err(Error::TimedOut)));
    release.send(7).unwrap();
    assert_eq!(dropped.recv_timeout(LONG), Ok(Ok(7)));
    assert_eq!(dropped.recv_timeout(LONG), Err(mpsc::RecvTimeoutError::Disconnected));
}

#[test]
fn a_panic_is_not_taken_for_a_timeout() {
    assert!(matches!(deadline::run("panics", LONG, || panic!("no")), Err(Error::Panicked)));
}

#[test]
fn a_pool_reuses_a_thread_until_its_call_is_abandoned() {
    let pool = Pool::new("pooled");
    let thread_id = || {
        pool.run(deadline::after(Duration::MAX), || thread::current().id(), LONG, || ()).unwrap()
    };
    let first = thread_id();
    assert_eq!(thread_id(), first);

    let (_release, released) = mpsc::channel::<()>();
    let blocked = pool.run(deadline::after(SHORT), move || released.recv(), LONG, || ());
    assert!(matches!(blocked, Err(Error::TimedOut)));
    assert_ne!(thread_id(), first);
}

#[test]
fn the_caller_of_a_pool_works_while_it_waits() {
    let (release, released) = mpsc::channel();
    let (job, meanwhile) = (move || released.recv(), || _ = release.send(7));
    let result = Pool::new("pooled").run(deadline::after(LONG), job, SHORT, meanwhile);
    assert_eq!(result.unwrap(), Ok(7));
}

#[test]
fn an_interrupt_abandons_a_pools_call_and_only_inside_its_scope() {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    static IS_WANTED: AtomicBool = AtomicBool::new(false);
    let (pool, (_release, released)) = (Pool::new("pool"), mpsc::channel::<()>());
    let blocked = || {
        let meanwhile = || IS_WANTED.store(true, Relaxed);
        pool.run(deadline::after(LONG), move || released.recv(), SHORT, meanwhile)
    };
    let outcome = deadline::interrupt::allow(|| IS_WANTED.load(Relaxed), blocked);
    assert!(matches!(outcome, Err(Error::Interrupted)));
    assert_eq!(pool.run(deadline::after(LONG), || 7, SHORT, || ()).unwrap(), 7);
}

#[test]
fn a_background_job_is_stopped_and_awaited() {
    let job = Background::start("finished", |stop| stop.comes_within(LONG)).unwrap();
    assert_eq!(job.finish(), Some(true));

    let (tell, told) = mpsc::channel();
    drop(Background::start("dropped", move |stop| tell.send(stop.comes_within(LONG))).unwrap());
    assert_eq!(told.try_recv(), Ok(true));
}

#[test]
fn a_stuck_background_job_can_be_abandoned() {
    let (release, released) = mpsc::channel();
    let job = Background::start("stuck", move |_| released.recv_timeout(LONG)).unwrap();
    drop(job.abandoned_after(SHORT));
    release.send(()).unwrap();
}
