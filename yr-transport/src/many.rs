//! Gets of many objects, which share their requests.

use std::borrow::Borrow;
use std::collections::BTreeMap;

use crate::handle::{Packed, Place};
use crate::remote::RELAYED_FROM;
use crate::store::{STEP_BYTES, steps};
use crate::writable::make_writable;
use crate::{Client, ErrorKind, Handle, Result, Tensors, read};

/// What one request brings from another host. A link of 4 MiB a second has time for it.
const REMOTE_STEP_BYTES: usize = 16 << 20;

impl Client {
    /// Like [`Client::get`] for each handle, but small objects share their requests. It fails if any
    /// one get would.
    pub fn get_many(&self, handles: &[impl Borrow<Handle>]) -> Result<Vec<Tensors>> {
        let read_only = |all: Tensors| all.map(ascend_tensor::Tensor::into_read_only);
        Ok(self.copy_or_read_many(handles)?.into_iter().map(read_only).collect())
    }

    /// The same for [`Client::get_writable`].
    pub fn get_many_writable(&self, handles: &[impl Borrow<Handle>]) -> Result<Vec<Tensors>> {
        self.without_pause(|| {
            make_writable(self.copy_or_read_many(handles)?, &self.private_mappings)
        })
    }

    fn copy_or_read_many(&self, handles: &[impl Borrow<Handle>]) -> Result<Vec<Tensors>> {
        let handles = Vec::from_iter(handles.iter().map(Borrow::borrow));
        let copies = handles.iter().map(|handle| self.read_copy(handle, None));
        let all = self.read_missing(&handles, copies.collect::<Result<_>>()?)?;
        all.iter().for_each(|one| self.connection.counters().gets.add(one.byte_len()));
        Ok(all)
    }

    /// Fills each gap in `found` with views of the object whose handle is in that place.
    pub(crate) fn read_missing(
        &self,
        handles: &[&Handle],
        mut found: Vec<Option<Tensors>>,
    ) -> Result<Vec<Tensors>> {
        let mut by_worker = BTreeMap::<_, Vec<(usize, &Packed)>>::new();
        for (place, handle) in handles.iter().enumerate() {
            if let Place::Packed(packed @ Packed { bytes: Some(bytes), npu: None, .. }) = &handle.0
                && found[place].is_none()
                && let Some(worker) = packed.worker
                && (worker == self.connection.address() || *bytes < RELAYED_FROM)
            {
                by_worker.entry(worker).or_default().push((place, packed));
            }
        }
        for (worker, objects) in by_worker {
            let is_here = worker == self.connection.address();
            let sizes = Vec::from_iter(objects.iter().flat_map(|(_, packed)| packed.bytes));
            let mut objects = objects.into_iter();
            for count in steps(&sizes, if is_here { STEP_BYTES } else { REMOTE_STEP_BYTES }) {
                let step = Vec::from_iter(objects.by_ref().take(count));
                let keys = Vec::from_iter(step.iter().map(|(_, packed)| packed.key(0)));
                let buffers = match self.connection.get_step(&keys) {
                    Ok(buffers) => buffers,
                    // Gets of single objects cope with a slow link, and name a host that is lost.
                    Err(error) if !is_here && error.kind() != ErrorKind::TimedOut => break,
                    Err(error) => return Err(error),
                };
                for ((place, packed), buffer) in step.into_iter().zip(buffers) {
                    found[place] = Some(read::whole(&self.connection, packed, vec![buffer])?);
                }
            }
        }
        let or_alone = |(found, handle): (Option<_>, &&Handle)| {
            found.map_or_else(|| self.read(handle, None), Ok)
        };
        found.into_iter().zip(handles).map(or_alone).collect()
    }
}
