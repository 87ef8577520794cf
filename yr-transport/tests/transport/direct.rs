//! NPU tensors that go from device to device by HCCL, through the datasystem's own plugin on the
//! simulator.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;
use std::{fs, thread};

use ascend_sim::{calls, live};
use ascend_sim_cdylib::{Installed, Layout, Toolkit};
use testkit::{Host, Process, two_hosts, wait_until, with_npu_files};
use yr_transport::{Client, ClientOptions, ErrorKind, PutOptions, Worker, WorkerOptions};

use crate::peer::{Order, Peer, connect_to};
use crate::staged::{npu, upload};
use crate::support::*;

/// The plugin's own messages on each new link.
const GREETING: u64 = 1;

/// So that readers on the sender's host use HCCL too, as with an older CANN.
const NO_IPC: &str = "aclrtIpcMemGetExportKey=missing";

static CANN: LazyLock<Installed> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("transport-cann");
    Toolkit::new(Layout::Split).install(folder).unwrap()
});

/// Gives `command` four simulated NPUs that the plugin can reach, and a file for their misuse.
fn with_plugin(mut command: Command, misuse: &Path) -> Command {
    command.env("RAY_ASCEND_SIM_FAULTS", NO_IPC);
    command.envs(CANN.variables()).env("RAY_ASCEND_SIM", "4").env("RAY_ASCEND_SIM_LOG", misuse);
    with_npu_files(&command, 4)
}

/// Runs `body` in a process of its own. The peers that it starts have the same devices.
fn on_plugin(body: impl FnOnce(&Client)) {
    if testkit::role().is_some() {
        return body(&patient_from_env());
    }
    let misuse = tempfile::NamedTempFile::new().unwrap();
    assert_passes(with_plugin(connect_to(this_test(), SHARED.address()), misuse.path()));
    assert_eq!(fs::read_to_string(misuse).unwrap(), "");
}

fn peer() -> Peer {
    Peer(Process::spawn(Peer::command()))
}

fn patient_peer() -> Peer {
    Peer(Process::spawn(Peer::patient_command()))
}

fn hasty_from_env() -> Client {
    ClientOptions::from_env().unwrap().timeout(TIMEOUT).connect().unwrap()
}

fn communicator(device: u32, timeout: Duration) -> hccl::Result<Vec<hccl::Communicator>> {
    hccl::Communicator::for_devices(&[npu(device)], &hccl::Options::new().timeout(timeout))
}

fn wait_until_device_is_empty() {
    wait_until("the snapshot is freed", || {
        npu(0).release_cached_memory();
        live().device_bytes < MIB as u64
    });
}

#[test]
#[ignore = "slow"]
fn the_headline_workload_takes_a_handful_of_calls() {
    on_plugin(|client| {
        let (mut sender, contents) = (patient_peer(), (1, 9216, 32 << 10));
        let handle = sender.ask(Order::PutFromNpu(2, contents)).unwrap().unwrap();
        let received = client.get_on(&handle, npu(3)).unwrap();
        assert_same(received.as_slice(), &patterns(1, 9216, 32 << 10));
        let stats = client.stats();
        assert_eq!(
            (stats.direct_gets, calls("HcclRecv"), calls("aclrtMallocHost")),
            (1, GREETING + 5, 0)
        );
        assert!(stats.requests <= 5, "{stats:?}");
        assert!(sender.0.finish().success());

        let start = std::time::Instant::now();
        let _owner = client.put(received.iter()).unwrap();
        let requests = client.stats().requests - stats.requests;
        // From the moment of its offer, a sender also looks for staging requests, every 10 ms.
        let most_looks = start.elapsed().as_millis() as u64 / 10;
        assert!(requests <= 5 + most_looks, "{requests} requests");
    });
}

