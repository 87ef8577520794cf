use std::path::PathBuf;
use std::process::Command;

use sdk_loader::PythonEnv;
use tether::Tether;

use crate::{Host, PATIENCE};

const TOKEN: &str = "token-for-tests";
/// `ray`, without the process that asks outside addresses.
const RAY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../ray-actor/src/connect/ray_start.py");

/// One of the Rays that `cargo xtask test` installs, for clusters that a driver did not start.
#[derive(Debug)]
pub struct RayInstall {
    environment: PythonEnv,
    is_foreign: bool,
}

/// The Ray of another environment, whose packages its Python workers then have.
impl From<PythonEnv> for RayInstall {
    fn from(environment: PythonEnv) -> Self {
        Self { environment, is_foreign: false }
    }
}

impl RayInstall {
    /// A release of each supported version, oldest first.
    pub const SUPPORTED: [&str; 4] = ["2.48.0", "2.54.0", "2.55.1", "2.61.0"];
    /// A release that is not supported. It is installed only [without ray-cpp](Self::plain).
    pub const UNSUPPORTED: &str = "2.47.1";

    /// The version that `setup` installs.
    pub fn pinned() -> Self {
        Self::of("2.61.0")
    }

    /// The oldest supported version.
    pub fn oldest() -> Self {
        Self::of(Self::SUPPORTED[0])
    }

    /// A supported version, with its ray-cpp.
    pub fn of(version: &str) -> Self {
        Self::named(&format!("ray-{version}"))
    }

    /// What `pip install ray` gives, which has no ray-cpp.
    pub fn plain(version: &str) -> Self {
        Self::named(&format!("plain-ray-{version}"))
    }

    fn named(name: &str) -> Self {
        PythonEnv::find(name).expect("`cargo xtask test` installs Ray").into()
    }

    /// Its nodes then say that they are of another architecture than this machine's.
    pub fn foreign(self) -> Self {
        Self { is_foreign: true, ..self }
    }

    /// The folder of its programs, which is first on `PATH` where the environment is active.
    pub fn programs(&self) -> PathBuf {
        self.environment.program("")
    }

    /// Its package folder.
    pub fn root(&self) -> PathBuf {
        self.environment.package("ray").unwrap()
    }

    /// Makes `command` use this Ray, with the token of the nodes that it starts.
    pub fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("RAY_ASCEND_RAY_DIR", self.root()).env_remove("RAY_ADDRESS");
        command.env("RAY_AUTH_MODE", "token").env("RAY_AUTH_TOKEN", TOKEN)
    }

    /// Runs `ray start` with these flags on a host, or on loopback, until the result is dropped.
    /// With its folder as `RAY_TMPDIR`, a driver finds a head as `auto`.
    pub fn start(&self, host: Option<&Host>, flags: &[&str], variables: &[(&str, &str)]) -> Tether {
        let mut node = Tether::new("ray-").unwrap();
        let address = host.map_or("127.0.0.1".to_owned(), |host| host.ip().to_string());
        let mut ray = Command::new(if self.is_foreign { "linux32" } else { "env" });
        ray.arg(self.environment.program("python"));
        ray.args([RAY, "start", "--block", "--disable-usage-stats", "--node-ip-address", &address]);
        ray.args([
            "--num-cpus=2",
            "--object-store-memory=200000000",
            "--include-log-monitor=false",
        ]);
        ray.args(["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]);
        if flags.contains(&"--head") {
            ray.args(["--include-dashboard=false", "--no-monitor"]);
        }
        self.configure(ray.args(flags)).env("RAY_TMPDIR", node.folder());
        ray.env("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", if host.is_some() { "1" } else { "0" });
        ray.envs([("RAY_enable_worker_prestart", "0"), ("RAY_prestart_worker_first_driver", "0")]);
        ray.env("PYTHONUNBUFFERED", "1").envs(variables.iter().copied());
        match host {
            Some(host) => host.run(|| node.spawn(&ray)),
            None => node.spawn(&ray),
        }
        .unwrap();
        node.wait_until(PATIENCE, || node.log_tail().contains("block forever").then_some(()))
            .unwrap();
        node
    }
}
