//! `bench collective`: times and checks one collective, with the options of the vendor's `hccl_test`.

pub(crate) mod case;

use std::io::{self, Write};
use std::process::ExitCode;
use std::{env, iter, thread};

use anyhow::{Context, Result, anyhow, ensure};
use ascend_tensor::{DType, Device, DeviceIndex, Tensor};
use clap::builder::RangedU64ValueParser;
use hccl::{Communicator, Options, ReduceOp, TcpRendezvous};

use self::case::{Call, Case, Collective};
use crate::timing::{median, seconds};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The collective to run
    #[arg(long, value_enum, default_value = "all-reduce")]
    op: Collective,
    /// How many of this machine's NPUs take part [default: all]
    #[arg(short = 'p', long, visible_alias = "npus", value_parser = positive(64))]
    ranks: Option<usize>,
    /// Be one rank of a job: read RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT
    #[arg(long, conflicts_with = "ranks")]
    from_env: bool,
    /// The first size of the largest buffer, such as 8K [default: 64M, or 1M on the simulator]
    #[arg(short = 'b', long, value_parser = size)]
    minbytes: Option<usize>,
    /// The last size [default: the first]
    #[arg(short = 'e', long, value_parser = size)]
    maxbytes: Option<usize>,
    /// What to add from one size to the next [default: a tenth of the range]
    #[arg(short = 'i', long, value_parser = size)]
    stepbytes: Option<usize>,
    /// What to multiply by from one size to the next, in place of adding
    #[arg(short = 'f', long, conflicts_with = "stepbytes", value_parser = factor)]
    stepfactor: Option<f64>,
    /// Timed runs of each size
    #[arg(short = 'n', long, default_value = "20", value_parser = positive(10_000_000))]
    iters: usize,
    /// Untimed runs before those
    #[arg(short = 'w', long, alias = "warmup_iters", default_value = "10")]
    warmup_iters: usize,
    /// The reduction: sum, prod, max or min
    #[arg(short = 'o', long, default_value = "sum")]
    reduction: ReduceOp,
    /// The dtype, by hccl_test's name or by torch's
    #[arg(short = 'd', long, default_value = "fp32", value_parser = dtype)]
    datatype: DType,
    /// The root, for the collectives that have one
    #[arg(short = 'r', long, default_value = "0")]
    root: usize,
    /// 1 to compare every byte of the result with one worked out on the host, 0 not to
    #[arg(short = 'c', long, default_value = "1", value_parser = clap::value_parser!(u8).range(..=1))]
    check: u8,
    /// Print one JSON object for each size
    #[arg(long)]
    json: bool,
}

