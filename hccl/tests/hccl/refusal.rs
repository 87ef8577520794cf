//! Bad calls are refused in words, before anything is queued.

use ascend_tensor::{DType, Device, DeviceIndex, Tensor};
use hccl::ErrorKind::{InvalidInput, Mismatch, Unsupported};
use hccl::ReduceOp::{Product, Sum};
use hccl::{Communicator, RootInfo, Transfer};

use crate::job::{Job, assert_fails, options, upload};

/// Runs `refused` on one rank only, and shows that it left no trace.
fn harmless(job: Job, refused: impl Fn(&Communicator, &mut Tensor)) {
    job.run(|rank| {
        let (group, mut data) = (rank.join(), rank.upload(&[1.0f32; 4]));
        if rank.rank == 0 {
            let calls = || ascend_sim::calls("Hccl*") + ascend_sim::calls("aclrtMemcpyAsync");
            let before = calls();
            refused(&group, &mut data);
            assert_eq!(calls(), before);
        }
        group.all_reduce(&mut data, Sum).unwrap();
        assert_eq!(data.to_vec::<f32>().unwrap(), [2.0; 4]);
    });
}

#[test]
fn the_wrong_device() {
    harmless(Job::simulated(2), |group, data| {
        let phrase = "Collective ops must use the same device as communicator initialization";
        let mut elsewhere = upload(Device::open(DeviceIndex(3)).unwrap(), &[1.0f32; 4]);
        assert_fails(
            group.all_reduce(&mut elsewhere, Sum),
            InvalidInput,
            &[phrase, "npu:3", "npu:0", "all_reduce on rank 0 of 2"],
        );
        let mut on_host = group.device().pinned(DType::F32, &[4]).unwrap();
        assert_fails(
            group.broadcast_many([data, &mut on_host], 1),
            InvalidInput,
            &[phrase, "the CPU"],
        );
    });
}

#[test]
fn wrong_lengths_and_dtypes() {
    harmless(Job::simulated(2), |group, data| {
        let (mut odd, mut whole) =
            (upload(group.device(), &[0.0f32; 7]), upload(group.device(), &[0i32; 8]));
        let refused = |result, phrase| assert_fails(result, InvalidInput, &[phrase]);
        refused(group.all_gather(data, &mut odd), "output is float32 x 7, but must be float32 x 8");
        refused(group.all_gather(data, &mut whole), "output is int32 x 8");
        refused(
            group.all_gather_list(&data.clone(), []),
            "there are 0 outputs, but there must be 2",
        );
        refused(group.all_gather_in_place(&mut odd), "does not divide among 2 ranks");
        refused(group.all_reduce_into(&odd, data, Sum), "must be float32 x 7");
        refused(group.reduce_scatter(&odd, data, Sum), "input is float32 x 7");
        refused(
            group.reduce_scatter_list([&data.duplicate().unwrap(); 3], data, Sum),
            "there are 3 inputs",
        );
        refused(group.scatter(None, data, 0), "must pass the input");
        refused(group.gather(data, Some(&mut odd), 0), "must be float32 x 8");
        refused(group.all_to_all(data, &mut odd), "must be float32 x 4");
        refused(group.all_gather_v(data, &mut odd, &[7]), "there are 1 counts");
        refused(group.all_gather_v(data, &mut odd, &[3, 4]), "this rank's entry");
        refused(group.all_gather_v(data, &mut odd, &[4, usize::MAX]), "the sum of its counts");
        refused(group.all_to_all_v(data, &[1, 3], &mut odd, &[2, 5]), "sends to itself");
    });
}

#[test]
fn wrong_ranks() {
    harmless(Job::simulated(2), |group, data| {
        let refused = |result, phrase| assert_fails(result, InvalidInput, &[phrase]);
        refused(group.broadcast(data, 2), "root 2 is not in the group, whose ranks are 0 to 1");
        refused(group.reduce(data, Sum, 1 << 32), "root 4294967296");
        refused(group.send(data, 5), "destination 5");
        refused(group.recv(data, 0), "itself");
        refused(group.exchange([Transfer::Send(data, 0)]), "sends to itself");
        refused(group.subgroup(&[0, 0], &options()).map(drop), "different ranks");
        refused(group.subgroup(&[0, 2], &options()).map(drop), "different ranks");
        let root = RootInfo::from_bytes(&[0; 4108]).unwrap();
        refused(
            Communicator::from_root_info(group.device(), &root, 2, 2, &options()).map(drop),
            "rank 2 is not in a world of size 2",
        );
        refused(RootInfo::from_bytes(&[0; 128]).map(drop), "not 128");
        refused(
            Communicator::for_devices(&[group.device(); 2], &options()).map(drop),
            "each device once",
        );
        refused(
            Communicator::from_rank_table(group.device(), "no-such.json", 0, &options()).map(drop),
            "no-such.json",
        );
    });
}

