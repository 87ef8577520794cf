//! Casts and transposes by the NPU's operator, against those of the host.

use std::ffi::CString;

use ascend_sim::{Limit, calls, copied, inject, live};
use ascend_sim_cdylib::{Layout, Toolkit};
use ascend_tensor::DType::{BF16, F16, F32, U8};
use ascend_tensor::{DType, Device, DeviceIndex, Error, Tensor, bf16, f16, ipc};
use ray_ascend_weights::internals::{Job, copy};
use reshard::{Block, View};
use testkit::{Process, hear, role, say};

use crate::on_device::alone;
use crate::support::try_routes;

const SIMULATED: (&str, &str) = ("RAY_ASCEND_SIM", "2");
const SOURCE_BYTES: usize = 12 << 20;
const TARGET_BYTES: usize = 20 << 20;
const MOST_EXTRA_MEMORY: u64 = 32 << 20;

fn device(index: u32) -> Device {
    Device::open(DeviceIndex(index)).unwrap()
}

/// Bytes of which no four are a NaN.
fn source() -> Tensor {
    let mix = |at: u32| (at.wrapping_mul(0x9E37_79B1) ^ at >> 7) & 0xBFFF_FFFF;
    let words: Vec<u32> = (0..SOURCE_BYTES as u32 / 4).map(mix).collect();
    Tensor::from_owner(words.into_iter().flat_map(u32::to_ne_bytes).collect::<Vec<_>>())
}

fn blank() -> Tensor {
    Tensor::from_vec(vec![0xAAu8; TARGET_BYTES], &[TARGET_BYTES]).unwrap()
}

fn job(dtypes: [DType; 2], extent: &[usize], [from, to]: [(usize, &[usize]); 2]) -> Job {
    let view = |(start, strides): (usize, &[usize])| View { start, strides: strides.into() };
    let block = Block { extent: extent.into(), from: view(from), to: view(to) };
    Job { from: (0, dtypes[0]), to: (0, dtypes[1]), block }
}

/// Each kind that plain copies cannot do. They start at odd places, and most take several tiles.
fn jobs() -> Vec<Job> {
    let reversed: Vec<usize> = (0..10).map(|axis| 1 << axis).collect();
    vec![
        job([F32, BF16], &[3_000_001], [(3, &[1]), (1, &[1])]),
        job([F32, F16], &[1000, 900], [(101, &[3000, 1]), (3_100_007, &[1001, 1])]),
        job([F32, BF16], &[1100, 1300], [(5, &[1, 1111]), (4_200_001, &[1303, 1])]),
        job([BF16, BF16], &[1500, 1300], [(7, &[1, 1500]), (5_700_001, &[1300, 1])]),
        job([U8, U8], &[700_000, 3], [(9, &[17, 1]), (16_000_001, &[5, 1])]),
        job([F32, F32], &[2; 10], [(1, &reversed), (5_000_001, &View::dense(0, &[2; 10]).strides)]),
        job([F32, BF16], &[1], [(11, &[1]), (10_400_001, &[1])]),
    ]
}

/// How the bytes of some jobs went.
#[derive(Debug, PartialEq)]
struct Traffic {
    by_device: u64,
    to_host: u64,
    to_device: u64,
}

impl Traffic {
    /// Checks that the jobs write from `on_npu` to `target` what they write on the host.
    fn of(jobs: &[Job], on_npu: &Tensor, mut target: Tensor) -> Self {
        on_npu.device().into_iter().for_each(try_routes);
        let before = copied();
        let by_device = copy(&[on_npu], &mut [&mut target], jobs).unwrap();
        let (after, mut expected) = (copied(), blank());
        copy(&[&source()], &mut [&mut expected], jobs).unwrap();
        assert!(target.to_bytes().unwrap() == expected.to_bytes().unwrap());
        let (to_host, to_device) =
            (after.to_host - before.to_host, after.to_device - before.to_device);
        Self { by_device, to_host, to_device }
    }

    fn within_device() -> Self {
        let [source, target] = [source(), blank()].map(|one| device(0).upload(&one).unwrap());
        Self::of(&jobs(), &source, target)
    }

    fn none_through_host() -> Self {
        let by_device = jobs().iter().map(|job| job.bytes_read() as u64).sum();
        Self { by_device, to_host: 0, to_device: 0 }
    }
}

#[test]
fn casts_transposes_and_narrow_rows_stay_on_the_device_in_bounded_memory() {
    for chip in ["Ascend910B3", "Ascend910_9391", "Ascend950PR"] {
        alone(chip, [SIMULATED, ("RAY_ASCEND_SIM_CHIP", chip)], || {
            assert_eq!(Traffic::within_device(), Traffic::none_through_host());
            // What was freed is still in the cache, so this is the most that there ever was.
            let extra = live().device_bytes - (SOURCE_BYTES + TARGET_BYTES) as u64;
            assert!(extra <= MOST_EXTRA_MEMORY, "{extra}");
        });
    }
}

