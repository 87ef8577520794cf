//! A communicator's options, from `HcclCommConfig` and HCCL's variables.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::expansion::Expansion;
use crate::abi::{In, Out};
use crate::chip::Chip;
use crate::control::Limit;
use crate::error::{Result, hccl};
use crate::settings::{SETTINGS, variable};

pub(super) const NAME_BYTES: usize = 128;
const MAGIC: u32 = 0xf0f0_f0f0;
const UNSET: u32 = u32::MAX;
const PREFIX_BYTES: usize = 24;
const CONNECT_GRACE_S: u64 = 20;
const FIRST_GENERATION_STEP_S: u64 = 68;

/// A field's offset, and the version of the struct that added it.
struct Field(usize, u32);

const BUFFER_MB: Field = Field(24, 1);
const DETERMINISTIC: Field = Field(28, 1);
const NAME: Field = Field(32, 2);
const TRAFFIC_CLASS: Field = Field(292, 5);
const SERVICE_LEVEL: Field = Field(296, 5);
const EXEC_TIMEOUT: Field = Field(316, 8);

static DETERMINISTIC_BY_DEFAULT: AtomicBool = AtomicBool::new(false);

#[derive(Clone)]
pub(crate) struct Config {
    pub(super) buffer_mb: u64,
    pub(super) is_deterministic: bool,
    pub(super) name: String,
    pub(super) expansion: Expansion,
    connect_s: u64,
    exec_s: u64,
}

impl Config {
    pub(super) fn read(given: Option<In<u8>>) -> Result<Self> {
        let by_variable =
            variable("HCCL_DETERMINISTIC").is_some_and(|v| !v.eq_ignore_ascii_case("false"));
        let mut config = Self {
            buffer_mb: number("HCCL_BUFFSIZE", 200, 1..=u32::MAX.into())?,
            is_deterministic: by_variable || DETERMINISTIC_BY_DEFAULT.load(Ordering::Relaxed),
            name: String::new(),
            expansion: Expansion::read()?,
            connect_s: number("HCCL_CONNECT_TIMEOUT", 120, 120..=7200)?,
            exec_s: number("HCCL_EXEC_TIMEOUT", 1836, 0..=i32::MAX as u64)?,
        };
        if let Some(given) = given {
            config.apply(&Struct::open(given)?)?;
        }
        Ok(config)
    }

    fn apply(&mut self, given: &Struct) -> Result {
        if let Some(megabytes) = given.number(BUFFER_MB)? {
            require!(megabytes > 0, hccl::PARA, "hcclBufferSize is 0; unset is {UNSET:#x}");
            self.buffer_mb = megabytes.into();
        }
        if let Some(mode) = given.number(DETERMINISTIC)? {
            require!(mode <= 2, hccl::PARA, "hcclDeterministic is {mode}, not 0, 1 or 2");
            self.is_deterministic = mode > 0;
        }
        if let Some(name) = given.get::<[u8; NAME_BYTES]>(NAME)? {
            let name = std::ffi::CStr::from_bytes_until_nul(&name);
            let name = name.map_err(|_| misuse!(hccl::PARA, "hcclCommName has no terminator"))?;
            self.name = name.to_string_lossy().into_owned();
        }
        let class = given.number(TRAFFIC_CLASS)?.unwrap_or(0);
        require!(class < 256 && class % 4 == 0, hccl::PARA, "{class} is no RDMA traffic class");
        let level = given.number(SERVICE_LEVEL)?.unwrap_or(0);
        require!(level < 8, hccl::PARA, "{level} is no RDMA service level");
        if let Some(seconds) = given.number(EXEC_TIMEOUT)? {
            require!(i32::try_from(seconds).is_ok(), hccl::PARA, "hcclExecTimeOut is negative");
            self.exec_s = seconds.into();
        }
        Ok(())
    }

    pub(super) fn connect_timeout(&self) -> Duration {
        let stated = Duration::from_secs(self.connect_s + CONNECT_GRACE_S);
        SETTINGS.limit(Limit::ConnectMs).map_or(stated, Duration::from_millis)
    }

    pub(super) fn exec_timeout(&self) -> Option<Duration> {
        let seconds = match SETTINGS.chip {
            Chip::Ascend910 | Chip::Ascend310P => {
                (self.exec_s / FIRST_GENERATION_STEP_S).max(1) * FIRST_GENERATION_STEP_S
            }
            _ => self.exec_s,
        };
        let stated = (seconds > 0).then(|| Duration::from_secs(seconds));
        SETTINGS.limit(Limit::ExecMs).map(Duration::from_millis).or(stated)
    }

    /// The device memory that a communicator takes.
    pub(super) fn footprint(&self) -> u64 {
        2 * (self.buffer_mb << 20)
    }
}

/// An `HcclCommConfig` of any age: only fields within both its size and its version count.
struct Struct {
    start: In<u8>,
    size: usize,
    version: u32,
}

impl Struct {
    fn open(start: In<u8>) -> Result<Self> {
        let (size, magic, version) = (start.field(0)?, start.field::<u32>(8)?, start.field(12)?);
        require!(
            magic == MAGIC,
            hccl::PARA,
            "the config's magic word is {magic:#x}, not {MAGIC:#x}"
        );
        require!(size >= PREFIX_BYTES, hccl::PARA, "the config claims a size of {size} bytes");
        Ok(Self { start, size, version })
    }

    fn get<T: Copy>(&self, Field(offset, since): Field) -> Result<Option<T>> {
        let is_present = self.version >= since && offset + size_of::<T>() <= self.size;
        is_present.then(|| self.start.field(offset)).transpose()
    }

    fn number(&self, field: Field) -> Result<Option<u32>> {
        Ok(self.get(field)?.filter(|&value| value != UNSET))
    }
}

pub(super) fn number(name: &str, default: u64, allowed: RangeInclusive<u64>) -> Result<u64> {
    let Some(text) = variable(name) else { return Ok(default) };
    text.parse().ok().filter(|value| allowed.contains(value)).ok_or_else(|| {
        failure!(hccl::PARA, "EI0001: {name} is {text:?}, which is not in {allowed:?}")
    })
}

pub(crate) fn set_global(option: u32, value: i32) -> Result {
    require!(option == 0 && (0..=2).contains(&value), hccl::PARA, "bad option {option}={value}");
    DETERMINISTIC_BY_DEFAULT.store(value > 0, Ordering::Relaxed);
    Ok(())
}

pub(crate) fn get_global(option: u32, value: Out<i32>) -> Result {
    require!(option == 0, hccl::PARA, "bad option {option}");
    value.set(DETERMINISTIC_BY_DEFAULT.load(Ordering::Relaxed).into())
}
