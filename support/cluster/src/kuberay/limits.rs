//! The accelerators that Kubernetes grants a Ray container, and how Ray's resources must follow.

use ascend_tensor::VisibleDevices;

use super::resources::{Resources, amount};
use super::review::Review;
use super::yaml::Node;
use crate::accelerators::Accelerator;

/// The resources that neither the operator nor the autoscaler derives from a limit.
pub(super) const UNDERIVED: [Accelerator; 2] = [Accelerator::Npu, Accelerator::Dcu];

pub(super) struct Limit {
    /// [`Accelerator::Rocm`] stands for every limit that the operator turns into `num-gpus`.
    pub(super) kind: Accelerator,
    pub(super) count: f64,
    /// The grant in words, for messages.
    pub(super) grant: String,
    pub(super) at: usize,
}

/// The one change that makes a group's resources agree with a [`Limit`].
pub(super) struct Change<'a> {
    pub(super) limit: &'a Limit,
    /// The entry to change. Without one, an entry is added.
    pub(super) old_name: Option<String>,
    pub(super) message: String,
}

/// The accelerator that a Kubernetes resource counts. Shares of memory or cores count none.
pub(super) fn counted_by(resource: &str) -> Option<Accelerator> {
    let name = resource.to_ascii_lowercase();
    let is_share = ["mem", "memory", "core", "cores"].iter().any(|share| name.ends_with(share));
    match name.split_once('/')? {
        _ if is_share => None,
        ("huawei.com", chip) if chip.starts_with("ascend") || chip == "npu" => {
            Some(Accelerator::Npu)
        }
        ("hygon.com", card) if card.starts_with("dcu") => Some(Accelerator::Dcu),
        (_, card) => card.ends_with("gpu").then_some(Accelerator::Rocm),
    }
}

/// Whether a name was meant as an NPU's or a DCU's, in whatever case.
pub(super) fn is_accelerator_name(name: &str) -> bool {
    UNDERIVED.iter().any(|kind| kind.resource().eq_ignore_ascii_case(name))
}

pub(super) fn read(review: &mut Review, container: &Node) -> Vec<Limit> {
    let mut limits = Vec::<Limit>::new();
    let stated = container.entries_at(&["resources", "limits"]);
    let mut requested = container.entries_at(&["resources", "requests"]);
    requested.retain(|request| {
        let name = request.name();
        let Some(asked) = counted_by(name).and(request.value.text()).and_then(amount) else {
            return false;
        };
        let limit = container.text_at(&["resources", "limits", name]);
        if limit.map_or(asked != 0.0, |limit| amount(limit).is_some_and(|limit| limit != asked)) {
            let limit = limit.unwrap_or("missing");
            let message = format!(
                "the request for {name} is {asked} and its limit is {limit}, which Kubernetes \
                 refuses. Make them equal"
            );
            review.report(request.key.span.start, message, None);
        }
        limit.is_none()
    });

    for entry in stated.into_iter().chain(requested) {
        let count = entry.value.text().and_then(amount).filter(|&count| count > 0.0);
        let (Some(kind), Some(count)) = (counted_by(entry.name()), count) else { continue };
        let grant = format!("{count} of {}", entry.name());
        match limits.iter_mut().find(|limit| limit.kind == kind) {
            Some(limit) => {
                limit.count += count;
                limit.grant += &format!(" and {grant}");
            }
            None => limits.push(Limit { kind, count, grant, at: entry.key.span.start }),
        }
    }

    if let Some(visible) = visible_npus(review, container)
        && let Some(limit) = limits.iter_mut().find(|limit| limit.kind == Accelerator::Npu)
        && visible < limit.count
    {
        limit.count = visible;
        limit.grant += &format!(", with {visible} in {}", VisibleDevices::VARIABLE);
    }
    limits
}

fn visible_npus(review: &mut Review, container: &Node) -> Option<f64> {
    let mut variables = container.items_at(&["env"]).iter();
    let list = variables.rfind(|env| env.text_at(&["name"]) == Some(VisibleDevices::VARIABLE))?;
    let list = list.entry("value")?;
    // An empty list is how a pod without NPUs says so, and Kubernetes fills in `$(NAME)`.
    let text = list.value.text().filter(|text| !text.is_empty() && !text.contains('$'))?;
    let visible = text.parse::<VisibleDevices>();
    let visible = visible.map_err(|error| review.report(list.at(), error.to_string(), None));
    Some(visible.ok()?.ids().len() as f64)
}

/// How `declared` must change for the group to offer Ray what it is granted.
pub(super) fn reconcile<'a>(
    group: &str,
    limits: &'a [Limit],
    declared: &Resources,
    declares_gpus: bool,
) -> Vec<Change<'a>> {
    let is_granted = |name: &str| limits.iter().any(|limit| limit.kind.resource() == name);
    let mut misnamed = (declared.0.iter().map(|(name, _)| name))
        .filter(|name| is_accelerator_name(name) && !is_granted(name));
    let change = |limit: &'a Limit| {
        let Limit { kind, count, grant, .. } = limit;
        let name = kind.resource();
        let (old_name, problem) = match declared.get(name) {
            Some(amount) if amount == *count => return None,
            Some(amount) => (Some(name), format!("declares {amount} {name} to Ray")),
            None => match misnamed.next() {
                Some(other) => (Some(other.as_str()), format!("declares it to Ray as {other}")),
                None if *kind == Accelerator::Dcu && declares_gpus => return None,
                None => (
                    None,
                    format!("declares no {name} to Ray, so work that needs one may wait for ever"),
                ),
            },
        };
        let message = format!("{group} gets {grant}, but {problem}. Declare \"{name}\": {count}");
        Some(Change { limit, old_name: old_name.map(str::to_owned), message })
    };
    limits.iter().filter(|limit| UNDERIVED.contains(&limit.kind)).filter_map(change).collect()
}
