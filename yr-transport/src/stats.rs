use std::sync::atomic::{AtomicU64, Ordering};

/// What a [`Client`](crate::Client) and its clones hold, and have done since they connected.
///
/// For the store as a whole, see [`Client::store_stats`](crate::Client::store_stats).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Stats {
    /// Objects in the store whose [`Owner`](crate::Owner) is alive.
    pub objects_owned: u64,
    /// The store's memory that those take, in bytes.
    pub bytes_owned: u64,
    /// Successful puts.
    pub puts: u64,
    /// The bytes of their tensors.
    pub bytes_put: u64,
    /// Successful gets.
    pub gets: u64,
    /// The bytes of their tensors.
    pub bytes_got: u64,
    /// The gets among them that went straight from one NPU to another.
    pub direct_gets: u64,
    /// Requests to the worker, apart from the renewal of leases.
    pub requests: u64,
    /// The direct gets that went by device IPC. The others went by HCCL.
    pub ipc_gets: u64,
    /// The bytes that an NPU copied straight to or from the store's registered pages.
    pub bytes_registered: u64,
    /// Those among them whose put or get used CANN's batch call.
    pub bytes_batched: u64,
    /// The bytes that went between an NPU and the store through pinned buffers instead.
    pub bytes_buffered: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Counters {
    pub(crate) objects_owned: AtomicU64,
    pub(crate) bytes_owned: AtomicU64,
    pub(crate) puts: Transfers,
    pub(crate) gets: Transfers,
    pub(crate) direct_gets: AtomicU64,
    pub(crate) requests: AtomicU64,
    pub(crate) ipc_gets: AtomicU64,
    pub(crate) bytes_registered: AtomicU64,
    pub(crate) bytes_batched: AtomicU64,
    pub(crate) bytes_buffered: AtomicU64,
}

#[derive(Debug, Default)]
pub(crate) struct Transfers {
    count: AtomicU64,
    bytes: AtomicU64,
}

impl Transfers {
    pub(crate) fn add(&self, bytes: usize) {
        self.count.fetch_add(1, Ordering::Relaxed);
        self.bytes.fetch_add(bytes as u64, Ordering::Relaxed);
    }
}

impl Counters {
    pub(crate) fn read(&self) -> Stats {
        let read = |counter: &AtomicU64| counter.load(Ordering::Relaxed);
        Stats {
            objects_owned: read(&self.objects_owned),
            bytes_owned: read(&self.bytes_owned),
            puts: read(&self.puts.count),
            bytes_put: read(&self.puts.bytes),
            gets: read(&self.gets.count),
            bytes_got: read(&self.gets.bytes),
            direct_gets: read(&self.direct_gets),
            requests: read(&self.requests),
            ipc_gets: read(&self.ipc_gets),
            bytes_registered: read(&self.bytes_registered),
            bytes_batched: read(&self.bytes_batched),
            bytes_buffered: read(&self.bytes_buffered),
        }
    }
}
