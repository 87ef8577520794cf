//! Puts and gets on a worker that is well.

use std::collections::{BTreeMap, HashMap};
use std::thread;

use ascend_tensor::{DType, Tensor};
use yr_transport::{Client, ErrorKind, Format, Handle, Owner, PutOptions, Tensors};

use crate::support::*;

fn every_layout() -> [PutOptions; 3] {
    [PutOptions::new(), stored(), PutOptions::new().format(Format::Upstream)]
}

#[test]
fn every_kind_of_tensor_arrives_aligned_and_read_only() {
    let (sender, reader, zoo) = (client(), client(), zoo());
    for options in every_layout() {
        let owner = sender.put_with(&zoo, &options).unwrap();
        let received = reader.get(owner.handle()).unwrap();
        assert_same(received.as_slice(), zoo.iter().map(|(_, tensor)| tensor));
        assert!(received.iter().map(|(name, _)| name).eq(zoo.iter().map(|(name, _)| name)));
        for tensor in received.into_vec().iter().filter(|tensor| !tensor.is_empty()) {
            assert_eq!(tensor.as_ptr().addr() % 64, 0);
            assert!(!tensor.is_writable());
        }
    }
}

#[test]
fn lists_and_maps_and_received_tensors_can_be_put() {
    let (client, list) = (client(), patterns(1, 2, 100));
    let get = |owner: Owner| client.get(owner.handle()).unwrap();
    let names = |tensors: &Tensors| tensors.iter().map(|(name, _)| name).collect::<String>();
    let map: BTreeMap<&str, Tensor> = ["a", "b"].into_iter().zip(list.clone()).collect();

    assert_eq!(names(&get(client.put(&list).unwrap())), "01");
    let received = get(client.put(&map).unwrap());
    let again: HashMap<String, Tensor> = get(client.put(received.iter()).unwrap()).into_named();
    assert_same(&[again["a"].clone(), again["b"].clone()], &list);
    assert_fails(client.put([("a", &list[0]), ("a", &list[1])]), ErrorKind::InvalidInput, "twice");
}

#[test]
fn objects_with_no_bytes_travel() {
    let client = client();
    for options in every_layout() {
        for tensors in [vec![], patterns(1, 3, 0)] {
            let owner = client.put_with(&tensors, &options).unwrap();
            assert_same(client.get(owner.handle()).unwrap().as_slice(), &tensors);
            owner.release().unwrap();
        }
    }
}

#[test]
fn a_handle_travels_as_json_and_msgpack() {
    let (client, tensors) = (client(), patterns(2, 12, 300));
    for options in every_layout() {
        let owner = client.put_with(&tensors, &options).unwrap();
        let json: Handle =
            serde_json::from_str(&serde_json::to_string(owner.handle()).unwrap()).unwrap();
        let msgpack: Handle = rmp_serde::from_slice(&rmp_serde::to_vec(&json).unwrap()).unwrap();
        assert_eq!(&msgpack, owner.handle());
        assert_same(client.get(&msgpack).unwrap().as_slice(), &tensors);
    }
}

#[test]
fn a_tiny_object_costs_no_request_and_a_large_one_three() {
    let client = client();
    let requests = |tensors: &[Tensor]| {
        let before = client.stats().requests;
        let owner = client.put(tensors).unwrap();
        assert_same(client.get(owner.handle()).unwrap().as_slice(), tensors);
        (client.stats().requests - before, rmp_serde::to_vec(owner.handle()).unwrap().len())
    };
    assert!(matches!(requests(&patterns(3, 1, 4096)), (0, 4096..4400)));
    assert!(matches!(requests(&patterns(3, 9216, 32 << 10)), (3, ..100)));
}

#[test]
fn a_hundred_thousand_tensors_travel() {
    let (client, tensors) = (client(), patterns(4, 100_000, 9));
    let owner = client.put(&tensors).unwrap();
    let received = client.get(owner.handle()).unwrap();
    assert_same(received.as_slice(), &tensors);
    assert_same(&tensors[99_999..], received.get("99999"));
}

