//! Room that stays ours while we are [frozen](super::freezing), on a worker that we did not start.
//!
//! Such a worker takes back a silent client's unpublished room, but keeps a value's for as long as
//! its key lives. So the room is published at once, with a long time to live, and is written
//! afterwards. Nobody has its keys before the put returns, but for staging, which sets a flag.
//!
//! A writer that is killed would leave those keys behind. So it lists them in a file that it keeps
//! locked, and the worker's other clients delete the keys of each list that is no longer locked.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::mpsc::Sender;
use std::{mem, process};

use parking_lot::Mutex;
use uuid::Uuid;

use super::Keys;
use super::leases::Deletion;
use super::native::HostClient;

/// Longer than anyone leaves a process in a debugger.
pub(super) const TTL_SECONDS: u32 = 30 * 24 * 3600;

/// The keys of room that is published but not yet filled. They are deleted when this is dropped.
#[derive(Debug)]
pub(super) struct Anchor {
    /// Empty once a lease has them.
    keys: Mutex<Keys>,
    deletions: Sender<Deletion>,
    /// Without one, as in a read-only home, a killed writer's keys are left to their time to live.
    _list: Option<List>,
}

impl Anchor {
    pub(super) fn new(worker: SocketAddr, keys: Keys, deletions: Sender<Deletion>) -> Self {
        let list = List::write(worker, &keys)
            .inspect_err(|error| tracing::debug!(%error, "unfinished keys are not listed"));
        Self { _list: list.ok(), keys: Mutex::new(keys), deletions }
    }

    /// Gives the keys, which the caller must delete from now on.
    pub(super) fn take_keys(&self) -> Keys {
        mem::take(&mut self.keys.lock())
    }
}

impl Drop for Anchor {
    fn drop(&mut self) {
        if !self.keys.get_mut().is_empty() {
            let _ = self.deletions.send(Deletion::Keys(self.take_keys()));
        }
    }
}

/// A locked file with a key on each line.
#[derive(Debug)]
struct List {
    path: PathBuf,
    file: File,
    /// A forked child must leave its parent's list alone.
    process: u32,
}

impl List {
    fn write(worker: SocketAddr, keys: &[String]) -> io::Result<Self> {
        let folder = folder(worker)?;
        fs::create_dir_all(&folder)?;
        let path = folder.join(Uuid::new_v4().to_string());
        let mut list = Self { file: File::create_new(&path)?, path, process: process::id() };
        list.file.lock()?;
        list.file.write_all(keys.join("\n").as_bytes())?;
        Ok(list)
    }
}

impl Drop for List {
    fn drop(&mut self) {
        if self.process == process::id() {
            // Emptied first, since another client may have it open, and get the lock next.
            let _ = self.file.set_len(0);
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// One for each machine, since a home may be shared with others that don't see our locks.
fn folder(worker: SocketAddr) -> io::Result<PathBuf> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let home = sdk_loader::home().map_err(io::Error::other)?;
    Ok(home.join("unfinished").join(format!("{}-{worker}", boot.trim())))
}

/// Deletes what writers that have died left in this worker's store.
pub(super) fn delete_abandoned(client: &HostClient, worker: SocketAddr) {
    let delete = |path: PathBuf| {
        let file = File::options().read(true).write(true).open(&path)?;
        file.try_lock()?;
        let keys: Vec<_> = io::read_to_string(&file)?.lines().map(str::to_owned).collect();
        // An empty list may be a new one, which its writer is about to lock.
        if !keys.is_empty() && client.delete(&keys).is_ok() {
            fs::remove_file(path)?;
        }
        io::Result::Ok(())
    };
    for list in folder(worker).and_then(fs::read_dir).into_iter().flatten().flatten() {
        let _ = delete(list.path());
    }
}
