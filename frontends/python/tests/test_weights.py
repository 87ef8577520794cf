"""`Weights` and layouts."""

import json
import os
import pickle
import signal
import threading

import numpy as np
import pytest
import torch

import ray_ascend
from ray_ascend import InvalidInputError, Layout, Piece, Weights
from support import describe, describe_all, output_of, start_python

pytestmark = pytest.mark.usefixtures("store")

CONFIG = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 50,
}


def test_shards_are_cast_and_pulled_in_place_as_pieces():
    whole = torch.randn(5, 6)
    for rank, rows in enumerate(whole.chunk(2)):
        trainer = Weights("policy", {"w": rows}, Layout.fsdp2({"w": whole.shape}, rank, 2))
        trainer.publish(7, rank=rank, world_size=2, dtype=torch.bfloat16, attempt=0)
        assert trainer.version == 7

    layout = Layout()
    layout.insert("turned", (3, 5), [Piece("w", (5, 6)).narrow(1, 4, 6).axes([1, 0]).at([1, 0])])
    held = {"turned": torch.zeros(3, 5), "w": torch.zeros(6, 5).T}
    held = {name: tensor.to(torch.bfloat16).requires_grad_() for name, tensor in held.items()}
    worker = Weights("policy", held, pickle.loads(pickle.dumps(layout)))
    assert (worker.version, worker.pull(), worker.version) == (None, 7, 7)
    expected = {"turned": torch.cat([torch.zeros(1, 5), whole.T[4:]]), "w": whole}
    assert describe_all(held) == {name: describe(one.bfloat16()) for name, one in expected.items()}


def test_a_piece_adds_or_drops_an_axis():
    stack, trainer, worker = torch.randn(3, 4, 5), Layout(), Layout()
    # One stack goes out as three matrices, and three matrices go out as one stack.
    trainer.insert("stack", (3, 4, 5), [Piece(f"e{n}", (4, 5)).at([n, 0, 0]) for n in range(3)])
    for n in range(3):
        trainer.insert(f"matrix{n}", (4, 5), [Piece("all", (3, 4, 5)).select(0, n)])
    matrices = {f"matrix{n}": stack[n] + 1 for n in range(3)}
    Weights("policy", {"stack": stack, **matrices}, trainer).publish(1)

    worker.insert("turned", (5, 3), [Piece("all", (3, 4, 5)).select(1, 2).axes([1, 0])])
    held = {"e1": torch.zeros(4, 5), "turned": torch.zeros(5, 3)}
    Weights("policy", held, worker).pull(1)
    assert describe_all(held) == describe_all({"e1": stack[1], "turned": stack[:, 2].T + 1})


def test_a_tied_model_follows_its_trainer_by_deltas():
    def model():
        layers = torch.nn.Sequential(torch.nn.Embedding(500, 64), torch.nn.Linear(64, 500))
        layers[1].weight = layers[0].weight
        return layers

    trained, served = model(), model()
    trainer, worker = (
        Weights("policy", trained.state_dict()),
        Weights("policy", served.state_dict()),
    )
    read = []
    for version in range(3):
        trained[0].weight.data[version] += 1
        trainer.publish(version, deltas=True)
        assert worker.pull(version) == version
        assert describe_all(served.state_dict()) == describe_all(trained.state_dict())
        read.append(worker.bytes_read)
    assert read[2] - read[1] < read[0] / 20


def test_a_head_that_the_config_ties_must_equal_the_embedding():
    layout = Layout.vllm({**CONFIG, "tie_word_embeddings": True, "vocab_size": 64}, 0, 1)
    for name in [name for name in layout.shapes() if "embed_tokens" not in name]:
        layout.remove(name)
    embedding, held = torch.randn(64, 16), torch.zeros(64, 16)
    head = embedding.clone()
    trainer = Weights("policy", {"model.embed_tokens.weight": embedding, "lm_head.weight": head})
    worker = Weights("policy", {"model.embed_tokens.weight": held}, layout)
    trainer.publish(1)
    assert worker.pull() == 1
    embedding[3, 5] += 1
    trainer.publish(2)
    pytest.raises(InvalidInputError, worker.pull).match("lm_head.weight.*tie_word_embeddings")
    assert (worker.version, describe(held)) == (1, describe(head))