#[test]
fn only_the_result_crosses_to_the_cpu_and_small_ones_cross_together() {
    alone("counter", [SIMULATED], || {
        let on_npu = device(0).upload(&source()).unwrap();
        let written = jobs().iter().map(|job| job.block.elements() * job.to.1.size()).sum();
        let Traffic { by_device, to_host, .. } = Traffic::of(&jobs(), &on_npu, blank());
        assert_eq!(by_device, Traffic::none_through_host().by_device);
        // Each tile is padded to 64 bytes.
        assert!((written..written + 2048).contains(&(to_host as usize)), "{to_host}");

        let small = |at: usize| job([F32, BF16], &[100], [(at * 100, &[1]), (at * 101, &[1])]);
        let before = calls("aclrtMemcpy*");
        Traffic::of(&Vec::from_iter((0..3000).map(small)), &on_npu, blank());
        assert_eq!(calls("aclrtMemcpy*") - before, 1);
    });
}

/// Each line has a float32, and what torch makes of it as bfloat16 and as float16.
fn edge_values_round_as_in_torch() -> u64 {
    let table = include_str!("../../../device/tensor/src/cpu/casts.txt");
    let parse = |hex| u32::from_str_radix(hex, 16).unwrap();
    let rows = Vec::from_iter(table.lines().map(|line| Vec::from_iter(line.split(' ').map(parse))));
    let values = Tensor::from_vec(rows.iter().map(|row| row[0]).collect(), &[rows.len()]).unwrap();
    let (source, mut by_device) = (device(0).upload(&values).unwrap(), 0);
    for (dtype, column) in [(BF16, 1), (F16, 2)] {
        let mut target = device(0).empty(DType::U16, &[rows.len()]).unwrap();
        let cast = job([F32, dtype], &[rows.len()], [(0, &[1]); 2]);
        by_device += copy(&[&source], &mut [&mut target], &[cast]).unwrap();
        let is_nan = |bits| match dtype {
            BF16 => bf16::from_bits(bits).is_nan(),
            _ => f16::from_bits(bits).is_nan(),
        };
        for (row, bits) in rows.iter().zip(target.to_vec::<u16>().unwrap()) {
            let expected = row[column] as u16;
            assert!(bits == expected || is_nan(bits) && is_nan(expected), "{row:x?}: {bits:x}");
        }
    }
    by_device
}

#[test]
fn edge_values_round_as_in_torch_and_a_device_that_saturates_leaves_them_to_the_host() {
    alone("A2", [SIMULATED], || {
        assert!(edge_values_round_as_in_torch() > 0);
        let address = ascend_sim::symbol(c"aclrtSetDeviceSatMode").unwrap().as_ptr();
        // SAFETY: this is the function's prototype.
        let set_mode: extern "C" fn(u32) -> i32 = unsafe { std::mem::transmute(address) };
        assert_eq!((set_mode(0), edge_values_round_as_in_torch()), (0, 0));
    });
    for chip in ["Ascend910A", "Ascend310P3"] {
        alone(chip, [SIMULATED, ("RAY_ASCEND_SIM_CHIP", chip)], || {
            assert_eq!((edge_values_round_as_in_torch(), calls("aclnn*")), (0, 0));
        });
    }
}

#[test]
fn the_host_gives_the_same_bytes_when_the_operator_is_missing_or_refuses() {
    let all = Traffic::none_through_host().by_device;
    for (fault, by_device) in [
        ("aclnnCast=missing", 0),
        ("aclrtGetDeviceSatMode=missing", 0),
        ("aclCreateTensor=561000", 0),
        ("aclnnCastGetWorkspaceSize=161002", 0),
        // The trial makes three calls.
        ("aclnnCastGetWorkspaceSize@5=561103", all - jobs()[0].bytes_read() as u64),
    ] {
        alone(fault, [SIMULATED, ("RAY_ASCEND_SIM_FAULTS", fault)], || {
            assert_eq!(Traffic::within_device().by_device, by_device);
        });
    }
    alone("to the CPU", [SIMULATED], || {
        let on_npu = device(0).upload(&source()).unwrap();
        try_routes(device(0));
        inject("aclnnCastGetWorkspaceSize@2=561103").unwrap();
        assert!((1..all).contains(&Traffic::of(&jobs(), &on_npu, blank()).by_device));
        inject("aclnnCastGetWorkspaceSize=161002").unwrap();
        assert_eq!(Traffic::of(&jobs(), &on_npu, blank()).by_device, 0);
    });
    alone("no room", [SIMULATED], || {
        ascend_sim::set_limit(Limit::MemoryMb, 40);
        assert_eq!(Traffic::within_device().by_device, 0);
    });
    let greedy = [SIMULATED, ("RAY_ASCEND_SIM_QUIRKS", "large-workspace")];
    alone("greedy", greedy, || assert_eq!(Traffic::within_device().by_device, 0));
    alone("second phase", [SIMULATED, ("RAY_ASCEND_SIM_FAULTS", "aclnnCast@5=561003")], || {
        assert_eq!(Traffic::within_device().by_device, all - jobs()[0].bytes_read() as u64);
    });
}

