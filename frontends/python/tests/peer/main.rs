//! The Rust side of `test_rust.py`: actors for a Python driver, and a driver of Python actors.

mod driver;

use std::collections::BTreeMap;
use std::io::Read;
use std::{env, io, thread};

use anyhow::{Result, bail};
use ray_ascend::weights::{Layout, Piece, PullOptions, Puller};
use ray_ascend::{DType, Store, Tensor, Tensors, actor};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Batch {
    step: u32,
    tokens: Vec<Tensor>,
}

fn pattern(seed: u8, bytes: usize) -> Result<Tensor> {
    let values: Vec<u8> = (0..bytes).map(|index| (index % 251) as u8 ^ seed).collect();
    Ok(Tensor::from_vec(values, &[bytes])?)
}

struct Peer {
    store: Option<Store>,
    first: Tensors,
}

#[actor]
impl Peer {
    fn new(first: Tensors) -> Self {
        Self { store: None, first }
    }

    fn first(&self) -> Tensors {
        self.first.clone()
    }

    fn start_store(&mut self) -> Result<()> {
        let ray = ray_ascend::ray::Ray::current().expect("this is an actor");
        self.store = Some(Store::start(&ray)?);
        Ok(())
    }

    fn make(&self, seed: u8, bytes: usize) -> Result<Tensors> {
        Ok(Tensors::new([("pattern", &pattern(seed, bytes)?)])?)
    }

    fn echo(&self, tensors: Tensors) -> Tensors {
        tensors
    }

    fn rows_of(&self, batch: Tensors, column: String) -> Result<Vec<Vec<i64>>> {
        let column = batch.ragged(&column)?;
        (0..column.len()).map(|row| Ok(column.row(row)?.to_vec()?)).collect()
    }

    fn next_step(&self, mut batch: Batch) -> Batch {
        batch.tokens.reverse();
        Batch { step: batch.step + 1, ..batch }
    }

    fn with_count(&self, tensor: Tensor, key: String) -> (Tensor, BTreeMap<String, u32>) {
        (tensor, [(key, 0)].into())
    }

    fn are_on_npu(&self, tensors: Tensors) -> BTreeMap<String, bool> {
        tensors.into_iter().map(|(name, tensor)| (name, !tensor.is_cpu())).collect()
    }

    fn pause(&self, seconds: u64) {
        thread::sleep(std::time::Duration::from_secs(seconds));
    }

    fn fail(&self) -> Result<Tensors> {
        bail!("as asked")
    }

    /// Pulls two columns of the 4 × 6 matrix `w`, as bfloat16.
    fn pull_columns(&self, name: String) -> Result<(u64, Tensor)> {
        let mut layout = Layout::new();
        layout.insert("columns", [4, 2], [Piece::of("w", [4, 6]).narrow(1, 2..4)])?;
        let mut columns = Tensor::zeros(DType::BF16, &[4, 2])?;
        let (client, options) =
            (ray_ascend::store_client()?, PullOptions::new().team("alone", 0, 1));
        let version =
            Puller::new(name, layout).pull(&client, [("columns", &mut columns)], &options)?;
        Ok((version, columns))
    }
}

/// The actor of the manual's example.
struct Rollouts;

#[actor]
impl Rollouts {
    fn new(_seed: u64) -> Self {
        Self
    }

    fn generate(&self, batch: Tensors) -> Result<Tensors> {
        Ok(Tensors::new([("tokens", &batch["prompts"])])?)
    }
}

fn main() -> Result<()> {
    let ray = ray_ascend::init()?;
    match env::args().nth(1).as_deref() {
        // Keeps a cluster for a Python driver, until its input ends.
        Some("serve") => {
            println!("{}\n{}", ray.address(), ray.python_job_config()?);
            Ok(io::stdin().read_to_end(&mut Vec::new()).map(drop)?)
        }
        Some(starter @ ("rust" | "python")) => driver::run(&ray, starter == "rust"),
        other => bail!("there is no role {other:?}"),
    }
}
