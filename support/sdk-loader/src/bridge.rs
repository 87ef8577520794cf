use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use sha2::{Digest, Sha256};

use crate::home::{home, lock_for};
use crate::process::run;
use crate::{Error, Installed, Result, carried};

/// C++ source that gives an SDK a C interface, compiled against the installed SDK's own headers.
#[derive(Clone, Copy, Debug)]
pub struct Bridge {
    /// Its name in messages and file names.
    pub name: &'static str,
    /// Each file's name and text. Those that end in `.cc` are compiled.
    pub files: &'static [(&'static str, &'static str)],
    /// The headers' folder, below the SDK's root.
    pub include_dir: &'static str,
    /// The libraries' folder, below the SDK's root.
    pub lib_dir: &'static str,
    /// More compiler flags, such as `-D` and `-l`.
    pub flags: &'static [&'static str],
}

impl Bridge {
    /// The path of the shared library, which is compiled unless the cache or this program has it.
    /// Any number of processes may call this at once.
    pub fn build(&self, sdk: &Installed) -> Result<PathBuf> {
        let (library, sdk_libraries) = (self.path(sdk)?, sdk.root.join(self.lib_dir));
        if !library.exists() {
            let _lock = lock_for(&library)?;
            match carried::find(self.name, &sdk.version) {
                _ if library.exists() => (),
                Some(carried) => carried.unpack(&library, &sdk_libraries)?,
                None => self.compile(sdk, ARCH, &sdk_libraries, &library)?,
            }
        }
        Ok(library)
    }

    /// Whether [`build`](Self::build) can do without a compiler.
    pub fn is_compiled(&self, sdk: &Installed) -> bool {
        carried::find(self.name, &sdk.version).is_some()
            || self.path(sdk).is_ok_and(|path| path.exists())
    }

    /// Where the cache keeps this source, built for this SDK.
    pub fn path(&self, sdk: &Installed) -> Result<PathBuf> {
        let digest = Sha256::digest(format!("{self:?} {:?} {ARCH}", sdk.root));
        let stem = format!("lib{}-{}-{digest:.16x}", self.name, sdk.version);
        let folder = if carried::find(self.name, &sdk.version).is_some() { &*stem } else { "" };
        Ok(home()?.join("bridges").join(folder).join(format!("{stem}.so")))
    }

    /// Makes a `library` that a program can [carry](crate::carry), for this architecture's `sdk`.
    pub fn compile_to_carry(&self, sdk: &Installed, arch: &str, library: &Path) -> Result<()> {
        self.compile(sdk, arch, &Path::new("$ORIGIN").join(carried::SDK_LINK), library)
    }

    /// When it runs, it looks for the SDK's libraries in `rpath`.
    fn compile(&self, sdk: &Installed, arch: &str, rpath: &Path, library: &Path) -> Result<()> {
        version_of(compiler(arch)?)?;
        let cache = library.parent().unwrap_or(library);
        let scratch = tempfile::tempdir_in(cache).map_err(Error::writing(cache))?;
        let output = scratch.path().join("bridge.so");

        let mut command = compiler(arch)?;
        command.env("TMPDIR", scratch.path());
        command.args(["-std=c++17", "-shared", "-fPIC", "-o"]).arg(&output);
        command.arg("-isystem").arg(sdk.root.join(self.include_dir));
        for (name, text) in self.files {
            let file = scratch.path().join(name);
            fs::write(&file, text).map_err(Error::writing(&file))?;
            if name.ends_with(".cc") {
                command.arg(file);
            }
        }
        // DT_RPATH, unlike DT_RUNPATH, also serves the SDK's own dependencies.
        // `$ORIGIN` is for `Library::open_with_dependency`.
        // `-Xlinker` keeps a comma in the path from splitting it.
        command.arg("-Wl,--disable-new-dtags,-rpath,$ORIGIN");
        command.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(rpath);
        command.arg("-L").arg(sdk.root.join(self.lib_dir)).args(self.flags);

        let failed = |cause| Error::Compile { bridge: self.name, root: sdk.root.clone(), cause };
        run(command, &|_| ()).map_err(failed)?;
        fs::rename(&output, library).map_err(Error::writing(library))
    }
}

/// The first line of the C++ compiler's `--version`, which proves that it runs.
pub fn compiler_version() -> Result<String> {
    version_of(compiler(ARCH)?)
}

fn version_of(mut command: Command) -> Result<String> {
    command.arg("--version");
    let output = run(command, &|_| ()).map_err(|cause| Error::NoCompiler { cause })?;
    Ok(output.lines().next().unwrap_or_default().to_owned())
}

fn compiler(arch: &str) -> Result<Command> {
    let [host, target] = [ARCH, arch].map(|arch| format!("{arch}-unknown-linux-gnu"));
    let mut build = cc::Build::new();
    build.cpp(true).host(&host).target(&target).opt_level(1).debug(false).warnings(false);
    build.cargo_metadata(false).cargo_warnings(false).cargo_debug(false).cargo_output(false);
    let tool = build.emit_rerun_if_env_changed(false).try_get_compiler();
    Ok(tool.map_err(|error| Error::NoCompiler { cause: error.to_string() })?.to_command())
}
