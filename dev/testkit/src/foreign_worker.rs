use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;

use tether::Tether;

use crate::PATIENCE;

/// A datasystem worker as its makers run it: with none of our mends, and with their defaults.
#[derive(Debug)]
pub struct ForeignWorker {
    tether: Tether,
    address: SocketAddr,
    metastore: SocketAddr,
}

impl ForeignWorker {
    /// Starts one on loopback, as the head of a metastore, with these flags besides.
    pub fn start(size_mb: u64, flags: &[&str]) -> Self {
        Self::launch(size_mb, None, flags)
    }

    /// Starts one that joins another's metastore.
    pub fn join(size_mb: u64, metastore: SocketAddr, flags: &[&str]) -> Self {
        Self::launch(size_mb, Some(metastore), flags)
    }

    fn launch(size_mb: u64, joined: Option<SocketAddr>, flags: &[&str]) -> Self {
        let (sdk, host) = (yr_datasystem_sys::SDK.find().unwrap().root, Ipv4Addr::LOCALHOST);
        let started =
            Tether::on_free_ports("foreign-", host.into(), |tether, [port, metastore]| {
                let (folder, address) =
                    (tether.folder().to_owned(), SocketAddr::from((host, port)));
                let metastore = joined.unwrap_or((host, metastore).into());
                let mut worker = Command::new(sdk.join("datasystem_worker"));
                worker.env("LD_LIBRARY_PATH", sdk.join("lib")).env("HOME", &folder);
                worker.args([
                    format!("--worker_address={address}"),
                    format!("--metastore_address={metastore}"),
                    format!("--start_metastore_service={}", joined.is_none()),
                    format!("--shared_memory_size_mb={size_mb}"),
                    format!("--unix_domain_socket_dir={}/uds", folder.display()),
                    format!("--ready_check_path={}/ready", folder.display()),
                ]);
                // The first saves five seconds, and the second lets a small store hold a large value.
                let usual = ["--enable_distributed_master=false", "--arena_per_tenant=1"];
                tether.spawn(worker.args(usual).args(flags))?;
                let ready = || folder.join("ready").exists().then_some((address, metastore));
                tether.wait_until(PATIENCE, ready)
            });
        let (tether, (address, metastore)) = started.unwrap();
        Self { tether, address, metastore }
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What others join.
    pub fn metastore(&self) -> SocketAddr {
        self.metastore
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.tether.id().unwrap()
    }
}
