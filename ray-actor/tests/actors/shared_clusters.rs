//! Clusters that somebody else set up. Each test runs itself again as their driver.

use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use ray_actor::{ActorState, Context, Error, ErrorKind, PlacementGroup, Ray, Strategy, remote};
use testkit::{
    Cluster, PATIENCE, Process, RayInstall, freeze, from_hidden_mount, hear, role, say, test_as,
    thaw, wait_until,
};

use crate::drivers::{count, refusal, succeed};
use crate::support::{Counter, CounterHandle, variable};

const HEAD: &str = "10.77.0.1";
/// Makes the head notice a dead node within seconds.
const QUICK_DEATHS: [(&str, &str); 2] =
    [("RAY_health_check_period_ms", "500"), ("RAY_health_check_initial_delay_ms", "0")];

#[remote]
fn node() -> String {
    Context::current().unwrap().ray().node_address().to_owned()
}

#[remote]
fn node_of_a_child() -> ray_actor::Result<String> {
    node::remote().submit(Context::current().unwrap().ray()).get()
}

#[track_caller]
fn node_of(actor: &CounterHandle) -> String {
    node::remote().run_in(actor).get_timeout(PATIENCE).unwrap()
}

#[track_caller]
fn assert_blames(error: Error, cause: &str) {
    assert!(error.kind() == ErrorKind::Infeasible && error.to_string().contains(cause), "{error}");
}

/// Has the test add or remove a node, and waits for that.
fn ask(change: &str) {
    say(change);
    hear().unwrap();
}

