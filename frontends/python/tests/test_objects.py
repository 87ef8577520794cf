"""`put` and `get`, with no Ray."""

import dataclasses
import gc
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from values import Pair, Rollout

import ray_ascend
from ray_ascend import ExpiredError, InvalidInputError, get, put
from support import (
    MIB,
    describe,
    describe_all,
    output_of,
    pattern,
    run_python,
    start_python,
    used_bytes,
    wait_until,
    workers,
    zoo,
)

pytestmark = pytest.mark.usefixtures("store")


def is_gone(handle):
    try:
        get(handle)
    except ExpiredError:
        return True
    return False


def test_every_torch_tensor_arrives_equal_and_may_be_written():
    sent = zoo()
    for part in (sent, *({name: tensor} for name, tensor in sent.items())):
        handle = put(part)
        for _ in range(2):
            received = get(handle)
            assert list(received) == list(part)
            assert describe_all(received) == describe_all(part)
            for tensor in received.values():
                tensor.view(-1).view(torch.uint8).fill_(1)


def test_numpy_arrays_arrive_as_numpy():
    matrix = np.arange(200_000, dtype=np.float32).reshape(400, 500)
    frozen = matrix.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(bytes(range(17)), np.int64, offset=1)
    sent = [matrix, matrix.T, matrix[::-3], frozen, unaligned, matrix.astype(">i4"), matrix > 9]
    sent += [np.array(2.5), np.empty((0, 2), np.complex64)]
    for got, expected in zip(get(put(sent)), sent, strict=True):
        assert type(got) is np.ndarray and got.flags.writeable
        assert got.dtype.name == expected.dtype.name
        np.testing.assert_array_equal(got, expected)


class Foreign:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__

    __dlpack__ = None


def test_each_tensor_arrives_as_what_it_was_or_as_asked():
    sent = [torch.arange(3), np.arange(3), Foreign(np.arange(3)), Foreign(torch.arange(3))]
    handle = put(sent)
    assert [type(one) for one in get(handle)] == [torch.Tensor, np.ndarray, *[torch.Tensor] * 2]
    for library, kind in (("numpy", np.ndarray), ("torch", torch.Tensor)):
        received = get(handle, library=library)
        assert [(type(one), one.tolist()) for one in received] == [(kind, [0, 1, 2])] * 4


def test_an_optimizers_nested_state_arrives():
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    sent = optimizer.state_dict()
    received = get(pickle.loads(pickle.dumps(put(sent))))
    assert received["param_groups"] == sent["param_groups"]
    for index, state in sent["state"].items():
        assert describe_all(received["state"][index]) == describe_all(state)
    assert get(put(torch.tensor([1, 2]))).tolist() == [1, 2]
    assert [get(put(empty)) for empty in ({}, [], ())] == [{}, [], ()]


def test_tensors_inside_any_container_are_a_snapshot():
    ones, twos = torch.ones(9000), torch.full((2,), 2)
    handle = put(Rollout(float("nan"), Pair(ones, "text"), {"a": twos, "b": ones}))
    ones += 1
    pickled = pickle.dumps(handle)
    got = get(pickle.loads(pickled))
    assert len(pickled) < 600 and got.pair.right == "text"
    assert got.pair.left.max() == got.named["b"].max() == 1

    into = Rollout(0, Pair(torch.zeros(9000), ""), {"b": torch.zeros(9000), "a": twos * 0})
    get(pickle.loads(pickled), into=into)
    assert describe_all(into.named) == describe_all(got.named)
    with pytest.raises(InvalidInputError, match="lacks 'a'"):
        get(handle, into=dataclasses.replace(into, named={}))


