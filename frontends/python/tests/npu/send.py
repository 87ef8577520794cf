"""Weights that are cast and sent between NPUs, in turn with torch.distributed's `hccl` backend."""

import ctypes
import tempfile

import torch
import torch.distributed as dist

from ray_ascend import Weights
from support import serve_store

SHAPE = (1500, 1100)


def ask_simulator(request):
    find, reply = ctypes.CDLL("libascend_sim.so").ascend_sim_symbol, ctypes.c_buffer(256)
    find.restype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t)
    assert find(b"ascendSimControl")(request, reply, len(reply)) == 0
    pairs = (pair.split(b"=") for pair in reply.value.split())
    return {name: int(count) for name, count in pairs}


def bytes_through_host():
    counts = ask_simulator(b"copied")
    return counts[b"to_host"] + counts[b"to_device"]


def run(rank, folder):
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{folder}/meeting", rank=rank, world_size=2)
    held = torch.zeros(SHAPE, dtype=torch.bfloat16 if rank else torch.float32).to("npu")
    weights, counter = Weights("policy", {"w": held}), torch.ones(4).to("npu")
    for version, (route, avoid) in enumerate([("ipc", []), ("hccl", ["ipc"]), ("hccl", ["ipc"])]):
        values = torch.randn(SHAPE, generator=torch.Generator().manual_seed(version))
        if rank == 0:
            held.copy_(values)
        dist.all_reduce(counter)
        torch.npu.synchronize()
        before, moved = bytes_through_host(), weights.bytes_by_route[route]
        if rank == 0:
            weights.send(version, workers=1, rank=0, world_size=1, dtype="bfloat16", avoid=avoid)
        else:
            assert weights.receive(rank=0, world_size=1) == version
        # Trials take a few bytes.
        assert bytes_through_host() - before < 64 << 10 < before
        assert weights.bytes_by_route[route] - moved == values.numel() * 2 + 32
        assert torch.equal(held.cpu(), values.to(held.dtype))
    assert counter.cpu().tolist() == [8] * 4
    dist.destroy_process_group()
    # Its communicator is still alive at the exit.
    globals()["kept"] = weights


if __name__ == "__main__":
    with serve_store(64), tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (folder,), nprocs=2)
    print("done")
