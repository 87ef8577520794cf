//! A sync that a driver runs, from actors that hold one version to actors that want it.
//!
//! The engine in `ray-ascend-weights` plans and moves the bytes. The driver only introduces the actors:
//!
//! 1. It *surveys* them, which writes nothing, and learns where the targets listen.
//! 2. It has each source send and each target receive, in one call of the engine.
//! 3. With deltas, that call only checks the input. Each source then stores a part, as it would to
//!    publish, and the driver hands those to the targets.
//!
//! These hold however actors die, stall or are used by others meanwhile:
//!
//! - A target is written within one of its calls, and has no version if that fails midway.
//! - A source refuses if it has been written since the survey.
//! - Each sync has a *ticket*, higher than any that its targets had seen at the survey. A target
//!   refuses a sync once it has met a higher ticket. So of two syncs at once, every target ends with
//!   the same one.

mod run;
mod steps;

use std::time::Duration;

use ray_actor::{Ray, TypedHandle};

use self::run::Run;
pub(super) use self::steps::{Inbox, Outbox};
use crate::collective::untyped;
use crate::{DType, Error, Result, Transport};

/// Sends the [`Weights`](crate::Weights) of some actors into those of others, however each is
/// sharded.
///
#[doc = include_str!("example.md")]
#[derive(Clone, Debug)]
#[must_use = "nothing is sent until `send`"]
pub struct WeightSync {
    name: String,
    transport: Transport,
    bucket_bytes: usize,
    timeout: Duration,
    cast: Option<DType>,
    deltas: bool,
}

impl WeightSync {
    /// For the weights that every actor has registered under `name`.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            transport: Transport::Yr,
            bucket_bytes: usize::MAX,
            timeout: Duration::from_secs(600),
            cast: None,
            deltas: false,
        }
    }

    /// By default, each source and target take the best [route](super::Route) between them. With
    /// [`Transport::Hccl`], actors that hold NPUs try HCCL first, even for CPU tensors.
    pub fn via(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// Lets any of float32, bfloat16 and float16 go into targets' tensors of this dtype, rounded as
    /// torch rounds.
    pub fn cast(self, dtype: DType) -> Self {
        Self { cast: Some(dtype), ..self }
    }

    /// Sends a target that has the sources' last version only what has changed since. Any other
    /// gets the full weights, as all do wherever over a third has changed.
    ///
    /// The store then holds two whole versions, so this needs [`Transport::Yr`].
    pub fn deltas(self, deltas: bool) -> Self {
        Self { deltas, ..self }
    }

    /// The most that a source sends a target at a time. Each route has its own limit, of 16 MiB at most.
    pub fn bucket_bytes(self, bytes: usize) -> Self {
        Self { bucket_bytes: bytes, ..self }
    }

    /// The time allowed for each step: ten minutes by default. A target that takes longer is left
    /// out, so this is also how long it can hold up the others.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Like [`send_from`](Self::send_from), for one source. That may be any actor that has a
    /// version, so a late joiner can catch up from another worker.
    ///
    /// If no actor has a layout, each target must also have all of the source's tensors.
    pub fn send<'a, H: TypedHandle + 'a>(
        &self,
        ray: &Ray,
        source: &impl TypedHandle,
        targets: impl IntoIterator<Item = &'a H>,
    ) -> Result<u64> {
        Run::new(self, ray, vec![source.untyped().clone()], untyped(targets))?.finish(true)
    }

    /// Overwrites each target's weights with what the sources hold, and gives the version that they
    /// now have. The sources must all have that version.
    ///
    /// Nothing is written unless the sources hold every element of every target, with the same
    /// shape and dtype. A target that dies or stalls doesn't keep the others from finishing, and is
    /// named in the error. Of two syncs into a target at once, one may fail, and the other
    /// finishes.
    pub fn send_from<'a, S: TypedHandle + 'a, T: TypedHandle + 'a>(
        &self,
        ray: &Ray,
        sources: impl IntoIterator<Item = &'a S>,
        targets: impl IntoIterator<Item = &'a T>,
    ) -> Result<u64> {
        Run::new(self, ray, untyped(sources), untyped(targets))?.finish(false)
    }

    /// Like [`send_from`](Self::send_from), for async code. Dropping the future doesn't stop a sync
    /// that has begun.
    pub fn send_async<'a, S, T, I, J>(
        &self,
        ray: &Ray,
        sources: I,
        targets: J,
    ) -> impl Future<Output = Result<u64>> + Send + 'static + use<S, T, I, J>
    where
        S: TypedHandle + 'a,
        T: TypedHandle + 'a,
        I: IntoIterator<Item = &'a S>,
        J: IntoIterator<Item = &'a T>,
    {
        let (sync, ray, span) = (self.clone(), ray.clone(), tracing::Span::current());
        let (sources, targets) = (untyped(sources), untyped(targets));
        blocking::unblock(move || span.in_scope(|| sync.send_from(&ray, &sources, &targets)))
    }

    fn error(&self, kind: fn(String) -> Error, problem: impl std::fmt::Display) -> Error {
        kind(format!("cannot sync the weights {:?}: {problem}", self.name))
    }

    fn refusal(&self, problem: impl std::fmt::Display) -> Error {
        self.error(Error::InvalidInput, problem)
    }
}
