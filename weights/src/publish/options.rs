//! The choices of a publish and of a pull.

use std::collections::BTreeSet;
use std::time::Duration;

use ascend_tensor::{DType, Tensor};

use crate::copy::{check_cast, is_cast};
use crate::description::Binding;
use crate::{DEFAULT_WAIT, Result, invalid, names};

/// The choices of [`Publisher::publish`](crate::Publisher::publish).
#[derive(Clone, Debug)]
#[must_use]
pub struct PublishOptions {
    pub(super) rank: usize,
    pub(super) world_size: usize,
    cast: Option<DType>,
    uncast: BTreeSet<String>,
    pub(super) deltas: bool,
    pub(super) keep: Option<usize>,
    pub(super) attempt: Option<u64>,
    pub(super) job: Option<String>,
    pub(super) wait: Duration,
}

impl PublishOptions {
    /// For this rank among the trainers, which all publish each version at the same time.
    pub fn new(rank: usize, world_size: usize) -> Self {
        let (cast, uncast, deltas, keep, attempt, job) = Default::default();
        Self { rank, world_size, cast, uncast, deltas, keep, attempt, job, wait: DEFAULT_WAIT }
    }

    /// Stores the float32, bfloat16 and float16 tensors as this one of those, rounded as torch rounds.
    pub fn cast(self, dtype: DType) -> Self {
        Self { cast: Some(dtype), ..self }
    }

    /// Leaves the local tensors of these names out of the [cast](Self::cast).
    pub fn keep_float32(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.uncast.extend(names.into_iter().map(Into::into));
        self
    }

    /// Also stores what has changed since the last version, so that a worker which holds that one
    /// reads only the changes. Any other worker reads the full weights, as all do wherever over a
    /// third has changed.
    pub fn deltas(self, deltas: bool) -> Self {
        Self { deltas, ..self }
    }

    /// Holds the run's last so many versions, for workers that lag. The store then needs room for
    /// one more. By default, a version is freed when the publish after the next begins.
    pub fn keep(self, versions: usize) -> Self {
        Self { keep: Some(versions), ..self }
    }

    /// Vouches that the ranks which give this number are one run of the job, so that none waits for
    /// the others. Raise it whenever the job goes back to a checkpoint, as its count of restarts does.
    pub fn attempt(self, attempt: u64) -> Self {
        Self { attempt: Some(attempt), ..self }
    }

    /// Any text that this job's ranks share and no other job has. Ranks that differ in it never make
    /// a version together, even if two jobs first publish under one name at the same moment.
    pub fn job(self, id: impl Into<String>) -> Self {
        Self { job: Some(id.into()), ..self }
    }

    /// How long to wait for the other ranks to come, and again to finish: ten minutes by default.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// The dtype that each tensor is stored as.
    pub(super) fn stored(
        &self,
        binding: &Binding,
        named: &[(&str, &Tensor)],
    ) -> Result<Vec<DType>> {
        self.cast.map_or(Ok(()), check_cast)?;
        if self.keep == Some(0) {
            return Err(invalid("`keep` is 0. Keep at least the newest version"));
        }
        let mut stored = binding.description.dtypes.clone();
        for dtype in stored.iter_mut().filter(|dtype| is_cast(**dtype)) {
            *dtype = self.cast.unwrap_or(*dtype);
        }
        if self.uncast.is_empty() {
            return Ok(stored);
        }
        let given = named.iter().map(|(name, _)| *name);
        let (given, surplus) = names::align(given, self.uncast.iter().map(String::as_str));
        for name in &self.uncast {
            let plain = names::plain(name);
            let index = given.iter().position(|given| given == surplus.strip(&plain));
            let place = index.map(|index| binding.place_of(index)).ok_or_else(|| {
                invalid(format!("there is no tensor {name:?} to keep as float32. Check the name"))
            })?;
            stored[place] = binding.description.dtypes[place];
        }
        Ok(stored)
    }
}

/// The choices of [`Puller::pull`](crate::Puller::pull).
#[derive(Clone, Debug)]
#[must_use]
pub struct PullOptions {
    pub(super) version: Option<u64>,
    pub(super) team: Option<Team>,
    pub(super) job: Option<String>,
    pub(super) wait: Duration,
    pub(super) cast: Option<DType>,
    pub(super) same_tensors: bool,
    pub(super) strict: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Team {
    pub(super) name: String,
    pub(super) rank: usize,
    pub(super) size: usize,
}

impl Default for PullOptions {
    fn default() -> Self {
        let (version, team, job, cast, same_tensors, strict) = Default::default();
        Self { version, team, job, wait: DEFAULT_WAIT, cast, same_tensors, strict }
    }
}

impl PullOptions {
    /// For the newest whole version. A worker that holds only a part of the model must also give a
    /// [`team`](Self::team) or a [`version`](Self::version).
    pub fn new() -> Self {
        Self::default()
    }

    /// Asks for this version and no other.
    pub fn version(self, version: u64) -> Self {
        Self { version: Some(version), ..self }
    }

    /// Pulls as this rank among the workers of one engine, which all pull at the same time. They
    /// take one version, or all fail. Each engine needs a `name` of its own.
    pub fn team(self, name: impl Into<String>, rank: usize, world_size: usize) -> Self {
        Self { team: Some(Team { name: name.into(), rank, size: world_size }), ..self }
    }

    /// For a team, as [`PublishOptions::job`].
    pub fn job(self, id: impl Into<String>) -> Self {
        Self { job: Some(id.into()), ..self }
    }

    /// How long to wait for the version and for the team: ten minutes by default.
    /// [`Client::with_deadline`](yr_transport::Client::with_deadline) bounds the whole call.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// Promises that the tensors are those of the puller's last pull, and that nothing has written
    /// them since. A pull of the version that they hold then reads nothing.
    pub fn same_tensors(self, same_tensors: bool) -> Self {
        Self { same_tensors, ..self }
    }

    /// Refuses a version that has tensors of which this worker holds nothing.
    pub fn strict(self, strict: bool) -> Self {
        Self { strict, ..self }
    }

    /// Lets any of float32, bfloat16 and float16 go into tensors of this one of those. A
    /// cast by the [publisher](PublishOptions::cast) can move half as much, and allows deltas.
    pub fn cast(self, dtype: DType) -> Self {
        Self { cast: Some(dtype), ..self }
    }
}
