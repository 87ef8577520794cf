//! What each operation computes.

use half::{bf16, f16};

use crate::client::*;
use crate::job::{Endpoint, Job, Rank, on_device};

/// Distinct for every rank and index.
fn values(rank: usize, count: usize) -> Vec<i32> {
    (0..count).map(|index| (rank * 1_000_000 + index) as i32).collect()
}

fn sums(size: usize, count: usize) -> Vec<i32> {
    (0..count).map(|index| (size * (size - 1) / 2 * 1_000_000 + size * index) as i32).collect()
}

fn for_several_sizes(body: impl Fn(&Rank, &Endpoint)) {
    for size in [1, 2, 3, 8] {
        Job::of(size).run(|rank| {
            let group = rank.join();
            body(rank, &group);
            ok!(HcclCommDestroy(group.comm));
        });
    }
}

#[test]
fn broadcast_and_scatter_from_every_root() {
    for_several_sizes(|&Rank { id, size, .. }, group @ &Endpoint { comm, stream }| {
        for root in 0..size {
            let buffer = upload(&values(id, 300_000));
            ok!(HcclBroadcast(buffer, 300_000, I32, root, comm, stream));
            assert!(group.read::<i32>(buffer, 300_000) == values(root, 300_000));

            let (send, recv) = (if id == root { buffer } else { 0 }, allocate(20));
            ok!(HcclScatter(send, recv, 5, I32, root, comm, stream));
            assert_eq!(group.read::<i32>(recv, 5), values(root, 5 * size)[5 * id..][..5]);
        }
    });
}

#[test]
fn reductions_work_in_and_out_of_place() {
    for_several_sizes(|&Rank { id, size, .. }, group @ &Endpoint { comm, stream }| {
        for (count, in_place) in [(1, false), (7, true), (100_003, false), (100_003, true)] {
            let buffers = |parts: usize| {
                let send = upload(&values(id, count * parts));
                (send, if in_place { send + 4 * count * (id % parts) } else { allocate(4 * count) })
            };
            let (send, recv) = buffers(1);
            ok!(HcclAllReduce(send, recv, count, I32, SUM, comm, stream));
            assert!(group.read::<i32>(recv, count) == sums(size, count));

            let (send, recv) = buffers(1);
            ok!(HcclReduce(send, recv, count, I32, SUM, size - 1, comm, stream));
            assert_eq!(group.read::<i32>(recv, count) == sums(size, count), id == size - 1);

            let (send, recv) = buffers(size);
            ok!(HcclReduceScatter(send, recv, count, I32, SUM, comm, stream));
            assert!(
                group.read::<i32>(recv, count) == sums(size, count * size)[id * count..][..count]
            );
        }
    });
}

#[test]
fn all_gather_and_all_to_all() {
    for_several_sizes(|&Rank { id, size, .. }, group @ &Endpoint { comm, stream }| {
        let gathered: Vec<_> = (0..size).flat_map(|rank| values(rank, 3)).collect();
        let (send, recv) = (upload(&values(id, 3 * size)), allocate(12 * size));
        ok!(HcclAllGather(send, recv, 3, I32, comm, stream));
        assert_eq!(group.read::<i32>(recv, 3 * size), gathered);

        let whole = upload(&values(id, 3).repeat(size));
        ok!(HcclAllGather(whole + 12 * id, whole, 3, I32, comm, stream));
        assert_eq!(group.read::<i32>(whole, 3 * size), gathered);

        ok!(HcclAlltoAll(send, 3, I32, recv, 3, I32, comm, stream));
        let expected: Vec<_> = gathered.iter().map(|value| value + 3 * id as i32).collect();
        assert_eq!(group.read::<i32>(recv, 3 * size), expected);
    });
}

