"""Communicators, Ray's backend `"HCCL"` and `tensor_transport="HCCL"`, on the simulator."""

import socket
import time

import numpy as np
import pytest
import ray
import ray.util.collective as collective
import torch
from actors import UNUSUAL_FORMS, member
from ray.experimental.collective import create_collective_group, destroy_collective_group

import ray_ascend
from support import describe_all, output_of, start_python, wait_until, zoo

EVERY_OPERATION = """
    import sys, numpy as np, pytest, ray_ascend
    {meet}
    rank, other = group.rank, 1 - group.rank

    def own(size=4):
        return np.arange(size, dtype=np.float32) + 10 * rank

    strided, many = np.repeat(own(), 2), [own(1), own(3)]
    group.all_reduce(strided[::2])
    group.all_reduce(many, "max")
    assert strided[::2].tolist() == [10, 12, 14, 16] and (strided[1::2] == own()).all()
    assert [one.tolist() for one in many] == [[10], [10, 11, 12]]

    reduced, spread = own(2), own(2)
    reduced.flags.writeable, spread.flags.writeable = rank == 1, rank == 0
    group.reduce(reduced, 1, "product")
    group.broadcast(spread, 1)
    assert reduced.tolist() == [[0, 1], [0, 11]][rank] and spread.tolist() == [10, 11]

    flat, listed, reduced = own(), [own(2), own(2)], own(2)
    group.all_gather(flat, own(2))
    group.all_gather(listed, own(2))
    assert flat.tolist() == np.concatenate(listed).tolist() == [0, 1, 10, 11]
    for parts in (own(), np.split(own(), 2)):
        group.reduce_scatter(reduced, parts)
        assert reduced.tolist() == [[10, 12], [14, 16]][rank]
    group.all_to_all(flat, own())
    assert flat.tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][rank]

    for wrong in (lambda: group.broadcast(flat, 2), lambda: group.all_gather(own(3), own())):
        pytest.raises(ray_ascend.InvalidInputError, wrong)
    pytest.raises(ray_ascend.UnsupportedError, group.all_reduce, np.ones(1, np.float64))

    (group.recv if rank else group.send)(flat, other)
    assert flat.tolist() == [0, 1, 10, 11]
    group.barrier()
    group.destroy()
    print("done", "ray" in sys.modules)
"""


TORCHS_OPS = """
    import numpy as np, pytest, torch, ray_ascend
    from torch.distributed import ReduceOp

    group = ray_ascend.Communicator()
    own = lambda dtype=torch.float32: torch.tensor([2.0, 40000], dtype=dtype) + 32 * group.rank
    results = {"SUM": 36, "PRODUCT": 68, "MAX": 34, "MIN": 2, "AVG": 18}
    for name, expected in results.items():
        for op in (getattr(ReduceOp, name), ReduceOp(getattr(ReduceOp, name)), name.lower()):
            group.all_reduce(value := own(), op)
            assert value[0] == expected, op

    half, array, leaf = own(torch.float16), own().numpy(), own().requires_grad_()
    group.all_reduce([half, array, leaf, leaf], "avg")
    assert (half.tolist(), array.tolist(), leaf.tolist()) == ([18, 40000], [18, 40016], [18, 40016])
    group.reduce(value := own(torch.float16), 1, ReduceOp.AVG)
    group.reduce_scatter(part := torch.zeros(1), own(), ReduceOp.AVG)
    assert (value[0], part[0]) == [(2, 18), (18, 40016)][group.rank]

    for tensor, op, words in ((own(), ReduceOp.BAND, "BAND"), (own().int(), "avg", "int32")):
        pytest.raises(ray_ascend.InvalidInputError, group.all_reduce, tensor, op).match(words)
    pytest.raises(ray_ascend.InvalidInputError, group.all_reduce, [array, array[1:]], "avg")
    print("done")
"""


