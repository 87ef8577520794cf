"""One job with Python and Rust actors. `peer/` is its Rust side."""

import pickle
import subprocess
import types

import numpy as np
import pytest
import ray
import torch
from values import Plain, Sample, batch, with_attributes

import ray_ascend
from ray_ascend import RustActor
from support import (
    MIB,
    PEER,
    describe,
    describe_all,
    job_with_rust,
    pattern,
    used_bytes,
    wait_until,
    workers,
    zoo,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("starter", ["rust", "python"])
def test_a_rust_driver_calls_python_actors(starter):
    done = subprocess.run([PEER, starter], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "a constructor takes tensors",
        "tensors pass both ways",
        "a struct holds tensors",
        "weights arrive",
        "a result is freed with its ref",
    ]
    wait_until(lambda: not workers())


@pytest.fixture(scope="module", params=["rust", "python"])
def peer(request):
    with job_with_rust():
        first = RustActor("Peer", {})
        if request.param == "python":
            ray_ascend.start_store()
        first.start_store.remote().get()
        ray_ascend.start_store()
        assert len(workers()) == 1
        yield first


def test_every_tensor_goes_to_rust_and_comes_back(peer):
    sent = zoo()
    received = peer.echo.remote(peer.echo.remote(sent)).get()
    assert list(received) == list(sent)
    assert describe_all(received) == describe_all(sent)
    assert peer.first.remote().get() == {}

    listed = RustActor("Peer", [pattern(1, MIB), pattern(2, 3)]).first.remote().get()
    assert describe_all(listed) == {"0": describe(pattern(1, MIB)), "1": describe(pattern(2, 3))}


def test_a_struct_is_a_dict(peer):
    batch = peer.next_step.remote({"step": 1, "tokens": (pattern(1, MIB), torch.eye(2))}).get()
    assert batch["step"] == 2
    assert list(map(describe, batch["tokens"])) == [
        describe(torch.eye(2)),
        describe(pattern(1, MIB)),
    ]


def test_rust_reads_a_ragged_column(peer):
    rows = [torch.arange(3), torch.arange(0), torch.arange(5, 7)]
    value = {"tokens": torch.nested.nested_tensor(rows, layout=torch.jagged)}
    assert peer.rows_of.remote(value, "tokens").get() == [[0, 1, 2], [], [5, 6]]


def test_any_container_reaches_rust_with_all_its_fields(peer):
    tokens = [torch.eye(2)]
    for value in (
        types.SimpleNamespace(step=np.int64(1), tokens=tokens),
        with_attributes(Sample(tokens), step=1),
    ):
        got = peer.next_step.remote(value).get()
        assert (got["step"], describe(got["tokens"][0])) == (2, describe(tokens[0]))

    # Rust's `Tensors` must not take it for a flat dict, and lose its strings.
    with pytest.raises(ray.exceptions.RayError, match="more than a flat dict"):
        peer.echo.remote(batch(1).select("ids", "prompt")).get()
    assert list(peer.echo.remote(batch(1).select("ids")).get()) == ["ids"]
    # What `rust_callable` returns is what Rust reads, and it decodes that as Rust's arguments.
    reply = ray_ascend.rust_callable(batch)(1)
    got = ray_ascend.rust_callable(lambda got: [got["prompt"], got["more"]["step"]])(reply)
    assert got == [["1 0", "1 1"], [1, 1]]


def test_what_rust_would_misread_is_refused_by_name(peer):
    cyclic = []
    cyclic.append(cyclic)
    for odd, words in (
        ({"$tensor": 0}, "marks a tensor"),
        (Plain(hidden=torch.ones(1)), "it is a Plain"),
        (cyclic, "contains itself"),
        (torch.ones(1).to_sparse(), "sparse"),
    ):
        with pytest.raises(ray_ascend.InvalidInputError, match=rf"\[0\]\['odd'\].*{words}"):
            peer.echo.remote({"fine": torch.ones(1), "step": 1, "odd": odd})
    with pytest.raises(ray_ascend.InvalidInputError, match="marks tensors"):
        peer.echo.remote(["ray-ascend/1", {}, None])


def test_a_rust_map_is_never_taken_for_a_tensor(peer):
    tensor, counts = peer.with_count.remote(torch.arange(3), "steps").get()
    assert (tensor.tolist(), counts) == ([0, 1, 2], {"steps": 0})
    with pytest.raises(ray_ascend.InvalidInputError, match=r"the value\[1\].*marks a tensor"):
        peer.with_count.remote(torch.arange(3), "$tensor").get()


def test_rusts_tensors_refuse_a_value_that_they_could_hold_only_in_part(peer):
    tensor = torch.ones(2)
    assert list(peer.echo.remote(tensor).get()) == ["0"]
    for value in ({"w": tensor, "step": 3}, {"model": {"w": tensor}}, [tensor, 1], [[tensor]]):
        with pytest.raises(ray.exceptions.RayError, match="more than a flat dict"):
            peer.echo.remote(value).get()


def test_a_python_ref_is_an_argument(peer):
    assert peer.echo.remote(ray.put({"a": torch.arange(3)})).get()["a"].tolist() == [0, 1, 2]


def test_a_failure_reaches_the_ref_and_its_readers(peer):
    for ref in (peer.fail.remote(), peer.echo.remote(peer.fail.remote())):
        with pytest.raises(ray.exceptions.RayError, match="as asked"):
            ref.get()
    with pytest.raises(ray_ascend.InvalidInputError, match="only to a Rust method"):
        pickle.dumps(ref)


def test_tensors_are_freed_with_their_ref_but_not_under_a_reader(peer):
    slow, size = RustActor("Peer", {}), 64 * MIB
    made = peer.make.remote(3, size)
    assert describe(made.get()["pattern"]) == describe(pattern(3, size))
    slow.pause.remote(4)
    reads = [slow.echo.remote(made), slow.echo.remote({"pattern": pattern(3, size)})]
    del made
    for read in reads:
        assert describe(read.get()["pattern"]) == describe(pattern(3, size))
    wait_until(lambda: 2 * size <= used_bytes() < 3 * size)
    del read, reads
    wait_until(lambda: used_bytes() < size)


def test_a_python_trainers_weights_reach_a_rust_worker(peer):
    whole = torch.randn(4, 6)
    for rank, rows in enumerate(whole.chunk(2)):
        layout = ray_ascend.Layout.fsdp2({"w": whole.shape}, rank, 2)
        weights = ray_ascend.Weights("policy", {"w": rows}, layout)
        weights.publish(7, rank=rank, world_size=2, dtype=torch.bfloat16, attempt=0)
    version, columns = peer.pull_columns.remote("policy").get()
    assert (version, describe(columns)) == (7, describe(whole[:, 2:4].bfloat16()))