#[test]
#[ignore = "slow"]
fn a_link_that_fails_its_trial_leaves_objects_to_the_host() {
    on_plugin(|client| {
        sdk_loader::set_variable("RAY_ASCEND_SIM_QUIRKS", "garbled-recv");
        let (mut sender, _) = (patient_peer(), testkit::warnings());
        for seed in 0..2 {
            let handle = sender.ask(Order::PutFromNpu(0, (seed, 2, MIB))).unwrap().unwrap();
            assert_same(
                client.get_on(&handle, npu(1)).unwrap().as_slice(),
                &patterns(seed, 2, MIB),
            );
        }
        assert_eq!((client.stats().direct_gets, calls("HcclRecv")), (0, GREETING + 1));
        let [line] = &testkit::warnings()[..] else { panic!("{:?}", testkit::warnings()) };
        assert!(line.contains("HCCL for objects") && line.contains("wrong bytes"), "{line}");
    });
}

#[test]
#[ignore = "slow"]
fn tensors_arrive_when_cann_is_not_on_the_loaders_path() {
    if testkit::role().is_none() {
        let (test, misuse) =
            (connect_to(this_test(), SHARED.address()), tempfile::NamedTempFile::new().unwrap());
        let mut test = with_plugin(test, misuse.path());
        test.env_remove("LD_LIBRARY_PATH");
        return assert_passes(test);
    }
    let mut sender = peer();
    let handle = sender.ask(Order::PutFromNpu(0, (7, 2, 3 * MIB))).unwrap().unwrap();
    let received = patient_from_env().get_on(&handle, npu(1)).unwrap();
    assert_same(received.as_slice(), &patterns(7, 2, 3 * MIB));
}

#[test]
#[ignore = "slow"]
fn every_reader_gets_the_snapshot_whatever_the_sender_and_other_readers_write() {
    on_plugin(|client| {
        let contents = (2, 3, 30 * MIB + 1);
        let mut tensors = upload(npu(0), &patterns(2, 3, 30 * MIB + 1));
        let owner = client.put(&tensors).unwrap();
        tensors[1].write_bytes(&vec![0; 30 * MIB + 1]).unwrap();

        let mut readers = [(); 3].map(|()| patient_peer());
        thread::scope(|scope| {
            for (device, reader) in (1..).zip(&mut readers) {
                let order = || Order::GetDirect(device, owner.handle().clone(), contents);
                let orders = [order(), order()];
                scope.spawn(|| orders.map(|order| reader.ask(order).unwrap()));
            }
        });
        assert_eq!((calls("HcclSend"), calls("aclrtMallocHost")), (3 * (GREETING + 4), 0));

        let handle = owner.handle().clone();
        drop(tensors);
        owner.release().unwrap();
        let late = readers[0].ask(Order::GetDirect(1, handle, contents));
        assert!(late.unwrap_err().starts_with("Expired"));
        wait_until_device_is_empty();
    });
}

#[test]
#[ignore = "slow"]
fn an_object_is_fetched_again_after_its_sender_was_late_to_see_sends_end() {
    on_plugin(|client| {
        let contents = (2, 6, 33 * MIB);
        let owner = client.put(&upload(npu(0), &patterns(2, 6, 33 * MIB))).unwrap();
        let [mut first, mut second] = [(); 2].map(|()| peer());
        let get_on = |device| Order::GetDirect(device, owner.handle().clone(), contents);

        let events = live().events;
        // The datasystem's first event comes after those of our greeting and our first send.
        ascend_sim::inject("aclrtRecordEvent@3=stall").unwrap();
        first.ask(get_on(1)).unwrap();
        second.ask(get_on(2)).unwrap();
        // Each of the two links keeps one event of ours.
        assert!(live().events > events + 2);
        ascend_sim::clear_faults();
        wait_until("the sender has seen its sends end", || live().events == events + 2);

        first.ask(get_on(1)).unwrap();
        owner.release().unwrap();
        wait_until_device_is_empty();
    });
}

#[test]
#[ignore = "slow"]
fn some_tensors_come_directly_into_the_callers_own() {
    on_plugin(|client| {
        let (mut sender, expected) = (peer(), patterns(3, 4, 40 * MIB));
        let handle = sender.ask(Order::PutFromNpu(0, (3, 4, 40 * MIB))).unwrap().unwrap();
        let mut targets = upload(npu(1), &patterns(0, 2, 40 * MIB));
        client.get_into(&handle, ["3", "1"].into_iter().zip(&mut targets)).unwrap();
        assert_same(&targets, [&expected[3], &expected[1]]);
        assert_eq!((client.stats().direct_gets, calls("HcclRecv")), (1, GREETING + 2));
        assert_fails(client.get_into(&handle, &mut targets), ErrorKind::InvalidInput, "has 4");
    });
}

