//! Each failure is its own error, and comes in time.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use testkit::{Process, freeze, kill, thaw, wait_until};
use yr_transport::{Client, ClientOptions, ErrorKind, Format, Handle, PutOptions, WorkerOptions};

use crate::peer::{Order, Peer, connect_to};
use crate::support::*;

#[test]
fn a_full_store_says_so_and_keeps_nothing_of_the_failed_put() {
    let worker = worker(128);
    let client = hasty(&worker);
    let kept = client.put(&patterns(1, 1, 20 * MIB)).unwrap();
    let too_much = patterns(2, 3, 40 * MIB);
    thread::scope(|scope| {
        for format in [Format::Packed, Format::Upstream] {
            let put = |options| client.put_with(&too_much, &options);
            scope.spawn(move || {
                assert_fails(put(PutOptions::new().format(format)), ErrorKind::StoreFull, "is full")
            });
        }
    });

    assert_eq!(client.stats().objects_owned, 1);
    assert_same(client.get(kept.handle()).unwrap().as_slice(), &patterns(1, 1, 20 * MIB));
    kept.release().unwrap();
    wait_until("the whole store is free", || fill_store(&client, 112).is_ok());
}

#[test]
fn a_dead_worker_fails_every_call() {
    let worker = worker(64);
    let (client, tensors, address) = (hasty(&worker), patterns(1, 1, MIB), worker.address());
    let owner = client.put(&tensors).unwrap();
    let handle = owner.handle().clone();
    drop(worker);

    let unavailable =
        |result| assert_fails(result, ErrorKind::WorkerUnavailable, &address.to_string());
    thread::scope(|scope| {
        scope.spawn(|| unavailable(client.put(&tensors).map(drop)));
        scope.spawn(|| unavailable(client.get(&handle).map(drop)));
        scope.spawn(|| unavailable(client.health_check()));
        unavailable(owner.release());
    });
}

#[test]
fn a_dead_workers_client_leaves_the_connecting_thread_idle() {
    if testkit::role().is_none() {
        return assert_passes(this_test());
    }
    let worker = worker(64);
    let client = hasty(&worker);
    drop(worker);
    assert_fails(client.health_check(), ErrorKind::WorkerUnavailable, "dead");

    let threads = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let is_it = |task: &PathBuf| {
        fs::read_to_string(task.join("comm")).is_ok_and(|name| name.starts_with("ZmqHandleConn"))
    };
    let thread = Vec::from_iter(threads.filter(is_it)).pop().unwrap();
    let user_ticks = || -> u64 {
        let stat = fs::read_to_string(thread.join("stat")).unwrap();
        stat.split(' ').nth(13).unwrap().parse().unwrap()
    };
    wait_until("it rests for longer than it waits for an answer", || {
        let before = user_ticks();
        thread::sleep(Duration::from_secs(2));
        user_ticks() - before < 5
    });
}

#[test]
fn a_frozen_worker_misses_the_deadline_and_then_the_timeout() {
    let worker = worker(64);
    let (client, pid) = (hasty(&worker), worker.stats().pid.unwrap());
    // A smaller one would be copied with no request.
    let owner = client.put(&patterns(1, 1, 2 * MIB)).unwrap();
    freeze(pid);
    let soon = || client.with_deadline(Instant::now() + Duration::from_millis(200));
    assert_fails(soon().get(owner.handle()), ErrorKind::TimedOut, "deadline");
    // This one needs no buffer from the worker, so it is abandoned while it publishes.
    assert_fails(soon().put(&patterns(2, 1, 400_000)), ErrorKind::TimedOut, "publishing");
    assert_fails(client.get(owner.handle()), ErrorKind::WorkerUnavailable, "frozen");

    thaw(pid);
    assert_same(client.get(owner.handle()).unwrap().as_slice(), &patterns(1, 1, 2 * MIB));
    wait_until("the abandoned put is undone", || client.stats().objects_owned == 1);
}

