//! Making and destroying communicators.

use std::{fs, thread};

use ascend_sim::{Limit, live, set_limit};

use crate::client::*;
use crate::job::{Endpoint, Job, Rank, eventually};

/// An `HcclCommConfig` of version 6 with all but the buffer size unset.
fn config(buffer_mb: u32) -> [u32; 78] {
    let mut config = [0; 78];
    config[..8].copy_from_slice(&[312, 0, 0xf0f0_f0f0, 6, 0, 0, buffer_mb, u32::MAX]);
    config[73..75].fill(u32::MAX);
    config
}

fn sum(comm: usize, value: usize) -> usize {
    let (group, buffer) = (Endpoint { comm, stream: new_stream() }, upload(&[value as i32]));
    ok!(HcclAllReduce(buffer, buffer, 1, I32, SUM, comm, group.stream));
    let sum = group.read::<i32>(buffer, 1)[0] as usize;
    ok!(aclrtFree(buffer));
    ok!(aclrtDestroyStream(group.stream));
    sum
}

fn on_device_zero() {
    ok!(aclInit(0));
    ok!(aclrtSetDevice(0));
}

/// A communicator of this process alone: the code, and the error text.
fn lone_init() -> (i32, String) {
    let (mut info, mut comm) = ([0_u8; 4108], 0_usize);
    match c!(HcclGetRootInfo(info.as_mut_ptr())) {
        0 => (c!(HcclCommInitRootInfo(1, info.as_ptr(), 0, &raw mut comm)), recent_error()),
        code => (code, recent_error()),
    }
}

fn unique_host() -> String {
    let process = fs::read_link("/proc/self/ns/pid").unwrap();
    format!("{process:?} {} {:?}", std::process::id(), thread::current().name())
}

#[test]
fn a_root_info_serves_once_and_only_whole() {
    Job::of(2).run(|rank| {
        rank.join();
        set_limit(Limit::ConnectMs, 100);
        let (mut info, mut comm) = (rank.wait_for("root"), 0_usize);
        misused!(
            11,
            "has been used",
            HcclCommInitRootInfo(2, info.as_ptr(), rank.id, &raw mut comm)
        );
        info[4107] = 0;
        misused!(1, "4108 bytes", HcclCommInitRootInfo(2, info.as_ptr(), rank.id, &raw mut comm));
    });
}

#[test]
fn an_absent_rank_ends_init_at_the_connect_timeout() {
    Job::of(1).run(|rank| {
        rank.set_device();
        let (info, mut comm) = (rank.root_info("root"), 0_usize);
        set_limit(Limit::ConnectMs, 1000);
        fails!(9, "not all ranks", HcclCommInitRootInfo(2, info.as_ptr(), 0, &raw mut comm));
        assert_eq!(live().communicators, 0);
    });
}

#[test]
fn ranks_must_agree_and_be_distinct() {
    let cases = [
        ("both on physical device 0", [0, 0], [0, 1], [2, 2]),
        ("claim rank 0", [0, 1], [0, 0], [2, 2]),
        ("expects 3", [0, 1], [0, 1], [2, 3]),
    ];
    for (problem, devices, ranks, sizes) in cases {
        Job::of(2).run(|rank @ &Rank { id, .. }| {
            ok!(aclInit(0));
            ok!(aclrtSetDevice(devices[id]));
            let (info, mut comm) = (rank.root_info("root"), 0_usize);
            fails!(
                1,
                problem,
                HcclCommInitRootInfo(sizes[id], info.as_ptr(), ranks[id], &raw mut comm)
            );
            rank.meet("failed");
        });
    }
}