#[test]
fn upstreams_layout_takes_more_keys_than_one_request_does() {
    let (client, tensors) = (client(), patterns(5, 10_050, 70));
    let owner = client.put_with(&tensors, &PutOptions::new().format(Format::Upstream)).unwrap();
    let handle = owner.handle().clone();
    let received = client.get(&handle).unwrap().into_vec();
    assert_same(&received, &tensors);
    assert!(received.iter().all(|tensor| tensor.as_ptr().addr() % 64 == 0));
    owner.release().unwrap();
    assert_fails(client.get_some(&handle, ["10049"]), ErrorKind::Expired, "not in the store");
}

#[test]
#[ignore = "slow"]
fn a_tensor_over_4_gib_travels() {
    let worker = worker(6144);
    let client = patient(&worker).connect().unwrap();
    // Mostly untouched pages, which take no memory on this side.
    let mut huge = Tensor::zeros(DType::U8, &[(4 << 30) + 3 * MIB]).unwrap();
    for (seed, at) in [0, (2 << 30) - MIB, (4 << 30) - MIB, (4 << 30) + MIB].into_iter().enumerate()
    {
        let mark = pattern(seed, DType::U8, &[2 * MIB]);
        huge.slice_mut(at..at + 2 * MIB).unwrap().copy_from(&mark).unwrap();
    }
    let tensors = [huge, pattern(9, DType::F32, &[5])];

    let owner = client.put(&tensors).unwrap();
    assert_same(client.get(owner.handle()).unwrap().as_slice(), &tensors);
    let as_upstream = client.put_with(&tensors, &PutOptions::new().format(Format::Upstream));
    assert_fails(as_upstream, ErrorKind::InvalidInput, "4 GiB");
}

#[test]
fn a_put_is_a_snapshot_and_a_get_is_no_copy() {
    let (client, mut tensors) = (client(), patterns(6, 2, MIB));
    let owner = client.put(&tensors).unwrap();
    tensors[0].as_bytes_mut().unwrap().fill(0);
    let mut copy = client.get_copy(owner.handle()).unwrap().into_vec();
    assert_same(&copy, &patterns(6, 2, MIB));
    copy[1].as_bytes_mut().unwrap().fill(0);

    let [first, second] = [(); 2].map(|()| client.get(owner.handle()).unwrap().into_vec());
    assert_same(&first, &patterns(6, 2, MIB));
    assert_eq!(first[1].as_ptr(), second[1].as_ptr());
}

#[test]
fn some_tensors_can_be_got_by_name() {
    let client = client();
    let objects = every_layout().map(|options| (patterns(7, 4, 50), options));
    for (tensors, options) in objects.into_iter().chain([(patterns(7, 4, 40 * MIB), stored())]) {
        let owner = client.put_with(&tensors, &options).unwrap();
        let some = client.get_some(owner.handle(), ["3", "1"]).unwrap();
        assert_same(some.as_slice(), [&tensors[3], &tensors[1]]);
        assert_same(&tensors[1..2], some.get("1"));
        assert!(client.get_some(owner.handle(), [""; 0]).unwrap().is_empty());
        assert_fails(client.get_some(owner.handle(), ["4"]), ErrorKind::InvalidInput, "\"4\"");
    }
}

#[test]
fn a_get_fills_the_callers_tensors_or_none_of_them() {
    let (client, tensors) = (client(), patterns(8, 3, 3000));
    for options in every_layout() {
        let owner = client.put_with(&tensors, &options).unwrap();
        let (handle, mut targets) = (owner.handle(), patterns(9, 3, 3000));

        assert_fails(client.get_into(handle, &mut targets[..2]), ErrorKind::InvalidInput, "has 3");
        let shared = targets[2].clone();
        assert_fails(client.get_into(handle, &mut targets), ErrorKind::InvalidInput, "shares");
        drop(shared);
        let mut other = pattern(0, DType::I8, &[3000]);
        let mismatched = client.get_into(handle, [("0", &mut targets[0]), ("1", &mut other)]);
        assert_fails(mismatched, ErrorKind::InvalidInput, "int8[3000]");
        assert_same(&targets, &patterns(9, 3, 3000));

        client.get_into(handle, [("2", &mut targets[0])]).unwrap();
        assert_same(&targets[..1], &tensors[2..]);
        client.get_into(handle, &mut targets).unwrap();
        assert_same(&targets, &tensors);
    }
}

