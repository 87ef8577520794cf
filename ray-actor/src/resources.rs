//! Checks on requests for resources, which Ray would leave waiting for good or die of.

use crate::{ErrorKind, Node, Result};

pub(crate) type Request = Vec<(String, f64)>;

const SMALLEST: f64 = 0.0001;

pub(crate) const DCU: &str = "DCU";
/// Ray numbers only the devices that it knows, so a DCU is declared and held as one of these too.
pub(crate) const NUMBERS_DCUS: &str = "GPU";

/// Checks the amounts, and adds what a DCU needs.
pub(crate) fn complete(request: &mut Request) -> Result<()> {
    let amount =
        |wanted: &str| request.iter().find(|(name, _)| name == wanted).map(|(_, amount)| *amount);
    if let (Some(cards), None) = (amount(DCU), amount(NUMBERS_DCUS)) {
        request.push((NUMBERS_DCUS.to_owned(), cards));
    }
    for (name, amount) in &*request {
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
    Err(ErrorKind::Infeasible.because(format!(
        "no node has {}. {}. Ask for less, or declare it with the flags that `ray-ascend resources` prints. On a \
         cluster that autoscales, use `wait_for_nodes`",
        list(request.iter().map(|(name, amount)| (name, amount))),
        declared(nodes),
    )))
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
    /// Asks the cluster only about requests that have not fitted before.
    pub(crate) fn check_feasible(&self, request: &Request) -> Result<()> {
        let mut known = self.session().known_nodes.lock();
        check_feasible(request, &known).or_else(|_| {
            *known = self.nodes()?;
            check_feasible(request, &known)
        })
    }
}