#[test]
#[ignore = "slow"]
fn a_reader_that_the_direct_route_cannot_serve_has_the_sender_stage() {
    on_plugin(|client| {
        let (mut sender, expected) = (peer(), patterns(4, 3, 3 * MIB));
        let mut put = || sender.ask(Order::PutFromNpu(0, (4, 3, 3 * MIB))).unwrap().unwrap();
        let (for_cpu, for_same_device, for_communicator) = (put(), put(), put());
        assert!(client.contains(&for_cpu).unwrap());

        assert_same(client.get(&for_cpu).unwrap().as_slice(), &expected);
        assert_same(client.get_on(&for_cpu, npu(1)).unwrap().as_slice(), &expected);
        assert_same(client.get_on(&for_same_device, npu(0)).unwrap().as_slice(), &expected);
        let _communicator = cann::HcclReservation::new(1);
        assert_same(client.get_on(&for_communicator, npu(1)).unwrap().as_slice(), &expected);
        assert_eq!((client.stats().direct_gets, calls("Hccl*")), (0, 0));

        sender.ask(Order::Release).unwrap();
        assert_fails(client.get(&for_cpu), ErrorKind::Expired, "was released");
    });
}

#[test]
#[ignore = "slow"]
fn a_sender_stages_for_a_communicator_a_time_to_live_or_when_told() {
    on_plugin(|client| {
        let expected = patterns(5, 2, 3 * MIB);
        let put = |options| client.put_with(&upload(npu(0), &expected), &options).unwrap();
        let is_staged = || client.stats().bytes_owned > 6 * MIB as u64;

        let early = put(PutOptions::new());
        assert!(!is_staged());
        let communicator = cann::HcclReservation::new(0);
        wait_until_device_is_empty();
        assert!(is_staged());
        assert_same(client.get_on(early.handle(), npu(1)).unwrap().as_slice(), &expected);
        early.release().unwrap();
        assert!(!is_staged());
        let late = put(PutOptions::new());
        assert!(is_staged());
        drop((late, communicator));
        let told = put(PutOptions::new().through_host(true));
        assert!(is_staged() && calls("Hccl*") == 0);
        drop(told);

        let mut sender = peer();
        let handle = sender.ask(Order::PutFromNpu(2, (5, 2, 3 * MIB))).unwrap().unwrap();
        sender.ask(Order::Detach).unwrap();
        drop(sender);
        assert_same(client.get_on(&handle, npu(1)).unwrap().as_slice(), &expected);
        client.delete(&handle).unwrap();
    });
}

#[test]
#[ignore = "slow"]
fn a_sender_killed_mid_transfer_is_an_error_and_the_next_one_works() {
    on_plugin(|_| {
        let options = ClientOptions::from_env().unwrap().timeout(Duration::from_secs(8));
        let client = options.connect().unwrap();
        let mut doomed = Peer::command();
        doomed.env("RAY_ASCEND_SIM_FAULTS", format!("{NO_IPC},HcclSend@2=die"));
        let mut doomed = Peer(Process::spawn(doomed));
        let handle = doomed.ask(Order::PutFromNpu(0, (6, 2, 33 * MIB))).unwrap().unwrap();
        let error = client.get_on(&handle, npu(1)).unwrap_err();
        assert!([ErrorKind::Expired, ErrorKind::TimedOut].contains(&error.kind()), "{error:?}");

        let mut sender = peer();
        let handle = sender.ask(Order::PutFromNpu(0, (7, 2, MIB))).unwrap().unwrap();
        assert_same(client.get_on(&handle, npu(1)).unwrap().as_slice(), &patterns(7, 2, MIB));
        assert_eq!(client.stats().direct_gets, 1);
    });
}

