//! Device memory that one process exports and another imports.

use crate::client::*;
use crate::job::{Job, Rank, eventually};

/// Rank 0 exports these bytes. Gives their address there, and the key.
fn export(rank: &Rank, flags: u64) -> (usize, Vec<u8>) {
    let (buffer, mut key) = (upload(&[1_u8, 2, 3]), [0_u8; 65]);
    if rank.id == 0 {
        ok!(aclrtIpcMemGetExportKey(buffer, 3, key.as_mut_ptr(), 65, flags));
        rank.publish("key", &key);
    }
    (buffer, rank.wait_for("key"))
}

#[test]
fn an_importer_sees_later_writes_and_from_another_device_only_by_queued_copies() {
    Job::of(2).run(|rank| {
        rank.set_device();
        let ((own, key), mut host) = (export(rank, 1), [9_usize; 9]);
        let (key, host, stream) = (key.as_ptr(), host.as_mut_ptr(), new_stream());
        if rank.id == 0 {
            misused!(
                107_000,
                "not what aclrtMalloc",
                aclrtIpcMemGetExportKey(own + 1, 1, host, 65, 1)
            );
            misused!(107_000, "takes 65", aclrtIpcMemGetExportKey(own, 1, host, 64, 1));
            misused!(107_000, "has the key open", aclrtIpcMemImportByKey(host, key, 1));
            misused!(107_000, "still exported", aclrtFree(own));
            ok!(aclrtMemset(own, 1, 7, 1));
            rank.meet("written");
            rank.meet("closed");
            ok!(aclrtIpcMemClose(key));
            return ok!(aclrtFree(own));
        }
        misused!(107_000, "no peer access", aclrtIpcMemImportByKey(host, key, 0));
        let theirs = get!(out => aclrtIpcMemImportByKey(out, key, 1));
        misused!(107_000, "has the key open", aclrtIpcMemImportByKey(host, key, 1));
        rank.meet("written");
        misused!(107_000, "only queued", aclrtMemcpy(own, 3, theirs, 3, ON_DEVICE));
        misused!(107_000, "only queued", aclrtMemcpyAsync(host, 3, theirs, 3, TO_HOST, stream));
        misused!(107_000, "only queued", aclrtMemcpyAsync(own, 3, theirs, 3, 4, stream));
        misused!(107_000, "not the start", aclrtFree(theirs));
        ok!(aclrtMemcpyAsync(own, 3, theirs, 3, ON_DEVICE, stream));
        ok!(aclrtSynchronizeStream(stream));
        assert_eq!(download::<u8>(own, 3), [7, 2, 3]);
        ok!(aclrtIpcMemClose(key));
        misused!(107_000, "not open", aclrtIpcMemClose(key));
        rank.meet("closed");
    });
}

#[test]
fn a_key_needs_the_exporters_host_and_its_consent() {
    let own_hosts = Job::of(2).under(&["unshare", "--net"]);
    for (job, flags, words) in [(own_hosts, 1, "another host"), (Job::of(2), 0, "list")] {
        job.run(|rank| {
            rank.set_device();
            let ((_, key), mut address) = (export(rank, flags), 0_usize);
            if rank.id == 1 {
                misused!(107_000, words, aclrtIpcMemImportByKey(&raw mut address, key.as_ptr(), 1));
            }
            rank.meet("tried");
        });
    }
}

#[test]
fn a_copy_faults_once_the_exporter_has_closed_or_died() {
    for dies in [false, true] {
        Job::of(2).run(|rank| {
            rank.set_device();
            let ((own, key), stream) = (export(rank, 1), new_stream());
            if rank.id == 0 {
                rank.publish("pid", std::process::id().to_string().as_bytes());
                rank.meet("imported");
                if !dies {
                    misused!(0, "an importer has not closed", aclrtIpcMemClose(key.as_ptr()));
                    rank.meet("closed");
                    rank.meet("done");
                }
                return;
            }
            let theirs = get!(out => aclrtIpcMemImportByKey(out, key.as_ptr(), 1));
            let process = format!("/proc/{}", String::from_utf8(rank.wait_for("pid")).unwrap());
            rank.meet("imported");
            match dies {
                true => eventually(|| std::fs::metadata(&process).err().map(drop)),
                false => rank.meet("closed"),
            }
            ok!(aclrtMemcpyAsync(own, 3, theirs, 3, ON_DEVICE, stream));
            fails!(507_013, "taken its memory away", aclrtSynchronizeStream(stream));
            assert_ne!(download::<u8>(own, 3), [1, 2, 3]);
            ok!(aclrtIpcMemClose(key.as_ptr()));
            let mut address = 0_usize;
            let (address, key) = (&raw mut address, key.as_ptr());
            fails!(107_000, "nothing is exported", aclrtIpcMemImportByKey(address, key, 1));
            rank.publish("done.1", &[]);
        });
    }
}
