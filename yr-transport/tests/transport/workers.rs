//! Managed workers, alone and on two hosts.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use tempfile::TempDir;
use testkit::{ForeignWorker, Host, PATIENCE, Process, freeze, kill, thaw, two_hosts, wait_until};
use yr_transport::{Client, ClientOptions, ErrorKind, Format, PutOptions, Worker, WorkerOptions};

use crate::peer::{Order, Peer, connect_to};
use crate::support::*;

fn folder_of(pid: u32) -> PathBuf {
    fs::read_link(format!("/proc/{pid}/cwd")).unwrap()
}

#[test]
fn a_private_worker_is_quiet_and_ends_when_dropped() {
    let worker = Worker::start().unwrap();
    let (address, client) = (worker.address(), patient(&worker).connect().unwrap());
    assert!(address.ip().is_loopback());
    let folder = folder_of(worker.stats().pid.unwrap());
    let logged = || bytes_under(&folder.join("log")) + bytes_under(&folder.join("server.log"));
    let (tensors, before) = (patterns(1, 1, MIB), logged());
    for _ in 0..100 {
        client.put(&tensors).unwrap().release().unwrap();
    }
    assert!(logged() < before + 4096);
    let stats = worker.stats();
    assert!((MIB as u64..stats.capacity_bytes).contains(&stats.resident_bytes), "{stats:?}");

    drop((client, worker));
    assert!(!folder.exists() && TcpStream::connect(address).is_err());
}

#[test]
fn a_worker_follows_upstreams_variables_and_ends_with_a_killed_owner() {
    if testkit::role().is_some() {
        let worker = WorkerOptions::from_env().and_then(|options| options.start());
        testkit::say(match &worker {
            Ok(worker) => {
                let (stats, metastore) = (worker.stats(), worker.metastore().unwrap());
                format!(
                    "{} {} {metastore} {}",
                    stats.pid.unwrap(),
                    worker.address(),
                    stats.capacity_bytes
                )
            }
            Err(error) => error.to_string(),
        });
        return drop(testkit::hear());
    }
    let [host, _] = two_hosts();
    let start = |variables: &[(&str, &str)]| {
        let mut command = host.adopt(this_test());
        command.envs(variables.iter().copied());
        Process::spawn(command)
    };
    assert!(start(&[("YR_DS_INIT_MODE", "zookeeper")]).hear().contains("metastore or etcd"));
    assert!(start(&[("YR_DS_INIT_MODE", "etcd")]).hear().contains("YR_DS_ETCD_ADDRESS"));

    let arguments = ("YR_DS_WORKER_ARGS", "--shared_memory_size_mb 64  --log_async");
    let mut owner = start(&[("YR_DS_METASTORE_PORT", "4000"), arguments]);
    let answer = owner.hear();
    let (pid, rest) = answer.split_once(' ').unwrap();
    assert_eq!(rest, "127.0.0.1:31501 127.0.0.1:4000 67108864");
    let folder = folder_of(pid.parse().unwrap());
    drop(owner);
    wait_until("the worker's folder is gone", || !folder.exists());
    assert!(host.run(|| TcpStream::connect("127.0.0.1:31501")).is_err());
}

#[test]
fn a_worker_that_cannot_start_says_why() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    let refuses = |options: WorkerOptions, words: &str| {
        assert_fails(options.start(), ErrorKind::WorkerStart, words);
    };
    refuses(WorkerOptions::new().port(address.port()), &format!("cannot listen on {address}"));
    refuses(WorkerOptions::new().metastore_port(address.port()), "in use");
    refuses(WorkerOptions::new().arguments(["--no_such_flag", "1"]), "no_such_flag");
    let (address, _reserved) = closed_port(&taken);
    refuses(WorkerOptions::new().join(address), "cannot reach the head's metastore");
    refuses(WorkerOptions::new().etcd(address.to_string()), "cannot reach etcd");
    assert_fails(WorkerOptions::new().arguments(["64"]).start(), ErrorKind::Setup, "not a flag");
}

