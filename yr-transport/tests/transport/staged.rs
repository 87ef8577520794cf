//! NPU tensors that go through pinned buffers, as they do with an older CANN.

use ascend_sim::{calls, inject, live};
use ascend_tensor::{DType, Device, DeviceIndex, Stream, Tensor};
use std::time::{Duration, Instant};
use yr_transport::{Client, ErrorKind, Format, PutOptions};

use crate::peer::connect_to;
use crate::support::*;

pub(crate) fn npu(index: u32) -> Device {
    Device::open(DeviceIndex(index)).unwrap()
}

pub(crate) fn upload(device: Device, tensors: &[Tensor]) -> Vec<Tensor> {
    tensors.iter().map(|tensor| device.upload(tensor).unwrap()).collect()
}

/// Runs `body` in a process of its own that has two NPUs of the linked-in simulator, as do the
/// peers that it starts.
pub(crate) fn on_simulator(variables: &[(&str, &str)], body: impl FnOnce(&Client)) {
    if testkit::role().is_some() {
        return body(&patient_from_env());
    }
    let misuse = tempfile::NamedTempFile::new().unwrap();
    let mut command = connect_to(this_test(), SHARED.address());
    command.env("RAY_ASCEND_SIM", "2").env("RAY_ASCEND_SIM_LOG", misuse.path());
    command.envs(variables.iter().copied());
    // The files that make the datasystem load its plugin, which can't reach this simulator.
    assert_passes(testkit::with_npu_files(&command, 2));
    assert_eq!(std::fs::read_to_string(misuse).unwrap(), "");
}

fn on_old_cann(body: impl FnOnce(&Client)) {
    let missing = "aclrtIpcMemGetExportKey=missing,aclrtHostRegisterV2=missing";
    on_simulator(&[("RAY_ASCEND_SIM_FAULTS", missing)], |client| {
        // The first put finds out that there is no IPC, after it has made a snapshot.
        client.put(&upload(npu(0), &patterns(0, 1, MIB))).unwrap().release().unwrap();
        body(client);
    });
}

#[test]
fn every_kind_of_npu_tensor_travels_in_every_layout() {
    on_old_cann(|client| {
        let zoo: Vec<Tensor> = zoo().into_iter().map(|(_, tensor)| tensor).collect();
        for options in [PutOptions::new(), stored(), PutOptions::new().format(Format::Upstream)] {
            let owner = client.put_with(&upload(npu(1), &zoo), &options).unwrap();
            assert_same(client.get(owner.handle()).unwrap().as_slice(), &zoo);
            let received = client.get_on(owner.handle(), npu(0)).unwrap().into_vec();
            assert!(
                received
                    .iter()
                    .all(|tensor| tensor.device() == Some(npu(0)) && tensor.is_writable())
            );
            assert_same(&received, &zoo);
        }
        let nothing = client.put(&[] as &[Tensor]).unwrap();
        assert!(client.get_on(nothing.handle(), npu(0)).unwrap().is_empty());
    });
}

#[test]
fn tensors_of_any_size_cross_two_small_pinned_buffers_by_queued_copies() {
    on_old_cann(|client| {
        let tensors =
            [patterns(1, 700, 33_001), patterns(2, 2, 35 * MIB + 5), patterns(3, 1, 1)].concat();
        let (sources, mut targets) = (upload(npu(0), &tensors), upload(npu(0), &tensors));
        targets
            .iter_mut()
            .for_each(|target| target.write_bytes(&vec![0; target.byte_len()]).unwrap());

        let (blocking_copies, before) = (calls("aclrtMemcpy"), client.stats());
        let owner = client.put(&sources).unwrap();
        client.get_into(owner.handle(), &mut targets).unwrap();
        assert_eq!((calls("aclrtMemcpy"), calls("Hccl*")), (blocking_copies, 0));
        assert!(live().pinned_bytes <= 32 << 20, "{:?}", live());
        let (stats, bytes) = (client.stats(), tensors.iter().map(Tensor::byte_len).sum::<usize>());
        assert_eq!((stats.requests - before.requests, stats.bytes_registered), (3, 0));
        assert_eq!(stats.bytes_buffered - before.bytes_buffered, 2 * bytes as u64);
        assert_same(&targets, &tensors);
    });
}

