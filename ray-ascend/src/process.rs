//! All that this crate keeps for the whole process, which is one actor or one driver.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, LazyLock, OnceLock, Weak};

use parking_lot::Mutex;
use uuid::Uuid;

use crate::Device;
use crate::collective::{Ending, Joined};
use crate::store::{CachedClient, StoreThread};
use crate::tensor_refs::held::Held;
use crate::tensor_refs::kept;
use crate::train::TrainContext;
use crate::weights::registered;

pub(crate) static PROCESS: Process = Process {
    device: OnceLock::new(),
    train_context: OnceLock::new(),
    groups: Mutex::new(BTreeMap::new()),
    endings: Mutex::new(VecDeque::new()),
    submission_order: Mutex::new(()),
    kept: Mutex::new(BTreeMap::new()),
    held: LazyLock::new(Mutex::default),
    has_upkeep: AtomicBool::new(false),
    store_stayed_full: AtomicBool::new(false),
    store_client: Mutex::new(None),
    store_thread: Mutex::new(Weak::new()),
    weights: Mutex::new(BTreeMap::new()),
};

/// None of these locks is taken while another is held, but for `held` under `submission_order`.
pub(crate) struct Process {
    /// The NPU that Ray assigned to this actor.
    pub(crate) device: OnceLock<Device>,
    pub(crate) train_context: OnceLock<TrainContext>,
    /// The groups that this actor is in, by name.
    pub(crate) groups: Mutex<BTreeMap<String, Arc<Joined>>>,
    /// The groups that this process has ended lately, newest first.
    pub(crate) endings: Mutex<VecDeque<Ending>>,
    /// Held while the steps of one transfer or sync by HCCL are submitted. Every actor then gets
    /// the transfers in the same order, so no send waits for a receive that is queued behind
    /// another send.
    pub(crate) submission_order: Mutex<()>,
    /// The tensors that this actor keeps for others, by the id that the caller chose.
    pub(crate) kept: Mutex<BTreeMap<Uuid, kept::Entry>>,
    /// The results with tensors that this process has refs to.
    pub(crate) held: LazyLock<Mutex<Held>>,
    /// Whether the threads run that watch over those two.
    pub(crate) has_upkeep: AtomicBool,
    /// Set from a put's wait for room that was in vain, until there is some again.
    pub(crate) store_stayed_full: AtomicBool,
    pub(crate) store_client: Mutex<Option<CachedClient>>,
    /// Set if this process has started the job's `Store`.
    pub(crate) store_thread: Mutex<Weak<StoreThread>>,
    /// The weights that are registered here, by name.
    pub(crate) weights: Mutex<BTreeMap<String, Weak<registered::Shared>>>,
}
