use std::sync::Arc;

use ascend_tensor::Tensor;

use crate::copy::{self, Memory, Part};
use crate::format::packed::Table;
use crate::format::{ALIGNMENT, malformed, upstream};
use crate::handle::{Packed, Place};
use crate::names::Names;
use crate::{Client, ErrorKind, Handle, Result, Target, Tensors};

impl Client {
    /// Gives an object's tensors as read-only views of the store's shared memory.
    ///
    /// They stay valid and unchanged for as long as they are held: after the object's release,
    /// after this client is dropped, and after the worker dies. As with any shared mapping, two
    /// things are beyond this crate. Another client may write to the memory, as Python's can. And
    /// the worker reuses the memory of a process that is frozen (by a debugger, or `SIGSTOP`) for
    /// longer than its `client_dead_timeout_s`. Where either can happen, use [`Client::get_copy`].
    pub fn get(&self, handle: &Handle) -> Result<Tensors> {
        self.read(handle, None).inspect(|tensors| self.count_get(tensors))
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
        self.read(handle, Some(wanted)).inspect(|tensors| self.count_get(tensors))
    }

    /// Gives writable copies of an object's tensors, which hold nothing in the store.
    pub fn get_copy(&self, handle: &Handle) -> Result<Tensors> {
        let views = self.get(handle)?;
        let copies = views.tensors.iter().map(|view| Tensor::zeros(view.dtype(), view.shape()));
        let mut copies = copies.collect::<Result<Vec<_>, _>>()?;
        copy_all(&views.tensors, copies.iter_mut().collect())?;
        Ok(Tensors { tensors: copies, ..views })
    }

    /// Overwrites the caller's tensors with an object's.
    ///
    /// Named targets may be any of the object's tensors; a list must have them all, in order.
    /// Nothing is written unless every target is writable and has its source's dtype and shape.
    pub fn get_into<'a>(
        &self,
        handle: &Handle,
        targets: impl IntoIterator<Item: Target<'a>>,
    ) -> Result<()> {
        let (names, targets): (Vec<_>, Vec<_>) =
            targets.into_iter().map(Target::into_target).unzip();
        let is_named = names.iter().any(Option::is_some);
        let wanted = is_named.then(|| Names::unique(names.into_iter())).transpose()?;
        let views = self.read(handle, wanted)?;
        check_targets(&views, &targets)?;
        copy_all(&views.tensors, targets)?;
        self.count_get(&views);
        Ok(())
    }

    fn count_get(&self, tensors: &Tensors) {
        self.store.counters().gets.add(tensors.byte_len());
    }

    fn read(&self, handle: &Handle, wanted: Option<Names>) -> Result<Tensors> {
        match &handle.0 {
            Place::Inline(bytes) => read_inline(bytes, wanted),
            Place::Packed(packed) => self.read_packed(packed, wanted),
            Place::Upstream { names, keys } => self.read_upstream(names, keys, wanted),
        }
    }

    fn read_packed(&self, packed: &Packed, wanted: Option<Names>) -> Result<Tensors> {
        let keys = packed.keys();
        let mut segments = vec![None; keys.len()];
        let mut fetch = |indices: &[usize]| -> Result<_> {
            let keys: Vec<String> = indices.iter().map(|&index| keys[index].clone()).collect();
            for (&index, buffer) in indices.iter().zip(self.store.get(&keys)?) {
                segments[index] = Some(aligned(Tensor::from_owner(buffer))?);
            }
            Ok(segments[0].clone())
        };
        // A get of everything needs no look at the table first, which saves a round trip.
        let at_once: Vec<usize> = (0..if wanted.is_none() { keys.len() } else { 1 }).collect();
        let first = fetch(&at_once)?.ok_or_else(|| malformed("it has no table"))?;
        let table = Table::decode(first.as_bytes()?)?;
        if table.segments.len() != keys.len() {
            return Err(malformed("its handle counts other segments than its table"));
        }
        let selected = table.names.select(wanted.as_ref())?;
        let lacking = selected.iter().map(|&index| table.entries[index].segment);
        let mut lacking: Vec<usize> = lacking.filter(|&index| index >= at_once.len()).collect();
        lacking.sort_unstable();
        lacking.dedup();
        fetch(&lacking)?;
        cut(table, &segments, &selected, wanted)
    }

    fn read_upstream(
        &self,
        names: &Names,
        keys: &[String],
        wanted: Option<Names>,
    ) -> Result<Tensors> {
        let selected = names.select(wanted.as_ref())?;
        let keys: Vec<String> = selected.iter().map(|&index| keys[index].clone()).collect();
        let mut shape = Vec::new();
        let values = self.store.get(&keys)?.into_iter().map(Tensor::from_owner);
        let tensors =
            values.map(|value| upstream::decode(&value, &mut shape)).collect::<Result<_>>()?;
        Ok(Tensors {
            names: wanted.unwrap_or_else(|| names.clone()),
            tensors,
            ..Tensors::default()
        })
    }
}

