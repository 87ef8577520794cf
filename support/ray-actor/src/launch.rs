//! The runtime environment that makes Ray's C++ worker become this program.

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

use crate::cluster::hex;
use crate::{Error, ErrorKind, Result};

/// Holds a worker's own [`Launch`], so that it can start others.
const VARIABLE: &str = "RAY_ASCEND_JOB";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Launch {
    program: PathBuf,
    build: u64,
    trampoline: PathBuf,
    /// Ray's worker insists on a library to load functions from, and this one is always there.
    pub(crate) search_path: PathBuf,
    default_env: BTreeMap<String, String>,
}

impl Launch {
    pub(crate) fn of_this_program(
        sdk: &Installed,
        default_env: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let unreadable =
            |error| ErrorKind::Setup.because(format!("cannot read this program's file: {error}"));
        let mut default_env = default_env.clone();
        let home = sdk_loader::home()?.to_string_lossy().into_owned();
        default_env.entry("RAY_ASCEND_HOME".to_owned()).or_insert(home);
        Ok(Self {
            program: env::current_exe().map_err(unreadable)?,
            build: own_build().map_err(unreadable)?,
            trampoline: ray_sys::TRAMPOLINE.build(sdk)?,
            search_path: sdk.root.join(ray_sys::SDK.marker),
            default_env,
        })
    }

    /// What started this worker.
    pub(crate) fn inherited() -> Option<Self> {
        serde_json::from_str(&env::var(VARIABLE).ok()?).ok()
    }

    pub(crate) fn check_own_build(&self) -> Result<()> {
        if own_build().is_ok_and(|build| build == self.build) {
            return Ok(());
        }
        Err(self.wrong_program("has another build of"))
    }

    pub(crate) fn wrong_program(&self, fault: &str) -> Error {
        ErrorKind::WrongProgram.because(format!(
            "the actor's node {fault} {}. Every node needs the driver's build of that program and \
             {} (from `ray-ascend setup`), at the same paths",
            self.program.display(),
            self.trampoline.display(),
        ))
    }

    /// Ray's `runtime_env`, in the format that `trampoline.cc` reads.
    pub(crate) fn runtime_env(&self, env: &BTreeMap<String, String>) -> Result<Value> {
        let invalid = |problem: String| ErrorKind::InvalidInput.because(problem);
        let own = serde_json::to_string(self).map_err(|error| invalid(error.to_string()))?;
        let own = BTreeMap::from([(VARIABLE.to_owned(), own)]);

        let mut launch = [self.program.as_os_str().as_bytes(), b"\0"].concat();
        for (mark, variables) in [('?', &self.default_env), ('!', env), ('!', &own)] {
            for (name, value) in variables {
                if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
                    return Err(invalid(format!(
                        "variable {name:?} has a NUL, or a name with `=`"
                    )));
                }
                launch.extend(format!("{mark}{name}={value}\0").bytes());
            }
        }
        // LD_PRELOAD splits at spaces, so the folder goes on the loader's path instead.
        let folder = self.trampoline.parent().unwrap_or(&self.trampoline).display();
        Ok(json!({"env_vars": {
            "LD_LIBRARY_PATH": format!("{folder}:${{LD_LIBRARY_PATH}}"),
            "LD_PRELOAD": self.trampoline.file_name().unwrap_or_default().to_string_lossy(),
            "RAY_ASCEND_LAUNCH": hex(&launch),
        }}))
    }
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
