//! `doctor`, on made-up device nodes and against servers that each test starts.

use std::env::consts::ARCH;
use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;

use ascend_sim_cdylib::{Layout, Toolkit};
use ray_ascend::yr::Worker;
use serde_json::Value;
use tempfile::TempDir;
use testkit::{two_hosts, wait_until, with_npu_files};
use tether::Tether;

use crate::judges::{TOKEN, start_ray};
use crate::support::{PROGRAM, assert_has, program, run, tree, without_settings};

const DRIVER_NODES: &str = "touch /dev/davinci_manager /dev/devmm_svm /dev/hisi_hdc";

/// `doctor` with its own `/dev`, once `prepare` has run there. Its deadline suits a loaded machine.
fn doctor_after(npus: u32, prepare: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args([
        "-ec",
        &format!("{prepare}\nexec \"$0\" doctor --json --timeout=${{LIMIT:-120}}"),
        PROGRAM,
    ]);
    without_settings(with_npu_files(&shell, npus))
}

fn doctor() -> Command {
    doctor_after(0, "")
}

struct Report(Value);

impl Report {
    #[track_caller]
    fn of(doctor: &mut Command) -> Self {
        let ran = run(doctor, "");
        let report: Value = serde_json::from_str(&ran.out).expect(&ran.err);
        assert_eq!(ran.code, i32::from(report["healthy"] == false), "{}", ran.err);
        for check in report["checks"].as_array().unwrap() {
            let needs_fix = check["status"] == "failed" || check["status"] == "warning";
            assert_eq!(
                check["fix"].as_str().is_some_and(|fix| !fix.is_empty()),
                needs_fix,
                "{check}"
            );
        }
        assert!(!(ran.out + &ran.err).contains("hunter2"), "a secret was printed: {report:#}");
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
fn the_plain_report_gives_each_failure_its_fix() {
    let ran =
        run(program(&["doctor", "--timeout=120"]).env("ASCEND_RT_VISIBLE_DEVICES", "1,0"), "");
    assert_eq!(ran.code, 1);
    assert_has(
        &ran.out,
        &["FAIL  devices", "Fix: List the ids in ascending order", "checks failed"],
    );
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
        .expect("devices", "ok", &["Ascend910", "MiB free"]);
    with_cann("classic", Toolkit::new(Layout::Classic), "")
        .expect("cann", "ok", &["libhccl alone"])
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
    let (_ray, ray_port) = start_ray("");
    let worker = Worker::start().unwrap();
    let (_etcd, client) =
        Tether::on_free_ports("etcd", Ipv4Addr::LOCALHOST.into(), start_etcd).unwrap();

    let mut command = doctor();
    command.env("YR_DS_INIT_MODE", "etcd").env("YR_DS_ETCD_ADDRESS", format!("127.0.0.1:{client}"));
    wait_until("etcd is healthy", || Report::of(&mut command).check("etcd")["status"] == "ok");
    command
        .env("YR_DS_WORKER_HOST", "127.0.0.1")
        .env("YR_DS_WORKER_PORT", worker.address().port().to_string());
    command.env("RAY_ADDRESS", format!("127.0.0.1:{ray_port}")).env("RAY_AUTH_MODE", "token");
    Report::of(command.env("RAY_AUTH_TOKEN", TOKEN))
        .expect_healthy("CPU transport")
        .expect("ray-cluster", "ok", &["runs Ray 2."])
        .expect("datasystem-worker", "ok", &["answers"]);
    Report::of(command.env("RAY_AUTH_TOKEN", "hunter2")).expect(
        "ray-cluster",
        "failed",
        &["RAY_AUTH_TOKEN"],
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
    let silent = servers(doctor_after(0, "LIMIT=5"), listener.local_addr().unwrap().port());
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