#[test]
fn a_worker_killed_mid_transfer_gives_errors_or_right_bytes_and_comes_back() {
    let worker = worker(256);
    let (client, tensors) = (hasty(&worker), patterns(1, 8, MIB));
    let lost = client.put(&tensors).unwrap();
    let cycle = || {
        let owner = client.put(&tensors)?;
        assert_same(client.get(owner.handle())?.as_slice(), &tensors);
        owner.release()
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            wait_until("transfers are under way", || client.stats().gets > 3);
            kill(worker.stats().pid.unwrap());
        });
        while worker.stats().restarts == 0 {
            if let Err(error) = cycle() {
                let expected = [ErrorKind::WorkerUnavailable, ErrorKind::Expired];
                assert!(expected.contains(&error.kind()), "{error:?}");
            }
        }
    });
    wait_for_restart(&worker, 1);
    wait_until("the client has registered again", || cycle().is_ok());
    assert_fails(client.get(lost.handle()), ErrorKind::Expired, "worker died");
}

#[test]
fn a_request_that_dies_with_its_worker_is_not_taken_for_a_full_store() {
    let worker = worker(64);
    let (client, pid) = (hasty(&worker), worker.stats().pid.unwrap());
    fill_store(&client, 8).unwrap();
    let requests = client.stats().requests;
    freeze(pid);
    thread::scope(|scope| {
        let put = scope.spawn(|| fill_store(&client, 8));
        wait_until("the request is sent", || client.stats().requests > requests);
        kill(pid);
        if let Err(error) = put.join().unwrap() {
            assert_eq!(error.kind(), ErrorKind::WorkerUnavailable, "{error}");
        }
    });
    wait_for_restart(&worker, 1);
    wait_until("the client has registered again", || fill_store(&client, 8).is_ok());
}

#[test]
fn a_wrong_address_fails_with_upstreams_words() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let options = ClientOptions::new(silent.local_addr().unwrap()).timeout(Duration::ZERO);
    let words = "Failed to initialize YuanRong Datasystem client";
    assert_fails(options.connect(), ErrorKind::WorkerUnavailable, words);
    let (closed, _reserved) = closed_port(&silent);
    assert_fails(Client::connect(closed), ErrorKind::WorkerUnavailable, "refused");
    assert_fails(Client::connect("no port"), ErrorKind::WorkerUnavailable, "no port");
}

#[test]
fn a_wrong_environment_names_its_variable() {
    let empty = tempfile::tempdir().unwrap();
    for (variable, value, words) in [
        ("YR_DS_WORKER_HOST", "", "YuanRong datasystem worker env not set"),
        ("YR_DS_WORKER_PORT", "70000", "YR_DS_WORKER_PORT is \"70000\""),
        (
            "RAY_ASCEND_DATASYSTEM_DIR",
            empty.path().to_str().unwrap(),
            "Missing optional dependency 'datasystem'",
        ),
    ] {
        let mut command = connect_to(Peer::command(), SHARED.address());
        command.env(variable, value);
        let error = Peer(Process::spawn(command)).ask(Order::Release).unwrap_err();
        assert!(error.starts_with("Setup") && error.contains(words), "{error}");
    }
}

#[test]
fn a_worker_with_keys_serves_only_those_who_have_them() {
    let keys = ["--system_access_key=visitor", "--system_secret_key=open-sesame"];
    let worker = WorkerOptions::new().size_mb(64).arguments(keys).start().unwrap();
    let options = patient(&worker).access_keys("visitor", "open-sesame");
    let client = options.connect().unwrap();
    let owner = client.put(&patterns(1, 1, MIB)).unwrap();
    assert_same(client.get(owner.handle()).unwrap().as_slice(), &patterns(1, 1, MIB));
    assert!(!format!("{options:?} {client:?} {owner:?} {worker:?}").contains("sesame"));

    assert_fails(patient(&worker).connect(), ErrorKind::NotAuthorized, "keys");
    assert_fails(
        options.access_keys("visitor", "wrong").connect(),
        ErrorKind::NotAuthorized,
        "keys",
    );
}

