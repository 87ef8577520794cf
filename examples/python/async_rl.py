"""Asynchronous RL on the CPU: two FSDP2 trainers, and two workers that generate as they update.

One worker takes the newest weights, and the other lags and pulls by number. Midway the trainers
are killed and roll back to a checkpoint. Every pull is compared with torch's cast, bit for bit.
"""

import asyncio
import tempfile
from typing import Any

import ray
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ray_ascend

VOCAB, WIDTH, BATCH, TRAINERS = 33, 32, 8, 2
CHECKPOINT_AT, CRASH_AT, STEPS = 3, 5, 8
LAG = 1
State = dict[str, torch.Tensor]


def make_policy() -> nn.Sequential:
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
    return nn.Sequential(nn.Embedding(VOCAB, WIDTH), block, nn.Linear(WIDTH, VOCAB))


class Trainer:
    def __init__(self, rank: int, rendezvous: str) -> None:
        dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=TRAINERS)
        mesh = init_device_mesh("cpu", (TRAINERS,))
        self.rank, self.model = rank, make_policy()
        self.model[1] = checkpoint_wrapper(self.model[1])
        fully_shard(self.model[1], mesh=mesh)
        fully_shard(self.model, mesh=mesh)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5)
        self.weights = ray_ascend.Weights("policy", self.model)

    def train(self, handles: list[ray_ascend.Handle]) -> None:
        for handle in handles:
            batch = ray_ascend.get(handle, rows=range(self.rank, BATCH, TRAINERS))
            tokens = batch["tokens"].to_padded_tensor(-1)
            logits = self.model(tokens[:, :-1].clamp(min=0)).transpose(1, 2)
            nll = nn.functional.cross_entropy(
                logits, tokens[:, 1:], ignore_index=-1, reduction="none"
            )
            (nll.sum(1) * (batch["rewards"] - 0.5)).mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def publish(self, version: int) -> State:
        # The lagging worker may come for its version only once this one is the newest.
        self.weights.publish(version, dtype=torch.bfloat16, keep=LAG + 2)
        # Only the check needs this gather.
        return {name: t.full_tensor().bfloat16() for name, t in self.model.state_dict().items()}

    def save(self, folder: str) -> None:
        dcp.save(self.model.state_dict(), checkpoint_id=folder)

    def load(self, folder: str) -> None:
        dcp.load(self.model.state_dict(), checkpoint_id=folder)


class Worker:
    def __init__(self, seed: int) -> None:
        self.model = make_policy().bfloat16().requires_grad_(False)
        torch.manual_seed(seed)
        self.weights = ray_ascend.Weights("policy", self.model)
        self.in_use = asyncio.Lock()

    async def sample(self) -> torch.Tensor:
        tokens = [0]
        for _ in range(int(torch.randint(3, 12, ()))):
            logits = self.model(torch.tensor(tokens[-1]))
            tokens.append(int(logits.float().softmax(-1).multinomial(1)))
            await asyncio.sleep(0)
        return torch.tensor(tokens)

    async def generate(self) -> ray_ascend.Handle:
        samples = []
        for _ in range(BATCH):
            async with self.in_use:
                samples.append(await self.sample())
        rewards = torch.stack([(sample[1:] % 2).float().mean() for sample in samples])
        tokens = torch.nested.nested_tensor(samples, layout=torch.jagged)
        return await asyncio.to_thread(ray_ascend.put, {"tokens": tokens, "rewards": rewards})

    async def update(self, version: int | None) -> tuple[int, State]:
        version = await self.weights.prefetch(version)  # Generation goes on meanwhile.
        async with self.in_use:
            await self.weights.pull_async(version)
            return version, {name: t.clone() for name, t in self.model.state_dict().items()}


def same_bits(held: State, expected: State) -> bool:
    return held.keys() == expected.keys() and all(
        torch.equal(t.view(torch.int16), expected[name].view(torch.int16))
        for name, t in held.items()
    )


def run(workers: list[Any], folder: str, first: int, last: int) -> None:
    """One life of the trainers, from version `first` to `last`."""
    actor: Any = ray.remote(Trainer)
    trainers = [actor.remote(rank, f"{folder}/group-{first}") for rank in range(TRAINERS)]
    if first:
        ray.get([trainer.load.remote(f"{folder}/checkpoint") for trainer in trainers])
    expected = {first: ray.get([trainer.publish.remote(first) for trainer in trainers])[0]}

    def check(updates: list[Any]) -> None:
        results = ray.get(updates)
        for version, held in results:
            assert same_bits(held, expected[version]), f"version {version} differs"
        print(f"trainers at {max(expected)}, workers at {[version for version, _ in results]}")

    check([worker.update.remote(first) for worker in workers])
    rollouts = [worker.generate.remote() for worker in workers]
    for step in range(first + 1, last + 1):
        handles = ray.get(rollouts)
        rollouts = [worker.generate.remote() for worker in workers]
        wanted = [None, max(first, step - 1 - LAG)]
        updates = [one.update.remote(number) for one, number in zip(workers, wanted, strict=True)]
        ray.get([trainer.train.remote(handles) for trainer in trainers])
        for handle in handles:
            handle.release()
        expected[step] = ray.get([trainer.publish.remote(step) for trainer in trainers])[0]
        if step == CHECKPOINT_AT:
            ray.get([trainer.save.remote(f"{folder}/checkpoint") for trainer in trainers])
        check(updates)

    for trainer in trainers:
        ray.kill(trainer)
    check([worker.update.remote(last) for worker in workers])  # Versions outlast their trainers.
    for handle in ray.get(rollouts):
        handle.release()


def main() -> None:
    ray.init(num_cpus=8, include_dashboard=False)
    ray_ascend.start_store(size_mb=1024)
    actor: Any = ray.remote(Worker)
    workers = [actor.remote(seed) for seed in (1, 2)]
    with tempfile.TemporaryDirectory() as folder:
        run(workers, folder, 0, CRASH_AT)
        print(f"trainers killed at {CRASH_AT}, rolling back to {CHECKPOINT_AT}")
        run(workers, folder, CHECKPOINT_AT, STEPS)
    ray.shutdown()
    print("all versions matched")


if __name__ == "__main__":
    main()
