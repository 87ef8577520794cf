"""FSDP2 trains a real model on rollouts from a real vLLM, on Ray and on the CPU.

    "$(cargo xtask vllm-python | tail -1)" examples/python/train_with_vllm.py [MODEL]

MODEL is a model's folder, or its name on the Hugging Face hub. It learns to use the letter e.
"""

import sys
import tempfile
from typing import Any

import ray
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams
from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.distributed.weight_transfer.clients import RayVLLMWeightSyncClient

import ray_ascend

TRAINERS, STEPS, ROLLOUTS, TOKENS = 2, 3, 8, 8


class Trainer:
    def __init__(self, model: str, rank: int, meeting: str, engine: Any) -> None:
        from ray_ascend.vllm import TrainerInitInfo

        dist.init_process_group("gloo", meeting, rank=rank, world_size=TRAINERS)
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (TRAINERS,)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.003)
        self.transfer = WeightTransferTrainerFactory.trainer_init(
            TrainerInitInfo(rank=rank),
            client=RayVLLMWeightSyncClient(engine),
            source=ModuleSource(self.model),
        )

    def step(self, tokens: torch.Tensor, advantages: torch.Tensor) -> torch.Tensor:
        """Gives the rollouts' log-probabilities from before the step."""
        logits = self.model(tokens[:, :-1]).logits[:, -TOKENS:]
        chosen = logits.log_softmax(-1).gather(-1, tokens[:, -TOKENS:, None]).sum((1, 2))
        (-advantages * chosen).mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.transfer.send_weights()  # Each rank hands over its own shards.
        return chosen.detach()


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    ray.init(include_dashboard=False)
    ray_ascend.start_store()
    small = {"enforce_eager": True, "kv_cache_memory_bytes": 256 << 20, "max_model_len": 128}
    engine = ray.remote(num_cpus=0)(LLM).remote(
        model, weight_transfer_config={"backend": "ray_ascend"}, dtype="float32", **small
    )
    with tempfile.TemporaryDirectory() as folder:
        start = ray.remote(num_cpus=0)(Trainer).remote
        trainers = [start(model, rank, f"file://{folder}/m", engine) for rank in range(TRAINERS)]
        for step in range(STEPS):
            sampling = SamplingParams(
                n=ROLLOUTS, max_tokens=TOKENS, ignore_eos=True, logprobs=0, seed=step
            )
            [answer] = ray.get(engine.generate.remote("Once upon a time", sampling, use_tqdm=False))
            rollouts = answer.outputs
            tokens = torch.tensor([[*answer.prompt_token_ids, *one.token_ids] for one in rollouts])
            rewards = torch.tensor([float(one.text.count("e")) for one in rollouts])
            batches = (tokens.chunk(TRAINERS), (rewards - rewards.mean()).chunk(TRAINERS))
            calls = [one.step.remote(*own) for one, *own in zip(trainers, *batches, strict=True)]
            trained = torch.cat(ray.get(calls))

            served = torch.tensor([one.cumulative_logprob for one in rollouts])
            gap = (served - trained).abs().max()
            print(f"Step {step}: reward {rewards.mean():.1f}, log-probabilities within {gap:.0e}")
            assert gap < 0.01, "vLLM did not sample from the trainers' weights"


if __name__ == "__main__":
    main(*sys.argv[1:])
