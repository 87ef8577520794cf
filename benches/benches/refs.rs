//! The driver's processor time for many refs, from their calls to their release. Ten times the refs
//! should take at most 12 times as long.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use ray_ascend::ray::{Ray, extension};
use ray_ascend::{Store, Tensor, actor, remote, store_client};
use rustix::time::{ClockId, clock_gettime};
use tokio::task::JoinSet;

const COUNTS: [usize; 3] = [1_000, 10_000, 100_000];
const TIMEOUT: Duration = Duration::from_secs(1800);
/// Just too large to travel inside its handle.
const TENSOR_BYTES: usize = 17 << 10;

struct Source;

#[actor]
impl Source {
    fn new() -> Self {
        Self
    }

    fn echo(&self, number: usize) -> usize {
        number
    }

    fn tensor(&self) -> Result<Tensor> {
        Ok(Tensor::from_vec(vec![1u8; TENSOR_BYTES], &[TENSOR_BYTES])?)
    }
}

#[remote]
fn owned_objects() -> Result<u64> {
    Ok(store_client()?.stats().objects_owned)
}

fn wait(ray: &Ray, source: &SourceHandle, count: usize) -> Result<()> {
    let refs: Vec<_> = (0..count).map(|number| source.echo(number)).collect();
    ensure!(ray.wait(&refs, count, TIMEOUT)?.len() == count);
    Ok(())
}

fn await_all(_: &Ray, source: &SourceHandle, count: usize) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        let tasks: JoinSet<_> =
            (0..count).map(|number| source.echo(number).into_future()).collect();
        let sum: usize = tasks.join_all().await.into_iter().sum::<Result<_, _>>()?;
        ensure!(sum == (0..count).sum::<usize>());
        Ok(())
    })
}

/// Each is dropped before its call has run.
fn free(_: &Ray, source: &SourceHandle, count: usize) -> Result<()> {
    (0..count).for_each(|_| drop(source.tensor()));
    source.ready().get()?;
    while extension::run_at_once(owned_objects::remote(), source)? > 0 {
        thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

fn processor_time() -> Result<Duration> {
    Ok(clock_gettime(ClockId::ProcessCPUTime).try_into()?)
}

fn main() -> Result<()> {
    // `cargo test` also runs this, without the flag.
    let counts = if std::env::args().any(|word| word == "--bench") { &COUNTS[..] } else { &[10] };
    let ray = ray_ascend::init()?;
    let (_store, source) = (Store::start(&ray)?, Source::remote().spawn(&ray)?);
    type Case = fn(&Ray, &SourceHandle, usize) -> Result<()>;
    for (name, case) in [("wait", wait as Case), ("await", await_all), ("free", free)] {
        case(&ray, &source, counts[0])?;
        let mut before = None;
        for &count in counts {
            let start = processor_time()?;
            case(&ray, &source, count)?;
            let seconds = (processor_time()? - start).as_secs_f64();
            let ratio =
                before.replace(seconds).map(|less| format!(", {:.1} times", seconds / less));
            println!("{name} {count}: {seconds:.3} s{}", ratio.unwrap_or_default());
        }
    }
    Ok(())
}
