use ascend_tensor::{DType, Tensor};
use hccl::Transfer;

use super::{assert_holds, job, noise, on_each_world_size, tensor};

/// One of each size, with those that HCCL has no type for.
const DTYPES: [DType; 5] = [DType::Bool, DType::BF16, DType::F32, DType::I64, DType::Complex128];

fn cases() -> impl Iterator<Item = (DType, usize)> {
    DTYPES.into_iter().map(|dtype| (dtype, 37)).chain([(DType::F32, 0), (DType::U8, 1)])
}

fn joined(ranks: usize, part: impl Fn(usize) -> Vec<u8>) -> Vec<u8> {
    (0..ranks).flat_map(part).collect()
}

#[test]
fn broadcast_scatter_and_gather() {
    on_each_world_size(|rank, group| {
        let (me, size, device) = (rank.rank, rank.size, rank.device());
        for (index, &dtype) in DType::ALL.iter().enumerate() {
            let mut data = tensor(device, dtype, &noise(me, dtype, 33));
            group.broadcast(&mut data, index % size).unwrap();
            assert_holds(&data, &noise(index % size, dtype, 33));
        }
        for (index, (dtype, len)) in cases().enumerate() {
            let (root, whole) = (index % size, joined(size, |from| noise(from, dtype, len)));
            let source = (me == root).then(|| tensor(device, dtype, &whole));
            let mut part = device.empty(dtype, &[len]).unwrap();
            group.scatter(source.as_ref(), &mut part, root).unwrap();
            assert_holds(&part, &noise(me, dtype, len));

            let mut gathered = (me == root).then(|| device.zeros(dtype, &[size, len]).unwrap());
            group.gather(&part, gathered.as_mut(), root).unwrap();
            gathered.inspect(|gathered| assert_holds(gathered, &whole));
        }
    });
}

#[test]
fn all_gather_in_each_form() {
    on_each_world_size(|rank, group| {
        let (me, size, device) = (rank.rank, rank.size, rank.device());
        for (dtype, len) in cases() {
            let input = tensor(device, dtype, &noise(me, dtype, len));
            let whole = joined(size, |from| noise(from, dtype, len));

            let mut flat = device.zeros(dtype, &[size, len]).unwrap();
            group.all_gather(&input, &mut flat).unwrap();
            assert_holds(&flat, &whole);

            let mut in_place = device.zeros(dtype, &[size * len]).unwrap();
            in_place.slice_mut(me * len..(me + 1) * len).unwrap().copy_from(&input).unwrap();
            group.all_gather_in_place(&mut in_place).unwrap();
            assert_holds(&in_place, &whole);

            let mut list = device.empty_all(vec![(dtype, [len]); size]).unwrap();
            group.all_gather_list(&input, &mut list).unwrap();
            assert_eq!(joined(size, |from| list[from].to_bytes().unwrap()), whole);

            let counts = Vec::from_iter((0..size).map(|from| (from + 1) % 3 * len));
            let input = tensor(device, dtype, &noise(me, dtype, counts[me]));
            let mut uneven = device.zeros(dtype, &[counts.iter().sum()]).unwrap();
            group.all_gather_v(&input, &mut uneven, &counts).unwrap();
            assert_holds(&uneven, &joined(size, |from| noise(from, dtype, counts[from])));
        }
    });
}

#[test]
fn all_to_all_in_each_form() {
    on_each_world_size(|rank, group| {
        let (me, size, device) = (rank.rank, rank.size, rank.device());
        for (dtype, len) in cases() {
            let even = |from: usize, to: usize| noise(from * 8 + to, dtype, len);
            let input = tensor(device, dtype, &joined(size, |to| even(me, to)));
            let mut output = device.zeros(dtype, &[size * len]).unwrap();
            group.all_to_all(&input, &mut output).unwrap();
            assert_holds(&output, &joined(size, |from| even(from, me)));

            // Rank 1 sends nothing at all.
            let count =
                |from: usize, to: usize| (from + 2 * to + 1) % 4 * len * usize::from(from != 1);
            let uneven = |from: usize, to: usize| noise(from * 8 + to, dtype, count(from, to));
            let sent = Vec::from_iter((0..size).map(|to| count(me, to)));
            let received = Vec::from_iter((0..size).map(|from| count(from, me)));
            let input = tensor(device, dtype, &joined(size, |to| uneven(me, to)));
            let mut output = device.zeros(dtype, &[received.iter().sum()]).unwrap();
            group.all_to_all_v(&input, &sent, &mut output, &received).unwrap();
            assert_holds(&output, &joined(size, |from| uneven(from, me)));
        }
    });
}

