//! Runs the demo on distilgpt2, and checks its hashes against one made without our code.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{self, cargo, isolated};
use crate::tools;

const MODEL: &str = "https://huggingface.co/distilbert/distilgpt2/resolve/main/model.safetensors";

pub(crate) fn run() -> Result<()> {
    let model = download()?;
    shell::run(&mut cargo("run --release -- setup"))?;
    let mut demo = cargo("run --offline --release -- demo --json --weights");
    demo.arg(&model);
    let report = shell::output(&mut isolated(demo))?;
    println!("{report}");

    let hash =
        shell::output(Command::new("python3").arg("dev/xtask/python/hash_tensors.py").arg(&model))?;
    let report: serde_json::Value = serde_json::from_str(&report)?;
    ensure!(report["sha256"] == serde_json::json!([hash, hash]), "the file's hash is {hash}");
    Ok(())
}

fn download() -> Result<PathBuf> {
    let model = sdk_loader::home()?.join("models/distilgpt2.safetensors");
    if !model.exists() {
        tools::system_program("curl", "curl")?;
        let partial = Path::new(&model).with_extension("partial");
        let mut curl = Command::new("curl");
        curl.args([
            "--fail",
            "--location",
            "--silent",
            "--show-error",
            "--retry",
            "3",
            "--create-dirs",
        ]);
        shell::run(curl.arg("--output").arg(&partial).arg(MODEL))?;
        std::fs::rename(partial, &model)?;
    }
    Ok(model)
}
