//! NPU tensors that go from device to device within one host, with no call to HCCL.

use std::thread;
use std::time::Duration;

use ascend_sim::{calls, clear_faults, inject, live};
use ascend_tensor::trial::SAMPLE_BYTES;
use ascend_tensor::{DType, Tensor};
use testkit::{Process, wait_until};
use yr_transport::{Client, ClientOptions, ErrorKind, Handle, Result};

use crate::peer::{Contents, Order, Peer, bytes_through_host};
use crate::staged::{npu, on_simulator, upload};
use crate::support::*;

const CONTENTS: Contents = (1, 3, MIB + 1);

fn expected() -> Vec<Tensor> {
    patterns(CONTENTS.0, CONTENTS.1, CONTENTS.2)
}

fn sender() -> (Peer, Handle) {
    let mut sender = Peer(Process::spawn(Peer::command()));
    let handle = sender.ask(Order::PutFromNpu(0, CONTENTS)).unwrap().unwrap();
    (sender, handle)
}

/// Gets the object, and runs `meanwhile` while its first copy is held up.
fn get_slowly(
    client: &Client,
    handle: &Handle,
    meanwhile: impl FnOnce(),
) -> (Result<()>, Vec<Tensor>) {
    let mut targets = upload(npu(1), &patterns(0, CONTENTS.1, CONTENTS.2));
    // The first copy is the trial's.
    inject("aclrtMemcpyAsync@2=stall").unwrap();
    let outcome = thread::scope(|scope| {
        let get = scope.spawn(|| client.get_into(handle, &mut targets));
        wait_until("the copies are queued", || calls("aclrtMemcpyAsync") > CONTENTS.1 as u64);
        meanwhile();
        clear_faults();
        get.join().unwrap()
    });
    (outcome, targets)
}

#[test]
fn no_byte_crosses_the_host_beside_a_communicator_on_one_device_or_two() {
    on_simulator(&[], |client| {
        let (_communicator, contents) = (cann::HcclReservation::new(0), (2, 3, 30 * MIB + 1));
        let expected = patterns(contents.0, contents.1, contents.2);
        let mut tensors = upload(npu(0), &expected);
        let before = bytes_through_host();
        let owner = client.put(&tensors).unwrap();
        tensors[1].write_bytes(&vec![0; contents.2]).unwrap();

        let mut readers = [0, 1, 1].map(|device| (device, Peer(Process::spawn(Peer::command()))));
        thread::scope(|scope| {
            for (device, reader) in &mut readers {
                let order = || Order::GetByIpc(*device, owner.handle().clone(), contents);
                let orders = [order(), order()];
                scope.spawn(|| orders.map(|order| reader.ask(order).unwrap()));
            }
        });
        client.get_into(owner.handle(), ["2", "0", "1"].into_iter().zip(&mut tensors)).unwrap();
        let why = "only our own overwriting, and the sample for trials";
        assert_eq!(bytes_through_host() - before, (contents.2 + SAMPLE_BYTES) as u64, "{why}");
        assert_eq!((client.stats().ipc_gets, calls("Hccl*")), (1, 0));
        assert_same(&tensors, [2, 0, 1].map(|index| &expected[index]));

        let handle = owner.handle().clone();
        drop((tensors, owner));
        wait_until("the snapshot is freed", || {
            npu(0).release_cached_memory();
            (live().ipc_keys, live().device_bytes) == (0, 0)
        });
        let late = readers[1].1.ask(Order::GetByIpc(1, handle, contents));
        assert!(late.unwrap_err().starts_with("Expired"));
    });
}

