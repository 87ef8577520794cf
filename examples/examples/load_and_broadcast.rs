//! Both together, as in `ray-ascend demo`: a trainer's weights reach one worker through shared
//! memory, and the other by HCCL. Give it a safetensors file, or none for a tiny model.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use ray_ascend::{DType, Group, Store, Tensor, Tensors, actor, collective, safetensors};

type Layout = Vec<(DType, Vec<usize>)>;

struct Trainer(BTreeMap<String, Tensor>);

#[actor]
impl Trainer {
    fn new(file: Option<PathBuf>) -> Result<Self> {
        Ok(Self(match file {
            Some(file) => safetensors::load(file)?.tensors,
            None => {
                [("weight".into(), Tensor::from_vec((0..1 << 16).collect(), &[256, 256])?)].into()
            }
        }))
    }

    fn weights(&self) -> Result<Tensors> {
        Ok(Tensors::new(&self.0)?)
    }
}

struct Worker(Vec<Tensor>);

#[actor]
impl Worker {
    fn new() -> Self {
        Self(Vec::new())
    }

    fn upload(&mut self, weights: Tensors) -> Result<Layout> {
        self.0 = ray_ascend::device()?.upload_all(weights.as_slice())?;
        Ok(self.0.iter().map(|tensor| (tensor.dtype(), tensor.shape().to_vec())).collect())
    }

    fn broadcast(&mut self, layout: Layout) -> Result<()> {
        let group = collective::get("workers")?;
        if group.rank() != 0 {
            self.0 = group.device().empty_all(layout)?;
        }
        Ok(group.broadcast_many(&mut self.0, 0)?)
    }

    fn verify(&self, expected: Tensors) -> Result<usize> {
        for (held, (name, expected)) in self.0.iter().zip(expected.iter()) {
            ensure!(held.to_bytes()? == expected.as_bytes()?, "{name} differs");
        }
        Ok(self.0.iter().map(Tensor::byte_len).sum())
    }
}

fn main() -> Result<()> {
    let ray = ray_ascend::init()?;
    let _store = Store::start(&ray)?;
    let trainer = Trainer::remote(std::env::args_os().nth(1).map(PathBuf::from)).spawn(&ray)?;
    let spawn = || Worker::remote().resource("NPU", 1).spawn(&ray);
    let workers = [spawn()?, spawn()?];
    let _group = Group::create(&ray, "workers", &workers)?;

    let weights = trainer.weights();
    let layout = workers[0].upload(&weights);
    for broadcast in workers.each_ref().map(|worker| worker.broadcast(&layout)) {
        broadcast.get()?;
    }
    for (rank, worker) in workers.iter().enumerate() {
        println!("worker {rank} holds {} correct bytes", worker.verify(&weights).get()?);
    }
    Ok(())
}