#[test]
fn a_worker_that_encrypts_serves_only_those_with_its_curve_keys() {
    // The sample keys of ZeroMQ's manual.
    let [client_public, client_private, public, private] = [
        "Yne@$w-vo<fVvi]a<NY6T1ed:M$fCG*[IaLV{hID",
        "D:)Q[IlAW!ahhC2ac:9*A}h:p?([4%wOTJ%JR%cs",
        "rq:rM>}U?@Lns47E1%kR.o@n%FcmmsL/@{H8]yf7",
        "JTKVSB%%)wK0E.X)V>+}o?pNmC{O&4W4b!Ni{Lh6",
    ];
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("worker_authorized_clients")).unwrap();
    for (file, key) in [
        ("worker.key", public),
        ("worker.key_secret", private),
        ("worker_authorized_clients/worker.key", public),
        ("worker_authorized_clients/client.key", client_public),
    ] {
        fs::write(folder.path().join(file), key).unwrap();
    }
    let flags = ["--enable_curve_zmq", &format!("--curve_key_dir={}", folder.path().display())];
    let worker = WorkerOptions::new().size_mb(64).arguments(flags).start().unwrap();
    let client =
        patient(&worker).curve_keys(client_public, client_private, public).connect().unwrap();
    let owner = client.put(&patterns(1, 1, MIB)).unwrap();
    assert_same(client.get(owner.handle()).unwrap().as_slice(), &patterns(1, 1, MIB));
    assert!(ClientOptions::new(worker.address()).timeout(TIMEOUT).connect().is_err());
}

#[test]
fn a_handle_to_something_else_is_an_error() {
    let client = client();
    let owner = client.put_with(&patterns(1, 1, 9), &stored()).unwrap();
    let id = serde_json::to_value(owner.handle()).unwrap()["id"].as_str().unwrap().to_owned();
    let get = |json| client.get(&serde_json::from_value::<Handle>(json).unwrap());

    let as_upstream = serde_json::json!({ "keys": [format!("ra-{id}-0")] });
    assert_fails(get(as_upstream), ErrorKind::Malformed, "upstream's layout");
    let too_many = serde_json::json!({ "version": 1, "id": id, "segments": 65536 });
    assert_fails(get(too_many), ErrorKind::Expired, "not in the store");
    let bad_key = serde_json::json!({ "keys": ["no spaces.or/slashes"] });
    assert_fails(get(bad_key), ErrorKind::InvalidInput, "Check the handle");
}

#[test]
fn programs_can_be_started_while_another_thread_connects() {
    if testkit::role().is_none() {
        for _ in 0..5 {
            assert!(Process::spawn(connect_to(this_test(), SHARED.address())).finish().success());
        }
        return;
    }
    let connecting = thread::spawn(patient_from_env);
    while !connecting.is_finished() {
        // With a PATH of its own, the program is started by `fork`.
        assert!(Command::new("true").env("PATH", "/usr/bin:/bin").status().unwrap().success());
    }
    connecting.join().unwrap().health_check().unwrap();
}

#[test]
fn exit_and_fork_do_not_crash_the_process() {
    let mut peer = Peer::start(SHARED.address());
    let handle = peer.put((1, 1, MIB));
    peer.ask(Order::Fork).unwrap();
    peer.get(&handle, (1, 1, MIB)).unwrap();

    for _ in 0..10 {
        let mut peer = Peer::start(SHARED.address());
        peer.ask(Order::ExitMidCall).unwrap();
        assert_eq!(peer.0.finish().code(), Some(7));
    }
}

#[test]
fn a_small_value_that_finds_no_room_is_not_taken_for_a_lost_host() {
    let worker = worker(8);
    let client = hasty(&worker);
    let set = |number| client.values().set(&format!("v{number}"), "1".repeat(400_000), None);
    let error = (0..100).try_for_each(set).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::StoreFull, "{error}");
}
