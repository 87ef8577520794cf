use std::sync::atomic::Ordering;

use ascend_tensor::{DType, Device, Tensor};
use tracing::field::Empty;

use crate::device::{self, registered};
use crate::format::packed::Metadata;
use crate::handle::Place;
use crate::names::Names;
use crate::read::Opened;
use crate::writable::make_writable;
use crate::{Client, Error, ErrorKind, Handle, Result, Target, Tensors};

/// An object that has been read far enough to know its tensors' names, dtypes and shapes.
enum Found<'a> {
    /// Views of all the wanted tensors.
    OnHost(Tensors),
    /// Only the table, because this device may fetch the payloads by the direct route.
    OnDevice(Opened<'a>, Device),
}

/// What an object holds, without its bytes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// Each tensor's name, dtype and shape.
    pub tensors: Vec<(String, DType, Vec<usize>)>,
    /// What it was put with.
    pub metadata: Metadata,
}

impl Client {
    /// Gives an object's tensors as read-only views of the store's shared memory. One of up to about
    /// 1 MiB may be copied instead, where that is quicker.
    ///
    /// They stay valid and unchanged for as long as they are held: after the object's release,
    /// after this client is dropped, after the worker dies, and while this process is frozen. As
    /// with any shared mapping, another client may write to the memory, as Python's can. And a
    /// worker that this crate did not start reuses the memory of a process that is frozen for
    /// longer than its `client_dead_timeout_s`. Where either can happen, use [`Client::get_copy`].
    pub fn get(&self, handle: &Handle) -> Result<Tensors> {
        self.counted(handle, || self.read(handle, None), Tensors::byte_len)
    }

    /// Like [`Client::get`], but only the tensors of these names, in this order. Buffers that
    /// hold none of them are not brought from another host.
    pub fn get_some(
        &self,
        handle: &Handle,
        names: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Tensors> {
        let mut wanted = Names::default();
        names.into_iter().for_each(|name| wanted.push(name.as_ref()));
        self.counted(handle, || self.read(handle, Some(wanted)), Tensors::byte_len)
    }

    /// Like [`Client::get`], but the tensors may be written. A page is copied when it is first
    /// written, so no other reader sees the change.
    ///
    /// That needs the worker's process to be visible from here, and to be of this user. Otherwise
    /// the tensors are copied at once, as are those of a small object. A forked child must not
    /// use them.
    pub fn get_writable(&self, handle: &Handle) -> Result<Tensors> {
        let get = || {
            let got = self.read_copy(handle, None)?.map_or_else(|| self.read(handle, None), Ok)?;
            Ok(make_writable(vec![got], &self.private_mappings)?.remove(0))
        };
        self.copying(handle, get, Tensors::byte_len)
    }

    /// Gives writable copies of an object's tensors, which hold nothing in the store.
    pub fn get_copy(&self, handle: &Handle) -> Result<Tensors> {
        self.copying(handle, || self.copy_to(handle, None), Tensors::byte_len)
    }

    /// Gives writable copies of an object's tensors on an NPU, in one allocation.
    pub fn get_on(&self, handle: &Handle, device: Device) -> Result<Tensors> {
        self.copying(handle, || self.copy_to(handle, Some(device)), Tensors::byte_len)
    }

    /// Overwrites the caller's tensors, which are all on the CPU or on one NPU, with an object's.
    ///
    /// Named targets may be any of the object's tensors; a list must have them all, in order.
    /// Nothing is written unless every target is writable and has its source's dtype and shape.
    /// NPU targets may be partly written if the transfer itself fails.
    pub fn get_into<'a>(
        &self,
        handle: &Handle,
        targets: impl IntoIterator<Item: Target<'a>>,
    ) -> Result<()> {
        let (names, mut targets): (Vec<_>, Vec<_>) =
            targets.into_iter().map(Target::into_target).unzip();
        let device = device::common(targets.iter().map(|target| &**target))?;
        let is_named = names.iter().any(Option::is_some);
        let wanted = is_named.then(|| Names::unique(names.into_iter())).transpose()?;
        let bytes = targets.iter().map(|target| target.byte_len()).sum();
        let get = || {
            let found = self.look_up(handle, wanted.clone(), device)?;
            found.check(&targets)?;
            self.fill(found, targets.iter_mut().map(|target| &mut **target).collect()).map(drop)
        };
        self.copying(handle, get, |()| bytes)
    }

    /// What a caller needs to make targets for an object that is on an NPU of this host, which
    /// [`Client::get`] would have staged. It gives `None` for any other object.
    pub fn describe_on_npu(&self, handle: &Handle) -> Result<Option<Description>> {
        let Place::Packed(packed) = &handle.0 else { return Ok(None) };
        if !self.can_import(packed) {
            return Ok(None);
        }
        let Opened { table, .. } = Opened::new(&self.connection, packed, None)?;
        let tensors = table.names.iter().zip(&table.entries);
        let tensors = tensors
            .map(|(name, entry)| (name.to_owned(), entry.dtype, table.shape(entry).to_vec()));
        Ok(Some(Description { tensors: tensors.collect(), metadata: table.metadata }))
    }

