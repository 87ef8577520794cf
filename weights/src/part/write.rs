use ascend_tensor::cpu::{in_parallel, threads};
use ascend_tensor::{DType, Tensor};
use uuid::Uuid;
use yr_transport::ErrorKind::{Expired, StoreFull};
use yr_transport::{Client, Owner};

use super::audience::{Mailbox, Wish};
use super::index::{DIRECTORY, INDEX};
use super::packing::Packing;
use super::{ChangesObject, Part, changes};
use crate::Result;
use crate::copy::{self, bytes_of};
use crate::description::Binding;
use crate::packer::ALIGNMENT;

/// The chunks that are compared at once. Their changes take at most half of their size.
const CHUNKS_AT_ONCE: usize = 8;
/// Changes are put in the store once there are this many bytes of them, so that memory is bounded.
const CHANGES_BYTES: usize = 16 << 20;

/// A worker never says that it has left, so the oldest wishes give way.
const MOST_WISHES: usize = 1024;

/// Writes parts. It works out their packing again only when the tensors or the wishes change.
#[derive(Debug, Default)]
pub struct Writer {
    /// From the oldest.
    wishes: Vec<Wish>,
    packing: Option<(Contents, Packing)>,
}

/// What a packing is for.
#[derive(Debug, PartialEq)]
struct Contents {
    fingerprint: u64,
    stored: Vec<DType>,
}

/// Whether a part gets changes.
#[derive(Clone, Copy, Debug)]
pub enum Deltas<'a> {
    /// No.
    Off,
    /// Since this base, if there is one and it has the same index.
    Since(Option<&'a Part>),
}

/// A part, which is in the store while its objects' owners live.
#[derive(Debug)]
pub struct Written {
    /// What readers need.
    pub part: Part,
    pub(crate) owners: Vec<Owner>,
}

impl Writer {
    /// Cuts all later parts for the wishes that are in this mailbox too.
    pub(crate) fn listen(&mut self, client: &Client, mailbox: Mailbox) {
        for wish in mailbox.take(client) {
            if self.wishes.iter().all(|known| known.id != wish.id) {
                self.wishes.push(wish);
                self.packing = None;
            }
        }
        self.wishes.drain(..self.wishes.len().saturating_sub(MOST_WISHES));
    }

    /// Stores the described `tensors`, each as its dtype in `stored`.
    pub fn write(
        &mut self,
        client: &Client,
        binding: &Binding,
        tensors: &[&Tensor],
        stored: Vec<DType>,
        deltas: Deltas,
    ) -> Result<Written> {
        let contents = Contents { fingerprint: binding.fingerprint, stored };
        let packing = match self.packing.take().filter(|(known, _)| *known == contents) {
            Some((_, packing)) => packing,
            None => Packing::new(&binding.description, &contents.stored, &self.wishes)?,
        };
        let (_, packing) = self.packing.insert((contents, packing));
        let owner = store(client, packing, tensors)?;
        let mut part = Part {
            id: Uuid::new_v4(),
            object: owner.handle().clone(),
            hashes: packing.index.hashes(),
            bytes: packing.chunk_bytes.iter().sum::<usize>() as u64,
            deltas: matches!(deltas, Deltas::Since(_)),
            base: None,
            changes: Vec::new(),
        };
        let mut owners = vec![owner];
        if let Deltas::Since(Some(base)) = deltas
            && base.hashes.index_hash == part.hashes.index_hash
        {
            let chunks = packing.chunk_bytes.len();
            let objects = match client.without_pause(|| store_changes(client, base, &part, chunks))
            {
                // Readers can do without.
                Err(error) if [Expired, StoreFull].contains(&error.kind()) => {
                    return Ok(Written { part, owners });
                }
                objects => objects?,
            };
            part.base = Some(base.id);
            for (first_chunk, owner) in objects {
                part.changes.push(ChangesObject { first_chunk, object: owner.handle().clone() });
                owners.push(owner);
            }
        }
        Ok(Written { part, owners })
    }
}

impl Written {
    /// Deletes the part, and waits until its room is free.
    pub fn release(self) -> Result<()> {
        self.owners.into_iter().try_for_each(Owner::release)
    }
}

fn store(client: &Client, packing: &Packing, tensors: &[&Tensor]) -> Result<Owner> {
    let chunks =
        packing.chunk_bytes.iter().enumerate().map(|(chunk, &bytes)| (chunk.to_string(), bytes));
    let directory = packing.index.directory.iter().map(|json| (DIRECTORY, json));
    let texts = Vec::from_iter([(INDEX, &packing.index.index)].into_iter().chain(directory));
    let sizes = chunks.chain(texts.iter().map(|&(name, json)| (name.to_owned(), json.len())));
    let mut draft = client.allocate_apart(sizes.map(|(name, bytes)| (name, DType::U8, [bytes])))?;
    let mut buffers: Vec<_> = draft.tensors_mut().iter_mut().collect();
    for (buffer, (_, json)) in buffers[packing.chunk_bytes.len()..].iter_mut().zip(texts) {
        buffer.write_bytes(json.as_bytes())?;
    }
    // The store's old bytes between the entries would count as changes.
    for copy::Job { to: (chunk, dtype), block, .. } in &packing.jobs {
        let end = bytes_of(&block.to, &block.extent, dtype.size()).end;
        buffers[*chunk].as_bytes_mut()?[end..end.next_multiple_of(ALIGNMENT)].fill(0);
    }
    copy::copy(tensors, &mut buffers, &packing.jobs)?;
    draft.publish()
}

/// The objects with the changes to all chunks, each after its first chunk's number. The old values
/// are read from the store, so the process keeps no copy of them.
fn store_changes(
    client: &Client,
    base: &Part,
    part: &Part,
    chunks: usize,
) -> Result<Vec<(usize, Owner)>> {
    let (old, new) = (client.get(&base.object)?, client.get(&part.object)?);
    let pairs = old.as_slice().iter().zip(new.as_slice()).take(chunks);
    let pairs = pairs.map(|(old, new)| Ok((old.as_bytes()?, new.as_bytes()?)));
    let (mut objects, mut waiting, mut done) = (Vec::new(), Vec::new(), 0);
    for pairs in pairs.collect::<Result<Vec<_>>>()?.chunks(CHUNKS_AT_ONCE) {
        for encoded in in_parallel(threads(), pairs, |(old, new)| changes::encode(old, new)) {
            waiting.push((done.to_string(), encoded));
            done += 1;
        }
        let bytes: usize = waiting.iter().map(|(_, changes)| changes.len()).sum();
        if bytes >= CHANGES_BYTES || done == chunks {
            let sizes = waiting.iter().map(|(name, changes)| (name, DType::U8, [changes.len()]));
            let mut draft = client.allocate_apart(sizes)?;
            for (tensor, (_, changes)) in draft.tensors_mut().iter_mut().zip(&waiting) {
                tensor.write_bytes(changes)?;
            }
            objects.push((done - waiting.len(), draft.publish()?));
            waiting.clear();
        }
    }
    Ok(objects)
}
