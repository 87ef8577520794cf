//! What needs a driver of its own: each test runs itself again as one.

use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, io, mem, ptr, thread};

use ray_actor::{Config, ErrorKind, Ray, remote};
use testkit::{PATIENCE, RayInstall, role, test_as};

use crate::placement::device;
use crate::support::{Counter, accelerators, ray};

/// Runs a driver to a successful end, and gives its standard error.
pub(crate) fn succeed(driver: &mut Command) -> String {
    let output = driver.stdin(Stdio::null()).output().unwrap();
    let [said, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success() && said.contains("1 passed"), "{said}\n{errors}");
    errors
}

pub(crate) fn refusal(address: &str) -> String {
    let error = Config::new().address(address).init().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Connection, "{error}");
    error.to_string()
}

pub(crate) fn count(ray: &Ray) -> ray_actor::Result<i64> {
    Counter::remote(1).spawn(ray)?.add(1).get()
}

#[test]
#[ignore = "slow"]
fn a_wrong_address_is_an_error() {
    if role().is_none() {
        let mut driver = test_as("drivers::a_wrong_address_is_an_error", "driver");
        succeed(driver.env("RAY_TMPDIR", "/nonexistent").env_remove("RAY_ADDRESS"));
        return;
    }
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = mute.local_addr().unwrap().to_string();
    assert!(refusal(&address).contains("ray start --head"));
    drop(mute);
    assert!(refusal(&address).contains("refused"));
    assert!(refusal("127.0.0.1:port").contains("invalid port"));
    assert!(refusal("ray://127.0.0.1:10001").contains("host:port"));
    assert!(refusal("auto").contains("ray_current_cluster"));
}

#[test]
#[ignore = "slow"]
fn an_existing_cluster_checks_its_drivers_and_outlives_them() {
    match role().as_deref() {
        Some("right") => return assert_eq!(count(&Ray::init().unwrap()).unwrap(), 2),
        Some("token") => {
            let error = refusal("auto");
            return assert!(error.contains("RAY_AUTH_TOKEN"), "{error}");
        }
        Some("version") => {
            return assert!(refusal("auto").contains("runs Ray 2.61"), "{}", refusal("auto"));
        }
        Some(fault) => return break_own_program(fault),
        None => (),
    }
    let reserved = tether::ReservedPort::new(Ipv4Addr::LOCALHOST.into()).unwrap();
    let port = reserved.number;
    let head = RayInstall::pinned().start(None, &["--head", &format!("--port={port}")], &[]);
    let driver = |role| {
        let mut driver =
            test_as("drivers::an_existing_cluster_checks_its_drivers_and_outlives_them", role);
        RayInstall::pinned().configure(&mut driver).env("RAY_TMPDIR", head.folder());
        driver.env("RAY_ADDRESS", "auto");
        driver
    };
    succeed(driver("token").env("RAY_AUTH_TOKEN", "another"));
    succeed(driver("token").env_remove("RAY_AUTH_TOKEN"));
    succeed(driver("version").env("RAY_ASCEND_RAY_DIR", RayInstall::of("2.55.1").root()));
    for (fault, address) in
        ["missing", "rebuilt"].into_iter().flat_map(|one| [(one, "auto"), (one, "local")])
    {
        let (mut original, copy) = (driver(fault), head.folder().join("a $program"));
        original.env("RAY_ADDRESS", address);
        // Another process writes the copy, so that no thread's child inherits an open file.
        assert!(
            Command::new("cp").arg(original.get_program()).arg(&copy).status().unwrap().success()
        );
        let variables = original.get_envs().filter_map(|(name, value)| Some((name, value?)));
        succeed(Command::new(copy).args(original.get_args()).envs(variables));
    }
    succeed(driver("right").env("RAY_ADDRESS", format!("127.0.0.1:{port}")));
    succeed(&mut driver("right"));
}

