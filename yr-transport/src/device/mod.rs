//! NPU tensors. They are either *staged*, which copies them into the store ([`registered`]), or
//! take the *direct route* from the sender's NPU to the reader's.
//!
//! # The direct route
//! A put copies the tensors into a [`snapshot`] on their own device, *offers* that to readers, and
//! stores only the object's table ([`offer`]). A reader on the same host copies from it by [`ipc`],
//! whose comment has that protocol. Any other *fetches* its segments, which the datasystem sends by
//! HCCL ([`fetch`]), unless either device has a communicator.
//!
//! # By HCCL
//! The datasystem never tells the sender that a send has ended, and a send cannot be cancelled. So
//! to know when it may free the snapshot, the sender takes turns with its readers, through keys in
//! the store that are set only if they are absent:
//!
//! | Key | Suffix | Means | Ends |
//! |---|---|---|---|
//! | Read lock | `turn` | Someone is using the offer now | When deleted, or after twice the timeout |
//! | Sending flag | `sending` | A fetch has begun and not finished | When deleted, or after a week |
//! | Staging request | `stage` | A reader needs the object in the store | After the timeout |
//!
//! The timeout is that of one request. The lock expires so that a dead reader cannot hold others up
//! for long. But that reader's send may still be pending then, and the flag is what records this.
//!
//! A reader, for each batch of segments:
//! 1. Takes the read lock. If the object has been staged, or the lock stays taken, it gives up.
//! 2. Sets the sending flag. If that is already set, an earlier fetch never finished, so it unlocks
//!    and gives up.
//! 3. Fetches into new buffers. If that fails, it leaks them, leaves both keys, and gives up.
//! 4. Deletes the flag. If its lock has not expired, it unlocks and copies the buffers into the
//!    caller's tensors. Otherwise it discards them and gives up.
//!
//! A reader that gives up, or cannot use this route, sets the staging request. The sender's
//! `yr-offers` thread then stages the snapshot, which makes it an ordinary object in the store. It
//! does so unasked if a communicator is made on a device that offers by HCCL. Only a reader whose
//! own deadline has passed returns an error instead.
//!
//! The sender *withdraws* the offer once the object is staged or deleted, or its owner is gone:
//! 1. It takes the read lock, trying again later while a reader has it, and never unlocks.
//! 2. It deletes the offer from the datasystem, so that no new fetch can find it.
//! 3. It frees the snapshot if the sending flag is absent, and leaks it otherwise. It also leaks it
//!    if these requests keep failing.
//!
//! # Invariants
//! - Nothing writes a snapshot. Once a put has returned its handle, only step 3 frees it.
//! - The reader sets the flag before it fetches, and the sender deletes the offer before it looks
//!   for the flag. So either the sender sees the flag, or the reader finds nothing to fetch.
//!   A worker's death can lose the flag, which is why step 4 also checks the read lock.
//! - The caller's tensors get only bytes that arrived while the reader held the read lock.
//!
//! # Locks in this process
//! A [`Slot`](client::Slot) and an offer's `state` are each held across requests to the worker, and
//! never together. No other lock of this crate is held while either is taken. Before it takes the
//! read lock, a reader locks its slot, and the sender its `state`.

pub(crate) mod buffered;
mod client;
pub(crate) mod fetch;
mod ipc;
pub(crate) mod offer;
pub(crate) mod offers;
pub(crate) mod registered;
mod snapshot;
mod stream;

use ascend_tensor::{Device, Tensor};

pub(crate) use self::client::DeviceClients;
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

/// Whether this process has a communicator on `device`, or is making one. No fetch may
/// use such a device: the datasystem would call HCCL at the same time, which HCCL forbids.
fn has_communicator(device: Device) -> bool {
    cann::HcclReservation::exists(device.index().0)
}
