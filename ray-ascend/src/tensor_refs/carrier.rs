//! Tells `ray-actor` how the tensors in a value travel.

use std::error::Error as StdError;
use std::sync::Arc;

use ascend_tensor::out_of_band;
use ray_actor::__private::linkme;
use ray_actor::ActorHandle;
use ray_actor::extension::{self, CARRIER, Caller, Carrier, Cause, Load, Route};

use super::kept::{self, Kept};
use super::route::{self, Instructions, ResultRoute, SharedRoute};
use super::stored::{self, HANDOVER_LEASE, UNOWNED_LEASE};
use super::{Location, Tensors, Transport, two_sided};
use crate::ErrorKind;

#[linkme::distributed_slice(CARRIER)]
#[linkme(crate = linkme)]
static TENSORS: &'static dyn Carrier = &TensorCarrier;

/// Its load is [`Tensors`], but for the last step of a transfer by HCCL.
struct TensorCarrier;

fn tensors(load: &Load) -> Result<&Tensors, Cause> {
    load.downcast_ref().ok_or_else(|| "the cargo is not tensors".into())
}

impl Carrier for TensorCarrier {
    fn mark(&self) -> &'static str {
        out_of_band::MARK
    }

    fn collect(&self, encode: &mut dyn FnMut()) -> Result<Option<Load>, Cause> {
        let found = out_of_band::collect(encode);
        Ok(if found.is_empty() { None } else { Some(Arc::new(Tensors::new(&found)?)) })
    }

    fn provide(&self, load: &Load, decode: &mut dyn FnMut()) {
        let list = tensors(load).map(|tensors| tensors.as_slice().to_vec());
        out_of_band::provide(list.unwrap_or_default(), decode);
    }

    fn route(&self, producer: Option<&ActorHandle>) -> Box<dyn Route> {
        Box::new(ResultRoute::new(producer))
    }

    fn send(
        &self,
        load: &Load,
        instructions: &[u8],
        caller: Option<&Arc<Caller>>,
    ) -> Result<Vec<u8>, Cause> {
        let holder = caller.cloned();
        if let Some(two_sided::Received(id, packed)) = load.downcast_ref() {
            kept::keep(*id, Kept::OnDevice(packed.clone()), holder);
            return extension::encode(&Location::WithReader(*id));
        }
        let tensors = tensors(load)?;
        let location = match extension::decode(instructions) {
            Ok(Instructions::Keep(id, Transport::Yr)) => {
                let (owner, stored) = stored::put(tensors)?;
                kept::keep(id, Kept::Stored { _owner: owner }, holder);
                Location::Stored(stored)
            }
            Ok(Instructions::Keep(id, Transport::Hccl)) => {
                kept::keep(id, Kept::OnDevice(two_sided::snapshot(tensors, id)?), holder);
                Location::WithSender(id)
            }
            Ok(Instructions::HandOver) => Location::Stored(stored::leave(tensors, HANDOVER_LEASE)?),
            // The caller is Python, or the type's `Deserialize` hid its tensors from it.
            Err(_) => Location::Stored(stored::leave(tensors, UNOWNED_LEASE)?),
        };
        extension::encode(&location)
    }

    fn share(&self, load: &Load) -> Result<(Vec<u8>, Box<dyn Route>), Cause> {
        let (owner, stored) = stored::put(tensors(load)?)?;
        Ok((extension::encode(&Location::Stored(stored))?, Box::new(SharedRoute { _owner: owner })))
    }

    fn fetch(&self, location: &[u8]) -> Result<Load, Cause> {
        let tensors = match extension::decode(location)? {
            Location::Stored(stored) => stored.get()?,
            Location::WithReader(id) => two_sided::collect(id)?,
            Location::WithSender(_) => return Err(route::only_to_actors().into()),
        };
        Ok(Arc::new(Tensors::from(tensors)))
    }

    fn discard(&self, location: &[u8]) {
        if let Ok(Location::WithReader(id)) = extension::decode(location) {
            kept::take(id);
        }
    }

    fn label(&self, error: &(dyn StdError + 'static)) -> Option<String> {
        ErrorKind::of(error).map(ErrorKind::label)
    }
}
