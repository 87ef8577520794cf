//! All that this crate keeps for the whole process, since Ray allows one connection and one actor.

use std::any::{Any, TypeId};
use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Condvar, Mutex};
use sdk_loader::devices::Names;

use crate::connection::Connection;
use crate::error::Error;

pub(crate) static PROCESS: Process = Process {
    connection: Mutex::new(None),
    connection_closed: Condvar::new(),
    private_token: OnceLock::new(),
    actor: OnceLock::new(),
    refusal: OnceLock::new(),
    visible_lists: OnceLock::new(),
    claimed_dcus: Mutex::new(BTreeMap::new()),
    may_have_cargo: Mutex::new(BTreeMap::new()),
};

pub(crate) struct Process {
    /// `Some` until the connection has finished closing.
    pub(crate) connection: Mutex<Option<Weak<OpenConnection>>>,
    pub(crate) connection_closed: Condvar,
    /// Ray's library reads the token once, so every private cluster of this process has this one.
    pub(crate) private_token: OnceLock<String>,
    /// The user's actor value, wrapped in the lock that its methods take.
    pub(crate) actor: OnceLock<Box<dyn Any + Send + Sync>>,
    /// Why no call can succeed. The process stays up to tell each caller, since Ray would lose the
    /// text if it ended.
    pub(crate) refusal: OnceLock<Error>,
    /// Each accelerator's list of visible devices, as the node set it and before any narrowing.
    pub(crate) visible_lists: OnceLock<[(Names, Option<String>); 3]>,
    /// The DCUs that this actor has claimed, each with its locked file.
    pub(crate) claimed_dcus: Mutex<BTreeMap<usize, File>>,
    /// For each type of result that has been looked at.
    pub(crate) may_have_cargo: Mutex<BTreeMap<TypeId, bool>>,
}

/// Dropping this closes the connection.
#[derive(Debug)]
pub(crate) struct OpenConnection {
    pub(crate) connection: Arc<Connection>,
    /// The processes that a driver has started for this connection, which end after it.
    pub(crate) helpers: Option<Box<dyn Any + Send + Sync>>,
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.connection.native.close();
        self.helpers = None;
        *PROCESS.connection.lock() = None;
        PROCESS.connection_closed.notify_all();
    }
}