pub(crate) fn read_inline(bytes: &Arc<[u8]>, wanted: Option<Names>) -> Result<Tensors> {
    let table = Table::decode(bytes)?;
    let selected = table.names.select(wanted.as_ref())?;
    cut(table, &[Some(aligned(Tensor::from_owner(Arc::clone(bytes)))?)], &selected, wanted)
}

/// Shared memory is aligned already. A handle's bytes, and those of a distant worker, may not be.
fn aligned(segment: Tensor) -> Result<Tensor> {
    if segment.as_ptr().addr().is_multiple_of(ALIGNMENT) {
        return Ok(segment);
    }
    Ok(segment.duplicate()?.into_read_only())
}

fn cut(
    table: Table,
    segments: &[Option<Tensor>],
    selected: &[usize],
    wanted: Option<Names>,
) -> Result<Tensors> {
    let mut tensors = Vec::with_capacity(selected.len());
    for entry in selected.iter().map(|&index| &table.entries[index]) {
        let segment = segments.get(entry.segment).and_then(Option::as_ref);
        let segment = segment.filter(|segment| segment.byte_len() == table.segments[entry.segment]);
        let segment =
            segment.ok_or_else(|| malformed("a segment is missing or of another size"))?;
        tensors.push(table.view(entry, segment)?);
    }
    Ok(Tensors { names: wanted.unwrap_or(table.names), tensors, metadata: table.metadata })
}

fn check_targets(sources: &Tensors, targets: &[&mut Tensor]) -> Result<()> {
    let refuse = |problem| Err(ErrorKind::InvalidInput.because(problem));
    if sources.len() != targets.len() {
        let (has, given) = (sources.len(), targets.len());
        return refuse(format!(
            "the object has {has} tensors, but the list of targets has {given}. Give one for \
             each, or name the targets"
        ));
    }
    for ((name, source), target) in sources.iter().zip(targets) {
        if (source.dtype(), source.shape()) != (target.dtype(), target.shape()) {
            return refuse(format!(
                "tensor {name:?} is {}{:?}, but its target is {}{:?}. They must match",
                source.dtype(),
                source.shape(),
                target.dtype(),
                target.shape()
            ));
        }
        if !target.is_writable() {
            return refuse(format!(
                "the target of tensor {name:?} is read-only, or shares its memory with a clone or \
                 view. Drop those, or give another target"
            ));
        }
    }
    Ok(())
}

fn copy_all(sources: &[Tensor], targets: Vec<&mut Tensor>) -> Result<()> {
    let (mut parts, mut offset) = (Vec::with_capacity(sources.len()), 0);
    for source in sources {
        parts.push(Part { offset, bytes: source.as_bytes()? });
        offset += source.byte_len();
    }
    let targets = targets.into_iter().map(Tensor::as_bytes_mut).collect::<Result<_, _>>()?;
    copy::gather(targets, Memory::Private, &parts);
    Ok(())
}
