use std::sync::Arc;

use ascend_tensor::{Device, Tensor};
use tracing::field::{Empty, debug};
use uuid::Uuid;

use crate::copy::Destination;
use crate::device;
use crate::device::buffered::{self, Placed};
use crate::device::offer::Ways;
use crate::device::registered;
use crate::format::packed::{Metadata, Table};
use crate::format::{ALIGNMENT, upstream};
use crate::handle::{Packed, Place};
use crate::names::Names;
use crate::store::{Connection, Keys, Lease, Unpublished, marks};
use crate::tensors::unzip;
use crate::{Client, ErrorKind, Owner, Result, Source};

/// Below this, the direct route's extra requests cost more than a copy to the host and back.
const DIRECT_FROM: usize = 1 << 20;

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
    through_host: bool,
    mixed: bool,
    readers_are_local: Option<bool>,
}

impl Default for PutOptions {
    fn default() -> Self {
        Self {
            format: Format::Packed,
            inline_limit: 16 << 10,
            metadata: Metadata::new(),
            through_host: false,
            mixed: false,
            readers_are_local: None,
        }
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

    /// A packed object of at most this many bytes is kept inside its handle, and costs no request.
    /// It can then be neither deleted nor expired. The default is 16 KiB; 0 stores every object.
    pub fn inline_limit(mut self, bytes: usize) -> Self {
        self.inline_limit = bytes;
        self
    }

    /// Stages NPU tensors in the store at once, instead of keeping a snapshot on their device.
    /// Choose it when readers have no NPU, or when the device has no room for a second copy.
    pub fn through_host(mut self, through_host: bool) -> Self {
        self.through_host = through_host;
        self
    }

    /// Allows CPU tensors beside those of one NPU. Such an object is staged at once, and does not
    /// record which were where.
    pub fn mixed(mut self, mixed: bool) -> Self {
        self.mixed = mixed;
        self
    }

    /// Says whether all the readers will be NPUs of this host. If so, an object of any size stays
    /// on its device. If not, IPC is not tried.
    pub fn readers_are_local(mut self, readers_are_local: bool) -> Self {
        self.readers_are_local = Some(readers_are_local);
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
    /// They must all be on the CPU, or all on one NPU. Any number of readers can get it while
    /// the [`Owner`] lives. If this fails, nothing is left in the store.
    pub fn put<'a>(&self, tensors: impl IntoIterator<Item: Source<'a>>) -> Result<Owner> {
        self.put_with(tensors, &PutOptions::new())
    }

    /// Like [`Client::put`], with options.
    pub fn put_with<'a>(
        &self,
        tensors: impl IntoIterator<Item: Source<'a>>,
        options: &PutOptions,
    ) -> Result<Owner> {
        let (names, tensors) = unzip(tensors, |tensor| tensor)?;
        let device =
            device::common(tensors.iter().copied().filter(|one| !(options.mixed && one.is_cpu())))?;
        // Only an object that is all on one NPU can stay there.
        let device = device.filter(|_| !tensors.iter().any(|tensor| tensor.is_cpu()));
        let bytes = tensors.iter().map(|tensor| tensor.byte_len()).sum();
        let (worker, count) = (self.connection.address(), tensors.len());
        let span = tracing::debug_span!("put", bytes, tensors = count, %worker, object = Empty);
        deadline::timed!(
            span.clone(),
            match options.format {
                Format::Packed => self.put_packed(names, &tensors, device, options),
                Format::Upstream if options.metadata.is_empty() =>
                    self.put_upstream(names, &tensors),
                Format::Upstream => Err(ErrorKind::InvalidInput.because(
                    "upstream's layout holds no metadata. Drop it, or use the packed format"
                )),
            }
            .inspect(|owner| {
                span.record("object", debug(owner.handle()));
                self.connection.counters().puts.add(bytes);
            })
        )
    }

