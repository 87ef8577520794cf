//! The choices of a send and of a receive.

use std::time::Duration;

use ascend_tensor::{DType, Device};

use super::Route;
use crate::DEFAULT_WAIT;

/// The choices of [`Publisher::send`](crate::Publisher::send).
#[derive(Clone, Debug)]
#[must_use]
pub struct SendOptions {
    pub(crate) rank: usize,
    pub(super) world_size: usize,
    pub(crate) workers: usize,
    pub(super) cast: Option<DType>,
    pub(super) avoided: Vec<Route>,
    pub(super) job: Option<String>,
    pub(super) wait: Duration,
    pub(super) hccl_device: Option<Device>,
}

impl SendOptions {
    /// For this rank among the trainers, which all send at the same time to so many workers.
    pub fn new(rank: usize, world_size: usize, workers: usize) -> Self {
        let (cast, avoided, job, hccl_device) = Default::default();
        Self { rank, world_size, workers, cast, avoided, job, wait: DEFAULT_WAIT, hccl_device }
    }

    /// Lets float32 go into the workers' tensors of this dtype, bfloat16 or float16. It is rounded as
    /// torch rounds, before it travels.
    pub fn cast(self, dtype: DType) -> Self {
        Self { cast: Some(dtype), ..self }
    }

    /// Keeps this trainer's bytes off a route.
    pub fn avoid(mut self, route: Route) -> Self {
        self.avoided.push(route);
        self
    }

    /// Lets even CPU tensors take the routes between NPUs, through this one.
    pub fn through(self, device: Device) -> Self {
        Self { hccl_device: Some(device), ..self }
    }

    /// As [`PublishOptions::job`](crate::PublishOptions::job).
    pub fn job(self, id: impl Into<String>) -> Self {
        Self { job: Some(id.into()), ..self }
    }

    /// How long to wait for the others to come, and then for each of their steps: ten minutes by
    /// default. [`Client::with_deadline`](yr_transport::Client::with_deadline) bounds the whole call.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }
}

/// The choices of [`Puller::receive`](crate::Puller::receive).
#[derive(Clone, Debug)]
#[must_use]
pub struct ReceiveOptions {
    pub(crate) rank: usize,
    pub(super) world_size: usize,
    pub(crate) wait: Duration,
    pub(super) hccl_device: Option<Device>,
}

impl ReceiveOptions {
    /// For this rank among all the workers that the trainers send to.
    pub fn new(rank: usize, world_size: usize) -> Self {
        Self { rank, world_size, wait: DEFAULT_WAIT, hccl_device: None }
    }

    /// As [`SendOptions::through`].
    pub fn through(self, device: Device) -> Self {
        Self { hccl_device: Some(device), ..self }
    }

    /// As [`SendOptions::wait`].
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }
}
