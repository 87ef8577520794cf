use std::ffi::{c_char, c_int};
use std::path::PathBuf;
use std::sync::Mutex;
use std::thread::{self, JoinHandle};
use std::{env, fs, iter};

use ray_actor::{ActorState, Context, ErrorKind, remote};
use testkit::wait_until;

use crate::support::{Counter, Gate, ray};

#[test]
fn an_actor_ends_with_its_handle_once_its_calls_have_run() {
    let counter = Counter::remote(3).spawn(ray()).unwrap();
    let (gate, running) = Gate::block(&counter);
    let (id, queued) = (counter.id(), counter.add(1));
    let state = || ray().actor_status(id).unwrap().state;
    drop(counter);
    assert_eq!(state(), ActorState::Alive);
    gate.open();
    running.get().unwrap();
    assert_eq!(queued.get().unwrap(), 4);
    wait_until("the actor's end", || state() == ActorState::Dead);
}

#[test]
fn a_killed_actor_fails_its_running_call_and_stays_dead() {
    let counter = Counter::remote(0).max_restarts(3).spawn(ray()).unwrap();
    let (_gate, running) = Gate::block(&counter);
    counter.kill().unwrap();
    assert_eq!(running.get().unwrap_err().kind(), ErrorKind::ActorDied);
    wait_until("the actor's end", || counter.status().unwrap().state == ActorState::Dead);
}

type Constructor = extern "C" fn(c_int, *const *const c_char);

static CONSTRUCTED: Mutex<Vec<(String, usize)>> = Mutex::new(Vec::new());

// SAFETY: glibc gives the section's functions these arguments.
#[unsafe(link_section = ".init_array")]
#[used]
static EARLY: Constructor = early;

// SAFETY: as above. LLD puts this priority after every plain entry, such as the workers' hook.
#[unsafe(link_section = ".init_array.70000")]
#[used]
static LATE: Constructor = late;

extern "C" fn early(count: c_int, _: *const *const c_char) {
    CONSTRUCTED.lock().unwrap().push(("early".into(), count as usize));
}

extern "C" fn late(_: c_int, words: *const *const c_char) {
    // SAFETY: the arguments end in a null.
    let count = (0..).take_while(|&index| unsafe { !(*words.add(index)).is_null() }).count();
    CONSTRUCTED.lock().unwrap().push(("late".into(), count));
}

#[remote]
fn constructed() -> (Vec<(String, usize)>, usize) {
    (CONSTRUCTED.lock().unwrap().clone(), env::args_os().count())
}

#[test]
fn each_static_constructor_runs_once_in_a_driver_and_in_an_actor() {
    let counter = Counter::remote(0).spawn(ray()).unwrap();
    for (mut ran, count) in [constructed(), constructed::remote().run_in(&counter).get().unwrap()] {
        ran.sort();
        assert_eq!(ran, [("early".into(), count), ("late".into(), count)]);
    }
}

/// Calls Ray from another thread until that fails, and writes the error's kind at the exit.
#[remote]
fn call_until_the_end(report: PathBuf) {
    static CALLER: Mutex<Option<JoinHandle<(PathBuf, ErrorKind)>>> = Mutex::new(None);
    extern "C" fn join() {
        let (report, kind) = CALLER.lock().unwrap().take().unwrap().join().unwrap();
        fs::write(report, format!("{kind:?}")).unwrap();
    }
    let context = Context::current().unwrap();
    *CALLER.lock().unwrap() = Some(thread::spawn(move || {
        let error = iter::repeat_with(|| context.accelerator_ids("NPU")).find_map(Result::err);
        (report, error.unwrap().kind())
    }));
    // SAFETY: the handler is a function of this program.
    unsafe { libc::atexit(join) };
}

#[test]
fn an_actor_that_ends_refuses_its_other_threads_calls() {
    let folder = tempfile::tempdir().unwrap();
    // One thread may happen not to run while its worker is freed.
    for report in ["a", "b", "c", "d"].map(|name| folder.path().join(name)) {
        let counter = Counter::remote(0).spawn(ray()).unwrap();
        call_until_the_end::remote(&report).run_in(&counter).get().unwrap();
        drop(counter);
        wait_until("the refusal", || fs::read(&report).is_ok_and(|kind| kind == b"Connection"));
    }
}
