//! Refuses requests that no usable node can meet, which Ray would leave waiting for good.

use std::collections::BTreeMap;

use super::bundles::{Strategy, plan};
use super::resources::{Request, SMALLEST, fits};
use super::survey::Survey;
use crate::error::{Error, ErrorKind, Result};
use crate::records::Node;

/// Fails unless one usable node declares all of `request`.
pub(super) fn check_task(request: &Request, survey: &Survey) -> Result<()> {
    let is_met = |nodes: &[Node]| nodes.iter().any(|node| fits(request, node));
    let wanted = || list(request.iter().map(|(name, amount)| (name, amount)));
    match is_met(&survey.usable) {
        true => Ok(()),
        false => Err(blame_unusable(survey, &wanted(), is_met)
            .unwrap_or_else(|| undeclared("no node has", &wanted(), survey))),
    }
}

/// Fails unless the usable nodes together declare all of `bundles`.
pub(super) fn check_group(bundles: &[Request], strategy: Strategy, survey: &Survey) -> Result<()> {
    bundles.iter().try_for_each(|bundle| check_task(bundle, survey))?;
    let mut total = BTreeMap::<_, f64>::new();
    bundles.iter().flatten().for_each(|(name, amount)| *total.entry(name).or_default() += amount);
    let wanted = list(total.iter().map(|(&name, amount)| (name, amount)));

    let is_met = |nodes: &[Node]| plan(bundles, strategy, nodes).is_some();
    let in_bundles = format!("{wanted} in {} bundles ({strategy:?})", bundles.len());
    if let Some(error) = blame_unusable(survey, &in_bundles, is_met) {
        return Err(error);
    }
    let has = |name| survey.usable.iter().filter_map(|node| node.resources.get(name)).sum::<f64>();
    match total.iter().all(|(&name, amount)| amount - SMALLEST / 2.0 <= has(name)) {
        true => Ok(()),
        false => Err(undeclared("the nodes together don't have", &wanted, survey)),
    }
}

/// The error for a request that the whole cluster meets, but its usable nodes don't.
fn blame_unusable(
    survey: &Survey,
    wanted: &str,
    is_met: impl Fn(&[Node]) -> bool,
) -> Option<Error> {
    let all = survey.usable.iter().chain(survey.unusable.iter().map(|(node, _)| node));
    let is_to_blame = !survey.unusable.is_empty()
        && !is_met(&survey.usable)
        && is_met(&all.cloned().collect::<Vec<_>>());
    is_to_blame.then(|| {
        ErrorKind::Infeasible.because(format!(
            "the request for {wanted} needs a node that cannot run this program: {}",
            survey.obstacles()
        ))
    })
}

fn undeclared(lack: &str, wanted: &str, survey: &Survey) -> Error {
    ErrorKind::Infeasible.because(format!(
        "{lack} {wanted}. {}. Ask for less, or declare it with the flags that `ray-ascend \
         resources` prints. On a cluster that autoscales, use `wait_for_nodes`",
        declared(survey),
    ))
}

/// A sentence with what the usable nodes have.
pub(super) fn declared(survey: &Survey) -> String {
    const SHOWN: usize = 8;
    let describe = |node: &Node| {
        let is_plain = |name: &str| !name.starts_with("node:") && !name.ends_with("memory");
        let plain = node.resources.iter().filter(|(name, _)| is_plain(name));
        format!("{} on {}", list(plain), node.address)
    };
    let mut parts: Vec<_> = survey.usable.iter().take(SHOWN).map(describe).collect();
    let (hidden, unusable) = (survey.usable.len().saturating_sub(SHOWN), survey.unusable.len());
    parts.extend((hidden > 0).then(|| format!("{hidden} more nodes")));
    parts.extend((unusable > 0).then(|| format!("{unusable} nodes that cannot run this program")));
    format!("The cluster declares {}", parts.join("; "))
}

fn list<'a>(resources: impl Iterator<Item = (&'a String, &'a f64)>) -> String {
    let items: Vec<_> = resources.map(|(name, amount)| format!("{name:?}: {amount}")).collect();
    format!("{{{}}}", items.join(", "))
}
