//! Counters, faults and the misuse log.

use std::thread;

use ascend_sim::{calls, clear_faults, inject, live};

use crate::client::*;
use crate::job::{Job, eventually, on_device};

#[test]
fn live_resources_and_calls_are_counted() {
    Job::of(1).run(|rank| {
        rank.join();
        let _ = (allocate(10), allocate(20), get!(out => aclrtMallocHost(out, 5)));
        get!(out => aclrtCreateEvent(out));
        let live = live();
        assert_eq!([live.contexts, live.streams, live.events, live.communicators], [1; 4]);
        assert_eq!([live.device_buffers, live.device_bytes], [2, 30]);
        assert_eq!([live.pinned_buffers, live.pinned_bytes], [1, 5]);
        assert_eq!([calls("aclrtMalloc"), calls("aclrtMalloc*"), calls("Hccl*")], [2, 3, 2]);
    });
}

#[test]
fn misuse_reaches_the_log_file() {
    Job::of(1).run(|rank| {
        misused!(100_001, "aclInit", aclrtSetDevice(0));
        let expected =
            format!("[{}] aclrtSetDevice: aclInit has not been called\n", std::process::id());
        assert_eq!(rank.wait_for("misuse"), expected.as_bytes());
    });
}

#[test]
fn faults_come_from_the_environment() {
    let faults = "aclrtSetDevice@2=507033, HcclBarrier=missing, HcclGetCommAsyncError=fail";
    Job::of(1).env("RAY_ASCEND_SIM_FAULTS", faults).run(|rank| {
        let group = rank.join();
        assert_eq!([c!(aclrtSetDevice(0)), c!(aclrtSetDevice(0))], [507_033, 0]);
        assert_eq!(get!(out => HcclGetCommAsyncError(group.comm, out)), 21);
        assert!(ascend_sim::symbol(c"HcclBarrier").is_none());
        clear_faults();
        assert!(ascend_sim::symbol(c"HcclBarrier").is_some());
    });
}

#[test]
fn a_hung_call_goes_on_when_faults_are_cleared() {
    on_device(|| {
        inject("aclrtSetDevice=hang").unwrap();
        let hung = thread::spawn(|| c!(aclrtSetDevice(1)));
        eventually(|| (calls("aclrtSetDevice") == 2).then_some(()));
        assert_eq!(live().contexts, 1);
        clear_faults();
        assert_eq!((hung.join().unwrap(), live().contexts), (0, 2));
    });
}

#[test]
fn a_malformed_fault_is_refused() {
    for fault in
        ["", "aclrtMalloc", "aclrtMalloc=0", "aclrtMalloc@0=1", "aclrtMalloc=x", "malloc=1"]
    {
        assert!(inject(fault).unwrap_err().to_string().contains("FUNCTION[@N]=ACTION"));
    }
}
