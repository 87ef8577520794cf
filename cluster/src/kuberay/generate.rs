//! Writes a RayCluster.

use super::operator::{LONGEST_CLUSTER_NAME, LONGEST_LABEL, is_label, is_made_of, is_name};
use super::resources::Resources;
use super::review::quoted;
use super::{Error, kinds};
use crate::accelerators::Accelerator;

const TEMPLATE: &str = include_str!("cluster.yaml");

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
                return Err(Error::Invalid(
                    "KubeRay declares AMD cards by itself. Choose NPUs or DCUs".to_owned(),
                ));
            }
        };
        let device_resource = self.device_resource.as_deref().unwrap_or(usual_resource);
        let cpus = self.cpus.unwrap_or(8 * u32::from(*devices));
        let memory_gib = self.memory_gib.unwrap_or(32 * u32::from(*devices));
        let memory_mib = u64::from(memory_gib) << 10;
        let store_mib = self.store_gib.map_or(memory_mib * 3 / 10, |gib| u64::from(gib) << 10);
        let object_store_mib = memory_mib / 10;

        require(is_name(name, LONGEST_CLUSTER_NAME), || {
            format!(
                "the name {name:?} must be up to {LONGEST_CLUSTER_NAME} lower-case letters, digits \
                 and inner dashes, with a letter first"
            )
        })?;
        require(is_label(namespace, LONGEST_LABEL), || {
            format!(
                "the namespace {namespace:?} must be up to {LONGEST_LABEL} lower-case letters, \
                 digits and inner dashes"
            )
        })?;
        require(is_made_of(image, "._-/:@[]"), || {
            format!("{image:?} is not an image. Name one as registry/name:tag")
        })?;
        let is_other_kind = kinds::counted_by(device_resource)
            .is_some_and(|kind| kind.name != accelerator.resource());
        let is_qualified = device_resource
            .split_once('/')
            .is_some_and(|(domain, device)| is_made_of(domain, ".-") && is_made_of(device, "._-"));
        require(is_qualified && !is_other_kind, || {
            format!(
                "{device_resource:?} does not count {accelerator}s. Use a name like {usual_resource}"
            )
        })?;
        require(*devices > 0 && cpus > 0 && store_mib > 0, || {
            "a worker's devices, CPUs, memory and store must each be at least 1".to_owned()
        })?;
        require(store_mib + object_store_mib <= memory_mib * 9 / 10, || {
            format!(
                "a store of {store_mib} MiB leaves too little of a worker's {memory_gib} GiB. Keep \
                 it within 80% of the memory"
            )
        })?;

        let resources = Resources(vec![(accelerator.resource().to_owned(), f64::from(*devices))]);
        let gpus = match accelerator {
            Accelerator::Dcu => format!("\n        num-gpus: \"{devices}\""),
            _ => String::new(),
        };
        let values = [
            ("<name>", quoted(name)),
            ("<namespace>", quoted(namespace)),
            ("<ray_version>", quoted(ray_sys::SDK.pinned)),
            ("<image>", quoted(image)),
            ("<group>", accelerator.resource().to_lowercase()),
            ("<workers>", workers.to_string()),
            ("<resources>", resources.to_parameter().unwrap_or_default()),
            ("<gpus>", gpus),
            ("<object_store_bytes>", (object_store_mib << 20).to_string()),
            ("<store_mib>", store_mib.to_string()),
            ("<shared_mib>", (store_mib + object_store_mib).to_string()),
            ("<cpus>", cpus.to_string()),
            ("<memory_gib>", memory_gib.to_string()),
            ("<device_resource>", device_resource.to_owned()),
            ("<devices>", devices.to_string()),
            ("<driver>", driver.to_owned()),
        ];
        // The checks above keep `<` out of every value, so none is taken for a placeholder.
        Ok(values.iter().fold(TEMPLATE.to_owned(), |text, (placeholder, value)| {
            text.replace(placeholder, value)
        }))
    }
}

fn require(condition: bool, problem: impl FnOnce() -> String) -> Result<(), Error> {
    if condition { Ok(()) } else { Err(Error::Invalid(problem())) }
}