    /// Like [`Client::counted`], for a get that copies out of the store.
    pub(crate) fn copying<T>(
        &self,
        handle: &Handle,
        mut get: impl FnMut() -> Result<T>,
        bytes: impl Fn(&T) -> usize,
    ) -> Result<T> {
        let is_inline = matches!(handle.0, Place::Inline(_));
        self.counted(handle, || if is_inline { get() } else { self.without_pause(get) }, bytes)
    }

    /// Traces a get, and adds it to the client's statistics.
    fn counted<T>(
        &self,
        handle: &Handle,
        get: impl FnOnce() -> Result<T>,
        bytes: impl Fn(&T) -> usize,
    ) -> Result<T> {
        let worker = self.connection.address();
        let span = tracing::debug_span!("get", bytes = Empty, %worker, object = ?handle);
        deadline::timed!(
            span.clone(),
            get().inspect(|got| {
                let bytes = bytes(got);
                span.record("bytes", bytes);
                self.connection.counters().gets.add(bytes);
            })
        )
    }

    fn look_up<'a>(
        &self,
        handle: &'a Handle,
        wanted: Option<Names>,
        device: Option<Device>,
    ) -> Result<Found<'a>> {
        match (&handle.0, device) {
            (Place::Packed(packed), Some(device))
                if self.can_import(packed) || self.can_fetch(packed, device) =>
            {
                Ok(Found::OnDevice(Opened::new(&self.connection, packed, wanted)?, device))
            }
            _ => self.read(handle, wanted).map(Found::OnHost),
        }
    }

    /// Copies the object into new tensors on `device`, or else on the CPU.
    fn copy_to(&self, handle: &Handle, device: Option<Device>) -> Result<Tensors> {
        let found = self.look_up(handle, None, device)?;
        let mut tensors = match device {
            Some(device) => device.empty_all(found.layouts()),
            None => found.layouts().map(|(dtype, shape)| Tensor::zeros(dtype, shape)).collect(),
        }?;
        let described = self.fill(found, tensors.iter_mut().collect())?;
        Ok(Tensors { tensors, ..described })
    }

    /// Copies the object into `targets`. Only the names and the metadata of the result are of use.
    fn fill(&self, found: Found, mut targets: Vec<&mut Tensor>) -> Result<Tensors> {
        let views = match found {
            Found::OnHost(views) => views,
            Found::OnDevice(opened, device) => {
                if self.import(&opened, device, &mut targets)?
                    || self.fetch(&opened, device, &mut targets)?
                {
                    self.connection.counters().direct_gets.fetch_add(1, Ordering::Relaxed);
                    return Ok(opened.describe(Vec::new()));
                }
                // The direct route gave up, so have the sender stage the object.
                opened.into_views(&self.connection)?
            }
        };
        registered::read_in(&self.connection, &views.tensors, targets)?;
        Ok(views)
    }
}

impl Found<'_> {
    fn names(&self) -> &Names {
        match self {
            Self::OnHost(views) => &views.names,
            Self::OnDevice(opened, _) => opened.names(),
        }
    }

    fn layouts(&self) -> Box<dyn Iterator<Item = (DType, &[usize])> + '_> {
        match self {
            Self::OnHost(views) => {
                Box::new(views.tensors.iter().map(|view| (view.dtype(), view.shape())))
            }
            Self::OnDevice(opened, _) => {
                Box::new(opened.entries().map(|entry| (entry.dtype, opened.table.shape(entry))))
            }
        }
    }

    fn check(&self, targets: &[&mut Tensor]) -> Result<()> {
        let (has, given) = (self.names().len(), targets.len());
        if has != given {
            return Err(ErrorKind::InvalidInput.because(format!(
                "the object has {has} tensors, but the list of targets has {given}. Give one for \
                 each, or name the targets"
            )));
        }
        for ((name, (dtype, shape)), target) in self.names().iter().zip(self.layouts()).zip(targets)
        {
            let (target_dtype, target_shape) = (target.dtype(), target.shape());
            let problem = if (dtype, shape) != (target_dtype, target_shape) {
                format!(
                    "tensor {name:?} is {dtype}{shape:?}, but its target is \
                     {target_dtype}{target_shape:?}. They must match"
                )
            } else if !target.is_writable() {
                format!(
                    "the target of tensor {name:?} is read-only, or shares its memory with a clone \
                     or view. Drop those, or give another target"
                )
            } else {
                continue;
            };
            return Err(Error::of_tensor(name, problem));
        }
        Ok(())
    }
}
