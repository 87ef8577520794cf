//! The parts of a connection that handles and refs share.

use std::sync::Arc;

use crate::error::Result;
use crate::launch::Launch;
use crate::line::{Line, Runner};
use crate::native::Native;
use crate::reactor::Reactor;
use crate::scheduling::Scheduler;

/// Handles and refs may keep this after the connection has closed. Their calls then fail.
#[derive(Debug)]
pub(crate) struct Connection {
    pub(crate) native: Arc<Native>,
    pub(crate) launch: Launch,
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) reactor: Arc<Reactor>,
    pub(crate) line: Arc<Line>,
    /// The head's `host:port`.
    pub(crate) address: String,
    pub(crate) node_address: String,
    /// Whether this is one of Ray's worker processes, and not the driver.
    pub(crate) is_worker: bool,
}

impl Connection {
    /// One of Ray's worker processes has a `runner`.
    pub(crate) fn new(
        native: Native,
        launch: Launch,
        [address, node_address]: [String; 2],
        runner: Option<Runner>,
    ) -> Result<Arc<Self>> {
        let (native, is_worker) = (Arc::new(native), runner.is_some());
        let scheduler = Scheduler::new(&native, &launch, is_worker);
        let (reactor, line) = (Reactor::start(&native)?, Line::new(&node_address, runner));
        Ok(Arc::new(Self {
            native,
            launch,
            scheduler,
            reactor,
            line,
            address,
            node_address,
            is_worker,
        }))
    }
}
