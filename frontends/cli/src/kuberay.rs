//! `ray-ascend kuberay`

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use ray_ascend::accelerators::Accelerator;
use ray_ascend::kuberay::{self, ClusterOptions, Finding};

const MISUSE: u8 = 2;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Find the faults in RayCluster, RayJob and RayService manifests
    Check(Check),
    /// Print a RayCluster with NPU or DCU workers
    Generate(Generate),
}

#[derive(clap::Args)]
pub(crate) struct Check {
    /// A YAML or JSON file, or - for standard input
    file: PathBuf,
    /// Print the mended manifest; the file itself stays as it is
    #[arg(long)]
    fix: bool,
    /// Print the findings as a JSON array
    #[arg(long, conflicts_with = "fix")]
    json: bool,
}

#[derive(clap::Args)]
pub(crate) struct Generate {
    /// The workers' kind of device
    #[arg(long, value_enum, ignore_case = true, default_value = "npu")]
    accelerator: Kind,
    /// The cluster's name [default: ray-ascend]
    #[arg(long)]
    name: Option<String>,
    /// The cluster's namespace [default: default]
    #[arg(long)]
    namespace: Option<String>,
    /// An image in which `ray-ascend setup` has run [default: ray-ascend:VERSION]
    #[arg(long)]
    image: Option<String>,
    /// Worker pods
    #[arg(long, value_name = "N", default_value_t = 1)]
    workers: u16,
    /// Devices in each worker
    #[arg(long, value_name = "N", default_value_t = 1)]
    devices: u16,
    /// The device plugin's name for a device [default: huawei.com/Ascend910 or hygon.com/dcu]
    #[arg(long, value_name = "NAME")]
    device_resource: Option<String>,
    /// CPUs of each worker [default: 8 for each device]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// Memory of each worker [default: 32 for each device]
    #[arg(long, value_name = "N")]
    memory_gib: Option<u32>,
    /// The datasystem's store in each worker [default: 30% of the memory]
    #[arg(long, value_name = "N")]
    store_gib: Option<u32>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    Npu,
    Dcu,
}

pub(crate) fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Check(arguments) => check(arguments),
        Command::Generate(arguments) => generate(arguments),
    }
}

fn check(Check { file, fix, json }: Check) -> anyhow::Result<ExitCode> {
    let (name, report) = if file == Path::new("-") {
        ("<stdin>".to_owned(), kuberay::check(io::stdin()))
    } else {
        let opened = File::open(&file).map_err(kuberay::Error::Read);
        (file.display().to_string(), opened.and_then(kuberay::check))
    };
    let report = report.context(name.clone())?;

    let mut out = io::stdout().lock();
    if fix {
        out.write_all(&report.mended)?;
        out.flush()?;
        for Finding { line, message, fixable, .. } in &report.findings {
            eprintln!("{name}:{line}: {}: {message}", if *fixable { "fixed" } else { "not fixed" });
        }
    } else if json {
        writeln!(out, "{}", serde_json::to_string(&report.findings)?)?;
    } else {
        for Finding { line, message, .. } in &report.findings {
            writeln!(out, "{name}:{line}: {message}")?;
        }
    }

    let found = report.findings.len();
    let fixable = report.findings.iter().filter(|finding| finding.fixable).count();
    match (report.objects, found) {
        (0, 0) => eprintln!("{name} has no RayCluster, RayJob or RayService to check"),
        (objects, 0) => eprintln!("No findings in {objects} Ray object(s)"),
        _ if fix => eprintln!("Fixed {fixable} of {found} finding(s)"),
        _ => eprintln!("{found} finding(s), of which --fix mends {fixable}"),
    }
    let left = if fix { found - fixable } else { found };
    Ok(if left == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn generate(arguments: Generate) -> anyhow::Result<ExitCode> {
    let accelerator = match arguments.accelerator {
        Kind::Npu => Accelerator::Npu,
        Kind::Dcu => Accelerator::Dcu,
    };
    let mut cluster = ClusterOptions::new(accelerator);
    cluster = cluster.workers(arguments.workers).devices(arguments.devices);
    cluster = arguments.name.into_iter().fold(cluster, ClusterOptions::name);
    cluster = arguments.namespace.into_iter().fold(cluster, ClusterOptions::namespace);
    cluster = arguments.image.into_iter().fold(cluster, ClusterOptions::image);
    cluster = arguments.device_resource.into_iter().fold(cluster, ClusterOptions::device_resource);
    cluster = arguments.cpus.into_iter().fold(cluster, ClusterOptions::cpus);
    cluster = arguments.memory_gib.into_iter().fold(cluster, ClusterOptions::memory_gib);
    cluster = arguments.store_gib.into_iter().fold(cluster, ClusterOptions::store_gib);
    match cluster.manifest() {
        Ok(manifest) => io::stdout().write_all(manifest.as_bytes())?,
        Err(error) => {
            eprintln!("error: {error}");
            return Ok(ExitCode::from(MISUSE));
        }
    }
    Ok(ExitCode::SUCCESS)
}
