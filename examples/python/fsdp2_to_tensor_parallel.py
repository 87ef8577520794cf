"""Trains a real model for one step under FSDP2, and serves the result tensor-parallel, on the CPU.

    pip install ".[yr]" ray torch transformers
    python examples/python/fsdp2_to_tensor_parallel.py [MODEL]

MODEL is a Llama's folder or its name on the Hugging Face hub. Three workers must divide its heads.
"""

import sys
import tempfile
from typing import Any

import ray
import torch
import torch.distributed as dist
from tensor_parallel_llama import TensorParallelLlama
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import ray_ascend

TRAINERS, WORKERS = 2, 3
TEXT = "The weights went from the trainers to the workers, and nobody gathered them."


class Trainer:
    def __init__(self, model: str, rank: int, meeting: str) -> None:
        dist.init_process_group("gloo", meeting, rank=rank, world_size=TRAINERS)
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (TRAINERS,)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        # Its parameters are DTensors, which say which rows this rank holds.
        self.weights = ray_ascend.Weights("policy", self.model)

    def step(self, tokens: torch.Tensor, version: int) -> None:
        self.model(tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.weights.publish(version)

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            logits = self.model(tokens).logits
        self.model.reshard()
        return logits


class Worker:
    def __init__(self, model: str, rank: int, meeting: str) -> None:
        dist.init_process_group("gloo", meeting, rank=rank, world_size=WORKERS)
        config = AutoConfig.from_pretrained(model)
        # It never reads the model's file: all that it holds comes from the trainers.
        layout = ray_ascend.Layout.vllm(config, rank, WORKERS)
        tensors = {name: torch.zeros(shape) for name, shape in layout.shapes().items()}
        self.weights = ray_ascend.Weights("policy", tensors, layout)
        self.model = TensorParallelLlama(config, tensors)

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        self.weights.pull(team="engine")  # The newest version, and the same in every worker.
        return self.model.logits(tokens)


def start(kind: type, count: int, model: str, folder: str) -> list[Any]:
    meeting = f"file://{folder}/{kind.__name__}"
    return [ray.remote(num_cpus=0)(kind).remote(model, rank, meeting) for rank in range(count)]


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    ray.init(include_dashboard=False)
    ray_ascend.start_store()
    tokens = AutoTokenizer.from_pretrained(model)(TEXT, return_tensors="pt").input_ids
    with tempfile.TemporaryDirectory() as folder:
        trainers = start(Trainer, TRAINERS, model, folder)
        workers = start(Worker, WORKERS, model, folder)

        before = ray.get([one.logits.remote(tokens) for one in trainers])[0]
        ray.get([one.step.remote(tokens, 1) for one in trainers])
        trained = ray.get([one.logits.remote(tokens) for one in trainers])[0]
        served = ray.get([one.logits.remote(tokens) for one in workers])[0]

    print(f"The step moved the logits by up to {(trained - before).abs().max():.1f}.")
    print(f"The workers' logits are within {(served - trained).abs().max():.0e} of the trainers'.")
    assert not torch.allclose(before, trained, atol=0.1)
    torch.testing.assert_close(served, trained, atol=1e-3, rtol=0)


if __name__ == "__main__":
    main(*sys.argv[1:])
