//! Send and receive among processes, with simulated NPUs, on one host or two, while some are lost.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;
use std::{slice, thread};

use ascend_tensor::{DType, Device, DeviceIndex};
use ray_ascend_weights::internals::{Intake, Step};
use ray_ascend_weights::{Layout, Piece, ReceiveOptions, Route, SendOptions};
use serde::{Deserialize, Serialize};
use testkit::{Host, PATIENCE, Process, freeze, hear, kill, role, say, thaw};
use yr_transport::{Result, Worker, WorkerOptions};

use crate::support::*;

const SHAPE: [usize; 2] = [1024, 1536];

/// One of two trainers, or of two workers that hold half of the columns each.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Role {
    store: SocketAddr,
    trains: bool,
    rank: usize,
    on_npu: bool,
}

#[derive(Serialize, Deserialize)]
enum Order {
    /// Sends or receives this version. The others may be silent for so long.
    Sync(u64, Duration, Vec<Route>),
    Inject(String),
    /// From now on, the worker takes a tensor at a time.
    TakeInSteps,
}

#[derive(Debug, Serialize, Deserialize)]
struct Report {
    error: Option<String>,
    /// In a worker, the version that it claims. Every byte has been compared.
    version: Option<u64>,
    /// Of this call: by IPC, HCCL, the ring and the store.
    used: [bool; 4],
    bytes_through_host: u64,
    warnings: Vec<String>,
}

fn act(Role { store, trains, rank, on_npu }: Role) {
    let (client, checkpoint) = (connect(store), matrices(4, SHAPE));
    sdk_loader::set_variable("RAY_ASCEND_SIM", "4");
    let index = DeviceIndex((rank + 2 * usize::from(trains)) as u32);
    let (device, mut layout) = (on_npu.then(|| Device::open(index).unwrap()), Layout::new());
    for (name, _) in &checkpoint {
        let half = SHAPE[1] / 2;
        let piece = Piece::of(name, SHAPE).narrow(1, rank * half..(rank + 1) * half);
        // One of them is transposed.
        match name == "w0" {
            true => layout.insert(name, [half, SHAPE[0]], [piece.axes([1, 0])]).unwrap(),
            false => layout.insert(name, [SHAPE[0], half], [piece]).unwrap(),
        }
    }
    let mut trainer =
        Trainer::all::<2>(&client, "sent", &checkpoint).into_iter().nth(rank).unwrap();
    let mut worker =
        Reader::new(&client, "sent", layout.clone(), DType::BF16).on(device.filter(|_| !trains));
    let mut intake = None;
    testkit::warnings();
    while let Some(line) = hear() {
        let (version, wait, avoided) = match serde_json::from_str(&line).unwrap() {
            Order::Sync(version, wait, avoided) => (version, wait, avoided),
            Order::Inject(faults) => {
                ascend_sim::inject(&faults).unwrap();
                continue;
            }
            Order::TakeInSteps => {
                intake = Some(Intake::new("sent".into()).unwrap());
                continue;
            }
        };
        let shards =
            trains.then(|| on(device, Values::new(version).local(&trainer.layout, DType::F32)));
        let count = |trainer: &Trainer, worker: &Reader, intake: &Option<Intake>| {
            let (mut by, copied) =
                (trainer.publisher.bytes_sent(), on_npu.then(ascend_sim::copied));
            by += intake.as_ref().map_or(worker.puller.stats(), |one| one.stats).bytes_by_route;
            (
                [by.ipc, by.hccl, by.ring, by.store],
                copied.map_or(0, |all| all.to_host + all.to_device),
            )
        };
        let (before, mut taken) = (count(&trainer, &worker, &intake), None);
        let outcome = match (&shards, &mut intake) {
            (Some(shards), _) => {
                let options =
                    avoided.into_iter().fold(sending(rank, 2, 2).wait(wait), SendOptions::avoid);
                trainer.publisher.send(&client, version, shards, &options)
            }
            (None, None) => worker.receive(rank, 2).map(drop),
            (None, Some(intake)) => {
                take_in_steps(intake, &mut worker, &layout, rank).map(|one| taken = Some(one))
            }
        };
        let (after, version) =
            (count(&trainer, &worker, &intake), taken.or(worker.puller.version()));
        assert!(version.is_none_or(|version| worker.holds(Values::new(version))));
        let report = Report {
            error: outcome.err().map(|error| error.to_string()),
            version,
            used: std::array::from_fn(|route| after.0[route] > before.0[route]),
            bytes_through_host: after.1 - before.1,
            warnings: testkit::warnings(),
        };
        say(serde_json::to_string(&report).unwrap());
    }
    assert!(!on_npu || ascend_sim::take_misuse().is_empty());
}

