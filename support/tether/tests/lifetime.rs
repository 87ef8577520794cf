//! A server, its descendants and its folder end with their owner.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use tether::Tether;

const PATIENCE: Duration = Duration::from_secs(60);

/// A server with a child in another process group, as Ray's workers are. Returns the child's id.
fn start_server() -> (Tether, u32) {
    let mut tether = Tether::new("test-").unwrap();
    let script = "set -m; sleep 600 & echo $! > child; wait";
    tether.spawn(Command::new("bash").args(["-c", script])).unwrap();
    let child = || fs::read_to_string(tether.folder().join("child")).ok()?.trim().parse().ok();
    let child = tether.wait_until(PATIENCE, child).unwrap();
    assert!(is_alive(child));
    (tether, child)
}

fn is_alive(process: u32) -> bool {
    fs::read_to_string(format!("/proc/{process}/stat")).is_ok_and(|stat| !stat.contains(") Z"))
}

#[test]
fn dropping_ends_everything() {
    let (tether, child) = start_server();
    let (server, folder) = (tether.id().unwrap(), tether.folder().to_owned());
    drop(tether);
    assert!(!is_alive(server) && !is_alive(child) && !folder.exists());
}

#[test]
fn killing_the_owner_ends_everything() {
    if env::var_os("BE_THE_OWNER").is_some() {
        let (tether, child) = start_server();
        eprintln!("{child} {}", tether.folder().display());
        thread::sleep(PATIENCE);
        return;
    }
    let mut owner = Command::new(env::current_exe().unwrap());
    owner.args(["killing_the_owner", "--nocapture"]).env("BE_THE_OWNER", "1");
    let mut owner = owner.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(owner.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let (child, folder) = line.split_once(' ').unwrap();
    assert!(Path::new(folder).exists());

    owner.kill().unwrap();
    owner.wait().unwrap();
    let start = Instant::now();
    while PathBuf::from(folder).exists() {
        assert!(start.elapsed() < PATIENCE, "{folder} is still there");
        thread::sleep(Duration::from_millis(20));
    }
    assert!(!is_alive(child.parse().unwrap()));
}

#[test]
fn an_early_end_is_reported_with_the_output() {
    let mut tether = Tether::new("test-").unwrap();
    tether.spawn(Command::new("echo").arg("$not; expanded")).unwrap();
    let error = tether.wait_until(PATIENCE, || None::<()>).unwrap_err().to_string();
    assert!(error.contains("ended at once") && error.ends_with("$not; expanded"), "{error}");
}

#[test]
fn a_second_server_ends_all_of_the_first() {
    let (mut tether, child) = start_server();
    tether.spawn(Command::new("sleep").arg("600")).unwrap();
    tether.wait_until(PATIENCE, || (!is_alive(child)).then_some(())).unwrap();
    assert!(tether.is_running());
}

#[test]
fn a_dead_servers_id_does_not_pass_to_a_stranger() {
    // In a PID namespace of its own, where the test can choose the next process's id.
    if std::process::id() != 1 {
        let mut test = Command::new("unshare");
        test.args(["--pid", "--fork", "--mount-proc"]).arg(env::current_exe().unwrap());
        return assert!(test.arg("a_dead_servers_id").status().unwrap().success());
    }
    let [mut tether, mut stranger] = [(); 2].map(|()| Tether::new("test-").unwrap());
    // As some programs do. The kernel then reaps their children at once.
    // SAFETY: ignoring a signal touches no memory.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    tether.spawn(&Command::new("true")).unwrap();
    tether.wait_until(PATIENCE, || None::<()>).unwrap_err();

    fs::write("/proc/sys/kernel/ns_last_pid", (tether.id().unwrap() - 1).to_string()).unwrap();
    stranger.spawn(Command::new("sleep").arg("600")).unwrap();
    drop(tether);
    assert!(stranger.is_running());
}
