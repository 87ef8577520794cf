//! Objects that are written in place.

use std::sync::Arc;

use ascend_tensor::{DType, Tensor};
use parking_lot::Mutex;

use crate::format::packed::{Metadata, Table};
use crate::handle::{Packed, Place};
use crate::names::Names;
use crate::store::{Store, Unpublished};
use crate::{Client, ErrorKind, Owner, Result, Tensors, copy};

/// Where each segment's buffer returns to once no tensor can reach it.
type Shelf = Arc<Mutex<Vec<Option<Unpublished>>>>;

/// CPU tensors inside the store, to be filled and then published with no copy.
///
/// They start out holding whatever was in that memory. Dropping the draft frees them.
#[derive(Debug)]
#[must_use = "no reader sees the tensors until they are published"]
pub struct Draft {
    store: Store,
    packed: Packed,
    contents: Tensors,
    addresses: Vec<usize>,
    shelf: Shelf,
}

impl Client {
    /// Allocates tensors of these names, dtypes and shapes inside the store.
    ///
    /// The worker reuses the memory of a process that is frozen (by a debugger, or `SIGSTOP`) for
    /// longer than its `client_dead_timeout_s`. If that process then goes on writing to a draft,
    /// or with a put, it can overwrite other objects. End such a process instead of resuming it.
    pub fn allocate(
        &self,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, DType, impl AsRef<[usize]>)>,
    ) -> Result<Draft> {
        let tensors: Vec<_> = tensors.into_iter().collect();
        let names = Names::unique(tensors.iter().map(|(name, ..)| Some(name.as_ref())))?;
        let layouts = tensors.iter().map(|(_, dtype, shape)| (*dtype, shape.as_ref()));
        Draft::new(&self.store, Table::plan(names, layouts, Metadata::new())?.joined())
    }
}

impl Draft {
    fn new(store: &Store, table: Table) -> Result<Self> {
        let packed = Packed::new(table.segments.len());
        let mut buffers = store.create(&packed.keys(), &table.segments)?;
        copy::map_ahead(buffers.iter_mut().map(AsMut::as_mut).collect());
        let head = table.encode();
        buffers[0].as_mut()[..head.len()].copy_from_slice(&head);

        let shelf: Shelf = Arc::new(Mutex::new(buffers.iter().map(|_| None).collect()));
        let mut tensors = Vec::with_capacity(table.entries.len());
        let mut entries = &table.entries[..];
        for (segment, buffer) in buffers.into_iter().enumerate() {
            let (own, later) =
                entries.split_at(entries.partition_point(|entry| entry.segment == segment));
            let parts = own.iter().map(|entry| (entry.offset, entry.dtype, table.shape(entry)));
            let loan = Loan { buffer: Some(buffer), segment, shelf: Arc::clone(&shelf) };
            tensors.extend(Tensor::from_owner_mut(loan).split(parts)?);
            entries = later;
        }
        let addresses = tensors.iter().map(|tensor| tensor.as_ptr().addr()).collect();
        let contents = Tensors { names: table.names, tensors, metadata: table.metadata };
        Ok(Self { store: store.clone(), packed, contents, addresses, shelf })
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
    pub fn publish(self) -> Result<Owner> {
        let Self { store, packed, contents, addresses, shelf } = self;
        for ((name, tensor), address) in contents.iter().zip(addresses) {
            if tensor.as_ptr().addr() != address {
                return Err(ErrorKind::InvalidInput.because(format!(
                    "tensor {name:?} of the draft was replaced. Write into it, as with `copy_from`"
                )));
            }
            tensor.as_bytes()?;
        }
        let bytes = contents.byte_len();
        drop(contents);
        let buffers = shelf.lock().iter_mut().map(Option::take).collect::<Option<_>>();
        let buffers = buffers.ok_or_else(|| {
            ErrorKind::InvalidInput.because(
                "a clone or view of a draft's tensor is still alive. Drop it before publishing",
            )
        })?;
        let lease = store.publish(packed.keys(), buffers)?;
        store.counters().puts.add(bytes);
        Ok(Owner::new(Place::Packed(packed), Some(lease)))
    }
}

/// A buffer on loan to the tensors that are cut from it.
struct Loan {
    buffer: Option<Unpublished>,
    segment: usize,
    shelf: Shelf,
}

impl AsMut<[u8]> for Loan {
    fn as_mut(&mut self) -> &mut [u8] {
        self.buffer.as_mut().map_or(&mut [], AsMut::as_mut)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.shelf.lock()[self.segment] = self.buffer.take();
    }
}
