//! The simulated machine, read from the environment once.

use std::collections::HashMap;
use std::ffi::CString;
use std::path::PathBuf;
use std::sync::LazyLock;

use parking_lot::Mutex;
use strum::{EnumString, IntoEnumIterator, VariantNames};

use crate::chip::Chip;
use crate::control::Limit;
use crate::monitor::Fault;

const MAX_DEVICES: u32 = 64;

pub(crate) static SETTINGS: LazyLock<Settings> = LazyLock::new(Settings::read);

pub(crate) struct Settings {
    /// Physical ids by visible index. Empty if the visible list is unusable.
    pub(crate) visible: Vec<u32>,
    pub(crate) soc_name: CString,
    pub(crate) chip: Chip,
    /// The values that tests have overridden.
    pub(crate) limits: Mutex<HashMap<Limit, u64>>,
    pub(crate) faults: Vec<Fault>,
    quirks: Vec<Quirk>,
    /// Processes with the same name here compete for ports.
    pub(crate) host: Option<String>,
    pub(crate) log: Option<PathBuf>,
    pub(crate) socket_folder: Option<PathBuf>,
    /// Why `aclInit` must fail.
    pub(crate) problems: Vec<String>,
}

/// What only some releases of CANN do.
#[derive(Clone, Copy, PartialEq, Eq, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Quirk {
    /// A communicator takes its memory at its first operation, as in 8.5.
    LateBuffers,
    /// A queued copy needs addresses that are multiples of 64, as the docs up to 9.0 say.
    AlignedCopies,
    /// A copy from imported memory that is gone gives garbage, and no error. No release is known to
    /// do so, but no document rules it out.
    SilentIpcLoss,
    /// A cast asks for 16 times the usual workspace. No document limits it.
    LargeWorkspace,
    /// A registration records its range and pins nothing, as before 9.2.
    RecordedOnly,
    /// Devices 0 and 1 are the dies of one card, and so on. They need no peer access, and refuse it.
    TwoDies,
    /// The process is in a container of its own, and can import no other's memory.
    OwnContainer,
    /// A strided copy within a device is refused, as before 9.0.
    NoStridesWithin,
    // Each of these routes reports success, and gets the first byte of each piece wrong.
    GarbledRegistered,
    GarbledBatch,
    GarbledStrided,
    GarbledCast,
    GarbledIpc,
    GarbledRecv,
}

/// A variable's value, unless it is unset or empty.
pub(crate) fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().into_owned();
    (!value.is_empty()).then_some(value)
}

impl Settings {
    pub(crate) fn has(&self, quirk: Quirk) -> bool {
        self.quirks.contains(&quirk)
    }

    pub(crate) fn limit(&self, limit: Limit) -> Option<u64> {
        self.limits.lock().get(&limit).copied()
    }

    fn read() -> Self {
        let mut problems = Problems(Vec::new());
        let devices = problems.parse("RAY_ASCEND_SIM", "a device count from 0 to 64", |text| {
            text.parse().ok().filter(|&count| count <= MAX_DEVICES)
        });
        let devices = devices.unwrap_or(8);
        let (chip, soc_name) = problems
            .parse("RAY_ASCEND_SIM_CHIP", "a name such as Ascend910B3", |name| {
                Chip::of(name).zip(CString::new(name).ok())
            })
            .unwrap_or_else(|| (Chip::A2, c"Ascend910B3".into()));
        let limits = Limit::iter().filter_map(|limit| {
            let name = format!("RAY_ASCEND_SIM_{limit}");
            Some((limit, problems.parse(&name, "a number", |text| text.parse().ok())?))
        });
        let limits = Mutex::new(limits.collect());
        let faults = problems.parse("RAY_ASCEND_SIM_FAULTS", Fault::SYNTAX, Fault::parse_list);
        let known_quirks = format!("some of {}", Quirk::VARIANTS.join(","));
        let quirks = problems.parse("RAY_ASCEND_SIM_QUIRKS", &known_quirks, |list| {
            list.split(',').map(|name| name.trim().parse().ok()).collect()
        });
        Self {
            visible: match std::env::var_os("ASCEND_RT_VISIBLE_DEVICES") {
                Some(list) => parse_visible(&list.to_string_lossy(), devices),
                None => (0..devices).collect(),
            },
            soc_name,
            chip,
            limits,
            faults: faults.unwrap_or_default(),
            quirks: quirks.unwrap_or_default(),
            host: variable("RAY_ASCEND_SIM_HOST"),
            log: variable("RAY_ASCEND_SIM_LOG").map(PathBuf::from),
            socket_folder: variable("RAY_ASCEND_SIM_SOCKETS").map(PathBuf::from),
            problems: problems.0,
        }
    }
}

struct Problems(Vec<String>);

impl Problems {
    fn parse<T>(
        &mut self,
        name: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Option<T> {
        let text = variable(name)?;
        parse(&text).or_else(|| {
            self.0.push(format!("{name} is {text:?}; set it to {expected}"));
            None
        })
    }
}

/// Like CANN, stops silently at the first bad entry and rejects a list that does not ascend.
fn parse_visible(list: &str, devices: u32) -> Vec<u32> {
    let ids: Vec<u32> = list
        .split(',')
        .take_while(|entry| entry.bytes().all(|byte| byte.is_ascii_digit()))
        .map_while(|entry| entry.parse().ok().filter(|&id| id < devices))
        .collect();
    if ids.is_sorted_by(|a, b| a < b) { ids } else { Vec::new() }
}
