//! Drives the Python actors of `rust_callees.py`, and prints each check that it has passed.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ray_ascend::ray::{PythonActor, Ray};
use ray_ascend::{Store, Tensors};

use crate::{Batch, Peer, pattern};

const LARGE: usize = 8 << 20;

pub(crate) fn run(ray: &Ray, rust_starts_the_store: bool) -> Result<()> {
    if !rust_starts_the_store {
        let starter = PythonActor::remote("rust_callees", "Callee", (0,)).spawn(ray)?;
        starter.call::<()>("start_store", ()).get()?;
        starter.kill()?;
    }
    let store = Store::start(ray)?;
    let sent = Tensors::new([("a", &pattern(1, LARGE)?), ("b", &pattern(2, 10)?)])?;

    let python = PythonActor::remote("rust_callees", "Callee", (&sent,)).spawn(ray)?;
    let first: Tensors = python.call("first", ()).get()?;
    ensure!(first["a"].as_bytes()? == sent["a"].as_bytes()?);
    println!("a constructor takes tensors");

    let inverted = python.call::<Tensors>("invert", (&sent,));
    let got = inverted.get()?;
    for (name, tensor) in &sent {
        let expected: Vec<u8> = tensor.as_bytes()?.iter().map(|byte| !byte).collect();
        ensure!(got[name].as_bytes()? == expected);
    }
    let rust = Peer::remote(&got).name("peer").spawn(ray)?;
    ensure!(rust.first().get()?["a"].as_bytes()? == got["a"].as_bytes()?);
    let asked: Tensors = python.call("ask_rust", ("peer",)).get()?;
    ensure!(asked["pattern"].as_bytes()? == pattern(9, 1000)?.as_bytes()?);
    println!("tensors pass both ways");

    let batch = Batch { step: 4, tokens: vec![pattern(3, 100_000)?, pattern(4, 3)?] };
    let next: Batch = python.call("next_step", (&batch,)).get()?;
    ensure!(next.step == 5 && next.tokens[1].as_bytes()? == batch.tokens[0].as_bytes()?);
    println!("a struct holds tensors");

    python.call::<()>("publish", ("policy", 7)).get()?;
    let (version, columns) = rust.pull_columns("policy").get()?;
    let columns: Vec<f32> =
        columns.to_vec::<ray_ascend::tensor::bf16>()?.iter().map(|one| one.to_f32()).collect();
    ensure!((version, columns) == (7, vec![2.0, 3.0, 8.0, 9.0, 14.0, 15.0, 20.0, 21.0]));
    println!("weights arrive");

    let used =
        || -> Result<u64> { Ok(store.stats()?.values().filter_map(|one| one.used_bytes).sum()) };
    let held = python.call::<Tensors>("make", (8 * LARGE,));
    wait_until(|| Ok(used()? >= 8 * LARGE as u64))?;
    drop(held);
    wait_until(|| Ok(used()? < 8 * LARGE as u64))?;
    println!("a result is freed with its ref");
    Ok(())
}

/// It gives up well before a lease or a time to live could run out.
fn wait_until(is_so: impl Fn() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_so()? {
        ensure!(start.elapsed() < Duration::from_secs(20), "it never became so");
        thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}
