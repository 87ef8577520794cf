//! Puts and gets. A handle is its JSON.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use ray_ascend::DType;
use ray_ascend::yr::{self, ClientOptions, Handle, PutOptions, Row, Selection};

use crate::error::invalid;
use crate::export::Received;
use crate::import::Batch;
use crate::waiting::{abandonable, on_store, seconds};

type Description = (Vec<(String, &'static str, Vec<usize>)>, BTreeMap<String, String>);

/// A column's name, and for its rows the places of objects and their rows. Thousands of pairs would
/// set off Python's garbage collector.
type Wanted = (PyBackedStr, Option<(Vec<usize>, Vec<usize>)>);

#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Client(pub(crate) yr::Client);

/// Keeps an object in the store, until it is dropped.
#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Owner {
    #[pyo3(get)]
    handle: String,
    owner: Mutex<Option<yr::Owner>>,
}

fn decode(handle: &str) -> PyResult<Handle> {
    serde_json::from_str(handle).map_err(invalid)
}

fn decode_all(handles: &[PyBackedStr]) -> PyResult<Vec<Handle>> {
    handles.iter().map(|handle| decode(handle)).collect()
}

fn plain(found: yr::Description) -> Description {
    let plain = |(name, dtype, shape): (_, DType, _)| (name, dtype.name(), shape);
    (found.tensors.into_iter().map(plain).collect(), found.metadata)
}

#[pymethods]
impl Client {
    /// Without an address, it connects to the worker that the variables name.
    #[new]
    fn new(
        py: Python<'_>,
        address: Option<String>,
        timeout: Option<f64>,
        lease: Option<f64>,
    ) -> PyResult<Self> {
        let timeout = timeout.map(|time| seconds("`request`", time)).transpose()?;
        let lease = lease.map(|time| seconds("`lease`", time)).transpose()?;
        let connect = move || {
            let at = address.map_or_else(ClientOptions::from_env, |at| Ok(ClientOptions::new(at)));
            let options = timeout.into_iter().fold(at?, ClientOptions::timeout);
            let options = lease.into_iter().fold(options, ClientOptions::lease);
            options.connect().inspect(yr::Client::map_in_background)
        };
        abandonable(py, connect).map(Self)
    }

    /// The same connection, whose calls end within `time`.
    fn within(&self, time: f64) -> PyResult<Self> {
        Ok(Self(self.0.with_deadline(deadline::after(seconds("the time limit", time)?))))
    }

    /// For `atexit`, ahead of torch_npu's own handler.
    #[staticmethod]
    fn freeze_offers(py: Python<'_>) {
        py.detach(yr::hooks::freeze_offers);
    }

    fn health_check(&self, py: Python<'_>) -> PyResult<()> {
        on_store(py, || self.0.health_check())
    }

    fn put(
        &self,
        py: Python<'_>,
        names: Option<Vec<PyBackedStr>>,
        mut batch: PyRefMut<'_, Batch>,
        metadata: BTreeMap<String, String>,
        through_host: bool,
    ) -> PyResult<Owner> {
        let options = PutOptions::new().mixed(true).through_host(through_host);
        let options =
            metadata.into_iter().fold(options, |all, (key, text)| all.metadata(key, text));
        let tensors = batch.take();
        Owner::new(on_store(py, || match &names {
            Some(names) => self.0.put_with(names.iter().zip(&tensors), &options),
            None => self.0.put_with(&tensors, &options),
        })?)
    }

    fn get(&self, py: Python<'_>, handle: &str) -> PyResult<Received> {
        let handle = decode(handle)?;
        Received::new(py, on_store(py, || self.0.get_writable(&handle))?)
    }

    /// Each tensor's name, dtype and shape, and the metadata, if they are on an NPU of this host.
    fn describe_on_npu(&self, py: Python<'_>, handle: &str) -> PyResult<Option<Description>> {
        let handle = decode(handle)?;
        Ok(on_store(py, || self.0.describe_on_npu(&handle))?.map(plain))
    }

    fn describe(&self, py: Python<'_>, handle: &str) -> PyResult<Description> {
        let handle = decode(handle)?;
        on_store(py, || self.0.describe(&handle)).map(plain)
    }

    fn get_many(&self, py: Python<'_>, handles: Vec<PyBackedStr>) -> PyResult<Vec<Received>> {
        let handles = decode_all(&handles)?;
        let objects = on_store(py, || self.0.get_many_writable(&handles))?;
        objects.into_iter().map(|tensors| Received::new(py, tensors)).collect()
    }

    fn gather(
        &self,
        py: Python<'_>,
        handles: Vec<PyBackedStr>,
        columns: Vec<Wanted>,
    ) -> PyResult<Received> {
        let handles = decode_all(&handles)?;
        let as_rows = |(objects, indexes): &(Vec<_>, Vec<_>)| {
            Vec::from_iter(
                objects.iter().zip(indexes).map(|(&object, &index)| Row { object, index }),
            )
        };
        let rows = Vec::from_iter(columns.iter().map(|(_, rows)| rows.as_ref().map(as_rows)));
        let selections = columns
            .iter()
            .zip(&rows)
            .map(|((column, _), rows)| Selection { column, rows: rows.as_deref() });
        let selections = Vec::from_iter(selections);
        Received::new(py, on_store(py, || self.0.gather(&handles, &selections))?)
    }

    fn flush(&self, py: Python<'_>) {
        py.detach(|| self.0.flush());
    }

    /// Without names, the batch has a target for each tensor, in order.
    fn get_into(
        &self,
        py: Python<'_>,
        handle: &str,
        names: Option<Vec<PyBackedStr>>,
        mut batch: PyRefMut<'_, Batch>,
    ) -> PyResult<()> {
        let (handle, mut targets) = (decode(handle)?, batch.take());
        on_store(py, || match &names {
            Some(names) => self.0.get_into(&handle, names.iter().zip(&mut targets)),
            None => self.0.get_into(&handle, &mut targets),
        })
    }

    fn delete(&self, py: Python<'_>, handle: &str) -> PyResult<()> {
        let handle = decode(handle)?;
        on_store(py, || self.0.delete(&handle))
    }

    /// Gives `None` for an object that is gone, or needs no owner.
    fn adopt(&self, py: Python<'_>, handles: Vec<PyBackedStr>) -> PyResult<Vec<Option<Owner>>> {
        let handles = decode_all(&handles)?;
        let owners = on_store(py, || self.0.adopt(&Vec::from_iter(&handles)))?;
        owners.into_iter().map(|owner| owner.map(Owner::new).transpose()).collect()
    }

    fn capacity_bytes(&self) -> Option<u64> {
        self.0.worker().capacity_bytes()
    }

    fn still_stored(&self, py: Python<'_>, handles: Vec<PyBackedStr>) -> PyResult<Vec<bool>> {
        let handles = decode_all(&handles)?;
        on_store(py, || self.0.still_stored(&handles))
    }
}

impl Owner {
    fn new(owner: yr::Owner) -> PyResult<Self> {
        let handle = serde_json::to_string(owner.handle()).map_err(invalid)?;
        Ok(Self { handle, owner: Mutex::new(Some(owner)) })
    }
}

#[pymethods]
impl Owner {
    /// Stops renewing the object, and leaves it to the process that has adopted it.
    fn abandon(&self) {
        self.owner.lock().take().into_iter().for_each(yr::Owner::abandon);
    }

    /// Leaves the object in the store for `ttl` seconds.
    fn detach(&self, py: Python<'_>, ttl: f64) -> PyResult<()> {
        let (ttl, owner) = (seconds("ttl", ttl)?, self.owner.lock().take());
        on_store(py, || owner.map(|owner| owner.detach(ttl)).transpose()).map(drop)
    }
}