#[test]
fn shared_overlapping_and_misaligned_buffers() {
    harmless(Job::simulated(2), |group, data| {
        assert_fails(group.all_to_all(&data.clone(), data), InvalidInput, &["shares its memory"]);
        let foreign = |offset: usize, len: usize| {
            let address = data.as_ptr().cast_mut().wrapping_add(offset);
            // SAFETY: the memory is `data`'s, and every call that it is given to is refused.
            unsafe { Tensor::from_raw_parts(address, DType::F32, &[len], data.device(), ()) }
                .unwrap()
        };
        assert_fails(
            group.all_to_all(&foreign(0, 2), &mut foreign(4, 2)),
            InvalidInput,
            &["overlap"],
        );
        assert_fails(
            group.all_reduce_many([&mut foreign(0, 4), &mut foreign(8, 1)], Sum),
            InvalidInput,
            &["overlap"],
        );
        assert_fails(group.all_reduce(&mut foreign(1, 2), Sum), InvalidInput, &["aligned"]);
        assert_fails(group.send(&foreign(0, 1 << 35), 1), InvalidInput, &["slice the tensor"]);
    });
}

#[test]
fn what_the_chip_cannot_do() {
    harmless(Job::simulated(2), |group, data| {
        let mut halves = group.device().zeros(DType::BF16, &[2]).unwrap();
        assert_fails(
            group.all_reduce(&mut halves, Product),
            Unsupported,
            &["Ascend910B3", "product of bfloat16", "float32"],
        );
        assert_fails(
            group.all_reduce_many([&mut *data, &mut halves], Product),
            Unsupported,
            &["product of bfloat16"],
        );
        let input = data.duplicate().unwrap();
        assert_fails(
            group.reduce_scatter_v(&input, data, &[4, 0], Product),
            Unsupported,
            &["HcclReduceScatterV"],
        );
    });
    harmless(Job::simulated(2).env("RAY_ASCEND_SIM_CHIP", "Ascend310P3"), |group, data| {
        assert_fails(
            group.broadcast(data, 0),
            Unsupported,
            &["Ascend310P3 cannot run HcclBroadcast"],
        );
    });
    harmless(
        Job::simulated(2).env("RAY_ASCEND_SIM_FAULTS", "HcclAllGatherV=missing"),
        |group, data| {
            let input = data.duplicate().unwrap();
            assert_fails(
                group.all_gather_v(&input, data, &[4, 0]),
                Unsupported,
                &["no function HcclAllGatherV"],
            );
        },
    );
}

#[test]
fn check_mode_names_both_sides_of_a_disagreement() {
    type Call = fn(&Communicator, &mut Tensor, usize) -> hccl::Result<()>;
    let cases: [(Call, [&str; 2]); 5] = [
        (
            |group, data, me| {
                if me == 0 { group.all_reduce(data, Sum) } else { group.broadcast(data, 0) }
            },
            ["has all_reduce", "has broadcast"],
        ),
        (
            |group, data, me| group.all_reduce(&mut *data.slice_mut(me..)?, Sum),
            ["float32 x 4", "float32 x 3"],
        ),
        (|group, data, me| group.broadcast(data, me), ["has root 0", "has root 1"]),
        (
            |group, data, me| group.broadcast_many([&mut *data.slice_mut(me..)?], 0),
            ["x 4 as tensor 0", "x 3 as tensor 0"],
        ),
        (
            |group, data, me| group.send(data, 1 - me),
            ["from rank 0 to rank 1", "from rank 1 to rank 0"],
        ),
    ];
    Job::simulated(2).run(|rank| {
        for (call, phrases) in cases {
            let group = rank.join();
            let mut data = rank.upload(&[1.0f32; 4]);
            // HCCL's own comparison is over after the first use.
            group.all_reduce(&mut data, Product).unwrap();
            assert_fails(call(&group, &mut data, rank.rank), Mismatch, &phrases);
            assert_eq!(data.to_vec::<f32>().unwrap(), [1.0; 4]);
        }
    });
}