#[test]
fn a_worker_on_loopback_does_not_join_other_hosts() {
    let [head, joiner] = two_hosts();
    let listener = head.run(|| TcpListener::bind((head.ip(), 0))).unwrap();
    let (address, fix) = (listener.local_addr().unwrap(), format!("address, {}", joiner.ip()));
    for options in
        [WorkerOptions::new().join(address), WorkerOptions::new().etcd(address.to_string())]
    {
        assert_fails(joiner.run(|| options.start()), ErrorKind::WorkerStart, &fix);
    }
}

#[test]
fn a_client_without_shared_memory_still_gets_aligned_tensors() {
    let options = WorkerOptions::new().size_mb(64).arguments(["--ipc_through_shared_memory=false"]);
    let worker = options.start().unwrap();
    let (client, tensors) = (patient(&worker).connect().unwrap(), patterns(1, 3, MIB + 1));
    let owner = client.put(&tensors).unwrap();
    let received = client.get(owner.handle()).unwrap().into_vec();
    assert_same(&received, &tensors);
    assert!(received.iter().all(|tensor| tensor.as_ptr().addr() % 64 == 0));
}

struct Node {
    // Before the worker, so that it is killed first.
    peer: Peer,
    worker: Worker,
}

impl Node {
    fn start(host: &Host, options: WorkerOptions) -> Self {
        let worker = host.run(|| options.host(host.ip()).size_mb(512).start()).unwrap();
        Self { peer: peer_on(host, &worker), worker }
    }

    fn kill_worker_and_wait(&self) {
        let stats = self.worker.stats();
        kill(stats.pid.unwrap());
        wait_for_restart(&self.worker, stats.restarts + 1);
    }
}

fn peer_on(host: &Host, worker: &Worker) -> Peer {
    Peer(Process::spawn(host.adopt(connect_to(Peer::command(), worker.address()))))
}

fn transfer(from: &mut Node, to: &mut Node, seed: usize) -> Result<(), String> {
    let handle = from.peer.ask(Order::Put((seed, 3, MIB)))?.unwrap();
    to.peer.get(&handle, (seed, 3, MIB))
}

fn two_nodes_share_objects(hosts: &[Host; 2], mut first: Node, mut second: Node) {
    let large = (1, 2304, 32 << 10);
    let handle = first.peer.put(large);
    second.peer.get(&handle, large).unwrap();
    let upstream = second.peer.ask(Order::PutUpstream((2, 40, 1001))).unwrap().unwrap();
    first.peer.get(&upstream, (2, 40, 1001)).unwrap();

    // The copy on the reader's host goes too, by a release and by a lease.
    first.peer.ask(Order::Release).unwrap();
    assert!(second.peer.get(&handle, large).unwrap_err().starts_with("Expired"));
    second.peer = peer_on(&hosts[1], &second.worker);
    wait_until("the killed owner's object is gone", || {
        first.peer.get(&upstream, (2, 40, 1001)).is_err_and(|error| error.starts_with("Expired"))
    });

    for victim in [1, 0] {
        let lost = [&mut first, &mut second][victim].peer.put((3, 1, MIB));
        [&first, &second][victim].kill_worker_and_wait();
        let error = [&mut second, &mut first][victim].peer.get(&lost, (3, 1, MIB)).unwrap_err();
        assert!(error.starts_with("Expired") || error.starts_with("WorkerUnavailable"), "{error}");
        wait_until("both ways work again", || {
            transfer(&mut first, &mut second, 4).is_ok()
                && transfer(&mut second, &mut first, 5).is_ok()
        });
    }
}

#[test]
fn two_hosts_share_objects_through_a_metastore() {
    let hosts = two_hosts();
    let head = Node::start(&hosts[0], WorkerOptions::new());
    let joiner =
        Node::start(&hosts[1], WorkerOptions::new().join(head.worker.metastore().unwrap()));
    two_nodes_share_objects(&hosts, head, joiner);
}

