//! `ray-ascend selftest`: every collective and route on this machine's NPUs, with no Ray.
//!
//! This process opens no device. It has each [check](checks) made by a *crew* of children, which it
//! replaces after a failure. So a crash, a hang or a stopped device costs one check.

mod checks;
mod crew;
mod link;
pub(crate) mod rank;
mod report;

use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use ray_ascend::tensor::{VisibleDevices, is_simulated};
use ray_ascend::yr::WorkerOptions;

use self::checks::{Check, Group, Npu};
use self::crew::{Cast, Crew, Stage};
use self::link::Link;
use self::report::{Finding, Outcome, Report};
use crate::children::Program;
use crate::{setup, simulation};

const STORE_MB: u64 = 1024;
/// No check gets more than this part of the whole time.
const CHECKS_THAT_MAY_HANG: u32 = 4;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The NPUs to use, such as 0,1, numbered as in ASCEND_RT_VISIBLE_DEVICES [default: all that are visible]
    #[arg(long, value_name = "IDS")]
    devices: Option<VisibleDevices>,
    /// Use two simulated NPUs, which say nothing about real ones
    #[arg(long)]
    simulate: bool,
    /// Also have operations fail on purpose. An NPU may need a reset afterwards
    #[arg(long)]
    faults: bool,
    /// Also check the link between these two machines. Run the same command on both
    #[arg(long, value_name = "IP,IP", value_parser = link::parse_hosts)]
    hosts: Option<[IpAddr; 2]>,
    /// The first of two ports of the first machine, at which the two meet
    #[arg(long, default_value_t = 29571, value_parser = clap::value_parser!(u16).range(1..65535))]
    port: u16,
    /// Make only the checks whose names have this text
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: String,
    /// An NPU of whose memory more is in use counts as busy
    #[arg(long, value_name = "MIB", default_value_t = 1024)]
    busy_from_mb: usize,
    /// For this machine's checks together, and again for the link's
    #[arg(long, value_name = "SECONDS", default_value_t = 280)]
    #[arg(value_parser = clap::value_parser!(u16).range(4..))]
    timeout: u16,
    /// Where to write the report [default: a new ray-ascend-selftest-*.json here]
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Print the report, in place of a line for each check
    #[arg(long)]
    json: bool,
}

struct Run<'a> {
    arguments: &'a Arguments,
    stage: Stage<'a>,
    report: Report,
    ends: Instant,
}

pub(crate) fn run(arguments: &Arguments, program: &Program) -> Result<ExitCode> {
    if arguments.simulate && sdk_loader::variable("RAY_ASCEND_SIM").is_none() {
        sdk_loader::set_variable("RAY_ASCEND_SIM", "2");
    }
    ensure!(
        !simulation::is_needed(),
        "there is no NPU here: /dev has no davinci<N>. In a container, pass each in by \
         `--device`. To try the checks on the simulator, add --simulate"
    );
    let (local, between_hosts) = arguments.groups()?;
    let link = arguments.hosts.map(|hosts| Link::new(hosts, arguments.port)).transpose()?;
    let stage = Stage::new(program, arguments.given_devices()?)?;
    let report = Report::begin(is_simulated(), arguments.json);
    let mut run = Run { arguments, stage, report, ends: deadline::after(arguments.timeout()) };

    let has_devices = run.find_free_devices()?;
    let store = setup::install_datasystem();
    run.examine();
    if has_devices {
        let store = store.and_then(|()| Ok(WorkerOptions::new().size_mb(STORE_MB).start()?));
        run.stage.store = store.as_ref().map(|one| one.address()).map_err(|why| format!("{why:#}"));
        local.iter().for_each(|group| run.group(group, None));
    }
    if let Some(link) = link.filter(|_| has_devices) {
        run.across(link, &between_hosts);
    }
    run.report.end(arguments.report.as_deref())
}

impl Arguments {
    fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }

    /// Those for this machine alone, and those for the link.
    fn groups(&self) -> Result<(Vec<Group>, Vec<Group>)> {
        let mut groups = checks::all(self.faults, self.hosts.is_some());
        for group in &mut groups {
            group.checks.retain(|check| check.name.contains(&self.only));
        }
        groups.retain(|group| !group.checks.is_empty());
        ensure!(!groups.is_empty(), "no check has {:?} in its name. Change --only", self.only);
        Ok(groups.into_iter().partition(|group| group.cast != Cast::OnePerHost))
    }

    fn given_devices(&self) -> Result<Option<VisibleDevices>> {
        let (Some(given), Some(visible)) = (&self.devices, VisibleDevices::from_env()?) else {
            return Ok(self.devices.clone());
        };
        if let Some(id) = given.ids().iter().find(|&&id| visible.index_of(id).is_none()) {
            bail!("NPU {id} is hidden by ASCEND_RT_VISIBLE_DEVICES={visible}. Change either list");
        }
        Ok(Some(given.clone()))
    }
}

