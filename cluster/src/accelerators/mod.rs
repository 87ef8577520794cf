//! Finds this node's accelerators, and says how to declare them to Ray.
//!
//! ```
//! use ray_ascend_cluster::accelerators::{Accelerator, Inventory};
//!
//! let node = Inventory::detect()?;
//! println!("{} NPUs: ray start {}", node.count(Accelerator::Npu), node.ray_start_flags());
//! # Ok::<(), ray_ascend_cluster::accelerators::Error>(())
//! ```

mod nodes;
mod visible;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fmt, io};

use ascend_tensor::Device;
use sdk_loader::devices;

use nodes::Nodes;

/// A kind of accelerator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Accelerator {
    /// A Huawei Ascend NPU. HCCL runs on these only.
    Npu,
    /// A Hygon (Sugon) DCU.
    Dcu,
    /// An AMD card that ROCm drives.
    Rocm,
}

impl Accelerator {
    /// The name of the Ray resource that stands for it.
    pub fn resource(self) -> &'static str {
        self.names().resource
    }

    /// The variable that lists the devices which a process may see.
    pub fn visible_variable(self) -> &'static str {
        self.names().visible_variable
    }

    fn names(self) -> devices::Names {
        match self {
            Self::Npu => devices::NPU,
            Self::Dcu => devices::DCU,
            Self::Rocm => devices::ROCM_GPU,
        }
    }

    /// The arguments of Ray Train's `TorchTrainer`, in Python, that give each worker one device.
    #[doc(hidden)]
    pub fn ray_train_arguments(self, workers: u32) -> [String; 2] {
        // A DCU runs PyTorch's ROCm build, in which `nccl` means RCCL.
        let (backend, devices) = match self {
            Self::Npu => ("hccl", r#"use_gpu=False, resources_per_worker={"NPU": 1}"#),
            Self::Dcu => ("nccl", r#"use_gpu=True, resources_per_worker={"GPU": 1, "DCU": 1}"#),
            Self::Rocm => ("nccl", "use_gpu=True"),
        };
        [
            format!(r#"torch_config=TorchConfig(backend="{backend}")"#),
            format!("scaling_config=ScalingConfig(num_workers={workers}, {devices})"),
        ]
    }
}

impl fmt::Display for Accelerator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Npu => "Ascend NPU",
            Self::Dcu => "Hygon DCU",
            Self::Rocm => "AMD ROCm GPU",
        })
    }
}

/// Why the accelerators could not be counted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device's runtime would reject a visible list, or silently cut it short.
    #[error("{0}")]
    VisibleList(String),
    /// The folder of device nodes cannot be listed.
    #[error("cannot list {}: {cause}. The root must be a folder that holds `dev`", path.display())]
    #[non_exhaustive]
    Unreadable {
        /// The folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}

/// The accelerators that this process may use: granted to its container, open to its user, and on
/// its visible lists.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    counts: BTreeMap<Accelerator, u32>,
    notes: Vec<String>,
}

impl Inventory {
    /// Looks at this machine. Simulated NPUs count while `RAY_ASCEND_SIM` is set.
    ///
    /// Where there are NPUs this starts CANN, which then ignores changes to its visible list.
    pub fn detect() -> Result<Self, Error> {
        let mut inventory = Self::detect_in("/")?;
        let wants_simulator = env::var_os("RAY_ASCEND_SIM").is_some_and(|value| !value.is_empty());
        if wants_simulator || inventory.count(Accelerator::Npu) > 0 {
            match Device::count() {
                Ok(count) => _ = inventory.counts.insert(Accelerator::Npu, count),
                Err(error @ ascend_tensor::Error::VisibleDevices { .. }) => {
                    return Err(Error::VisibleList(error.to_string()));
                }
                Err(_) => inventory.notes.push(
                    "CANN did not start, so NPUs were counted in /dev. `ray-ascend doctor` says why"
                        .to_owned(),
                ),
            }
        }
        Ok(inventory)
    }

    /// Looks only at the `dev` and `sys` folders in `root`, and never loads CANN.
    pub fn detect_in(root: impl AsRef<Path>) -> Result<Self, Error> {
        let Nodes { npus, dcus, rocm_cards, notes } = Nodes::scan(root.as_ref())?;
        let counts = BTreeMap::from([
            (Accelerator::Npu, visible::npus(npus)?),
            (Accelerator::Dcu, visible::hip_cards(dcus)?),
            (Accelerator::Rocm, visible::hip_cards(rocm_cards)?),
        ]);
        Ok(Self { counts, notes })
    }

    /// How many of this kind there are.
    pub fn count(&self, kind: Accelerator) -> u32 {
        self.counts.get(&kind).copied().unwrap_or(0)
    }

    /// Each kind that is present, with its count. NPUs come first.
    pub fn iter(&self) -> impl Iterator<Item = (Accelerator, u32)> {
        self.counts.iter().map(|(&kind, &count)| (kind, count)).filter(|&(_, count)| count > 0)
    }

    /// Why devices that seem to be here were not counted, each with its remedy.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Ray's resource map as JSON, such as `{"NPU": 8}`.
    pub fn resources_json(&self) -> String {
        json_map(self.iter())
    }

    /// The flags that declare these accelerators to `ray start`, quoted for a POSIX shell.
    ///
    /// DCUs are declared as GPUs too, since Ray assigns devices only for resources that it knows.
    pub fn ray_start_flags(&self) -> String {
        let gpus = self.count(Accelerator::Rocm).max(self.count(Accelerator::Dcu));
        let mut custom = self.iter().filter(|&(kind, _)| kind != Accelerator::Rocm).peekable();
        let flags = [
            (gpus > 0).then(|| format!("--num-gpus={gpus}")),
            custom.peek().is_some().then(|| format!("--resources='{}'", json_map(custom))),
        ];
        Vec::from_iter(flags.into_iter().flatten()).join(" ")
    }
}

/// The NPUs that this process may open, whatever its visible list says.
#[cfg(feature = "doctor")]
pub(crate) fn installed_npus() -> u32 {
    Nodes::scan(Path::new("/")).map_or(0, |nodes| nodes.npus)
}

fn json_map(counts: impl Iterator<Item = (Accelerator, u32)>) -> String {
    let entries = counts.map(|(kind, count)| format!(r#""{}": {count}"#, kind.resource()));
    format!("{{{}}}", Vec::from_iter(entries).join(", "))
}