#[test]
fn metadata_travels_with_a_packed_object() {
    let (client, options) = (client(), stored().metadata("format", "pt"));
    let owner = client.put_with(&patterns(1, 1, 1), &options).unwrap();
    assert_eq!(client.get_copy(owner.handle()).unwrap().metadata()["format"], "pt");
    let as_upstream = client.put_with(&patterns(1, 1, 1), &options.format(Format::Upstream));
    assert_fails(as_upstream, ErrorKind::InvalidInput, "metadata");
}

#[test]
fn a_draft_is_read_where_it_was_written() {
    let client = client();
    let large = patterns(10, 2, 40 * MIB).into_iter().enumerate();
    let large = large.map(|(index, tensor)| (format!("large {index}"), tensor));
    let sources: Vec<_> = zoo().into_iter().chain(large).collect();
    let layouts = sources.iter().map(|(name, tensor)| (name, tensor.dtype(), tensor.shape()));
    let mut draft = client.allocate(layouts).unwrap();
    for (name, source) in &sources {
        draft.get_mut(name).unwrap().copy_from(source).unwrap();
    }
    let written_at = draft.get_mut("large 1").unwrap().as_ptr();

    let owner = draft.publish().unwrap();
    let received = client.get(owner.handle()).unwrap();
    assert_same(received.as_slice(), sources.iter().map(|(_, tensor)| tensor));
    assert_eq!(received.get("large 1").unwrap().as_ptr(), written_at);
}

#[test]
fn a_draft_that_could_still_be_written_is_not_published() {
    let client = client();
    let draft = || client.allocate([("a", DType::U8, [MIB])]).unwrap();

    let mut leaky = draft();
    let _view = leaky.tensors_mut()[0].clone();
    assert_fails(leaky.publish(), ErrorKind::InvalidInput, "still alive");

    let mut swapped = draft();
    swapped.tensors_mut()[0] = pattern(0, DType::U8, &[MIB]);
    assert_fails(swapped.publish(), ErrorKind::InvalidInput, "replaced");

    let mut reshaped = draft();
    let tensor = &mut reshaped.tensors_mut()[0];
    *tensor = tensor.clone().reshape(&[2, MIB / 2]).unwrap();
    assert_fails(reshaped.publish_and_keep(), ErrorKind::InvalidInput, "replaced");
    assert_fails(
        client.allocate([("a", DType::U8, [1 << 60])]),
        ErrorKind::InvalidInput,
        "too large",
    );
}

#[test]
fn threads_share_a_client_and_its_statistics() {
    let client = client();
    let cycle = |client: Client, seed| {
        let tensors = patterns(seed, 3, 200_000);
        let owner = client.put(&tensors).unwrap();
        assert_same(client.get(owner.handle()).unwrap().as_slice(), &tensors);
        owner
    };
    let threads = (0..16).map(|seed| (client.clone(), seed));
    let threads: Vec<_> =
        threads.map(|(client, seed)| thread::spawn(move || cycle(client, seed))).collect();
    let owners: Vec<Owner> = threads.into_iter().map(|thread| thread.join().unwrap()).collect();

    let stats = client.stats();
    assert_eq!((stats.puts, stats.gets, stats.objects_owned), (16, 16, 16));
    assert_eq!((stats.bytes_put, stats.bytes_got), (9_600_000, 9_600_000));
    assert!(stats.bytes_owned >= stats.bytes_put);
    drop(owners);
    assert_eq!((client.stats().objects_owned, client.stats().bytes_owned), (0, 0));
    client.health_check().unwrap();
}

#[test]
fn mapping_ahead_takes_the_pages_that_exist_and_allocates_none() {
    if testkit::role().is_none() {
        return assert_passes(this_test());
    }
    let mapped = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssShmem:")).unwrap();
        line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
    };
    let worker = worker(256);
    testkit::wait_until("a quarter is allocated", || {
        worker.stats().resident_bytes >= 64 * MIB as u64
    });
    let client = worker.connect().unwrap();
    let is_mapping = || testkit::threads(std::process::id()).iter().any(|one| one.name == "yr-map");
    // It waits only a moment for pages that a busy machine has yet to allocate.
    testkit::wait_until("that is mapped", || {
        if !is_mapping() {
            client.map_in_background();
        }
        mapped() >= 64 * MIB
    });
    testkit::wait_until("the thread has ended", || !is_mapping());
    assert!(worker.stats().resident_bytes < 68 * MIB as u64);
}
