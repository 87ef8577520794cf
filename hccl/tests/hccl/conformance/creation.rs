use std::{env, fs, thread};

use ascend_tensor::{DType, Device, DeviceIndex};
use hccl::{Communicator, ReduceOp, Rendezvous, RootInfo, Transfer};

use super::{job, on_each_world_size};
use crate::job::{SHORT, options, own_address, upload};

/// Which ranks took part, as bits.
fn members(group: &Communicator, own: usize) -> i32 {
    let mut bits = upload(group.device(), &[1 << own]);
    group.all_reduce(&mut bits, ReduceOp::Sum).unwrap();
    bits.to_vec().unwrap()[0]
}

#[test]
fn from_root_info_with_options() {
    job(2).run(|rank| {
        let own = (rank.rank == 0).then(|| RootInfo::generate(rank.device()).unwrap());
        let message = own.as_ref().map_or(&[][..], RootInfo::as_bytes);
        let messages =
            rank.aside(29502, rank.rank, 2).all_gather(message, testkit::PATIENCE).unwrap();
        let root = RootInfo::from_bytes(&messages[0]).unwrap();
        let options = options().buffer_size_mb(16).deterministic(true);
        let group =
            Communicator::from_root_info(rank.device(), &root, rank.rank, 2, &options).unwrap();
        assert_eq!(members(&group, rank.rank), 0b11);
    });
}

#[test]
fn from_a_rank_table() {
    let folder = tempfile::tempdir().unwrap();
    let table = folder.path().join("ranks.json");
    let devices = r#"{"device_id": "0", "rank_id": "0"}, {"device_id": "1", "rank_id": "1"}"#;
    let server = format!(r#"{{"server_id": "{}", "device": [{devices}]}}"#, own_address());
    let json = format!(
        r#"{{"status": "completed", "version": "1.0", "server_count": "1", "server_list": [{server}]}}"#
    );
    fs::write(&table, json).unwrap();
    job(2).env("RANK_TABLE_FILE", table.to_str().unwrap()).run(|rank| {
        let table = env::var("RANK_TABLE_FILE").unwrap();
        let group =
            Communicator::from_rank_table(rank.device(), table, rank.rank, &options()).unwrap();
        assert_eq!((group.world_size(), members(&group, rank.rank)), (2, 0b11));
    });
}

#[test]
fn for_the_devices_of_one_process() {
    job(1).run(|_| {
        let devices = Vec::from_iter(
            (0..Device::count().unwrap()).map(|index| Device::open(DeviceIndex(index)).unwrap()),
        );
        let everyone = (1 << devices.len()) - 1;
        thread::scope(|scope| {
            for group in Communicator::for_devices(&devices, &options()).unwrap() {
                scope.spawn(move || assert_eq!(members(&group, group.rank()), everyone));
            }
        });
    });
}

#[test]
fn sub_communicators() {
    on_each_world_size(|rank, group| {
        for parity in [0, 1, 0].into_iter().filter(|&parity| parity < rank.size) {
            let ranks = Vec::from_iter((parity..rank.size).step_by(2).rev());
            let part = group.subgroup(&ranks, &options()).unwrap();
            assert_eq!(
                part.as_ref().map(Communicator::rank),
                ranks.iter().position(|&member| member == rank.rank)
            );
            part.inspect(|part| {
                assert_eq!(
                    members(part, rank.rank),
                    ranks.iter().map(|member| 1 << member).sum::<i32>()
                )
            });
        }
        assert_eq!(members(group, rank.rank), (1 << rank.size) - 1);
    });
}

#[test]
fn the_check_lets_matching_calls_through() {
    job(2).run(|rank| {
        let group = rank.join();
        let (me, other) = (rank.rank, 1 - rank.rank);
        assert_eq!(members(&group, me), 0b11);
        let (own, mut received) = (rank.upload(&[me as i32; 2]), rank.upload(&[9; 2]));
        group
            .exchange([Transfer::Send(&own, other), Transfer::Recv(&mut received, other)])
            .unwrap();
        assert_eq!(received.to_vec::<i32>().unwrap(), [other as i32; 2]);
        if me == 0 { group.send(&own, 1) } else { group.recv(&mut received, 0) }.unwrap();
        group.broadcast_many([&mut received], 1).unwrap();
        assert_eq!(received.to_vec::<i32>().unwrap(), [0; 2]);
        let mut uneven = rank.device().zeros(DType::I32, &[4 * me]).unwrap();
        group.all_to_all_v(&own, &[0, 2], &mut uneven, &[2 * me; 2]).unwrap();
        assert_eq!(uneven.to_vec::<i32>().unwrap(), [0, 0, 1, 1][..4 * me]);
    });
}

#[test]
fn a_barrier_does_not_end_before_every_rank_has_called_it() {
    job(2).run(|rank| {
        let group = rank.join();
        group.barrier().unwrap();
        if rank.rank == 0 {
            let barrier = group.queued().barrier().unwrap();
            assert!(!barrier.wait_timeout(SHORT).unwrap());
            rank.meet();
            barrier.wait().unwrap();
        } else {
            rank.meet();
            group.barrier().unwrap();
        }
    });
}
