//! `ray-ascend selftest`, as a user runs it.

use std::fs;
use std::process::{Command, Output, Stdio};

use ascend_sim_cdylib::{Layout, Toolkit};
use serde_json::Value;
use tempfile::TempDir;
use testkit::{with_npu_files, without_settings};

/// A folder to run in, with a file for the simulator's misuse.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn command(&self, words: &str) -> Command {
        let mut command = without_settings(Command::new(env!("CARGO_BIN_EXE_ray-ascend")));
        command.arg("selftest").args(words.split_whitespace()).current_dir(&self.0);
        command.env("RAY_ASCEND_SIM_LOG", self.0.path().join("misuse"));
        command
    }

    /// Runs on two NPUs, with these variables of the simulator.
    fn report(&self, words: &str, settings: &[(&str, &str)]) -> Report {
        let mut command = self.command(&format!("--simulate --json {words}"));
        command.envs(settings.iter().map(|(name, value)| (format!("RAY_ASCEND_SIM{name}"), value)));
        Report::of(command.output().unwrap())
    }

    fn misuse(&self) -> String {
        fs::read_to_string(self.0.path().join("misuse")).unwrap_or_default()
    }
}

struct Report(Value);

impl Report {
    #[track_caller]
    fn of(output: Output) -> Self {
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(errors.starts_with("The NPUs are SIMULATED"), "{errors}");
        let report = Self(serde_json::from_slice(&output.stdout).expect(&errors));
        assert_eq!(output.status.code(), Some(report.named("failed").len().min(1) as i32));
        assert_eq!(report.0["simulated"], true);
        report
    }

    fn checks(&self) -> impl Iterator<Item = &Value> {
        self.0["checks"].as_array().unwrap().iter()
    }

    fn named(&self, result: &str) -> Vec<&str> {
        let those = self.checks().filter(|check| check["result"] == result);
        those.map(|check| check["name"].as_str().unwrap()).collect()
    }

    fn check(&self, name: &str) -> &Value {
        self.checks().find(|check| check["name"] == name).unwrap()
    }

    #[track_caller]
    fn assert_says(&self, name: &str, result: &str, words: &str) {
        let check = self.check(name);
        let says_so = check["detail"].as_str().unwrap().contains(words);
        assert!(check["result"] == result && says_so, "{check}");
    }

    /// The check of torch_npu is left to the Python package's tests.
    #[track_caller]
    fn assert_all_passed(&self) {
        let mut skipped = self.named("skipped");
        skipped.retain(|name| !name.starts_with("torch_npu"));
        assert!(skipped.is_empty() && self.named("failed").is_empty(), "{:#}", self.0);
    }
}

#[track_caller]
fn assert_refused(mut command: Command, code: i32, words: &str) {
    let output = command.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(code) && errors.contains(words), "{errors}");
    assert!(!String::from_utf8_lossy(&output.stdout).contains("passed"));
}

#[test]
fn a_healthy_machine_passes_every_check_and_gets_one_report() {
    let (machine, cann) = (Machine::new(), tempfile::tempdir().unwrap());
    let mut command = machine.command("--json --devices 1,2,3");
    command.envs(Toolkit::new(Layout::Split).install(&cann).unwrap().variables());
    command.env("RAY_ASCEND_SIM", "4").env("RAY_ADDRESS", "127.0.0.1:1");
    let report = Report::of(with_npu_files(&command, 4).current_dir(&machine.0).output().unwrap());
    report.assert_all_passed();
    report.assert_says("devices", "passed", "1 (Ascend910B3), 2 (Ascend910B3), 3 (");
    assert!(report.named("passed").len() >= 38 && !report.0.to_string().contains("fault:"));
    assert!(report.check("objects: by hccl")["gb_per_s"].as_f64().unwrap() > 0.0);
    assert!(report.0["doctor"].to_string().contains("version 0.8.1"));

    let files = Vec::from_iter(fs::read_dir(&machine.0).unwrap().map(|one| one.unwrap().path()));
    let [file] = &files[..] else { panic!("{files:?}: {}", machine.misuse()) };
    assert_eq!(serde_json::from_slice::<Value>(&fs::read(file).unwrap()).unwrap(), report.0);
}

