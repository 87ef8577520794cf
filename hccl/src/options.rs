//! The settings of a new communicator.

use std::time::Duration;

use hccl_sys::HcclCommConfig;

/// The settings of a new communicator. Give every rank the same ones.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[must_use]
pub struct Options {
    pub(crate) name: String,
    pub(crate) timeout: Duration,
    pub(crate) check: bool,
    buffer_size_mb: Option<u32>,
    deterministic: Option<bool>,
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl Options {
    /// The name `default`, a timeout of five minutes, checked calls, and HCCL's own defaults.
    pub fn new() -> Self {
        Self {
            name: "default".to_owned(),
            timeout: Duration::from_secs(300),
            check: true,
            buffer_size_mb: None,
            deterministic: None,
        }
    }

    /// The name that errors call the communicator by. It need not be unique.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The time allowed for each step of making the communicator, and for each operation.
    ///
    /// An operation never gets longer than `HCCL_EXEC_TIMEOUT`.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// What [`timeout`](Self::timeout) has set.
    pub fn get_timeout(&self) -> Duration {
        self.timeout
    }

    /// Whether the ranks compare each call's operation, dtypes, counts and root. They do by default.
    ///
    /// HCCL compares these only the first time, and later gives wrong data or hangs. A check costs
    /// one small exchange ahead of the call. Turn it off only if the ranks cannot disagree, or if a
    /// peer calls HCCL without this crate.
    pub fn check(self, check: bool) -> Self {
        Self { check, ..self }
    }

    /// Replaces `HCCL_BUFFSIZE`. The communicator takes twice this much device memory.
    pub fn buffer_size_mb(self, megabytes: u32) -> Self {
        Self { buffer_size_mb: Some(megabytes), ..self }
    }

    /// Replaces `HCCL_DETERMINISTIC`: whether a reduction gives the same bits on every run.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic: Some(deterministic), ..self }
    }

    /// `None` if no setting needs HCCL's configuration struct. We then use the calls that take
    /// none, which an older CANN has too.
    pub(crate) fn config(&self) -> Option<HcclCommConfig> {
        let mut config = HcclCommConfig::default();
        config.hcclBufferSize = self.buffer_size_mb.unwrap_or(config.hcclBufferSize);
        config.hcclDeterministic = self.deterministic.map_or(config.hcclDeterministic, u32::from);
        (self.buffer_size_mb.is_some() || self.deterministic.is_some()).then_some(config)
    }
}