#[test]
fn the_next_copy_is_queued_before_the_last_is_waited_for() {
    on_old_cann(|client| {
        let tensors = upload(npu(0), &patterns(6, 1, 40 * MIB));
        let before = calls("aclrtMemcpyAsync");
        inject("aclrtMemcpyAsync@1=stall").unwrap();
        let soon = client.with_deadline(Instant::now() + Duration::from_secs(5));
        assert_fails(soon.put(&tensors), ErrorKind::TimedOut, "");
        assert_eq!(calls("aclrtMemcpyAsync") - before, 2);
    });
}

#[test]
fn a_put_and_a_publish_wait_for_queued_writes() {
    on_old_cann(|client| {
        let (stream, expected) = (Stream::new(npu(0)).unwrap(), patterns(4, 1, MIB));
        let (source, mut tensor) =
            (npu(0).upload(&expected[0]).unwrap(), npu(0).empty(DType::U8, &[MIB]).unwrap());
        stream.copy(&mut tensor, &source).unwrap();
        let owner = client.put([&tensor]).unwrap();
        assert_same(client.get(owner.handle()).unwrap().as_slice(), &expected);

        let mut draft = client.allocate([("0", DType::U8, [MIB])]).unwrap();
        stream.copy(&mut draft.tensors_mut()[0], &source).unwrap();
        let owner = draft.publish().unwrap();
        assert_same(client.get(owner.handle()).unwrap().as_slice(), &expected);
    });
}

#[test]
fn tensors_on_different_devices_are_refused() {
    on_old_cann(|client| {
        let words = "All tensors in an RDT object must have the same device type";
        let mut cpu = pattern(0, DType::U8, &[8]);
        let [mut first, second] = [0, 1].map(|index| npu(index).upload(&cpu).unwrap());
        assert_fails(client.put([&cpu, &first]), ErrorKind::InvalidInput, words);
        assert_fails(client.put([&first, &second]), ErrorKind::InvalidInput, "npu:0 and on npu:1");
        let owner = client.put([&cpu, &cpu]).unwrap();
        assert_fails(
            client.get_into(owner.handle(), [&mut first, &mut cpu]),
            ErrorKind::InvalidInput,
            words,
        );
    });
}

#[test]
fn a_failed_or_stalled_device_copy_is_an_error_and_publishes_nothing() {
    on_old_cann(|client| {
        let tensors = upload(npu(0), &patterns(5, 3, 9 * MIB));
        inject("aclrtMemcpyAsync@2=507899").unwrap();
        assert_fails(client.put(&tensors), ErrorKind::Device, "507899");
        inject("aclrtMemcpyAsync@2=fail").unwrap();
        assert_fails(client.put(&tensors), ErrorKind::Device, "507013");
        inject("aclrtMemcpyAsync@2=stall").unwrap();
        let soon = client.with_deadline(Instant::now() + Duration::from_secs(1));
        assert_fails(soon.put(&tensors), ErrorKind::TimedOut, "");
        assert_eq!(client.stats().objects_owned, 0);

        ascend_sim::clear_faults();
        let owner = client.put(&tensors).unwrap();
        assert_same(client.get(owner.handle()).unwrap().as_slice(), &patterns(5, 3, 9 * MIB));
    });
}

#[test]
fn more_tensors_than_a_stream_holds_behind_stalled_work_end_at_the_deadline() {
    on_old_cann(|client| {
        let (stream, mut tensors) =
            (Stream::new(npu(0)).unwrap(), upload(npu(0), &patterns(1, 3000, 64)));
        let source = tensors.pop().unwrap();
        inject("aclrtMemcpyAsync@1=stall").unwrap();
        stream.copy(&mut tensors[0], &source).unwrap();
        let soon = client.with_deadline(Instant::now() + Duration::from_secs(2));
        assert_fails(soon.put_with(&tensors, &stored()), ErrorKind::TimedOut, "");
        ascend_sim::clear_faults();
        assert_eq!(tensors[0].to_bytes().unwrap(), source.to_bytes().unwrap());
    });
}
