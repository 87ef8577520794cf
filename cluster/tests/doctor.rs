//! `doctor`, on made-up device nodes and against servers that each test starts.

use std::env::consts::ARCH;
use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;
use std::time::Duration;

use ascend_sim_cdylib::{Layout, Toolkit};
use ray_ascend_cluster::doctor::examine;
use serde_json::Value;
use tempfile::TempDir;
use testkit::{
    Cluster, RayInstall, assert_has, role, test_as, tree, two_hosts, wait_until, with_npu_files,
    without_settings, wrap,
};
use tether::{ReservedPort, Tether};
use yr_transport::{Worker, WorkerOptions};

const DRIVER_NODES: &str = "touch /dev/davinci_manager /dev/devmm_svm /dev/hisi_hdc";

/// A process that prints a report on its own `/dev`, once `prepare` has run there. The checks read
/// the environment, so each report needs a process. Its deadline suits a loaded machine.
fn doctor_after(npus: u32, prepare: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-ec", &format!("{prepare}\nexec \"$0\" \"$@\"")]);
    let test = test_as("a_machine_without_an_npu_is_healthy_for_cpu_transport", "120");
    without_settings(with_npu_files(&wrap(shell, &test), npus))
}

fn doctor() -> Command {
    doctor_after(0, "")
}

struct Report(Value);

impl Report {
    #[track_caller]
    fn of(doctor: &mut Command) -> Self {
        let output = doctor.output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        let report = printed.lines().find_map(|line| serde_json::from_str::<Value>(line).ok());
        let report = report.expect(&printed);
        for check in report["checks"].as_array().unwrap() {
            let needs_fix = check["status"] == "failed" || check["status"] == "warning";
            assert_eq!(
                check["fix"].as_str().is_some_and(|fix| !fix.is_empty()),
                needs_fix,
                "{check}"
            );
        }
        assert!(!printed.contains("hunter2"), "a secret was printed: {report:#}");
        Self(report)
    }