#[test]
#[ignore = "slow"]
fn only_usable_nodes_are_used_also_among_later_ones() {
    if role().is_some() {
        return use_a_mixed_cluster();
    }
    for version in RayInstall::SUPPORTED {
        eprintln!("Ray {version}");
        let (ray, plain) = (RayInstall::of(version), RayInstall::plain(version));
        let mut cluster = Cluster::start(&ray, &[r#"--resources={"NPU": 2}"#], &[]);
        cluster.add(&plain, &[r#"--resources={"NPU": 8, "rare": 1}"#], &[]);
        let test =
            test_as("shared_clusters::only_usable_nodes_are_used_also_among_later_ones", "driver");
        let mut driver = Process::spawn(cluster.driver(&ray, test));
        for (change, ray) in [("add a plain node", &plain), ("add a usable node", &ray)] {
            assert_eq!(driver.hear(), change);
            cluster.add(ray, &[r#"--resources={"NPU": 1, "late": 3}"#], &[]);
            driver.say("done");
        }
        assert_eq!(driver.hear(), "the later node is in use");
        assert!(driver.finish().success());
        cluster.assert_unharmed();
    }
}

fn use_a_mixed_cluster() {
    let ray = Ray::init().unwrap();
    let usable =
        || Vec::from_iter(ray.usable_nodes().unwrap().into_iter().map(|node| node.address));
    assert_eq!(usable(), [HEAD]);

    // More than the head has CPUs, so Ray would send some elsewhere.
    let functions = Vec::from_iter((0..40).map(|_| node::remote().submit(&ray)));
    assert!(functions.iter().all(|function| function.get().unwrap() == HEAD));
    assert_eq!(node_of_a_child::remote().submit(&ray).get().unwrap(), HEAD);
    let actors = Vec::from_iter((0..4).map(|_| Counter::remote(0).spawn(&ray).unwrap()));
    assert!(actors.iter().all(|actor| node_of(actor) == HEAD));

    let with = |resource: &str, amount: u8| Counter::remote(0).resource(resource, amount);
    let npus = |bundles| PlacementGroup::of(vec![[("NPU", 1.0)]; bundles]).timeout(PATIENCE);
    for error in [
        with("rare", 1).spawn(&ray).unwrap_err(),
        with("NPU", 3).spawn(&ray).unwrap_err(),
        Counter::remote(0).on_node(&ray.nodes().unwrap()[1]).spawn(&ray).unwrap_err(),
        node::remote().resource("rare", 1).submit(&ray).get().unwrap_err(),
        npus(3).reserve(&ray).unwrap_err(),
        npus(2).strategy(Strategy::StrictSpread).reserve(&ray).unwrap_err(),
    ] {
        assert_blames(error, "node 10.77.0.2 lacks ray-cpp. Run `pip install ray-cpp==");
    }
    for strategy in [Strategy::Spread, Strategy::Pack, Strategy::StrictPack] {
        let group = npus(2).strategy(strategy).reserve(&ray).unwrap();
        for bundle in 0..2 {
            assert_eq!(node_of(&with("NPU", 1).bundle(&group, bundle).spawn(&ray).unwrap()), HEAD);
        }
    }

    let holder = with("NPU", 2).spawn(&ray).unwrap();
    assert_eq!(node_of(&holder), HEAD);
    let queued = with("NPU", 1).spawn(&ray).unwrap();
    let early = with("late", 1).wait_for_nodes().spawn(&ray).unwrap();
    let function = node::remote().resource("late", 1).wait_for_nodes().submit(&ray);
    let reservation = PlacementGroup::of([[("late", 1.0)]]).wait_for_nodes();
    let own = ray.clone();
    let group = std::thread::spawn(move || reservation.reserve(&own).unwrap());

    ask("add a plain node");
    assert_blames(with("late", 1).spawn(&ray).unwrap_err(), "node 10.77.0.3 lacks ray-cpp");
    assert_eq!(
        function.get_timeout(Duration::from_secs(2)).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    ask("add a usable node");
    assert_eq!(usable(), [HEAD, "10.77.0.4"]);
    let grouped = with("late", 1).bundle(&group.join().unwrap(), 0).spawn(&ray).unwrap();
    assert_eq!([&queued, &early, &grouped].map(node_of), ["10.77.0.4"; 3]);
    assert_eq!(function.get().unwrap(), "10.77.0.4");

    say("the later node is in use");

    // What the waiting requests held is free again once they end.
    drop((early, grouped));
    assert_eq!(node_of(&with("late", 3).spawn(&ray).unwrap()), "10.77.0.4");
}

#[remote]
fn add_one(number: u64) -> u64 {
    number + 1
}

/// Requests pass through the driver's raylet, or through any, on their way to a usable node.
#[test]
#[ignore = "slow"]
fn a_driver_on_a_node_without_ray_cpp_harms_no_node() {
    if role().is_some() {
        let ray = Ray::init().unwrap();
        let actors = [0, 0, 0, 0, 1]
            .map(|cpus| Counter::remote(0).resource("CPU", cpus).spawn(&ray).unwrap());
        assert!(actors.iter().all(|actor| node_of(actor) == "10.77.0.2"));
        // One CPU is left, which a function must not take before its argument is ready.
        let chain = (0..3).fold(ray.put(&1).unwrap(), |last, _| add_one::remote(last).submit(&ray));
        assert_eq!(chain.get_timeout(PATIENCE).unwrap(), 4);
        assert_eq!(
            node_of_a_child::remote().submit(&ray).get_timeout(PATIENCE).unwrap(),
            "10.77.0.2"
        );
        drop(actors);
        // The head's raylet hears of a new bundle only a moment after we do.
        for _ in 0..3 {
            let group = PlacementGroup::of([[("CPU", 1.0)]]).reserve(&ray).unwrap();
            let actor = Counter::remote(0).resource("CPU", 1).bundle(&group, 0).spawn(&ray);
            assert_eq!(node_of(&actor.unwrap()), "10.77.0.2");
        }
        assert_blames(ray.python_job_config().unwrap_err(), "node 10.77.0.1 lacks ray-cpp");

        // Requests that outlive the last usable node have nowhere to go.
        let restarting = Counter::remote(0).max_restarts(1).spawn(&ray).unwrap();
        assert_eq!(node_of(&restarting), "10.77.0.2");
        let _queued = node::remote().resource("CPU", 2).submit(&ray);
        ask("remove the usable node");
        wait_until("the node is dead", || ray.nodes().unwrap().len() == 1);
        assert!(restarting.ready().get_timeout(Duration::from_secs(3)).is_err());
        return assert_blames(node::remote().submit(&ray).get().unwrap_err(), "lacks ray-cpp");
    }
    for version in RayInstall::SUPPORTED {
        eprintln!("Ray {version}");
        let ray = RayInstall::of(version);
        let mut cluster = Cluster::start(&RayInstall::plain(version), &[], &QUICK_DEATHS);
        cluster.add(&ray, &[], &[]);
        let name = "shared_clusters::a_driver_on_a_node_without_ray_cpp_harms_no_node";
        let mut driver = Process::spawn(cluster.driver(&ray, test_as(name, "driver")));
        assert_eq!(driver.hear(), "remove the usable node");
        cluster.remove(1);
        driver.say("done");
        assert!(driver.finish().success());
        cluster.assert_unharmed();
    }
}

#[test]
#[ignore = "slow"]
fn an_actor_restarts_on_the_replacement_of_its_autoscaled_node() {
    if role().is_some() {
        let ray = Ray::init().unwrap();
        let actor = Counter::remote(0).resource("NPU", 1).max_restarts(1).spawn(&ray).unwrap();
        assert_eq!(node_of(&actor), "10.77.0.2");
        ask("replace the node");
        wait_until("the restart", || {
            actor.status().is_ok_and(|now| now.restarts == 1 && now.state == ActorState::Alive)
        });
        return wait_until("it answers", || {
            node::remote().run_in(&actor).get().is_ok_and(|node| node == "10.77.0.4")
        });
    }
    let (ray, npu) = (RayInstall::pinned(), [r#"--resources={"NPU": 1}"#]);
    let mut cluster = Cluster::start(&ray, &[], &QUICK_DEATHS);
    cluster.add(&ray, &npu, &[("RAY_NODE_TYPE_NAME", "ascend")]);
    let name = "shared_clusters::an_actor_restarts_on_the_replacement_of_its_autoscaled_node";
    let mut driver = Process::spawn(cluster.driver(&ray, test_as(name, "driver")));
    assert_eq!(driver.hear(), "replace the node");
    cluster.remove(1);
    cluster.add(&RayInstall::plain("2.61.0"), &npu, &[("RAY_NODE_TYPE_NAME", "other")]);
    cluster.add(&ray, &npu, &[("RAY_NODE_TYPE_NAME", "ascend")]);
    driver.say("done");
    assert!(driver.finish().success());
    cluster.assert_unharmed();
}

#[test]
#[ignore = "slow"]
fn a_new_actor_needs_no_node_that_it_cannot_run_on() {
    // Ray hands a request to any one of the two nodes, so each is frozen in turn.
    const TURNS: [(usize, &str); 2] = [(1, "10.77.0.3"), (2, "10.77.0.2")];
    if role().is_some() {
        let ray = Ray::init().unwrap();
        let nodes = ray.usable_nodes().unwrap();
        for (_, address) in TURNS {
            ask("freeze a node");
            let target = nodes.iter().find(|node| node.address == address).unwrap();
            let actors = [(); 2].map(|()| Counter::remote(0).on_node(target).spawn(&ray).unwrap());
            assert!(actors.iter().all(|actor| node_of(actor) == address));
            ask("thaw it");
        }
        return;
    }
    let ray = RayInstall::pinned();
    // However slow the machine is, a frozen node stays listed.
    let slow_deaths = [("RAY_health_check_failure_threshold", "1000")];
    let mut cluster = Cluster::start(&RayInstall::plain("2.61.0"), &[], &slow_deaths);
    TURNS.iter().for_each(|_| cluster.add(&ray, &[], &[]));
    let name = "shared_clusters::a_new_actor_needs_no_node_that_it_cannot_run_on";
    let mut driver = Process::spawn(cluster.driver(&ray, test_as(name, "driver")));
    for (number, _) in TURNS {
        for (change, make) in [("freeze a node", freeze as fn(u32)), ("thaw it", thaw)] {
            assert_eq!(driver.hear(), change);
            make(cluster.raylet(number));
            driver.say("done");
        }
    }
    assert!(driver.finish().success());
}

const AWKWARD: &str = "a 'b' \"c\" $HOME ${PATH} $(id) `id` \\x41 \n 权重";

#[test]
#[ignore = "slow"]
fn a_hidden_program_is_shipped_to_a_bare_node_of_its_architecture() {
    if role().is_some() {
        let ray =
            ray_actor::Config::new().default_env("KEPT", "ours").default_env("PYTHONPATH", AWKWARD);
        let ray = ray.init().unwrap();
        let actor = Counter::remote(40).env("GIVEN", AWKWARD).spawn(&ray).unwrap();
        assert_eq!((actor.add(2).get().unwrap(), &*node_of(&actor)), (42, "10.77.0.2"));
        let seen = ["LD_PRELOAD", "KEPT", "PYTHONPATH", "GIVEN"];
        let seen = seen.map(|name| variable::remote(name).run_in(&actor).get().unwrap().unwrap());
        assert_eq!(seen, ["libm.so.6", "the node's", AWKWARD, AWKWARD]);
        let error = Counter::remote(0).on_node(&ray.nodes().unwrap()[0]).spawn(&ray).unwrap_err();
        return assert_blames(error, &format!("and this program is for {}", env::consts::ARCH));
    }
    for version in [RayInstall::SUPPORTED[0], "2.61.0"] {
        let (ray, [home, folder]) =
            (RayInstall::of(version), [(); 2].map(|()| tempfile::tempdir().unwrap()));
        let mut cluster = Cluster::start(&RayInstall::of(version).foreign(), &[], &[]);
        let variables = [
            ("RAY_ASCEND_HOME", home.path().to_str().unwrap()),
            ("CXX", "/nonexistent"),
            ("LD_PRELOAD", "libm.so.6"),
            ("KEPT", "the node's"),
        ];
        cluster.add(&ray, &[], &variables);
        let name =
            "shared_clusters::a_hidden_program_is_shipped_to_a_bare_node_of_its_architecture";
        succeed(
            &mut cluster.driver(&ray, from_hidden_mount(&test_as(name, "driver"), folder.path())),
        );
        cluster.assert_unharmed();
        assert_eq!(fs::read_dir(&home).unwrap().count(), 0);
    }
}

#[test]
#[ignore = "slow"]
fn a_program_too_large_to_ship_runs_only_from_a_shared_path() {
    match role().as_deref() {
        Some("shared") => return assert_eq!(count(&Ray::init().unwrap()).unwrap(), 2),
        Some(_) => {
            let error = refusal(Cluster::ADDRESS);
            let fix =
                format!("give every node this build at {}", env::current_exe().unwrap().display());
            return assert!(
                error.contains("600 MiB is too large") && error.contains(&fix),
                "{error}"
            );
        }
        None => (),
    }
    let (ray, [shared, hidden]) =
        (RayInstall::pinned(), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    let cluster = Cluster::start(&ray, &[], &[]);
    let large = shared.path().join("large");
    // Other processes write the copy, so that no thread's child inherits an open file.
    let mut grow = Command::new("sh");
    grow.args(["-c", r#"cp "$0" "$1" && truncate -s 600M "$1""#]).arg(env::current_exe().unwrap());
    assert!(grow.arg(&large).status().unwrap().success());
    let driver = |role| {
        let test = test_as(
            "shared_clusters::a_program_too_large_to_ship_runs_only_from_a_shared_path",
            role,
        );
        let mut driver = Command::new(&large);
        driver
            .args(test.get_args())
            .envs(test.get_envs().filter_map(|(name, value)| Some((name, value?))));
        driver
    };
    succeed(&mut cluster.driver(&ray, driver("shared")));
    succeed(&mut cluster.driver(&ray, from_hidden_mount(&driver("hidden"), hidden.path())));
    cluster.assert_unharmed();
}

#[remote]
fn say_and_fail() -> Result<(), String> {
    println!("to standard output");
    eprintln!("to standard error");
    Err("a failure that the driver handles".to_owned())
}

#[test]
#[ignore = "slow"]
fn what_an_actor_prints_reaches_its_driver() {
    if role().is_some() {
        let ray = Ray::init().unwrap();
        let counter = Counter::remote(0).spawn(&ray).unwrap();
        say_and_fail::remote().run_in(&counter).get().unwrap_err();
        say("called");
        return drop(hear());
    }
    let (ray, errors) = (RayInstall::pinned(), tempfile::NamedTempFile::new().unwrap());
    let cluster = Cluster::start(&ray, &["--include-log-monitor=true"], &[]);
    let mut driver = cluster.driver(
        &ray,
        test_as("shared_clusters::what_an_actor_prints_reaches_its_driver", "driver"),
    );
    driver.stderr(errors.reopen().unwrap());
    let mut driver = Process::spawn(driver);
    assert_eq!(driver.hear(), "called");
    let printed = || fs::read_to_string(errors.path()).unwrap();
    let has = |text: &str| printed().contains(&format!(", ip={HEAD}) to standard {text}\n"));
    wait_until("both lines have arrived", || has("output") && has("error"));
    assert!(driver.finish().success());
    assert_eq!(printed().lines().count(), 2, "{}", printed());
}