impl Run<'_> {
    fn time_for_check(&self) -> Duration {
        let left = self.ends.saturating_duration_since(Instant::now());
        left.min(self.arguments.timeout() / CHECKS_THAT_MAY_HANG)
    }

    /// Says whether there are any. A busy one is an error.
    fn find_free_devices(&mut self) -> Result<bool> {
        let start = Instant::now();
        let found = self.stage.survey(self.time_for_check());
        let most = self.arguments.busy_from_mb;
        if let Some(Npu { id, used_mb, .. }) = found.iter().flatten().find(|one| one.used_mb > most)
        {
            bail!(
                "NPU {id} is busy: {used_mb} MiB of its memory are in use. Name free ones with \
                 --devices. If `npu-smi info` shows no process on it, raise --busy-from-mb"
            );
        }
        let finding = found.map(|npus| {
            self.stage.devices = npus.iter().map(|npu| npu.id).collect();
            let listed = npus.iter().map(|Npu { id, chip, .. }| format!("{id} ({chip})"));
            Finding::passed().with(Vec::from_iter(listed).join(", "))
        });
        Ok(self.report.add("devices", start, finding) == Outcome::Passed)
    }

    /// `doctor`'s findings have the versions of the driver, CANN and the datasystem.
    fn examine(&mut self) {
        let start = Instant::now();
        let finding = self.stage.examine(self.time_for_check()).map(|(finding, examined)| {
            self.report.doctor = examined;
            finding
        });
        self.report.add("doctor", start, finding);
    }

    fn group(&mut self, group: &Group, mut link: Option<&mut Link>) {
        let (mut crew, mut lack) = (None, None);
        for (place, check) in group.checks.iter().enumerate() {
            let start = Instant::now();
            // After a failure, one side would otherwise be a check ahead.
            let met = link.as_mut().map_or(Ok(()), |link| link.meet(self.arguments.timeout()));
            let finding = match &lack {
                Some(needed) => Ok(Finding::skipped(format!("it needs {needed:?}"))),
                None => met.and_then(|()| {
                    let ready = self.check(check, group, &mut crew, link.as_deref());
                    ready.inspect_err(|_| crew = None)
                }),
            };
            let is_last = place + 1 == group.checks.len();
            // No process finalizes ACL, so how they end is a part of the check.
            let ended = crew.take_if(|_| is_last).map_or(Ok(()), Crew::finish);
            let outcome = self.report.add(&check.name, start, ended.and(finding));
            // An operation that HCCL refuses at its launch leaves the communicator poisoned.
            if outcome == Outcome::Skipped && group.cast == Cast::All {
                crew = None;
            }
            if outcome == Outcome::Failed && check.is_needed_by_rest {
                lack = Some(&check.name);
            }
        }
    }

    fn check(
        &self,
        check: &Check,
        group: &Group,
        crew: &mut Option<Crew>,
        link: Option<&Link>,
    ) -> Result<Finding> {
        if self.stage.devices.len() < check.least_devices && link.is_none() {
            return Ok(Finding::skipped(format!("it needs {} NPUs", check.least_devices)));
        }
        let time = self.time_for_check();
        ensure!(!time.is_zero(), "no time is left. Raise --timeout, or choose by --only");
        match crew {
            Some(crew) => crew,
            None => crew.insert(self.stage.crew(group.cast, link)?),
        }
        .check(&check.name, time)
    }

    fn across(&mut self, mut link: Link, groups: &[Group]) {
        let start = Instant::now();
        let store = link.join_stores(self.arguments.timeout(), STORE_MB);
        self.ends = deadline::after(self.arguments.timeout());
        let joined = store.map(|store| self.stage.store = Ok(store));
        if self.report.add("link: the stores join", start, joined.map(|()| Finding::passed()))
            == Outcome::Passed
        {
            groups.iter().for_each(|group| self.group(group, Some(&mut link)));
            // The first machine's store must last until the other is done too.
            let _ = link.meet(self.arguments.timeout() / CHECKS_THAT_MAY_HANG);
        }
    }
}