#[test]
#[ignore = "slow"]
fn a_snapshot_is_freed_though_a_reader_died_while_fetching_it() {
    on_plugin(|_| {
        let (client, contents) = (hasty_from_env(), (9, 2, 4 * MIB));
        let owner = client.put(&upload(npu(0), &patterns(9, 2, 4 * MIB))).unwrap();
        let mut doomed = Peer::command();
        doomed.env("RAY_ASCEND_SIM_FAULTS", "HcclRecv@2=die");
        let mut doomed = Process::spawn(doomed);
        let order = Order::GetDirect(1, owner.handle().clone(), contents);
        doomed.say(serde_json::to_string(&order).unwrap());
        assert!(!doomed.finish().success());

        owner.release().unwrap();
        wait_until_device_is_empty();
    });
}

#[test]
#[ignore = "slow"]
fn a_pending_send_keeps_its_snapshot_though_the_readers_store_is_lost() {
    on_plugin(|_| {
        let (worker, contents) = (worker(64), (10, 2, 4 * MIB));
        let client = ClientOptions::new(worker.address()).timeout(4 * TIMEOUT).connect().unwrap();
        let owner = client.put(&upload(npu(0), &patterns(10, 2, 4 * MIB))).unwrap();
        ascend_sim::inject("HcclSend@2=stall").unwrap();
        let mut reader = Peer::start(worker.address());
        let order = Order::GetDirect(1, owner.handle().clone(), contents);
        reader.0.say(serde_json::to_string(&order).unwrap());
        wait_until("the send is pending", || calls("HcclSend") > GREETING);
        drop(reader);
        testkit::kill(worker.stats().pid.unwrap());
        wait_for_restart(&worker, 1);

        // To free it any sooner than the send is stopped would be misuse.
        drop(owner);
        wait_until_device_is_empty();
    });
}

