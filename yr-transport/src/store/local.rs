//! What `/proc` and a worker's own report say about a worker on this host. Its clients are told
//! nothing of the store as a whole.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// How `/proc` names the anonymous file that holds a worker's store.
pub(super) const STORE_FILE: &str = "/memfd:datasystem";
/// The file by which a worker shows that it has our mends. See `frozen_clients.cc` in the bridge.
const SIGN_OF_MENDS: &str = "/memfd:waits-for-frozen-clients";
/// The same for `marks.cc`.
const SIGN_OF_MARKS: &str = "/memfd:clears-marks";

/// The columns of `resource.log`.
const MEMORY: usize = 7;
const CLIENTS: usize = 9;
const BUFFERS: usize = 10;

/// One host's store as a whole.
///
/// The last three are as the worker last reported them, which a managed one does every two
/// seconds. Another does only with `--log_monitor=true` and a `--log_dir`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct StoreStats {
    /// The most that its objects may take, in bytes.
    pub capacity_bytes: u64,
    /// The memory that it takes now: its objects, and freed room that it keeps for reuse.
    pub resident_bytes: u64,
    /// What its objects take, with deleted ones that a reader still holds.
    pub used_bytes: Option<u64>,
    /// How many buffers it holds. A large object has several.
    pub buffers: Option<u64>,
    /// How many clients it has. One that was killed counts for two more minutes.
    pub clients: Option<u64>,
}

impl StoreStats {
    /// Those of every worker whose process can be seen from here, by its address. It asks the
    /// workers nothing, so it works on one that is frozen too.
    pub fn of_this_host() -> BTreeMap<String, Self> {
        let named = |worker: LocalWorker| {
            Some((worker.flag("worker_address")?.to_owned(), worker.stats()?))
        };
        LocalWorker::all().filter_map(named).collect()
    }
}

/// A worker's process.
pub(crate) struct LocalWorker {
    pub(super) pid: u32,
    arguments: Vec<String>,
}

impl LocalWorker {
    pub(crate) fn with_pid(pid: u32) -> Option<Self> {
        let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
        let arguments: Vec<_> = line.split('\0').map(str::to_owned).collect();
        arguments.first()?.ends_with("datasystem_worker").then_some(Self { pid, arguments })
    }

    pub(crate) fn at(address: SocketAddr) -> Option<Self> {
        let address = address.to_string();
        Self::all().find(|worker| worker.flag("worker_address") == Some(&address))
    }

    /// The addresses of the workers that this library has started for this process's user.
    pub(crate) fn all_managed() -> Vec<String> {
        let user = |process: &str| Some(fs::metadata(format!("/proc/{process}")).ok()?.uid());
        let is_ours = |worker: &Self| {
            worker.waits_for_frozen_clients() && user(&worker.pid.to_string()) == user("self")
        };
        let address = |worker: Self| worker.flag("worker_address").map(str::to_owned);
        Self::all().filter(is_ours).filter_map(address).collect()
    }

    /// Without those of other network namespaces, where an address means something else.
    fn all() -> impl Iterator<Item = Self> {
        let network = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).ok();
        let (own, processes) =
            (network("self"), fs::read_dir("/proc").into_iter().flatten().flatten());
        let workers =
            processes.filter_map(|one| Self::with_pid(one.file_name().to_str()?.parse().ok()?));
        workers.filter(move |worker| {
            network(&worker.pid.to_string()).is_none_or(|its| Some(its) == own)
        })
    }

    pub(crate) fn capacity_bytes(&self) -> Option<u64> {
        Some(self.flag("shared_memory_size_mb")?.parse::<u64>().ok()?.saturating_mul(1 << 20))
    }

    /// Where the cluster's index is kept, if one host has it all.
    pub(super) fn head(&self) -> Option<SocketAddr> {
        self.flag("master_address").or(self.flag("metastore_address"))?.parse().ok()
    }

    pub(super) fn waits_for_frozen_clients(&self) -> bool {
        open_files(self.pid, SIGN_OF_MENDS).next().is_some()
    }

    pub(super) fn clears_marks(&self) -> bool {
        open_files(self.pid, SIGN_OF_MARKS).next().is_some()
    }

    pub(crate) fn stats(&self) -> Option<StoreStats> {
        let log = self.flag("log_dir").map(|logs| Path::new(logs).join("resource.log"));
        let report = log.and_then(|log| fs::read_to_string(log).ok()).unwrap_or_default();
        let last_whole_line = report.rsplit('\n').nth(1).unwrap_or_default();
        let number =
            |column| last_whole_line.split('|').nth(column)?.split('/').next()?.trim().parse().ok();
        Some(StoreStats {
            capacity_bytes: self.capacity_bytes()?,
            resident_bytes: resident_bytes(self.pid),
            used_bytes: number(MEMORY),
            buffers: number(BUFFERS),
            clients: number(CLIENTS),
        })
    }

    pub(super) fn flag(&self, name: &str) -> Option<&str> {
        let flags =
            self.arguments.iter().filter_map(|one| one.trim_start_matches('-').split_once('='));
        flags.rev().find(|(given, _)| *given == name).map(|(_, value)| value)
    }
}

/// A worker's store is an anonymous file, which can be opened through `/proc`.
pub(crate) fn store_files(pid: u32) -> impl Iterator<Item = PathBuf> {
    open_files(pid, STORE_FILE)
}

fn open_files(pid: u32, prefix: &str) -> impl Iterator<Item = PathBuf> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    descriptors.map(|descriptor| descriptor.path()).filter(move |path| {
        fs::read_link(path).is_ok_and(|file| file.to_string_lossy().starts_with(prefix))
    })
}

/// Whether a worker's descriptor is still that of this file.
pub(super) fn is_file(descriptor: &Path, inode: u64) -> bool {
    fs::metadata(descriptor).is_ok_and(|file| file.ino() == inode)
}

pub(super) fn all_store_files() -> impl Iterator<Item = PathBuf> {
    LocalWorker::all().flat_map(|worker| store_files(worker.pid))
}

pub(crate) fn resident_bytes(pid: u32) -> u64 {
    store_files(pid)
        .filter_map(|path| fs::metadata(path).ok())
        .map(|file| file.blocks() * 512)
        .sum()
}
