//! What operations cost: HCCL calls, allocations, and all that could leak.

use std::fs;

use ascend_tensor::DType;
use hccl::{ReduceOp, Transfer};

use crate::job::Job;

/// A check's digest goes to the device, and the peers' come back.
const CHECK_COPIES: u64 = 2;

#[test]
fn fusing_9216_tensors_of_32_kib_takes_few_calls() {
    const LEN: usize = 8192;
    Job::simulated(2).run(|rank| {
        let group = rank.join();
        let contents = |index: usize| vec![index as i32; LEN];
        let mut tensors = rank.device().empty_all(vec![(DType::I32, [LEN]); 9216]).unwrap();
        for (index, tensor) in tensors.iter_mut().enumerate().filter(|_| rank.rank == 0) {
            tensor.write_bytes(&(index as i32).to_ne_bytes().repeat(LEN)).unwrap();
        }
        group.broadcast_many(&mut tensors, 0).unwrap();
        assert_eq!(
            (ascend_sim::calls("HcclBroadcast"), ascend_sim::calls("aclrtMemcpyAsync")),
            (9, 9 + CHECK_COPIES)
        );
        for (index, tensor) in tensors.iter().enumerate() {
            assert!(tensor.to_vec::<i32>().unwrap() == contents(index), "tensor {index} is wrong");
        }
    });
    Job::simulated(1).run(|rank| {
        let mut tensors = rank.device().empty_all(vec![(DType::I32, [LEN]); 9216]).unwrap();
        tensors[9215].write_bytes(&[3; 4 * LEN]).unwrap();
        rank.join().all_reduce_many(&mut tensors, ReduceOp::Sum).unwrap();
        assert_eq!(ascend_sim::calls("HcclAllReduce"), 9);
        assert!(tensors[9215].to_bytes().unwrap() == [3; 4 * LEN]);
    });
}

#[test]
fn a_thousand_groups_leak_nothing() {
    Job::simulated(2).env("RAY_ASCEND_SIM_STREAMS", "8").run(|rank| {
        let cycle = |number: i32| {
            let (group, mut data) = (rank.join(), rank.upload(&[number]));
            group.all_reduce(&mut data, ReduceOp::Sum).unwrap();
            assert_eq!(data.to_vec::<i32>().unwrap(), [2 * number]);
            match number % 3 {
                0 => group.destroy().unwrap(),
                1 => group.poison("a member died"),
                _ => {}
            }
        };
        let count = |folder: &str| fs::read_dir(folder).unwrap().count();
        let usage = || {
            rank.device().release_cached_memory();
            (count("/proc/self/task"), count("/proc/self/fd"))
        };
        let resident_kib = || {
            let status = fs::read_to_string("/proc/self/status").unwrap();
            let line = status.lines().find(|line| line.starts_with("RssAnon")).unwrap();
            line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
        };
        (0..20).for_each(cycle);
        let ((threads, files), live, resident) = (usage(), ascend_sim::live(), resident_kib());
        (0..1000).for_each(cycle);
        testkit::wait_until("threads and files are back", || {
            usage().0 <= threads && usage().1 <= files
        });
        assert_eq!(ascend_sim::live(), live);
        assert_eq!(
            (live.streams, live.events, live.communicators, live.device_buffers),
            (0, 0, 0, 0)
        );
        assert!(
            resident_kib() < resident + 2048,
            "memory grew from {resident} KiB to {}",
            resident_kib()
        );
    });
}

#[test]
fn a_warm_unchecked_collective_allocates_nothing() {
    // The simulator shares this program's allocator, so it would be counted too.
    let cann = tempfile::tempdir().unwrap();
    if testkit::role().is_none() {
        testkit::install_idle_cann(cann.path());
    }
    Job::plain(1).env("ASCEND_HOME_PATH", cann.path().to_str().unwrap()).run(|rank| {
        let root = hccl::RootInfo::generate(rank.device()).unwrap();
        let options = hccl::Options::new().check(false);
        let group =
            hccl::Communicator::from_root_info(rank.device(), &root, 0, 2, &options).unwrap();
        let [mut part, mut other, mut whole] =
            [4, 4, 8].map(|len| rank.device().empty(DType::F32, &[len]).unwrap());
        let mut round = || {
            let queued = group.queued();
            queued.all_reduce(&mut part, ReduceOp::Sum).unwrap();
            queued.broadcast(&mut part, 1).unwrap();
            queued.reduce(&mut part, ReduceOp::Max, 1).unwrap();
            queued.all_gather(&part, &mut whole).unwrap();
            queued.reduce_scatter_list([&other, &other], &mut part, ReduceOp::Sum).unwrap();
            queued.exchange([Transfer::Send(&part, 1), Transfer::Recv(&mut other, 1)]).unwrap();
            queued.send(&part, 1).unwrap();
            queued.barrier().unwrap().wait().unwrap();
        };
        round();
        assert_eq!(allocation_counter::measure(|| (0..100).for_each(|_| round())).count_total, 0);
    });
}

#[test]
fn no_batch_has_two_transfers_with_one_peer_in_one_direction() {
    Job::simulated(3).run(|rank| {
        let (group, me) = (rank.join(), rank.rank);
        // Rank `r` sends `r + 1` tensors to every rank, each longer than the last.
        let message = |from: usize, to: usize, number: usize| {
            vec![(100 * from + 10 * to + number) as i32; number + 1]
        };
        let sent = (0..3).flat_map(|to| (0..=me).map(move |number| (to, number)));
        let sent = Vec::from_iter(sent.map(|(to, n)| (rank.upload(&message(me, to, n)), to)));
        let expected = (0..3).flat_map(|from| (0..=from).map(move |number| (from, number)));
        let mut received =
            Vec::from_iter(expected.clone().map(|(from, n)| (rank.upload(&vec![-1; n + 1]), from)));
        let sends = sent.iter().map(|(tensor, to)| Transfer::Send(tensor, *to));
        let receives = received.iter_mut().map(|(tensor, from)| Transfer::Recv(tensor, *from));
        group.exchange(receives.chain(sends)).unwrap();
        for ((tensor, _), (from, number)) in received.iter().zip(expected) {
            assert_eq!(tensor.to_vec::<i32>().unwrap(), message(from, me, number));
        }
        // One more for the check.
        assert_eq!(ascend_sim::calls("HcclBatchSendRecv"), 3 + 1);
    });
}