/// One size's result, for the slowest rank.
struct Row {
    bytes: usize,
    /// Of calls that each block until they are done.
    median_s: f64,
    /// Of calls queued back to back, as `hccl_test` times them.
    mean_s: f64,
    correct: Option<bool>,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    crate::simulation::unless_there_is_an_npu(arguments.ranks.unwrap_or(2));
    let groups = join(arguments)?;
    if ascend_tensor::is_simulated() {
        eprintln!("These ranks run on the simulator. Its times say nothing about an NPU.");
    }
    let mut all_correct = true;
    for (index, bytes) in arguments.sizes()?.enumerate() {
        let row = measure_on_all(&groups, arguments, bytes)?;
        all_correct &= row.correct != Some(false);
        if groups[0].rank() == 0 {
            arguments.print(&row, groups[0].world_size(), index == 0)?;
        }
    }
    groups.iter().try_for_each(Communicator::destroy)?;
    Ok(if all_correct { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn join(arguments: &Arguments) -> Result<Vec<Communicator>> {
    // The vendor's tool times the operation alone, and all ranks run one program.
    let options = Options::new().name("bench").check(false);
    if arguments.from_env {
        let index = env::var("LOCAL_RANK").ok().and_then(|index| index.parse().ok());
        let device = Device::open(DeviceIndex(
            index.context("set LOCAL_RANK to this rank's device index")?,
        ))?;
        return Ok(vec![Communicator::new(device, &mut TcpRendezvous::from_env()?, &options)?]);
    }
    let count = Device::count()?;
    let ranks = arguments.ranks.map_or(count, |ranks| ranks as u32);
    ensure!(ranks <= count, "{ranks} ranks need as many NPUs, but this process sees {count}");
    let devices: Result<Vec<_>, _> = (0..ranks).map(DeviceIndex).map(Device::open).collect();
    Ok(Communicator::for_devices(&devices?, &options)?)
}

fn measure_on_all(groups: &[Communicator], arguments: &Arguments, bytes: usize) -> Result<Row> {
    // The others would wait for a rank that failed until their deadline.
    let stop_all =
        |error: &anyhow::Error| groups.iter().for_each(|group| group.poison(&error.to_string()));
    let rows: Vec<_> = thread::scope(|scope| {
        let start =
            |group| scope.spawn(move || measure(group, arguments, bytes).inspect_err(stop_all));
        let threads = Vec::from_iter(groups.iter().map(start));
        threads
            .into_iter()
            .map(|thread| thread.join().map_err(|_| anyhow!("a rank panicked"))?)
            .collect()
    });
    let is_echo = |error: &anyhow::Error| {
        error
            .downcast_ref::<hccl::Error>()
            .is_some_and(|error| error.kind() == hccl::ErrorKind::Poisoned)
    };
    // The first failure if there is one, or else any row: they are all the same.
    rows.into_iter()
        .min_by_key(|row: &Result<Row>| {
            row.as_ref().map_or_else(|error| u8::from(is_echo(error)), |_| 2)
        })
        .context("there is no rank")?
}

fn measure(group: &Communicator, arguments: &Arguments, bytes: usize) -> Result<Row> {
    let &Arguments { op: collective, datatype: dtype, reduction: op, root, .. } = arguments;
    let mut case = Case::new(group, Call { collective, dtype, op, root }, bytes)?;
    let queued = group.queued();
    for _ in 0..arguments.warmup_iters {
        case.run(&queued)?;
    }
    group.barrier()?;
    let all_queued = seconds(|| {
        for _ in 0..arguments.iters {
            case.run(&queued)?;
        }
        group.synchronize()
    })?;
    let mean = all_queued / arguments.iters as f64;
    let times = (0..arguments.iters).map(|_| seconds(|| case.run(group)));
    let times = times.collect::<Result<Vec<_>, _>>()?;

    let is_checked = arguments.check == 1;
    let is_wrong = is_checked && !case.gives_the_right_bytes(group)?;
    let own = [median(&times) as f32, mean as f32, u8::from(is_wrong).into()];
    let mut worst = group.device().upload(&Tensor::from_slice(&own, &[3])?)?;
    group.all_reduce(&mut worst, ReduceOp::Max)?;
    let worst = worst.to_vec::<f32>()?;
    let correct = is_checked.then_some(!is_wrong && worst[2] == 0.0);
    Ok(Row { bytes: case.bytes(), median_s: worst[0].into(), mean_s: worst[1].into(), correct })
}

impl Arguments {
    fn sizes(&self) -> Result<impl Iterator<Item = usize>> {
        let default = if ascend_tensor::is_simulated() { 1 << 20 } else { 64 << 20 };
        let first =
            self.minbytes.unwrap_or(self.maxbytes.map_or(default, |last| last.min(default)));
        let last = self.maxbytes.unwrap_or(first);
        ensure!(first <= last, "--minbytes ({first}) is above --maxbytes ({last})");
        let (step, factor) =
            (self.stepbytes.unwrap_or((last - first) / 10).max(1), self.stepfactor);
        let next = move |&size: &usize| match factor {
            Some(factor) => Some(((size as f64 * factor) as usize).max(size.checked_add(1)?)),
            None => size.checked_add(step),
        };
        Ok(iter::successors(Some(first), next).take_while(move |&size| size <= last))
    }

    fn print(&self, row: &Row, ranks: usize, is_first: bool) -> io::Result<()> {
        let Row { bytes, median_s, mean_s, correct } = *row;
        let device = if ascend_tensor::is_simulated() { "simulator" } else { "ascend" };
        let (op, dtype, mut output) = (self.op.to_string(), self.datatype.name(), io::stdout());
        if self.json {
            let line = serde_json::json!({
                "op": op, "bytes": bytes, "median_s": median_s, "mean_s": mean_s,
                "correct": correct, "device": device, "ranks": ranks, "dtype": dtype,
            });
            return writeln!(output, "{line}");
        }
        if is_first {
            writeln!(output, "{op} of {dtype} on {ranks} ranks, device: {device}")?;
            // Spelled as `hccl_test` spells them, for the scripts that read its output.
            writeln!(
                output,
                "data_size(Bytes): | aveg_time(us): | alg_bandwidth(GB/s): | check_result:"
            )?;
        }
        let verdict = correct.map_or("NULL", |correct| if correct { "success" } else { "failed" });
        let (micros, bandwidth) = (mean_s * 1e6, bytes as f64 / mean_s / 1e9);
        writeln!(output, "{bytes:<17} | {micros:<14.2} | {bandwidth:<20.5} | {verdict}")
    }
}

fn positive(most: u64) -> RangedU64ValueParser<usize> {
    (1..=most).into()
}

fn size(text: &str) -> Result<usize> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = ["", "K", "M", "G"]
        .iter()
        .position(|unit| unit.eq_ignore_ascii_case(&text[digits.len()..]));
    let bytes = digits
        .parse::<usize>()
        .ok()
        .zip(unit)
        .and_then(|(number, unit)| number.checked_mul(1 << (10 * unit)));
    bytes
        .filter(|&bytes| bytes > 0)
        .context("give a positive number of bytes, such as 4096, 8K, 64M or 1G")
}

fn factor(text: &str) -> Result<f64> {
    text.parse().ok().filter(|&factor| factor > 1.0).context("give a number above 1")
}

fn dtype(name: &str) -> Result<DType> {
    Ok(match name {
        "fp16" => DType::F16,
        "bfp16" | "bf16" => DType::BF16,
        "fp32" => DType::F32,
        "fp64" => DType::F64,
        "int" => DType::I32,
        name => name.parse()?,
    })
}
