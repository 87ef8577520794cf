//! The actors' steps of a transfer by HCCL. However many tensors there are, it is one send.

use std::sync::Arc;

use ray_actor::{ActorId, remote};
use serde::{Deserialize, Serialize};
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
}

pub(super) fn snapshot(tensors: &Tensors, id: Uuid) -> Result<Location> {
    let device = job::device()?;
    let (mut parts, mut end) = (Vec::new(), ID_BYTES);
    for (name, tensor) in tensors.iter() {
        if tensor.device() != Some(device) {
            return Err(Error::invalid(format!(
                "All tensors in an RDT object must have the same device type, and for HCCL be on \
                 the actor's NPU, but {name:?} is {tensor:?}. Upload it, or use `Transport::Yr`"
            )));
        }
        let offset = end.next_multiple_of(ALIGNMENT);
        end = offset + tensor.byte_len();
        parts.push(Part {
            name: name.to_owned(),
            offset,
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
        });
    }
    let mut buffer = device.empty(DType::U8, &[end])?;
    buffer.slice_mut(..ID_BYTES)?.write_bytes(id.as_bytes())?;
    for (part, tensor) in parts.iter().zip(tensors.as_slice()) {
        let bytes = tensor.view(0, DType::U8, &[tensor.byte_len()])?;
        buffer.slice_mut(part.offset..part.offset + bytes.len())?.copy_from(&bytes)?;
    }
    kept::keep(id, Kept::OnDevice(Packed { buffer, parts: Arc::new(parts) }));
    Ok(Location::WithSender(id))
}

#[remote]
pub(super) fn offer(location: Location, reader: ActorId) -> Result<Offer> {
    let Location::WithSender(id) = location else { return Err(gone()) };
    let Packed { buffer, parts } = kept::on_device(id).ok_or_else(gone)?;
    let groups =
        groups_with(reader).iter().map(|(group, _)| group.communicator.name().to_owned()).collect();
    Ok(Offer {
        id,
        sender: job::own_actor()?,
        groups,
        bytes: buffer.byte_len(),
        parts: parts.to_vec(),
    })
}

#[remote]
pub(super) fn accept(offer: Offer) -> Result<Agreement> {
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
        let link = Link { group: group.name().to_owned(), from, to: group.rank() };
        (group.device().empty(DType::U8, &[bytes])?, Some(link))
    };
    let target = Uuid::new_v4();
    kept::keep(target, Kept::OnDevice(Packed { buffer, parts: Arc::new(parts) }));
    Ok(Agreement { source: id, target, link })
}

#[remote]
pub(super) fn send(agreement: Agreement) -> Result<()> {
    let Some(link) = agreement.link else { return Ok(()) };
    let packed = kept::on_device(agreement.source).ok_or_else(gone)?;
    Ok(collective::get(&link.group)?.send(&packed.buffer, link.to)?)
}

#[remote]
pub(super) fn receive(agreement: Agreement) -> Result<Location> {
    let mut packed = take(agreement.target)?;
    if let Some(link) = agreement.link {
        let group = collective::get(&link.group)?;
        group.recv(&mut packed.buffer, link.from)?;
        collective::check_pairing(&group, agreement.source, &packed.buffer.slice(..ID_BYTES)?)?;
    }
    kept::keep(agreement.target, Kept::OnDevice(packed));
    Ok(Location::WithReader(agreement.target))
}

/// What [`receive`] left for the call that follows it.
pub(super) fn collect(id: Uuid) -> Result<yr_transport::Tensors> {
    let Packed { buffer, parts } = take(id)?;
    let tensors = buffer.split(parts.iter().map(|part| (part.offset, part.dtype, &part.shape)))?;
    Ok(yr_transport::Tensors::new(parts.iter().map(|part| &part.name).zip(&tensors))?)
}

fn take(id: Uuid) -> Result<Packed> {
    match kept::take(id) {
        Some(Kept::OnDevice(packed)) => Ok(packed),
        _ => Err(gone()),
    }
}

fn gone() -> Error {
    Error::invalid("the tensors were lost when their actor restarted. Call the method again")
}