#[test]
fn an_old_machine_in_a_container_lacks_routes_and_fails_nothing() {
    let (machine, quirks) = (Machine::new(), "recorded-only,no-strides-within,own-container");
    let settings = [("_QUIRKS", quirks), ("_CHIP", "Ascend910A")];
    let report = machine.report("", &settings);
    assert!(report.named("failed").is_empty() && machine.misuse().is_empty(), "{:#}", report.0);
    report.assert_says("device: registered memory", "skipped", "CANN 9.2");
    report.assert_says("device: casts by an operator", "skipped", "saturates");
    report.assert_says("objects: through the store", "passed", "pinned buffers");
    report.assert_says("objects: by ipc", "skipped", "another container");
    report.assert_says("weights: by ipc", "skipped", "came by hccl");
    report.assert_says("hccl: all-gather-v", "skipped", "");
}

#[test]
fn wrong_bytes_a_crash_and_a_hang_each_fail_only_their_own_check() {
    let faults = "HcclReduce=5,HcclScatter=die,HcclBroadcast=hang";
    let settings = [("_FAULTS", faults), ("_QUIRKS", "garbled-recv")];
    let report = Machine::new().report("--only hccl: --timeout 60", &settings);
    report.assert_says("hccl: broadcast", "failed", "no answer in 15 s");
    report.assert_says("hccl: reduce", "skipped", "error 5");
    report.assert_says("hccl: all-gather", "passed", "");
    report.assert_says("hccl: scatter", "failed", "SIGKILL");
    assert_eq!(report.check("hccl: send-recv")["result"], "failed");
    report.assert_says("hccl: a minimal rank table", "passed", "");

    let report = Machine::new().report("--only device:", &[("_QUIRKS", "garbled-batch")]);
    assert_eq!(report.named("failed"), ["device: batched copies"]);
}

#[test]
fn faults_are_tried_when_asked_and_one_npu_skips_what_needs_two() {
    for chip in ["Ascend910B3", "Ascend910_9391"] {
        let report = Machine::new().report("--faults --only fault:", &[("_CHIP", chip)]);
        assert_eq!(report.named("passed").len(), 5, "{:#}", report.0);
    }
    let report = Machine::new().report("--only weights:", &[("", "1")]);
    assert_eq!(
        (report.named("skipped"), report.named("failed")),
        (vec!["weights: by hccl"], vec![])
    );
}

#[test]
fn the_report_has_no_secret() {
    let mut command = Machine::new().command("--simulate --json --only plain --report /dev/null");
    command.current_dir("/").env("RAY_ASCEND_SIM_CHIP", "hush-hush").env("A_TOKEN", "hush-hush");
    let report = Report::of(command.output().unwrap());
    report.assert_says("devices", "failed", "***");
    assert!(!report.0.to_string().contains("hush"));
}

#[test]
fn no_npu_a_busy_one_and_a_hidden_one_are_refused() {
    let machine = Machine::new();
    let with = |words, name, value| {
        let mut command = machine.command(words);
        command.env(name, value);
        command
    };
    assert_refused(machine.command("--json"), 1, "there is no NPU here");
    assert_refused(with("--simulate", "RAY_ASCEND_SIM_TAKEN_MB", "9000"), 1, "NPU 0 is busy");
    let hiding = with("--simulate --devices 0", "ASCEND_RT_VISIBLE_DEVICES", "1");
    assert_refused(hiding, 1, "NPU 0 is hidden");
    assert_refused(machine.command("--simulate --devices one"), 2, "one");
    assert_refused(machine.command("--simulate --only nothing"), 1, "no check has");
    assert_refused(machine.command("--simulate --hosts 127.0.0.1,127.0.0.2"), 1, "just one of");
}

#[test]
#[ignore = "slow"]
fn two_machines_check_their_link() {
    let (hosts, machine) = (testkit::two_hosts(), Machine::new());
    let words =
        format!("--simulate --json --only link: --hosts {},{}", hosts[0].ip(), hosts[1].ip());
    let running = hosts.each_ref().map(|host| {
        let mut command = host.adopt(machine.command(&words));
        command.current_dir(&machine.0).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.spawn().unwrap()
    });
    for report in running.map(|one| Report::of(one.wait_with_output().unwrap())) {
        assert!(report.named("failed").is_empty(), "{:#}", report.0);
        assert_eq!(
            report.named("passed").len(),
            8 + usize::from(report.named("skipped").is_empty())
        );
    }
    assert!(hosts[0].bytes_sent() > 8 << 20);

    let mut alone = hosts[0].adopt(machine.command(&format!("{words} --timeout 20")));
    let report = Report::of(alone.current_dir(&machine.0).output().unwrap());
    report.assert_says("link: the stores join", "failed", "did not come");
}
