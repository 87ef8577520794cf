//! Finding CANN's libraries.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, mem};

use sdk_loader::{Library, Symbol};

/// ACL's library in CANN 8.2, which later versions keep for now, and its successor.
const ACL_LIBRARIES: [&str; 2] = ["libascendcl.so", "libacl_rt.so"];
/// The library of `aclnnCast` in CANN 8.5 and later, and the one of all operators that it replaces.
/// A process must not use both.
const OPERATOR_LIBRARIES: [&str; 2] = ["libopapi_math.so", "libopapi.so"];
const ROOT_VARIABLES: [&str; 2] = ["ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"];
/// The roots of CANN 8.5 and later, and of 8.2, inside an `Ascend` folder.
const DEFAULT_ROOTS: [&str; 2] = ["cann", "ascend-toolkit/latest"];
/// As a folder, this leaves a bare name, which the loader searches for.
const LOADER_PATH: &str = "";

/// Why CANN could not be loaded.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// It is in none of the usual places.
    #[error(
        "CANN was not found. Looked for:\n  {}\nInstall CANN and run `source <CANN>/set_env.sh`, or \
         set RAY_ASCEND_SIM to a number of devices to use the simulator",
        .0.join("\n  ")
    )]
    NotFound(Vec<String>),
    /// A library is there, but the loader refuses it.
    #[error(
        "CANN did not load: {0}. Run `source <CANN>/set_env.sh`, and check that the driver's \
         libraries are on LD_LIBRARY_PATH"
    )]
    Broken(String),
    /// The simulator is asked for, but is not in this build.
    #[error(
        "RAY_ASCEND_SIM is set, but this program was built without the simulator. Build it with \
         the `sim` feature, or unset the variable to use real NPUs"
    )]
    NoSimulator,
}

/// Some of CANN's libraries, open for good, or the simulator in their place.
#[derive(Debug)]
pub struct Libraries(Source);

#[derive(Debug)]
enum Source {
    Files(Vec<Library>),
    #[cfg(feature = "sim")]
    Simulator,
}

impl Libraries {
    /// Opens ACL, from the place that [`Cann::get`](crate::Cann::get) describes.
    pub(crate) fn open_acl() -> Result<Self, LoadError> {
        match env::var_os("RAY_ASCEND_SIM").is_some_and(|devices| !devices.is_empty()) {
            #[cfg(feature = "sim")]
            true => Ok(Self(Source::Simulator)),
            #[cfg(not(feature = "sim"))]
            true => Err(LoadError::NoSimulator),
            false => Ok(Self(Source::Files(vec![find_acl()?]))),
        }
    }

    /// Opens the HCCL that belongs with this ACL.
    pub fn open_hccl(&self) -> Result<Self, LoadError> {
        #[cfg(feature = "sim")]
        if let Source::Simulator = self.0 {
            return Ok(Self(Source::Simulator));
        }
        let hccl = self.open_beside(&["libhccl.so"])?;
        // From CANN 8.5 on, communicators are made in libhcomm and used in libhccl.
        match self.open_beside(&["libhcomm.so"]) {
            Err(LoadError::NotFound(_)) => Ok(Self(Source::Files(vec![hccl]))),
            hcomm => Ok(Self(Source::Files(vec![hccl, hcomm?]))),
        }
    }

    /// Opens the operators that belong with this ACL, and the library of their arguments.
    pub(crate) fn open_operators(&self) -> Result<Self, LoadError> {
        #[cfg(feature = "sim")]
        if let Source::Simulator = self.0 {
            return Ok(Self(Source::Simulator));
        }
        let arguments = self.open_beside(&["libnnopbase.so"])?;
        Ok(Self(Source::Files(vec![arguments, self.open_beside(&OPERATOR_LIBRARIES)?])))
    }

    /// One of these libraries: one that is loaded, else one in ACL's folder or on the loader's path.
    fn open_beside(&self, names: &[&str]) -> Result<Library, LoadError> {
        open_first(names, [self.folder().unwrap_or_default(), LOADER_PATH.into()])
    }

    /// Looks a function up in these libraries and their dependencies.
    pub fn symbol(&self, name: &CStr) -> Option<Symbol> {
        match &self.0 {
            Source::Files(libraries) => libraries.iter().find_map(|library| library.symbol(name)),
            #[cfg(feature = "sim")]
            Source::Simulator => ascend_sim::symbol(name),
        }
    }

    /// Whether this is the simulator, asked for or loaded from a folder as if it were CANN.
    pub fn is_simulated(&self) -> bool {
        match self.0 {
            Source::Files(_) => self.symbol(c"ascendSimControl").is_some(),
            #[cfg(feature = "sim")]
            Source::Simulator => true,
        }
    }

    /// Whether other native code in the process, such as the datasystem's device plugin, reaches
    /// the same devices. Only the simulator that is linked into the program is out of its reach.
    pub fn is_shared(&self) -> bool {
        match self.0 {
            Source::Files(_) => true,
            #[cfg(feature = "sim")]
            Source::Simulator => ascend_sim::is_shared(),
        }
    }

    /// The folder that ACL was loaded from.
    pub fn folder(&self) -> Option<PathBuf> {
        let function = self.symbol(c"aclInit")?;
        // SAFETY: zeros are a valid `Dl_info`, whose file name `dladdr` sets to a lasting C string.
        let file = unsafe {
            let mut info: libc::Dl_info = mem::zeroed();
            let found =
                libc::dladdr(function.as_ptr(), &mut info) != 0 && !info.dli_fname.is_null();
            found.then(|| CStr::from_ptr(info.dli_fname))?
        };
        Path::new(OsStr::from_bytes(file.to_bytes())).parent().map(Path::to_owned)
    }
}

fn find_acl() -> Result<Library, LoadError> {
    let named = ROOT_VARIABLES.into_iter().filter_map(env::var_os).filter(|root| !root.is_empty());
    let prefixes = [Some(PathBuf::from("/usr/local")), env::home_dir()].into_iter().flatten();
    let defaults =
        prefixes.flat_map(|prefix| DEFAULT_ROOTS.map(|root| prefix.join("Ascend").join(root)));
    let folders = (named.map(|root| Path::new(&root).join("lib64")))
        .chain([LOADER_PATH.into()])
        .chain(defaults.map(|root| root.join("lib64")));
    open_first(&ACL_LIBRARIES, folders)
}

/// One of `names` that is loaded, or else the first that exists in one of `folders`. A library that
/// exists but does not load is an error, because going on could pick another version.
fn open_first(
    names: &[&str],
    folders: impl IntoIterator<Item = PathBuf>,
) -> Result<Library, LoadError> {
    if let Some(library) = names.iter().find_map(Library::loaded) {
        return Ok(library);
    }
    let mut looked = Vec::new();
    for path in folders.into_iter().flat_map(|at| names.iter().map(move |name| at.join(name))) {
        let is_bare_name = path.parent() == Some(Path::new(LOADER_PATH));
        if !is_bare_name && !path.exists() {
            looked.push(path.display().to_string());
            continue;
        }
        // SAFETY: CANN's initialisers are sound to run at any time.
        match unsafe { Library::open(&path) } {
            Ok(library) => return Ok(library),
            // The loader's text starts with the name of the file that it could not find.
            Err(sdk_loader::Error::Open { cause, .. })
                if is_bare_name && cause.starts_with(&format!("{}: ", path.display())) =>
            {
                looked.push(format!("{} on the loader's path", path.display()));
            }
            Err(error) => return Err(LoadError::Broken(error.to_string())),
        }
    }
    Err(LoadError::NotFound(looked))
}
