//! Writes a RayCluster.

use super::operator::{LONGEST_CLUSTER_NAME, LONGEST_LABEL, is_label, is_made_of, is_name};
use super::resources::Resources;
use super::review::quoted;
use super::{Error, kinds};
use crate::accelerators::Accelerator;

/// A RayCluster with one group of NPU or DCU workers, for [`ClusterOptions::manifest`].
///
/// ```
/// use ray_ascend_cluster::{accelerators::Accelerator, kuberay::ClusterOptions};
///
/// let cluster = ClusterOptions::new(Accelerator::Npu).image("trainer:1").workers(4).devices(8);
/// print!("{}", cluster.manifest()?);
/// # Ok::<(), ray_ascend_cluster::kuberay::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ClusterOptions {
    accelerator: Accelerator,
    name: String,
    namespace: String,
    image: String,
    workers: u16,
    devices: u16,
    device_resource: Option<String>,
    cpus: Option<u32>,
    memory_gib: Option<u32>,
    store_gib: Option<u32>,
}

impl ClusterOptions {
    /// One worker with one device.
    pub fn new(accelerator: Accelerator) -> Self {
        Self {
            accelerator,
            name: "ray-ascend".to_owned(),
            namespace: "default".to_owned(),
            image: concat!("ray-ascend:", env!("CARGO_PKG_VERSION")).to_owned(),
            workers: 1,
            devices: 1,
            device_resource: None,
            cpus: None,
            memory_gib: None,
            store_gib: None,
        }
    }

    /// The cluster's name: `ray-ascend` by default.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The cluster's namespace: `default` by default.
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    /// The image of every pod: `ray-ascend` with this crate's version as its tag by default.
    pub fn image(self, image: impl Into<String>) -> Self {
        Self { image: image.into(), ..self }
    }

    /// The number of worker pods.
    pub fn workers(self, workers: u16) -> Self {
        Self { workers, ..self }
    }

    /// The number of devices in each worker.
    pub fn devices(self, devices: u16) -> Self {
        Self { devices, ..self }
    }

    /// The device plugin's name for a device: `huawei.com/Ascend910` or `hygon.com/dcu` by default.
    pub fn device_resource(self, name: impl Into<String>) -> Self {
        Self { device_resource: Some(name.into()), ..self }
    }

    /// The CPUs of each worker: 8 for each device by default.
    pub fn cpus(self, cpus: u32) -> Self {
        Self { cpus: Some(cpus), ..self }
    }

    /// The memory of each worker, shared memory included: 32 GiB for each device by default.
    pub fn memory_gib(self, gibibytes: u32) -> Self {
        Self { memory_gib: Some(gibibytes), ..self }
    }

    /// The size of each worker's datasystem store: 30% of its memory by default.
    pub fn store_gib(self, gibibytes: u32) -> Self {
        Self { store_gib: Some(gibibytes), ..self }
    }

    /// The manifest, as YAML.
    pub fn manifest(&self) -> Result<String, Error> {
        let Self { accelerator, name, namespace, image, workers, devices, .. } = self;
        let (usual_resource, driver) = match accelerator {
            Accelerator::Npu => ("huawei.com/Ascend910", "/usr/local/Ascend/driver"),
            Accelerator::Dcu => ("hygon.com/dcu", "/opt/hyhal"),
            Accelerator::Rocm => {
                return invalid("KubeRay declares AMD cards by itself. Choose NPUs or DCUs");
            }
        };
        let device_resource = self.device_resource.as_deref().unwrap_or(usual_resource);
        let cpus = self.cpus.unwrap_or(8 * u32::from(*devices));
        let memory_gib = self.memory_gib.unwrap_or(32 * u32::from(*devices));
        let memory_mib = u64::from(memory_gib) << 10;
        let store_mib = self.store_gib.map_or(memory_mib * 3 / 10, |gib| u64::from(gib) << 10);
        let object_store_mib = memory_mib / 10;

        if !is_name(name, LONGEST_CLUSTER_NAME) {
            return invalid(format!(
                "the name {name:?} must be up to {LONGEST_CLUSTER_NAME} lower-case letters, digits \
                 and inner dashes, with a letter first"
            ));
        } else if !is_label(namespace, LONGEST_LABEL) {
            return invalid(format!(
                "the namespace {namespace:?} must be up to {LONGEST_LABEL} lower-case letters, \
                 digits and inner dashes"
            ));
        } else if !is_made_of(image, "._-/:@[]") {
            return invalid(format!("{image:?} is not an image. Name one as registry/name:tag"));
        } else if !may_count(device_resource, *accelerator) {
            return invalid(format!(
                "{device_resource:?} does not count {accelerator}s. Use a name like {usual_resource}"
            ));
        } else if *devices == 0 || cpus == 0 || store_mib == 0 {
            return invalid("a worker's devices, CPUs, memory and store must each be at least 1");
        } else if store_mib + object_store_mib > memory_mib * 9 / 10 {
            return invalid(format!(
                "a store of {store_mib} MiB leaves too little of a worker's {memory_gib} GiB. Keep \
                 it within 80% of the memory"
            ));
        }

        let resources = Resources(vec![(accelerator.resource().to_owned(), f64::from(*devices))]);
        let gpus = match accelerator {
            Accelerator::Dcu => format!("\n        num-gpus: \"{devices}\""),
            _ => String::new(),
        };
        Ok(format!(
            include_str!("cluster.yaml"),
            name = quoted(name),
            namespace = quoted(namespace),
            ray_version = quoted(ray_sys::SDK.pinned),
            image = quoted(image),
            group = accelerator.resource().to_lowercase(),
            workers = workers,
            resources = resources.to_parameter().unwrap_or_default(),
            gpus = gpus,
            object_store_bytes = object_store_mib << 20,
            store_mib = store_mib,
            shared_mib = store_mib + object_store_mib,
            cpus = cpus,
            memory_gib = memory_gib,
            device_resource = device_resource,
            devices = devices,
            driver = driver,
        ))
    }
}

/// Whether this is a device plugin's name, and not one that we know for another kind of device.
fn may_count(resource: &str, accelerator: Accelerator) -> bool {
    let Some((domain, device)) = resource.split_once('/') else { return false };
    let is_ours =
        kinds::counted_by(resource).is_none_or(|kind| kind.name == accelerator.resource());
    is_made_of(domain, ".-") && is_made_of(device, "._-") && is_ours
}

fn invalid(problem: impl Into<String>) -> Result<String, Error> {
    Err(Error::Invalid(problem.into()))
}