#[test]
fn a_reader_that_cannot_import_has_the_sender_stage() {
    on_simulator(&[], |client| {
        let (mut sender, for_cpu) = sender();
        assert_same(client.get(&for_cpu).unwrap().as_slice(), &expected());
        assert_same(client.get_on(&for_cpu, npu(1)).unwrap().as_slice(), &expected());

        let mut put = || sender.ask(Order::PutFromNpu(0, CONTENTS)).unwrap().unwrap();
        let text = serde_json::to_string(&put()).unwrap();
        let of_other_machine = serde_json::from_str(&text.replace(r#""ipc":""#, r#""ipc":"x"#));
        let received = client.get_on(&of_other_machine.unwrap(), npu(1)).unwrap();
        assert_same(received.as_slice(), &expected());
        assert_eq!(calls("aclrtIpcMemImportByKey"), 0);

        inject("aclrtIpcMemImportByKey=207000").unwrap();
        assert_same(client.get_on(&put(), npu(1)).unwrap().as_slice(), &expected());
        assert_eq!((client.stats().direct_gets, calls("aclrtIpcMemImportByKey")), (0, 1));
    });
}

#[test]
fn an_import_that_fails_its_trial_is_not_tried_again() {
    on_simulator(&[("RAY_ASCEND_SIM_QUIRKS", "garbled-ipc")], |client| {
        testkit::warnings();
        for (_sender, handle) in [sender(), sender()] {
            assert_same(client.get_on(&handle, npu(1)).unwrap().as_slice(), &expected());
        }
        assert_eq!((client.stats().direct_gets, calls("aclrtIpcMemImportByKey")), (0, 1));
        let [line] = &testkit::warnings()[..] else { panic!("{:?}", testkit::warnings()) };
        assert!(line.contains("through the host") && line.contains("wrong bytes"), "{line}");
    });
}

#[test]
fn the_other_die_of_a_card_is_imported_from_without_peer_access() {
    let a3 = [("RAY_ASCEND_SIM_QUIRKS", "two-dies"), ("RAY_ASCEND_SIM_CHIP", "Ascend910_9391")];
    on_simulator(&a3, |client| {
        let ((_sender, handle), before) = (sender(), bytes_through_host());
        let received = client.get_on(&handle, npu(1)).unwrap();
        assert_eq!((client.stats().direct_gets, bytes_through_host() - before < 4096), (1, true));
        assert_same(received.as_slice(), &expected());
    });
}

#[test]
fn a_deletion_by_anyone_gives_the_snapshot_back_to_the_driver() {
    on_simulator(&[], |client| {
        let tensors = upload(npu(0), &expected());
        let (before, owner) = (live().device_bytes, client.put(&tensors).unwrap());
        assert!(live().device_bytes > before);
        patient_from_env().delete(owner.handle()).unwrap();
        wait_until("the snapshot is freed", || live().device_bytes == before);
        assert_fails(owner.detach(Duration::MAX), ErrorKind::Expired, "was released");
    });
}

#[test]
fn a_sender_that_is_ahead_fills_the_store_in_order_and_not_its_device() {
    on_simulator(&[], |_| {
        let (worker, expected) = (worker(64), patterns(3, 1, 12 * MIB));
        let (client, tensors) = (hasty(&worker), upload(npu(0), &expected));
        let mut owners = Vec::new();
        let error = loop {
            match client.put(&tensors) {
                Ok(owner) if owners.len() < 8 => owners.push(owner),
                outcome => break outcome.unwrap_err(),
            }
        };
        assert_eq!(error.kind(), ErrorKind::StoreFull);
        for owner in owners {
            assert_same(client.get(owner.handle()).unwrap().as_slice(), &expected);
            owner.release().unwrap();
        }
        let too_large = client.put([&npu(0).empty(DType::U8, &[65 * MIB]).unwrap()]);
        assert!(too_large.unwrap_err().exceeds_store());
    });
}

#[test]
fn a_snapshot_is_freed_once_its_store_is_gone_for_good() {
    on_simulator(&[], |_| {
        let worker = worker(64);
        let options = ClientOptions::new(worker.address()).lease(Duration::from_secs(3));
        let client = options.timeout(Duration::from_secs(4)).connect().unwrap();
        let _owner = client.put(&upload(npu(0), &expected())).unwrap();
        assert_eq!(live().ipc_keys, 1);
        drop(worker);
        wait_until("the export is closed", || live().ipc_keys == 0);
    });
}

#[test]
fn a_release_leaves_the_snapshot_to_a_reader_that_is_copying() {
    on_simulator(&[], |client| {
        let (mut sender, handle) = sender();
        let (outcome, targets) = get_slowly(client, &handle, || {
            sender.ask(Order::Release).unwrap();
            sender.ask(Order::LookAfterOffers).unwrap();
        });
        outcome.unwrap();
        assert_same(&targets, &expected());
    });
}

fn a_dead_senders_memory_is_never_read(_: &Client) {
    let (mut sender, handle) = sender();
    let options = ClientOptions::from_env().unwrap().timeout(Duration::from_secs(8));
    let client = options.connect().unwrap();
    let (outcome, targets) = get_slowly(&client, &handle, || testkit::kill(sender.0.id()));
    let error = outcome.unwrap_err();
    assert!([ErrorKind::Expired, ErrorKind::TimedOut].contains(&error.kind()), "{error:?}");
    for target in &targets {
        assert!(matches!(target.to_bytes(), Err(ascend_tensor::Error::Undefined)));
    }
    assert_eq!(live().ipc_keys, 0);

    sender = Peer(Process::spawn(Peer::command()));
    let (handle, mut targets) = (sender.ask(Order::PutFromNpu(0, CONTENTS)), targets);
    client.get_into(&handle.unwrap().unwrap(), &mut targets).unwrap();
    assert_same(&targets, &expected());
}

#[test]
fn a_sender_that_dies_during_the_copy_is_an_error_and_the_next_one_works() {
    on_simulator(&[], a_dead_senders_memory_is_never_read);
}

#[test]
fn that_holds_even_if_the_device_does_not_notice() {
    on_simulator(
        &[("RAY_ASCEND_SIM_QUIRKS", "silent-ipc-loss")],
        a_dead_senders_memory_is_never_read,
    );
}

#[test]
fn a_reader_that_dies_during_the_copy_keeps_the_snapshot_only_until_its_lane_expires() {
    on_simulator(&[], |client| {
        let owner = client.put(&upload(npu(0), &expected())).unwrap();
        let mut doomed = Peer::command();
        doomed.env("RAY_ASCEND_SIM_FAULTS", "aclrtMemcpyAsync=die").env("PEER_IS_HASTY", "1");
        let mut doomed = Process::spawn(doomed);
        let order = Order::GetByIpc(1, owner.handle().clone(), CONTENTS);
        doomed.say(serde_json::to_string(&order).unwrap());
        assert!(!doomed.finish().success());
        owner.release().unwrap();
        wait_until("the export is closed", || live().ipc_keys == 0);
    });
}
