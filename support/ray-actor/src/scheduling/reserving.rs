//! Gets a placement group onto usable nodes.
//!
//! A group is asked for on any node that is not known to be unusable, so that an autoscaler sees
//! the demand and a later node can take it. Where it lands is then inspected, and if one of those
//! nodes is unusable, the group is removed and asked for again.
//!
//! Ray 2.48 ignores a bundle's selector. If one of its unusable nodes could take a bundle, we choose
//! the nodes ourselves, and *pin* each bundle to one by asking for that node's own resource.

use std::slice;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::bundles::{self, Bundles, Strategy};
use super::inspection::Inspector;
use super::resources::{PIN_AMOUNT, Request, fits};
use super::survey::Survey;
use crate::error::Result;
use crate::ids::Id;
use crate::launch::Launch;
use crate::native::Native;
use crate::records::{self, Node};

pub(super) const POLL: Duration = Duration::from_millis(200);
/// Others may take the nodes that we chose, so a pinned group that waits this long is given up.
const PINNED_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Reserver {
    native: Arc<Native>,
    inspector: Arc<Inspector>,
    has_selectors: bool,
}

/// A group that has been asked for.
#[derive(Debug)]
pub(super) struct Attempt {
    group: Bundles,
    gives_up: Option<Instant>,
}

impl Attempt {
    /// Returns after a second, or as soon as the group has landed.
    pub(super) fn wait(&self) -> Result<()> {
        self.group.wait()
    }
}

impl Reserver {
    pub(super) fn new(native: &Arc<Native>, inspector: &Arc<Inspector>, launch: &Launch) -> Self {
        let (native, inspector) = (Arc::clone(native), Arc::clone(inspector));
        Self { native, inspector, has_selectors: launch.has_ray_since(54) }
    }

    /// Takes the next step without waiting for room. Gives the group once it is on usable nodes.
    pub(super) fn advance(
        &self,
        attempt: &mut Option<Attempt>,
        wanted: &[Request],
        strategy: Strategy,
    ) -> Result<Option<Bundles>> {
        let Some(Attempt { group, gives_up }) = attempt else {
            *attempt = self.ask(wanted, strategy)?;
            return Ok(None);
        };
        let Some(landed_on) = group.nodes()? else {
            if gives_up.is_some_and(|time| time < Instant::now()) {
                *attempt = None;
            }
            return Ok(None);
        };
        let is_usable = self.inspector.survey()?.are_usable(&landed_on);
        Ok(attempt.take().filter(|_| is_usable).map(|attempt| attempt.group))
    }

    /// Replaces a one-bundle `probe` with a group of this `id`, which can't leave the usable nodes.
    pub(super) fn confine(
        &self,
        probe: Bundles,
        id: &Id,
        request: &Request,
    ) -> Result<Option<Bundles>> {
        let (survey, landed_on) = (self.inspector.survey()?, probe.nodes()?.unwrap_or_default());
        let node = survey.usable.iter().find(|node| landed_on.contains(&node.id));
        let Some(node) = node.filter(|_| self.can_confine(&survey)) else { return Ok(None) };
        let bundle = if self.has_selectors { request.clone() } else { pinned(request, node) };
        drop(probe);
        let (bundles, selector) = (slice::from_ref(&bundle), survey.selector(request));
        Bundles::create(&self.native, id.clone(), bundles, Strategy::Pack, &selector).map(Some)
    }

    /// A pin names an address, so it can't tell two nodes of one host apart.
    pub(super) fn can_confine(&self, survey: &Survey) -> bool {
        let shares_address =
            |node: &Node| survey.usable.iter().any(|usable| usable.address == node.address);
        self.has_selectors || !survey.unusable.iter().any(|(node, _)| shares_address(node))
    }

    /// `None` if the bundles must be pinned, and the usable nodes have no room now.
    fn ask(&self, wanted: &[Request], strategy: Strategy) -> Result<Option<Attempt>> {
        let survey = self.inspector.survey()?;
        let could_take_one = |node: &Node| wanted.iter().any(|bundle| fits(bundle, node));
        let (mut bundles, mut gives_up) = (wanted.to_vec(), None);
        if !self.has_selectors && survey.unusable.iter().any(|(node, _)| could_take_one(node)) {
            let free = records::with_free_resources(&self.native, &survey.usable)?;
            let Some(nodes) = bundles::plan(wanted, strategy, &free) else { return Ok(None) };
            bundles =
                wanted.iter().zip(&nodes).map(|(bundle, node)| pinned(bundle, node)).collect();
            gives_up = Some(Instant::now() + PINNED_TIMEOUT);
        }
        let (id, selector) = (bundles::new_id(&self.native)?, survey.except_unusable());
        let group = Bundles::create(&self.native, id, &bundles, strategy, &selector)?;
        Ok(Some(Attempt { group, gives_up }))
    }
}

fn pinned(bundle: &Request, node: &Node) -> Request {
    let is_pinned = bundle.iter().any(|(name, _)| *name == node.pin());
    bundle.iter().cloned().chain((!is_pinned).then(|| (node.pin(), PIN_AMOUNT))).collect()
}
