//! Objects that are written in place.

use std::mem;
use std::sync::{Arc, OnceLock};

use ascend_tensor::{DType, Tensor};

use crate::format::packed::{Metadata, Table};
use crate::handle::{Packed, Place};
use crate::names::Names;
use crate::store::{Buffer, Connection, Unpublished};
use crate::{Client, ErrorKind, Handle, Owner, Result, Tensors, copy, read};

/// Below this, more requests cost more than the bytes that they spare.
const APART_FROM: usize = 256 << 10;

/// CPU tensors inside the store, to be filled and then published with no copy.
///
/// They start out holding whatever was in that memory. Dropping the draft frees them.
#[derive(Debug)]
#[must_use = "no reader sees the tensors until they are published"]
pub struct Draft {
    connection: Connection,
    packed: Packed,
    contents: Tensors,
    /// With `addresses`, lets `seal` check that no tensor was replaced. Its names have moved to
    /// `contents`.
    table: Table,
    addresses: Vec<usize>,
    buffers: Vec<Unpublished>,
    /// The tensors keep this alive. `publish_and_keep` puts the result of a get in it, which stops
    /// the worker from reusing their memory once it is published.
    pins: Arc<OnceLock<Vec<Buffer>>>,
}

impl Client {
    /// Allocates tensors of these names, dtypes and shapes inside the store.
    pub fn allocate(
        &self,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, DType, impl AsRef<[usize]>)>,
    ) -> Result<Draft> {
        Draft::new(&self.connection, plan(tensors)?.joined())
    }

    /// Like [`Client::allocate`], but each tensor travels between hosts by itself, unless all are
    /// small. That suits up to 65,535 large tensors, of which each reader [opens](Client::open) some.
    pub fn allocate_apart(
        &self,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, DType, impl AsRef<[usize]>)>,
    ) -> Result<Draft> {
        let table = plan(tensors)?;
        let is_small = table.payload_bytes() < APART_FROM;
        Draft::new(&self.connection, if is_small { table.joined() } else { table.apart()? })
    }
}

fn plan(
    tensors: impl IntoIterator<Item = (impl AsRef<str>, DType, impl AsRef<[usize]>)>,
) -> Result<Table> {
    let tensors: Vec<_> = tensors.into_iter().collect();
    let names = Names::unique(tensors.iter().map(|(name, ..)| Some(name.as_ref())))?;
    let layouts = tensors.iter().map(|(_, dtype, shape)| (*dtype, shape.as_ref()));
    Table::plan(names, layouts, Metadata::new())
}

impl Draft {
    fn new(connection: &Connection, mut table: Table) -> Result<Self> {
        let packed = Packed::new(connection.address(), &table.segments);
        let mut buffers = connection.create(&packed.keys(), &table.segments)?;
        copy::map_ahead(buffers.iter_mut().map(AsMut::as_mut).collect());
        let head = table.encode();
        buffers[0].as_mut()[..head.len()].copy_from_slice(&head);

        let pins = Arc::default();
        let mut tensors = Vec::with_capacity(table.entries.len());
        let mut entries = &table.entries[..];
        for (segment, buffer) in buffers.iter_mut().enumerate() {
            let (own, later) =
                entries.split_at(entries.partition_point(|entry| entry.segment == segment));
            let parts = own.iter().map(|entry| (entry.offset, entry.dtype, table.shape(entry)));
            // SAFETY: the buffer is not written otherwise from here on. Before it is published,
            // each part is proven to be ours alone, and it is then dropped, or pinned and
            // read-only.
            tensors.extend(unsafe { buffer.lend(Arc::clone(&pins)) }?.split(parts)?);
            entries = later;
        }
        let addresses = tensors.iter().map(|tensor| tensor.as_ptr().addr()).collect();
        let contents =
            Tensors { names: mem::take(&mut table.names), tensors, ..Tensors::default() };
        Ok(Self {
            connection: connection.clone(),
            packed,
            contents,
            table,
            addresses,
            buffers,
            pins,
        })
    }

    /// The tensors to fill, in the order given. Write into them; don't replace them.
    pub fn tensors_mut(&mut self) -> &mut [Tensor] {
        &mut self.contents.tensors
    }

    /// The tensor of this name.
    pub fn get_mut(&mut self, name: &str) -> Option<&mut Tensor> {
        self.contents.names.position(name).map(|index| &mut self.contents.tensors[index])
    }

    /// Makes the tensors an object, once queued work has written them. It fails if one was
    /// replaced, or if a clone or view of one is still alive.
    pub fn publish(mut self) -> Result<Owner> {
        self.seal()
    }

    /// Like [`Draft::publish`] and then [`Client::get`], but quicker for many tensors.
    pub fn publish_and_keep(mut self) -> Result<(Owner, Tensors)> {
        let starts: Vec<_> = self.buffers.iter().map(Unpublished::address).collect();
        let owner = self.seal()?;
        // After publishing, the worker keeps the memory in place only for those who get it.
        let pins = self.connection.get(&self.packed.keys())?;
        if !pins.iter().map(|pin| pin.as_ref().as_ptr().addr()).eq(starts) {
            // The get gave other memory: the datasystem has a small value written in private
            // memory, and copies it when it is published. So our tensors are not the stored ones.
            return Ok((owner, read::whole(&self.connection, &self.packed, pins)?));
        }
        self.pins.get_or_init(|| pins);
        Ok((owner, self.contents.map(Tensor::into_read_only)))
    }

    /// Checks the tensors and publishes them. They must not be used afterwards, unless `pins` is
    /// set.
    fn seal(&mut self) -> Result<Owner> {
        let Tensors { names, tensors, .. } = &mut self.contents;
        for (index, (tensor, entry)) in tensors.iter_mut().zip(&self.table.entries).enumerate() {
            let refuse = |problem| {
                let problem = format!("tensor {:?} of the draft {problem}", names.at(index));
                Err(ErrorKind::InvalidInput.because(problem))
            };
            let is_same = tensor.is_cpu()
                && tensor.as_ptr().addr() == self.addresses[index]
                && tensor.dtype() == entry.dtype
                && tensor.shape().iter().eq(self.table.shape(entry));
            // If it is still the tensor that we made, and nothing shares it, then no other tensor
            // can write to its memory after publishing.
            if !is_same {
                return refuse("was replaced. Write into it, as with `copy_from`");
            } else if !tensor.is_writable() {
                return refuse("has a clone or view that is still alive. Drop that first");
            }
            // Reading fails if failed work left the bytes undefined. Borrowing them mutably then
            // waits for queued work that only reads them.
            tensor.as_bytes()?;
            tensor.as_bytes_mut()?;
        }
        let (bytes, worker, buffers) =
            (self.contents.byte_len(), self.connection.address(), mem::take(&mut self.buffers));
        let object = || Handle(Place::Packed(self.packed.clone()));
        let span = tracing::debug_span!("put", bytes, tensors = self.contents.len(), %worker, object = ?object());
        let lease = deadline::timed!(span, self.connection.publish(self.packed.keys(), buffers))?;
        self.connection.counters().puts.add(bytes);
        Ok(Owner::new(Place::Packed(self.packed.clone()), Some(lease)))
    }
}
