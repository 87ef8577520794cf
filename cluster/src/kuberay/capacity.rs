//! What a cluster's pods give Ray, and whether that can ever meet a request.

use std::collections::BTreeMap;

use super::curly;
use super::kinds::{self, CONFUSED, KINDS};
use super::resources::Resources;
use super::review::{Allowance, Review};

/// Ray rounds amounts to this.
const PRECISION: f64 = 1e-4;
/// One request with many unknown names needs no more findings than this.
const MOST_SHORTFALLS: usize = 8;

pub(super) struct Capacity {
    /// For each group that can have pods, the resources of one pod.
    groups: Vec<BTreeMap<String, f64>>,
    supplies: BTreeMap<String, Supply>,
}

/// How much there is of one resource.
#[derive(Clone, Copy, Default)]
struct Supply {
    in_one_pod: f64,
    in_all_pods: f64,
    /// Whether a group that can have no pods declares it.
    is_scaled_to_zero: bool,
}

/// A request that the cluster cannot meet.
pub(super) struct Shortfall {
    /// The resource that is short, as the request spells it.
    pub(super) name: String,
    /// Another name under which the request would be met.
    pub(super) declared_as: Option<&'static str>,
    pub(super) message: String,
}

impl Shortfall {
    fn new(name: &str, asked: &str, problem: &str, declared_as: Option<&'static str>) -> Self {
        let message = format!("Ray will wait for ever: this asks for {asked}, but {problem}");
        Self { name: name.to_owned(), declared_as, message }
    }
}

impl Capacity {
    /// Takes, for each group, the resources of one pod and the most pods that it will have.
    pub(super) fn new(groups: Vec<(Resources, f64)>) -> Option<Self> {
        let mut capacity = Self { groups: Vec::new(), supplies: BTreeMap::new() };
        for (Resources(resources), pods) in groups {
            for (name, amount) in resources.iter().filter(|(_, amount)| *amount > 0.0) {
                let supply = capacity.supplies.entry(name.clone()).or_default();
                if pods > 0.0 {
                    supply.in_one_pod = supply.in_one_pod.max(*amount);
                    supply.in_all_pods += amount * pods;
                } else {
                    supply.is_scaled_to_zero = true;
                }
            }
            capacity.groups.extend((pods > 0.0).then(|| resources.into_iter().collect()));
        }
        (!capacity.groups.is_empty()).then_some(capacity)
    }

    fn supply(&self, name: &str) -> Supply {
        self.supplies.get(name).copied().unwrap_or_default()
    }

    /// Checks resources that one pod must have all at once.
    pub(super) fn in_one_pod(&self, review: &mut Review, asked: &Resources) -> Vec<Shortfall> {
        let asked = Vec::from_iter(countable(asked));
        let alone = asked.iter().filter_map(|&(name, amount)| self.shortfall(name, amount));
        let alone = Vec::from_iter(alone.take(MOST_SHORTFALLS));
        if !alone.is_empty()
            || asked.len() < 2
            || !review.spend(Allowance::Comparisons, self.groups.len() * asked.len())
        {
            return alone;
        }
        let fits = |pod: &BTreeMap<String, f64>| {
            asked.iter().all(|&(name, amount)| amount < pod.get(name).unwrap_or(&0.0) + PRECISION)
        };
        if self.groups.iter().any(fits) {
            return Vec::new();
        }
        let all = Vec::from_iter(asked.iter().map(|(name, amount)| format!("{amount} {name}")));
        let problem = "no one pod has all of that. Declare it in one group, or ask for less";
        vec![Shortfall::new(asked[0].0, &all.join(" and "), problem, None)]
    }

    /// Checks the sum of a placement group's bundles, which Ray grants together or not at all.
    pub(super) fn in_all_pods(&self, asked: &Resources) -> Option<Shortfall> {
        countable(asked).find_map(|(name, amount)| {
            let total = self.supply(name).in_all_pods;
            (amount >= total + PRECISION).then(|| {
                let problem = format!("all pods together have {total}. Add pods, or ask for less");
                Shortfall::new(name, &format!("{amount} {name} at once"), &problem, None)
            })
        })
    }

    fn shortfall(&self, name: &str, amount: f64) -> Option<Shortfall> {
        let most = |name| self.supply(name).in_one_pod;
        if amount < most(name) + PRECISION {
            return None;
        }
        let declared = KINDS.map(|kind| kind.name).into_iter().filter(|name| most(name) > 0.0);
        let bare_name = curly::inside(name).unwrap_or(name);
        let is_device = KINDS.iter().any(|kind| kind.name.eq_ignore_ascii_case(bare_name));
        let (problem, declared_as) = match Vec::from_iter(declared)[..] {
            _ if most(name) > 0.0 => {
                (format!("no pod has more than {}. Ask for less", most(name)), None)
            }
            _ if self.supply(name).is_scaled_to_zero => {
                (format!("no group with {name} can have a pod. Raise its replicas"), None)
            }
            // A DCU is often declared as a GPU too.
            [other] | [other @ "DCU", kinds::GPU] if is_device => {
                let is_same_request = kinds::is_confusable(bare_name) && CONFUSED.contains(&other);
                (
                    format!("the cluster declares {other}. Ask for {other}"),
                    Some(other).filter(|other| is_same_request && amount <= most(other)),
                )
            }
            _ => (format!("no group declares {name}. Add one that does"), None),
        };
        Some(Shortfall::new(name, &format!("{amount} {name}"), &problem, declared_as))
    }
}

/// Leaves out the resources that Ray gives a node by itself, which no manifest shows.
fn countable(asked: &Resources) -> impl Iterator<Item = (&str, f64)> {
    let is_automatic = |name: &str| {
        ["memory", "object_store_memory"].contains(&name)
            || ["node:", "accelerator_type:", "TPU-"].iter().any(|start| name.starts_with(start))
    };
    let amounts = asked.0.iter().map(|(name, amount)| (name.as_str(), *amount));
    amounts.filter(move |&(name, amount)| amount > 0.0 && !is_automatic(name))
}