    fn check(&self, name: &str) -> &Value {
        self.0["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap()
    }

    #[track_caller]
    fn expect(&self, name: &str, status: &str, parts: &[&str]) -> &Self {
        let check = self.check(name);
        assert_eq!(check["status"], status, "{check}");
        assert_has(&check.to_string(), parts);
        self
    }

    #[track_caller]
    fn expect_healthy(&self, summary: &str) -> &Self {
        assert_eq!(self.0["healthy"], true, "{:#}", self.0);
        assert_has(self.0["summary"].as_str().unwrap(), &[summary]);
        self
    }
}

#[test]
fn a_machine_without_an_npu_is_healthy_for_cpu_transport() {
    if let Some(seconds) = role() {
        let report = examine(Duration::from_secs(seconds.parse().unwrap()));
        return println!("\n{}", serde_json::json!(report));
    }
    Report::of(&mut doctor()).expect_healthy("CPU transport").expect("ray", "ok", &["ray-cpp 2."]);
    let dcu = "mkdir /dev/dri; touch /dev/kfd /dev/dri/renderD128
               mount -t tmpfs none /sys/class; mkdir -p /sys/class/drm/renderD128/device
               echo 0x1d94 > /sys/class/drm/renderD128/device/vendor";
    let report = Report::of(&mut doctor_after(0, dcu));
    report.expect_healthy("HCCL is for Ascend only").expect("devices", "ok", &["1 x Hygon DCU"]);
    let simulated = Report::of(doctor().env("RAY_ASCEND_SIM", "2"));
    simulated.expect_healthy("simulated NPUs").expect("devices", "ok", &["2 x simulated"]);
}

#[test]
fn the_driver_and_cann_are_examined_where_there_are_npus() {
    let folder = TempDir::new().unwrap();
    let with_cann = |name: &str, toolkit: Toolkit, prepare| {
        let cann = toolkit.install(folder.path().join(name)).unwrap();
        let information = cann.root().join(format!("{ARCH}-linux"));
        fs::create_dir_all(&information).unwrap();
        fs::write(information.join("ascend_toolkit_install.info"), "a=b\nversion=8.5.0\n").unwrap();
        Report::of(
            doctor_after(1, prepare)
                .env("ASCEND_HOME_PATH", cann.root())
                .env("LD_LIBRARY_PATH", cann.libraries()),
        )
    };
    with_cann("split", Toolkit::new(Layout::Split), DRIVER_NODES)
        .expect("cann", "ok", &["version 8.5.0", "libhcomm"])
        .expect("devices", "ok", &["Ascend910", "MiB free"])
        .expect("fast-routes", "ok", &["selftest"])
        .expect("npu-network", "warning", &["mount the host's /etc/hccn.conf"]);
    let mounts = "touch /dev/davinci_manager /dev/devmm_svm /dev/hisi_hdc
        mkdir /dev/etc; printf 'address_0=10.1.0.2\\r\\nnetmask_0=0' > /dev/etc/hccn.conf
        mount -t overlay -o lowerdir=/dev/etc:/etc none /etc
        mount -t tmpfs none /usr/local; mkdir -p /usr/local/Ascend/driver
        echo Version=25.5 > /usr/local/Ascend/driver/version.info";
    with_cann("mounted", Toolkit::new(Layout::Split), mounts)
        .expect("npu-network", "ok", &["1 addresses"])
        .expect("driver", "warning", &["25.5", "lib64 is missing"]);
    with_cann("classic", Toolkit::new(Layout::Classic), "")
        .expect("cann", "ok", &["libhccl alone"])
        .expect("fast-routes", "warning", &["IPC needs CANN 8.5", "CANN 9.2"])
        .expect("driver", "failed", &["--device /dev/davinci_manager"]);
    with_cann("partial", Toolkit::new(Layout::Split).without("libhcomm.so"), DRIVER_NODES).expect(
        "cann",
        "failed",
        &["libhcomm.so"],
    );
}

#[test]
fn missing_and_mismatched_software_is_named() {
    let ray = tree([
        "ray/__init__.py",
        "ray/cpp/lib/libray_api.so",
        "ray-2.55.1.dist-info/METADATA",
        "ray_cpp-2.61.0.dist-info/METADATA",
    ]);
    let mut command = doctor_after(0, "mount -t tmpfs -o size=64m none /dev/shm");
    command.env("RAY_ASCEND_RAY_DIR", ray.path().join("ray")).env("CXX", "no-such-compiler");
    Report::of(command.env("RAY_ASCEND_DATASYSTEM_DIR", ray.path()))
        .expect("ray", "failed", &["its ray is 2.55.1", "pip install ray==2.61.0"])
        .expect("datasystem", "failed", &["ray-ascend setup"])
        .expect("compiler", "failed", &["g++"])
        .expect("shared-memory", "warning", &["64 MiB free", "--shm-size"]);
    Report::of(doctor().env("YR_DS_WORKER_ARGS", "--shared_memory_size_mb 999999999")).expect(
        "shared-memory",
        "failed",
        &["999999999 MiB"],
    );
}

fn start_etcd(tether: &mut Tether, [client, peer]: [u16; 2]) -> std::io::Result<u16> {
    let mut etcd = Command::new("etcd");
    etcd.env("ETCD_UNSUPPORTED_ARCH", "arm64");
    for (role, port) in
        [("listen-client", client), ("advertise-client", client), ("listen-peer", peer)]
    {
        etcd.arg(format!("--{role}-urls=http://127.0.0.1:{port}"));
    }
    tether.spawn(&etcd)?;
    // It makes its data folder once it has both ports.
    let data = tether.folder().join("default.etcd");
    tether.wait_until(testkit::PATIENCE, || data.join("member").exists().then_some(client))
}

#[test]
fn real_servers_pass_and_a_wrong_token_does_not() {
    let reserved = ReservedPort::new(Ipv4Addr::LOCALHOST.into()).unwrap();
    let (ray, ray_port) = (RayInstall::pinned(), reserved.number);
    let _head = ray.start(None, &["--head", &format!("--port={ray_port}")], &[]);
    let worker = Worker::start().unwrap();
    let (_etcd, client) =
        Tether::on_free_ports("etcd", Ipv4Addr::LOCALHOST.into(), start_etcd).unwrap();

    let mut command = doctor();
    command.env("YR_DS_INIT_MODE", "etcd").env("YR_DS_ETCD_ADDRESS", format!("127.0.0.1:{client}"));
    wait_until("etcd is healthy", || Report::of(&mut command).check("etcd")["status"] == "ok");
    command
        .env("YR_DS_WORKER_HOST", "127.0.0.1")
        .env("YR_DS_WORKER_PORT", worker.address().port().to_string());
    Report::of(ray.configure(&mut command).env("RAY_ADDRESS", format!("127.0.0.1:{ray_port}")))
        .expect_healthy("CPU transport")
        .expect("ray-cluster", "ok", &["runs Ray 2.", "node 127.0.0.1 can run Rust actors"])
        .expect("datasystem-worker", "ok", &["answers"]);
    Report::of(command.env("RAY_AUTH_TOKEN", "hunter2")).expect(
        "ray-cluster",
        "failed",
        &["RAY_AUTH_TOKEN"],
    );
}

#[test]
fn a_workers_costly_flags_are_named() {
    let flags = ["--enable_data_replication=true", "--arena_per_tenant=2", "--node_timeout_s=30"];
    let worker = WorkerOptions::new().size_mb(64).arguments(flags).start().unwrap();
    let mut command = doctor();
    command
        .env("YR_DS_WORKER_HOST", "127.0.0.1")
        .env("YR_DS_WORKER_PORT", worker.address().port().to_string());
    let named = [
        "--enable_data_replication=false, a lost reader",
        "--arena_per_tenant=1",
        "--node_timeout_s=10",
    ];
    Report::of(&mut command).expect("datasystem-worker", "warning", &named);
}

#[test]
fn each_node_gets_its_verdict_and_none_is_harmed() {
    let ray = RayInstall::pinned();
    let mut cluster = Cluster::start(&RayInstall::plain("2.61.0"), &[], &[]);
    let (lacking, fix) = ("node 10.77.0.1 lacks ray-cpp", "pip install ray-cpp==2.61.0");
    Report::of(&mut cluster.driver(&ray, doctor())).expect(
        "ray-cluster",
        "failed",
        &[lacking, fix],
    );

    cluster.add(&ray, &[], &[]);
    cluster.add(&RayInstall::pinned().foreign(), &[], &[]);
    let verdicts = [lacking, "node 10.77.0.2 can run Rust actors", "node 10.77.0.3 is ", fix];
    Report::of(&mut cluster.driver(&ray, doctor())).expect("ray-cluster", "warning", &verdicts);
    cluster.assert_unharmed();
}

#[test]
fn a_cluster_of_another_version_is_named_and_unharmed() {
    let cluster = Cluster::start(&RayInstall::oldest(), &[], &[]);
    let with = |ray| Report::of(&mut cluster.driver(&ray, doctor()));
    with(RayInstall::pinned()).expect(
        "ray-cluster",
        "failed",
        &["runs Ray 2.48.0", "is Ray 2.61.0"],
    );
    with(RayInstall::oldest()).expect("ray-cluster", "ok", &["can run Rust actors"]);
    cluster.assert_unharmed();
}

#[test]
fn an_active_ray_is_used_or_its_replacement_is_announced() {
    let within = |ray: RayInstall| {
        let path = format!("{}:{}", ray.programs().display(), std::env::var("PATH").unwrap());
        Report::of(doctor().env("PATH", path).env_remove("RAY_ASCEND_RAY_DIR"))
    };
    within(RayInstall::oldest()).expect("ray", "ok", &["ray-cpp 2.48.0"]);
    let private = "a private Ray 2.61.0 is used instead";
    within(RayInstall::plain("2.48.0")).expect(
        "ray",
        "warning",
        &[private, "pip install ray-cpp==2.48.0"],
    );
    within(RayInstall::plain(RayInstall::UNSUPPORTED)).expect(
        "ray",
        "warning",
        &[private, "2.47.1", "is untested"],
    );
}

#[test]
fn silent_and_absent_servers_fail_and_no_secret_is_printed() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let [host, _peer] = two_hosts();
    let servers = |mut command: Command, port: u16| {
        let address = format!("127.0.0.1:{port}");
        command.env("RAY_ADDRESS", &address).env("YR_DS_ETCD_ADDRESS", &address);
        command.env("YR_DS_WORKER_HOST", "127.0.0.1").env("YR_DS_WORKER_PORT", port.to_string());
        Report::of(command.env("YR_DS_TOKEN", "hunter2").env("RAY_AUTH_TOKEN", "hunter2"))
    };
    let silent = servers(doctor_after(0, "TESTKIT_ROLE=5"), listener.local_addr().unwrap().port());
    let absent = servers(host.adopt(doctor()), 4000);
    for name in ["ray-cluster", "datasystem-worker", "etcd"] {
        silent.expect(name, "failed", &[]);
        absent.expect(name, "failed", &["127.0.0.1:4000", "refused"]);
    }
    Report::of(doctor().env("RAY_ADDRESS", "ray://me:hunter2@127.0.0.1:1?key=hunter2")).expect(
        "ray-cluster",
        "failed",
        &["***@127.0.0.1:1"],
    );
}

