//! Rust programs of the release.

mod names;
mod spelling;
mod uses;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustdoc_types::{Crate, FORMAT_VERSION};

use crate::shell::{self, cargo, isolated};

/// The crates that promise an API. An item is called by its path in the first one that has it.
const CRATES: [&str; 7] = [
    "ascend-tensor",
    "hccl",
    "yr-transport",
    "ray-actor",
    "ray-ascend",
    "ascend-sim",
    "ascend-sim-cdylib",
];

/// Takes the place of the release's own workspace, so that its examples use today's crates.
const WORKSPACE: &str = r#"
[workspace]
resolver = "3"
members = ["examples"]
package.edition = "2024"

[workspace.dependencies]
anyhow = "1"
ray-ascend.path = "../../../ray-ascend"
sdk-loader.path = "../../../support/sdk-loader"
serde_json = "1"

[profile.dev]
debug = false
incremental = false
"#;

pub(super) fn check_api() -> Result<()> {
    shell::run(&mut cargo("check --package released")).context("the Rust API has changed")
}

pub(super) fn run_examples(release: &Path) -> Result<()> {
    fs::write(release.join("Cargo.toml"), WORKSPACE)?;
    fs::copy("Cargo.lock", release.join("Cargo.lock"))?;
    let mut test = cargo("test --offline --no-fail-fast --target-dir ../examples");
    test.env("RAY_ASCEND_HOME", sdk_loader::home()?);
    shell::run(isolated(test).current_dir(release)).context("the released Rust examples fail")
}

pub(super) fn record_api(release: &Path) -> Result<()> {
    let mut doc = cargo("doc --locked --no-deps --lib --all-features --target-dir ../build");
    doc.args(CRATES.iter().flat_map(|name| ["--package", name])).current_dir(release);
    // Rustdoc's JSON is unstable. That is why its result is committed, and no check reads it.
    doc.env("RUSTC_BOOTSTRAP", "1").env("RUSTDOCFLAGS", "-Zunstable-options --output-format=json");
    shell::run(&mut doc)?;

    let read = |name: &&str| -> Result<Crate> {
        let file = release.join(format!("../build/doc/{}.json", name.replace('-', "_")));
        let json: serde_json::Value = serde_json::from_slice(&fs::read(file)?)?;
        let format = &json["format_version"];
        ensure!(*format == FORMAT_VERSION, "this Rust needs rustdoc-types 0.{format}. Use that");
        Ok(serde_json::from_value(json)?)
    };
    let crates = CRATES.iter().map(read).collect::<Result<Vec<_>>>()?;
    Ok(fs::write("dev/released/src/api.rs", uses::of_every_item(&crates)?)?)
}
