//! What the safe layer adds to a warm queued all-reduce, beside the raw call alone. Both run on a
//! CANN that does nothing, so their difference is all ours. Neither time says anything about an NPU.

use std::hint::black_box;
use std::{env, ptr};

use ascend_tensor::{DType, Device, DeviceIndex};
use criterion::Criterion;
use hccl::{Communicator, Options, ReduceOp, RootInfo};
use hccl_sys::{HcclDataType, HcclReduceOp};

const COUNT: usize = 1024;

fn main() {
    let cann = tempfile::tempdir().unwrap();
    testkit::install_idle_cann(cann.path());
    // SAFETY: the program has started no thread yet.
    unsafe {
        env::set_var("ASCEND_HOME_PATH", cann.path());
        env::remove_var("RAY_ASCEND_SIM");
    }
    let device = Device::open(DeviceIndex(0)).unwrap();
    let root = RootInfo::generate(device).unwrap();
    let communicator =
        Communicator::from_root_info(device, &root, 0, 2, &Options::new().check(false)).unwrap();
    let mut tensor = device.empty(DType::F32, &[COUNT]).unwrap();

    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("queued all-reduce");
    group.bench_function("raw", |bencher| {
        let library = cann::Cann::get().unwrap().libraries.open_hccl().unwrap();
        // SAFETY: the stand-in has HCCL's signatures, and is never unloaded.
        let hccl = unsafe { hccl_sys::Functions::resolve(|name| library.symbol(name)) };
        let (data, none) = (tensor.as_ptr().cast_mut().cast(), ptr::null_mut());
        let (dtype, op) = (HcclDataType::HCCL_DATA_TYPE_FP32, HcclReduceOp::HCCL_REDUCE_SUM);
        // SAFETY: this library looks at none of its arguments.
        bencher.iter(|| unsafe {
            hccl.HcclAllReduce(black_box(data), data, COUNT as u64, dtype, op, none, none)
        });
    });
    group.bench_function("safe", |bencher| {
        bencher.iter(|| {
            communicator.queued().all_reduce(black_box(&mut tensor), ReduceOp::Sum).unwrap()
        });
    });
    group.finish();
    criterion.final_summary();
}