#[test]
fn a_host_that_vanishes_takes_only_its_own_objects() {
    let hosts = two_hosts();
    let mut head = Node::start(&hosts[0], WorkerOptions::new());
    let mut joiner =
        Node::start(&hosts[1], WorkerOptions::new().join(head.worker.metastore().unwrap()));
    let (kept, lost) = (head.peer.put((1, 2, MIB)), joiner.peer.put((2, 2, MIB)));
    joiner.peer.get(&kept, (1, 2, MIB)).unwrap();
    hosts[1].set_link(false);

    head.peer.get(&kept, (1, 2, MIB)).unwrap();
    // This deletion waits for the other host for longer than a lease, and so does the get.
    head.peer.ask(Order::Drop).unwrap();
    let later = head.peer.put((3, 2, MIB));
    let error = head.peer.get(&lost, (2, 2, MIB)).unwrap_err();
    assert!(error.starts_with("Expired") || error.starts_with("WorkerUnavailable"), "{error}");
    head.peer.get(&later, (3, 2, MIB)).unwrap();
}

/// Starts etcd on the first host, which is new and so has the usual ports free.
fn start_etcd(hosts: &[Host; 2]) -> (WorkerOptions, Process, TempDir) {
    let (address, data) = (SocketAddr::new(hosts[0].ip(), 2379), tempfile::tempdir().unwrap());
    let mut etcd = hosts[0].command("etcd");
    etcd.arg("--data-dir").arg(data.path()).stderr(Stdio::null());
    etcd.env("ETCD_UNSUPPORTED_ARCH", "arm64");
    etcd.args(["listen", "advertise"].map(|role| format!("--{role}-client-urls=http://{address}")));
    let etcd = Process::spawn(etcd);
    wait_until("etcd listens", || hosts[1].run(|| TcpStream::connect(address)).is_ok());
    (WorkerOptions::new().etcd(address.to_string()), etcd, data)
}

#[test]
fn two_hosts_share_objects_through_etcd() {
    let hosts = two_hosts();
    let (options, _etcd, _data) = start_etcd(&hosts);
    let start = |host| Node::start(host, options.clone());
    two_nodes_share_objects(&hosts, start(&hosts[0]), start(&hosts[1]));
}

#[test]
fn with_etcd_a_lost_head_is_replaced_and_a_later_cluster_has_its_own() {
    let hosts = two_hosts();
    let (options, _etcd, _data) = start_etcd(&hosts);
    let start = |host: usize| Node::start(&hosts[host], options.clone());
    let (head, mut first, mut second) = (start(0), start(1), start(0));
    transfer(&mut first, &mut second, 1).unwrap();
    drop(head);
    wait_for_restart(&first.worker, 1);
    wait_for_restart(&second.worker, 1);
    wait_until("the others go on", || transfer(&mut first, &mut second, 2).is_ok());

    drop((first, second));
    let [mut first, mut second] = thread::scope(|scope| {
        [0, 1].map(|host| scope.spawn(move || start(host))).map(|node| node.join().unwrap())
    });
    wait_until("a new cluster works", || transfer(&mut first, &mut second, 3).is_ok());
}

/// Once etcd runs again it ends every lease, so the workers give up on the head for a moment.
#[test]
#[ignore = "slow"]
fn no_object_seems_expired_after_a_long_pause_of_etcd() {
    let hosts = two_hosts();
    let (options, etcd, _data) = start_etcd(&hosts);
    let [mut head, mut joiner] = [0, 1].map(|one| Node::start(&hosts[one], options.clone()));
    let handle = head.peer.put((1, 1, MIB));
    head.peer.ask(Order::Detach).unwrap();
    let paused = [etcd.id(), head.worker.stats().pid.unwrap()];
    paused.into_iter().for_each(freeze);
    thread::sleep(Duration::from_millis(12_700));
    paused.into_iter().for_each(thaw);

    let thawed = Instant::now();
    wait_until("the leases are renewed", || {
        let got = joiner.peer.get(&handle, (1, 1, MIB));
        // If another head is elected meanwhile, the object is really gone.
        let has_restarted = [&head, &joiner].iter().any(|node| node.worker.stats().restarts > 0);
        let seems_expired = got.as_ref().is_err_and(|error| error.starts_with("Expired"));
        assert!(has_restarted || !seems_expired, "{got:?}");
        has_restarted || got.is_ok() && thawed.elapsed() > Duration::from_secs(3)
    });
}