#[test]
fn the_config_is_checked_and_its_buffer_size_counts() {
    Job::of(2).env("RAY_ASCEND_SIM_MEMORY_MB", "100").run(|rank| {
        rank.set_device();
        let (info, mut comm) = (rank.root_info("root"), 0_usize);
        let mut init = |config: [u32; 78]| {
            c!(HcclCommInitRootInfoConfig(
                2,
                info.as_ptr(),
                rank.id,
                config.as_ptr(),
                &raw mut comm
            ))
        };
        for (bad, problem) in [([0; 78], "magic"), (config(0), "hcclBufferSize is 0")] {
            assert_eq!(init(bad), 1);
            assert_misuse(problem);
        }
        assert_eq!([init(config(u32::MAX)), init(config(1 + rank.id as u32))], [24, 0]);
        misused!(1, "buffer 2 MB", HcclBarrier(comm, new_stream()));
    });
}

#[test]
fn hccls_variables_are_range_checked() {
    for name in ["HCCL_CONNECT_TIMEOUT", "HCCL_BUFFSIZE", "HCCL_IF_BASE_PORT"] {
        Job::of(1).env(name, "0").run(|_| {
            on_device_zero();
            let (code, text) = lone_init();
            assert!(code == 1 && text.contains(name), "{text}");
        });
    }
}

#[test]
fn two_pending_roots_clash_only_on_a_named_host_without_a_range() {
    let host = unique_host();
    for (host, range, code) in
        [(&*host, "", 11), (&host, "auto", 0), (&host, "7,8-9", 0), ("", "", 0)]
    {
        let job =
            Job::of(1).env("RAY_ASCEND_SIM_HOST", host).env("HCCL_HOST_SOCKET_PORT_RANGE", range);
        job.run(|rank| {
            on_device_zero();
            assert_eq!([lone_init().0, lone_init().0], [0; 2]);
            rank.root_info("pending");
            assert_eq!(lone_init().0, code);
        });
    }
}

#[test]
fn processes_share_a_device_only_with_a_port_range_and_a_newer_chip() {
    let host = unique_host();
    let cases = [("Ascend910B3", "", 7), ("Ascend910B3", "auto", 0), ("Ascend910A", "auto", 7)];
    for (chip, range, code) in cases {
        let job = Job::of(2).env("RAY_ASCEND_SIM_HOST", &host).env("RAY_ASCEND_SIM_CHIP", chip);
        job.env("HCCL_NPU_SOCKET_PORT_RANGE", range).run(|rank| {
            on_device_zero();
            if rank.id == 0 {
                assert_eq!(lone_init().0, 0);
            }
            rank.meet("first");
            if rank.id == 1 {
                assert_eq!(lone_init().0, code);
            }
            rank.meet("second");
        });
    }
}

#[test]
fn a_rank_table_names_the_ranks_and_serves_once() {
    const TABLE: &str = r#"{"status": "completed", "server_list": [{"server_id": "a", "device": [
        {"device_id": "0", "rank_id": "1"}, {"device_id": "1", "rank_id": "0"}]}]}"#;
    Job::of(2).run(|rank| {
        rank.set_device();
        let (path, mut comm) = (format!("{}/table\0", rank.folder.display()), 0_usize);
        let (path, comm_at, listed) = (path.as_ptr(), &raw mut comm, 1 - rank.id);
        fails!(10, "cannot read", HcclCommInitClusterInfo(path, listed, comm_at));
        rank.meet("missing");
        rank.publish("table", TABLE.as_bytes());
        fails!(1, "is listed on device", HcclCommInitClusterInfo(path, rank.id, comm_at));
        ok!(HcclCommInitClusterInfo(path, listed, comm_at));
        assert_eq!((get!(out => HcclGetRankId(comm, out)), sum(comm, 5 + rank.id)), (listed, 11));
        fails!(7, "already has", HcclCommInitClusterInfo(path, listed, comm_at));
    });
}

