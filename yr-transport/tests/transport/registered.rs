//! NPU tensors that the device copies straight to and from the store.

use std::time::{Duration, Instant};

use ascend_sim::{calls, copied, inject, live};
use ascend_tensor::trial::FastRoute;
use ascend_tensor::{DType, Tensor};
use yr_transport::{Client, ErrorKind, Format, PutOptions};

use crate::staged::{npu, on_simulator, upload};
use crate::support::*;

/// So that what a test counts and injects is of its own copies.
fn after_trials(variables: &[(&str, &str)], body: impl FnOnce(&Client)) {
    on_simulator(variables, |client| {
        FastRoute::LOCAL.into_iter().for_each(|route| drop(route.try_now(npu(0)).unwrap()));
        ascend_sim::reset_counts();
        body(client);
    });
}

fn through_host() -> PutOptions {
    PutOptions::new().through_host(true)
}

/// Puts `sources`, gets them into `targets`, and gives the copies and registrations of each step.
fn round_trip(client: &Client, sources: &[Tensor], targets: &mut [Tensor]) -> [u64; 2] {
    let count = || calls("aclrtMemcpy*") + calls("aclrtHost*");
    let (first, bytes_before) = (count(), copied().registered);
    let owner = client.put_with(sources, &through_host()).unwrap();
    let second = count();
    client.get_into(owner.handle(), &mut *targets).unwrap();
    let counts = [second - first, count() - second];

    let bytes = sources.iter().map(Tensor::byte_len).sum::<usize>() as u64;
    assert_eq!(copied().registered - bytes_before, 2 * bytes);
    assert_eq!((calls("aclrtMallocHost"), live().registered_ranges), (0, 0));
    counts
}

fn adjacent(like: &[Tensor]) -> Vec<Tensor> {
    npu(0).empty_all(like.iter().map(|one| (one.dtype(), one.shape()))).unwrap()
}

fn apart(like: &[Tensor]) -> Vec<Tensor> {
    like.iter().map(|one| npu(0).empty(one.dtype(), one.shape()).unwrap()).collect()
}

#[test]
fn the_headline_workload_takes_few_calls_whether_its_tensors_are_adjacent_or_not() {
    after_trials(&[], |client| {
        let (expected, bytes) = (patterns(1, 9216, 32 << 10), 288 * MIB as u64);
        let (sources, mut targets) = (npu(0).upload_all(&expected).unwrap(), adjacent(&expected));
        let counts = round_trip(client, &sources, &mut targets);
        assert!(counts.iter().all(|&count| count <= 15), "{counts:?}");
        assert_eq!((client.stats().bytes_registered, client.stats().bytes_batched), (2 * bytes, 0));
        assert_same(&targets, &expected);

        let (sources, mut targets) = (upload(npu(0), &expected), apart(&expected));
        let counts = round_trip(client, &sources, &mut targets);
        assert!(counts.iter().all(|&count| count <= 13), "{counts:?}");
        assert_eq!((client.stats().bytes_batched, client.stats().bytes_buffered), (2 * bytes, 0));
        assert_same(&targets, &expected);
    });
}

#[test]
fn without_a_batch_call_each_tensor_is_a_queued_copy() {
    after_trials(&[("RAY_ASCEND_SIM_FAULTS", "aclrtMemcpyBatch=207000")], |client| {
        let expected = patterns(2, 3000, 1001);
        let mut targets = apart(&expected);
        round_trip(client, &upload(npu(0), &expected), &mut targets);
        assert_eq!((calls("aclrtMemcpyAsync"), client.stats().bytes_batched), (6000, 0));
        assert_same(&targets, &expected);
    });
}

#[test]
fn every_kind_of_tensor_travels_in_every_layout_and_beside_cpu_tensors() {
    after_trials(&[], |client| {
        let mut expected: Vec<Tensor> = zoo().into_iter().map(|(_, tensor)| tensor).collect();
        expected.insert(3, pattern(3, DType::U8, &[20 * MIB + 1]));
        let on_npu = upload(npu(1), &expected);
        let mixed = [&expected[..2], &on_npu[2..]].concat();
        for (tensors, options) in [
            (&on_npu, through_host()),
            (&on_npu, PutOptions::new().format(Format::Upstream)),
            (&mixed, PutOptions::new().mixed(true)),
        ] {
            let before = client.stats().bytes_registered;
            let owner = client.put_with(tensors, &options).unwrap();
            assert_same(client.get(owner.handle()).unwrap().as_slice(), &expected);
            assert_same(client.get_on(owner.handle(), npu(0)).unwrap().as_slice(), &expected);
            assert!(client.stats().bytes_registered - before > 40 * MIB as u64, "{options:?}");
        }
    });
}

