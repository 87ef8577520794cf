//! Checks on requests for resources, which Ray would leave waiting for good or die of.

use std::collections::BTreeMap;

use crate::{Error, ErrorKind, Node, Result};

pub(crate) type Request = Vec<(String, f64)>;

const SMALLEST: f64 = 0.0001;

pub(crate) const DCU: &str = "DCU";
/// Ray numbers only the devices that it knows, so a DCU is best declared as one of these too.
pub(crate) const NUMBERS_DCUS: &str = "GPU";

fn check_amounts(request: &Request) -> Result<()> {
    for (name, amount) in request {
        let is_valid =
            (SMALLEST..=1.0).contains(amount) || (*amount > 1.0 && amount.fract() == 0.0);
        if name.is_empty() || !is_valid {
            return Err(ErrorKind::InvalidInput.because(format!(
                "cannot ask for {amount} of {name:?}. Ask for a whole number, or a fraction from \
                 {SMALLEST} to 1"
            )));
        }
    }
    Ok(())
}

/// Fails unless one node declares all of `request`.
fn check_feasible(request: &Request, nodes: &[Node]) -> Result<()> {
    let fits = |node: &Node| {
        request
            .iter()
            .all(|(name, amount)| node.resources.get(name).is_some_and(|has| has >= amount))
    };
    if nodes.iter().any(fits) {
        return Ok(());
    }
    Err(infeasible("no node has", request.iter().map(|(name, amount)| (name, amount)), nodes))
}

/// Fails unless the nodes together declare all of `bundles`.
pub(crate) fn check_total(bundles: &[Request], nodes: &[Node]) -> Result<()> {
    let mut total = BTreeMap::<_, f64>::new();
    bundles.iter().flatten().for_each(|(name, amount)| *total.entry(name).or_default() += amount);
    let declared = |name| nodes.iter().filter_map(|node| node.resources.get(name)).sum::<f64>();
    if total.iter().all(|(&name, amount)| amount - SMALLEST / 2.0 <= declared(name)) {
        return Ok(());
    }
    let total = total.iter().map(|(&name, amount)| (name, amount));
    Err(infeasible("the nodes together don't have", total, nodes))
}

fn infeasible<'a>(
    lack: &str,
    request: impl Iterator<Item = (&'a String, &'a f64)>,
    nodes: &[Node],
) -> Error {
    ErrorKind::Infeasible.because(format!(
        "{lack} {}. {}. Ask for less, or declare it with the flags that `ray-ascend resources` \
         prints. On a cluster that autoscales, use `wait_for_nodes`",
        list(request),
        declared(nodes),
    ))
}

/// A sentence with what the nodes have.
pub(crate) fn declared(nodes: &[Node]) -> String {
    const SHOWN: usize = 8;
    let describe = |node: &Node| {
        let is_plain = |name: &str| !name.starts_with("node:") && !name.ends_with("memory");
        let plain = node.resources.iter().filter(|(name, _)| is_plain(name));
        format!("{} on {}", list(plain), node.address)
    };
    let shown: Vec<_> = nodes.iter().take(SHOWN).map(describe).collect();
    let more = if nodes.len() > SHOWN {
        format!("; {} more nodes", nodes.len() - SHOWN)
    } else {
        String::new()
    };
    format!("The cluster declares {}{more}", shown.join("; "))
}

fn list<'a>(resources: impl Iterator<Item = (&'a String, &'a f64)>) -> String {
    let items: Vec<_> = resources.map(|(name, amount)| format!("{name:?}: {amount}")).collect();
    format!("{{{}}}", items.join(", "))
}

impl crate::Ray {
    /// Checks the amounts, and holds a DCU as a GPU too, unless the cluster's DCUs are no GPUs.
    pub(crate) fn complete(&self, request: &mut Request) -> Result<()> {
        check_amounts(request)?;
        let amount = |wanted| request.iter().find(|(name, _)| name == wanted).map(|found| found.1);
        if let (Some(cards), None) = (amount(DCU), amount(NUMBERS_DCUS)) {
            let mut nodes = self.nodes()?;
            nodes.retain(|node| node.resources.contains_key(DCU));
            // Nodes that are still to come are taken to declare both, as ours do.
            if nodes.is_empty()
                || nodes.iter().any(|node| node.resources.contains_key(NUMBERS_DCUS))
            {
                request.push((NUMBERS_DCUS.to_owned(), cards));
            }
        }
        Ok(())
    }

    /// Asks the cluster only about requests that have not fitted before.
    pub(crate) fn check_feasible(&self, request: &Request) -> Result<()> {
        let mut known = self.session().known_nodes.lock();
        check_feasible(request, &known).or_else(|_| {
            *known = self.nodes()?;
            check_feasible(request, &known)
        })
    }
}