/// By default each foreign worker keeps a part of the index.
#[test]
#[ignore = "slow"]
fn no_object_seems_expired_on_foreign_workers_when_its_index_is_lost() {
    let flags =
        ["--enable_distributed_master=true", "--node_timeout_s=5", "--add_node_wait_time_s=0"];
    let holder = ForeignWorker::start(64, &flags);
    let [reader, third] = thread::scope(|scope| {
        let join = || ForeignWorker::join(64, holder.metastore(), &flags);
        [(); 2].map(|()| scope.spawn(join)).map(|worker| worker.join().unwrap())
    });
    let [writer, reader] = [&holder, &reader].map(|one| Client::connect(one.address()).unwrap());
    let tensors = patterns(1, 1, MIB / 4);
    let owners = Vec::from_iter((0..60).map(|_| writer.put(&tensors).unwrap()));
    kill(third.id());
    thread::sleep(Duration::from_secs(8));

    let gets = owners.iter().map(|owner| reader.get(owner.handle()));
    let failures = Vec::from_iter(
        gets.filter_map(|got| got.map(|got| assert_same(got.as_slice(), &tensors)).err()),
    );
    assert!(
        failures.iter().any(|error| error.to_string().contains("still has it")),
        "{failures:?}"
    );
    assert!(failures.iter().all(|error| error.kind() == ErrorKind::WorkerUnavailable));
}

#[test]
fn a_heads_restart_empties_the_other_workers_also_one_that_was_cut_off() {
    let hosts = two_hosts();
    let (with_etcd, _etcd, _data) = start_etcd(&hosts);
    for options in [WorkerOptions::new(), with_etcd] {
        let mut head = Node::start(&hosts[0], options.clone());
        let options = head.worker.metastore().into_iter().fold(options, WorkerOptions::join);
        let mut joiner = Node::start(&hosts[1], options);
        for is_cut_off in [false, true] {
            // It may start more than once before its head is back.
            let restarts = joiner.worker.stats().restarts + 1;
            let old = joiner.peer.put((1, 1, MIB));
            joiner.peer.ask(Order::Detach).unwrap();
            hosts[1].set_link(!is_cut_off);
            head.kill_worker_and_wait();
            hosts[1].set_link(true);
            wait_until("the joiner is back", || {
                let stats = joiner.worker.stats();
                stats.restarts >= restarts && stats.pid.is_some()
            });
            wait_until("both work again", || transfer(&mut head, &mut joiner, 2).is_ok());
            assert!(joiner.peer.get(&old, (1, 1, MIB)).unwrap_err().starts_with("Expired"));
        }
    }
}

/// After a head's restart, a joiner may get to the new metastore before the head has named itself.
#[test]
#[ignore = "slow"]
fn a_joiner_never_takes_the_index_over() {
    let [host, _] = two_hosts();
    host.run(|| {
        // With this flag, a head does not name itself at all.
        let master = ["--master_address=127.0.0.1:31501"];
        let head = WorkerOptions::new().size_mb(64).port(31501).arguments(master).start().unwrap();
        let joiner = WorkerOptions::new().size_mb(64).join(head.metastore().unwrap());
        let error = joiner.clone().start().unwrap_err().to_string();
        assert!(error.contains("the head's metastore names no master"), "{error}");
        joiner.arguments(master).start().unwrap();
    });
}

/// Flags that make a worker list its clients' calls in `folder`.
fn logging_calls(folder: &Path) -> [String; 3] {
    let folder = format!("--log_dir={}", folder.display());
    [folder, "--log_monitor".into(), "--log_monitor_interval_ms=200".into()]
}

