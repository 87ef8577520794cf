use std::sync::Arc;

use ascend_tensor::Tensor;
use uuid::Uuid;

use crate::copy::{self, Memory, Part};
use crate::format::packed::{Metadata, Table};
use crate::format::{ALIGNMENT, upstream};
use crate::handle::{Packed, Place};
use crate::names::Names;
use crate::store::{Keys, Lease};
use crate::{Client, ErrorKind, Handle, Owner, Result, Source};

/// How an object lies in the store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// All the tensors in a few large buffers.
    #[default]
    Packed,
    /// Python ray-ascend's: a key for each tensor. It is far slower for many small tensors, and
    /// holds no metadata and no tensor of 4 GiB.
    Upstream,
}

/// The choices of [`Client::put_with`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PutOptions {
    format: Format,
    inline_limit: usize,
    metadata: Metadata,
}

impl Default for PutOptions {
    fn default() -> Self {
        Self { format: Format::Packed, inline_limit: 16 << 10, metadata: Metadata::new() }
    }
}

impl PutOptions {
    /// Those of [`Client::put`].
    pub fn new() -> Self {
        Self::default()
    }

    /// [`Format::Packed`] by default.
    pub fn format(mut self, format: Format) -> Self {
        self.format = format;
        self
    }

    /// A packed object of at most this many bytes rides inside its handle, and costs no request.
    /// It can then be neither deleted nor expired. The default is 16 KiB; 0 stores every object.
    pub fn inline_limit(mut self, bytes: usize) -> Self {
        self.inline_limit = bytes;
        self
    }

    /// Adds text for [`Tensors::metadata`](crate::Tensors::metadata).
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }
}

impl Client {
    /// Stores a snapshot of a list or a named map of tensors, as one object.
    ///
    /// Any number of readers can get it while the [`Owner`] lives. If this fails, nothing is left
    /// in the store.
    pub fn put<'a>(&self, tensors: impl IntoIterator<Item: Source<'a>>) -> Result<Owner> {
        self.put_with(tensors, &PutOptions::new())
    }

    /// Like [`Client::put`], with options.
    pub fn put_with<'a>(
        &self,
        tensors: impl IntoIterator<Item: Source<'a>>,
        options: &PutOptions,
    ) -> Result<Owner> {
        let (names, tensors): (Vec<_>, Vec<_>) =
            tensors.into_iter().map(Source::into_source).unzip();
        let names = Names::unique(names.into_iter())?;
        let owner = match options.format {
            Format::Packed => self.put_packed(names, &tensors, options),
            Format::Upstream if options.metadata.is_empty() => self.put_upstream(names, &tensors),
            Format::Upstream => Err(ErrorKind::InvalidInput
                .because("upstream's layout holds no metadata. Drop it, or use the packed format")),
        }?;
        self.store.counters().puts.add(tensors.iter().map(|tensor| tensor.byte_len()).sum());
        Ok(owner)
    }

    fn put_packed(&self, names: Names, tensors: &[&Tensor], options: &PutOptions) -> Result<Owner> {
        let layouts = tensors.iter().map(|tensor| (tensor.dtype(), tensor.shape()));
        let table = Table::plan(names, layouts, options.metadata.clone())?.joined();
        let head = table.encode();
        let mut parts = Vec::with_capacity(1 + tensors.len());
        parts.push(Part { offset: 0, bytes: &head });
        for (offset, tensor) in table.positions().zip(tensors) {
            parts.push(Part { offset, bytes: tensor.as_bytes()? });
        }

        if let [size] = table.segments[..]
            && size <= options.inline_limit
        {
            let mut bytes = vec![0; size];
            copy::gather(vec![&mut bytes], Memory::Private, &parts);
            return Ok(Owner { handle: Handle(Place::Inline(bytes.into())), lease: None });
        }
        let packed = Packed::new(table.segments.len());
        let lease = self.write(packed.keys(), &table.segments, &parts)?;
        Ok(Owner { handle: Handle(Place::Packed(packed)), lease: Some(lease) })
    }

    fn put_upstream(&self, names: Names, tensors: &[&Tensor]) -> Result<Owner> {
        let (mut heads, mut head_ends) = (Vec::new(), vec![0]);
        for (name, tensor) in names.iter().zip(tensors) {
            upstream::encode_head(name, tensor, &mut heads)?;
            head_ends.push(heads.len());
        }
        let (mut parts, mut sizes, mut offset) = (Vec::new(), Vec::new(), 0);
        for (ends, tensor) in head_ends.windows(2).zip(tensors) {
            let head = &heads[ends[0]..ends[1]];
            parts.push(Part { offset, bytes: head });
            parts.push(Part { offset: offset + head.len(), bytes: tensor.as_bytes()? });
            let size = head.len() + tensor.byte_len().next_multiple_of(ALIGNMENT);
            sizes.push(size);
            offset += size;
        }

        let random = Uuid::new_v4().as_u128();
        let key = |index| format!("tensor_{}", Uuid::from_u128(random ^ index as u128));
        let keys: Keys = (0..tensors.len()).map(key).collect();
        let lease = self.write(Arc::clone(&keys), &sizes, &parts)?;
        Ok(Owner {
            handle: Handle(Place::Upstream { names: names.into(), keys }),
            lease: Some(lease),
        })
    }

    fn write(&self, keys: Keys, sizes: &[usize], parts: &[Part]) -> Result<Lease> {
        let mut buffers = self.store.create(&keys, sizes)?;
        copy::gather(buffers.iter_mut().map(AsMut::as_mut).collect(), Memory::Shared, parts);
        self.store.publish(keys, buffers)
    }
}
