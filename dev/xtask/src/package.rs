//! Uses the last commit as people do from outside the checkout.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::jobs::Job;
use crate::shell::{self, run_yielding};
use crate::{test, wheels};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A folder with a clone, and with all that is built from it.
struct Outside(tempfile::TempDir);

pub(crate) fn run() -> Result<()> {
    test::install()?;
    let outside = Outside::new()?;
    let crates = outside.published_crates()?;
    outside.package_and_document(&crates)?;
    outside.compile_each_half_alone()?;
    outside.run_the_readme()?;
    outside.install_from_packages(&crates)?;
    let environments = outside.install_with_pip()?;

    fs::remove_dir_all(outside.0.path().join("sources"))?;
    outside.run_the_demo()?;
    environments.iter().try_for_each(|one| wheels::use_installed(one))
}

impl Outside {
    fn new() -> Result<Self> {
        let outside = Self(tempfile::tempdir()?);
        let clone = outside.0.path().join("sources/clone");
        shell::run(Command::new("git").args(["clone", "--quiet", "."]).arg(clone))?;
        Ok(outside)
    }

    /// Runs in a folder of `sources`, on a machine that seems to have no SDK.
    fn cargo(&self, folder: &str, words: &str) -> Command {
        let (sources, mut cargo) = (self.0.path().join("sources"), shell::cargo(words));
        cargo.current_dir(sources.join(folder)).env("CARGO_TARGET_DIR", sources.join("target"));
        cargo.env("RAY_ASCEND_HOME", sources.join("no-home"));
        cargo.env("CARGO_PROFILE_DEV_DEBUG", "false").env("CARGO_INCREMENTAL", "0");
        cargo
    }

    fn url(&self) -> String {
        format!("file://{}/sources/clone", self.0.path().display())
    }

    fn published_crates(&self) -> Result<Vec<String>> {
        let text =
            shell::output(&mut self.cargo("clone", "metadata --no-deps --format-version 1"))?;
        let metadata: Value = serde_json::from_str(&text)?;
        let packages = metadata["packages"].as_array().into_iter().flatten();
        let published = packages.filter(|package| package["publish"].is_null()).map(|package| {
            let name = package["name"].as_str().context("a package has no name")?;
            for key in ["description", "documentation", "license", "readme", "rust_version"] {
                ensure!(package[key].is_string(), "the manifest of {name} has no {key}");
            }
            Ok(name.to_owned())
        });
        published.collect()
    }

    fn package_and_document(&self, crates: &[String]) -> Result<()> {
        let selection = || crates.iter().flat_map(|name| ["--package", name]);
        // `install_from_packages` compiles the archives, in less time than verifying would.
        shell::run(self.cargo("clone", "package --quiet --locked --no-verify").args(selection()))?;
        let mut doc = self.cargo("clone", "doc --quiet --no-deps --all-features");
        run_yielding(doc.args(selection()).env("RUSTDOCFLAGS", "-D warnings"))
    }

    fn compile_each_half_alone(&self) -> Result<()> {
        for (feature, others) in [("hccl", "yr-"), ("yr", "hccl")] {
            let half = format!("--package ray-ascend --no-default-features --features {feature}");
            run_yielding(
                &mut self.cargo("clone", &format!("clippy --quiet {half} -- -D warnings")),
            )?;
            let tree = format!("tree {half} --edges no-dev --prefix none");
            let unwanted = [others, "ray-actor", "ray-sys", "ascend-sim", "bindgen"];
            for name in shell::output(&mut self.cargo("clone", &tree))?.lines() {
                let is_unwanted = unwanted.iter().any(|start| name.starts_with(start));
                ensure!(!is_unwanted, "the feature `{feature}` alone compiles {name}");
            }
        }
        Ok(())
    }

    fn run_the_readme(&self) -> Result<()> {
        let sources = self.0.path().join("sources");
        let readme = fs::read_to_string(sources.join("clone/README.md"))?;
        let example = readme.split("```").find_map(|block| block.strip_prefix("rust,no_run\n"));
        shell::run(&mut self.cargo(".", "new --quiet --vcs none user"))?;
        fs::write(sources.join("user/src/main.rs"), example.context("the README has no example")?)?;
        let mut add = self.cargo("user", "add --quiet ray-ascend --features sim --git");
        shell::run(add.arg(self.url()))?;
        shell::run(&mut self.cargo("user", "add --quiet anyhow"))?;
        run_yielding(&mut self.cargo("user", "build --quiet"))?;

        // The example asserts its own sums.
        let mut user = Command::new(sources.join("target/debug/user"));
        user.env("RAY_ASCEND_SIM", "2");
        Job::new("the README's example", user).run()
    }

    /// Checks each archive alone, and installs the program. They stand in for the registry.
    fn install_from_packages(&self, crates: &[String]) -> Result<()> {
        let (sources, mut patches) = (self.0.path().join("sources"), Vec::new());
        for name in crates {
            let archive = format!("target/package/{name}-{VERSION}.crate");
            shell::run(Command::new("tar").args(["-xzf", &archive]).current_dir(&sources))?;
            let folder = sources.join(format!("{name}-{VERSION}"));
            ensure!(folder.join("LICENSE").is_file(), "{archive} has no LICENSE");
            patches.push(format!("{name}.path = {folder:?}"));
        }
        let members = Vec::from_iter(crates.iter().map(|name| format!("{name}-{VERSION}")));
        let patches = patches.join("\n");
        let manifest = format!(
            "[workspace]\nresolver = '3'\nmembers = {members:?}\n[patch.crates-io]\n{patches}"
        );
        fs::write(sources.join("Cargo.toml"), manifest)?;
        fs::copy(sources.join("clone/Cargo.lock"), sources.join("Cargo.lock"))?;
        for name in crates {
            run_yielding(&mut self.cargo(".", &format!("check --quiet --package {name}")))?;
        }
        let mut install = self.cargo(".", "install --quiet --debug --root");
        install.arg(self.0.path().join("cargo")).arg("--path");
        run_yielding(install.arg(format!("ray-ascend-cli-{VERSION}")))
    }

    /// Gives two environments: one with the package from a git URL, and one from a wheel.
    fn install_with_pip(&self) -> Result<[PathBuf; 2]> {
        let like = self.cargo("clone", "");
        let datasystem = format!("openyuanrong-datasystem=={}", yr_datasystem_sys::SDK.pinned);
        let install = |name: &str, package: String| {
            let environment = self.0.path().join(name);
            shell::run(Command::new("python3").args(["-m", "venv"]).arg(&environment))?;
            let mut pip = Command::new(environment.join("bin/pip"));
            pip.args(["install", "--quiet", "--no-cache-dir", &package, &datasystem]);
            pip.envs(like.get_envs().filter_map(|(name, value)| Some((name, value?))));
            run_yielding(pip.env("MATURIN_PEP517_ARGS", "--profile dev")).map(|()| environment)
        };
        // In this order the wheel reuses the first build, since its files are the older.
        let from_git = install("from-git", format!("git+{}", self.url()))?;
        let wheel = wheels::build(&like, "dev", self.0.path())?;
        Ok([from_git, install("from-wheel", wheel.display().to_string())?])
    }

    /// It fails if a byte differs.
    fn run_the_demo(&self) -> Result<()> {
        let mut demo = Command::new(self.0.path().join("cargo/bin/ray-ascend"));
        demo.arg("demo").current_dir("/");
        Job::new("the installed demo", demo).run()
    }
}
