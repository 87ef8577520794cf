//! `ray-ascend bench transport`: CPU tensors from one actor to another, beside a memcpy.

mod actors;
mod yardstick;

use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result};
use ray_ascend::Store;
use ray_ascend::ray::Ray;
use serde::Serialize;

use self::actors::{Party, PartyHandle};
use crate::ask_all;
use crate::timing::median;
use crate::workload::Workload;

const WARM_UPS: usize = 3;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// COUNTxSIZE, where SIZE ends in B, KiB, MiB or GiB; repeatable
    #[arg(long, default_values = ["9216x32KiB", "1x256MiB", "1x4KiB"])]
    workload: Vec<Workload>,
    /// Write the tensors inside the store, so that nothing is copied
    #[arg(long)]
    in_place: bool,
    /// How many actors read each transfer
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    readers: u8,
    /// Put the readers on another node of the cluster at RAY_ADDRESS
    #[arg(long)]
    across_nodes: bool,
    /// Print a line of JSON for each workload
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    workload: String,
    median_s: f64,
    first_s: f64,
    memcpy_s: f64,
    /// One plain TCP stream's time, between nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    tcp_s: Option<f64>,
    correct: bool,
    /// The peak of private memory, less the sender's own tensors.
    sender_extra_bytes: usize,
    reader_extra_bytes: usize,
    /// What the sender put in the store for one transfer.
    stored_bytes: u64,
}

struct Actors {
    workload: Workload,
    producer: PartyHandle,
    consumers: Vec<PartyHandle>,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let ray = ray_ascend::init()?;
    let _store = Store::start(&ray)?;
    let mut all_correct = true;
    for &workload in &arguments.workload {
        let row = Actors::spawn(&ray, workload, arguments)?.measure(arguments.across_nodes)?;
        all_correct &= row.correct;
        if arguments.json {
            println!("{}", serde_json::to_string(&row)?);
        } else {
            println!("{row}");
        }
    }
    Ok(if all_correct { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Actors {
    fn spawn(ray: &Ray, workload: Workload, arguments: &Arguments) -> Result<Self> {
        let nodes = ray.nodes()?;
        let node =
            |is_here| nodes.iter().find(|node| (node.address == ray.node_address()) == is_here);
        let here = node(true).context("this machine is no node of the cluster. Run this on one")?;
        let there = node(!arguments.across_nodes)
            .context("--across-nodes needs a second node. Set RAY_ADDRESS to a cluster with one")?;
        let producer = Party::remote(workload, !arguments.in_place).on_node(here).spawn(ray)?;
        let consumers = (0..arguments.readers)
            .map(|_| Party::remote(workload, false).on_node(there).spawn(ray));
        Ok(Self { workload, producer, consumers: consumers.collect::<Result<_, _>>()? })
    }

    fn measure(self, across_nodes: bool) -> Result<Row> {
        let runs = match self.workload.total() {
            ..=0x10_0000 => 201,
            0x10_0001..=0x4000_0000 => 11,
            _ => 5,
        };
        ask_all(&self.consumers, |consumer| consumer.ready())?;
        if across_nodes {
            self.consumers[0].connect(self.producer.listen().get()?).get()?;
        }
        // The yardsticks take turns with the transfers, since the machine's speed drifts.
        let (mut transfers, mut memcpys, mut streams) = (Vec::new(), Vec::new(), Vec::new());
        for run in 0..WARM_UPS + runs {
            transfers.push(self.transfer(run)?);
            memcpys.push(self.producer.time_memcpy(run).get()?);
            if across_nodes {
                let sent = self.producer.send_by_tcp();
                streams.push(self.consumers[0].time_tcp().get()?);
                sent.get()?;
            }
        }
        let (times, verdicts): (Vec<_>, Vec<_>) = transfers.into_iter().unzip();

        // Watching memory takes time, so it has a transfer of its own.
        let stored_before = self.producer.bytes_put().get()?;
        self.producer.watch_memory().get()?;
        ask_all(&self.consumers, PartyHandle::watch_memory)?;
        let (_, is_last_correct) = self.transfer(WARM_UPS + runs)?;
        let readers = ask_all(&self.consumers, PartyHandle::extra_memory)?;
        let sender_extra_bytes = self.producer.extra_memory().get()?;
        Ok(Row {
            workload: self.workload.to_string(),
            first_s: times[0],
            median_s: median(&times[WARM_UPS..]),
            memcpy_s: median(&memcpys[WARM_UPS..]),
            tcp_s: across_nodes.then(|| median(&streams[WARM_UPS..])),
            correct: is_last_correct && !verdicts.contains(&false),
            sender_extra_bytes,
            reader_extra_bytes: readers.into_iter().fold(0, usize::max),
            stored_bytes: self.producer.bytes_put().get()? - stored_before,
        })
    }

    /// How many seconds it took, and whether every reader had the right bytes.
    fn transfer(&self, run: usize) -> Result<(f64, bool)> {
        self.producer.stamp(run).get()?;
        let start = Instant::now();
        let tensors = self.producer.produce();
        ask_all(&self.consumers, |consumer| consumer.consume(&tensors))?;
        let time = start.elapsed().as_secs_f64();
        let verdicts = ask_all(&self.consumers, |consumer| consumer.check_and_release(run))?;
        drop(tensors);
        // Lets the object's release finish outside the next span.
        thread::sleep(Duration::from_millis(if self.workload.total() > 1 << 20 { 200 } else { 5 }));
        Ok((time, !verdicts.contains(&false)))
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, first, memcpy] =
            [self.median_s, self.first_s, self.memcpy_s].map(|seconds| seconds * 1e3);
        let verdict = if self.correct { "correct" } else { "WRONG BYTES" };
        let tcp = self.tcp_s.map(|seconds| format!(", one TCP stream {:.2} ms", seconds * 1e3));
        let tcp = tcp.unwrap_or_default();
        write!(
            f,
            "{:<12} median {median:8.2} ms ({:.2} x memcpy), first {first:8.2} ms, memcpy \
             {memcpy:8.3} ms{tcp}, {verdict}",
            self.workload,
            median / memcpy
        )
    }
}
