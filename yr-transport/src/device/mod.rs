//! NPU tensors: staged through pinned host memory, or sent from device to device.

pub(crate) mod fetch;
pub(crate) mod offer;
mod queue;
mod session;
pub(crate) mod staging;

use ascend_tensor::{Device, Tensor};

pub(crate) use self::session::Sessions;
use crate::{ErrorKind, Result};

/// The NPU that all of `tensors` are on, or `None` if all are on the CPU.
pub(crate) fn common<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Option<Device>> {
    let mut devices = tensors.into_iter().map(Tensor::device);
    let Some(first) = devices.next() else { return Ok(None) };
    let Some(other) = devices.find(|&device| device != first) else { return Ok(first) };
    let name = |device: Option<Device>| device.map_or("the CPU".to_owned(), |npu| npu.to_string());
    Err(ErrorKind::InvalidInput.because(format!(
        "All tensors in an RDT object must have the same device type, and the same device, but \
         these are on {} and on {}. Move them to one, or make a call for each",
        name(first),
        name(other)
    )))
}

/// Whether this process has a communicator on `device`, or is making one. The direct route must not
/// use such a device: the datasystem would call HCCL at the same time, which HCCL forbids.
fn has_communicator(device: Device) -> bool {
    cann::HcclReservation::exists(device.index().0)
}
