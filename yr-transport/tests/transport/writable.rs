//! Readers that write to what they got.

use std::fs;

use ascend_tensor::Tensor;
use yr_transport::{Client, Format, Owner, PutOptions};

use crate::support::*;

fn get(client: &Client, owner: &Owner) -> Vec<Tensor> {
    client.get_writable(owner.handle()).unwrap().into_vec()
}

fn fill(tensors: &mut [Tensor], byte: u8) {
    tensors.iter_mut().for_each(|tensor| tensor.as_bytes_mut().unwrap().fill(byte));
}

fn is_filled(tensors: &[Tensor], byte: u8) -> bool {
    tensors.iter().all(|tensor| tensor.as_bytes().unwrap().iter().all(|&one| one == byte))
}

fn is_mapped_from_the_store(tensor: &Tensor) -> bool {
    let hex = |text| usize::from_str_radix(text, 16).unwrap();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains(" rw-p ") && line.contains("datasystem")).any(|line| {
        let (start, end) = line.split_once(' ').unwrap().0.split_once('-').unwrap();
        (hex(start)..hex(end)).contains(&tensor.as_ptr().addr())
    })
}

#[test]
fn every_kind_of_tensor_arrives_writable() {
    let (client, mut zoo) = (client(), zoo());
    for large in [None, Some(patterns(1, 1, 1 << 20).remove(0))] {
        zoo.extend(large.map(|large| ("a large one".to_owned(), large)));
        for options in [PutOptions::new(), stored(), PutOptions::new().format(Format::Upstream)] {
            let owner = client.put_with(&zoo, &options).unwrap();
            let mut received = get(&client, &owner);
            assert_same(&received, zoo.iter().map(|(_, tensor)| tensor));
            fill(&mut received, 1);
            assert_same(&get(&client, &owner), zoo.iter().map(|(_, tensor)| tensor));
        }
    }
}

#[test]
fn each_of_many_readers_sees_only_its_own_writes() {
    let (client, sent) = (client(), patterns(2, 3, 500_001));
    let owner = client.put(&sent).unwrap();
    let mut readers: Vec<_> = (0..20).map(|_| get(&client, &owner)).collect();
    let mapped = readers.iter().filter(|tensors| is_mapped_from_the_store(&tensors[0])).count();
    assert!((1..20).contains(&mapped), "the first are mapped, and the last copied");

    (0..).zip(&mut readers).for_each(|(byte, tensors)| fill(tensors, byte));
    assert!((0..).zip(&readers).all(|(byte, tensors)| is_filled(tensors, byte)));
    assert_same(client.get(owner.handle()).unwrap().as_slice(), &sent);
}

#[test]
fn a_later_object_in_the_same_memory_shows_no_earlier_bytes() {
    let worker = worker(64);
    let client = patient(&worker).connect().unwrap();
    for round in 0..40 {
        let sent = patterns(round, 2, (3 << 20) + round);
        let owner = client.put(&sent).unwrap();
        let mut received = get(&client, &owner);
        owner.release().unwrap();
        assert!(is_mapped_from_the_store(&received[0]));
        assert_same(&received, &sent);
        if round % 3 == 0 {
            received[1].as_bytes_mut().unwrap()[round << 15] ^= 1;
        }
    }
}

#[test]
fn written_and_unwritten_tensors_outlast_their_worker() {
    let (worker, sent) = (worker(64), patterns(3, 2, 1 << 20));
    let client = patient(&worker).connect().unwrap();
    let mut received = get(&client, &client.put(&sent).unwrap());
    fill(&mut received[..1], 9);
    drop((client, worker));
    assert!(is_filled(&received[..1], 9));
    assert_same(&received[1..], &sent[1..]);
}
