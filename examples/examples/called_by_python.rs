//! The Python driver in `python/read_tensors.py` calls a Rust actor and reads its tensors.
//!
//! `PYTHON` names a Python that has this cluster's Ray and `openyuanrong-datasystem`.

use std::env;
use std::process::Command;

use anyhow::{Result, ensure};
use ray_ascend::yr::Worker;
use ray_ascend::{Tensor, Tensors, actor};

struct Squares;

#[actor]
impl Squares {
    fn new() -> Self {
        Self
    }

    fn total(&self, tensors: Tensors) -> Result<i32> {
        Ok(tensors.as_slice()[0].to_vec::<i32>()?.iter().sum())
    }

    fn up_to(&self, end: i32) -> Result<Tensors> {
        ensure!(end >= 0, "{end} is negative");
        let squares: Vec<_> = (0..end).map(|number| number * number).collect();
        Ok(Tensors::new([("squares", &Tensor::from_slice(&squares, &[squares.len()])?)])?)
    }
}

fn main() -> Result<()> {
    let store = Worker::start()?;
    let (host, port) = (store.address().ip().to_string(), store.address().port().to_string());
    let variables = [("YR_DS_WORKER_HOST", host), ("YR_DS_WORKER_PORT", port)];
    let with_variable =
        |config: ray_ascend::ray::Config, (name, value)| config.default_env(name, value);
    let ray = variables.clone().into_iter().fold(ray_ascend::config()?, with_variable).init()?;

    let mut python = Command::new(env::var_os("PYTHON").unwrap_or("python3".into()));
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/python/read_tensors.py"));
    python.args([ray.address(), &ray.python_job_config()?]).envs(variables);
    ensure!(python.status()?.success(), "the Python driver failed");
    Ok(())
}
