"""Our communicator, in turn with that of torch.distributed's `hccl` backend."""

import tempfile

import torch
import torch.distributed as dist

import ray_ascend


def run(rank, folder):
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{folder}/meeting", rank=rank, world_size=2)
    tensor = torch.full((4,), rank + 1.0).to("npu")
    with ray_ascend.Communicator() as ours:
        for _ in range(2):
            dist.all_reduce(tensor)
            ours.all_reduce(tensor)
    assert tensor.cpu().tolist() == [24] * 4
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (folder,), nprocs=2)
    print("done")
