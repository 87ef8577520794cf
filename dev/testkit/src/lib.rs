//! What the project's tests share. Everything here panics on failure, as a test does.

mod cluster;
mod devices;
mod fixtures;
mod foreign_worker;
mod hidden;
mod hosts;
mod idle_cann;
#[cfg(feature = "model")]
pub mod model;
mod process;
mod ray;
mod waker;
mod warnings;

use std::thread;
use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use devices::with_npu_files;
pub use fixtures::{assert_has, tree};
pub use foreign_worker::ForeignWorker;
pub use hidden::from_hidden_mount;
pub use hosts::{Host, hosts, two_hosts};
pub use idle_cann::install_idle_cann;
pub use process::{
    Process, Thread, freeze, hear, kill, role, say, signal, test_as, thaw, threads,
    without_settings, wrap,
};
pub use ray::RayInstall;
pub use waker::PanickingWaker;
pub use warnings::warnings;

/// How long a test waits for what should happen at once, since the machine may be loaded.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `condition` holds. `what` names it if [`PATIENCE`] runs out.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(50));
    }
}
