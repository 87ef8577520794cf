//! Runs each example on simulated NPUs, as a user would.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use sdk_loader::PythonEnv;

fn run(example: &str) -> Vec<String> {
    // `cargo test` builds the examples into the folder beside this test's.
    let test = env::current_exe().unwrap();
    let mut program = Command::new(test.ancestors().nth(2).unwrap().join("examples").join(example));
    let python = PythonEnv::find("python-driver").expect("`cargo xtask test` installs it");
    program
        .env("RAY_ASCEND_SIM", "2")
        .env("PYTHON", python.program("python"))
        .env_remove("RAY_ADDRESS");
    program.env("DATASYSTEM_CLIENT_LOG_DIR", sdk_loader::home().unwrap().join("logs"));
    let output = program.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    // Ray's Python driver prints this whenever it starts a C++ actor.
    let is_ours = |line: &&str| !line.starts_with("create func=");
    String::from_utf8(output.stdout).unwrap().lines().filter(is_ours).map(str::to_owned).collect()
}

macro_rules! examples {
    ($($name:ident => [$($line:literal),*],)*) => {
        $(#[test]
        fn $name() {
            assert_eq!(run(stringify!($name)), [$($line),*]);
        })*

        #[test]
        fn every_example_is_run() {
            let files = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("examples")).unwrap();
            // The Python tests run the first, since it needs torch.
            assert_eq!(files.count(), ["candle_worker", $(stringify!($name)),*].len());
        }
    };
}

examples! {
    call_python => ["[0, 1, 2]", "[2, 0]", "Failed: KeyError: 'not'"],
    called_by_python => [
        "[0, 1, 4, 9, 16]",
        "30",
        "called_by_python::Squares::up_to: -1 is negative",
        "called_by_python::Squares::up_to: argument 1 failed: called_by_python::Squares::up_to: -2 is negative",
        "KeyError: 'end'"
    ],
    collectives => ["[3.0, 3.0, 3.0, 3.0]", "[3.0, 3.0, 3.0, 3.0]"],
    data_parallel => ["every worker found y = 3.000x + 1.000"],
    load_and_broadcast => ["worker 0 holds 262144 correct bytes", "worker 1 holds 262144 correct bytes"],
    rl_loop => [
        "step 1: 800000 tokens, mean reward 1",
        "a rollout actor was killed",
        "step 2: 400000 tokens, mean reward 2",
        "step 3: 800000 tokens, mean reward 3"
    ],
    transport_cpu => ["total reward 50000"],
    transport_npu => ["Yr: [1.0, 2.0, 3.0], on the reader's NPU: true", "Hccl: [1.0, 2.0, 3.0], on the reader's NPU: true"],
    weight_sync => [
        "worker has version Some(1): [0.5, 0.5, 0.5]",
        "worker has version Some(2): [1.0, 1.0, 1.0]",
        "late worker has version Some(2): [1.0, 1.0, 1.0]"
    ],
}