/// The keys of each call that has set a time to live, with commas between.
fn expire_calls(folder: &Path) -> Vec<String> {
    let log = fs::read_to_string(folder.join("access.log")).unwrap_or_default();
    let calls = log.lines().filter(|line| line.contains("DS_POSIX_EXPIRE"));
    calls.filter_map(|line| Some(line.split_once('[')?.1.split_once(']')?.0.to_owned())).collect()
}

#[test]
fn with_one_master_a_call_renews_many_keys() {
    let log = tempfile::tempdir().unwrap();
    let options = WorkerOptions::new().size_mb(64).arguments(logging_calls(log.path()));
    let worker = options.start().unwrap();
    let client = patient(&worker).lease(Duration::from_secs(4)).connect().unwrap();
    let upstream = PutOptions::new().format(Format::Upstream);
    let _owner = client.put_with(&patterns(1, 3, 64), &upstream).unwrap();
    wait_until("a batch", || expire_calls(log.path()).iter().any(|keys| keys.contains(',')));
}

#[test]
fn with_several_masters_many_keys_are_renewed_in_time_and_never_two_in_a_call() {
    const LEASE: Duration = Duration::from_secs(2);
    let many = (1, 2000, 64);
    if testkit::role().is_some() {
        let client = ClientOptions::from_env().unwrap().timeout(PATIENCE).lease(LEASE);
        let (client, upstream) =
            (client.connect().unwrap(), PutOptions::new().format(Format::Upstream));
        let put = |(seed, count, bytes)| {
            client.put_with(&patterns(seed, count, bytes), &upstream).unwrap()
        };
        let (early, large, late) = (put((2, 1, 64)), put(many), put((3, 1, 64)));
        let detached = put((4, 200, 64)).detach(4 * PATIENCE).unwrap();
        // Keys that are gone are what the worker's threads would note at the same time.
        let deleted = put((5, 200, 64));
        client.delete(deleted.handle()).unwrap();
        let handles = [early.handle(), large.handle(), late.handle(), &detached];
        testkit::say(serde_json::to_string(&handles).unwrap());
        return drop(testkit::hear());
    }
    let (hosts, log) = (two_hosts(), tempfile::tempdir().unwrap());
    let (options, _etcd, _data) = start_etcd(&hosts);
    // The second worker must do as the first does.
    let spread = options.clone().arguments(["--enable_distributed_master=true"]);
    let first = Node::start(&hosts[0], spread.arguments(logging_calls(log.path())));
    let mut second = Node::start(&hosts[1], options);
    let owner = hosts[0].adopt(connect_to(this_test(), first.worker.address()));
    let mut owner = Process::spawn(owner);
    let handles: Vec<_> = serde_json::from_str(&owner.hear()).unwrap();

    // The time to live that the large object was stored with, and a little more.
    thread::sleep(3 * LEASE + Duration::from_millis(10) * 2000 + LEASE);
    for (handle, contents) in handles.iter().zip([(2, 1, 64), many, (3, 1, 64), (4, 200, 64)]) {
        second.peer.get(handle, contents).unwrap();
    }
    let calls = expire_calls(log.path());
    assert!(calls.len() > 2000, "{} calls", calls.len());
    assert_eq!(calls.iter().find(|keys| keys.contains(',')), None);
}

#[track_caller]
fn assert_serves(client: &Client) {
    let owner = client.put(&patterns(1, 1, MIB)).unwrap();
    assert_same(client.get(owner.handle()).unwrap().as_slice(), &patterns(1, 1, MIB));
}

#[test]
#[ignore = "slow"]
fn killed_clients_leave_room_for_others_under_a_low_limit_of_descriptors() {
    if testkit::role().is_none() {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"ulimit -Sn 256 && exec "$0" "$@""#]);
        return assert_passes(testkit::wrap(shell, &this_test()));
    }
    // No client is forgotten meanwhile, however slow the machine.
    let options = WorkerOptions::new().size_mb(64).arguments(["--client_dead_timeout_s=3600"]);
    let worker = options.start().unwrap();
    let connect_and_die = || Peer::start(worker.address()).ask(Order::Release).unwrap();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| (0..90).for_each(|_| drop(connect_and_die())));
        }
    });
    assert_serves(&patient(&worker).connect().unwrap());
}