#[test]
fn uneven_forms_follow_their_counts_and_offsets() {
    Job::of(3).run(|rank| {
        let (id, group) = (rank.id, rank.join());
        let Endpoint { comm, stream } = group;
        let (counts, offsets) = ([2_u64, 0, 1], [2_u64, 0, 0]);
        let (c, o) = (counts.as_ptr(), offsets.as_ptr());
        let (send, recv) = (upload(&values(id, 4)), upload(&[-1; 6]));
        ok!(HcclAllGatherV(send, counts[id], recv, c, o, I32, comm, stream));
        assert_eq!(group.read::<i32>(recv, 4), [2_000_000, -1, 0, 1]);

        ok!(HcclReduceScatterV(send, c, o, recv, counts[id], I32, SUM, comm, stream));
        let expected = [&sums(3, 4)[2..], &[], &sums(3, 1)][id].to_vec();
        assert_eq!(group.read::<i32>(recv, expected.len()), expected);

        // Rank r gets r values from everybody.
        let (sent, sent_at) = ([0_u64, 1, 2], [0_u64, 3, 1]);
        let (got, got_at) = ([id as u64; 3], [0, id as u64, 2 * id as u64]);
        let [a, b, c, d] = [&sent, &sent_at, &got, &got_at].map(|array| array.as_ptr());
        ok!(HcclAlltoAllV(send, a, b, I32, recv, c, d, I32, comm, stream));
        let part = |from| values(from, 4)[sent_at[id] as usize..][..id].to_vec();
        assert_eq!(group.read::<i32>(recv, 3 * id), (0..3).flat_map(part).collect::<Vec<_>>());
    });
}

#[repr(C)]
struct Item(u32, usize, u64, u32, u32);

#[test]
fn a_batch_passes_data_round_a_ring() {
    for_several_sizes(|&Rank { id, size, .. }, group @ &Endpoint { comm, stream }| {
        let (next, previous) = ((id + 1) % size, (id + size - 1) % size);
        let (send, recv) = (upload(&values(id, 900_000)), allocate(3_600_000));
        let items = [
            Item(0, send, 1, I32, next as u32),
            Item(1, recv, 1, I32, previous as u32),
            Item(0, send + 4, 899_999, I32, next as u32),
            Item(1, recv + 4, 899_999, I32, previous as u32),
        ];
        misused!(1, "two sends to one rank", HcclBatchSendRecv(items.as_ptr(), 4, comm, stream));
        for pair in items.chunks(2) {
            ok!(HcclBatchSendRecv(pair.as_ptr(), 2, comm, stream));
        }
        assert!(group.read::<i32>(recv, 900_000) == values(previous, 900_000));
    });
}

#[test]
fn every_type_and_op_of_the_950_computes() {
    fn check<T: Copy + Default + PartialEq>(
        id: usize,
        group: &Endpoint,
        dtype: u32,
        make: impl Fn(i8) -> T,
    ) {
        let inputs = [[2, 5], [3, 1], [4, 3]][id].map(&make);
        for (op, expected) in [[9, 9], [24, 15], [4, 5], [2, 1]].into_iter().enumerate() {
            if op != 1 || ![1, 11].contains(&dtype) {
                let buffer = upload(&inputs);
                ok!(HcclAllReduce(buffer, buffer, 2, dtype, op, group.comm, group.stream));
                assert!(group.read::<T>(buffer, 2) == expected.map(&make), "type {dtype}, op {op}");
            }
        }
    }
    Job::of(3).env("RAY_ASCEND_SIM_CHIP", "Ascend950PR").run(|rank| {
        let (id, group) = (rank.id, &rank.join());
        check(id, group, 0, i8::from);
        check(id, group, 1, i16::from);
        check(id, group, 2, i32::from);
        check(id, group, 3, f16::from);
        check(id, group, 4, f32::from);
        check(id, group, 5, i64::from);
        check(id, group, 6, |value| value as u64);
        check(id, group, 10, f64::from);
        check(id, group, 11, bf16::from);
    });
}

