//! Runs the demo on distilgpt2, and checks its hashes against one made without our code. Then runs
//! the Python example on SmolLM2.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::jobs::Job;
use crate::shell::{self, cargo, isolated};
use crate::{python, tools};

pub(crate) fn run() -> Result<()> {
    demo()?;
    python_example(Path::new("."))
}

/// Runs the example of the project in `tree`. It fails unless the workers' logits are the trainers'.
pub(crate) fn python_example(tree: &Path) -> Result<()> {
    let program = tree.join("examples/python/fsdp2_to_tensor_parallel.py");
    let mut example = python::python(&python::unoptimized()?)?;
    example.arg(&program).arg(smol_lm()?).env("GLOO_SOCKET_IFNAME", "lo");
    Job::new(program.display().to_string(), example).run()
}

/// The folder of SmolLM2-135M-Instruct.
pub(crate) fn smol_lm() -> Result<PathBuf> {
    const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
    for file in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        download(MODEL, file)?;
    }
    Ok(download(MODEL, "model.safetensors")?.with_file_name(""))
}

fn demo() -> Result<()> {
    let model = download("distilbert/distilgpt2", "model.safetensors")?;
    // With the flags of `cargo xtask test`, so that its build is reused.
    shell::run(&mut cargo("build --quiet --workspace --all-features --bin ray-ascend"))?;
    let program = || shell::target().map(|target| Command::new(target.join("debug/ray-ascend")));
    shell::run(program()?.arg("setup"))?;
    let mut demo = program()?;
    demo.args(["demo", "--json", "--weights"]).arg(&model);
    let report = shell::output(&mut isolated(demo))?;
    println!("{report}");

    let hash =
        shell::output(Command::new("python3").arg("dev/xtask/python/hash_tensors.py").arg(&model))?;
    let report: serde_json::Value = serde_json::from_str(&report)?;
    ensure!(report["sha256"] == serde_json::json!([hash, hash]), "the file's hash is {hash}");
    Ok(())
}

fn download(name: &str, file: &str) -> Result<PathBuf> {
    let model = sdk_loader::home()?.join("models").join(name).join(file);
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
        let url = format!("https://huggingface.co/{name}/resolve/main/{file}");
        shell::run(curl.arg("--output").arg(&partial).arg(url))?;
        std::fs::rename(partial, &model)?;
    }
    Ok(model)
}