    fn put_packed(
        &self,
        names: Names,
        tensors: &[&Tensor],
        device: Option<Device>,
        options: &PutOptions,
    ) -> Result<Owner> {
        let layouts = tensors.iter().map(|tensor| (tensor.dtype(), tensor.shape()));
        let table = Table::plan(names, layouts, options.metadata.clone())?;
        if let Some(device) = device
            && let Some(ways) = self.direct_ways(device, &table, options)?
        {
            let head = Tensor::from_owner(table.encode());
            if let Some(owner) =
                self.put_on_device(device, ways, &table, &layout(&table, &head, tensors))?
            {
                return Ok(owner);
            }
        }

        let mut table = table.joined();
        let only_segment = Some(table.segments[0]).filter(|_| table.segments.len() == 1);
        let is_inline = only_segment.is_some_and(|size| size <= options.inline_limit);
        let spare =
            only_segment.filter(|_| !is_inline).and_then(|size| self.connection.take_spare(size));
        let is_marked = !is_inline && self.connection.has_marks();
        match &spare {
            Some(spare) => table.segments[0] = spare.len(),
            None if is_marked => table.segments[0] += ALIGNMENT,
            None => (),
        }
        let head = Tensor::from_owner(table.encode());
        let layout = layout(&table, &head, tensors);
        if is_inline {
            let (mut bytes, deadline) = (vec![0; table.segments[0]], self.connection.deadline);
            buffered::write_out(vec![&mut bytes], Destination::Private, &layout, deadline)?;
            return Ok(Owner::new(Place::Inline(bytes.into()), None));
        }
        let (packed, lease) = match spare {
            Some(spare) => spare.fill(&self.connection, &layout)?,
            None => {
                let mut packed = Packed::new(self.connection.address(), &table.segments);
                let keys = packed.keys();
                let mut buffers = self.connection.create_filled(&keys, &table.segments, &layout)?;
                if is_marked && buffers[0].is_in_store() {
                    marks::write(packed.id, &mut buffers[0]);
                    packed.end = marks::end_of(&buffers[0]);
                }
                (packed, self.connection.publish(keys, buffers)?)
            }
        };
        Ok(Owner::new(Place::Packed(packed), Some(lease)))
    }

    fn direct_ways(
        &self,
        device: Device,
        table: &Table,
        options: &PutOptions,
    ) -> Result<Option<Ways>> {
        let bytes = table.payload_bytes();
        let is_large = bytes >= DIRECT_FROM.max(options.inline_limit);
        let ways = Ways {
            ipc: options.readers_are_local.unwrap_or(is_large) && self.offers.can_export(),
            hccl: is_large && self.device_clients.can_serve(device),
        };
        if options.through_host || bytes == 0 || !(ways.ipc || ways.hccl) {
            return Ok(None);
        }
        // A caller that knows its readers also bounds what it has under way.
        let has_room = ways.hccl
            || options.readers_are_local.is_some()
            || self.offers.make_room(&self.connection, device, bytes)?;
        Ok(has_room.then_some(ways))
    }

    fn put_upstream(&self, names: Names, tensors: &[&Tensor]) -> Result<Owner> {
        let mut heads = Vec::with_capacity(tensors.len());
        for (name, tensor) in names.iter().zip(tensors) {
            heads.push(Tensor::from_owner(upstream::encode_head(name, tensor)?));
        }
        let values = || heads.iter().zip(tensors);
        let layout = Placed::in_a_row(values().flat_map(|(head, &data)| [head, data]), ALIGNMENT);
        let sizes = values()
            .map(|(head, data)| head.byte_len() + data.byte_len().next_multiple_of(ALIGNMENT));

        let random = Uuid::new_v4().as_u128();
        let key = |index| format!("tensor_{}", Uuid::from_u128(random ^ index as u128));
        let keys: Keys = (0..tensors.len()).map(key).collect();
        let lease =
            self.connection.write(Arc::clone(&keys), &sizes.collect::<Vec<_>>(), &layout)?;
        Ok(Owner::new(Place::Upstream { names: names.into(), keys }, Some(lease)))
    }
}

/// Where the encoded table, `head`, and each tensor go in the object's segments.
fn layout<'a>(table: &Table, head: &'a Tensor, tensors: &[&'a Tensor]) -> Vec<Placed<'a>> {
    let payloads = table.positions().zip(tensors).map(|(offset, tensor)| Placed { offset, tensor });
    [Placed { offset: 0, tensor: head }].into_iter().chain(payloads).collect()
}

impl Connection {
    /// Allocates values of these sizes, copies the tensors into them, and publishes them.
    pub(crate) fn write(&self, keys: Keys, sizes: &[usize], layout: &[Placed]) -> Result<Lease> {
        let buffers = self.create_filled(&keys, sizes, layout)?;
        self.publish(keys, buffers)
    }

    pub(crate) fn create_filled(
        &self,
        keys: &Keys,
        sizes: &[usize],
        layout: &[Placed],
    ) -> Result<Vec<Unpublished>> {
        let mut buffers = self.create(keys, sizes)?;
        registered::write_out(self, &mut buffers, layout)?;
        Ok(buffers)
    }
}