#[test]
fn a_kernel_that_fails_is_an_error_and_leaves_its_target_undefined() {
    alone("failing", [SIMULATED, ("RAY_ASCEND_SIM_FAULTS", "aclnnCast@5=fail")], || {
        let [source, mut target] = [source(), blank()].map(|one| device(0).upload(&one).unwrap());
        let error = copy(&[&source], &mut [&mut target], &jobs()).unwrap_err();
        assert!(error.to_string().contains("a queued aclnnCast failed"), "{error}");
        assert!(matches!(target.to_bytes(), Err(Error::Undefined)));
        assert_eq!(Traffic::of(&jobs(), &source, device(0).upload(&blank()).unwrap()).to_host, 0);
    });
}

#[test]
fn the_operator_is_found_in_each_release_of_cann_and_may_be_absent() {
    for (name, toolkit, has_operator) in [
        ("8.2", Toolkit::new(Layout::Classic), true),
        ("8.5", Toolkit::new(Layout::Split).without("libopapi.so"), true),
        ("no kernels", Toolkit::new(Layout::Classic).without("libopapi.so"), false),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let installed = role().is_none().then(|| toolkit.install(&folder).unwrap().variables());
        let variables = installed.into_iter().flatten().chain([("RAY_ASCEND_SIM", "".into())]);
        alone(name, variables, || {
            assert_eq!(Traffic::within_device() == Traffic::none_through_host(), has_operator);
        });
    }
}

#[test]
fn another_devices_memory_is_read_only_by_queued_copies() {
    if role().as_deref() == Some("exporter") {
        let mut snapshot = ipc::allocate(device(1), SOURCE_BYTES).unwrap();
        snapshot.slice_mut(..SOURCE_BYTES).unwrap().copy_from(&source()).unwrap();
        let export = ipc::Export::new(&snapshot).unwrap();
        say(export.key().to_str().unwrap());
        return drop(hear());
    }
    alone("importer", [SIMULATED], || {
        let test = std::thread::current();
        let mut exporter = Process::spawn(testkit::test_as(test.name().unwrap(), "exporter"));
        let key = CString::new(exporter.hear()).unwrap();
        // SAFETY: the exporter has just made the key, for this many bytes.
        let imported =
            unsafe { ipc::import(device(0), (device(1).physical_id(), &key), SOURCE_BYTES, None) }
                .unwrap();
        let on_npu = || device(0).upload(&blank()).unwrap();
        assert_eq!(Traffic::of(&jobs(), &imported, on_npu()), Traffic::none_through_host());
        assert!(Traffic::of(&jobs(), &imported, blank()).by_device > 0);
        assert!(live().device_bytes - TARGET_BYTES as u64 <= MOST_EXTRA_MEMORY);

        let plain = job([U8, U8], &[SOURCE_BYTES], [(0, &[1]); 2]);
        assert_eq!(Traffic::of(&[plain], &imported, blank()).to_host, SOURCE_BYTES as u64);
        inject("aclnnCastGetWorkspaceSize=161002").unwrap();
        assert_eq!(Traffic::of(&jobs(), &imported, on_npu()).by_device, 0);
    });
}

#[test]
fn the_host_goes_on_with_other_windows_while_one_crosses() {
    alone("windows", [SIMULATED, ("RAY_ASCEND_SIM_FAULTS", "aclnnCast=missing")], || {
        let on_npu = device(0).upload(&source()).unwrap();
        try_routes(device(0));
        ascend_sim::reset_counts();
        inject("aclrtMemcpy@1=hang").unwrap();
        std::thread::scope(|scope| {
            let copying = scope.spawn(|| Traffic::of(&jobs(), &on_npu, blank()));
            testkit::wait_until("another window has crossed", || copied().to_host > 0);
            ascend_sim::clear_faults();
            assert_eq!(copying.join().unwrap().by_device, 0);
        });
    });
}
