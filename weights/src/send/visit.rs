//! A call that all the trainers have come to, as a worker sees it.

use super::lanes::ask_all;
use super::link::Link;
use super::message::{Offer, Reply, Request, Ticket};
use super::plan::Plan;
use super::watch::Watch;
use super::{Means, Receiving};
use crate::Result;
use crate::description::{Description, hash};

#[derive(Debug)]
pub(crate) struct Visit {
    pub(crate) call: Ticket,
    pub(super) receiving: Receiving,
    /// By rank. There is at least one.
    pub(super) trainers: Vec<(Offer, Link)>,
    /// Empty until it is needed.
    pub(super) described: Vec<Description>,
}

impl Visit {
    pub(crate) fn version(&self) -> u64 {
        self.trainers[0].0.version
    }

    /// Calls that have the same have the same descriptions.
    pub(crate) fn fingerprint(&self) -> u64 {
        hash(&Vec::from_iter(self.trainers.iter().map(|(offer, _)| offer.fingerprint)))
    }

    /// What each trainer holds.
    pub(crate) fn descriptions(&mut self, means: Means) -> Result<&[Description]> {
        if self.described.is_empty() {
            let watch = Watch::of(means);
            self.described =
                ask_all(&mut self.trainers, &Request::Describe, &watch, |reply| match reply {
                    Reply::Description(description) => Some(description),
                    _ => None,
                })?;
        }
        Ok(&self.described)
    }

    /// Gives each trainer its order, and has them compare the plan's ties.
    pub(super) fn order(&mut self, plan: &Plan, watch: &Watch) -> Result<()> {
        for ((offer, link), share) in self.trainers.iter_mut().zip(&plan.shares) {
            if offer.order.replace(share.hash) != Some(share.hash) {
                link.say(&Request::Order(share.hash, share.order.clone()), None, watch)?;
            }
        }
        if plan.ties.is_empty() {
            return Ok(());
        }
        let shares =
            ask_all(&mut self.trainers, &Request::CompareTies, watch, |reply| match reply {
                Reply::Differences(own) if own.len() == plan.ties.len() => Some(own),
                _ => None,
            })?;
        plan.ties.iter().enumerate().try_for_each(|(place, tie)| {
            tie.check(shares.iter().map(|own| own[place]).fold(0, u64::wrapping_add))
        })
    }
}
