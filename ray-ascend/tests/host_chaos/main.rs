//! Publishes, pulls, puts and gets on the real datasystem, while hosts come and go.
//!
//! Each host is a network namespace. One process directs the test: it makes the calls of the
//! [`traffic`] all the time, plays one [`episode`] after another, and has a [`judge`] see each call.
//!
//! | `RAY_ASCEND_TEST_CHAOS_` | Chooses |
//! |---|---|
//! | `SEED` | Other episodes. It fixes each fault, but not how processes are scheduled |
//! | `EPISODES` | How many |
//! | `FAULTS` | Only some kinds, as in `Kill,Cut` |
//! | `STRICT=1` | The promised bounds on time, which only an idle machine can keep |

mod agent;
mod cluster;
mod episode;
mod judge;
mod member;
#[path = "../chaos/model.rs"]
mod model;
mod plan;
mod report;
mod traffic;

use std::sync::Mutex;
use std::{env, thread};

use testkit::{Host, RayInstall, role, test_as, without_settings};

use crate::cluster::{Cluster, Mode, RAY_ADDRESS};
use crate::episode::Fault;
use crate::judge::Judge;
use crate::plan::{Plan, Site};
use crate::report::Report;
use crate::traffic::Traffic;

#[test]
#[ignore = "slow"]
fn hosts_come_and_go_with_the_metastore() {
    run(Mode::Metastore);
}

#[test]
#[ignore = "slow"]
fn hosts_come_and_go_with_etcd() {
    run(Mode::Etcd);
}

#[test]
#[ignore = "slow"]
fn hosts_come_and_go_on_ray() {
    run(Mode::Ray);
}

/// Every process of a test is this program again, in some role.
fn run(mode: Mode) {
    let test = thread::current().name().unwrap().to_owned();
    match role().as_deref() {
        None => start_director(&test, mode),
        Some("director") => direct(test, mode),
        Some("store") => cluster::keep_store(),
        Some(_) => member::serve(),
    }
}

/// The director gets a process on the head's host, since Ray's driver must run on a node.
fn start_director(test: &str, mode: Mode) {
    // Each test keeps two cores busy, and Ray takes a node that starves for a dead one.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    // A killed host can't remove its files. The path is short, since sockets go deep inside.
    let files = tempfile::Builder::new().prefix("hc").tempdir_in("/tmp").unwrap();
    let mut director = Host::unplugged().adopt(without_settings(test_as(test, "director")));
    if mode == Mode::Ray {
        RayInstall::pinned().configure(&mut director).env("RAY_ADDRESS", RAY_ADDRESS);
    }
    let status = director.env("TMPDIR", files.path()).status().unwrap();
    assert!(status.success(), "the director failed, and has printed why");
}

fn direct(test: String, mode: Mode) {
    let seed = setting("RAY_ASCEND_TEST_CHAOS_SEED").unwrap_or(1);
    let kinds = faults();
    // A short run has each kind once.
    let episodes = setting("RAY_ASCEND_TEST_CHAOS_EPISODES").unwrap_or(kinds.len() as u64);
    let judge = Judge::new(setting("RAY_ASCEND_TEST_CHAOS_STRICT").is_some_and(|on| on != 0));
    // Dropped in reverse, so a failure prints the report after the hosts have ended.
    let mut report = Report::new(format!("{mode:?}, seed {seed}"), &judge);
    let (traffic, mut cluster) = (Traffic::new(&judge), Cluster::new(test, mode));
    for site in Site::AT_FIRST {
        traffic.enter(site, cluster.add(site));
    }

    traffic.during(|| {
        traffic.wait_for_progress(&Site::AT_FIRST, "at the start");
        for (number, episode) in (1..=episodes).zip(Plan::new(seed, mode, kinds)) {
            report.begin(number, &episode);
            let recovery = episode.play(number, &mut cluster, &traffic, &judge);
            report.end(number, &episode, recovery);
        }
    });
    traffic.empty_the_stores();
    assert!(judge.complaints().is_empty(), "promises were broken: see the list below");
}

fn faults() -> Vec<Fault> {
    let Ok(names) = env::var("RAY_ASCEND_TEST_CHAOS_FAULTS") else { return Fault::ALL.into() };
    let find = |name| {
        let fault = Fault::ALL.into_iter().find(|fault| format!("{fault:?}") == name);
        fault.unwrap_or_else(|| panic!("there is no fault {name:?}. Choose from {:?}", Fault::ALL))
    };
    names.split(',').map(find).collect()
}

fn setting(name: &str) -> Option<u64> {
    let text = env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is {text:?}. Set it to a number")))
}