def test_another_process_reads_a_small_handle_and_copies_only_what_it_writes():
    sent = {f"layer {index}": pattern(index % 256, MIB // 16) for index in range(1600)}
    pickled = pickle.dumps(put(sent))
    assert len(pickled) < 200
    reader = """
        import pickle, sys, torch, ray_ascend
        from support import pattern

        def own_mib():
            line = next(line for line in open("/proc/self/status") if "RssAnon" in line)
            return int(line.split()[1]) >> 10

        handle = pickle.loads(bytes.fromhex(sys.argv[1]))
        ray_ascend.start_store()
        before = own_mib()
        tensors = list(ray_ascend.get(handle).values())
        assert all(torch.equal(one, pattern(i % 256, 65536)) for i, one in enumerate(tensors))
        read = own_mib()
        for tensor in tensors:
            tensor.zero_()
        print(read - before < 25, own_mib() - read > 90)
    """
    assert run_python(reader, pickled.hex()) == "True True"
    assert describe_all(get(pickle.loads(pickled))) == describe_all(sent)


def test_targets_of_any_strides_are_overwritten():
    sent = {"a": torch.randn(300, 400), "b": torch.arange(6), "c": np.arange(4.0)}
    handle = put(sent)
    targets = {"c": np.zeros(8)[::2], "a": torch.zeros(400, 300).T.requires_grad_()}
    assert get(handle, into=targets) is targets
    assert describe(targets["a"]) == describe(sent["a"])
    assert targets["c"].tolist() == [0, 1, 2, 3]

    untouched = torch.zeros(6, dtype=torch.int64)
    frozen = np.zeros(4)
    frozen.flags.writeable = False
    for wrong, words in (
        ({"a": torch.zeros(3)}, "must match"),
        ({"c": frozen}, "'c': it is read-only"),
        ({"a": torch.zeros(400).expand(300, 400)}, "'a': it is expanded"),
        ({"d": torch.zeros(1)}, '"d"'),
    ):
        with pytest.raises(InvalidInputError, match=words):
            get(handle, into={"b": untouched, **wrong})
    assert not untouched.any()


def freed():
    tensor = torch.ones(100)[10:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.ones(3).to_sparse(), "sparse"),
        (lambda: torch.ones(3, device="meta"), "on meta"),
        (lambda: torch.quantize_per_tensor(torch.ones(3), 1, 0, torch.qint8), "quantized"),
        (freed, "freed"),
        (lambda: np.ma.array([1], mask=[True]), "mask"),
        (lambda: Foreign(np.ones((2, 2)).T), "contiguous"),
    ],
)
def test_what_is_no_plain_tensor_is_refused_by_name(make, words):
    with pytest.raises(InvalidInputError, match=f"tensor 'odd'.*{words}"):
        put({"fine": torch.ones(1), "odd": make()})


def test_other_bad_input_is_refused():
    handle = put([torch.ones(2, dtype=torch.bfloat16)])
    for call, words in (
        (lambda: put("text"), "str is no tensor"),
        (lambda: put([torch.ones(1)], ttl=-1), "ttl is -1"),
        (lambda: get(b"bytes"), "no handle"),
        (lambda: get(ray_ascend.Handle("{}")), "not a handle"),
        (lambda: get(handle, library="jax"), "'torch' or 'numpy'"),
        (lambda: get(handle, library="numpy"), "bfloat16, which numpy lacks"),
        (lambda: get(handle, device="npu"), "no NPU"),
        (lambda: get(handle, into={"a": torch.ones(2)}), "same form"),
    ):
        with pytest.raises(InvalidInputError, match=words):
            call()
    with pytest.raises(ray_ascend.StoreFullError, match="never fit"):
        put([torch.empty(300 * MIB, dtype=torch.uint8)])


def test_an_object_goes_with_its_handle_unless_that_has_been_shared():
    for _ in range(8):  # Together, they are twice the store.
        put([torch.ones(16 * MIB)])

    shared = pickle.loads(pickle.dumps(put([pattern(1, MIB)])))
    gc.collect()
    (kept,) = get(shared)
    shared.release()
    assert is_gone(shared) and torch.equal(kept, pattern(1, MIB))

    with put([pattern(2, MIB)]) as scoped:
        copy = ray_ascend.Handle(scoped.to_json())
        assert torch.equal(get(copy)["0"], pattern(2, MIB))
    assert is_gone(copy)


