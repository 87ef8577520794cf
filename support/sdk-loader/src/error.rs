use std::io;
use std::path::{Path, PathBuf};

/// The result of finding, installing, building or opening something native.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something native could not be had. Each message ends with what to do next.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages are the documentation")]
pub enum Error {
    #[error("there is no cache folder, since HOME is not set. Set RAY_ASCEND_HOME to a folder")]
    NoHome,

    #[error(
        "{sdk} is not installed. Looked in:\n  {}\nRun `ray-ascend setup`, or set {variable} \
         to its folder",
        looked.join("\n  ")
    )]
    NotInstalled { sdk: &'static str, variable: &'static str, looked: Vec<String> },

    #[error(
        "{sdk} {version} in {} is untested (tested: {}). Use a tested version, or set \
         RAY_ASCEND_ALLOW_UNTESTED=1 to try it",
        root.display(),
        tested.join(", ")
    )]
    Untested { sdk: &'static str, version: String, root: PathBuf, tested: &'static [&'static str] },

    #[error(
        "Python is needed to install {what}, but {cause}\nInstall Python 3.10 or later with its \
         venv module (Debian: `apt install python3-venv`), and put `python3` on PATH"
    )]
    NoPython { what: String, cause: String },

    #[error(
        "pip could not install {what}: {cause}\nCheck that pip reaches a package index, and that \
         the wheels exist for this Python and platform"
    )]
    Install { what: String, cause: String },

    #[error(
        "a C++ compiler is needed, but {cause}\nInstall one (Debian: `apt install g++`), or set \
         CXX to it"
    )]
    NoCompiler { cause: String },

    #[error(
        "the {bridge} bridge did not compile against {}: {cause}\nCheck that the compiler knows \
         C++17, and that the SDK is whole",
        root.display()
    )]
    Compile { bridge: &'static str, root: PathBuf, cause: String },

    #[error("cannot open {}: {cause}", path.display())]
    Open { path: PathBuf, cause: String },

    #[error(transparent)]
    MissingSymbol(#[from] MissingSymbol),

    #[error(
        "cannot write {}: {cause}. Set RAY_ASCEND_HOME to a writable folder with free space",
        path.display()
    )]
    Write { path: PathBuf, cause: io::Error },
}

impl Error {
    pub(crate) fn writing(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Write { path: path.to_owned(), cause }
    }
}

/// The name of a function that the loaded library does not have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the loaded library has no function `{0}`. Install a newer or complete version of it")]
pub struct MissingSymbol(pub &'static str);
