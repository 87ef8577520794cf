//! The actors' steps of a transfer by HCCL. However many tensors there are, it is one send.

use std::sync::Arc;

use ray_actor::extension::{Cargo, Encoded};
use ray_actor::{ActorId, remote};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use uuid::Uuid;

use super::kept::{self, Kept};
use super::{Location, Tensors};
use crate::collective::{self, groups_with};
use crate::{DType, Error, Result, Tensor, job};

/// Ascend's operators are fastest on tensors that start at a multiple of this.
const ALIGNMENT: usize = 512;
/// A buffer starts with its result's id.
const ID_BYTES: usize = size_of::<Uuid>();

/// Tensors in one device buffer.
#[derive(Clone)]
pub(crate) struct Packed {
    buffer: Tensor,
    parts: Arc<Vec<Part>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Part {
    name: String,
    offset: usize,
    dtype: DType,
    shape: Vec<usize>,
    is_cpu: bool,
}

/// What one step passes to the next: the rest of the value, and news of its tensors if it has any.
#[derive(Serialize, Deserialize)]
pub(super) struct Step<T> {
    payload: ByteBuf,
    tensors: Option<T>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Offer {
    id: Uuid,
    sender: ActorId,
    /// The sender's groups that hold the reader.
    groups: Vec<String>,
    bytes: usize,
    parts: Vec<Part>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Agreement {
    source: Uuid,
    target: Uuid,
    /// `None` when an actor reads its own result.
    link: Option<Link>,
}

#[derive(Serialize, Deserialize)]
struct Link {
    group: String,
    from: usize,
    to: usize,
    bytes: usize,
}

pub(super) fn snapshot(tensors: &Tensors, id: Uuid) -> Result<Packed> {
    let device = job::device()?;
    let (mut parts, mut end) = (Vec::new(), ID_BYTES);
    let has_npu_tensor = !tensors.as_slice().iter().all(Tensor::is_cpu);
    for (name, tensor) in tensors.iter() {
        if tensor.device() != Some(device) && !(tensor.is_cpu() && has_npu_tensor) {
            return Err(Error::invalid(format!(
                "All tensors in an RDT object must have the same device type as the group, or stand \
                 beside some that do, but {name:?} is {tensor:?}. Upload it, or use `Transport::Yr`"
            )));
        }
        let offset = end.next_multiple_of(ALIGNMENT);
        end = offset + tensor.byte_len();
        parts.push(Part {
            name: name.to_owned(),
            offset,
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
            is_cpu: tensor.is_cpu(),
        });
    }
    let mut buffer = device.empty(DType::U8, &[end])?;
    buffer.slice_mut(..ID_BYTES)?.write_bytes(id.as_bytes())?;
    for (part, tensor) in parts.iter().zip(tensors.as_slice()) {
        let bytes = tensor.view(0, DType::U8, &[tensor.byte_len()])?;
        buffer.slice_mut(part.offset..part.offset + bytes.len())?.copy_from(&bytes)?;
    }
    Ok(Packed { buffer, parts: Arc::new(parts) })
}

#[remote]
pub(super) fn offer(result: Encoded, reader: ActorId) -> Result<Step<Offer>> {
    let tensors = Location::of(&result).map(|location| offer_tensors(&location, reader));
    Ok(Step { payload: result.payload.into(), tensors: tensors.transpose()? })
}

fn offer_tensors(location: &Location, reader: ActorId) -> Result<Offer> {
    let &Location::WithSender(id) = location else { return Err(gone()) };
    let Packed { buffer, parts } = kept::on_device(id).ok_or_else(gone)?;
    let groups =
        groups_with(reader).iter().map(|(group, _)| group.communicator.name().to_owned()).collect();
    let (sender, bytes) = (job::own_actor()?, buffer.byte_len());
    Ok(Offer { id, sender, groups, bytes, parts: parts.to_vec() })
}

#[remote]
pub(super) fn accept(step: Step<Offer>) -> Result<Step<Agreement>> {
    Ok(Step { payload: step.payload, tensors: step.tensors.map(make_room).transpose()? })
}

fn make_room(offer: Offer) -> Result<Agreement> {
    let (reader, Offer { id, sender, groups, bytes, parts }) = (job::own_actor()?, offer);
    let (buffer, link) = if sender == reader {
        (kept::on_device(id).ok_or_else(gone)?.buffer.duplicate()?, None)
    } else {
        let is_offered = |name: &str| groups.iter().any(|offered| offered == name);
        let shared = groups_with(sender)
            .into_iter()
            .find(|(group, _)| is_offered(group.communicator.name()));
        let (group, from) = shared.ok_or_else(|| {
            Error::invalid(format!(
                "the reader, actor {reader}, is in no working HCCL group with the sender, actor \
                 {sender}. Create a group of both, or use `Transport::Yr`"
            ))
        })?;
        let group = &group.communicator;
        let link = Link { group: group.name().to_owned(), from, to: group.rank(), bytes };
        (group.device().empty(DType::U8, &[bytes])?, Some(link))
    };
    let target = Uuid::new_v4();
    kept::keep(target, Kept::OnDevice(Packed { buffer, parts: Arc::new(parts) }), None);
    Ok(Agreement { source: id, target, link })
}

#[remote]
pub(super) fn send(step: Step<Agreement>) -> Result<()> {
    let Some(Agreement { source, link: Some(link), .. }) = step.tensors else { return Ok(()) };
    let group = collective::get(&link.group)?;
    // If the holder has died, the reader still waits for a send. A nil id tells it so.
    let nothing = || group.device().zeros(DType::U8, &[link.bytes]);
    let buffer = kept::on_device(source).map_or_else(nothing, |packed| Ok(packed.buffer))?;
    Ok(group.send(&buffer, link.to)?)
}

#[remote]
pub(super) fn receive(step: Step<Agreement>) -> Result<Encoded> {
    let payload = step.payload.into_vec();
    let Some(agreement) = step.tensors else { return Ok(Encoded { payload, cargo: Cargo::None }) };
    let mut packed = take(agreement.target)?;
    if let Some(link) = agreement.link {
        let group = collective::get(&link.group)?;
        group.recv(&mut packed.buffer, link.from)?;
        // HCCL pairs a send with a receive by their order alone, so each transfer carries its id.
        // If another id has arrived, the ranks are out of step for good.
        let id = packed.buffer.slice(..ID_BYTES)?.to_cpu()?.to_bytes()?;
        if id == Uuid::nil().as_bytes() {
            return Err(gone());
        } else if id != agreement.source.as_bytes() {
            group.poison(
                "two transfers were mixed up. Make a group's transfers from one process, between \
                 actors that run one call at a time",
            );
        }
        group.health_check()?;
    }
    Ok(Encoded { payload, cargo: Cargo::Here(Arc::new(Received(agreement.target, packed))) })
}

/// What has arrived, for the carrier to keep for the caller under this id.
pub(super) struct Received(pub(super) Uuid, pub(super) Packed);

/// What [`receive`] left for the call that follows it.
pub(super) fn collect(id: Uuid) -> Result<yr_transport::Tensors> {
    let Packed { buffer, parts } = take(id)?;
    let mut tensors =
        buffer.split(parts.iter().map(|part| (part.offset, part.dtype, &part.shape)))?;
    for (tensor, _) in tensors.iter_mut().zip(&*parts).filter(|(_, part)| part.is_cpu) {
        *tensor = tensor.to_cpu()?;
    }
    Ok(yr_transport::Tensors::new(parts.iter().map(|part| &part.name).zip(&tensors))?)
}

fn take(id: Uuid) -> Result<Packed> {
    match kept::take(id) {
        Some(Kept::OnDevice(packed)) => Ok(packed),
        _ => Err(gone()),
    }
}

fn gone() -> Error {
    let problem = "the tensors were lost when their actor restarted or their holder died. Call the \
                   method again";
    yr_transport::ErrorKind::Expired.because(problem).into()
}