fn take_in_steps(
    intake: &mut Intake,
    worker: &mut Reader,
    layout: &Layout,
    rank: usize,
) -> Result<u64> {
    let Reader { client, model, .. } = worker;
    let found = intake.meet(client, &ReceiveOptions::new(rank, 2).wait(PATIENCE))?;
    let version = found.version;
    intake.choose(found)?;
    assert!(intake.checkpoint(client)?.keys().eq(model.keys()));
    for (local, tensor) in layout.tensors().iter().zip(model.values_mut()) {
        let layout = Layout::from_tensors(vec![local.clone()]).unwrap();
        let step = Step::new(&layout, vec![DType::BF16], None)?;
        intake.check(client, &step)?;
        intake.take(client, &step, slice::from_mut(tensor))?;
    }
    intake.end(None);
    assert_eq!(intake.stats.plans, layout.tensors().len() as u64);
    Ok(version)
}

fn is_child() -> bool {
    role().map(|role| act(serde_json::from_str(&role).unwrap())).is_some()
}

struct Member(Process);

impl Member {
    fn command(role: Role) -> Command {
        testkit::test_as(thread::current().name().unwrap(), &serde_json::to_string(&role).unwrap())
    }

    fn start(role: Role, host: Option<&Host>) -> Self {
        Self(Process::spawn(match host {
            Some(host) => host.adopt(Self::command(role)),
            None => Self::command(role),
        }))
    }

    fn order(&mut self, order: &Order) {
        self.0.say(serde_json::to_string(order).unwrap());
    }

    fn inject(&mut self, faults: &str) {
        self.order(&Order::Inject(faults.into()));
    }

    fn report(&mut self) -> Report {
        serde_json::from_str(&self.0.hear()).unwrap()
    }

    #[track_caller]
    fn expect_error(&mut self, words: &str) -> Report {
        let report = self.report();
        assert!(report.error.as_ref().is_some_and(|error| error.contains(words)), "{report:?}");
        report
    }
}

/// The trainers, and then the workers.
struct Job([Member; 4]);

impl Job {
    fn on_one_host(store: &Worker, on_npu: bool) -> Self {
        Self([0, 1, 2, 3].map(|place| Member::start(role_at(place, store, on_npu), None)))
    }

    fn begin(&mut self, version: u64, wait: Duration, avoided: &[Route]) {
        self.0.iter_mut().for_each(|one| one.order(&Order::Sync(version, wait, avoided.to_vec())));
    }

    #[track_caller]
    fn sync(&mut self, version: u64, wait: Duration, avoided: &[Route]) -> [Report; 4] {
        self.begin(version, wait, avoided);
        let reports = self.0.each_mut().map(Member::report);
        assert!(reports.iter().all(|one| one.error.is_none()), "{reports:?}");
        assert!(reports[2..].iter().all(|one| one.version == Some(version)), "{reports:?}");
        reports
    }

    #[track_caller]
    fn sync_by(&mut self, route: Route, version: u64, avoided: &[Route]) -> [Report; 4] {
        let reports = self.sync(version, PATIENCE, avoided);
        assert!(reports.iter().all(|one| one.used == only(&[route])), "{reports:?}");
        reports
    }

    fn finish(self) {
        assert!(self.0.into_iter().all(|one| one.0.finish().success()));
    }
}

fn role_at(place: usize, store: &Worker, on_npu: bool) -> Role {
    Role { store: store.address(), trains: place < 2, rank: place % 2, on_npu }
}

fn only(routes: &[Route]) -> [bool; 4] {
    [Route::Ipc, Route::Hccl, Route::Ring, Route::Store].map(|route| routes.contains(&route))
}

#[test]
fn npu_tensors_take_every_route_and_by_the_first_two_stay_off_the_host() {
    if is_child() {
        return;
    }
    let (store, routes) = (store(256), [Route::Ipc, Route::Hccl, Route::Ring, Route::Store]);
    let mut job = Job::on_one_host(&store, true);
    job.0[3].order(&Order::TakeInSteps);
    for (version, best) in (1..).zip([0, 1, 2, 3, 1, 0]) {
        let reports = job.sync_by(routes[best], version, &routes[..best]);
        // Trials take a few bytes.
        assert!(
            reports.iter().all(|one| (one.bytes_through_host < 64 << 10) == (best < 2)),
            "{reports:?}"
        );
    }
    job.finish();
}

#[test]
fn a_route_that_is_refused_or_breaks_midway_gives_way_to_the_next() {
    if is_child() {
        return;
    }
    let store = store(256);
    let mut job = Job::on_one_host(&store, true);
    job.0[2..].iter_mut().for_each(|worker| worker.inject("aclrtIpcMemImportByKey=507899"));
    // A device links one pair at a time, so a pair that broke in its first slot would delay the others.
    job.sync_by(Route::Hccl, 1, &[]);
    job.0[3].inject("aclrtIpcMemImportByKey=507899,HcclRecv@2=4");
    let reports = job.sync(2, Duration::from_secs(60), &[]);
    assert_eq!(
        [reports[2].used, reports[3].used],
        [only(&[Route::Hccl]), only(&[Route::Hccl, Route::Ring])]
    );
    job.sync(3, PATIENCE, &[]);
}