fn break_own_program(fault: &str) {
    let (ray, program) = (Ray::init().unwrap(), env::current_exe().unwrap());
    let moved = program.with_extension("moved");
    fs::rename(&program, &moved).unwrap();
    if fault == "rebuilt" {
        fs::copy(&moved, &program).unwrap();
        File::options().append(true).open(&program).unwrap().write_all(b"more").unwrap();
    }
    if !Config::new().is_local() {
        // The nodes have the copy that was shipped.
        return assert_eq!(count(&ray).unwrap(), 2);
    }
    let error = count(&ray).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WrongProgram, "{error}");
    assert!(error.to_string().contains("a $program"), "{error}");
}

#[test]
#[ignore = "slow"]
fn actors_share_out_dcus_that_ray_does_not_number() {
    if role().is_none() {
        let reserved = tether::ReservedPort::new(Ipv4Addr::LOCALHOST.into()).unwrap();
        let port = reserved.number;
        let flags = ["--head", &format!("--port={port}"), r#"--resources={"DCU": 3}"#];
        let _head = RayInstall::pinned().start(None, &flags, &[("HIP_VISIBLE_DEVICES", "4,5,6")]);
        let mut driver =
            test_as("drivers::actors_share_out_dcus_that_ray_does_not_number", "driver");
        RayInstall::pinned().configure(&mut driver).env("RAY_ADDRESS", format!("127.0.0.1:{port}"));
        succeed(&mut driver);
        return;
    }
    let ray = Ray::init().unwrap();
    let holding = |cards: f64| Counter::remote(0).resource("DCU", cards).spawn(&ray).unwrap();
    let card = |actor| device(actor, "DCU", "HIP_VISIBLE_DEVICES");
    let (first, pair) = (holding(1.0), holding(2.0));
    let mut all = accelerators::remote("DCU").run_in(&pair).get().unwrap();
    let freed = card(&first);
    all.push(freed.clone());
    all.sort();
    assert_eq!(all, ["4", "5", "6"]);

    first.kill().unwrap();
    let next = holding(1.0);
    assert_eq!(card(&next), freed);
    next.kill().unwrap();
    let error = holding(0.5).ready().get().unwrap_err();
    assert!(error.to_string().contains("--num-gpus"), "{error}");
}

#[test]
#[ignore = "slow"]
fn a_driver_that_exits_is_disconnected_before_any_exit_handler() {
    extern "C" fn report() {
        let nodes = thread::spawn(|| ray().nodes().map_err(|error| error.kind())).join().unwrap();
        io::stderr().write_all(format!("{:?}", nodes.err()).as_bytes()).unwrap();
    }
    if role().is_none() {
        let name = "drivers::a_driver_that_exits_is_disconnected_before_any_exit_handler";
        return assert_eq!(succeed(&mut test_as(name, "driver")), "Some(Connection)");
    }
    assert_eq!(count(ray()).unwrap(), 2);
    // SAFETY: the handler is a function of this program.
    unsafe { libc::atexit(report) };
}

#[remote]
fn greet() {
    println!("hello from a worker");
}

#[test]
#[ignore = "slow"]
fn a_private_cluster_of_the_oldest_ray_is_quiet_and_can_be_started_again() {
    if role().is_none() {
        let name = "drivers::a_private_cluster_of_the_oldest_ray_is_quiet_and_can_be_started_again";
        let errors = succeed(RayInstall::oldest().configure(&mut test_as(name, "driver")));
        let lines: Vec<_> = errors
            .lines()
            .map(|line| line.split_once(") ").map_or(line, |(_, text)| text))
            .collect();
        return assert_eq!(lines, ["hello from a worker"]);
    }
    let handlers = || [libc::SIGTERM, libc::SIGSEGV].map(handler);
    let before = handlers();
    let ray = Config::new().local_resource("NPU", 1.0).init().unwrap();
    assert_eq!(handlers(), before);

    let counter = Counter::remote(1).resource("NPU", 1).max_restarts(1).spawn(&ray).unwrap();
    greet::remote().run_in(&counter).get().unwrap();
    assert_eq!(accelerators::remote("NPU").run_in(&counter).get().unwrap(), ["0"]);
    assert_eq!(
        counter.add(counter.parse("x")).get().unwrap_err().kind(),
        ErrorKind::ArgumentFailed
    );
    assert_eq!(counter.abort().get().unwrap_err().kind(), ErrorKind::ActorDied);
    testkit::wait_until("the restart", || counter.status().unwrap().restarts == 1);

    let stale = [counter.sleep(PATIENCE)];
    drop(ray);
    assert_eq!(counter.add(1).get().unwrap_err().kind(), ErrorKind::Connection);
    let ray = Ray::init().unwrap();
    assert_eq!(count(&ray).unwrap(), 2);
    // The new connection knows nothing of that ref, whose failure is therefore ready.
    assert_eq!(ray.wait(&stale, 1, Duration::ZERO).unwrap(), [0]);
    assert_eq!(stale[0].get().unwrap_err().kind(), ErrorKind::Connection);
}

/// The port that a child of this process was told to listen on.
fn port_of_a_child() -> Option<u16> {
    let parent = format!("PPid:\t{}\n", std::process::id());
    fs::read_dir("/proc").unwrap().flatten().find_map(|process| {
        let read = |file| fs::read_to_string(process.path().join(file)).ok();
        let words =
            read("cmdline").filter(|_| read("status").is_some_and(|all| all.contains(&parent)))?;
        words.split('\0').find_map(|word| word.strip_prefix("--port=")?.parse().ok())
    })
}

#[test]
#[ignore = "slow"]
fn a_private_cluster_starts_on_another_port_if_it_loses_its_own() {
    if role().is_none() {
        let name = "drivers::a_private_cluster_starts_on_another_port_if_it_loses_its_own";
        for ray in [RayInstall::oldest(), RayInstall::pinned()] {
            succeed(ray.configure(&mut test_as(name, "driver")));
        }
        return;
    }
    // Python takes far longer to import Ray than this takes to get there.
    let thief = thread::spawn(|| {
        testkit::wait_until("Ray is starting", || port_of_a_child().is_some());
        TcpListener::bind((Ipv4Addr::LOCALHOST, port_of_a_child().unwrap())).unwrap()
    });
    let ray = Ray::init().unwrap();
    assert_ne!(ray.address(), thief.join().unwrap().local_addr().unwrap().to_string());
    assert_eq!(count(&ray).unwrap(), 2);
}

fn handler(signal: libc::c_int) -> libc::sighandler_t {
    // SAFETY: `sigaction` is plain data, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction
    }
}

#[test]
#[ignore = "slow"]
fn a_private_clusters_head_keeps_nothing_for_each_call() {
    if role().is_none() {
        succeed(&mut test_as(
            "drivers::a_private_clusters_head_keeps_nothing_for_each_call",
            "driver",
        ));
        return;
    }
    let ray = Config::new().address("local").init().unwrap();
    let flag = format!("--gcs_server_port={}\0", ray.address().rsplit(':').next().unwrap());
    let mut processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let head = processes
        .find(|one| fs::read_to_string(one.join("cmdline")).is_ok_and(|line| line.contains(&flag)))
        .unwrap();
    let counter = Counter::remote(0).spawn(&ray).unwrap();
    let kib_after_calls = |count: usize| -> i64 {
        (0..count).for_each(|_| drop(counter.add(1)));
        counter.ready().get().unwrap();
        // A driver that reports its calls does so every second.
        thread::sleep(Duration::from_secs(3));
        let status = fs::read_to_string(head.join("status")).unwrap();
        status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    };
    // Reports would take 19 MiB.
    let (before, after) = (kib_after_calls(1), kib_after_calls(10_000));
    assert!(after - before < 5 << 10, "{before} KiB, and then {after}");
}