#[test]
fn one_process_drives_all_its_devices_from_threads() {
    Job::of(1).run(|_| {
        on_device_zero();
        let (devices, mut comms) = ([2_i32, 0, 1], [0_usize; 3]);
        misused!(
            15,
            "device 2 is not set",
            HcclCommInitAll(3, devices.as_ptr(), comms.as_mut_ptr())
        );
        devices.iter().for_each(|&device| ok!(aclrtSetDevice(device)));
        misused!(1, "twice", HcclCommInitAll(2, [1_i32, 1].as_ptr(), comms.as_mut_ptr()));
        ok!(HcclCommInitAll(3, devices.as_ptr(), comms.as_mut_ptr()));
        let drive = |rank: usize| {
            thread::spawn(move || {
                ok!(aclrtSetDevice(devices[rank]));
                (get!(out => HcclGetRankId(comms[rank], out)), sum(comms[rank], 1 << rank))
            })
        };
        assert_eq!([0, 1, 2].map(drive).map(|t| t.join().unwrap()), [(0, 7), (1, 7), (2, 7)]);
    });
}

#[test]
fn a_sub_communicator_has_its_own_ranks_and_cannot_be_split() {
    Job::of(3).run(|rank| {
        let (world, config, members, mut sub) = (rank.join().comm, config(1), [2_u32, 0], 0_usize);
        let (parent, config, members, sub_at) =
            (&raw const world, config.as_ptr(), members.as_ptr(), &raw mut sub);
        if rank.id == 1 {
            ok!(HcclCreateSubCommConfig(parent, 2, 0, 0xFFFF_FFFF_u32, 0, config, sub_at));
            assert_eq!(sub, 0);
        } else {
            let own = usize::from(rank.id == 0);
            misused!(
                1,
                "not the caller's",
                HcclCreateSubCommConfig(parent, 2, members, 7, 1 - own, config, sub_at)
            );
            ok!(HcclCreateSubCommConfig(parent, 2, members, 7, own, config, sub_at));
            assert_eq!((get!(out => HcclGetRankSize(sub, out)), sum(sub, 1 << rank.id)), (2, 5));
            misused!(
                5,
                "cannot be split",
                HcclCreateSubCommConfig(sub_at, 2, members, 8, own, config, sub_at)
            );
        }
        assert_eq!(sum(world, 1 << rank.id), 7);
    });
}

#[test]
fn a_thousand_communicators_leak_nothing() {
    let count = |folder: &str| fs::read_dir(folder).unwrap().count();
    Job::of(2).env("RAY_ASCEND_SIM_STREAMS", "3").run(|rank| {
        rank.set_device();
        let census = || (live(), count("/proc/self/task"), count("/proc/self/fd"));
        let before = census();
        for cycle in 0..1000 {
            let Endpoint { comm, stream } = rank.form_group(&format!("root{cycle}"));
            assert_eq!(sum(comm, cycle), 2 * cycle);
            ok!(HcclCommDestroy(comm));
            ok!(aclrtDestroyStream(stream));
        }
        eventually(|| (census() == before).then_some(()));
    });
}

#[test]
fn a_pending_root_has_no_file_that_a_kill_could_leave() {
    Job::of(1).run(|rank| {
        rank.set_device();
        rank.root_info("pending");
        let targets =
            fs::read_dir("/proc/self/fd").unwrap().flat_map(|fd| fs::read_link(fd.unwrap().path()));
        let ours: Vec<_> =
            targets.filter(|file| file.to_string_lossy().starts_with("/tmp/ascend-sim-")).collect();
        assert!(ours.len() == 1 && ours[0].to_string_lossy().ends_with(" (deleted)"), "{ours:?}");
    });
}

#[test]
fn ranks_in_separate_pid_namespaces_meet_in_a_named_folder() {
    let folder =
        std::env::var("RAY_ASCEND_SIM_SOCKETS").is_err().then(|| tempfile::tempdir().unwrap());
    let path = folder.as_ref().map_or("", |folder| folder.path().to_str().unwrap());
    let job = Job::of(2).under(&["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    job.env("RAY_ASCEND_SIM_SOCKETS", path).run(|rank| assert_eq!(sum(rank.join().comm, 4), 8));
    assert_eq!(fs::read_dir(path).unwrap().count(), 0);
}
