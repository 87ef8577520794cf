use std::ops::Range;

use ascend_tensor::{DType, Stream, bf16, f16};
use hccl::{Communicator, ReduceOp};

use super::{assert_holds, job, on_each_world_size, tensor};
use crate::job::{Job, Rank};

const LEN: usize = 13;

/// Small whole numbers, so that each dtype holds every partial result exactly, in any order.
#[derive(Clone, Copy)]
struct Case {
    dtype: DType,
    op: ReduceOp,
    ranks: usize,
}

impl Case {
    fn value(self, rank: usize, index: usize) -> i64 {
        let value = match self.op {
            ReduceOp::Product => [1, -1, 2, 1, 3][(rank + index * 2) % 5],
            _ => ((rank * 7 + index * 3) % 23) as i64 - 11,
        };
        if self.dtype == DType::U64 { value.abs() } else { value }
    }

    fn input(self, rank: usize, indices: Range<usize>) -> Vec<u8> {
        indices.flat_map(|index| self.encode(self.value(rank, index))).collect()
    }

    fn result(self, indices: Range<usize>) -> Vec<u8> {
        let reduce = |index| {
            let values = (0..self.ranks).map(|rank| self.value(rank, index));
            match self.op {
                ReduceOp::Sum => values.sum(),
                ReduceOp::Product => values.product(),
                ReduceOp::Max => values.max().unwrap(),
                _ => values.min().unwrap(),
            }
        };
        indices.flat_map(|index| self.encode(reduce(index))).collect()
    }

    fn encode(self, value: i64) -> Vec<u8> {
        match self.dtype {
            DType::F16 => f16::from_f64(value as f64).to_le_bytes().to_vec(),
            DType::BF16 => bf16::from_f64(value as f64).to_le_bytes().to_vec(),
            DType::F32 => (value as f32).to_le_bytes().to_vec(),
            DType::F64 => (value as f64).to_le_bytes().to_vec(),
            integer => value.to_le_bytes()[..integer.size()].to_vec(),
        }
    }
}

fn cases(group: &Communicator) -> Vec<Case> {
    let ranks = group.world_size();
    let all = ReduceOp::ALL
        .iter()
        .flat_map(|&op| DType::ALL.iter().map(move |&dtype| Case { dtype, op, ranks }));
    let cases = Vec::from_iter(all.filter(|case| group.can_reduce(case.dtype, case.op)));
    assert!(cases.len() >= 16, "every chip reduces four dtypes");
    cases
}

fn all_reduce_each_case(rank: &Rank, group: &Communicator) {
    for case in cases(group) {
        let mut data = tensor(rank.device(), case.dtype, &case.input(rank.rank, 0..LEN));
        let mut output = rank.device().zeros(case.dtype, &[LEN]).unwrap();
        group.all_reduce_into(&data, &mut output, case.op).unwrap();
        assert_holds(&output, &case.result(0..LEN));
        group.all_reduce(&mut data, case.op).unwrap();
        assert_holds(&data, &case.result(0..LEN));
    }
}

#[test]
fn all_reduce_and_reduce() {
    on_each_world_size(|rank, group| {
        all_reduce_each_case(rank, group);
        let (me, device) = (rank.rank, rank.device());
        for (index, case) in cases(group).into_iter().enumerate() {
            let (root, input, result) =
                (index % rank.size, case.input(me, 0..LEN), case.result(0..LEN));
            let mut data = tensor(device, case.dtype, &input);
            let mut output = (me == root).then(|| device.zeros(case.dtype, &[LEN]).unwrap());
            group.reduce_into(&data, output.as_mut(), case.op, root).unwrap();
            output.inspect(|output| assert_holds(output, &result));
            group.reduce(&mut data, case.op, root).unwrap();
            assert_holds(&data, if me == root { &result } else { &input });
        }
    });
}

