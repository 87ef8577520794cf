//! Rust's part of `cargo xtask speeds`. It keeps a cluster, and prints how to join that.
//! Then it answers each line `JOB COUNT BYTES RUNS` with the seconds of each run.

use std::hint::black_box;
use std::io;

use anyhow::{Result, bail, ensure};
use benches::{Workload, read_pages, seconds, stamp};
use ray_ascend::hccl::{Communicator, Options, ReduceOp, RootInfo};
use ray_ascend::ray::{PythonActor, Ray};
use ray_ascend::tensor::DeviceIndex;
use ray_ascend::yr::Client;
use ray_ascend::{DType, Device, Tensor, Tensors, actor};

fn stamped(workload: Workload) -> Result<Vec<Tensor>> {
    let mut tensors = workload.tensors()?;
    stamp(&mut tensors, 0)?;
    Ok(tensors)
}

/// Either end of a transfer, as `End` is in `speeds/actors.py`.
struct End(Vec<Tensor>);

#[actor]
impl End {
    fn new() -> Self {
        Self(Vec::new())
    }

    fn allocate(&mut self, count: usize, bytes: usize) -> Result<()> {
        self.0 = stamped(Workload { count, bytes })?;
        Ok(())
    }

    fn produce(&self) -> Result<Tensors> {
        Ok(Tensors::new(&self.0)?)
    }

    fn consume(&self, tensors: Tensors) -> usize {
        read_pages(tensors.as_slice(), 0);
        tensors.len()
    }
}

fn times<T>(runs: usize, mut work: impl FnMut() -> Result<T>) -> Result<Vec<f64>> {
    (0..runs).map(|_| seconds(|| work().map(black_box).map(drop))).collect()
}

fn store(client: &Client, workload: Workload, runs: usize) -> Result<Vec<f64>> {
    let tensors = stamped(workload)?;
    let round_trip = || {
        let owner = client.put(&tensors)?;
        let got = client.get(owner.handle())?;
        Ok(owner.release().map(|()| got)?)
    };
    let times = times(runs, round_trip)?;
    for (got, sent) in round_trip()?.as_slice().iter().zip(&tensors) {
        ensure!(got.as_bytes()? == sent.as_bytes()?, "the bytes that arrived are wrong");
    }
    Ok(times)
}

fn all_reduce(group: &Communicator, workload: Workload, runs: usize) -> Result<Vec<f64>> {
    let length = workload.bytes / DType::F32.size();
    let values = Tensor::from_vec(vec![1.5f32; length], &[length])?;
    let tensors = (0..workload.count).map(|_| group.device().upload(&values));
    let mut tensors = tensors.collect::<Result<Vec<_>, _>>()?;
    let times = times(runs, || Ok(group.all_reduce_many(&mut tensors, ReduceOp::Sum)?))?;
    for tensor in &tensors {
        ensure!(tensor.to_vec::<f32>()?.iter().all(|&sum| sum == 1.5), "a sum is wrong");
    }
    Ok(times)
}

fn serve(ray: &Ray, client: &Client) -> Result<()> {
    let (producer, consumer) = (End::remote().spawn(ray)?, End::remote().spawn(ray)?);
    let python = PythonActor::remote("speeds.actors", "EndForRust", ()).spawn(ray)?;
    let device = Device::open(DeviceIndex(0))?;
    let group =
        Communicator::from_root_info(device, &RootInfo::generate(device)?, 0, 1, &Options::new())?;
    for line in io::stdin().lines() {
        let line = line?;
        let [job, count, bytes, runs] = Vec::from_iter(line.split(' '))[..] else {
            bail!("{line:?} is no job")
        };
        let (count, bytes, runs) = (count.parse()?, bytes.parse()?, runs.parse()?);
        let check = |got| {
            ensure!(got == count, "{got} of {count} tensors arrived");
            Ok(())
        };
        let times = match job {
            "store" => store(client, Workload { count, bytes }, runs),
            "all-reduce" => all_reduce(&group, Workload { count, bytes }, runs),
            "refs" => {
                producer.allocate(count, bytes).get()?;
                times(runs, || check(consumer.consume(producer.produce()).get()?))
            }
            "to-python" => {
                let tensors = Tensors::new(&stamped(Workload { count, bytes })?)?;
                times(runs, || check(python.call("consume", (&tensors,)).get()?))
            }
            _ => bail!("there is no job {job:?}"),
        };
        producer.allocate(0, 0).get()?;
        println!("{}", Vec::from_iter(times?.iter().map(f64::to_string)).join(" "));
    }
    Ok(())
}

fn main() -> Result<()> {
    let ray = ray_ascend::init()?;
    println!("{}\n{}", ray.address(), ray.python_job_config()?);
    serve(&ray, &Client::from_env()?)
}
