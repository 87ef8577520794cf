//! The kinds of accelerator, under the names that Kubernetes and Ray give them.

use ascend_tensor::VisibleDevices;

pub(super) const GPU: &str = "GPU";

/// A kind of accelerator.
#[derive(PartialEq)]
pub(super) struct Kind {
    /// Its Ray resource.
    pub(super) name: &'static str,
    pub(super) counter: Counter,
    /// The variables that can hide some of a container's devices.
    pub(super) visible_variables: &'static [&'static str],
}

/// Who counts the devices if the manifest does not declare them.
#[derive(PartialEq)]
pub(super) enum Counter {
    /// The operator declares the container's limit.
    Operator,
    /// `ray start` finds them in the pod, so the autoscaler cannot know of them beforehand.
    Ray,
    Nobody,
}

impl Kind {
    const fn new(name: &'static str, counter: Counter, variables: &'static [&'static str]) -> Self {
        Self { name, counter, visible_variables: variables }
    }
}

const HIP_VARIABLES: &[&str] = &["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];
pub(super) const NPU: Kind = Kind::new("NPU", Counter::Ray, &[VisibleDevices::VARIABLE]);
pub(super) const DCU: Kind = Kind::new("DCU", Counter::Nobody, HIP_VARIABLES);
const CUDA: Kind = Kind::new(GPU, Counter::Operator, &["CUDA_VISIBLE_DEVICES"]);
const ROCM: Kind = Kind::new(GPU, Counter::Operator, HIP_VARIABLES);
pub(super) const TPU: Kind = Kind::new("TPU", Counter::Operator, &["TPU_VISIBLE_CHIPS"]);
pub(super) const NEURON: Kind = Kind::new("neuron_cores", Counter::Operator, &[]);
const HPU: Kind = Kind::new("HPU", Counter::Ray, &["HABANA_VISIBLE_MODULES"]);
const MLU: Kind = Kind::new("MLU", Counter::Ray, &[]);
/// One for each Ray resource.
pub(super) const KINDS: [&Kind; 7] = [&NPU, &DCU, &CUDA, &TPU, &NEURON, &HPU, &MLU];
/// The resources that people write for one another, having copied a manifest for other hardware.
pub(super) const CONFUSED: [&str; 2] = [NPU.name, DCU.name];
/// Accelerators that Ray finds, and whose names in Kubernetes we don't know.
pub(super) const OTHERS: [&str; 4] = ["FURIOSA", "MBLT", "RBLN", "TTNPU"];

/// The accelerator that a Kubernetes resource counts. Shares of memory or cores count none.
pub(super) fn counted_by(resource: &str) -> Option<&'static Kind> {
    let name = resource.to_ascii_lowercase();
    let is_share = ["mem", "memory", "core", "cores"].iter().any(|share| name.ends_with(share));
    Some(match name.split_once('/')? {
        ("aws.amazon.com", "neuroncore") => &NEURON,
        _ if is_share => return None,
        ("huawei.com", chip) if chip.starts_with("ascend") || chip == "npu" => &NPU,
        ("hygon.com", card) if card.starts_with("dcu") => &DCU,
        ("google.com", "tpu") => &TPU,
        ("habana.ai", "gaudi") => &HPU,
        ("cambricon.com", card) if card.starts_with("mlu") && !card.contains('.') => &MLU,
        ("amd.com", "gpu") => &ROCM,
        ("nvidia.com", slice) if slice.starts_with("mig-") && slice.ends_with("gb") => &CUDA,
        (_, card) if card.ends_with("gpu") => &CUDA,
        _ => return None,
    })
}

/// Whether a name was meant as one of [`CONFUSED`], in whatever case.
pub(super) fn is_confusable(name: &str) -> bool {
    CONFUSED.iter().any(|other| other.eq_ignore_ascii_case(name))
}
