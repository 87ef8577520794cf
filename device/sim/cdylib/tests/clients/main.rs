//! Clients that know nothing of the simulator, run on a simulated CANN folder.

mod datasystem;
mod folder;

use std::path::{Path, PathBuf};
use std::process::Command;

use ascend_sim_cdylib::{Installed, Layout, Toolkit};
use sdk_loader::PythonEnv;
use tempfile::TempDir;

const LAYOUTS: [Layout; 2] = [Layout::Classic, Layout::Split];
const NOT_INSTALLED: &str = "not installed: `cargo xtask test` installs it";

/// A simulated CANN in a scratch folder, whose clients log their misuse there.
struct Bench {
    folder: TempDir,
    cann: Installed,
}

impl Bench {
    fn new(toolkit: Toolkit) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let cann = toolkit.install(folder.path().join("cann")).unwrap();
        Self { folder, cann }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new("timeout");
        command.args(["-s", "KILL", "240"]).arg(program.as_ref()).envs(self.cann.variables());
        command.env("RAY_ASCEND_SIM", "2").env("RAY_ASCEND_SIM_LOG", self.path("misuse"));
        command.env_remove("ASCEND_RT_VISIBLE_DEVICES").current_dir(self.folder.path());
        command
    }

    /// A command that compiles a source of this folder to `client`, against the vendor's headers.
    /// Those are valid only as C++.
    fn compiler(&self, source: &str) -> Command {
        let torch_npu = PythonEnv::find("torch-npu").expect(NOT_INSTALLED);
        let headers = torch_npu.package("torch_npu/include").unwrap();
        let mut compiler = self.command("c++");
        compiler.args(["-std=c++17", "-o", "client", "-x", "c++"]).arg(beside(source));
        for folder in ["", "third_party/acl/inc", "third_party/hccl/inc"] {
            compiler.arg("-isystem").arg(headers.join(folder));
        }
        compiler.arg("-L").arg(self.cann.libraries());
        compiler
    }

    fn misuse(&self) -> String {
        std::fs::read_to_string(self.path("misuse")).unwrap_or_default()
    }
}

fn beside(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/clients").join(file)
}

/// Gives the sorted lines of the standard output.
#[track_caller]
fn run(command: &mut Command) -> Vec<String> {
    let output = command.output().unwrap();
    let [text, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}: {}\n{text}{errors}", output.status);
    let mut lines: Vec<_> = text.lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

#[test]
fn a_c_program_runs_against_the_vendors_headers() {
    let libraries = [&["-lascendcl", "-lhccl"][..], &["-lacl_rt", "-lhccl", "-lhcomm"]];
    for (layout, libraries) in LAYOUTS.into_iter().zip(libraries) {
        let bench = Bench::new(Toolkit::new(layout));
        run(bench.compiler("two_ranks.c").args(libraries));
        assert_eq!(
            run(&mut bench.command(bench.path("client"))),
            [
                "rank 0 of pair took 32 MiB: sum 11 22, swapped 10 20, lone receive 507048",
                "rank 1 of pair took 32 MiB: sum 11 22, swapped 1 2, lone receive 507048",
            ]
        );
        assert_eq!(bench.misuse(), "");
    }
}

#[test]
fn pyhccl_runs_unmodified() {
    let python = PythonEnv::find("pyhccl").expect(NOT_INSTALLED).program("python");
    for layout in LAYOUTS {
        let bench = Bench::new(Toolkit::new(layout));
        assert_eq!(
            run(bench.command(&python).arg(beside("two_ranks.py"))),
            [
                "rank 0 of 2: sum [11, 22], gathered [1, 2, 10, 20], broadcast [10, 20]",
                "rank 1 of 2: sum [11, 22], gathered [1, 2, 10, 20], broadcast [10, 20]",
            ]
        );
        assert_eq!(bench.misuse(), "");
    }
}
