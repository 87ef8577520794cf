//! The accelerators that the container of Ray really gets, against those that its group declares.

use ascend_tensor::VisibleDevices;

use super::kinds::{
    Counter, DCU, GPU, KINDS, Kind, NEURON, NPU, OTHERS, TPU, counted_by, is_confusable,
};
use super::limits::{self, Grant, grants};
use super::resources::Resources;
use super::review::Review;
use super::yaml::Node;
use super::{command, spelling};

/// The entry of a container's `env` that sets this variable.
pub(super) fn variable<'a>(container: &'a Node, name: &str) -> Option<&'a Node> {
    container.items_at(&["env"]).iter().rfind(|entry| entry.text_at(&["name"]) == Some(name))
}

/// What a container's variables say about which devices of a kind it may see.
enum Visible<'a> {
    All,
    Listed {
        variable: &'static str,
        list: &'a str,
        count: f64,
        at: usize,
    },
    /// The list is set only when the pod runs.
    Unknown,
}

/// A disagreement between a group's devices and what it declares.
pub(super) struct Mismatch {
    pub(super) message: String,
    /// Where to report it, unless that is at the declaration.
    pub(super) at: Option<usize>,
    /// The declared resource that is wrong, if there is one.
    pub(super) old_name: Option<String>,
    /// The name and count to declare, if that is sure to mend it.
    pub(super) remedy: Option<(&'static str, f64)>,
}

impl Mismatch {
    /// Changes `resources` as the remedy says.
    pub(super) fn apply(&self, resources: &mut Resources) {
        if let Some((name, count)) = self.remedy {
            resources.set(self.old_name.as_deref().unwrap_or(name), name, count);
        }
    }
}

/// A pod's accelerators.
pub(super) struct Devices<'a> {
    pod: &'a Node,
    /// The first container, in which the operator runs Ray.
    container: &'a Node,
    grants: Vec<Grant>,
}

impl<'a> Devices<'a> {
    /// Reads a pod's `spec`, and reports the limits and lists that cannot work.
    pub(super) fn read(review: &mut Review, pod: &'a Node) -> Option<Self> {
        let containers = pod.items_at(&["containers"]);
        containers.iter().for_each(|container| limits::review(review, container));
        let container = containers.first()?;
        let devices = Self { pod, container, grants: grants(container) };
        devices.review_npu_list(review);
        Some(devices)
    }

    fn grant(&self, name: &str) -> Option<&Grant> {
        self.grants.iter().find(|grant| grant.kind.name == name)
    }

    fn is_privileged(&self) -> bool {
        self.container.is_true_at(&["securityContext", "privileged"])
    }

