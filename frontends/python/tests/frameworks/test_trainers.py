"""Programs that use vLLM's own trainer API."""

import functools
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
import torch
from frameworks import engines
from frameworks.models import model_of
from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.base import (
    ModuleSource,
    ParamMeta,
    Replicate,
    Shard,
    WeightSource,
)

import ray_ascend
from ray_ascend import UnsupportedError
from ray_ascend.vllm import TrainerInitInfo
from support import start_python, wait_until

URL = "http://127.0.0.1:8000"
TRAINER = """
    import sys, torch, torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
    from vllm.distributed.weight_transfer.base import ModuleSource
    from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
    from frameworks.models import model_of
    from ray_ascend.vllm import TrainerInitInfo

    url, meeting, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    torch.distributed.tensor.DTensor.full_tensor = None  # Nothing may gather.
    while line := input().split():
        model = model_of("qwen3_moe", seed=int(line[0]))
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
        info = TrainerInitInfo(rank=rank, workers=int(line[1]) or None, timeout=100)
        client, source = HTTPVLLMWeightSyncClient(url), ModuleSource(model)
        engine = WeightTransferTrainerFactory.trainer_init(info, client=client, source=source)
        engine.send_weights()
        engine.shutdown()
        dist.barrier()
        print("sent", flush=True)
"""


def served_state():
    request = {"prompt": engines.PROMPTS[0]["prompt_token_ids"], "temperature": 0}
    answer = requests.post(f"{URL}/v1/completions", json=request | {"return_token_ids": True})
    checksums = requests.post(f"{URL}/weight_checker", json={"action": "checksum"})
    return answer.json()["choices"][0]["token_ids"], checksums.json()["checksums"]


def is_up(server):
    assert server.poll() is None
    try:
        return requests.get(f"{URL}/health").ok
    except requests.ConnectionError:
        return False


def test_fsdp2_trainers_update_a_server_over_http(trainers, tmp_path):
    model_of("qwen3_moe", seed=1).save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").symlink_to(Path(os.environ["TESTS_MODEL"], "tokenizer.json"))
    flags = "--host 127.0.0.1 --dtype bfloat16 --enforce-eager --kv-cache-memory-bytes 32M -tp 2"
    command = ["vllm", "serve", tmp_path, *flags.split(), "--max-model-len", "128"]
    command += ["--weight-transfer-config", json.dumps({"backend": "ray_ascend"})]
    server = subprocess.Popen(command, env=os.environ | {"VLLM_SERVER_DEV_MODE": "1"})
    ranks = [start_python(TRAINER, URL, tmp_path / "meeting", rank) for rank in range(2)]

    def state_after(seed, workers):
        for rank in ranks:
            print(seed, workers, file=rank.stdin, flush=True)
        assert all("sent\n" in iter(rank.stdout.readline, "") for rank in ranks)
        return served_state()

    try:
        wait_until(lambda: is_up(server), seconds=700)
        expected = served_state()
        for workers in 0, 2:
            assert state_after(2, workers)[0] != expected[0]
            assert state_after(1, workers) == expected
    finally:
        for process in *ranks, server:
            process.terminate()
        server.wait()


class Columns(WeightSource):
    """A mesh of two replicas of two ranks, which yields all its shards in one buffer."""

    def __init__(self, model, rank):
        self.whole, self.rank = dict(model.named_parameters()), rank

    @functools.cached_property
    def metadata(self):
        def meta(name, one):
            mesh = {"owners": (3, 2, 1, 0), "mesh_shape": (2, 2)}
            placements = (Replicate(), Shard(1) if one.dim() > 1 else Replicate())
            return ParamMeta(name, one.dtype, one.shape, placements=placements, **mesh)

        return [meta(*named) for named in self.whole.items()]

    def iter_local(self):
        buffer = torch.empty(1 << 16)
        for name, whole in self.whole.items():
            own = whole.chunk(2, 1)[(3 - self.rank) % 2] if whole.dim() > 1 else whole
            yield name, buffer[: own.numel()].view(own.shape).copy_(own.detach())


class Gathered(Columns):
    iter_local = WeightSource.iter_local

    def iter_full(self):
        return iter(self.whole.items())


def client_of(llm):
    return SimpleNamespace(
        init_weight_transfer_engine=lambda one: llm.init_weight_transfer_engine({"init_info": one}),
        start_weight_update=llm.start_weight_update,
        update_weights=lambda one: llm.update_weights({"update_info": one}),
        finish_weight_update=llm.finish_weight_update,
    )


def test_the_examples_in_the_readme_and_the_manual_run(trainers, tmp_path):
    root, model = Path(__file__).parents[4], model_of("llama", seed=1)
    text = (root / "README.md").read_text() + (root / "docs/vllm.md").read_text()
    examples = [code for code in re.findall(r"(?s)```python\n(.*?)```", text) if "vllm" in code]
    assert len(examples) == 3
    model.save_pretrained(tmp_path)
    with engines.start(tmp_path) as llm:
        expected = engines.state_of(llm)
        given = {"model": model, "folder": tmp_path, "rank": 0, "client": client_of(llm)}
        given["vllm"] = SimpleNamespace(LLM=lambda *_, **__: llm)
        for code in examples:
            llm.collective_rpc("probe_wipe")
            exec(
                code, {**globals(), **given, "ray_ascend": ray_ascend, "ModuleSource": ModuleSource}
            )
            assert engines.state_of(llm) == expected


def test_any_source_will_do(trainers, tmp_path):
    models = [model_of("gpt2", seed) for seed in (1, 2)]
    models[0].save_pretrained(tmp_path)
    with engines.start(tmp_path) as llm:
        client = client_of(llm)

        def send(kind, model, rank):
            info, source = TrainerInitInfo(rank=rank, trainers=4, timeout=60), kind(model, rank)
            WeightTransferTrainerFactory.trainer_init(
                info, client=client, source=source
            ).send_weights()

        expected = engines.state_of(llm)
        for kind in Columns, Gathered:
            for model in models[::-1]:
                with ThreadPoolExecutor(4) as threads:
                    list(threads.map(functools.partial(send, kind, model), range(4)))
                assert (engines.state_of(llm) == expected) == (model is models[0])


def test_an_unsupported_vllm_is_told_which_ones_work(tmp_path, monkeypatch):
    model_of("gpt2", seed=1).save_pretrained(tmp_path)
    monkeypatch.setenv("VLLM_VERSION", "0.22.1")
    with (
        pytest.raises(UnsupportedError, match=r"vLLM 0.22.1.* 0.23 to 0.36"),
        engines.start(tmp_path, load_format="ray_ascend"),
    ):
        pass


def test_an_engine_that_rebalances_its_experts_is_refused(tmp_path):
    model_of("qwen3_moe", seed=1).save_pretrained(tmp_path)
    as_on_ascend = {"eplb_config": {"dynamic_eplb": True}}
    with (
        pytest.raises(UnsupportedError, match="Turn expert load balancing off"),
        engines.start(tmp_path, additional_config=as_on_ascend),
    ):
        pass
