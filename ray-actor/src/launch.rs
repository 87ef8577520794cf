//! The runtime environment that makes Ray's C++ worker become this program. `launch.sh` does that.

use std::collections::BTreeMap;
use std::env;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use sdk_loader::Installed;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::{Error, ErrorKind, Result};

/// Holds a worker process's own [`Launch`], so that it can start others.
const VARIABLE: &str = "RAY_ASCEND_JOB";
/// The variable from which bash imports a function named `exec`.
const EXEC_FUNCTION: &str = "BASH_FUNC_exec%%";

/// What a node needs to know to start this program.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Launch {
    /// Its path on the driver's node. It is empty where we only ask whether the nodes could run
    /// some Rust program.
    pub(crate) program: PathBuf,
    build: u64,
    pub(crate) ray_version: String,
    /// The driver's `RAY_ASCEND_HOME`.
    home: PathBuf,
    default_env: BTreeMap<String, String>,
    /// `None` on a private cluster, whose one node sees the driver's files.
    pub(crate) package: Option<Package>,
    /// The start of the id of each node that was found usable, which spares a worker process from
    /// inspecting it again. The value says whether the node's autoscaler group can be trusted.
    pub(crate) usable_nodes: BTreeMap<String, bool>,
}

/// A zip file in the cluster's head, which Ray unpacks on a node and adds to `PYTHONPATH`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Package {
    pub(crate) uri: String,
    /// Why the program is not in it, if it is not.
    pub(crate) lacks_program: Option<String>,
}

impl Launch {
    pub(crate) fn of_this_program(
        sdk: &Installed,
        default_env: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let unreadable =
            |error| ErrorKind::Setup.because(format!("cannot read this program's file: {error}"));
        Ok(Self {
            program: env::current_exe().map_err(unreadable)?,
            build: own_build().map_err(unreadable)?,
            ray_version: sdk.version.clone(),
            home: sdk_loader::home()?,
            default_env: default_env.clone(),
            package: None,
            usable_nodes: BTreeMap::new(),
        })
    }

    /// What started this worker process.
    pub(crate) fn inherited() -> Option<Self> {
        serde_json::from_str(&env::var(VARIABLE).ok()?).ok()
    }

    pub(crate) fn has_program(&self) -> bool {
        !self.program.as_os_str().is_empty()
    }

    /// Whether the cluster runs Ray 2.`minor` or a later one.
    pub(crate) fn has_ray_since(&self, minor: u32) -> bool {
        let own = self.ray_version.strip_prefix("2.").and_then(|rest| rest.split('.').next());
        own.and_then(|own| own.parse::<u32>().ok()).is_none_or(|own| own >= minor)
    }

    /// The program's path inside the package.
    pub(crate) fn shipped_program(&self) -> PathBuf {
        let name = self.program.file_name().unwrap_or_default();
        PathBuf::from(format!("ray-ascend-{:016x}", self.build)).join(name)
    }

    /// The path of the bridge to Ray inside the package.
    pub(crate) fn shipped_bridge(&self) -> PathBuf {
        format!("ray-ascend-{:016x}-bridge.so", self.build).into()
    }

    /// Where Ray has unpacked the bridge for this worker process, as `launch.sh` found it.
    pub(crate) fn unpacked_bridge() -> Option<PathBuf> {
        env::var_os("RAY_ASCEND_SHIPPED_BRIDGE").map(Into::into)
    }

    /// Uses the driver's `RAY_ASCEND_HOME` if it exists here and this node sets none.
    pub(crate) fn share_home(&self) {
        const HOME: &str = "RAY_ASCEND_HOME";
        if env::var_os(HOME).is_none() && self.home.join("bridges").exists() {
            sdk_loader::set_variable(HOME, &self.home.to_string_lossy());
        }
    }

    pub(crate) fn is_own_build(&self) -> bool {
        own_build().is_ok_and(|build| build == self.build)
    }

    pub(crate) fn wrong_program(&self, fault: &str) -> Error {
        ErrorKind::WrongProgram.because(format!(
            "the actor's node {fault} {}. That file must not change while the job runs",
            self.program.display(),
        ))
    }

    /// Ray's `runtime_env` for a worker process that also gets the variables of `env`.
    pub(crate) fn runtime_env(&self, env: &BTreeMap<String, String>) -> Result<Value> {
        let mut runtime_env = json!({"env_vars": self.exec_variable(env)?});
        if let Some(package) = &self.package {
            runtime_env["py_modules"] = json!([package.uri]);
        }
        Ok(runtime_env)
    }

    /// The one variable that makes bash start this program.
    pub(crate) fn exec_variable(&self, env: &BTreeMap<String, String>) -> Result<Value> {
        let own = serde_json::to_string(self)
            .map_err(|error| ErrorKind::InvalidInput.because(error.to_string()))?;
        let own = BTreeMap::from([(VARIABLE.to_owned(), own)]);
        let code = include_str!("launch.sh").lines().filter(|line| !line.trim().starts_with('#'));
        let function = format!(
            "() {{\nra_program={}\nra_shipped={}\nra_bridge={}\nra_defaults=({})\nra_variables=({} {})\n{}\n}}",
            quoted(self.program.as_os_str().as_bytes()),
            quoted(self.shipped_program().as_os_str().as_bytes()),
            quoted(self.shipped_bridge().as_os_str().as_bytes()),
            assignments(&self.default_env)?,
            assignments(env)?,
            assignments(&own)?,
            code.collect::<Vec<_>>().join("\n"),
        );
        Ok(json!({EXEC_FUNCTION: function}))
    }
}

/// A `NAME=value` word of bash for each variable.
fn assignments(variables: &BTreeMap<String, String>) -> Result<String> {
    let assignment = |(name, value): (&String, &String)| {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            let problem = format!("variable {name:?} has a NUL, or a name with `=`");
            return Err(ErrorKind::InvalidInput.because(problem));
        }
        Ok(quoted(format!("{name}={value}").as_bytes()))
    };
    Ok(variables.iter().map(assignment).collect::<Result<Vec<_>>>()?.join(" "))
}

/// One word of bash that stays text. Ray expands `$NAME` even inside quotes, so `$` is escaped too.
fn quoted(text: &[u8]) -> String {
    let escaped = text.iter().map(|&byte| match byte {
        b' '..=b'~' if !b"$'\\".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    });
    format!("$'{}'", escaped.collect::<String>())
}

/// Tells builds apart by size and first pages, which hold the linker's build id.
fn own_build() -> io::Result<u64> {
    let file = File::open("/proc/self/exe")?;
    let mut hasher = DefaultHasher::new();
    file.metadata()?.len().hash(&mut hasher);
    let mut start = Vec::new();
    file.take(1 << 16).read_to_end(&mut start)?;
    start.hash(&mut hasher);
    Ok(hasher.finish())
}
