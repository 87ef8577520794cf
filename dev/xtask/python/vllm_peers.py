"""Times an update of a real vLLM from two FSDP2 trainers, and prints a table.

The peer is what users do without us. The trainers gather each tensor in bfloat16, rank 0 broadcasts
it over Gloo, as vLLM's own back ends do over NCCL or HCCL, and vLLM's `load_weights` takes it. A
second peer leaves the broadcast out, so no transport could beat it.
"""

import hashlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray
import torch
import torch.distributed as dist

import ray_ascend

TRAINERS, ROUNDS, TARGET = 2, 7, 0.25
LABELS = (
    "`publish`",
    "`send`",
    "Gather, broadcast and `load_weights`",
    "The same with no broadcast",
)


def link(folder: str, rank: int) -> Any:
    """Joins trainer 0 and vLLM's worker."""
    return dist.ProcessGroupGloo(dist.FileStore(f"{folder}/link", 2), rank, 2)


class Trainer:
    def __init__(self, model: str, rank: int, folder: str) -> None:
        from torch.distributed.fsdp import fully_shard
        from transformers import AutoModelForCausalLM

        dist.init_process_group("gloo", f"file://{folder}/all", rank=rank, world_size=TRAINERS)
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (TRAINERS,)))
        self.weights = ray_ascend.Weights("policy", self.model)
        self.link = link(folder, 0) if rank == 0 else None

    def shapes(self) -> dict[str, Any]:
        return {name: one.shape for name, one in self.model.named_parameters()}

    @torch.no_grad()
    def negate(self) -> None:
        for parameter in self.model.parameters():
            parameter.neg_()

    def publish(self, version: int) -> None:
        self.weights.publish(version, dtype=torch.bfloat16)

    def send(self, version: int) -> None:
        self.weights.send(version, workers=1)

    @torch.no_grad()
    def gather(self, broadcasts: bool) -> None:
        for parameter in self.model.parameters():
            whole = parameter.bfloat16().full_tensor()
            if broadcasts and self.link is not None:
                self.link.broadcast(whole, 0).wait()


class Engine:
    """Its worker is in this process, so that the peer can reach the model."""

    def __init__(self, model: str, folder: str) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        from vllm import LLM

        small = {"enforce_eager": True, "kv_cache_memory_bytes": 64 << 20, "max_model_len": 128}
        self.llm = LLM(model, weight_transfer_config={"backend": "ray_ascend"}, **small)
        self.llm.init_weight_transfer_engine({"init_info": {"name": "policy"}})
        [self.model] = self.llm.apply_model(lambda model: model)
        self.link = link(folder, 1)
        self.received: dict[str, Any] = {}

    def update(self, **info: int) -> None:
        self.llm.start_weight_update()
        self.llm.update_weights({"update_info": info})
        self.llm.finish_weight_update()

    def load(self, shapes: dict[str, Any] | None) -> None:
        """Without shapes, it loads what it last received."""

        def tensors() -> Iterator[tuple[str, Any]]:
            for name, shape in (shapes or {}).items():
                if name not in self.received:
                    self.received[name] = torch.empty(shape, dtype=torch.bfloat16)
                self.link.broadcast(self.received[name], 0).wait()
                yield name, self.received[name]

        self.model.load_weights(tensors() if shapes else self.received.items())

    def digest(self) -> str:
        found = hashlib.sha256()
        for parameter in self.model.parameters():
            found.update(parameter.detach().view(torch.uint8).numpy())
        return found.hexdigest()


def main(model: str) -> None:
    ray.init(include_dashboard=False, log_to_driver=False)
    ray_ascend.start_store()
    folder = tempfile.TemporaryDirectory()
    start = ray.remote(num_cpus=0)
    engine = start(Engine).remote(model, folder.name)
    trainers = [start(Trainer).remote(model, rank, folder.name) for rank in range(TRAINERS)]
    digests = [ray.get(engine.digest.remote())]
    shapes, versions = ray.get(trainers[0].shapes.remote()), iter(range(1, 1000))

    def in_all(method: str, *arguments: Any) -> list[Any]:
        return [getattr(trainer, method).remote(*arguments) for trainer in trainers]

    def publish() -> None:
        version = next(versions)
        ray.get([*in_all("publish", version), engine.update.remote(version=version)])

    def send() -> None:
        ray.get([*in_all("send", next(versions)), engine.update.remote(workers=1)])

    def broadcast() -> None:
        ray.get([*in_all("gather", True), engine.load.remote(shapes)])

    def gather_alone() -> None:
        ray.get(in_all("gather", False))
        ray.get(engine.load.remote(None))

    def time_of(update: Callable[[], None]) -> float:
        """Each update changes every weight. Every other one must give what vLLM first loaded."""
        ray.get(in_all("negate"))
        began = time.perf_counter()
        update()
        seconds = time.perf_counter() - began
        digests.append(ray.get(engine.digest.remote()))
        is_right = digests[-1] != digests[-2] and digests[-1] == digests[(len(digests) - 1) % 2]
        if update is not gather_alone and not is_right:
            raise SystemExit(f"{update.__name__} gave the wrong weights")
        return seconds

    ways = (publish, send, broadcast, gather_alone)
    times = {way: [time_of(way) for _ in range(ROUNDS + 1)] for way in ways}
    medians = {way: statistics.median(some[1:]) for way, some in times.items()}
    print("| Way | First | Later | Ratio to the peer | Target | |\n|---|--:|--:|--:|--:|---|")
    for way, label in zip(ways, LABELS, strict=True):
        ratio = medians[way] / medians[broadcast]
        verdict = f"≤ {TARGET} | {'met' if ratio <= TARGET else '**missed**'}"
        figures = f"{1000 * times[way][0]:.0f} ms | {1000 * medians[way]:.0f} ms | {ratio:.2f}"
        print(f"| {label} | {figures} | {verdict if way in (publish, send) else '|'} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
