//! `ray-ascend bench transport`, as a user runs it.

use std::process::{Command, Output};

use serde_json::Value;
use testkit::{RayInstall, two_hosts};

fn bench(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ray-ascend"));
    command.args(["bench", "transport"]).args(words.split(' ')).env_remove("RAY_ADDRESS");
    command
}

fn errors(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// Expects a correct row for each of these workloads, whose bytes the sender stored once.
fn assert_rows(command: &mut Command, expected: &[(&str, u64)]) {
    let output = command.arg("--json").output().unwrap();
    assert!(output.status.success(), "{}", errors(&output));
    let lines = String::from_utf8(output.stdout).unwrap();
    assert_eq!(lines.lines().count(), expected.len(), "{lines}");
    for (line, &(workload, bytes)) in lines.lines().zip(expected) {
        let row: Value = serde_json::from_str(line).unwrap();
        assert!(row["workload"] == workload && row["correct"] == true, "{row}");
        assert_eq!(row["stored_bytes"], bytes);
        for figure in
            ["median_s", "first_s", "memcpy_s", "sender_extra_bytes", "reader_extra_bytes"]
        {
            assert!(row[figure].as_f64().unwrap() > 0.0, "{row}");
        }
    }
}

#[test]
fn four_readers_cost_the_sender_one_copy() {
    let mut command = bench("--readers 4 --workload 300x4099 --workload 1x2048KiB");
    assert_rows(&mut command, &[("300x4099B", 300 * 4099), ("1x2MiB", 2 << 20)]);
}

#[test]
#[ignore = "slow"]
fn tensors_written_in_place_reach_another_node() {
    let ([first, second], ray) = (two_hosts(), RayInstall::pinned());
    let address = format!("{}:6379", first.ip());
    let _head = ray.start(Some(&first), &["--head"], &[]);
    let mut command = first.adopt(bench("--across-nodes --in-place --workload 3x1MiB"));
    ray.configure(&mut command).env("RAY_ADDRESS", &address);

    let alone = command.output().unwrap();
    assert_eq!(alone.status.code(), Some(1));
    assert!(errors(&alone).contains("needs a second node"), "{}", errors(&alone));

    let _node = ray.start(Some(&second), &["--address", &address], &[]);
    assert_rows(&mut command, &[("3x1MiB", 3 << 20)]);
}

#[test]
fn misuse_is_refused_with_its_fix() {
    for (words, fix) in [
        ("--workload 32KiB", "COUNTxSIZE"),
        ("--workload 1x2TB", "COUNTxSIZE"),
        ("--workload 0x4KiB", "from 1 byte"),
        ("--workload 99999999999x99999999GiB", "to 1 TiB"),
        ("--readers 0", "1..=255"),
    ] {
        let output = bench(words).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(errors(&output).contains(fix), "{}", errors(&output));
    }
}