#[test]
#[ignore = "slow"]
fn a_send_may_end_after_its_client_is_dropped() {
    on_plugin(|_| {
        let (client, mut reader, contents) = (patient_from_env(), patient_peer(), (16, 1, 2 * MIB));
        let owner = client.put(&upload(npu(0), &patterns(16, 1, 2 * MIB))).unwrap();
        ascend_sim::inject("HcclSend@2=stall").unwrap();
        let order = Order::GetDirect(1, owner.handle().clone(), contents);
        reader.0.say(serde_json::to_string(&order).unwrap());
        wait_until("the send is pending", || calls("HcclSend") > GREETING);
        // As if the reader's lock had expired. The sender would otherwise wait for it.
        let handle = serde_json::to_value(owner.handle()).unwrap();
        client.values().delete(&format!("ra-{}-turn", handle["id"].as_str().unwrap())).unwrap();

        // SAFETY: it only has `free` overwrite memory, so that a later use of that crashes.
        unsafe { libc::mallopt(libc::M_PERTURB, 0xA5) };
        drop((owner, client));
        // Long enough for a close that does not wait for the send.
        thread::sleep(TIMEOUT);
        ascend_sim::clear_faults();
        assert_eq!(reader.0.hear(), r#"{"Ok":null}"#);
        wait_until_device_is_empty();
        wait_until("the link is destroyed", || live().communicators == 0);
    });
}

#[test]
#[ignore = "slow"]
fn links_from_before_a_restart_end_with_the_next_put() {
    on_plugin(|_| {
        let (worker, contents) = (worker(64), (20, 1, 2 * MIB));
        let (client, mut reader) =
            (patient(&worker).connect().unwrap(), Peer::start(worker.address()));
        let put = || client.put(&upload(npu(0), &patterns(20, 1, 2 * MIB))).unwrap();
        let owner = put();
        reader.ask(Order::GetDirect(1, owner.handle().clone(), contents)).unwrap();
        owner.release().unwrap();
        wait_until_device_is_empty();
        assert_eq!(live().communicators, 1);

        testkit::kill(worker.stats().pid.unwrap());
        wait_for_restart(&worker, 1);
        // Until every client has registered again, so that no failure does the cleaning.
        thread::sleep(2 * TIMEOUT);
        drop(reader);
        let owner = put();
        wait_until("the link is destroyed", || live().communicators == 0);
        let order = Order::GetDirect(1, owner.handle().clone(), contents);
        Peer::start(worker.address()).ask(order).unwrap();
    });
}

#[test]
#[ignore = "slow"]
fn the_head_keeps_no_record_of_a_withdrawn_offer() {
    on_plugin(|_| {
        let logs = tempfile::tempdir().unwrap();
        let flags = [format!("--log_dir={}", logs.path().display()), "--minloglevel=0".into()];
        let worker = WorkerOptions::new().size_mb(64).arguments(flags).start().unwrap();
        let client = patient(&worker).connect().unwrap();
        client.put(&upload(npu(0), &patterns(17, 1, 2 * MIB))).unwrap().release().unwrap();
        wait_until("the head has erased it, and says so", || {
            let log = fs::read(logs.path().join("datasystem_worker.INFO.log")).unwrap();
            String::from_utf8_lossy(&log).contains("[NotifyClientClearMeta]")
        });
    });
}

#[test]
#[ignore = "slow"]
fn a_link_that_cannot_be_made_leaves_no_stream_in_the_sender() {
    on_plugin(|client| {
        let (mut reader, contents) = (peer(), (18, 1, 2 * MIB));
        let owner = client.put(&upload(npu(0), &patterns(18, 1, 2 * MIB))).unwrap();
        let streams = live().streams;
        ascend_sim::inject("HcclSend@1=fail").unwrap();
        reader.ask(Order::GetOn(1, owner.handle().clone(), contents)).unwrap();
        assert_eq!(calls("HcclSend"), GREETING);
        wait_until("the link's streams are destroyed", || live().streams == streams);
    });
}

#[test]
#[ignore = "slow"]
fn workers_that_prefer_the_plugins_own_route_get_hccl_too() {
    on_plugin(|_| {
        let options = WorkerOptions::new().size_mb(64).arguments(["--enable_p2p_transfer=true"]);
        let (worker, contents) = (options.start().unwrap(), (19, 1, 2 * MIB));
        let client = patient(&worker).connect().unwrap();
        let owner = client.put(&upload(npu(0), &patterns(19, 1, 2 * MIB))).unwrap();
        let order = Order::GetDirect(1, owner.handle().clone(), contents);
        Peer::start(worker.address()).ask(order).unwrap();
    });
}

#[test]
#[ignore = "slow"]
fn a_snapshot_is_freed_though_its_worker_is_gone() {
    on_plugin(|_| {
        let worker = worker(64);
        let owner = hasty(&worker).put(&upload(npu(0), &patterns(11, 2, 4 * MIB))).unwrap();
        drop(worker);
        drop(owner);
        wait_until_device_is_empty();
    });
}

#[test]
#[ignore = "slow"]
fn a_receive_that_fails_or_stalls_gives_the_right_bytes_and_leaks_nothing() {
    on_plugin(|_| {
        let (client, mut sender) = (hasty_from_env(), peer());
        for fault in ["HcclRecv@2=fail", "HcclRecv@2=stall"] {
            let handle = sender.ask(Order::PutFromNpu(2, (12, 2, 4 * MIB))).unwrap().unwrap();
            ascend_sim::inject(fault).unwrap();
            let received = client.get_on(&handle, npu(0)).unwrap();
            assert_same(received.as_slice(), &patterns(12, 2, 4 * MIB));
            assert_eq!(client.stats().direct_gets, 0);
            drop(received);
            wait_until_device_is_empty();
        }
    });
}

/// Holds up the second call of `function`, which `transfer` makes, while a communicator is wanted.
fn assert_a_communicator_waits(function: &str, transfer: impl FnOnce() + Send) {
    ascend_sim::inject(&format!("{function}@2=stall")).unwrap();
    thread::scope(|scope| {
        scope.spawn(transfer);
        wait_until("the transfer is under way", || calls(function) > GREETING);
        let early = communicator(0, Duration::from_millis(500));
        let calls_made = calls("HcclCommInitAll");
        let patient = scope.spawn(|| communicator(0, testkit::PATIENCE));
        ascend_sim::clear_faults();
        let error = early.unwrap_err();
        assert!(error.to_string().contains("transfer"), "{error}");
        assert_eq!((error.kind(), calls_made), (hccl::ErrorKind::TimedOut, 0));
        patient.join().unwrap().unwrap();
    });
}

#[test]
#[ignore = "slow"]
fn a_communicator_waits_for_a_send_and_the_object_stays_readable() {
    on_plugin(|client| {
        let (mut reader, contents) = (peer(), (13, 2, 4 * MIB));
        let owner = client.put(&upload(npu(0), &patterns(13, 2, 4 * MIB))).unwrap();
        let order = Order::GetDirect(1, owner.handle().clone(), contents);
        assert_a_communicator_waits("HcclSend", || drop(reader.ask(order).unwrap()));
        let again = client.get_on(owner.handle(), npu(1)).unwrap();
        assert_same(again.as_slice(), &patterns(13, 2, 4 * MIB));
    });
}

#[test]
#[ignore = "slow"]
fn a_communicator_waits_for_a_receive() {
    on_plugin(|client| {
        let mut sender = peer();
        let handle = sender.ask(Order::PutFromNpu(1, (14, 2, 4 * MIB))).unwrap().unwrap();
        assert_a_communicator_waits("HcclRecv", || {
            let received = client.get_on(&handle, npu(0)).unwrap();
            assert_same(received.as_slice(), &patterns(14, 2, 4 * MIB));
            assert_eq!(client.stats().direct_gets, 1);
        });
    });
}

#[test]
#[ignore = "slow"]
fn staging_is_tried_again_after_the_worker_froze_while_publishing() {
    on_plugin(|_| {
        let (worker, expected) = (worker(64), patterns(15, 2, 4 * MIB));
        let (sender, reader, pid) = (hasty(&worker), hasty(&worker), worker.stats().pid.unwrap());
        let owner = sender.put(&upload(npu(0), &expected)).unwrap();
        let copies = calls("aclrtMemcpyAsync");
        ascend_sim::inject("aclrtMemcpyAsync=stall").unwrap();
        thread::scope(|scope| {
            scope.spawn(|| reader.get(owner.handle()).unwrap_err());
            wait_until("the staging has its room", || calls("aclrtMemcpyAsync") > copies);
            testkit::freeze(pid);
            let publishing = sender.stats().requests + 1;
            ascend_sim::clear_faults();
            wait_until("the sender has given up", || sender.stats().requests > publishing);
        });
        testkit::thaw(pid);
        wait_until("the object can be read", || {
            reader.get(owner.handle()).is_ok_and(|received| {
                assert_same(received.as_slice(), &expected);
                true
            })
        });
        owner.release().unwrap();
        wait_until_device_is_empty();
    });
}

#[test]
#[ignore = "slow"]
fn one_snapshot_serves_its_own_host_by_ipc_and_the_first_device_of_another_by_hccl() {
    let (hosts, misuse) = (two_hosts(), tempfile::NamedTempFile::new().unwrap());
    let start = |host: &Host, options: WorkerOptions| {
        host.run(|| options.host(host.ip()).size_mb(64).start()).unwrap()
    };
    let peer = |host: &Host, worker: &Worker| {
        let mut command = with_plugin(connect_to(Peer::command(), worker.address()), misuse.path());
        command.env_remove("RAY_ASCEND_SIM_FAULTS");
        Peer(Process::spawn(host.adopt(command)))
    };
    let head = start(&hosts[0], WorkerOptions::new());
    let joiner = start(&hosts[1], WorkerOptions::new().join(head.metastore().unwrap()));
    let [mut sender, mut neighbour] = [(); 2].map(|()| peer(&hosts[0], &head));
    let (mut reader, contents) = (peer(&hosts[1], &joiner), (8, 5, MIB));

    let handle = sender.ask(Order::PutFromNpu(0, contents)).unwrap().unwrap();
    for _ in 0..2 {
        reader.ask(Order::GetDirect(0, handle.clone(), contents)).unwrap();
        neighbour.ask(Order::GetByIpc(1, handle.clone(), contents)).unwrap();
    }
    reader.get(&handle, contents).unwrap();
    assert_eq!(fs::read_to_string(&misuse).unwrap(), "");
}
