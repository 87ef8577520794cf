//! Checks that each release's examples and manual still run, and that what it stored is unchanged.

mod c;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::jobs::Job;
use crate::shell::{self, cargo, files_in};
use crate::{python, real_model, test};

struct Release {
    commit: &'static str,
    capi: &'static str,
    has_python: bool,
    /// Each folder of golden files, then and now. Today's tests open every file in those.
    golden: &'static [(&'static str, &'static str)],
    /// The steps of `CHANGELOG.md` that its files need: a file, its text, and the replacement.
    upgrades: &'static [[&'static str; 3]],
}

const OBJECTS: (&str, &str) = ("yr-transport/tests/golden", "yr-transport/tests/golden");
const RELEASES: [Release; 2] = [
    Release {
        commit: "c350a9316454813050eacafe2c73acfa54687c4c",
        capi: "capi",
        has_python: false,
        golden: &[OBJECTS],
        upgrades: &[],
    },
    Release {
        commit: "707c09ee4ebb1b16231723fd521be40ea4bf37ff",
        capi: "frontends/capi",
        has_python: true,
        golden: &[OBJECTS, ("support/weights/tests/golden", "weights/tests/golden")],
        // A worker that holds slices names a version or a team.
        upgrades: &[["docs/from-python.md", "weights.pull()", "weights.pull(7)"]],
    },
];

/// Takes the place of a release's own workspace, so that its examples use today's crates.
const WORKSPACE: &str = r#"
[workspace]
resolver = "3"
members = ["examples"]
package.edition = "2024"

[workspace.dependencies]
anyhow = "1"
ray-ascend.path = "../../../ray-ascend"
sdk-loader.path = "../../../support/sdk-loader"
serde = { version = "1", features = ["derive"] }
serde_json = "1"
tokio = { version = "1", features = ["macros", "rt", "time"] }

[profile.dev]
debug = false
incremental = false
"#;

pub(crate) fn run() -> Result<()> {
    test::install()?;
    test::build()?;
    for release in RELEASES {
        release.check().with_context(|| format!("this breaks release {:.7}", release.commit))?;
    }
    Ok(())
}

impl Release {
    fn check(&self) -> Result<()> {
        let tree = self.unpack()?;
        for [file, old, new] in self.upgrades {
            let text = fs::read_to_string(tree.join(file))?;
            ensure!(text.contains(old), "{file} has no {old:?} to upgrade");
            fs::write(tree.join(file), text.replace(old, new))?;
        }
        for (then, now) in self.golden {
            compare_golden_files(&tree.join(then), Path::new(now))?;
        }
        run_rust(&tree)?;
        c::check(&tree.join(self.capi))?;
        if self.has_python {
            let mut manual = python::python(&python::unoptimized()?)?;
            manual.arg("frontends/python/tests/run_manual.py").arg(&tree);
            manual.env("TESTS_BUILT", shell::target()?.join("debug"));
            Job::new("a release's Python manual", manual).run()?;
            real_model::python_example(&tree)?;
        }
        Ok(())
    }

    /// A fresh folder with its files, from Git's history.
    fn unpack(&self) -> Result<PathBuf> {
        let commit = self.commit;
        let git = |words: &str| {
            let mut git = Command::new("git");
            git.args(words.split(' '));
            git
        };
        if !shell::succeeds(&mut git(&format!("cat-file -e {commit}"))) {
            shell::run(&mut git("fetch --quiet --unshallow"))
                .context("use a clone with history")?;
        }
        let folder = shell::workspace().canonicalize()?.join("target/released").join(commit);
        let archive = folder.with_extension("tar");
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir_all(&folder)?;
        shell::run(git(&format!("archive {commit} --output")).arg(&archive))?;
        shell::run(Command::new("tar").arg("-xmf").arg(archive).current_dir(&folder))?;
        Ok(folder)
    }
}

fn compare_golden_files(released: &Path, today: &Path) -> Result<()> {
    for file in files_in(released)? {
        let today = today.join(file.strip_prefix(released)?);
        ensure!(
            fs::read(&today).ok() == Some(fs::read(&file)?),
            "{} was changed or removed. Restore it, and give a new format a new file",
            today.display()
        );
    }
    Ok(())
}

/// The package `examples` runs the examples, and the code in the manual.
fn run_rust(tree: &Path) -> Result<()> {
    fs::write(tree.join("Cargo.toml"), WORKSPACE)?;
    fs::copy("Cargo.lock", tree.join("Cargo.lock"))?;
    let test = |words: &str| {
        let mut test = cargo(&format!("test --offline --target-dir ../build {words}"));
        test.current_dir(tree).env("RUST_TEST_THREADS", test::threads());
        test
    };
    shell::run_yielding(&mut test("--no-run"))?;
    Job::new("a release's Rust examples", test("--no-fail-fast")).run()
}
