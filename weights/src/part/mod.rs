//! A *part* is what one rank holds of one version, as objects in the store.
//!
//! Its main object has the rank's pieces, packed into *chunks*, and an *index* that says where each
//! lies. With deltas, more objects have the *changes* to each chunk since an earlier part, the
//! *base*. The main object is always complete, so a reader can do without the changes of any chunk.
//! `publish/format.md` has the bytes.
//!
//! Once workers on other hosts have said what they hold, each chunk has only elements that the same
//! workers want: its *audience*. Each byte then crosses only the links that it must.

mod audience;
mod changes;
mod cut;
mod fetch;
mod forecast;
mod index;
mod packing;
mod plan;
mod read;
pub(crate) mod scan;
mod window;
mod write;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use ascend_tensor::DType;
use ascend_tensor::cpu::{threads, try_in_parallel};
pub(crate) use audience::Mailbox;
pub use forecast::{Forecast, Traffic};
pub use read::{Reader, Request, Stats};
use reshard::Piece;
use serde::{Deserialize, Serialize};
use uuid::Uuid;
pub use write::{Deltas, Writer, Written};
use yr_transport::{Client, Handle};

use crate::Result;
use crate::names::Prefix;

/// What a reader needs to find a part.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    id: Uuid,
    object: Handle,
    #[serde(flatten)]
    hashes: index::Hashes,
    /// Of its chunks. A part of format 1 says 0.
    #[serde(default)]
    pub(crate) bytes: u64,
    /// Whether later parts are likely to have changes.
    deltas: bool,
    base: Option<Uuid>,
    /// In the order of their chunks.
    changes: Vec<ChangesObject>,
}

/// The changes to each chunk from `first_chunk` up to the next object's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct ChangesObject {
    first_chunk: usize,
    object: Handle,
}

/// Each tensor's dtype and shape, by its name.
pub(crate) type Checkpoint = BTreeMap<String, Form>;
type Form = (DType, Vec<usize>);

/// The checkpoint's tensors that these are pieces of.
pub(crate) fn listed(pieces: &[Piece], dtype: DType) -> impl Iterator<Item = (String, Form)> {
    pieces.iter().map(move |piece| (piece.name().to_owned(), (dtype, piece.shape().to_vec())))
}

/// The tensors that the parts have between them.
pub(crate) fn checkpoint(client: &Client, parts: &[Part]) -> Result<Checkpoint> {
    let of_part = |part: &Part| -> Result<Checkpoint> {
        let read = || index::decode(&part.hashes, &client.open(&part.object)?.bytes(index::INDEX)?);
        let entries = client.without_pause(read)?;
        Ok(entries.iter().flat_map(|entry| listed(&entry.pieces, entry.dtype)).collect())
    };
    let mut checkpoint = Checkpoint::new();
    // All the parts' lists together may be large.
    for some in parts.chunks(threads()) {
        checkpoint.extend(try_in_parallel(threads(), some, of_part)?.into_iter().flatten());
    }
    Ok(checkpoint)
}

/// A whole model's list without DDP's prefix, and that prefix.
pub(crate) fn unwrapped(checkpoint: Checkpoint) -> (Checkpoint, Prefix) {
    let prefix = Prefix::of(checkpoint.keys().map(String::as_str));
    let tensors = checkpoint.into_iter().map(|(name, one)| (prefix.strip(&name).to_owned(), one));
    (tensors.collect(), prefix)
}

impl Part {
    /// The datasystem worker that holds it.
    pub(crate) fn worker(&self) -> Option<SocketAddr> {
        self.object.worker()
    }

    /// Parts that have the same hold the same pieces.
    pub(crate) fn fingerprint(&self) -> &str {
        &self.hashes.index_hash
    }

    pub(crate) fn is_stored(&self, client: &Client) -> Result<bool> {
        client.contains(&self.object)
    }

    pub(crate) fn objects(&self) -> impl Iterator<Item = &Handle> {
        self.changes.iter().map(|changes| &changes.object).chain([&self.object])
    }
}
