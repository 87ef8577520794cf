//! A datasystem worker that this process runs.

use std::net::{IpAddr, SocketAddr};

use parking_lot::Mutex;
use pyo3::prelude::*;
use ray_ascend::yr::{self, WorkerOptions};

use crate::error::{OrRaise, invalid};
use crate::waiting::abandonable;

#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Worker {
    #[pyo3(get)]
    address: String,
    #[pyo3(get)]
    metastore: Option<String>,
    worker: Mutex<Option<yr::Worker>>,
}

#[pymethods]
impl Worker {
    /// `options` are what [`Worker::options_from_env`] gave, in any process of the job.
    #[new]
    fn new(py: Python<'_>, options: &str, host: &str, join: Option<&str>) -> PyResult<Self> {
        let options: WorkerOptions = serde_json::from_str(options).map_err(invalid)?;
        let host: IpAddr = host.parse().map_err(|_| {
            invalid("the node's address is no IP address. Start it with --node-ip-address")
        })?;
        let join = join.map(str::parse::<SocketAddr>).transpose().map_err(invalid)?;
        let own = sdk_loader::variable("YR_DS_WORKER_ARGS").unwrap_or_default();
        let options = join.into_iter().fold(options.host(host), WorkerOptions::join);
        let options = options.arguments(own.split_whitespace());
        let worker = abandonable(py, move || options.start())?;
        Ok(Self {
            address: worker.address().to_string(),
            metastore: worker.metastore().map(|address| address.to_string()),
            worker: Mutex::new(Some(worker)),
        })
    }

    /// The `YR_DS_` variables with these in place of some. A port that neither gives is a free one.
    #[staticmethod]
    fn options_from_env(
        port: Option<u16>,
        metastore_port: Option<u16>,
        etcd: Option<String>,
        arguments: &str,
    ) -> PyResult<String> {
        let or_free =
            |port: Option<u16>, name| port.or(sdk_loader::variable(name).is_none().then_some(0));
        let mut options =
            WorkerOptions::from_env().or_raise()?.arguments(arguments.split_whitespace());
        options = or_free(port, "YR_DS_WORKER_PORT").into_iter().fold(options, WorkerOptions::port);
        options = (or_free(metastore_port, "YR_DS_METASTORE_PORT").into_iter())
            .fold(options, WorkerOptions::metastore_port);
        serde_json::to_string(&etcd.into_iter().fold(options, WorkerOptions::etcd)).map_err(invalid)
    }

    /// Whether it last reported no client and no object.
    fn is_unused(&self, py: Python<'_>) -> bool {
        py.detach(|| self.worker.lock().as_ref().is_none_or(yr::Worker::is_unused))
    }

    fn stop(&self, py: Python<'_>) {
        py.detach(|| drop(self.worker.lock().take()));
    }
}
