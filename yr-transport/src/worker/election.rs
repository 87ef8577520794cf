//! With etcd, chooses the one worker that keeps the index of all objects: the *master*.
//!
//! Left to themselves, workers spread the index over every host, and then the loss of any reader
//! fails calls everywhere. They can have one master instead, but then name the first that ever used
//! this etcd, for good. So we replace that name once its worker is gone:
//!
//! - A worker that starts where no other runs names itself.
//! - Workers whose master has been gone for a while name one of themselves.
//! - A worker that finds another name than its master's restarts, to follow the new one.
//!
//! Workers that others have started take no part. Where only those run, ours does as they do.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use super::START_TIMEOUT;
use super::etcd::{Etcd, Member, Roll, is_refusal};
use super::launch::{failed, parse_flags};
use super::options::{Cluster, WorkerOptions};
use crate::Result;
use crate::greeting::greet;

/// Our workers give this as their host's id, which shows in their entries in etcd.
pub(super) const MARK: &str = "ray-ascend";
/// Parts of the names of the flags with which users arrange the cluster themselves.
const OWN_ARRANGEMENTS: [&str; 5] = ["etcd", "master", "cluster_name", "host_id", "lossless"];

/// A worker that has just named itself is given this long to open its port.
const TIME_TO_OPEN: Duration = Duration::from_secs(5);
/// Replacing a master loses every object, so one that is only frozen or cut off may come back first.
const TIME_TO_RETURN: Duration = Duration::from_secs(20);
const GREETING_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const LOOK_PERIOD: Duration = Duration::from_secs(2);

/// One worker's part in the election.
#[derive(Debug)]
pub(super) struct Voter {
    etcd: Etcd,
    own: SocketAddr,
    pub(super) master: SocketAddr,
    next_look: Instant,
    missed_since: Option<Instant>,
}

impl Voter {
    /// Finds the master for the worker that is about to start at `own`. It gives `None` where the
    /// index is not ours to place.
    pub(super) fn join(options: &WorkerOptions, own: SocketAddr) -> Result<Option<Self>> {
        let Cluster::Etcd { address: addresses } = &options.cluster else { return Ok(None) };
        let flags = parse_flags(&options.arguments)?;
        if flags.iter().any(|(name, _)| OWN_ARRANGEMENTS.iter().any(|part| name.contains(part))) {
            return Ok(None);
        }
        let (etcd, start, mut silent) = (Etcd::at(addresses), Instant::now(), HashMap::new());
        loop {
            let obstacle = match look_for_master(&etcd, own, &mut silent) {
                Ok(Finding::Master(master)) => {
                    let next_look = Instant::now() + LOOK_PERIOD;
                    return Ok(Some(Self { etcd, own, master, next_look, missed_since: None }));
                }
                Ok(Finding::OthersCluster) => return Ok(None),
                Ok(Finding::NotYet) => format!(
                    "the worker that keeps the index for those that use etcd at {addresses} does \
                     not answer. Check that this host can reach the others"
                ),
                Err(error) if is_refusal(&error) => {
                    tracing::warn!(%error, "etcd has no open gateway, so all hosts keep the index");
                    return Ok(None);
                }
                Err(error) => {
                    format!("etcd at {addresses} does not answer: {error}. Check its health")
                }
            };
            if start.elapsed() > START_TIMEOUT {
                return Err(failed(obstacle));
            }
            thread::sleep(RETRY_PAUSE);
        }
    }

    /// Call it often. It says whether `master` has changed, so that the worker must restart.
    pub(super) fn finds_new_master(&mut self) -> bool {
        if Instant::now() < self.next_look {
            return false;
        }
        let named = self.watch().inspect_err(|_| self.missed_since = None).unwrap_or(self.master);
        self.next_look = Instant::now() + LOOK_PERIOD;
        std::mem::replace(&mut self.master, named) != named
    }

    fn watch(&mut self) -> Result<SocketAddr, ureq::Error> {
        let roll = self.etcd.roll()?;
        let named = roll.master.unwrap_or(self.master);
        if named != self.master || named == self.own || is_member(&roll, named) {
            self.missed_since = None;
            return Ok(named);
        }
        let is_gone = self.missed_since.get_or_insert_with(Instant::now).elapsed() > TIME_TO_RETURN;
        let has_won = is_gone && !answers(named) && self.etcd.name_master(&roll, self.own)?;
        Ok(if has_won { self.own } else { named })
    }
}

enum Finding {
    Master(SocketAddr),
    OthersCluster,
    NotYet,
}

/// `silent` has the time at which each master first gave no answer.
fn look_for_master(
    etcd: &Etcd,
    own: SocketAddr,
    silent: &mut HashMap<SocketAddr, Instant>,
) -> Result<Finding, ureq::Error> {
    let roll = etcd.roll()?;
    let (ours, others): (Vec<_>, Vec<_>) =
        roll.members.iter().partition(|member| member.entry.ends_with(MARK));
    let runs = |member: &Member| member.address != own && answers(member.address);
    let has_voters = ours.into_iter().any(runs);
    if !has_voters && others.into_iter().any(runs) {
        return Ok(Finding::OthersCluster);
    }
    if let Some(master) = roll.master.filter(|&master| master == own || answers(master)) {
        return Ok(Finding::Master(master));
    }
    let is_vacant = roll.master.is_none_or(|master| {
        !has_voters && silent.entry(master).or_insert_with(Instant::now).elapsed() > TIME_TO_OPEN
    });
    let has_won = is_vacant && etcd.name_master(&roll, own)?;
    Ok(if has_won { Finding::Master(own) } else { Finding::NotYet })
}

fn is_member(roll: &Roll, worker: SocketAddr) -> bool {
    roll.members.iter().any(|member| member.address == worker)
}

fn answers(worker: SocketAddr) -> bool {
    greet(worker, GREETING_TIMEOUT).is_ok()
}
