//! The command line that Ray wrote for its own C++ worker, which `launch.sh` passes on to us.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

pub(super) struct Flags {
    default_worker: PathBuf,
    pub(super) all: Vec<String>,
}

impl Flags {
    /// `None` unless this process was started in that worker's place.
    pub(super) fn of_this_process() -> Option<Self> {
        let mut words = env::args_os().skip(1);
        let default_worker = PathBuf::from(words.next()?);
        let is_worker = default_worker.ends_with("cpp/default_worker");
        is_worker
            .then(|| Self { default_worker, all: words.flat_map(OsString::into_string).collect() })
    }

    /// The package folder of this node's Ray.
    pub(super) fn ray_folder(&self) -> Option<&Path> {
        self.default_worker.ancestors().nth(2)
    }

    /// Whether a node's inspection only wants to see that the program starts.
    pub(super) fn is_trial(&self) -> bool {
        self.all == ["--trial"]
    }

    /// The value of the flag that starts with `prefix`.
    pub(super) fn get(&self, prefix: &str) -> &str {
        self.all.iter().find_map(|flag| flag.strip_prefix(prefix)).unwrap_or_default()
    }
}
