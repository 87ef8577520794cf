//! `ray-ascend demo`, as a user runs it.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use ray_ascend::yr;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use testkit::{Cluster, RayInstall, from_hidden_mount, signal, wait_until, with_npu_files};

/// A run whose processes carry a mark, and whose temporary files are in a folder of its own.
struct Demo {
    command: Command,
    scratch: TempDir,
}

impl Demo {
    fn new() -> Self {
        let scratch = tempfile::Builder::new().prefix("").tempdir_in("/tmp").unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_ray-ascend"));
        command.arg("demo").env("TMPDIR", scratch.path()).env("DEMO_MARK", scratch.path());
        command.env_remove("RAY_ADDRESS").env_remove("RAY_ASCEND_SIM").current_dir(scratch.path());
        Self { command, scratch }
    }

    fn report(&mut self, file: &[u8]) -> Value {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("模型 1"), file).unwrap();
        self.report_on(&folder.path().join("模型 1"))
    }

    fn report_on(&mut self, model: &Path) -> Value {
        let output = self.command.args(["--json", "--weights"]).arg(model).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && errors.contains("SIMULATED"), "{errors}");
        assert!(errors.contains("Worker 1 read") && errors.contains("all are right"), "{errors}");
        assert!(self.has_left_nothing());
        serde_json::from_slice(&output.stdout).unwrap()
    }

    #[track_caller]
    fn assert_fails(&mut self, cause: &str, fix: &str) {
        let output = self.command.output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && errors.contains(cause) && errors.contains(fix),
            "{errors}"
        );
        assert!(self.has_left_nothing());
    }

    fn has_left_nothing(&self) -> bool {
        let mark = format!("DEMO_MARK={}\0", self.scratch.path().display());
        let is_ours = |process: &Path| {
            fs::read(process.join("environ"))
                .is_ok_and(|all| String::from_utf8_lossy(&all).contains(&mark))
        };
        let mut processes = fs::read_dir("/proc").unwrap().flatten();
        !processes.any(|process| is_ours(&process.path()))
            && fs::read_dir(&self.scratch).unwrap().count() == 0
    }
}

fn safetensors(header: &Value, data: &[u8]) -> Vec<u8> {
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

fn expected(tensors: usize, bytes_in_name_order: &[u8]) -> Value {
    let hash = format!("{:x}", Sha256::digest(bytes_in_name_order));
    json!({"device": "simulator", "tensors": tensors, "bytes": bytes_in_name_order.len(), "sha256": [hash, hash]})
}

#[test]
fn awkward_tensors_arrive_and_nothing_is_left() {
    let data: Vec<_> = (0..100_011u32).map(|at| (at % 253) as u8).collect();
    let header = json!({
        "__metadata__": {"format": "pt"},
        "权重": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
        "scalar": {"dtype": "F64", "shape": [], "data_offsets": [3, 11]},
        "empty": {"dtype": "BF16", "shape": [0, 5], "data_offsets": [11, 11]},
        "Matrix": {"dtype": "F32", "shape": [250, 100], "data_offsets": [11, 100_011]},
    });
    let in_name_order = [&data[11..], &data[3..11], &data[..3]].concat();
    assert_eq!(Demo::new().report(&safetensors(&header, &data)), expected(4, &in_name_order));
}

#[test]
#[ignore = "slow"]
fn a_folder_of_shards_arrives_as_its_index_says() {
    let data = Vec::from_iter((0..3_000_006u32).map(|at| (at % 251) as u8));
    let first = json!({"z": {"dtype": "F8_E4M3FNUZ", "shape": [3_000_000], "data_offsets": [0, 3_000_000]}});
    let second = json!({
        "a": {"dtype": "F4", "shape": [2, 4], "data_offsets": [0, 4]},
        "unnamed": {"dtype": "U8", "shape": [2], "data_offsets": [4, 6]},
    });
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in [
        ("1", safetensors(&first, &data[6..])),
        ("2", safetensors(&second, &data[..6])),
        ("model.safetensors.index.json", br#"{"weight_map": {"z": "1", "a": "2"}}"#.to_vec()),
    ] {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    let in_name_order = [&data[..4], &data[6..]].concat();
    assert_eq!(Demo::new().report_on(folder.path()), expected(2, &in_name_order));
}

/// One tensor, as a file and as the demo should report it.
fn small_model() -> (Vec<u8>, Value) {
    let data = Vec::from_iter((0..300_000u32).map(|at| (at % 241) as u8));
    let header = json!({"a": {"dtype": "U8", "shape": [300_000], "data_offsets": [0, 300_000]}});
    (safetensors(&header, &data), expected(1, &data))
}

#[test]
#[ignore = "slow"]
fn it_runs_on_every_supported_ray() {
    let (file, report) = small_model();
    for version in RayInstall::SUPPORTED {
        let mut demo = Demo::new();
        RayInstall::of(version).configure(&mut demo.command);
        assert_eq!(demo.report(&file), report, "Ray {version}");
    }
}

const TWO_NPUS: &str = r#"--resources={"NPU": 2}"#;

#[test]
#[ignore = "slow"]
fn a_hidden_program_runs_on_the_one_node_of_two_that_has_ray_cpp() {
    let (file, report) = small_model();
    let (ray, plain) = (RayInstall::pinned(), RayInstall::plain("2.61.0"));
    for [head, other] in [[&ray, &plain], [&plain, &ray]] {
        let mut cluster = Cluster::start(head, &[TWO_NPUS], &[]);
        cluster.add(other, &[TWO_NPUS], &[]);
        let (mut demo, folder) = (Demo::new(), TempDir::new().unwrap());
        demo.command = cluster.driver(&ray, from_hidden_mount(&demo.command, folder.path()));
        assert_eq!(demo.report(&file), report);
        cluster.assert_unharmed();
    }
}

#[test]
#[ignore = "slow"]
fn a_cluster_that_cannot_run_it_is_refused_and_unharmed() {
    for (version, cause, fix) in [
        ("2.61.0", "node 10.77.0.1 lacks ray-cpp", "pip install ray-cpp==2.61.0"),
        ("2.48.0", "the cluster runs Ray 2.48.0", "pip install ray-cpp==2.48.0"),
        (RayInstall::UNSUPPORTED, "Ray 2.47.1, which is untested", "pip install ray==2.61.0"),
    ] {
        let cluster = Cluster::start(&RayInstall::plain(version), &[TWO_NPUS], &[]);
        let mut demo = Demo::new();
        demo.command = cluster.driver(&RayInstall::pinned(), demo.command);
        demo.assert_fails(cause, fix);
        cluster.assert_unharmed();
    }
}

#[test]
#[ignore = "slow"]
fn an_existing_cluster_and_store_are_used_and_left_running() {
    let reserved = tether::ReservedPort::new(Ipv4Addr::LOCALHOST.into()).unwrap();
    let port = reserved.number;
    let flags = ["--head", &format!("--port={port}"), r#"--resources={"NPU": 2}"#];
    let (head, store) =
        (RayInstall::pinned().start(None, &flags, &[]), yr::Worker::start().unwrap());

    let mut demo = Demo::new();
    RayInstall::pinned()
        .configure(&mut demo.command)
        .env("RAY_ADDRESS", format!("127.0.0.1:{port}"));
    demo.command
        .env("YR_DS_WORKER_HOST", "127.0.0.1")
        .env("YR_DS_WORKER_PORT", store.address().port().to_string());
    assert_eq!(demo.report(&safetensors(&json!({}), &[])), expected(0, &[]));
    // Nor does a private cluster's end touch them.
    Demo::new().report(&safetensors(&json!({}), &[]));
    assert!(head.is_running());
    store.connect().unwrap().health_check().unwrap();
}

#[test]
#[ignore = "slow"]
fn nothing_outlives_ctrl_c_or_a_kill() {
    for number in [libc::SIGINT, libc::SIGKILL] {
        let mut demo = Demo::new();
        let hear_ctrl_c = || {
            // SAFETY: restoring a default has no preconditions.
            unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
            Ok(())
        };
        // A shell's background jobs, as these tests may be, inherit that it is ignored.
        // SAFETY: the closure makes one async-signal-safe call.
        unsafe { demo.command.pre_exec(hear_ctrl_c) };
        let mut child = demo.command.process_group(0).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().starts_with("start the actors")));
        assert!(!demo.has_left_nothing());
        signal(child.id(), number);
        assert!(!child.wait().unwrap().success());
        wait_until("everything is gone", || demo.has_left_nothing());
    }
}

#[test]
#[ignore = "slow"]
fn nothing_outlives_a_panic() {
    let mut demo = Demo::new();
    let mut child = demo.command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    // Printing the next line to the closed pipe panics.
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("reach the datasystem")));
    drop(lines);
    assert_eq!(child.wait().unwrap().code(), Some(101));
    wait_until("everything is gone", || demo.has_left_nothing());
}