#[test]
fn send_recv_and_exchange() {
    on_each_world_size(|rank, group| {
        let (me, size, device) = (rank.rank, rank.size, rank.device());
        for (dtype, len) in cases() {
            let mut relayed = tensor(device, dtype, &noise(me, dtype, len));
            if me > 0 {
                group.recv(&mut relayed, me - 1).unwrap();
            }
            if me + 1 < size {
                group.send(&relayed, me + 1).unwrap();
            }
            assert_holds(&relayed, &noise(0, dtype, len));

            let (next, previous) = ((me + 1) % size, (me + size - 1) % size);
            let [first, second] =
                [me, me + 8].map(|seed| tensor(device, dtype, &noise(seed, dtype, len)));
            let mut received = device.empty_all([(dtype, [len]); 2]).unwrap();
            let sends = [Transfer::Send(&first, next), Transfer::Send(&second, next)];
            let receives = received.iter_mut().map(|tensor| Transfer::Recv(tensor, previous));
            group.exchange(sends.into_iter().chain(receives)).unwrap();
            assert_holds(&received[0], &noise(previous, dtype, len));
            assert_holds(&received[1], &noise(previous + 8, dtype, len));
        }
    });
}

#[test]
fn fused_broadcast_of_mixed_tensors() {
    on_each_world_size(|rank, group| {
        let (me, root, device) = (rank.rank, rank.size - 1, rank.device());
        let layouts = Vec::from_iter(DType::ALL.iter().zip([3, 0, 64, 1, 129].into_iter().cycle()));
        let made_by = |from: usize| {
            layouts
                .iter()
                .enumerate()
                .map(move |(index, &(&dtype, len))| (dtype, noise(from * 100 + index, dtype, len)))
        };
        // Some ranks' tensors are neighbours and some ranks' are not, which must not matter.
        let separate =
            Vec::from_iter(made_by(me).map(|(dtype, bytes)| tensor(device, dtype, &bytes)));
        let mut tensors =
            if me % 2 == 0 { device.upload_all(&separate).unwrap() } else { separate };
        group.broadcast_many(&mut tensors, root).unwrap();
        tensors
            .iter()
            .zip(made_by(root))
            .for_each(|(tensor, (_, bytes))| assert_holds(tensor, &bytes));
    });
}

#[test]
fn fused_broadcast_across_buckets() {
    job(2).run(|rank| {
        let (group, device) = (rank.join(), rank.device());
        let sizes = [7 << 20, 9 << 20, 7 << 20, 7 << 20, 5, 7 << 20, 7 << 20, 11];
        let contents = |index: usize| {
            noise(index, DType::U8, 4099).repeat(sizes[index] / 4099 + 1)[..sizes[index]].to_vec()
        };
        let mut tensors = device.empty_all(sizes.map(|size| (DType::U8, [size]))).unwrap();
        for (index, tensor) in tensors.iter_mut().enumerate().filter(|_| rank.rank == 0) {
            tensor.write_bytes(&contents(index)).unwrap();
        }
        group.broadcast_many(&mut tensors, 0).unwrap();
        tensors
            .iter()
            .enumerate()
            .for_each(|(index, tensor)| assert_holds(tensor, &contents(index)));
    });
}

#[test]
fn a_count_past_two_to_the_31() {
    const LEN: usize = (1 << 31) + 5;
    job(2).run(|rank| {
        let group = rank.join();
        let mut data = rank.device().empty(DType::U8, &[LEN]).unwrap();
        let marks =
            [0, 1 << 30, LEN - 64].map(|start| (start..start + 64, noise(start, DType::U8, 64)));
        for (range, mark) in marks.iter().filter(|_| rank.rank == 0) {
            data.slice_mut(range.clone()).unwrap().write_bytes(mark).unwrap();
        }
        group.broadcast(&mut data, 0).unwrap();
        marks
            .into_iter()
            .for_each(|(range, mark)| assert_holds(&data.slice(range).unwrap(), &mark));
    });
}

#[test]
fn the_root_may_broadcast_a_shared_tensor() {
    job(2).run(|rank| {
        let mut weights = rank.upload(&[rank.rank as i32; 3]);
        let _in_use: Option<Tensor> = (rank.rank == 1).then(|| weights.clone());
        rank.join().broadcast(&mut weights, 1).unwrap();
        assert_eq!(weights.to_vec::<i32>().unwrap(), [1; 3]);
    });
}