def test_a_sender_forgets_what_readers_have_released():
    handles = [put([pattern(1, 20_000)]).to_json() for _ in range(100)]
    releaser = "import sys, ray_ascend\nfor one in sys.argv[1:]: ray_ascend.Handle(one).release()"
    run_python(releaser, *handles[1:])
    for _ in range(200):
        put([pattern(1, 20_000)]).to_json()
    assert [one in ray_ascend._objects._shared._owners for one in handles[:3]] == [1, 0, 0]


def test_only_an_object_with_a_ttl_outlives_a_killed_sender():
    sender = start_python("""
        import numpy, ray_ascend
        for ttl in (None, 600):
            print(ray_ascend.put({"a": numpy.ones(1 << 20)}, ttl=ttl).to_json(), flush=True)
        input()
    """)
    leased, lasting = (json.loads(sender.stdout.readline()) for _ in range(2))
    sender.kill()
    sender.communicate()
    wait_until(lambda: is_gone(leased), 60)
    assert get(lasting)["a"].sum() == 1 << 20


def test_received_tensors_hold_the_store_only_while_they_live():
    with put({"a": torch.ones(16 * MIB), "b": np.ones(MIB)}) as handle:
        received = get(handle)
    wait_until(lambda: used_bytes() >= 64 * MIB)
    del received
    wait_until(lambda: used_bytes() < MIB)


def test_the_command_reads_what_python_has_put(tmp_path):
    from safetensors.torch import load_file

    sent = {"a": torch.randn(100, 100), "b": torch.arange(5)}
    command = [sys.executable, "-m", "ray_ascend", "store"]
    subprocess.run([*command, "get", put(sent).to_json(), "-o", tmp_path / "file"], check=True)
    assert describe_all(load_file(tmp_path / "file")) == describe_all(sent)
    stored = subprocess.run([*command, "put", tmp_path / "file"], check=True, capture_output=True)
    assert describe_all(get(json.loads(stored.stdout))) == describe_all(sent)


def test_a_forked_child_keeps_its_tensors_and_is_refused_the_store():
    program = """
        import os, numpy, ray_ascend
        with ray_ascend.put([numpy.ones(1 << 20)]) as handle:
            (array,) = ray_ascend.get(handle)
        wait, wake = os.pipe()
        if os.fork() == 0:
            os.read(wait, 1)
            try:
                ray_ascend.get(handle)
            except ray_ascend.SetupError as error:
                print(array.min(), array.max(), "fork()" in str(error))
        else:
            del array
            for _ in range(100):  # These take the memory that the array had.
                assert ray_ascend.get(ray_ascend.put([numpy.full(1 << 20, 7.0)]))[0].min() == 7
            os.write(wake, b"!")
            print(os.wait()[1])
    """
    assert run_python(program).splitlines() == ["1.0 1.0 True", "0"]


def test_a_wait_for_a_frozen_worker_frees_the_gil_and_answers_ctrl_c():
    # A smaller one would be copied with no request.
    handle, (worker,) = put([pattern(1, 2 * MIB)]), workers()
    os.kill(worker, signal.SIGSTOP)
    try:
        wait_until(lambda: ") T " in open(f"/proc/{worker}/stat").read())  # noqa: SIM115
        time.sleep(0.2)
        # The timer's thread can run only if the GIL is free.
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt) as raised:
            get(handle)
        assert raised.value.__context__ is None, "the request timed out first"
    finally:
        os.kill(worker, signal.SIGCONT)
    assert torch.equal(get(handle)[0], pattern(1, 2 * MIB))


def test_threads_put_and_get_at_once_and_the_process_exits_with_them_running():
    program = """
        import itertools, threading, numpy, ray_ascend
        done = threading.Barrier(5)

        def work(seed):
            for turn in itertools.count():
                sent = numpy.full(300_000 + turn, seed + turn)
                (got,) = ray_ascend.get(ray_ascend.put([sent]))
                assert (got == sent).all()
                got[::1000] = -1
                if turn == 50:
                    done.wait()

        for seed in range(4):
            threading.Thread(target=work, args=(seed << 20,), daemon=True).start()
        done.wait(100)
        print("done")
    """
    assert [output_of(start_python(program)) for _ in range(3)] == ["done"] * 3
