//! The parts of a connection that handles and refs share.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::launch::Launch;
use crate::line::{Line, Runner};
use crate::native::Native;
use crate::reactor::Reactor;
use crate::scheduling::Scheduler;

/// Handles and refs may keep this after the connection has closed. Their calls then fail.
pub(crate) struct Connection {
    pub(crate) native: Arc<Native>,
    pub(crate) launch: Launch,
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) reactor: Arc<Reactor>,
    pub(crate) line: Arc<Line>,
    pub(crate) addresses: Addresses,
    /// Whether this is one of Ray's worker processes, and not the driver.
    pub(crate) is_worker: bool,
}

/// Where a process joins a cluster.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Addresses {
    /// The head's `host:port`.
    pub(crate) head: String,
    /// The IP address of the process's own node.
    pub(crate) node: String,
}

impl Connection {
    /// One of Ray's worker processes has a `runner`.
    pub(crate) fn new(
        native: Native,
        launch: Launch,
        addresses: Addresses,
        runner: Option<Runner>,
    ) -> Result<Arc<Self>> {
        let (native, is_worker) = (Arc::new(native), runner.is_some());
        let scheduler = Scheduler::new(&native, &launch, is_worker);
        let (reactor, line) = (Reactor::start(&native)?, Line::new(&addresses.node, runner));
        Ok(Arc::new(Self { native, launch, scheduler, reactor, line, addresses, is_worker }))
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.addresses).finish()
    }
}
