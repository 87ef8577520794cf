//! `ray-ascend store`.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand, ValueEnum, value_parser};
use ray_ascend::safetensors::{self, Checkpoint};
use ray_ascend::yr::{self, Client, Handle, PutOptions, WorkerOptions};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a datasystem worker in the foreground; prints `ready` once it serves
    Serve(Serve),
    /// Store a checkpoint at YR_DS_WORKER_HOST and YR_DS_WORKER_PORT, and print its handle
    Put {
        /// A safetensors file, a model.safetensors.index.json, or the folder of either
        file: PathBuf,
        #[arg(long, value_enum, default_value_t = Format::Packed)]
        format: Format,
        /// Delete the object after this many seconds [default: never]
        #[arg(long, value_name = "S", value_parser = value_parser!(u32).range(1..))]
        ttl: Option<u32>,
    },
    /// Write an object to a safetensors file
    Get {
        #[command(flatten)]
        handle: HandleArgument,
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Delete an object
    Delete(HandleArgument),
    /// Show how full each store on this host is, by its worker's address
    Stats {
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
pub(crate) struct Serve {
    /// 0 takes a free port [default: YR_DS_WORKER_PORT, or 31501]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// The store's size [default: 30% of memory]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    size_mb: Option<u64>,
    /// The address of this machine to listen on
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    host: IpAddr,
    /// Join the worker that printed this metastore address; needs --host on another machine
    #[arg(long, value_name = "IP:PORT")]
    join: Option<SocketAddr>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Format {
    /// All the tensors in a few large buffers
    Packed,
    /// Python ray-ascend's: a key for each tensor
    Upstream,
}

#[derive(Args)]
pub(crate) struct HandleArgument {
    /// The JSON that `store put` printed, a file that holds it, or - for standard input
    handle: String,
}

pub(crate) fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Serve(options) => serve(&options)?,
        Command::Put { file, format, ttl } => put(&file, format, ttl)?,
        Command::Get { handle, output } => {
            let handle = handle.read()?;
            let client = Client::from_env()?;
            let tensors = match client.worker().is_managed() {
                true => client.get(&handle)?,
                false => client.get_copy(&handle)?,
            };
            safetensors::save(output, tensors.iter(), tensors.metadata())?;
        }
        Command::Delete(handle) => {
            let handle = handle.read()?;
            Client::from_env()?.delete(&handle)?;
        }
        Command::Stats { json } => stats(json)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn serve(arguments: &Serve) -> Result<()> {
    let mut options = WorkerOptions::from_env()?.host(arguments.host);
    // Nobody needs to know the port beforehand, and the usual one is also etcd's.
    if env::var_os("YR_DS_METASTORE_PORT").is_none() {
        options = options.metastore_port(0);
    }
    options = arguments.port.into_iter().fold(options, WorkerOptions::port);
    options = arguments.size_mb.into_iter().fold(options, WorkerOptions::size_mb);
    options = arguments.join.into_iter().fold(options, WorkerOptions::join);

    let worker = options.start()?;
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let address = worker.address();
    eprintln!("YR_DS_WORKER_HOST={} YR_DS_WORKER_PORT={}", address.ip(), address.port());
    if let Some(metastore) = worker.metastore().filter(|_| !address.ip().is_loopback()) {
        eprintln!("Other hosts join with --host <their own IP> --join {metastore}");
    }
    writeln!(io::stdout(), "ready")?;
    signals.forever().next();
    Ok(())
}

fn put(file: &Path, format: Format, ttl: Option<u32>) -> Result<()> {
    let checkpoint = Checkpoint::open(file)?;
    let client = Client::from_env()?;
    // SAFETY: the manual asks that nothing writes into the files during this command. Their bytes
    // are only copied, so such a write could spoil the copy or end this process, and no more.
    let tensors = unsafe { checkpoint.map() }?;
    // An object inside its handle could be neither deleted nor expired.
    let options = PutOptions::new().inline_limit(0);
    let options = match format {
        Format::Upstream => options.format(yr::Format::Upstream),
        Format::Packed => {
            let metadata = checkpoint.metadata().iter();
            metadata.fold(options, |options, (key, value)| options.metadata(key, value))
        }
    };
    let ttl = ttl.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
    let owner = client.put_with(&tensors, &options)?;
    checkpoint.check_unchanged()?;
    let handle = owner.detach(ttl)?;
    if let Err(error) = writeln!(io::stdout(), "{}", serde_json::to_string(&handle)?) {
        client.delete(&handle)?;
        return Err(error).context("cannot print the handle, so the object was deleted");
    }
    Ok(())
}

fn stats(json: bool) -> Result<()> {
    let stores = yr::StoreStats::of_this_host();
    ensure!(
        !stores.is_empty(),
        "no datasystem worker runs here. Ask on a node of the job, and in its container, or start \
         one with `ray-ascend store serve`"
    );
    if json {
        return Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&stores)?)?);
    }
    for (address, store) in stores {
        let [capacity, resident] =
            [store.capacity_bytes, store.resident_bytes].map(|bytes| bytes >> 20);
        let [used, buffers, clients] =
            [store.used_bytes.map(|bytes| bytes >> 20), store.buffers, store.clients]
                .map(|count| count.map_or_else(|| "?".to_owned(), |count| count.to_string()));
        writeln!(
            io::stdout(),
            "{address}: {used} of {capacity} MiB used, {resident} MiB resident, {buffers} buffers, {clients} clients"
        )?;
    }
    Ok(())
}

impl HandleArgument {
    fn read(&self) -> Result<Handle> {
        let json = match self.handle.as_str() {
            "-" => io::read_to_string(io::stdin())?,
            file if Path::new(file).is_file() => fs::read_to_string(file)?,
            json => json.to_owned(),
        };
        serde_json::from_str(&json).context(
            "HANDLE is neither a handle nor a file with one. Give the line that `store put` \
             printed, in single quotes",
        )
    }
}
