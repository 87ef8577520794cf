//! Requests for resources, and their amounts.

use sdk_loader::devices::{DCU, ROCM_GPU};

use crate::error::{ErrorKind, Result};
use crate::native::Native;
use crate::records::{self, Node};

pub(crate) type Request = Vec<(String, f64)>;

/// The least that Ray counts.
pub(super) const SMALLEST: f64 = 0.0001;
/// How much of a [node's own resource](Node::pin) it takes to be placed there.
pub(crate) const PIN_AMOUNT: f64 = 0.001;

/// Checks the amounts, over which Ray would abort. It also makes a request for DCUs hold as many
/// GPUs, because Ray numbers only the devices that it knows, unless the cluster's DCUs are no GPUs.
pub(crate) fn complete(request: &mut Request, native: &Native) -> Result<()> {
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
    let amount = |wanted| request.iter().find(|(name, _)| name == wanted).map(|found| found.1);
    if let (Some(cards), None) = (amount(DCU.resource), amount(ROCM_GPU.resource)) {
        let mut nodes = records::nodes(native)?;
        nodes.retain(|node| node.resources.contains_key(DCU.resource));
        // Nodes that are still to come are taken to declare both, as ours do.
        if nodes.is_empty()
            || nodes.iter().any(|node| node.resources.contains_key(ROCM_GPU.resource))
        {
            request.push((ROCM_GPU.resource.to_owned(), cards));
        }
    }
    Ok(())
}

pub(super) fn fits(request: &Request, node: &Node) -> bool {
    let has = |name| node.resources.get(name).map_or(0.0, |has| has + SMALLEST / 2.0);
    request.iter().all(|(name, amount)| has(name) >= *amount)
}
