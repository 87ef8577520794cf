//! Installs the C and C++ API under a prefix.

use std::env;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

const SONAME: &str = "libray_ascend.so.1";

/// Each finds the others by relative paths, so the prefix may be moved.
const TEXT_FILES: &[(&str, &str)] = &[
    ("include/ray_ascend.h", include_str!("../include/ray_ascend.h")),
    ("include/ray_ascend.hpp", include_str!("../include/ray_ascend.hpp")),
    ("lib/pkgconfig/ray-ascend.pc", include_str!("ray-ascend.pc")),
    ("lib/cmake/ray-ascend/ray-ascend-config.cmake", include_str!("ray-ascend-config.cmake")),
    (
        "lib/cmake/ray-ascend/ray-ascend-config-version.cmake",
        include_str!("ray-ascend-config-version.cmake"),
    ),
];

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let prefix = match &arguments[..] {
        [prefix] if !matches!(prefix.as_encoded_bytes(), [] | [b'-', ..]) => Path::new(prefix),
        _ => {
            eprintln!("usage: cargo run --release -p ray-ascend-capi -- PREFIX");
            return ExitCode::from(2);
        }
    };
    if let Err(error) = install(prefix) {
        eprintln!("error: cannot install under {}: {error:#}", prefix.display());
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn install(prefix: &Path) -> Result<()> {
    let (shared, archive) = (built("so")?, built("a")?);
    let lib = prefix.join("lib");
    place(&lib.join("libray_ascend.a"), |draft| hide_foreign_symbols(&archive, draft))?;
    place(&lib.join(SONAME), |draft| Ok(fs::copy(&shared, draft).map(drop)?))?;
    place(&lib.join("libray_ascend.so"), |draft| Ok(symlink(SONAME, draft)?))?;
    for (path, text) in TEXT_FILES {
        place(&prefix.join(path), |draft| {
            fs::write(draft, text.replace("@VERSION@", env!("CARGO_PKG_VERSION")))?;
            Ok(fs::set_permissions(draft, Permissions::from_mode(0o644))?)
        })?;
    }
    Ok(())
}

/// One of this package's libraries, which Cargo builds before this program.
fn built(extension: &str) -> Result<PathBuf> {
    let library =
        env::current_exe()?.with_file_name("deps/libray_ascend_capi").with_extension(extension);
    ensure!(library.exists(), "{} is missing; run this program through Cargo", library.display());
    Ok(library)
}

/// Replaces a file by renaming, so that a running program keeps the library that it has mapped.
fn place(path: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    let scratch = fs::create_dir_all(folder).and_then(|()| tempfile::tempdir_in(folder));
    let scratch = scratch.context("choose a prefix that you can write to")?;
    let draft = scratch.path().join("draft");
    write(&draft)?;
    fs::rename(draft, path).with_context(|| format!("cannot replace {}", path.display()))?;
    eprintln!("Installed {}", path.display());
    Ok(())
}

/// Rust's archive exports its whole runtime, which would clash with any other Rust library's. So
/// this joins what our functions need into one object, in which nothing else is global.
fn hide_foreign_symbols(archive: &Path, output: &Path) -> Result<()> {
    let object = output.with_file_name("ray_ascend.o");
    let header = TEXT_FILES[0].1;
    let heads = header.split('(').filter_map(|head| head.rsplit([' ', '*', '\n']).next());
    let functions = heads.filter(|name| name.starts_with("ray_ascend_"));

    let mut link = Command::new("ld");
    link.args(["--relocatable", "--force-group-allocation", "--strip-debug"]);
    link.args(functions.map(|name| format!("--require-defined={name}")));
    run(link.arg(archive).arg("-o").arg(&object))?;

    let mut hide = Command::new("objcopy");
    hide.args(["--wildcard", "--keep-global-symbol=ray_ascend_*", "--remove-section=.llvm[bc]*"]);
    run(hide.arg(&object))?;
    run(Command::new("ar").arg("crsD").arg(output).arg(object))
}

fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let output =
        command.output().with_context(|| format!("cannot run {program}; install binutils"))?;
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(())
}
