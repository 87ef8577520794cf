//! Gets a placement group onto usable nodes, and keeps it there.
//!
//! The group that is handed out is *confined*: its bundles' selector lists the usable nodes, also
//! for when Ray moves it. If that finds no room, a *trial* group is asked for instead, on any node
//! that is not known to be unusable. An autoscaler sees that demand, and a later node can take it.
//! Once the trial has landed, its nodes are inspected, it is removed, and a confined group is asked
//! for again.
//!
//! Ray 2.48 ignores a bundle's selector. If one of its unusable nodes could take a bundle, we choose
//! the nodes ourselves, and *pin* each bundle to one by asking for that node's own resource. Any
//! group that has landed on usable nodes is then handed out, and its tasks carry the selector.

use std::time::{Duration, Instant};
use std::{slice, thread};

use super::bundles::{self, Bundles, Strategy};
use super::resources::{PIN_AMOUNT, Request, fits};
use super::survey::Survey;
use super::{Scheduler, feasibility};
use crate::error::{ErrorKind, Result};
use crate::ids::Id;
use crate::records::{self, Node};

pub(super) const POLL: Duration = Duration::from_millis(200);
/// How long a confined or pinned group may wait for room. Later nodes could not take it.
const PATIENCE: Duration = Duration::from_secs(5);

/// A group that has been asked for.
pub(super) struct Attempt {
    group: Bundles,
    is_trial: bool,
    gives_up: Option<Instant>,
}

impl Scheduler {
    /// Waits until every bundle is reserved on a usable node.
    pub(crate) fn reserve(
        &self,
        wanted: &[Request],
        strategy: Strategy,
        timeout: Duration,
        waits_for_nodes: bool,
    ) -> Result<Bundles> {
        if !waits_for_nodes {
            feasibility::check_group(wanted, strategy, &*self.inspector.survey()?)?;
        }
        let (deadline, mut attempt) = (deadline::after(timeout), None);
        self.advance(&mut attempt, wanted, strategy)?;
        loop {
            match &attempt {
                Some(attempt) => attempt.group.wait()?,
                None => thread::sleep(POLL),
            }
            if let Some(group) = self.advance(&mut attempt, wanted, strategy)? {
                return Ok(group);
            }
            if Instant::now() >= deadline {
                return Err(ErrorKind::TimedOut.because(format!(
                    "no room for {} bundles ({strategy:?}) after {timeout:?}. {}. End the actors \
                     that hold those, or add nodes",
                    wanted.len(),
                    feasibility::declared(&*self.inspector.survey()?),
                )));
            }
        }
    }

    /// Takes the next step without waiting for room. Gives the group once it is on usable nodes.
    pub(super) fn advance(
        &self,
        attempt: &mut Option<Attempt>,
        wanted: &[Request],
        strategy: Strategy,
    ) -> Result<Option<Bundles>> {
        let landed_on =
            attempt.as_ref().map(|attempt| attempt.group.nodes()).transpose()?.flatten();
        let is_late =
            |attempt: &Attempt| attempt.gives_up.is_some_and(|time| time < Instant::now());
        let needs_trial = landed_on.is_none() && attempt.is_some();
        if needs_trial && !attempt.as_ref().is_some_and(is_late) {
            return Ok(None);
        }
        let survey = self.inspector.survey()?;
        let is_usable = landed_on.is_some_and(|nodes| survey.are_usable(&nodes));
        if let Some(landed) = attempt.take().filter(|attempt| is_usable && !attempt.is_trial) {
            return Ok(Some(landed.group));
        }
        *attempt = self.ask(wanted, strategy, &survey, needs_trial)?;
        Ok(None)
    }

    /// Replaces a group of one bundle with one of this `id`, which can't leave the usable nodes.
    pub(super) fn rename(
        &self,
        old: Bundles,
        id: &Id,
        request: &Request,
    ) -> Result<Option<Bundles>> {
        let (survey, landed_on) = (self.inspector.survey()?, old.nodes()?.unwrap_or_default());
        let node = survey.usable.iter().find(|node| landed_on.contains(&node.id));
        let Some(node) = node.filter(|_| self.can_rename(&survey)) else { return Ok(None) };
        let bundle = if self.confines { request.clone() } else { pinned(request, node) };
        drop(old);
        let bundles = slice::from_ref(&bundle);
        let selector = survey.selector(bundles);
        Bundles::create(&self.native, id.clone(), bundles, Strategy::Pack, &selector).map(Some)
    }

    /// A pin names an address, so it can't tell two nodes of one host apart.
    pub(super) fn can_rename(&self, survey: &Survey) -> bool {
        let shares_address =
            |node: &Node| survey.usable.iter().any(|usable| usable.address == node.address);
        self.confines || !survey.unusable.iter().any(|(node, _)| shares_address(node))
    }

    /// `None` if the bundles must be pinned, and the usable nodes have no room now.
    fn ask(
        &self,
        wanted: &[Request],
        strategy: Strategy,
        survey: &Survey,
        needs_trial: bool,
    ) -> Result<Option<Attempt>> {
        let could_take_one = |node: &Node| wanted.iter().any(|bundle| fits(bundle, node));
        let is_trial = self.confines && (needs_trial || !survey.usable.iter().any(could_take_one));
        let soon = Some(Instant::now() + PATIENCE);
        let (bundles, selector, gives_up) = if self.confines && !is_trial {
            (wanted.to_vec(), survey.selector(wanted), soon)
        } else if self.confines || !survey.unusable.iter().any(|(node, _)| could_take_one(node)) {
            (wanted.to_vec(), survey.except_unusable(), None)
        } else {
            let free = records::with_free_resources(&self.native, &survey.usable)?;
            let Some(nodes) = bundles::plan(wanted, strategy, &free) else { return Ok(None) };
            let bundles = wanted.iter().zip(&nodes).map(|(bundle, node)| pinned(bundle, node));
            (bundles.collect(), survey.except_unusable(), soon)
        };
        let id = bundles::new_id(&self.native)?;
        let group = Bundles::create(&self.native, id, &bundles, strategy, &selector)?;
        Ok(Some(Attempt { group, is_trial, gives_up }))
    }
}

fn pinned(bundle: &Request, node: &Node) -> Request {
    let is_pinned = bundle.iter().any(|(name, _)| *name == node.pin());
    bundle.iter().cloned().chain((!is_pinned).then(|| (node.pin(), PIN_AMOUNT))).collect()
}