#[test]
fn a_route_that_fails_its_trial_gives_way_to_the_next_with_one_line() {
    if is_child() {
        return;
    }
    let store = store(256);
    for (name, value, route, reasons) in [
        ("QUIRKS", "garbled-ipc", Route::Hccl, &["wrong bytes"][..]),
        ("QUIRKS", "own-container,garbled-recv", Route::Ring, &["container", "wrong bytes"]),
        ("PEER_PROCESSES", "0", Route::Hccl, &["peer access"]),
    ] {
        let mut job = Job([0, 1, 2, 3].map(|place| {
            let mut command = Member::command(role_at(place, &store, true));
            command.env(format!("RAY_ASCEND_SIM_{name}"), value);
            Member(Process::spawn(command))
        }));
        job.sync_by(route, 1, &[]);
        for Report { warnings, .. } in &job.sync_by(route, 2, &[])[2..] {
            assert_eq!(warnings.len(), reasons.len(), "{warnings:?}");
            assert!(warnings.iter().zip(reasons).all(|(line, reason)| line.contains(reason)));
            assert!(warnings.last().unwrap().contains(&format!("take the route {route}")));
        }
        job.finish();
    }
}

#[test]
fn a_worker_that_dies_midway_or_is_frozen_costs_the_other_nothing_and_its_successor_is_found() {
    if is_child() {
        return;
    }
    let store = store(256);
    let mut job = Job::on_one_host(&store, true);
    job.sync_by(Route::Ipc, 1, &[]);
    job.0[3].inject("aclrtMemcpyAsync@2=die");
    job.begin(2, PATIENCE, &[]);
    assert_eq!(job.0[2].report().version, Some(2));
    job.0[..2].iter_mut().for_each(|one| drop(one.expect_error("workers [1] did not get it")));

    job.0[3] = Member::start(role_at(3, &store, true), None);
    job.sync_by(Route::Ipc, 3, &[]);
    freeze(job.0[3].0.id());
    job.begin(4, PATIENCE, &[]);
    assert_eq!(job.0[2].report().version, Some(4));
    thaw(job.0[3].0.id());
    assert_eq!(job.0[3].report().version, Some(4));
    assert!(job.0[..2].iter_mut().all(|one| one.report().error.is_none()));
}

#[test]
fn a_trainer_that_dies_midway_leaves_no_version_and_two_runs_never_mix() {
    if is_child() {
        return;
    }
    let store = store(256);
    let mut job = Job::on_one_host(&store, true);
    job.sync_by(Route::Ring, 1, &[Route::Ipc, Route::Hccl]);
    job.0[1].inject("aclrtIpcMemGetExportKey@2=die");
    job.begin(2, PATIENCE, &[Route::Hccl]);
    let versions = [2, 3].map(|place| job.0[place].expect_error("trainer 1").version);
    assert!(versions.iter().all(|version| *version != Some(2)));
    // Its call must end before it can take part in the next.
    kill(job.0[0].0.id());

    (0..2).for_each(|place| job.0[place] = Member::start(role_at(place, &store, true), None));
    job.sync_by(Route::Ipc, 3, &[]);
}

#[test]
#[ignore = "slow"]
fn between_hosts_npu_tensors_go_by_hccl_and_others_by_the_store_at_one_copy() {
    if is_child() {
        return;
    }
    let hosts = testkit::two_hosts();
    let options = |host: &Host| WorkerOptions::new().size_mb(256).host(host.ip());
    let head = hosts[0].run(|| options(&hosts[0]).start().unwrap());
    let joined =
        hosts[1].run(|| options(&hosts[1]).join(head.metastore().unwrap()).start().unwrap());
    for (on_npu, route) in [(true, Route::Hccl), (false, Route::Store)] {
        let start = |place| {
            Member::start(
                role_at(place, [&head, &joined][place / 2], on_npu),
                Some(&hosts[place / 2]),
            )
        };
        let mut job = Job([0, 1, 2, 3].map(start));
        job.sync_by(route, 1, &[]);
        let (before, held) = (hosts[0].bytes_sent(), (4 * SHAPE[0] * SHAPE[1] * 2) as u64);
        job.sync_by(route, 2, &[]);
        // The simulator's HCCL puts none of its bytes on the link.
        let (least, sent) = (if on_npu { 0 } else { held }, hosts[0].bytes_sent() - before);
        assert!((least..least + held / 10).contains(&sent), "{sent}");
        job.finish();
    }
}
