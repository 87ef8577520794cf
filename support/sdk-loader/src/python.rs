use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use crate::home::{home, lock_for};
use crate::process::run;
use crate::{Error, Progress, Result};

/// Written last, with the requirements in it, so that an interrupted install is never used.
const RECEIPT: &str = "installed.txt";

/// What is taken from the wheels of a [`PythonEnv`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wheels {
    /// Python packages that are run, with their dependencies.
    Runnable,
    /// Only the native files, from the wheels for this Python version whatever the machine has.
    UnpackedFor(&'static str),
}

/// A virtual environment of pinned wheels under [`home`].
#[derive(Clone, Debug)]
pub struct PythonEnv {
    folder: PathBuf,
}

impl PythonEnv {
    /// The environment of this name, if it was installed whole.
    pub fn find(name: &str) -> Option<Self> {
        let folder = Self::folder_of(name).ok()?;
        folder.join(RECEIPT).exists().then_some(Self { folder })
    }

    /// Installs `requirements`, which are arguments of `pip install`, unless they are there already.
    pub fn install(
        name: &str,
        requirements: &[&str],
        wheels: Wheels,
        progress: Progress,
    ) -> Result<Self> {
        let env = Self { folder: Self::folder_of(name)? };
        let what = requirements.join(" ");
        let receipt = env.folder.join(RECEIPT);
        let is_installed = || fs::read_to_string(&receipt).is_ok_and(|text| text == what);
        if is_installed() {
            return Ok(env);
        }
        let _lock = lock_for(&env.folder)?;
        if is_installed() {
            return Ok(env);
        }

        progress(&format!("Installing {what} into {}", env.folder.display()));
        let mut venv = Command::new("python3");
        venv.args(["-m", "venv", "--clear"]).arg(&env.folder);
        run(venv, &|_| ()).map_err(|cause| Error::NoPython { what: what.clone(), cause })?;

        let mut pip = Command::new(env.program("python"));
        pip.args(["-m", "pip", "install", "--no-input", "--disable-pip-version-check"]);
        pip.args(["--only-binary=:all:", "--progress-bar=off"]).args(requirements);
        // What an interrupted pip leaves behind goes with the next attempt's `--clear`.
        pip.env("TMPDIR", &env.folder).env_remove("PYTHONPATH");
        if let Wheels::UnpackedFor(python) = wheels {
            pip.args(["--no-deps", "--no-compile", "--python-version", python, "--target"]);
            pip.arg(env.folder.join("lib/unpacked/site-packages"));
        }
        run(pip, progress).map_err(|cause| Error::Install { what: what.clone(), cause })?;
        fs::write(&receipt, what).map_err(Error::writing(&receipt))?;
        Ok(env)
    }

    /// A program of this environment, such as `python`.
    pub fn program(&self, name: &str) -> PathBuf {
        self.folder.join("bin").join(name)
    }

    /// The installed file or folder at `path` below `site-packages`.
    pub fn package(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        let libs = fs::read_dir(self.folder.join("lib")).ok()?.flatten();
        libs.map(|lib| lib.path().join("site-packages").join(&path)).find(|path| path.exists())
    }

    pub(crate) fn folder_of(name: &str) -> Result<PathBuf> {
        Ok(home()?.join("sdk").join(name))
    }
}

static SEARCH_PATH: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// For a process that is Python itself: says where it imports from, before any SDK is looked for.
pub fn set_active_search_path(folders: Vec<PathBuf>) {
    SEARCH_PATH.get_or_init(|| folders.into_iter().filter(|one| one.is_absolute()).collect());
}

/// Where this process imports from if it is Python, and otherwise the `python3` on `PATH`, if any.
pub fn active_search_path() -> &'static [PathBuf] {
    SEARCH_PATH.get_or_init(|| {
        let mut python = Command::new("python3");
        python.args(["-c", "import sys; print(*sys.path, sep=':')"]);
        let output = run(python, &|_| ()).unwrap_or_default();
        let folders = std::env::split_paths(output.lines().last().unwrap_or_default());
        folders.filter(|folder| folder.is_absolute()).collect()
    })
}
