//! How a crate that builds on this one moves parts of values outside Ray.

use std::error::Error as StdError;
use std::sync::Arc;

use crate::envelope::{Cargo, Encoded, Load};
use crate::error::{Cause, Error, ErrorKind, Result};
use crate::handle::ActorHandle;
use crate::line::Caller;
use crate::object::Route;

/// The program's carrier, if it has one.
#[linkme::distributed_slice]
pub static CARRIER: [&'static dyn Carrier];

/// Moves *cargo*: the parts of values that are too large for Ray.
pub trait Carrier: Sync {
    /// The name that such a part gives to serde, as a newtype struct.
    fn mark(&self) -> &'static str;

    /// Calls `encode`, and gives the parts that this left out of the payload.
    fn collect(&self, encode: &mut dyn FnMut()) -> Result<Option<Load>, Cause>;

    /// Calls `decode`, which takes those parts from `load`.
    fn provide(&self, load: &Load, decode: &mut dyn FnMut());

    /// In the caller: for a result of `producer`, or of a function that runs in no actor.
    fn route(&self, producer: Option<&ActorHandle>) -> Box<dyn Route>;

    /// In the callee: sends a result's cargo by its route's instructions, and gives its location.
    fn send(
        &self,
        load: &Load,
        instructions: &[u8],
        caller: Option<&Arc<Caller>>,
    ) -> Result<Vec<u8>, Cause>;

    /// Sends an argument's cargo, which stays at the location while the route lives.
    fn share(&self, load: &Load) -> Result<(Vec<u8>, Box<dyn Route>), Cause>;

    /// Brings cargo into this process.
    fn fetch(&self, location: &[u8]) -> Result<Load, Cause>;

    /// In a callee: lets go of cargo that was meant for a cancelled call.
    fn discard(&self, location: &[u8]);

    /// Names the kind of an error's root cause. The name travels with the error.
    fn label(&self, error: &(dyn StdError + 'static)) -> Option<String>;
}

pub(crate) fn installed() -> Option<&'static dyn Carrier> {
    CARRIER.first().copied()
}

/// Calls the carrier, which any program that has cargo has.
pub(crate) fn with<T>(work: impl FnOnce(&dyn Carrier) -> Result<T, Cause>) -> Result<T> {
    let missing = || Err("the value holds tensors, which need the crate `ray-ascend`".into());
    installed().map_or_else(missing, work).map_err(|cause| report(ErrorKind::Transport, &*cause))
}

/// An error that can travel, from any other.
pub(crate) fn report(kind: ErrorKind, cause: &(dyn StdError + 'static)) -> Error {
    kind.caused_by(cause).labelled(installed().and_then(|carrier| carrier.label(cause)))
}

impl Encoded {
    /// Brings its cargo here, if that is elsewhere.
    pub(crate) fn fetched(mut self) -> Result<Self> {
        if let Cargo::At(location) = &self.cargo {
            self.cargo = Cargo::Here(with(|carrier| carrier.fetch(location))?);
        }
        Ok(self)
    }
}
