use std::collections::BTreeMap;
use std::env;

/// How [`Config::init`] finds or starts a cluster.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    address: Option<String>,
    pub(crate) namespace: Option<String>,
    pub(crate) local_resources: BTreeMap<String, f64>,
    pub(crate) default_env: BTreeMap<String, String>,
}

impl Config {
    /// The cluster at `RAY_ADDRESS`, or without that variable a private local one.
    pub fn new() -> Self {
        Self::default()
    }

    /// The head's `host:port`; `auto` for the cluster that this machine is a node of; or `local`
    /// for a private one.
    pub fn address(mut self, address: impl Into<String>) -> Self {
        self.address = Some(address.into());
        self
    }

    /// The namespace of named actors. By default each job has its own.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// A resource for a private cluster to declare, besides those that Ray detects.
    pub fn local_resource(mut self, name: impl Into<String>, amount: f64) -> Self {
        self.local_resources.insert(name.into(), amount);
        self
    }

    /// A variable for this job's Rust actors and functions, on nodes that don't set it themselves.
    pub fn default_env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.default_env.insert(name.into(), value.into());
        self
    }

    /// Whether [`Config::init`] would start a private cluster.
    pub fn is_local(&self) -> bool {
        self.existing_cluster().is_none()
    }

    pub(crate) fn existing_cluster(&self) -> Option<String> {
        let from_env = || Some(env::var_os("RAY_ADDRESS")?.to_string_lossy().into_owned());
        let address = self.address.clone().or_else(from_env)?.trim().to_owned();
        (!matches!(&*address, "" | "local")).then_some(address)
    }
}
