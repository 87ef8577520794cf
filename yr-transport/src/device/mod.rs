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
//! The datasystem brings the two sides together, but we make its HCCL calls ([`link`]), on memory
//! that it knows only by a ticket ([`loan`]). So each process knows by itself when its memory is
//! idle, and no key in the store has to survive for that. Two keys, which are set only if they are
//! absent, let the sender and its readers take turns:
//!
//! | Key | Suffix | Means | Ends |
//! |---|---|---|---|
//! | Read lock | `turn` | Someone is using the offer now | When deleted, or after twice the timeout |
//! | Staging request | `stage` | A reader needs the object in the store | After the timeout |
//!
//! The timeout is that of one request. The lock expires so that a dead reader cannot hold others up
//! for long.
//!
//! A reader, for each batch of segments:
//! 1. Takes the read lock. If the object has been staged, or the lock stays taken, it gives up.
//! 2. Fetches into new buffers. If that fails, it leaves the lock to expire, and gives up.
//! 3. Unlocks, unless its lock has expired, and copies the buffers into the caller's tensors.
//!
//! A reader that gives up, or cannot use this route, sets the staging request. The sender's
//! `yr-offers` thread then stages the snapshot, which makes it an ordinary object in the store. On a
//! worker that we did not start, its keys appear early, so a `filling` key stands until it is whole.
//!
//! The sender *withdraws* the offer once the object is staged or deleted, or its owner is gone:
//! 1. It takes the read lock, trying again for a while if a reader has it, and never unlocks.
//! 2. It deletes the offer from the datasystem, so that no new fetch can find it.
//! 3. Even if those failed, it ends its loans. The snapshot is freed when its last send is over.
//!
//! An offer and a fetch each hold a [`cann::HcclUse`], for which a new communicator on their device
//! waits. The sender then withdraws its offers by HCCL at once, and stages them afterwards.
//!
//! # Invariants
//! - Nothing writes a snapshot, and a transfer's memory is freed only once it is proven idle.
//! - The caller's tensors get only bytes whose receive is known to have succeeded.
//! - No link is made or used on a device while a communicator is made or lives there.
//!
//! # Locks in this process
//! A [`Slot`](client::Slot) and an offer's `state` are each held across requests to the worker, and
//! never together. No other lock of this crate is held while either is taken. Before it takes the
//! read lock, a reader locks its slot, and the sender its `state`.

pub(crate) mod buffered;
mod client;
pub(crate) mod fetch;
mod ipc;
mod link;
mod loan;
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

/// Whether this process has a communicator on `device`, or is about to make one.
fn has_communicator(device: Device) -> bool {
    cann::HcclReservation::exists(device.index().0)
}
