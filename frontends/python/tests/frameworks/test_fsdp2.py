"""The current torch's FSDP2 over tensor parallelism, which alone takes uneven sizes."""

from support import output_of, start_python


def test_uneven_shards_make_up_the_model(shared_store, tmp_path):
    program = """
        import copy, sys, torch, torch.distributed as dist, ray_ascend
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        rank = int(sys.argv[1])
        dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=6)
        for sizes in [(3, 2), (2, 3)]:
            mesh = dist.init_device_mesh("cpu", sizes, mesh_dim_names=("dp", "tp"))

            def models(seed):
                torch.manual_seed(seed)
                whole = torch.nn.Sequential(*(torch.nn.Linear(3, rows) for rows in range(5, 20)))
                plan = {name: ColwiseParallel() for name, _ in whole.named_children()}
                sharded = parallelize_module(copy.deepcopy(whole), mesh["tp"], plan)
                return whole, fully_shard(sharded, mesh=mesh["dp"])

            (expected, sent), (whole, received) = models(1), models(2)
            ray_ascend.Weights(str(sizes), sent).publish(1)
            for target in (whole, received):
                ray_ascend.Weights(str(sizes), target).pull(1)
            every = (model.parameters() for model in (expected, whole, sent, received))
            for one, pulled, shard, pulled_shard in zip(*every):
                assert torch.equal(one, pulled)
                assert torch.equal(shard.to_local(), pulled_shard.to_local())
        dist.barrier()
        dist.destroy_process_group()
        print("same")
    """
    ranks = [start_python(program, rank, tmp_path / "meeting") for rank in range(6)]
    assert [output_of(rank) for rank in ranks] == ["same"] * 6
