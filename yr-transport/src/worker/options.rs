use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use sdk_loader::variable;

use crate::store::options::parse_port;
use crate::{ErrorKind, Result};

/// How to start a [`Worker`](crate::Worker). It serializes, for other processes of the same build.
///
/// Workers form a cluster in one of two ways. In *metastore* mode the first worker is the head,
/// and the others [`join`](Self::join) it. In *etcd* mode all name the same [`etcd`](Self::etcd).
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[must_use]
pub struct WorkerOptions {
    pub(super) host: IpAddr,
    pub(super) port: u16,
    pub(super) cluster: Cluster,
    pub(super) size_mb: Option<u64>,
    pub(super) arguments: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(super) enum Cluster {
    Head { metastore_port: u16 },
    Joiner { metastore: SocketAddr },
    Etcd { address: String },
}

impl Default for WorkerOptions {
    fn default() -> Self {
        Self {
            host: Ipv4Addr::LOCALHOST.into(),
            port: 0,
            cluster: Cluster::Head { metastore_port: 0 },
            size_mb: None,
            arguments: Vec::new(),
        }
    }
}

impl WorkerOptions {
    /// A private worker: a head on loopback, with free ports.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads Python ray-ascend's variables, and takes its defaults.
    ///
    /// | Variable | Default |
    /// |---|---|
    /// | `YR_DS_WORKER_PORT` | 31501 |
    /// | `YR_DS_INIT_MODE`, `metastore` or `etcd` | `metastore` |
    /// | `YR_DS_METASTORE_PORT` | 2379 |
    /// | `YR_DS_ETCD_ADDRESS` | required in etcd mode |
    /// | `YR_DS_WORKER_ARGS` | none |
    ///
    /// The [`host`](Self::host) stays loopback until it is set.
    pub fn from_env() -> Result<Self> {
        let port =
            |name, default| variable(name).map_or(Ok(default), |text| parse_port(name, &text));
        let options = Self::new()
            .port(port("YR_DS_WORKER_PORT", 31501)?)
            .arguments(variable("YR_DS_WORKER_ARGS").unwrap_or_default().split_whitespace());
        match (variable("YR_DS_INIT_MODE").as_deref(), variable("YR_DS_ETCD_ADDRESS")) {
            (None | Some("metastore"), _) => {
                Ok(options.metastore_port(port("YR_DS_METASTORE_PORT", 2379)?))
            }
            (Some("etcd"), Some(address)) => Ok(options.etcd(address)),
            (Some("etcd"), None) => Err(ErrorKind::Setup
                .because("YR_DS_INIT_MODE is etcd, so set YR_DS_ETCD_ADDRESS to etcd's host:port")),
            (Some(other), _) => Err(ErrorKind::Setup
                .because(format!("YR_DS_INIT_MODE is {other:?}. Set it to metastore or etcd"))),
        }
    }

    /// The address of this machine to listen on, by which other hosts' workers reach it.
    /// The default, loopback, is refused with a metastore or etcd that is not on loopback.
    pub fn host(mut self, host: IpAddr) -> Self {
        self.host = host;
        self
    }

    /// The port for clients and other workers. 0 takes a free one.
    pub fn port(mut self, port: u16) -> Self {
        self.port = port;
        self
    }

    /// The port of a head's metastore. 0 takes a free one. Other workers ignore it.
    pub fn metastore_port(mut self, port: u16) -> Self {
        if let Cluster::Head { metastore_port } = &mut self.cluster {
            *metastore_port = port;
        }
        self
    }

    /// Joins the head that has this [`Worker::metastore`](crate::Worker::metastore).
    pub fn join(mut self, metastore: SocketAddr) -> Self {
        self.cluster = Cluster::Joiner { metastore };
        self
    }

    /// Joins the workers that use this etcd: `host:port`, or several with commas between.
    pub fn etcd(mut self, address: impl Into<String>) -> Self {
        self.cluster = Cluster::Etcd { address: address.into() };
        self
    }

    /// The store's size in MiB. The default is 30% of the memory that this process may use.
    /// A quarter of it, up to 512 MiB, is taken at once, and the rest as objects need it.
    pub fn size_mb(mut self, mebibytes: u64) -> Self {
        self.size_mb = Some(mebibytes);
        self
    }

    /// Adds flags of `datasystem_worker`, as `--name value` or `--name=value`. They override ours.
    pub fn arguments(mut self, arguments: impl IntoIterator<Item: Into<String>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }
}
