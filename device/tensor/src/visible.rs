//! The two ways of numbering devices, and the list that maps one to the other.

use std::str::FromStr;
use std::{env, fmt, fs};

use crate::{Error, Result};

/// A device's number on its machine. Ray and `ASCEND_RT_VISIBLE_DEVICES` use these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PhysicalId(pub u32);

/// A device's position among those that this process can see, from 0. ACL and torch use these.
///
/// One kind of number cannot be passed as the other:
///
/// ```compile_fail,E0308
/// ascend_tensor::Device::open(ascend_tensor::PhysicalId(5));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceIndex(pub u32);

impl PhysicalId {
    /// A container's devices are numbered from 0 again. These are their numbers on the host, rising.
    #[doc(hidden)]
    pub fn all_on_host() -> Vec<u32> {
        let files = fs::read_dir("/dev").into_iter().flatten().flatten();
        let number = |name: &str| name.strip_prefix("davinci")?.parse().ok();
        let mut all = Vec::from_iter(files.filter_map(|file| number(file.file_name().to_str()?)));
        all.sort_unstable();
        all
    }

    /// Its own number among [those](Self::all_on_host).
    #[doc(hidden)]
    pub fn on_host(self) -> u32 {
        Self::all_on_host().get(self.0 as usize).copied().unwrap_or(self.0)
    }
}

impl fmt::Display for PhysicalId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for DeviceIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A value of `ASCEND_RT_VISIBLE_DEVICES`. Using it needs no CANN.
///
/// Parsing refuses each list that CANN would reject or silently cut short. Collecting from
/// [`PhysicalId`]s sorts them, so a list that is not empty prints as one that CANN accepts.
///
/// ```
/// # use ascend_tensor::{DeviceIndex, PhysicalId, VisibleDevices};
/// let visible: VisibleDevices = "4,5,6,7".parse()?;
/// assert_eq!(visible.index_of(PhysicalId(5)), Some(DeviceIndex(1)));
/// # Ok::<(), ascend_tensor::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VisibleDevices(Vec<PhysicalId>);

impl VisibleDevices {
    /// The name of the environment variable.
    pub const VARIABLE: &str = "ASCEND_RT_VISIBLE_DEVICES";

    /// This process's list, or `None` if the variable is not set and so all devices are visible.
    pub fn from_env() -> Result<Option<Self>> {
        env::var_os(Self::VARIABLE).map(|list| list.to_string_lossy().parse()).transpose()
    }

    /// The devices, in the order of their indices.
    pub fn ids(&self) -> &[PhysicalId] {
        &self.0
    }

    /// The index that the process knows device `id` by, if it is visible.
    pub fn index_of(&self, id: PhysicalId) -> Option<DeviceIndex> {
        (0..).zip(&self.0).find(|&(_, &listed)| listed == id).map(|(index, _)| DeviceIndex(index))
    }

    /// Checks that each entry exists on a machine with `installed` devices.
    pub fn check_installed(&self, installed: u32) -> Result<()> {
        self.check_all_found(self.0.iter().map(|id| u32::from(id.0 < installed)).sum())
    }

    /// Checks the list against the number of devices that CANN `found`. CANN stops at the first
    /// entry that does not exist, so a smaller number is that entry's position.
    pub(crate) fn check_all_found(&self, found: u32) -> Result<()> {
        let Some(id) = self.0.get(found as usize) else { return Ok(()) };
        let problem = format!(
            "entry \"{id}\" is not a device of this machine, and CANN ignores it and all that \
             follow. Remove it"
        );
        Err(Error::VisibleDevices { list: self.to_string(), problem })
    }
}

impl FromStr for VisibleDevices {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self> {
        let refuse =
            |problem: String| Err(Error::VisibleDevices { list: list.to_owned(), problem });
        if list.is_empty() {
            return refuse(
                "an empty list hides every NPU. Unset the variable, or list device ids".to_owned(),
            );
        }
        let mut ids = Vec::new();
        for entry in list.split_terminator(',') {
            let is_digits = entry.bytes().all(|byte| byte.is_ascii_digit());
            let Some(id) = entry.parse().ok().filter(|_| is_digits).map(PhysicalId) else {
                return refuse(format!(
                    "entry {entry:?} is not a device id, and CANN ignores it and all that \
                     follow. Use digits and commas only"
                ));
            };
            if ids.contains(&id) {
                return refuse(format!(
                    "entry {entry:?} is repeated, so CANN finds no device. List each id once"
                ));
            }
            if ids.last().is_some_and(|&last| last > id) {
                return refuse(format!(
                    "entry {entry:?} follows a larger id, so CANN finds no device. List the \
                     ids in ascending order"
                ));
            }
            ids.push(id);
        }
        Ok(Self(ids))
    }
}

impl FromIterator<PhysicalId> for VisibleDevices {
    fn from_iter<I: IntoIterator<Item = PhysicalId>>(ids: I) -> Self {
        let mut ids = Vec::from_iter(ids);
        ids.sort_unstable();
        ids.dedup();
        Self(ids)
    }
}

impl fmt::Display for VisibleDevices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(PhysicalId::to_string).collect::<Vec<_>>().join(","))
    }
}
