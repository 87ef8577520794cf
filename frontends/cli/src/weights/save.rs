//! `ray-ascend weights save`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{fs, mem};

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use indicatif::ProgressBar;
use ray_ascend::weights::Published;
use ray_ascend::yr::Client;
use ray_ascend::{DType, Tensor, safetensors};
use serde_json::json;

use super::Which;

const INDEX: &str = "model.safetensors.index.json";
/// What transformers and vLLM need beside the weights ends so.
const SMALL_FILES: [&str; 5] = [".json", ".txt", ".model", ".jinja", ".tiktoken"];

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    which: Which,
    /// It is made if need be, and must hold no other checkpoint
    #[arg(short, long, value_name = "FOLDER")]
    output: PathBuf,
    /// Copy the config and the tokenizer from this model's folder, since they are not published
    #[arg(long, value_name = "MODEL")]
    config: Option<PathBuf>,
    /// The size of a shard, which is held in memory
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = value_parser!(u32).range(1..))]
    shard_mb: u32,
}

type Shard<'a> = Vec<(&'a str, DType, &'a [usize])>;

pub(super) fn run(client: &Client, arguments: &Arguments) -> Result<()> {
    let (published, folder) = (arguments.which.find(client)?, &arguments.output);
    let small_files = arguments.config.as_deref().map(small_files).transpose()?.unwrap_or_default();
    fs::create_dir_all(folder)
        .with_context(|| format!("cannot make the folder {}", folder.display()))?;
    let earlier = file_names(folder)?.into_iter().find(|name| name.contains(".safetensors"));
    ensure!(
        earlier.is_none(),
        "{} holds {} already. Give another folder, or remove that",
        folder.display(),
        earlier.unwrap_or_default()
    );

    // Nothing gets its name until all is written, so a failure leaves no part of a checkpoint.
    let unfinished = tempfile::Builder::new().prefix(".unfinished").tempdir_in(folder)?;
    let mut files =
        write_shards(client, &published, (arguments.shard_mb as usize) << 20, unfinished.path())?;
    for (name, source) in small_files.into_iter().filter(|(name, _)| !folder.join(name).exists()) {
        fs::write(unfinished.path().join(&name), fs::read(source)?)?;
        files.push(name);
    }
    files
        .iter()
        .try_for_each(|name| fs::rename(unfinished.path().join(name), folder.join(name)))?;
    if !folder.join("config.json").exists() {
        eprintln!("note: to load it, add the model's config.json. --config MODEL copies that");
    }
    Ok(writeln!(io::stdout(), "saved version {} in {}", published.version(), folder.display())?)
}

fn file_names(folder: &Path) -> Result<Vec<String>> {
    let entries =
        fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))?;
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

/// Each one's name and path.
fn small_files(model: &Path) -> Result<Vec<(String, PathBuf)>> {
    ensure!(
        model.join("config.json").is_file(),
        "{} has no config.json. Give a model's folder",
        model.display()
    );
    let is_wanted = |name: &String| {
        SMALL_FILES.iter().any(|ending| name.ends_with(ending)) && !name.ends_with(".index.json")
    };
    let names = file_names(model)?.into_iter().filter(is_wanted);
    Ok(names
        .map(|name| (name.clone(), model.join(name)))
        .filter(|(_, path)| path.is_file())
        .collect())
}

/// Gives the names of the files, with any index last.
fn write_shards(
    client: &Client,
    published: &Published,
    shard_bytes: usize,
    folder: &Path,
) -> Result<Vec<String>> {
    let (mut shards, mut last, mut filled, mut total) = (Vec::new(), Shard::new(), 0, 0);
    for (name, dtype, shape) in published.tensors() {
        let bytes = dtype.byte_len(shape)?;
        if filled > 0 && filled + bytes > shard_bytes {
            shards.push(mem::take(&mut last));
            filled = 0;
        }
        last.push((name, dtype, shape));
        (filled, total) = (filled + bytes, total + bytes);
    }
    shards.push(last);

    let bar = super::progress(
        ProgressBar::new(total as u64),
        "{spinner} saving {bar:30} {bytes} of {total_bytes}",
    )?;
    let (mut files, mut homes) = (Vec::new(), BTreeMap::new());
    for (number, shard) in (1..).zip(&shards) {
        let file = match shards.len() {
            1 => "model.safetensors".to_owned(),
            count => format!("model-{number:05}-of-{count:05}.safetensors"),
        };
        let tensors =
            shard.iter().map(|&(name, dtype, shape)| Ok((name, Tensor::zeros(dtype, shape)?)));
        let mut tensors = tensors.collect::<Result<BTreeMap<_, _>>>()?;
        published.read(client, &mut tensors)?;
        safetensors::save(
            folder.join(&file),
            &tensors,
            &[("format".to_owned(), "pt".to_owned())].into(),
        )?;
        bar.inc(tensors.values().map(|tensor| tensor.byte_len() as u64).sum());
        homes.extend(tensors.into_keys().map(|name| (name, file.clone())));
        files.push(file);
    }
    if files.len() > 1 {
        let index = json!({"metadata": {"total_size": total}, "weight_map": homes});
        fs::write(folder.join(INDEX), format!("{index:#}\n"))?;
        files.push(INDEX.to_owned());
    }
    Ok(files)
}
