//! A datasystem worker that this process runs for its job's store.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use parking_lot::Mutex;
use pyo3::prelude::*;
use ray_ascend::NodeWorker;

use crate::error::{OrRaise, invalid};
use crate::waiting::abandonable;

/// See [`NodeWorker`] for each method.
#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Worker(Mutex<NodeWorker>);

fn text(address: Option<SocketAddr>) -> Option<String> {
    address.map(|address| address.to_string())
}

#[pymethods]
impl Worker {
    /// `options` are what [`Worker::options_from_env`] gave, in any process of the job.
    #[new]
    fn new(py: Python<'_>, options: &str, node: String, join: Option<&str>) -> PyResult<Self> {
        let options = serde_json::from_str(options).map_err(invalid)?;
        let join = join.map(str::parse).transpose().map_err(invalid)?;
        abandonable(py, move || NodeWorker::start(options, &node, join)).map(Mutex::new).map(Self)
    }

    /// With these in place of the variables.
    #[staticmethod]
    fn options_from_env(
        port: Option<u16>,
        metastore_port: Option<u16>,
        etcd: Option<String>,
        arguments: &str,
    ) -> PyResult<String> {
        let mut options = NodeWorker::options_from_env().or_raise()?;
        if let Some(port) = port {
            options = options.port(port);
        }
        if let Some(port) = metastore_port {
            options = options.metastore_port(port);
        }
        if let Some(address) = etcd {
            options = options.etcd(address);
        }
        serde_json::to_string(&options.arguments(arguments.split_whitespace())).map_err(invalid)
    }

    fn address(&self, py: Python<'_>) -> Option<String> {
        py.detach(|| text(self.0.lock().address()))
    }

    fn metastore(&self, py: Python<'_>) -> Option<String> {
        py.detach(|| text(self.0.lock().metastore()))
    }

    fn ask(&self, py: Python<'_>, node: String, can_have_joiner: bool) -> Option<String> {
        py.detach(|| text(self.0.lock().ask(node, can_have_joiner)))
    }

    fn due(&self, py: Python<'_>, bare: BTreeMap<String, String>, ahead: bool) -> Vec<String> {
        py.detach(|| self.0.lock().due(bare, ahead))
    }

    fn retire_if_unused(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.lock().retire_if_unused())
    }

    fn stop(&self, py: Python<'_>) {
        py.detach(|| self.0.lock().stop());
    }
}
