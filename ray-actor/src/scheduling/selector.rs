//! The fields of a task that keep it off some nodes. Ray's C++ API has no option for them.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;

use crate::launch::Launch;
use crate::records::Node;

/// Ray's autoscalers give this label to the nodes that they start from one template.
pub(super) const GROUP_LABEL: &str = "ray.io/node-group";

/// Conditions that a node must all meet. With none, any node will do.
#[derive(Clone, Debug, Default)]
pub(crate) struct Selector(Vec<Constraint>);

/// Ray's `LabelSelectorConstraint`.
#[derive(Clone, Message)]
struct Constraint {
    #[prost(string, tag = "1")]
    label: String,
    #[prost(int32, tag = "2")]
    operator: i32,
    #[prost(string, repeated, tag = "3")]
    values: Vec<String>,
}

const IN: i32 = 1;
const NOT_IN: i32 = 2;

/// Ray's `LabelSelector`.
#[derive(Clone, Message)]
struct Constraints {
    #[prost(message, repeated, tag = "1")]
    all: Vec<Constraint>,
}

/// The field of `TaskSpec` that holds the selector.
#[derive(Message)]
struct Task {
    #[prost(message, optional, tag = "43")]
    selector: Option<Constraints>,
}

/// The same in Ray 2.48.
#[derive(Message)]
struct OldTask {
    #[prost(btree_map = "string, string", tag = "43")]
    selector: BTreeMap<String, String>,
}

/// The field of `TaskSpec` that describes a new actor.
#[derive(Message)]
struct ActorTask {
    #[prost(message, optional, tag = "15")]
    creation: Option<Creation>,
}

/// The `dynamic_worker_options` of `ActorCreationTaskSpec`, whose number changed after Ray 2.48.
/// Each version ignores the other's, where it expects an integer.
#[derive(Clone, Message)]
struct Creation {
    #[prost(string, tag = "4")]
    worker_flag: String,
    #[prost(string, tag = "5")]
    old_worker_flag: String,
}

/// Gives an actor's process a flag that does nothing. A raylet that gets a request first checks
/// whether to start spare workers of its language, and aborts if it has none. It skips that check
/// for an actor that needs flags of its own.
pub(crate) fn actor_fields() -> Vec<u8> {
    let flag = || "--undefok=none".to_owned();
    ActorTask { creation: Some(Creation { worker_flag: flag(), old_worker_flag: flag() }) }
        .encode_to_vec()
}

impl Selector {
    /// Only these nodes. An empty list selects none.
    pub(super) fn only<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> Self {
        // Ray ends the process over a value that is no id.
        let nobody = || Constraint::new("ray-ascend/no-node", IN, ["none"]);
        Self(vec![Constraint::on_ids(IN, nodes).unwrap_or_else(nobody)])
    }

    /// Every node but these, including those that join later.
    pub(super) fn except<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> Self {
        Self(Constraint::on_ids(NOT_IN, nodes).into_iter().collect())
    }

    /// The nodes of these groups of an autoscaler, including those that join later.
    pub(super) fn node_groups(groups: BTreeSet<&str>) -> Self {
        Self(vec![Constraint::new(GROUP_LABEL, IN, groups)])
    }

    /// As encoded fields of a `TaskSpec`.
    pub(crate) fn task_fields(&self, launch: &Launch) -> Vec<u8> {
        match launch.has_ray_since(49) {
            _ if self.0.is_empty() => Vec::new(),
            true => Task { selector: Some(Constraints { all: self.0.clone() }) }.encode_to_vec(),
            false => OldTask { selector: self.as_text() }.encode_to_vec(),
        }
    }

    /// As Python users write it, which is also how a placement group's bundle takes it.
    pub(super) fn as_text(&self) -> BTreeMap<String, String> {
        let entry = |Constraint { label, operator, values }: &Constraint| {
            let negation = if *operator == NOT_IN { "!" } else { "" };
            (label.clone(), format!("{negation}in({})", values.join(",")))
        };
        self.0.iter().map(entry).collect()
    }
}

impl Constraint {
    fn new<'a>(label: &str, operator: i32, values: impl IntoIterator<Item = &'a str>) -> Self {
        let values = values.into_iter().map(str::to_owned).collect();
        Self { label: label.to_owned(), operator, values }
    }

    fn on_ids<'a>(operator: i32, nodes: impl IntoIterator<Item = &'a Node>) -> Option<Self> {
        let mut nodes = nodes.into_iter().peekable();
        let is_old = nodes.peek()?.labels.contains_key("ray.io/node_id");
        let label = if is_old { "ray.io/node_id" } else { "ray.io/node-id" };
        Some(Self::new(label, operator, nodes.map(|node| &*node.id)))
    }
}
