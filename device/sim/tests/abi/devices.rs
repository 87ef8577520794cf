//! Initialisation, visible devices and contexts.

use std::thread;

use crate::client::*;
use crate::job::{Job, on_device};

#[test]
fn initialization_is_counted_and_finalize_ends_it_for_everyone() {
    Job::of(1).run(|_| {
        misused!(100_001, "aclInit has not been called", aclrtSetDevice(0));
        ok!(aclInit(0));
        assert_eq!([c!(aclInit(0)), c!(aclInit(0))], [100_002; 2]);
        assert_eq!(get!(out => aclFinalizeReference(out)), 2);
        ok!(aclrtSetDevice(0));
        ok!(aclFinalize());
        misused!(100_001, "finalized", aclrtSynchronizeDevice());
        assert_eq!([c!(aclFinalize()), c!(aclInit(0))], [100_037, 0]);
    });
}

#[test]
fn the_visible_list_is_read_as_cann_reads_it() {
    let cases: [(&str, &[usize]); 8] = [
        ("4,5,6,7", &[4, 5, 6, 7]),
        ("1,3,8", &[1, 3]),
        ("0,x,2", &[0]),
        ("0, 1", &[0]),
        ("1,0", &[]),
        ("1,1", &[]),
        ("9", &[]),
        ("", &[]),
    ];
    for (list, expected) in cases {
        Job::of(1).env("RAY_ASCEND_SIM", "8").env("ASCEND_RT_VISIBLE_DEVICES", list).run(|_| {
            let mut count = 0_u32;
            let code = c!(aclrtGetDeviceCount(&raw mut count));
            assert_eq!(code, if expected.is_empty() { 207_004 } else { 0 });
            let physical = |index| get!(out => aclrtGetLogicDevIdByUserDevId(index, out));
            assert_eq!((0..count).map(physical).collect::<Vec<_>>(), expected);
            ok!(aclInit(0));
            misused!(107_001, "no device", aclrtSetDevice(count));
        });
    }
}

#[test]
fn a_bad_setting_fails_init_by_name() {
    for name in
        ["RAY_ASCEND_SIM", "RAY_ASCEND_SIM_CHIP", "RAY_ASCEND_SIM_EXEC_MS", "RAY_ASCEND_SIM_FAULTS"]
    {
        Job::of(1).env(name, "many").run(|_| fails!(507_033, &format!("{name} is"), aclInit(0)));
    }
}

#[test]
fn each_thread_has_its_own_context_and_error_text() {
    on_device(|| {
        assert_eq!(text("aclrtGetSocName"), "Ascend910B3");
        let (context, stream) = (get!(out => aclrtGetCurrentContext(out)), new_stream());
        let other_thread = move || {
            let mut found = 0_usize;
            fails!(107_002, "no current context", aclrtGetCurrentContext(&raw mut found));
            assert_eq!(recent_error(), "");
            misused!(107_002, "no current context", aclrtMalloc(&raw mut found, 1, 0));
            ok!(aclrtSetCurrentContext(context));
            ok!(aclrtSynchronizeStream(stream));
            ok!(aclrtSetDevice(1));
            misused!(107_003, "another context", aclrtSynchronizeStream(stream));
        };
        thread::spawn(other_thread).join().unwrap();
        assert_eq!((get!(out => aclrtGetDevice(out)), recent_error()), (0, String::new()));
    });
}

#[test]
fn the_last_reset_takes_the_devices_resources_with_it() {
    on_device(|| {
        ok!(aclrtSetDevice(0));
        let (stream, buffer) = (new_stream(), upload(&[7_u8]));
        get!(out => aclrtCreateEvent(out));
        ok!(aclrtResetDevice(0));
        assert_eq!(download::<u8>(buffer, 1), [7]);
        ok!(aclrtResetDevice(0));
        assert_eq!(ascend_sim::live(), ascend_sim::Live::default());

        ok!(aclrtSetDevice(0));
        misused!(107_003, "not a live stream", aclrtSynchronizeStream(stream));
        ok!(aclrtSetDevice(0));
        ok!(aclrtResetDeviceForce(0));
        misused!(107_001, "not set", aclrtResetDevice(0));
    });
}

#[test]
fn a_context_of_ones_own_is_separate_from_the_default() {
    on_device(|| {
        let (default, stream) = (get!(out => aclrtGetCurrentContext(out)), new_stream());
        let own = get!(out => aclrtCreateContext(out, 0));
        misused!(107_003, "another context", aclrtSynchronizeStream(stream));
        misused!(107_000, "default context", aclrtDestroyContext(default));
        ok!(aclrtDestroyContext(own));
        misused!(107_002, "no context", aclrtSetCurrentContext(own));
        ok!(aclrtSetCurrentContext(default));
        ok!(aclrtSynchronizeStream(stream));
    });
}