def test_numpy_pulls_what_torch_has_published():
    sent, held = torch.randn(3, 4), np.zeros((3, 4), np.float16)
    Weights("policy", [("w", sent)]).publish(1)
    worker = Weights("policy", {"w": held})
    with pytest.raises(InvalidInputError, match="Ask for a cast"):
        worker.pull()
    assert worker.pull(dtype=np.float16) == 1
    assert held.tobytes() == sent.half().numpy().tobytes()


def test_a_failed_pull_leaves_the_last_version():
    trainer, held = Weights("policy", {"w": torch.ones(2)}), torch.zeros(2)
    worker = Weights("policy", {"w": held})
    for version in (1, 2, 3):
        trainer.publish(version)
    worker.pull()
    with pytest.raises(ray_ascend.ExpiredError):
        worker.pull(1)
    with pytest.raises(TimeoutError, match="have not published version 4"):
        worker.pull(4, timeout=0.1)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        worker.pull(4)
    assert (worker.version, held.tolist()) == (3, [1, 1])

    with pytest.raises(TimeoutError):
        trainer.pull(4, timeout=0)
    assert trainer.version == 3

    trainer.withdraw()
    with pytest.raises(TimeoutError, match="published nothing"):
        worker.pull(timeout=0)


def test_bad_input_is_refused():
    weights = Weights("policy", {"w": torch.ones(2)})
    for call, words in (
        (lambda: weights.publish(-1), "`version` is -1"),
        (lambda: weights.publish(1, rank=1), "Give both"),
        (lambda: weights.publish(1, rank=2, world_size=2), "no rank 2"),
        (lambda: weights.publish(1, dtype=torch.int8), "int8"),
        (lambda: weights.publish(1, keep_float32=["v"]), '"v"'),
        (lambda: Weights("policy", {"extra": "text"}).publish(1), "'extra': it is a str"),
        (lambda: Layout().insert("w", (2,), [Piece("w", (3,))]), "would lie at"),
        (lambda: Layout.vllm("no such folder", 0, 1), "cannot read"),
        (lambda: Layout.vllm(CONFIG, 0, 3), "3"),
    ):
        with pytest.raises(InvalidInputError, match=words):
            call()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_vllms_layout_comes_from_a_config_in_any_form(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG), encoding)
    shapes = Layout.vllm(CONFIG, 1, 2).shapes()
    assert shapes["model.layers.0.self_attn.qkv_proj.weight"] == (16, 16)
    for config in (tmp_path, str(tmp_path / "config.json")):
        assert Layout.vllm(config, 1, 2).shapes() == shapes
    last_stage = Layout.vllm(CONFIG, 1, 2, layers=range(1, 2)).shapes()
    assert "lm_head.weight" in last_stage and not any(".0." in name for name in last_stage)


def test_dtensors_give_their_own_pieces(tmp_path):
    program = """
        import sys, pytest, torch, torch.distributed as dist, ray_ascend
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import *
        from torch.distributed.tensor.parallel import *

        rank = int(sys.argv[1])
        dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=4)
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

        def tensors(seed):
            torch.manual_seed(seed)
            model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Linear(8, 6))
            parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
            found = fully_shard(model, mesh=mesh["dp"]).state_dict()
            for name, shape, placements in (
                ("uneven", (7, 5), [Shard(0), Shard(1)]),
                ("twice", (7, 5), [Shard(0), Shard(0)]),
                ("sometimes empty", (1, 3), [Shard(0), Replicate()]),
                ("scalar", (), [Replicate(), Replicate()]),
            ):
                found[name] = distribute_tensor(torch.randn(shape), mesh, placements)
            return found

        sent, received = tensors(1), tensors(2)
        ray_ascend.Weights("policy", sent).publish(1)
        whole = {name: torch.zeros(one.shape) for name, one in sent.items()}
        for target in (whole, received):
            ray_ascend.Weights("policy", target).pull(team="all", timeout=100)
        for name, one in sent.items():
            assert torch.equal(whole[name], one.full_tensor()), name
            assert torch.equal(received[name].to_local(), one.to_local()), name

        partial = DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])
        refused = ray_ascend.InvalidInputError
        pytest.raises(refused, ray_ascend.Weights, "sum", {"a": partial}).match("redistribute")
        pytest.raises(refused, ray_ascend.put, sent).match("DTensor")
        dist.barrier()
        dist.destroy_process_group()
        print(len(whole))
    """
    ranks = [start_python(program, rank, tmp_path / "meeting") for rank in range(4)]
    assert [output_of(rank) for rank in ranks] == ["8"] * 4
