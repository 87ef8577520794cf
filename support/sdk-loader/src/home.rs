use std::env;
use std::fs::{self, File};
use std::path::{self, Path, PathBuf};

use crate::{Error, Result};

/// The folder that holds installed SDKs and compiled bridges: `RAY_ASCEND_HOME`, or `ray-ascend`
/// in the user's cache folder. It may not exist yet.
pub fn home() -> Result<PathBuf> {
    let home = folder_in("RAY_ASCEND_HOME")
        .or_else(|| Some(folder_in("XDG_CACHE_HOME")?.join("ray-ascend")))
        .or_else(|| Some(env::home_dir()?.join(".cache/ray-ascend")));
    home.ok_or(Error::NoHome)
}

/// The folder that a variable names, made absolute because it is handed to other processes.
pub(crate) fn folder_in(variable: &str) -> Option<PathBuf> {
    path::absolute(env::var_os(variable)?).ok()
}

/// Waits for the sole right to create `path`. The kernel frees the lock if its holder dies.
pub(crate) fn lock_for(path: &Path) -> Result<File> {
    let mut lock = path.as_os_str().to_owned();
    lock.push(".lock");
    let take = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let file = File::create(&lock)?;
        file.lock()?;
        Ok(file)
    };
    take().map_err(Error::writing(path))
}
