//! The checks. Each compares the bytes that arrived, and times its second round.

mod collectives;
mod device;
mod faults;
mod objects;
mod weights;

use std::time::Duration;

use anyhow::{Result, ensure};
use ascend_tensor::trial::FastRoute;
use ascend_tensor::{Device, PhysicalId, VisibleDevices};
use clap::ValueEnum;
use ray_ascend::doctor::{self, Status};
use ray_ascend::weights::Route;
use serde::{Deserialize, Serialize};

use super::crew::Cast;
use super::rank::Rank;
use super::report::Finding;
use crate::bench::collective::case::Collective;

/// Checks that one crew makes in turn.
pub(super) struct Group {
    pub(super) cast: Cast,
    pub(super) checks: Vec<Check>,
}

pub(super) struct Check {
    pub(super) name: String,
    pub(super) make: Box<Make>,
    pub(super) least_devices: usize,
    /// If it fails, the rest of its group would only use up the time.
    pub(super) is_needed_by_rest: bool,
}

type Make = dyn Fn(&Rank) -> Result<Finding>;

#[derive(Serialize, Deserialize)]
pub(super) struct Npu {
    pub(super) id: u32,
    pub(super) chip: String,
    pub(super) used_mb: usize,
}

fn check(name: impl Into<String>, make: impl Fn(&Rank) -> Result<Finding> + 'static) -> Check {
    Check { name: name.into(), make: Box::new(make), least_devices: 1, is_needed_by_rest: false }
}

impl Check {
    fn on_two_npus(self) -> Self {
        Self { least_devices: 2, ..self }
    }

    fn needed_by_rest(self) -> Self {
        Self { is_needed_by_rest: true, ..self }
    }
}

pub(super) fn all(with_faults: bool, with_link: bool) -> Vec<Group> {
    let by_script = |_: &Rank| anyhow::bail!("`with_torch.py` makes this check");
    let mut groups = vec![
        (Cast::One, alone()),
        (Cast::Two, between_two()),
        (Cast::All, of_collectives()),
        (Cast::Python, vec![check("torch_npu: objects, weights and a collective", by_script)]),
    ];
    if with_link {
        groups.push((Cast::OnePerHost, between_hosts()));
    }
    if with_faults {
        let faults = [
            check("fault: a peer stays away", faults::absent_peer).on_two_npus(),
            check("fault: one group ends as one begins", faults::overlapping_groups).on_two_npus(),
            check("fault: an export ends under its importer", faults::ended_export),
        ];
        // Each may leave its processes unfit.
        groups.extend(faults.map(|one| (Cast::Two, vec![one])));
    }
    groups.into_iter().map(|(cast, checks)| Group { cast, checks }).collect()
}

fn alone() -> Vec<Check> {
    let trial = |route| check(format!("device: {route}"), move |rank| device::trial(rank, route));
    let mut checks = vec![check("device: plain copies", device::copies).needed_by_rest()];
    checks.extend(FastRoute::LOCAL.map(trial));
    checks.extend([
        check("device: casts round as the host's", device::casts),
        check("objects: through the store", |rank| objects::staged(rank, 1)),
        check("objects: scattered, through the store", |rank| objects::staged(rank, 512)),
    ]);
    checks
}

fn between_two() -> Vec<Check> {
    let send =
        |route| check(format!("weights: by {route}"), move |rank| weights::send(rank, route));
    vec![
        check("objects: on the CPU", objects::on_cpu),
        check("objects: by ipc", objects::by_ipc),
        // Before any communicator, beside which this route is off.
        check("objects: by hccl", objects::by_hccl).on_two_npus(),
        send(Route::Ipc),
        send(Route::Hccl).on_two_npus(),
        send(Route::Ring),
        send(Route::Store),
        check("weights: published and pulled", weights::publish),
    ]
}

fn of_collectives() -> Vec<Check> {
    let each = Collective::value_variants().iter().map(|&collective| {
        let one = check(format!("hccl: {collective}"), move |it| collectives::time(it, collective));
        if collective == Collective::SendRecv { one.on_two_npus() } else { one }
    });
    let mut checks = vec![check("hccl: a communicator", collectives::join).needed_by_rest()];
    checks.extend(each);
    checks.extend([
        check("hccl: every dtype and reduction", collectives::dtypes),
        check("hccl: in place", collectives::in_place),
        check("hccl: a rank with no elements", collectives::empty_rank),
        check("hccl: queued calls, from another thread", collectives::queued),
        check("hccl: a subgroup in reverse order", collectives::subgroup).on_two_npus(),
        check("hccl: a minimal rank table", collectives::rank_table),
    ]);
    checks
}

fn between_hosts() -> Vec<Check> {
    let send =
        |route| check(format!("link: weights by {route}"), move |rank| weights::send(rank, route));
    vec![
        check("link: objects on the CPU", objects::on_cpu),
        send(Route::Store),
        check("link: weights published and pulled", weights::publish),
        check("link: objects by hccl", objects::by_hccl),
        check("link: all-reduce", |rank| collectives::time(rank, Collective::AllReduce))
            .needed_by_rest(),
        send(Route::Hccl),
    ]
}

/// The NPUs that this process can see. It opens none.
pub(super) fn list() -> Result<Vec<u32>> {
    let count = Device::count()?;
    ensure!(count > 0, "CANN finds no NPU. See whether `npu-smi info` does");
    let listed = |visible: VisibleDevices| visible.ids().iter().map(|id| id.0).collect();
    Ok(VisibleDevices::from_env()?.map_or_else(|| (0..count).collect(), listed))
}

pub(super) fn survey(id: u32) -> Result<Npu> {
    let device = Device::open_physical(PhysicalId(id))?;
    // These figures leave out what the system keeps for itself.
    let memory = device.memory_info()?;
    let used_mb = memory.total.saturating_sub(memory.free) >> 20;
    Ok(Npu { id, chip: device.chip_name().to_owned(), used_mb })
}

pub(super) fn examine(time: Duration) -> (Finding, doctor::Report) {
    let report = doctor::examine_for_python(time);
    let faults = report.checks.iter().filter_map(|check| {
        let line = format!("{}: {}. {}", check.name, check.detail, check.fix.as_ref()?);
        let is_failed = check.status == Status::Failed;
        Some(if is_failed { Finding::failed(line) } else { Finding::passed().with(line) })
    });
    (faults.fold(Finding::passed(), Finding::and), report)
}
