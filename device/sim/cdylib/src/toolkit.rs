//! Writes the folder.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use ascend_sim::export::SHARED_LIBRARY;

use crate::layout::{Layout, Library};

/// A simulated CANN installation, yet to be written.
#[derive(Debug, Clone)]
#[must_use]
pub struct Toolkit {
    layout: Layout,
    omitted: Vec<String>,
}

/// A folder that [`Toolkit::install`] has written.
#[derive(Debug, Clone)]
pub struct Installed {
    root: PathBuf,
}

impl Toolkit {
    /// A complete installation.
    pub fn new(layout: Layout) -> Self {
        Self { layout, omitted: Vec::new() }
    }

    /// Leaves out a function, such as `HcclBarrier`, or a library, such as `libhcomm.so`.
    ///
    /// The other libraries still load, as if the linker had dropped the dependency.
    pub fn without(mut self, function_or_library: impl Into<String>) -> Self {
        self.omitted.push(function_or_library.into());
        self
    }

    /// Writes the libraries to `root/lib64`. Needs a C compiler (`CC`, else `cc`) and no network.
    ///
    /// Several processes may install the same toolkit to one folder at once, even while it is in
    /// use.
    ///
    /// # Errors
    ///
    /// If an omitted name is unknown, `root` holds a real CANN, the compiler fails, or the program
    /// has been moved away from Cargo's target folder.
    pub fn install(&self, root: impl AsRef<Path>) -> io::Result<Installed> {
        let libraries = self.layout.libraries();
        let is_known = |name: &str| {
            libraries
                .iter()
                .any(|library| library.file == name || functions(library).any(|f| f == name))
        };
        if let Some(name) = self.omitted.iter().find(|name| !is_known(name)) {
            let text = format!("{name} is no function or library of the {:?} layout", self.layout);
            return Err(io::Error::new(ErrorKind::InvalidInput, text));
        }
        let installed = Installed { root: std::path::absolute(root)? };
        let folder = installed.libraries();
        let is_present = |file: &str| folder.join(file).exists();
        let all_files = || Layout::Split.libraries().into_iter().map(|library| library.file);
        if all_files().any(is_present) && !is_present(SHARED_LIBRARY) {
            let text = format!("{} holds a real CANN; choose an empty folder", folder.display());
            return Err(io::Error::new(ErrorKind::AlreadyExists, text));
        }

        // torch_npu checks that all of these exist.
        for name in ["lib64", "opp", "runtime", "compiler"] {
            fs::create_dir_all(installed.root.join(name))?;
        }
        let draft = tempfile::tempdir_in(&folder)?;
        fs::copy(built_simulator()?, draft.path().join(SHARED_LIBRARY))?;
        for library in libraries.iter().filter(|library| self.keeps(library.file)) {
            self.compile(library, draft.path())?;
        }
        for file in [SHARED_LIBRARY].into_iter().chain(all_files()) {
            if draft.path().join(file).exists() {
                fs::rename(draft.path().join(file), folder.join(file))?;
            } else if is_present(file) {
                fs::remove_file(folder.join(file))?;
            }
        }
        Ok(installed)
    }

    fn keeps(&self, name: &str) -> bool {
        !self.layout.lacks(name) && self.omitted.iter().all(|omitted| omitted != name)
    }

    fn compile(&self, library: &Library, folder: &Path) -> io::Result<()> {
        let mut source = include_str!("forward.c").to_owned();
        source.extend(
            functions(library).filter(|f| self.keeps(f)).map(|f| format!("FORWARD({f})\n")),
        );
        fs::write(folder.join("library.c"), source)?;
        let needs = library.needs.iter().filter(|file| self.keeps(file)).chain([&SHARED_LIBRARY]);
        let compiler = env::var_os("CC").unwrap_or_else(|| "cc".into());
        let output = Command::new(&compiler)
            .current_dir(folder)
            .args(["-shared", "-fPIC", "library.c", "-o", library.file, "-L."])
            .arg(format!("-Wl,-soname,{},-rpath,$ORIGIN,--no-as-needed,-z,nodelete", library.file))
            .args(needs.map(|file| format!("-l:{file}")))
            .output()
            .map_err(|error| {
                io::Error::other(format!(
                    "cannot run {compiler:?}: {error}; install a C compiler or set CC"
                ))
            })?;
        if !output.status.success() {
            let log = String::from_utf8_lossy(&output.stderr);
            return Err(io::Error::other(format!("cannot build {}: {log}", library.file)));
        }
        Ok(())
    }
}

fn functions(library: &Library) -> impl Iterator<Item = &'static str> {
    library.functions.iter().copied().flatten().map(|(name, _)| *name)
}

/// This crate's `cdylib`. Cargo leaves it in `deps`, and puts that on a test's loader path.
fn built_simulator() -> io::Result<PathBuf> {
    let program = env::current_exe()?;
    let beside = program.ancestors().skip(1).take(2).map(|folder| folder.join("deps"));
    let loader_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let is_ours = |file: &fs::DirEntry| {
        let name = file.file_name().to_string_lossy().into_owned();
        name.starts_with(concat!("lib", env!("CARGO_CRATE_NAME"))) && name.ends_with(".so")
    };
    let newest_in = |folder| {
        let files = fs::read_dir(folder).ok()?.flatten().filter(is_ours);
        Some(files.max_by_key(|file| file.metadata().and_then(|m| m.modified()).ok())?.path())
    };
    beside.chain(env::split_paths(&loader_path)).find_map(newest_in).ok_or_else(|| {
        let text =
            "the simulator's shared library is not beside this program; run it through Cargo";
        io::Error::new(ErrorKind::NotFound, text)
    })
}

impl Installed {
    /// The folder that plays CANN's root.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Its `lib64`.
    pub fn libraries(&self) -> PathBuf {
        self.root.join("lib64")
    }

    /// What CANN's `set_env.sh` would set: `ASCEND_HOME_PATH`, `ASCEND_OPP_PATH`, and
    /// `LD_LIBRARY_PATH` with the libraries in front.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let mut loader_path = self.libraries().into_os_string();
        if let Some(rest) = env::var_os("LD_LIBRARY_PATH").filter(|rest| !rest.is_empty()) {
            loader_path.push(":");
            loader_path.push(rest);
        }
        vec![
            ("ASCEND_HOME_PATH", self.root.clone().into()),
            ("LD_LIBRARY_PATH", loader_path),
            ("ASCEND_OPP_PATH", self.root.join("opp").into()),
        ]
    }
}
