"""Both of Ray's direct transports, and its collectives."""

import ctypes

import ray
import ray.util.collective as collective
import torch
from actors import member
from ray.experimental.collective import create_collective_group, destroy_collective_group

import ray_ascend
from support import MIB, describe, pattern, run_ray


def produce():
    return [pattern(1, 2 * MIB).pin_memory().to("npu", non_blocking=True), pattern(2, 10)]


def ask_simulator(request):
    reply = ctypes.create_string_buffer(2048)
    ctypes.CDLL("libascendcl.so").ascendSimControl(request.encode(), reply, ctypes.c_size_t(2048))
    return dict(pair.split("=") for pair in reply.value.decode().split())


def bytes_by_direction():
    torch.npu.synchronize()
    return {name: int(count) for name, count in ask_simulator("copied").items()}


def inspect(tensors):
    return [(str(tensor.device), describe(tensor)) for tensor in tensors]


def reduce(rank, group):
    tensor, gathered = torch.full((4,), rank + 1.0).to("npu"), torch.zeros(2, 4).to("npu")
    collective.allgather(list(gathered), tensor, group)
    collective.allreduce(tensor, group)
    return tensor.cpu().tolist(), gathered.cpu().tolist()


with run_ray(resources={"NPU": 2}):
    ray_ascend.register_yr_tensor_transport()
    ray_ascend.register_hccl_tensor_transport()
    sender, reader = members = [member(True, resources={"NPU": 1}) for _ in range(2)]
    group = create_collective_group(members, "HCCL")

    expected = [("npu:0", describe(pattern(1, 2 * MIB))), ("cpu", describe(pattern(2, 10)))]
    for transport in ("YR", "HCCL"):
        ref = sender.call.options(tensor_transport=transport).remote(produce)
        assert ray.get(reader.call.remote(inspect, ref)) == expected, transport

    # Beside that communicator, a result that is all on the NPU never comes to the host.
    before = ray.get([one.call.remote(bytes_by_direction) for one in members])
    ref = sender.call.options(tensor_transport="YR").remote(lambda: produce()[:1])
    assert ray.get(reader.call.remote(inspect, ref)) == expected[:1]
    after = ray.get([one.call.remote(bytes_by_direction) for one in members])
    assert after[0]["to_host"] == before[0]["to_host"]
    assert after[1]["to_device"] == before[1]["to_device"]

    ref = sender.call.options(tensor_transport="YR").remote(produce)
    targets = [torch.empty(size, dtype=torch.uint8, device="npu:1") for size in (2 * MIB, 10)]
    ray.experimental.set_target_for_ref(ref, targets)
    assert inspect(ray.get(ref)) == [("npu:1", described) for _, described in expected]

    sums = [one.call.remote(reduce, rank, group.name) for rank, one in enumerate(members)]
    assert ray.get(sums) == [([3] * 4, [[1] * 4, [2] * 4])] * 2
    destroy_collective_group(group)
print("done")