    /// Whether devices may reach the container by a way that does not tell their number.
    fn has_uncounted(&self) -> bool {
        let is_set = |name| {
            variable(self.container, name).is_some_and(|entry| {
                !matches!(entry.text_at(&["value"]), Some("" | "void" | "none"))
            })
        };
        let is_device_path = |volume: &Node| {
            let path = volume.text_at(&["hostPath", "path"]).unwrap_or_default();
            let starts = ["/dev/davinci", "/dev/kfd", "/dev/dri", "/dev/nvidia"];
            path.trim_end_matches('/') == "/dev" || starts.iter().any(|s| path.starts_with(s))
        };
        let may_be_a_card = |name: &str| {
            let is_other =
                ["rdma", "roce", "sriov", "efa", "fuse"].iter().any(|s| name.contains(s));
            name.contains('/') && !is_other && counted_by(name).is_none()
        };
        let limits = self.container.entries_at(&["resources", "limits"]);
        self.is_privileged()
            || ["ASCEND_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "RAY_ASCEND_SIM"]
                .into_iter()
                .any(is_set)
            || self.pod.items_at(&["volumes"]).iter().any(is_device_path)
            || self.container.get(&["resources", "claims"]).is_some()
            || self.grants.is_empty() && limits.iter().any(|limit| may_be_a_card(limit.name()))
    }

    fn visible(&self, kind: &Kind) -> Visible<'a> {
        let is_in_command =
            |name| command::words(self.container).any(|(_, text)| text.contains(name));
        let read = |&name: &&'static str| {
            if is_in_command(name) {
                return Some(Visible::Unknown);
            }
            let entry = variable(self.container, name)?;
            let list = entry.text_at(&["value"]).unwrap_or_default();
            // Kubernetes fills in `$(NAME)`.
            if list.contains('$') || entry.get(&["valueFrom"]).is_some() {
                return Some(Visible::Unknown);
            }
            let hides_all = ["", "NoDevFiles", "-1"].contains(&list);
            let count = if hides_all { 0 } else { list.split_terminator(',').count() } as f64;
            let at = entry.entry("value").map_or(entry.span.start, |value| value.at());
            Some(Visible::Listed { variable: name, list, count, at })
        };
        kind.visible_variables.iter().find_map(read).unwrap_or(Visible::All)
    }

    fn review_npu_list(&self, review: &mut Review) {
        let Visible::Listed { list, count: 1.0.., at, .. } = self.visible(&NPU) else { return };
        let problem = match (list.parse::<VisibleDevices>(), self.grant(NPU.name)) {
            (Err(error), _) => Some(error.to_string()),
            (Ok(visible), Some(&Grant { count, .. })) if !self.has_uncounted() => {
                visible.check_installed(count as u32).err().map(|error| {
                    format!("{error}: a container's ids start at 0, and this one gets {count} NPU")
                })
            }
            _ => None,
        };
        problem.into_iter().for_each(|problem| review.report(at, problem, None));
    }

    /// Compares both ways. `declared` has `num-gpus` under the name [`GPU`].
    pub(super) fn compare(
        &self,
        group: &str,
        declared: &Resources,
        autoscales: bool,
    ) -> Vec<Mismatch> {
        let mut mismatches = Vec::<Mismatch>::new();
        if declared.get(NPU.name) > Some(0.0) {
            mismatches.extend(self.misspelt_npu_limits());
        }
        let is_explained = |mismatches: &[Mismatch], name: &str| {
            mismatches.iter().any(|mismatch| mismatch.old_name.as_deref() == Some(name))
        };
        for grant in &self.grants {
            let misnamed = declared.0.iter().map(|(name, _)| name.as_str()).find(|name| {
                is_confusable(name)
                    && self.grant(name).is_none()
                    && !is_explained(&mismatches, name)
            });
            let misnamed = misnamed.filter(|_| is_confusable(grant.kind.name));
            let own_name = grant.kind.name;
            mismatches.extend(self.compare_grant(grant, own_name, declared, misnamed, autoscales));
            // A DCU runs PyTorch's ROCm build, so it may be declared as a GPU too.
            if *grant.kind == DCU && self.grant(GPU).is_none() && declared.get(GPU) > Some(0.0) {
                mismatches.extend(self.compare_grant(grant, GPU, declared, None, autoscales));
            }
        }
        for kind in KINDS {
            if self.grant(kind.name).is_none() && !is_explained(&mismatches, kind.name) {
                mismatches.extend(self.compare_ungranted(kind, declared.get(kind.name)));
            }
        }
        mismatches.iter_mut().for_each(|mismatch| mismatch.message.insert_str(0, group));
        mismatches
    }

    /// The messages lack the group's name.
    fn misspelt_npu_limits(&self) -> impl Iterator<Item = Mismatch> {
        let limits = self.container.entries_at(&["resources", "limits"]).into_iter();
        limits.filter_map(|limit| {
            // Comparing names takes time with their length, and no real one is longer.
            let meant =
                Some(limit.name()).filter(|name| name.len() < 64).and_then(spelling::meant_by)?;
            let message = format!(
                " has a limit of {}, which no known device plugin offers, so its pods would stay \
                 pending. It is probably {meant}: `kubectl describe node` lists the real names",
                limit.name()
            );
            let (at, old_name) = (Some(limit.key.span.start), Some(NPU.name.to_owned()));
            Some(Mismatch { message, at, old_name, remedy: None })
        })
    }

    /// Whether `grant` is rightly declared as `name`. The message lacks the group's name.
    fn compare_grant(
        &self,
        grant: &Grant,
        name: &'static str,
        declared: &Resources,
        misnamed: Option<&str>,
        autoscales: bool,
    ) -> Option<Mismatch> {
        let Grant { kind, mut count, .. } = *grant;
        let mut gets = format!(" gets {}", grant.description);
        let visible = self.visible(kind);
        let amount = declared.get(name);
        if let Visible::Listed { variable, count: listed, at, .. } = visible {
            if listed == 0.0 && amount != Some(0.0) {
                let message = format!(
                    "{gets}, but {variable} hides them all, so Ray can use none. Remove the \
                     variable, or list the devices in it"
                );
                return Some(Mismatch { message, at: Some(at), old_name: None, remedy: None });
            } else if listed < count {
                count = listed;
                gets += &format!(", with {listed} in {variable}");
            }
        }
        let is_exact = !matches!(visible, Visible::Unknown);
        // `ray start` looks for no more than one kind of accelerator.
        let declares_another = KINDS.iter().any(|other| declared.get(other.name) > Some(0.0));
        let (old_name, problem) = match (amount, misnamed) {
            (Some(amount), _) if amount == count || amount < count && !is_exact => return None,
            // This is the usual way to keep work off a head.
            (Some(0.0), _) if name == GPU => return None,
            (Some(amount), _) => (Some(name), format!("declares {amount} {name} to Ray")),
            (None, Some(other)) => (Some(other), format!("declares it to Ray as {other}")),
            (None, None) => match kind.counter {
                Counter::Operator if count == grant.count => return None,
                Counter::Operator => (None, "the operator declares them all".to_owned()),
                Counter::Ray if !autoscales && !declares_another => return None,
                Counter::Nobody if declared.get(GPU) > Some(0.0) => return None,
                Counter::Ray | Counter::Nobody => {
                    let reader = if autoscales { "the autoscaler" } else { "Ray" };
                    let outcome = "so work that needs one may wait for ever";
                    (None, format!("declares no {name} to {reader}, {outcome}"))
                }
            },
        };
        Some(Mismatch {
            message: format!("{gets}, but {problem}. Declare \"{name}\": {count}"),
            at: old_name.is_none().then_some(grant.at),
            old_name: old_name.map(str::to_owned),
            // `ray start` fails if more devices are declared than are visible.
            remedy: (is_exact || amount.is_some()).then_some((name, count)),
        })
    }

    /// Checks a kind for which the container has no limit. The message lacks the group's name.
    fn compare_ungranted(&self, kind: &Kind, amount: Option<f64>) -> Option<Mismatch> {
        let (name, amount) = (kind.name, amount.unwrap_or(0.0));
        let looks_like_ray = |container: &Node| {
            let labels = ["name", "image"].map(|key| container.text_at(&[key]).unwrap_or_default());
            labels.iter().any(|label| label.contains("ray"))
        };
        let needs_it =
            |other| amount > 0.0 || looks_like_ray(other) && !looks_like_ray(self.container);
        let others = &self.pod.items_at(&["containers"])[1..];
        let mut elsewhere = others.iter().filter(|other| needs_it(other)).flat_map(grants);
        let (message, at) = match self.visible(kind) {
            Visible::Listed { variable, count, at, .. } if count < amount => (
                format!(
                    " declares {amount} {name} to Ray, but {variable} lists {count}, so `ray \
                     start` fails. Make them agree"
                ),
                Some(at),
            ),
            _ if self.has_uncounted() => return None,
            _ => match elsewhere.find(|grant| grant.kind.name == name) {
                Some(Grant { description, at, .. }) => (
                    format!(
                        " gives {description} to a later container, but the operator runs Ray in \
                         the first. Put Ray's container first, with the limit"
                    ),
                    Some(at),
                ),
                // KubeRay's own samples declare GPUs that exist only as numbers.
                None if amount == 0.0 || name == GPU => return None,
                None => (
                    format!(
                        " declares {amount} {name} to Ray, but its container gets no such device, \
                         so work that uses one will fail. Add the device's limit, or declare none"
                    ),
                    None,
                ),
            },
        };
        Some(Mismatch { message, at, old_name: Some(name.to_owned()), remedy: None })
    }

    /// Adds what Ray will have without a declaration. An unknown count is infinite.
    pub(super) fn add_undeclared(&self, resources: &mut Resources) {
        let mut add = |name, count| {
            if resources.get(name).is_none() {
                resources.set(name, name, count);
            }
        };
        for &Grant { kind, count, .. } in &self.grants {
            match kind.counter {
                Counter::Ray if self.is_privileged() => add(kind.name, f64::INFINITY),
                Counter::Ray | Counter::Operator => add(kind.name, count),
                Counter::Nobody => {}
            }
        }
        let has_one = KINDS.iter().any(|kind| resources.get(kind.name) > Some(0.0));
        if !has_one && self.has_uncounted() {
            let found = KINDS.into_iter().filter(|kind| kind.counter != Counter::Nobody);
            for name in found.map(|kind| kind.name).chain(OTHERS) {
                resources.set(name, name, resources.get(name).unwrap_or(f64::INFINITY));
            }
        }
    }

    /// Whether the operator writes a quoted `--resources` of its own for one of the limits.
    pub(super) fn has_custom_limit(&self) -> bool {
        self.grants.iter().any(|grant| [&TPU, &NEURON].contains(&grant.kind))
    }
}
