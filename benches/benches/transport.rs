//! Put, get by a second client, and a read of every page, on the real datasystem, beside one
//! memcpy of the same bytes. Making the contents and releasing the object are not timed.

use std::time::{Duration, Instant};

use ascend_tensor::DType;
use benches::{Workload, read_pages, stamp};
use criterion::{Bencher, Criterion, SamplingMode, Throughput};
use yr_transport::{Client, Owner, PutOptions, Worker};

/// Python ray-ascend's headline, one large tensor, and one small one.
const WORKLOADS: [Workload; 3] = [
    Workload { count: 9216, bytes: 32 << 10 },
    Workload { count: 1, bytes: 256 << 20 },
    Workload { count: 1, bytes: 4 << 10 },
];

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    yr_transport::setup(|line| eprintln!("{line}")).unwrap();
    let worker = Worker::start().unwrap();
    let (sender, reader) = (worker.connect().unwrap(), worker.connect().unwrap());

    for workload in WORKLOADS {
        let mut group = criterion.benchmark_group(workload.to_string());
        group.throughput(Throughput::Bytes(workload.total() as u64));
        group.sampling_mode(SamplingMode::Flat).sample_size(20);
        group.warm_up_time(Duration::from_secs(1)).measurement_time(Duration::from_secs(3));

        let whole = Workload { count: 1, bytes: workload.total() };
        let (mut source, mut target) = (whole.tensors().unwrap(), whole.tensors().unwrap());
        group.bench_function("memcpy", |bencher| {
            each_run(bencher, |run| {
                stamp(&mut source, run).unwrap();
                let start = Instant::now();
                target[0].as_bytes_mut().unwrap().copy_from_slice(source[0].as_bytes().unwrap());
                read_pages(&target, run);
                start.elapsed()
            });
        });

        let mut tensors = workload.tensors().unwrap();
        group.bench_function("put+get", |bencher| {
            each_run(bencher, |run| {
                stamp(&mut tensors, run).unwrap();
                time_transfer(&reader, run, || sender.put(&tensors).unwrap())
            });
        });

        let mut targets = workload.tensors().unwrap();
        group.bench_function("get-into", |bencher| {
            stamp(&mut tensors, 0).unwrap();
            let owner = sender.put(&tensors).unwrap();
            bencher.iter(|| reader.get_into(owner.handle(), &mut targets).unwrap());
            read_pages(&targets, 0);
        });

        let names: Vec<String> = (0..workload.count).map(|index| index.to_string()).collect();
        group.bench_function("in-place", |bencher| {
            each_run(bencher, |run| {
                let layouts = names.iter().map(|name| (name, DType::U8, [workload.bytes]));
                let mut draft = sender.allocate(layouts).unwrap();
                stamp(draft.tensors_mut(), run).unwrap();
                time_transfer(&reader, run, || draft.publish().unwrap())
            });
        });
        group.finish();
    }

    // Tensors with no bytes, inside their handle: all that is left is the table.
    let (empty, inline) = (
        Workload { count: 9216, bytes: 0 }.tensors().unwrap(),
        PutOptions::new().inline_limit(1 << 20),
    );
    let put = || sender.put_with(&empty, &inline).unwrap();
    criterion.bench_function("table/write 9216", |bencher| bencher.iter(put));
    let owner = put();
    criterion.bench_function("table/read 9216", |bencher| {
        bencher.iter(|| reader.get(owner.handle()).unwrap())
    });
    criterion.final_summary();
}

fn each_run(bencher: &mut Bencher, mut time: impl FnMut(usize) -> Duration) {
    let mut runs = 0..;
    bencher.iter_custom(|count| runs.by_ref().take(count as usize).map(&mut time).sum());
}

fn time_transfer(reader: &Client, run: usize, put: impl FnOnce() -> Owner) -> Duration {
    let start = Instant::now();
    let owner = put();
    let received = reader.get(owner.handle()).unwrap();
    read_pages(received.as_slice(), run);
    let elapsed = start.elapsed();
    drop(received);
    owner.release().unwrap();
    elapsed
}