#[test]
fn a_refusal_or_an_old_kernel_leaves_the_route_through_pinned_buffers() {
    after_trials(&[], |client| {
        let expected = patterns(4, 2, MIB);
        let sources = upload(npu(0), &expected);
        inject("aclrtHostRegisterV2@1=207000").unwrap();
        let owner = client.put_with(&sources, &through_host()).unwrap();
        // SAFETY: it only makes `uname` say that the kernel is 2.6.
        unsafe { libc::personality(0x002_0000) };
        assert_same(client.get_on(owner.handle(), npu(1)).unwrap().as_slice(), &expected);
        let stats = client.stats();
        assert_eq!((stats.bytes_buffered, stats.bytes_registered), (4 * MIB as u64, 0));
        assert_eq!(calls("aclrtHostRegisterV2"), 1);
    });
}

#[test]
fn a_cann_that_only_records_registrations_is_given_none() {
    on_simulator(&[("RAY_ASCEND_SIM_QUIRKS", "recorded-only")], |client| {
        let expected = patterns(4, 2, MIB);
        let owner = client.put_with(&upload(npu(0), &expected), &through_host()).unwrap();
        assert_same(client.get_on(owner.handle(), npu(0)).unwrap().as_slice(), &expected);
        assert_eq!((client.stats().bytes_registered, calls("aclrtHostRegisterV2")), (0, 1));
    });
}

#[test]
fn threads_that_read_the_same_pages_do_not_register_them_twice() {
    after_trials(&[], |client| {
        let expected = patterns(7, 1, 2 * MIB);
        let owner = client.put(&expected).unwrap();
        let get =
            || assert_same(client.get_on(owner.handle(), npu(0)).unwrap().as_slice(), &expected);
        inject("aclrtMemcpyAsync@1=stall").unwrap();
        std::thread::scope(|scope| {
            scope.spawn(get);
            testkit::wait_until("the first copy is queued", || calls("aclrtMemcpyAsync") == 1);
            get();
            ascend_sim::clear_faults();
        });
        let stats = client.stats();
        assert_eq!([stats.bytes_registered, stats.bytes_buffered], [2 * MIB as u64; 2]);
    });
}

#[test]
fn a_batch_waits_for_queued_work_until_the_deadline() {
    after_trials(&[], |client| {
        let (stream, expected) =
            (ascend_tensor::Stream::new(npu(0)).unwrap(), patterns(5, 40, 32 << 10));
        let (source, mut tensors) = (upload(npu(0), &expected[..1]), upload(npu(0), &expected));
        tensors[0].write_bytes(&[0; 32 << 10]).unwrap();
        inject("aclrtMemcpyAsync@1=stall").unwrap();
        stream.copy(&mut tensors[0], &source[0]).unwrap();
        let soon = client.with_deadline(Instant::now() + Duration::from_secs(2));
        assert_fails(soon.put_with(&tensors, &through_host()), ErrorKind::TimedOut, "");
        ascend_sim::clear_faults();
        let owner = client.put_with(&tensors, &through_host()).unwrap();
        assert_same(client.get(owner.handle()).unwrap().as_slice(), &expected);
        assert_eq!(calls("aclrtMemcpyBatch"), 1);
    });
}

#[test]
fn pages_stay_registered_only_while_a_failed_copy_may_still_run() {
    after_trials(&[], |client| {
        let tensors = upload(npu(0), &patterns(6, 2, MIB));
        inject("aclrtMemcpyAsync@2=fail").unwrap();
        assert_fails(client.put_with(&tensors, &through_host()), ErrorKind::Device, "507013");
        assert_eq!(live().registered_ranges, 0);
        inject("aclrtMemcpyAsync@2=507899,aclrtStreamAbort=207000").unwrap();
        assert_fails(client.put_with(&tensors, &through_host()), ErrorKind::Device, "507899");
        assert_eq!((live().registered_ranges, client.stats().objects_owned), (1, 0));
    });
}