#[test]
fn npus_without_cann_are_not_simulated() {
    let mut demo = Demo::new();
    demo.command = with_npu_files(&demo.command, 2);
    demo.command.env_remove("RAY_ADDRESS").env_remove("RAY_ASCEND_SIM");
    demo.assert_fails("CANN was not found", "set_env.sh");
}

#[test]
fn a_bad_file_is_refused_with_its_fix() {
    let whole =
        safetensors(&json!({"a": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}}), &[1; 4]);
    let wrong_size =
        safetensors(&json!({"a": {"dtype": "F32", "shape": [4], "data_offsets": [0, 4]}}), &[1; 4]);
    let folder = tempfile::tempdir().unwrap();
    let cases: [(Option<&[u8]>, _, _); 6] = [
        (None, "No such file", "Check the path"),
        (Some(&whole[..whole.len() - 1]), "truncated", "again"),
        (Some(&whole[..20]), "truncated", "again"),
        (Some(b""), "not a safetensors file", "Give a model's"),
        (Some(b"version https://git-lfs.github.com/spec/v1"), "not a safetensors file", "Git LFS"),
        (Some(&wrong_size), "not a safetensors file", "Give a model's"),
    ];
    for (bytes, cause, fix) in cases {
        let file = folder.path().join("model.safetensors");
        bytes.iter().for_each(|bytes| fs::write(&file, bytes).unwrap());
        let mut demo = Demo::new();
        demo.command.arg("--weights").arg(file);
        demo.assert_fails(cause, fix);
    }
}

#[test]
fn a_bad_machine_or_setting_is_refused_with_its_fix() {
    let (home, taken) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let with = |variables: &[(&str, &str)]| {
        let mut demo = Demo::new();
        demo.command.envs(variables.iter().copied());
        demo
    };
    let new_home = ("RAY_ASCEND_HOME", home.path().to_str().unwrap());
    let no_python = ("PATH", "/nonexistent");
    with(&[new_home, no_python, ("CXX", "/nonexistent/c++")])
        .assert_fails("C++ compiler is needed", "set CXX");
    with(&[new_home, no_python, ("CXX", "/usr/bin/c++")])
        .assert_fails("Python is needed", "on PATH");
    with(&[new_home, ("RAY_ADDRESS", "127.0.0.1:1")]).assert_fails("refused", "unset RAY_ADDRESS");

    let port = taken.local_addr().unwrap().port().to_string();
    with(&[("YR_DS_WORKER_PORT", &port)]).assert_fails("in use", &port);
}
