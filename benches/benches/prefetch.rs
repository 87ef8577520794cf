//! How long a pull pauses a worker that is behind a slow link, with and without a prefetch. With
//! one it should take at most 1.2 times a memcpy. The hosts are network namespaces, so it needs root.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use benches::{Workload, median, seconds};
use ray_ascend::Tensor;
use ray_ascend::weights::{Layout, PublishOptions, Publisher, PullOptions, Puller};
use testkit::{Host, Process, hear, role, say, test_as};
use yr_transport::{Client, ClientOptions, WorkerOptions};

const MEGABITS: u32 = 1000;
const WORKLOADS: [Workload; 4] = [
    Workload { count: 24, bytes: 1 << 20 },
    Workload { count: 300, bytes: 448 << 10 },
    Workload { count: 9216, bytes: 32 << 10 },
    Workload { count: 7, bytes: 72 << 20 },
];
/// The first is not timed, and the last has no prefetch.
const VERSIONS: u64 = 7;

fn model(workload: Workload) -> Result<BTreeMap<String, Tensor>> {
    Ok((0..).map(|number| format!("layers.{number}.weight")).zip(workload.tensors()?).collect())
}

fn train(client: &Client, workload: Workload) -> Result<()> {
    let mut publisher = Publisher::new(workload.to_string(), Layout::new());
    let mut model = model(workload)?;
    for version in 1..=VERSIONS {
        hear();
        for tensor in model.values_mut() {
            tensor.as_bytes_mut()?.fill(version as u8);
        }
        publisher.publish(client, version, &model, &PublishOptions::new(0, 1))?;
        say("published");
    }
    hear();
    Ok(ray_ascend::weights::withdraw(client, &workload.to_string())?)
}

fn serve(client: &Client, workload: Workload) -> Result<()> {
    let (mut puller, mut model) =
        (Puller::new(workload.to_string(), Layout::new()), model(workload)?);
    let (source, mut target) = (vec![1u8; workload.total()], vec![2; workload.total()]);
    let (mut pulls, mut copies) = (Vec::new(), Vec::new());
    for version in 1..=VERSIONS {
        hear();
        let options = PullOptions::new().version(version);
        if version < VERSIONS {
            puller.prefetch(client, &model, &options)?.wait()?;
        }
        pulls.push(seconds(|| puller.pull(client, &mut model, &options).map(drop))?);
        copies.push(seconds(|| {
            black_box(&mut target).copy_from_slice(&source);
            anyhow::Ok(())
        })?);
        for tensor in model.values() {
            ensure!(tensor.as_bytes()?.iter().all(|&byte| byte == version as u8), "a wrong byte");
        }
        say("pulled");
    }
    let plain = pulls.pop().unwrap_or_default();
    let [plain, pull, memcpy] = [plain, median(&pulls[1..]), median(&copies)].map(|s| s * 1e3);
    let ratio = pull / memcpy;
    say(format!("| {workload} | {plain:.0} ms | {pull:.1} ms | {memcpy:.1} ms | {ratio:.2} |"));
    Ok(())
}

fn direct() -> Result<()> {
    let switch = Host::switch();
    let [near, far] = [1, 2].map(|number| switch.plug(Host::unplugged(), number));
    switch.limit_rate(&far, Some(MEGABITS));
    let options = |host: &Host| WorkerOptions::new().size_mb(2048).host(host.ip());
    let head = near.run(|| options(&near).start())?;
    let joined = far.run(|| options(&far).join(head.metastore().unwrap()).start())?;
    println!("| Share | A pull | After a prefetch | memcpy | Ratio |\n|---|--:|--:|--:|--:|");
    for place in 0..WORKLOADS.len() {
        let start = |host: &Host, job, store: SocketAddr| {
            Process::spawn(host.adopt(test_as("", &format!("{job} {store} {place}"))))
        };
        let mut trainer = start(&near, "train", head.address());
        let mut worker = start(&far, "serve", joined.address());
        for _ in 0..VERSIONS {
            for process in [&mut trainer, &mut worker] {
                process.say("go on");
                process.hear();
            }
        }
        println!("{}", worker.hear());
        ensure!(worker.finish().success() && trainer.finish().success());
    }
    Ok(())
}

fn main() -> Result<()> {
    let role = role().unwrap_or_default();
    let [job, store, place] = Vec::from_iter(role.split(' '))[..] else { return direct() };
    let (client, workload) =
        (ClientOptions::new(store).connect()?, WORKLOADS[place.parse::<usize>()?]);
    if job == "train" { train(&client, workload) } else { serve(&client, workload) }
}
