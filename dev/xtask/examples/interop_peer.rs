//! The Rust side of `cargo xtask interop`.
//!
//! It starts a worker and prints its port. Then, for each handle on its input, it prints what it
//! read, and the handle of the same tensors put anew in upstream's layout.

use std::io;

use anyhow::Result;
use serde_json::json;
use yr_transport::{Format, PutOptions, Worker};

fn main() -> Result<()> {
    let worker = Worker::start()?;
    let client = worker.connect()?;
    println!("{}", worker.address().port());

    let mut owners = Vec::new();
    for line in io::stdin().lines() {
        let tensors = client.get(&serde_json::from_str(&line?)?)?;
        let mut read = Vec::new();
        for tensor in tensors.as_slice() {
            read.push(json!([tensor.dtype().name(), tensor.shape(), tensor.as_bytes()?]));
        }
        let owner = client.put_with(tensors.iter(), &PutOptions::new().format(Format::Upstream))?;
        println!("{}", json!({ "read": read, "handle": owner.handle() }));
        owners.push(owner);
    }
    Ok(())
}
