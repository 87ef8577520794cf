//! One installed copy, and building and running programs against it.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::{env, fs, thread};

use ascend_sim_cdylib::{Installed, Layout, Toolkit};
use tether::ReservedPort;
use yr_transport::Worker;

pub(crate) const STRICT: &str = "-Wall -Wextra -Wpedantic -Werror";
pub(crate) const SANITIZERS: &str = "-fsanitize=address,undefined -fno-sanitize-recover=all";

static SCRATCH: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("capi");
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    folder
});

/// It is moved after the install, which must do it no harm.
pub(crate) static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    output(installer().arg(scratch("first prefix")));
    fs::rename(scratch("first prefix"), scratch("prefix")).unwrap();
    if let Some(released) = released() {
        output(Command::new("cp").arg("-r").arg(released.join("include")).arg(scratch("prefix")));
    }
    scratch("prefix")
});

pub(crate) static CANN: LazyLock<Installed> =
    LazyLock::new(|| Toolkit::new(Layout::Split).install(scratch("cann")).unwrap());

pub(crate) fn installer() -> Command {
    Command::new(env!("CARGO_BIN_EXE_install-capi"))
}

/// The release's copy of this package, when `cargo xtask released` runs these tests. Its headers
/// and programs then take the place of today's.
fn released() -> Option<PathBuf> {
    env::var_os("RELEASED_CAPI").map(PathBuf::from)
}

pub(crate) fn package(path: &str) -> PathBuf {
    released().unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into()).join(path)
}

pub(crate) fn scratch(name: &str) -> PathBuf {
    SCRATCH.join(name)
}

/// The standard output of a command that must succeed.
#[track_caller]
pub(crate) fn output(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap();
    let [out, errors] =
        [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    assert!(output.status.success(), "{command:?} ended with {}:\n{out}{errors}", output.status);
    out
}

/// Builds one C or C++ file with sanitizers, and the flags that pkg-config gives.
pub(crate) fn compile(source: &str) -> PathBuf {
    let source = package(source);
    let program = SCRATCH.join(source.file_stem().unwrap());
    let is_c = source.extension().unwrap() == "c";
    let compiler = if is_c { "cc -std=c11" } else { "c++ -std=c++17" };
    let script = format!(
        r#"eval "set -- \"\$@\" $(pkg-config --cflags --libs ray-ascend)"
        {compiler} {STRICT} {SANITIZERS} "$@" -Wl,-rpath,"$0/lib" -pthread -ldl"#
    );
    let mut shell = Command::new("sh");
    shell.args(["-c", &script]).arg(&*PREFIX).arg(source).arg("-o").arg(&program);
    output(shell.env("PKG_CONFIG_PATH", PREFIX.join("lib/pkgconfig")));
    program
}

/// Builds targets of the examples' CMake project, and gives the folder that holds them.
pub(crate) fn cmake(name: &str, settings: &[OsString], targets: &[&str]) -> PathBuf {
    let mut configure = Command::new("cmake");
    configure.arg("-S").arg(package("examples")).arg("-B").arg(scratch(name)).args(settings);
    output(configure.env("CMAKE_PREFIX_PATH", &*PREFIX));
    output(Command::new("cmake").arg("--build").arg(scratch(name)).arg("--target").args(targets));
    scratch(name)
}

/// Runs a program on simulated NPUs, and fails if it breaks a rule of CANN.
#[track_caller]
pub(crate) fn simulate(command: &mut Command) -> String {
    let misuse = tempfile::NamedTempFile::new().unwrap();
    command.envs(CANN.variables()).env("RAY_ASCEND_SIM_LOG", misuse.path());
    let printed = output(command.env_remove("RAY_ASCEND_SIM"));
    assert_eq!(fs::read_to_string(misuse).unwrap(), "");
    printed
}

/// What two processes print, each with its rank as its device.
pub(crate) fn two_ranks(program: &Path) -> [String; 2] {
    let reserved = reserve_port();
    let port = reserved.number.to_string();
    let run = |rank: &str| {
        let mut command = Command::new(program);
        command.arg(rank).env("RANK", rank).env("WORLD_SIZE", "2");
        simulate(command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", &port))
    };
    thread::scope(|scope| {
        ["0", "1"].map(|rank| scope.spawn(move || run(rank))).map(|rank| rank.join().unwrap())
    })
}

/// A port that nobody else is given while the result lives.
pub(crate) fn reserve_port() -> ReservedPort {
    ReservedPort::new(Ipv4Addr::LOCALHOST.into()).unwrap()
}

pub(crate) fn client_of(worker: &Worker, program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env("YR_DS_WORKER_HOST", worker.address().ip().to_string());
    command.env("YR_DS_WORKER_PORT", worker.address().port().to_string());
    command
}