/// A datasystem whose worker first writes its flags to `flags`, and waits until that file is gone.
fn hesitant_datasystem(folder: &Path) -> PathBuf {
    let real = yr_datasystem_sys::SDK.find().unwrap().root;
    let program = folder.join("datasystem_worker");
    symlink(real.join("lib"), folder.join("lib")).unwrap();
    symlink(real.join("include"), folder.join("include")).unwrap();
    symlink(real.join("datasystem_worker"), folder.join("real")).unwrap();
    let script = r#"#!/bin/sh
        here=${0%/*}
        echo "$@" >"$here/new" && mv "$here/new" "$here/flags"
        while [ -e "$here/flags" ]; do sleep 0.05; done
        exec "$here/real" "$@""#;
    fs::write(&program, script).unwrap();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o700)).unwrap();
    folder.join("flags")
}

#[test]
fn a_worker_that_loses_a_port_before_it_binds_starts_on_others() {
    if testkit::role().is_some() {
        let worker = worker(64);
        testkit::say(worker.address());
        return drop(testkit::hear());
    }
    let folder = tempfile::tempdir().unwrap();
    let flags = hesitant_datasystem(folder.path());
    let mut owner = this_test();
    owner.env("RAY_ASCEND_DATASYSTEM_DIR", folder.path()).env("RAY_ASCEND_ALLOW_UNTESTED", "1");
    let mut owner = Process::spawn(owner);

    let _thieves = [Some("--worker_address="), Some("--metastore_address="), None].map(|flag| {
        wait_until("a worker is about to start", || flags.exists());
        let given = fs::read_to_string(&flags).unwrap();
        let address = given.split_whitespace().find_map(|word| word.strip_prefix(flag?));
        let thief = address.map(|address| TcpListener::bind(address).unwrap());
        fs::remove_file(&flags).unwrap();
        thief
    });
    assert_serves(&ClientOptions::new(owner.hear()).timeout(PATIENCE).connect().unwrap());
}

#[test]
fn a_dead_workers_ports_are_kept_for_it_and_it_waits_for_one_that_is_taken() {
    let [host, _] = two_hosts();
    let worker = host.run(|| worker(64));
    // On a busy machine the worker may be back before the thief gets there.
    let thief = loop {
        let stats = worker.stats();
        kill(stats.pid.unwrap());
        match host.run(|| TcpListener::bind(worker.metastore().unwrap())) {
            Ok(thief) => break thief,
            Err(_) => wait_for_restart(&worker, stats.restarts + 1),
        }
    };
    host.run(|| {
        let range = "/proc/sys/net/ipv4/ip_local_port_range";
        let usual = fs::read_to_string(range).unwrap();
        fs::write(range, format!("{0} {0}", worker.address().port())).unwrap();
        TcpListener::bind("127.0.0.1:0").expect_err("the only free port is the worker's");
        fs::write(range, usual).unwrap();
    });
    thread::sleep(Duration::from_secs(2));
    assert_eq!(worker.stats().pid, None);

    drop(thief);
    wait_until("the worker is back", || worker.stats().pid.is_some());
    let mut peer = peer_on(&host, &worker);
    let handle = peer.put((1, 1, MIB));
    peer.get(&handle, (1, 1, MIB)).unwrap();
}

#[test]
fn a_temporary_folder_too_long_for_a_socket_is_not_used() {
    if testkit::role().is_none() {
        let folder = tempfile::Builder::new().prefix(&"long".repeat(25)).tempdir().unwrap();
        let mut test = this_test();
        test.env("TMPDIR", folder.path());
        return assert_passes(test);
    }
    let worker = worker(64);
    assert_serves(&patient(&worker).connect().unwrap());
}