def test_reductions_take_torchs_ops_and_can_average():
    assert list(map(output_of, start_ranks(TORCHS_OPS))) == ["done", "done"]


def start_ranks(program):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    variables.update(WORLD_SIZE="2", RAY_ASCEND_SIM="2")
    return [start_python(program, RANK=rank, LOCAL_RANK=rank, **variables) for rank in "01"]


@pytest.mark.parametrize(
    "meet",
    [
        "group = ray_ascend.Communicator()",
        "import os; r = int(os.environ['RANK']); "
        "group = ray_ascend.Communicator(r, 2, address='localhost:29417', device=r)",
        "import torch.distributed as d; d.init_process_group('gloo'); "
        "ray_ascend.Communicator().destroy(); group = ray_ascend.Communicator()",
    ],
    ids=["variables", "address", "torch.distributed"],
)
def test_every_operation_without_ray(meet):
    ranks = start_ranks(EVERY_OPERATION.format(meet=meet))
    assert [output_of(rank) for rank in ranks] == ["done False"] * 2


def test_ranks_that_disagree_are_told_how_and_keep_their_values():
    ranks = start_ranks("""
        import numpy as np, pytest, ray_ascend

        def transfer(group, tensor):
            (group.recv if group.rank else group.send)(tensor, 1 - group.rank)

        # Each call's matching form is given 0 on both ranks, and the other is given the rank.
        for call, words in (
            (lambda g, t, r: g.broadcast([t[r], t[1 - r]]), "x 1 as tensor 0 .* x 3 as tensor 0"),
            (lambda g, t, r: g.all_reduce([t[r], t[1 - r]]), "x 1 as tensor 0 .* x 3 as tensor 0"),
            (lambda g, t, r: g.all_reduce(t[0], ["sum", "max"][r]), "the sum of .* the max of"),
            (lambda g, t, r: g.broadcast(t[0], r), "root 0 where rank 1 has root 1"),
            (lambda g, t, r: transfer(g, t[r]), "float32 x 3 from rank 0 to rank 1"),
        ):
            with ray_ascend.Communicator(timeout=60) as group:
                own = [[group.rank + 1], [group.rank + 5] * 3]
                call(group, [np.float32(values) for values in own], 0)
                tensors = [np.float32(values) for values in own]
                with pytest.raises(ray_ascend.GroupFailedError, match=words):
                    call(group, tensors, group.rank)
                assert [tensor.tolist() for tensor in tensors] == own
        print("done")
    """)
    assert [output_of(rank) for rank in ranks] == ["done"] * 2


def test_ctrl_c_ends_a_wait_for_a_peer():
    waiting, absent = start_ranks("""
        import os, signal, threading, time, numpy as np, pytest, ray_ascend

        def interrupted(wait):
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            pytest.raises(KeyboardInterrupt, wait)

        warm, cold = ray_ascend.Communicator(), ray_ascend.Communicator()
        warm.all_reduce(np.ones(2, np.float32))
        if warm.rank == 1:
            interrupted(ray_ascend.Communicator)
            input()
        else:
            for group in (warm, cold):
                tensor = np.ones(2, np.float32)
                interrupted(lambda: group.all_reduce(tensor))
                assert tensor.tolist() == [1, 1]
                pytest.raises(ray_ascend.GroupFailedError, group.barrier).match("interrupted")
            interrupted(ray_ascend.Communicator)
            print("interrupted", flush=True)
        time.sleep(1)  # An interrupted join lets go of its port in the background.
        ray_ascend.Communicator(timeout=60).barrier()
        print("done")
    """)
    assert waiting.stdout.readline() == "interrupted\n"
    absent.stdin.write("\n")
    assert [output_of(absent), output_of(waiting)] == ["done"] * 2


