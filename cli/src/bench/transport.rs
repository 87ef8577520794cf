//! `ray-ascend bench transport`: CPU tensors from one actor to another, beside a memcpy.

use std::process::ExitCode;
use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{fmt, hint, thread};

use anyhow::{Context, Result, ensure};
use ray_ascend::yr::Draft;
use ray_ascend::{DType, Store, Tensor, Tensors, actor};
use serde::{Deserialize, Serialize};

/// The reader takes one byte in every this many, whatever the machine's page size.
const PAGE: usize = 4096;
const WARM_UPS: usize = 3;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// COUNTxSIZE, where SIZE ends in B, KiB, MiB or GiB; repeatable
    #[arg(long, default_values = ["9216x32KiB", "1x256MiB", "1x4KiB"])]
    workload: Vec<Workload>,
    /// Write the tensors inside the store, so that nothing is copied
    #[arg(long)]
    in_place: bool,
    /// Print a line of JSON for each workload
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Workload {
    count: usize,
    bytes: usize,
}

#[derive(Serialize)]
struct Row {
    workload: String,
    median_s: f64,
    first_s: f64,
    memcpy_s: f64,
    correct: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let ray = ray_ascend::init()?;
    let _store = Store::start(&ray)?;
    let mut all_correct = true;
    for &workload in &arguments.workload {
        let producer = Producer::remote(workload, arguments.in_place).spawn(&ray)?;
        let consumer = Consumer::remote().spawn(&ray)?;
        let row = measure(&producer, &consumer, workload)?;
        all_correct &= row.correct;
        if arguments.json {
            println!("{}", serde_json::to_string(&row)?);
        } else {
            println!("{row}");
        }
    }
    Ok(if all_correct { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn measure(
    producer: &ProducerHandle,
    consumer: &ConsumerHandle,
    workload: Workload,
) -> Result<Row> {
    let is_large = workload.count * workload.bytes > 1 << 20;
    let (runs, pause) = if is_large { (11, 200) } else { (201, 5) };
    consumer.ready().get()?;
    let (mut times, mut correct) = (Vec::new(), true);
    for run in 0..WARM_UPS + runs {
        producer.stamp(run).get()?;
        let start = Instant::now();
        let tensors = producer.produce();
        consumer.consume(&tensors).get()?;
        times.push(start.elapsed());
        correct &= consumer.check_and_release(workload, run).get()?;
        drop(tensors);
        // Lets the last object's release finish outside the next span.
        thread::sleep(Duration::from_millis(pause));
    }
    let (first_s, median_s) = (times[0].as_secs_f64(), median(times));
    Ok(Row {
        workload: workload.to_string(),
        median_s,
        first_s,
        memcpy_s: time_memcpy(workload, runs),
        correct,
    })
}

/// One thread's copy of as many bytes, between two resident buffers.
fn time_memcpy(workload: Workload, runs: usize) -> f64 {
    let mut source = vec![1u8; workload.count * workload.bytes];
    let mut target = source.clone();
    let time = |run| {
        source.fill(mark(run, 0));
        let start = Instant::now();
        target.copy_from_slice(hint::black_box(&source));
        hint::black_box(pages(&target).fold(0, |all, byte| all | byte));
        start.elapsed()
    };
    median((0..WARM_UPS + runs).map(time).collect())
}

fn median(mut times: Vec<Duration>) -> f64 {
    let times = &mut times[WARM_UPS..];
    times.sort();
    times[times.len() / 2].as_secs_f64()
}

/// The byte that fills a tensor in a run, so that stale or missing data is noticed.
fn mark(run: usize, index: usize) -> u8 {
    1 + ((run + index) % 255) as u8
}

fn pages(bytes: &[u8]) -> impl Iterator<Item = u8> {
    bytes.iter().step_by(PAGE).copied()
}

struct Producer {
    workload: Workload,
    /// Empty when they are written in place.
    tensors: Vec<Tensor>,
    draft: Option<Draft>,
}

#[actor]
impl Producer {
    fn new(workload: Workload, in_place: bool) -> Result<Self> {
        ray_ascend::store_client()?;
        let tensors = (0..workload.count)
            .filter(|_| !in_place)
            .map(|_| Tensor::zeros(DType::U8, &[workload.bytes]));
        Ok(Self { workload, tensors: tensors.collect::<Result<_, _>>()?, draft: None })
    }

    fn stamp(&mut self, run: usize) -> Result<()> {
        let Workload { count, bytes } = self.workload;
        let mut tensors = &mut self.tensors[..];
        if tensors.is_empty() {
            let layout = (0..count).map(|index| (index.to_string(), DType::U8, [bytes]));
            tensors =
                self.draft.insert(ray_ascend::store_client()?.allocate(layout)?).tensors_mut();
        }
        for (index, tensor) in tensors.iter_mut().enumerate() {
            tensor.as_bytes_mut()?.fill(mark(run, index));
        }
        Ok(())
    }

    fn produce(&mut self) -> Result<Tensors> {
        Ok(self.draft.take().map_or_else(|| Tensors::new(&self.tensors), Tensors::publish)?)
    }
}

#[derive(Default)]
struct Consumer {
    /// Kept, so that their release falls outside the span.
    tensors: Vec<Tensor>,
    pages: Vec<u8>,
}

#[actor]
impl Consumer {
    fn new() -> Result<Self> {
        ray_ascend::store_client()?;
        Ok(Self::default())
    }

    fn consume(&mut self, tensors: Tensors) -> Result<()> {
        self.tensors = tensors.into_vec();
        for tensor in &self.tensors {
            self.pages.extend(pages(tensor.as_bytes()?));
        }
        Ok(())
    }

    /// Checks what was read inside the span, and then every byte.
    fn check_and_release(&mut self, workload: Workload, run: usize) -> Result<bool> {
        let Self { tensors, pages } = std::mem::take(self);
        let marks = (0..workload.count).map(|index| mark(run, index));
        let expected =
            marks.clone().flat_map(|mark| std::iter::repeat_n(mark, workload.bytes.div_ceil(PAGE)));
        let mut correct = tensors.len() == workload.count && pages.into_iter().eq(expected);
        for (tensor, mark) in tensors.iter().zip(marks) {
            let page = [mark; PAGE];
            correct &= tensor.byte_len() == workload.bytes
                && tensor.as_bytes()?.chunks(PAGE).all(|bytes| page.starts_with(bytes));
        }
        Ok(correct)
    }
}

const UNITS: [(&str, usize); 4] = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)];

impl FromStr for Workload {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (count, size) = text.split_once('x')?;
            let (size, unit) = UNITS
                .iter()
                .find_map(|(name, unit)| Some((size.strip_suffix(name)?, *unit)))
                .unwrap_or((size, 1));
            Some(Self {
                count: count.parse().ok()?,
                bytes: size.parse::<usize>().ok()?.checked_mul(unit)?,
            })
        };
        let workload = parse().context("give COUNTxSIZE, such as 9216x32KiB")?;
        let total = workload.count.checked_mul(workload.bytes);
        ensure!(
            total.is_some_and(|total| (1..=1 << 40).contains(&total)),
            "give from 1 byte to 1 TiB in all"
        );
        Ok(workload)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, unit) = UNITS
            .into_iter()
            .find(|(_, unit)| self.bytes.is_multiple_of(*unit))
            .unwrap_or(UNITS[3]);
        write!(f, "{}x{}{name}", self.count, self.bytes / unit)
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, first, memcpy] =
            [self.median_s, self.first_s, self.memcpy_s].map(|seconds| seconds * 1e3);
        let verdict = if self.correct { "correct" } else { "WRONG BYTES" };
        write!(
            f,
            "{:<12} median {median:8.2} ms ({:.2} x memcpy), first {first:8.2} ms, memcpy {memcpy:8.3} ms, {verdict}",
            self.workload,
            median / memcpy
        )
    }
}
