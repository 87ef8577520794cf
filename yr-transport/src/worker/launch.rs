//! One run of the `datasystem_worker` program.

use std::collections::BTreeMap;
use std::fs;
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{fmt, io};

use sdk_loader::Installed;
use tether::Tether;

use super::election::MARK;
use super::options::{Cluster, WorkerOptions};
use crate::store::worker_info::MEMBERSHIP_LEASE_S;
use crate::{Error, ErrorKind, Result};

const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
const READY_FILE: &str = "ready";
/// The most that a worker allows. A client that ends without a farewell, as Ray's actors do, counts
/// until `client_dead_timeout_s` has passed.
const MOST_CLIENTS: u32 = 10_000;
const REQUEST_THREADS: u32 = 64;
/// A link in the worker's folder, since `LD_PRELOAD` can't hold a path with a space or a colon.
const MENDS: &str = "mends.so";
/// Each client takes descriptors, and the usual limit of 1,024 would do for only a few hundred.
const START: &str =
    r#"ulimit -Sn "$(ulimit -Hn)"; LD_PRELOAD="./mends.so $LD_PRELOAD" exec "$0" "$@""#;

/// A worker receives another host's bytes into memory from jemalloc, which by default unmaps a
/// large block as soon as it is freed. Faulting those pages in again costs a third of a transfer.
/// With this they are reused, and a thread gives them back after ten idle seconds.
const KEEP_LARGE_BLOCKS: &str = "oversize_threshold:0,background_thread:true";

/// Flags that halve the worker's threads and its time for each request.
const QUIET: [(&str, &str); 8] = [
    ("minloglevel", "2"),
    ("log_async", "false"),
    ("max_log_size", "8"),
    ("rocksdb_write_mode", "none"),
    ("enable_reconciliation", "false"),
    ("sc_regular_socket_num", "0"),
    ("sc_stream_socket_num", "0"),
    ("enable_worker_worker_batch_get", "true"),
];

/// A worker's whole command line, which a restart repeats.
pub(super) struct Launch {
    sdk: PathBuf,
    mends: PathBuf,
    flags: BTreeMap<String, String>,
    listens_on: Vec<SocketAddr>,
    pub(super) address: SocketAddr,
    pub(super) metastore: Option<SocketAddr>,
}

impl Launch {
    /// Takes the free ports where the options give none, and checks what the worker would be slow
    /// or vague about.
    pub(super) fn new(
        options: &WorkerOptions,
        sdk: &Installed,
        [free, other_free]: [u16; 2],
    ) -> Result<Self> {
        let host = options.host;
        let mut listens_on = Vec::new();
        let mut listen = |port, free| {
            let address = SocketAddr::new(host, if port == 0 { free } else { port });
            listens_on.push(address);
            address
        };
        let address = listen(options.port, free);

        let mut flags = BTreeMap::new();
        let mut set =
            |name: &str, value: &dyn fmt::Display| flags.insert(name.to_owned(), value.to_string());
        for (name, value) in QUIET {
            set(name, &value);
        }
        set("worker_address", &address);
        let default_size_mb = || (sdk_loader::memory_limit() >> 20) * 3 / 10;
        set("shared_memory_size_mb", &options.size_mb.unwrap_or_else(default_size_mb));
        // One mapping, whose freed memory is reused with its pages still in place.
        set("arena_per_tenant", &1);
        // Clients take the pages in bulk and on several threads, while the worker would use one.
        set("enable_fallocate", &false);
        // The report that `StoreStats` comes from.
        set("log_monitor", &true);
        set("log_monitor_interval_ms", &2000);
        set("max_client_num", &MOST_CLIENTS);
        // Leaves every thread's priority alone. Otherwise a few take a far higher one, and then
        // spin on a lock whose holder they keep from running.
        set("io_thread_nice", &0);
        // A host that kept a copy would hold up every release once it is lost, and after the head's
        // restart it would serve that copy for ever.
        set("enable_data_replication", &false);
        // A put that waits for room holds a thread. With few, those would starve the gets.
        set("rpc_thread_num", &REQUEST_THREADS);
        set("oc_thread_num", &REQUEST_THREADS);
        let metastore = match &options.cluster {
            Cluster::Head { metastore_port } => {
                set("start_metastore_service", &true);
                Some(listen(*metastore_port, other_free))
            }
            Cluster::Joiner { metastore } => {
                probe("the head's metastore", &metastore.to_string(), host)?;
                Some(*metastore)
            }
            Cluster::Etcd { address } => {
                probe("etcd", address, host)?;
                set("etcd_address", address);
                None
            }
        };
        if let Some(metastore) = metastore {
            set("metastore_address", &metastore);
            // The cluster depends on its head anyway, and this saves 5 s at the start.
            set("enable_distributed_master", &false);
        }
        flags.extend(parse_flags(&options.arguments)?);
        let mends = yr_datasystem_sys::WORKER_MENDS.build(sdk)?;
        Ok(Self { sdk: sdk.root.clone(), mends, flags, listens_on, address, metastore })
    }

