//! Allocation and copies.

use crate::client::*;
use crate::job::{Job, on_device};

#[test]
fn the_host_faults_on_a_device_address() {
    Job::of(1).expecting_signal(0, libc::SIGSEGV).run(|rank| {
        rank.set_device();
        // SAFETY: none is needed. The process is meant to die here, without a core file.
        unsafe {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            (allocate(64) as *const u8).read_volatile();
        }
    });
}

#[test]
fn fresh_memory_is_garbage_and_barely_aligned() {
    on_device(|| {
        let (a, b) = (allocate(1 << 20), allocate(1 << 20));
        assert_eq!([a % 128, b % 128], [64; 2]);
        ok!(aclrtMemset(a + 300_000, 1, 0, 1));
        let (a, b) = (download::<u8>(a, 1 << 20), download::<u8>(b, 1 << 20));
        assert_eq!(a.iter().filter(|&&byte| byte == 0).count(), 1);
        assert_ne!(a[0], b[0]);
        let pinned = get!(out => aclrtMallocHost(out, 100));
        // SAFETY: the buffer is host memory of 100 bytes.
        assert!(!unsafe { std::slice::from_raw_parts(pinned as *const u8, 100) }.contains(&0));
    });
}

#[test]
fn memory_is_accounted_with_its_padding_and_runs_out() {
    for (chip, footprint) in [("Ascend910B3", 96), ("Ascend950PR", 64)] {
        let job = Job::of(1).env("RAY_ASCEND_SIM_CHIP", chip).env("RAY_ASCEND_SIM_MEMORY_MB", "1");
        job.run(|rank| {
            rank.set_device();
            let (buffer, mut scratch) = (allocate(33), 0_usize);
            let free = get!(out => aclrtGetMemInfo(1, out, &raw mut scratch));
            assert_eq!((scratch, scratch - free), (1 << 20, footprint));
            fails!(207_001, "out of memory", aclrtMalloc(&raw mut scratch, (1 << 20) - 32, 0));
            fails!(207_001, "out of memory", aclrtMalloc(&raw mut scratch, usize::MAX, 0));
            ok!(aclrtFree(buffer));
            allocate((1 << 20) - 32);
        });
    }
}

#[test]
fn bad_allocations_frees_and_copies_are_refused() {
    on_device(|| {
        let (buffer, stream, mut host) = (allocate(8), new_stream(), [0_usize; 2]);
        let (host, pinned) = (host.as_mut_ptr(), get!(out => aclrtMallocHost(out, 8)));
        misused!(100_000, "size is 0", aclrtMalloc(host, 0, 0));
        misused!(107_000, "no policy", aclrtMalloc(host, 1, 8));
        misused!(100_000, "null", aclrtFree(0));
        misused!(107_000, "not the start", aclrtFree(buffer + 1));
        misused!(107_000, "Pinned", aclrtFree(pinned));
        misused!(107_000, "Device", aclrtFreeHost(buffer));
        misused!(107_000, "overrun", aclrtMemcpy(host, 16, buffer, 9, TO_HOST));
        misused!(107_000, "stated 4", aclrtMemcpy(host, 4, buffer, 8, TO_HOST));
        misused!(107_000, "overlap", aclrtMemcpy(buffer, 8, buffer + 1, 4, ON_DEVICE));
        misused!(0, "the kind is host to device", aclrtMemcpy(host, 8, buffer, 8, TO_DEVICE));
        misused!(107_000, "the kind is", aclrtMemcpyAsync(pinned, 8, buffer, 8, TO_DEVICE, stream));
        misused!(207_000, "host-to-host", aclrtMemcpyAsync(pinned, 8, host, 8, 0, stream));
        misused!(107_000, "host memory", aclrtMemset(host, 8, 0, 8));
        ok!(aclrtMemcpy(0, 0, 0, 0, TO_HOST));
        ok!(aclrtFree(buffer));
        misused!(107_000, "not the start", aclrtFree(buffer));
        misused!(107_000, "is freed", aclrtMemcpy(host, 8, buffer, 8, TO_HOST));
    });
}

#[test]
fn another_devices_memory_needs_peer_access() {
    on_device(|| {
        let (theirs, mut host) = (upload(&[5_u8]), 0_u8);
        ok!(aclrtSetDevice(1));
        let ours = allocate(1);
        misused!(107_000, "is on device 0", aclrtMemcpy(&raw mut host, 1, theirs, 1, TO_HOST));
        misused!(107_000, "not Device(1)", aclrtFree(theirs));
        misused!(107_000, "no peer access", aclrtMemcpy(ours, 1, theirs, 1, ON_DEVICE));
        ok!(aclrtDeviceEnablePeerAccess(0, 0));
        ok!(aclrtMemcpy(ours, 1, theirs, 1, ON_DEVICE));
        assert_eq!(download::<u8>(ours, 1), [5]);
    });
}

#[test]
fn a_queued_copy_is_deferred_only_with_pinned_memory() {
    on_device(|| {
        let (buffer, stream, mut pageable) = (upload(&[5_u8]), new_stream(), 0_u8);
        let pinned = get!(out => aclrtMallocHost(out, 1)) as *const u8;
        // SAFETY: the buffer is host memory, and no copy runs while it is read.
        let read_pinned = || unsafe { pinned.read_volatile() };
        ok!(aclrtMemcpyAsync(pinned, 1, buffer, 1, TO_HOST, stream));
        assert_ne!(read_pinned(), 5);
        ok!(aclrtMemcpyAsync(&raw mut pageable, 1, buffer, 1, TO_HOST, stream));
        assert_eq!([read_pinned(), pageable], [5; 2]);
    });
}

#[test]
fn a_free_waits_for_no_stream() {
    on_device(|| {
        let (source, copy, stream) = (upload(&[5_u8]), allocate(1), new_stream());
        ok!(aclrtMemcpyAsync(copy, 1, source, 1, ON_DEVICE, stream));
        misused!(0, "frees memory that a queued aclrtMemcpyAsync reads", aclrtFree(source));
        fails!(507_013, "freed before it ran", aclrtSynchronizeStream(stream));
        assert_ne!(download::<u8>(copy, 1), [5]);
    });
}