#[test]
fn each_chip_has_its_own_type_table() {
    // For type codes 0 to 17: `.` refused, `m` moves, `S` sums, `M` also max and min, `P` all four.
    let tables = [
        ("Ascend910A", "PmPPPPmmmmm......."),
        ("Ascend910B3", "PMPPPPmmmmmM......"),
        ("Ascend910_9391", "PMPPPPmmmmmM......"),
        ("Ascend310P3", "PSPPPmmmmmm......."),
        ("Ascend950PR", "PMPPPPPmmmPM..mmmm"),
    ];
    for (chip, expected) in tables {
        Job::of(1).env("RAY_ASCEND_SIM_CHIP", chip).run(|rank| {
            let (Endpoint { comm, stream }, buffer) = (rank.join(), allocate(64));
            let letter = |dtype: u32| {
                let moves = c!(HcclAllGather(buffer, buffer, 1, dtype, comm, stream));
                let reduces = [0, 1, 2, 3]
                    .map(|op| c!(HcclAllReduce(buffer, buffer, 1, dtype, op, comm, stream)));
                match (moves, reduces) {
                    (5, [5, 5, 5, 5]) => '.',
                    (0, [5, 5, 5, 5]) => 'm',
                    (0, [0, 5, 5, 5]) => 'S',
                    (0, [0, 5, 0, 0]) => 'M',
                    (0, [0, 0, 0, 0]) => 'P',
                    _ => '?',
                }
            };
            assert_eq!((0..18).map(letter).collect::<String>(), expected);
            assert!(!ascend_sim::take_misuse().is_empty());
        });
    }
}

#[test]
fn rounding_varies_unless_determinism_is_asked_for() {
    for (deterministic, outcomes) in [("false", 2), ("true", 1)] {
        Job::of(4).env("HCCL_DETERMINISTIC", deterministic).run(|rank| {
            let group = rank.join();
            let (send, recv) = (upload(&[[1e8_f32, -1e8, 1.0, 0.0][rank.id]]), allocate(4));
            let sum = |_| {
                ok!(HcclAllReduce(send, recv, 1, F32, SUM, group.comm, group.stream));
                group.read::<u32>(recv, 1)[0]
            };
            assert_eq!((0..3).map(sum).collect::<std::collections::HashSet<_>>().len(), outcomes);
        });
    }
}

#[test]
fn a_count_past_two_to_the_31_arrives_whole() {
    const COUNT: usize = (1 << 31) + 5;
    Job::of(2).run(|rank| {
        let (group, buffer) = (rank.join(), allocate(COUNT));
        ok!(aclrtMemset(buffer, 1, 1 + rank.id, 1));
        ok!(aclrtMemset(buffer + COUNT - 3, 3, 7 + rank.id, 3));
        ok!(HcclBroadcast(buffer, COUNT, I8, 0, group.comm, group.stream));
        assert_eq!(group.read::<u8>(buffer, 1), [1]);
        assert_eq!(group.read::<u8>(buffer + COUNT - 3, 3), [7; 3]);
    });
}

#[test]
fn a_count_of_zero_succeeds_before_any_check() {
    on_device(|| ok!(HcclAllReduce(0, 0, 0, U8, 99, 0, 0)));
}

#[test]
fn ranks_meet_across_network_namespaces_which_are_separate_hosts() {
    Job::of(2).under(&["unshare", "--net"]).run(|rank| {
        ok!(aclInit(0));
        ok!(aclrtSetDevice(0));
        let (group, buffer) = (rank.form_group("root"), upload(&values(rank.id, 9)));
        ok!(HcclAllReduce(buffer, buffer, 9, I32, SUM, group.comm, group.stream));
        assert_eq!(group.read::<i32>(buffer, 9), sums(2, 9));
    });
}

#[test]
fn older_chips_lack_whole_operations() {
    for (chip, expected) in [("Ascend310P3", [5, 5, 5, 0]), ("Ascend910A", [0, 0, 0, 5])] {
        Job::of(1).env("RAY_ASCEND_SIM_CHIP", chip).run(|rank| {
            let (Endpoint { comm, stream }, a, b) = (rank.join(), allocate(4), allocate(4));
            let (one, zero) = (&1_u64 as *const u64, &0_u64 as *const u64);
            let codes = [
                c!(HcclBarrier(comm, stream)),
                c!(HcclBroadcast(a, 1, I32, 0, comm, stream)),
                c!(HcclScatter(a, b, 1, I32, 0, comm, stream)),
                c!(HcclAllGatherV(a, 1, b, one, zero, I32, comm, stream)),
            ];
            assert_eq!(codes, expected);
            assert!(ascend_sim::take_misuse().iter().all(|text| text.contains("lacks this")));
        });
    }
}