    pub(super) fn capacity_bytes(&self) -> u64 {
        let size = self.flags.get("shared_memory_size_mb").and_then(|size| size.parse().ok());
        size.unwrap_or(0u64).saturating_mul(1 << 20)
    }

    pub(super) fn spawn(&self, tether: &mut Tether, master: Option<SocketAddr>) -> io::Result<()> {
        // gRPC would share the metastore's port with another gRPC server, and say nothing.
        for address in &self.listens_on {
            tether::check_port(address.ip(), address.port()).map_err(|error| {
                io::Error::other(format!(
                    "cannot listen on {address}: {error}. Stop what uses that port, or give another"
                ))
            })?;
        }
        let folder = tether.folder();
        // Neither goes with the worker that made it.
        let _ = fs::remove_file(folder.join(READY_FILE));
        let _ = fs::remove_dir_all(folder.join("uds"));
        if !folder.join(MENDS).is_symlink() {
            symlink(&self.mends, folder.join(MENDS))?;
        }

        let mut command = Command::new("/bin/sh");
        command.args(["-c", START]).arg(self.sdk.join("datasystem_worker"));
        command.env("LD_LIBRARY_PATH", self.library_path()).env("HOME", folder);
        let own_options = sdk_loader::variable("MALLOC_CONF").map(|options| format!(",{options}"));
        command.env("MALLOC_CONF", KEEP_LARGE_BLOCKS.to_owned() + &own_options.unwrap_or_default());
        let places =
            [("log_dir", "log"), ("unix_domain_socket_dir", "uds"), ("rocksdb_store_dir", "db")];
        for (name, place) in places.into_iter().filter(|(name, _)| !self.flags.contains_key(*name))
        {
            command.arg(format!("--{name}={}", folder.join(place).display()));
        }
        command.args(self.flags.iter().map(|(name, value)| format!("--{name}={value}")));
        if let Some(master) = master {
            command.args(["--enable_distributed_master=false", "--host_id_env_name=HOST_ID"]);
            command.arg(format!("--master_address={master}")).env("HOST_ID", MARK);
        }
        if self.metastore.is_some_and(|metastore| !self.listens_on.contains(&metastore)) {
            command.env("RAY_ASCEND_JOINED_AS", self.address.to_string());
        }
        if !self.flags.contains_key("node_timeout_s") {
            command.env("RAY_ASCEND_MEMBERSHIP_LEASE_S", MEMBERSHIP_LEASE_S.to_string());
        }
        command.arg(format!("--ready_check_path={}", folder.join(READY_FILE).display()));
        tether.spawn(&command)
    }

    fn library_path(&self) -> std::ffi::OsString {
        let mut path = self.sdk.join("lib").into_os_string();
        if let Some(inherited) = std::env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty())
        {
            path.extend([":".as_ref(), inherited.as_os_str()]);
        }
        path
    }
}

/// Without the flags, which may hold keys.
impl fmt::Debug for Launch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Launch").field("address", &self.address).finish_non_exhaustive()
    }
}

pub(super) fn is_ready(tether: &Tether) -> bool {
    tether.folder().join(READY_FILE).exists()
}

pub(super) fn failed(cause: impl fmt::Display) -> Error {
    ErrorKind::WorkerStart.because(format!("the datasystem worker did not start: {cause}"))
}

/// One of the comma-separated `addresses` must take a connection. Unless that is on loopback, the
/// cluster may span hosts, which know this worker by `host`.
fn probe(what: &str, addresses: &str, host: IpAddr) -> Result<()> {
    let mut cause = "it is not host:port".to_owned();
    let resolved = addresses.split(',').flat_map(|address| address.trim().to_socket_addrs());
    for address in resolved.flatten() {
        match TcpStream::connect_timeout(&address, PROBE_TIMEOUT) {
            Ok(stream) if host.is_loopback() && !address.ip().is_loopback() => {
                let own = stream.local_addr().map_err(failed)?.ip();
                return Err(failed(format_args!(
                    "{what} is at {address}, and other hosts could not reach this worker at \
                     {host}. Give it this machine's address, {own}, with `WorkerOptions::host` or \
                     `--host`"
                )));
            }
            Ok(_) => return Ok(()),
            Err(error) => cause = error.to_string(),
        }
    }
    Err(failed(format_args!("cannot reach {what} at {addresses}: {cause}. Start that first")))
}

pub(super) fn parse_flags(arguments: &[String]) -> Result<Vec<(String, String)>> {
    let mut flags = Vec::new();
    let mut words = arguments.iter().peekable();
    while let Some(word) = words.next() {
        let flag = word.strip_prefix("--").ok_or_else(|| {
            ErrorKind::Setup.because(format!(
                "{word:?} among the worker's arguments is not a flag. Write `--name value` pairs"
            ))
        })?;
        let (name, value) = flag.split_once('=').unwrap_or_else(|| {
            (flag, words.next_if(|next| !next.starts_with("--")).map_or("true", String::as_str))
        });
        flags.push((name.to_owned(), value.to_owned()));
    }
    Ok(flags)
}