#[test]
fn reduce_scatter_in_each_form() {
    on_each_world_size(|rank, group| {
        let (me, size, device) = (rank.rank, rank.size, rank.device());
        for case @ Case { dtype, op, .. } in cases(group) {
            let own = me * LEN..(me + 1) * LEN;
            let mut whole = tensor(device, dtype, &case.input(me, 0..size * LEN));
            let [mut flat, mut listed] = [(); 2].map(|()| device.zeros(dtype, &[LEN]).unwrap());
            group.reduce_scatter(&whole, &mut flat, op).unwrap();
            assert_holds(&flat, &case.result(own.clone()));

            let parts =
                Vec::from_iter((0..size).map(|to| whole.slice(to * LEN..(to + 1) * LEN).unwrap()));
            group.reduce_scatter_list(&parts, &mut listed, op).unwrap();
            assert_holds(&listed, &case.result(own.clone()));
            drop(parts);

            if op != ReduceOp::Product && dtype != DType::I64 {
                let counts = Vec::from_iter((0..size).map(|to| (to + 1) % 3 * 5));
                let start: usize = counts[..me].iter().sum();
                let mut uneven = device.zeros(dtype, &[counts[me]]).unwrap();
                let input = whole.slice(..counts.iter().sum::<usize>()).unwrap();
                group.reduce_scatter_v(&input, &mut uneven, &counts, op).unwrap();
                assert_holds(&uneven, &case.result(start..start + counts[me]));
            }

            group.reduce_scatter_in_place(&mut whole, op).unwrap();
            assert_holds(&whole.slice(own.clone()).unwrap(), &case.result(own));
        }
    });
}

#[test]
fn fused_all_reduce_of_mixed_dtypes() {
    on_each_world_size(|rank, group| {
        for &op in ReduceOp::ALL {
            let cases = Vec::from_iter(cases(group).into_iter().filter(|case| case.op == op));
            let layouts = Vec::from_iter(
                cases.iter().cycle().zip((0..20).map(|index| index..index + index % 7)),
            );
            let make = |(case, range): &(&Case, Range<usize>)| {
                tensor(rank.device(), case.dtype, &case.input(rank.rank, range.clone()))
            };
            let mut tensors = Vec::from_iter(layouts.iter().map(make));
            group.all_reduce_many(&mut tensors, op).unwrap();
            tensors
                .iter()
                .zip(layouts)
                .for_each(|(tensor, (case, range))| assert_holds(tensor, &case.result(range)));
        }
    });
}

#[test]
fn queued_work_is_polled_waited_for_and_awaited() {
    on_each_world_size(|rank, group| {
        let (queued, size) = (group.queued(), rank.size as i32);
        let mut data = rank.upload(&[1i32; 5]);
        let [polled, waited, awaited] =
            [(); 3].map(|()| queued.all_reduce(&mut data, ReduceOp::Sum).unwrap());
        testkit::wait_until("the first is done", || polled.is_done().unwrap());
        assert!(waited.wait_timeout(testkit::PATIENCE).unwrap());
        pollster::block_on(awaited).unwrap();
        assert_eq!(data.to_vec::<i32>().unwrap(), [size.pow(3); 5]);

        // More than a stream takes at once.
        for _ in 0..300 {
            queued.all_reduce(&mut data, ReduceOp::Max).unwrap();
        }
        group.barrier().unwrap();
        assert_eq!(data.to_vec::<i32>().unwrap(), [size.pow(3); 5]);
    });
}

#[test]
fn a_collective_takes_its_turn_between_copies_on_other_streams() {
    job(2).run(|rank| {
        let (group, device) = (rank.join(), rank.device());
        let [uploads, downloads] = [(); 2].map(|()| Stream::new(device).unwrap());
        let [mut source, mut result] =
            [(); 2].map(|()| device.pinned(DType::I32, &[1024]).unwrap());
        let mut data = device.empty(DType::I32, &[1024]).unwrap();
        for step in 0..3 {
            source.as_slice_mut::<i32>().unwrap().fill(step * 10 + rank.rank as i32);
            uploads.copy(&mut data, &source).unwrap();
            group.queued().all_reduce(&mut data, ReduceOp::Sum).unwrap();
            downloads.copy(&mut result, &data).unwrap();
            assert_eq!(result.as_slice::<i32>().unwrap(), [step * 20 + 1; 1024]);
        }
    });
}

/// The simulator has a table of its own, and refuses what is not in it.
#[test]
fn each_simulated_chip_reduces_what_it_claims() {
    for (chip, expected) in [
        ("Ascend910A", 20),
        ("Ascend910B3", 26),
        ("Ascend910_9391", 26),
        ("Ascend310P3", 17),
        ("Ascend950PR", 34),
    ] {
        Job::simulated(2).env("RAY_ASCEND_SIM_CHIP", chip).run(|rank| {
            let group = rank.join();
            assert_eq!(cases(&group).len(), expected);
            all_reduce_each_case(rank, &group);
            group.barrier().unwrap();
        });
    }
}
