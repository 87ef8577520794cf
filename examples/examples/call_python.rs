//! A Rust driver calls the Python actor in `python/tokenizer.py`.

use anyhow::Result;
use ray_ascend::ray::PythonActor;
use serde_bytes::ByteBuf;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let ray = ray_ascend::init()?;
    let tokenizer = PythonActor::remote("tokenizer", "Tokenizer", (["to", "be", "or"],))
        .env("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/python"))
        .spawn(&ray)?;

    let ids: Vec<u32> = tokenizer.call("encode", ("to be or",)).get()?;
    println!("{ids:?}");
    let packed: ByteBuf = tokenizer.call("pack", ("or to",)).await?;
    println!("{packed:?}");
    let unknown = tokenizer.call::<Vec<u32>>("encode", ("not",)).await.unwrap_err();
    println!("{:?}: {}", unknown.kind(), unknown.to_string().lines().last().unwrap_or_default());
    Ok(())
}
