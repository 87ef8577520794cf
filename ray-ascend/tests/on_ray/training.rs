use std::collections::BTreeMap;
use std::process::Command;

use ray_ascend::accelerators::Accelerator;
use ray_ascend::remote;
use ray_ascend::train::{Scaling, TrainContext, WorkerGroup};

use crate::support::{Peer, assert_says, contents, failure, ray, sums, value};

#[remote]
pub(crate) fn child_variables() -> BTreeMap<String, String> {
    let output = String::from_utf8(Command::new("env").output().unwrap().stdout).unwrap();
    output
        .lines()
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

#[remote]
fn rank_and_device() -> anyhow::Result<(usize, u32)> {
    let group = TrainContext::current()?.communicator()?;
    Ok((group.rank(), group.device().physical_id().0))
}

#[test]
fn workers_have_ranks_a_group_and_variables_for_their_children() {
    let workers = WorkerGroup::start(ray(), &Scaling::new(2), Peer::remote).unwrap();
    assert_eq!(sums(&workers, "train"), [3; 2]);
    for (rank, worker) in workers.iter().enumerate() {
        let variables = value(child_variables::remote().run_in(worker));
        let names = [
            "RANK",
            "LOCAL_RANK",
            "WORLD_SIZE",
            "LOCAL_WORLD_SIZE",
            "NODE_RANK",
            "MASTER_ADDR",
            "ACCELERATE_TORCH_DEVICE",
        ];
        assert_eq!(
            names.map(|name| &*variables[name]).join(" "),
            format!("{rank} {rank} 2 2 0 127.0.0.1 npu:{rank}")
        );
        // So a child that opens `npu:<local rank>` gets its parent's device.
        let device =
            variables["ASCEND_RT_VISIBLE_DEVICES"].split(',').nth(rank).unwrap().parse().unwrap();
        assert_eq!(value(rank_and_device::remote().run_in(worker)), (rank, device));
    }
}

#[test]
fn dcu_workers_have_their_cards_and_cpu_transport_but_no_hccl() {
    let workers =
        WorkerGroup::start(ray(), &Scaling::new(2).accelerator(Accelerator::Dcu), Peer::remote)
            .unwrap();
    let variables = value(child_variables::remote().run_in(&workers[1]));
    assert_eq!(
        [&variables["HIP_VISIBLE_DEVICES"], &variables["ACCELERATE_TORCH_DEVICE"]],
        ["0,1", "cuda:1"]
    );
    assert!(value(workers[1].consume(workers[0].produce(1, false), ())) == (contents(1), false));
    assert_says(failure(rank_and_device::remote().run_in(&workers[0])), "for Ascend NPUs only");
}