#[test]
fn hccl_ports_and_interfaces_follow_its_rules() {
    let [host, _peer] = two_hosts();
    let with = |variables: &[(&str, &str)]| {
        Report::of(host.adopt(doctor_after(1, DRIVER_NODES)).envs(variables.iter().copied()))
    };
    let (ports, interface) = ("hccl-ports", "hccl-interface");
    with(&[]).expect(ports, "ok", &["60000"]).expect(interface, "ok", &["eth0 (10.77.0.1)"]);

    let _other_npus_job = host.run(|| TcpListener::bind((host.ip(), 60001)).unwrap());
    with(&[]).expect(ports, "ok", &[]);
    let _other_job = host.run(|| TcpListener::bind((host.ip(), 60000)).unwrap());
    with(&[("HCCL_SOCKET_IFNAME", "^eth")])
        .expect(ports, "failed", &["port 60000", "HCCL_HOST_SOCKET_PORT_RANGE=auto"])
        .expect(interface, "warning", &["lo (127.0.0.1)"]);
    with(&[("HCCL_HOST_SOCKET_PORT_RANGE", "auto"), ("HCCL_SOCKET_IFNAME", "=eth")])
        .expect(ports, "ok", &[])
        .expect(interface, "failed", &["eth0 (10.77.0.1)"]);
    with(&[("HCCL_HOST_SOCKET_PORT_RANGE", "9-1"), ("HCCL_IF_IP", "10.77.0.2")])
        .expect(ports, "failed", &["9-1"])
        .expect(interface, "failed", &["HCCL_IF_IP=10.77.0.2"]);
}