def test_ranks_that_cannot_meet_are_told_why():
    for arguments, options, words in (
        ((), {}, "MASTER_ADDR is not set"),
        ((0,), {}, "Give both"),
        ((2, 2), {}, "no rank 2 among 2"),
        ((0, 2), {"address": "host"}, "host:port"),
    ):
        with pytest.raises(ray_ascend.InvalidInputError, match=words):
            ray_ascend.Communicator(*arguments, **options)


@pytest.fixture(scope="module")
def members(cluster):
    for _ in range(2):
        ray_ascend.register_hccl_tensor_transport()
    return [member(True, npu=npu) for npu in range(2)]


def on_all(members, function):
    return ray.get([one.call.remote(function, rank) for rank, one in enumerate(members)])


def test_rays_collective_calls_work_in_a_group_that_is_made_twice(members):
    def work(rank):
        collective.init_collective_group(2, rank, "HCCL", "a b/?")
        summed, least, sent = (torch.tensor([rank + 1.0, 5]) for _ in range(3))
        gathered, scattered = [torch.zeros(2), torch.zeros(2)], np.zeros(2, np.float32)
        collective.allgather(gathered, summed, "a b/?")
        collective.reducescatter(scattered, gathered, "a b/?")
        collective.allreduce(summed, "a b/?")
        collective.reduce(least, 1, "a b/?", collective.types.ReduceOp.MIN)
        (collective.send if rank else collective.recv)(sent, 1 - rank, "a b/?")
        collective.broadcast(gathered[0], 1, "a b/?")
        collective.barrier("a b/?")
        collective.destroy_collective_group("a b/?")
        return [one.tolist() for one in (summed, least, sent, scattered, *gathered)]

    expected = [[[3, 10], [1, 5], [2, 5], [2 * own, 10], [1, 5], [2, 5]] for own in (1, 2)]
    assert [on_all(members, work) for _ in range(2)] == [expected] * 2


def test_one_operation_has_a_timeout_of_its_own(members):
    def work(rank):
        group, values = ray_ascend.Communicator(rank, 2, name="hasty"), np.ones(2, np.float32)
        group.with_timeout(100).all_reduce(values)
        if rank == 0:
            with pytest.raises(ray_ascend.Error, match="did not finish within"):
                group.with_timeout(0.5).barrier()
        else:
            time.sleep(5)
        return values.tolist()

    assert on_all(members, work) == [[2, 2]] * 2


def test_a_missing_rank_is_named_and_a_killed_rank_0_is_replaced(members):
    def join(rank, timeout):
        return ray_ascend.Communicator(rank, 2, name="late", timeout=timeout).rank

    for rank in range(2):
        with pytest.raises(ray_ascend.GroupFailedError, match=rf"missing ranks \[{1 - rank}\]"):
            ray.get(members[rank].call.remote(join, rank, 1))

    def join_after_a_mistake(rank):
        if rank == 1:
            with pytest.raises(ray_ascend.UnsupportedError, match="no NPU at index 7"):
                ray_ascend.Communicator(1, 2, name="late", device=7)
        return join(rank, 100)

    doomed, key = member(npu=2), ray_ascend._meeting.RayKey("late")
    waiting = doomed.call.remote(join, 0, 100)
    while key.read() is None:
        assert not ray.wait([waiting], timeout=0.1)[0]
    ray.kill(doomed)
    wait_until(lambda: ray_ascend._meeting._live_address(key.read()) is None)
    assert on_all(members, join_after_a_mistake) == [0, 1]


def test_every_tensor_travels_by_hccl(members):
    sender, reader = members
    group = create_collective_group(members, "HCCL")

    def by_hccl(method):
        return method.options(tensor_transport="HCCL").remote

    described = reader.describe_and_overwrite.remote(by_hccl(sender.zoo)())
    assert ray.get(described) == describe_all(zoo())
    assert ray.get(reader.plain_forms.remote(by_hccl(sender.unusual)())) == UNUSUAL_FORMS
    assert ray.get(reader.call.remote(len, by_hccl(sender.call)(list, "abc"))) == 3
    destroy_collective_group(group)
