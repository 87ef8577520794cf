//! With etcd, chooses the one worker that keeps the index of all objects: the *master*.
//!
//! Left to themselves, workers spread the index over every host, and then the loss of any reader
//! fails calls everywhere. They can have one master instead, but then name the first that ever used
//! this etcd, for good. So we replace that name once its worker is gone:
//!
//! - A worker that starts where no other runs names itself.
//! - Workers whose master has been gone for a while name one of themselves.
//! - A master that is restarted has an empty index, so it names itself again.
//!
//! Each naming begins a *term*, and the other workers [restart](super::head) when they see it.
//!
//! Workers that others have started take no part. Where only those run, ours does as they do.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use super::START_TIMEOUT;
use super::etcd::{Answer, Etcd, Member, Term, is_refusal};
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

/// One worker's part in the election.
#[derive(Debug)]
pub(super) struct Voter {
    etcd: Etcd,
    own: SocketAddr,
    term: Term,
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
                Ok(Finding::Term(term)) => {
                    return Ok(Some(Self { etcd, own, term, missed_since: None }));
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

    pub(super) fn master(&self) -> SocketAddr {
        self.term.master
    }

    /// Says whether a new term has begun. It may begin one, if the master is gone.
    pub(super) fn finds_new_term(&mut self) -> bool {
        let new = self.look().inspect_err(|_| self.missed_since = None).ok().flatten();
        new.map(|term| (self.term, self.missed_since) = (term, None)).is_some()
    }

    /// Call it when the worker has died, and until it succeeds.
    pub(super) fn report_death(&mut self) -> Answer<()> {
        if self.term.master == self.own
            && let Some(term) = self.etcd.begin_term(Some(&self.term), self.own)?
        {
            self.term = term;
        }
        Ok(())
    }

    fn look(&mut self) -> Answer<Option<Term>> {
        let (stored, master) = (self.etcd.term()?, self.term.master);
        if stored.as_ref().is_some_and(|stored| *stored != self.term) {
            return Ok(stored);
        }
        if master == self.own || self.etcd.has_member(master)? {
            self.missed_since = None;
        } else if self.missed_since.get_or_insert_with(Instant::now).elapsed() > TIME_TO_RETURN
            && !answers(master)
        {
            return self.etcd.begin_term(stored.as_ref(), self.own);
        }
        Ok(None)
    }
}

enum Finding {
    Term(Term),
    OthersCluster,
    NotYet,
}

/// `silent` has the time at which each master first gave no answer.
fn look_for_master(
    etcd: &Etcd,
    own: SocketAddr,
    silent: &mut HashMap<SocketAddr, Instant>,
) -> Answer<Finding> {
    let (ours, others): (Vec<_>, Vec<_>) =
        etcd.members()?.into_iter().partition(|member| member.entry.ends_with(MARK));
    let runs = |member: &Member| member.address != own && answers(member.address);
    let has_voters = ours.iter().any(runs);
    if !has_voters && others.iter().any(runs) {
        return Ok(Finding::OthersCluster);
    }
    let last = etcd.term()?;
    if let Some(term) = last.as_ref().filter(|term| term.master != own) {
        if answers(term.master) {
            return Ok(Finding::Term(term.clone()));
        }
        let since = silent.entry(term.master).or_insert_with(Instant::now);
        if has_voters || since.elapsed() < TIME_TO_OPEN {
            return Ok(Finding::NotYet);
        }
    }
    Ok(etcd.begin_term(last.as_ref(), own)?.map_or(Finding::NotYet, Finding::Term))
}

fn answers(worker: SocketAddr) -> bool {
    greet(worker, GREETING_TIMEOUT).is_ok()
}
