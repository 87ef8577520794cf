//! Which nodes can run this program, and the selectors that follow from that.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::resources::{Request, fits};
use super::selector::{GROUP_LABEL, Selector};
use crate::records::Node;

/// The live nodes, split by whether they can run this program.
#[derive(Debug, Default)]
pub(crate) struct Survey {
    pub(crate) usable: Vec<Node>,
    pub(crate) unusable: Vec<(Node, Obstacle)>,
}

/// Why a node cannot run this program.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Obstacle {
    /// A clause that follows the node's name, such as "lacks ray-cpp".
    pub cause: String,
    /// A sentence that says what to do.
    pub fix: String,
    /// Whether its raylet is known to survive a C++ task.
    pub(crate) has_cpp_workers: bool,
}

impl Survey {
    /// Where a task with one of these requests may run.
    ///
    /// It lists no node that is of no use. Ray hands an actor's request to any listed node, and if
    /// that one has just vanished, the actor dies with it.
    pub(super) fn selector(&self, requests: &[Request]) -> Selector {
        match self.node_groups(requests) {
            Some(groups) => Selector::node_groups(groups),
            None => Selector::only(self.fitting(requests)),
        }
    }

    fn fitting(&self, requests: &[Request]) -> impl Iterator<Item = &Node> {
        self.usable.iter().filter(|node| requests.iter().any(|request| fits(request, node)))
    }

    pub(super) fn except_unusable(&self) -> Selector {
        Selector::except(self.unusable.iter().map(|(node, _)| node))
    }

    pub(super) fn are_usable(&self, ids: &[String]) -> bool {
        ids.iter().all(|id| self.usable.iter().any(|node| node.id == *id))
    }

    /// The autoscaler's groups of the usable nodes that fit a request, if each of those nodes is in
    /// a group, and none of those groups has an unusable node.
    pub(super) fn node_groups(&self, requests: &[Request]) -> Option<BTreeSet<&str>> {
        fn group(node: &Node) -> Option<&str> {
            node.labels.get(GROUP_LABEL).map(String::as_str)
        }
        let groups: BTreeSet<_> = self.fitting(requests).map(group).collect::<Option<_>>()?;
        let mut mixed = self.unusable.iter().filter_map(|(node, _)| group(node));
        (!groups.is_empty() && !mixed.any(|name| groups.contains(name))).then_some(groups)
    }

    /// Names the unusable nodes with their obstacles, and ends with the fixes.
    pub(crate) fn obstacles(&self) -> String {
        const SHOWN: usize = 8;
        let shown = self.unusable.iter().take(SHOWN);
        let causes =
            shown.clone().map(|(node, why)| format!("node {} {}", node.address, why.cause));
        let hidden = self.unusable.len().saturating_sub(SHOWN);
        let more = (hidden > 0).then(|| format!("and {hidden} more nodes"));
        let fixes = Vec::from_iter(shown.map(|(_, why)| &*why.fix).collect::<BTreeSet<_>>());
        format!("{}. {}", causes.chain(more).collect::<Vec<_>>().join("; "), fixes.join(". "))
    }
}

impl Obstacle {
    pub(super) fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause: cause.into(), fix: fix.into(), has_cpp_workers: false }
    }
}
