"""Times TransferQueue between two actors, on its own back ends and on ours."""

import os
import time
from typing import Any

import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import TensorDict

from ray_ascend.transfer_queue import BACKEND

from .workloads import median, print_head, print_row

SAMPLES, RUNS = 1024, 4
_DTYPES = [torch.int64] * 4 + [torch.float32] * 4
_CASES = ["A batch put", "A batch get", "Each single put", "A batch get after single puts"]


class Side:
    def __init__(self) -> None:
        tq.init()
        generator = torch.Generator().manual_seed(1)
        lengths = torch.randint(256, 4480, (SAMPLES,), generator=generator).tolist()
        self.keys = [f"sample {index}" for index in range(SAMPLES)]
        self.fields = {
            f"field{number}": [
                torch.arange(n).add(index).to(dtype) for index, n in enumerate(lengths)
            ]
            for number, dtype in enumerate(_DTYPES)
        }
        nested = {
            name: torch.nested.nested_tensor(rows, layout=torch.jagged)
            for name, rows in self.fields.items()
        }
        self.batch = TensorDict(nested, SAMPLES)

    def put_batch(self) -> float:
        start = time.perf_counter()
        tq.kv_batch_put(self.keys, "train", self.batch)
        return time.perf_counter() - start

    def put_singly(self) -> float:
        start = time.perf_counter()
        for index, key in enumerate(self.keys):
            tq.kv_put(key, "train", {name: rows[index] for name, rows in self.fields.items()})
        return (time.perf_counter() - start) / SAMPLES

    def get_and_clear(self) -> float:
        start = time.perf_counter()
        got = tq.kv_batch_get(self.keys, "train")
        seconds = time.perf_counter() - start
        for name, sent in self.batch.items():
            assert torch.equal(got[name].values(), sent.values()), (
                "the bytes that arrived are wrong"
            )
            assert torch.equal(got[name].offsets(), sent.offsets()), "the rows are cut wrongly"
        tq.kv_clear(self.keys, "train")
        return seconds


def _measure(backend: str) -> list[float]:
    tq.init(OmegaConf.create({"backend": {"storage_backend": backend}}))
    producer, consumer = (ray.remote(num_cpus=0)(Side).remote() for _ in range(2))

    def runs(put: Any, count: int) -> list[float]:
        pairs = [
            (ray.get(put.remote()), ray.get(consumer.get_and_clear.remote())) for _ in range(count)
        ]
        return [median(list(times)) for times in zip(*pairs, strict=True)]

    seconds = runs(producer.put_batch, 2 * RUNS) + runs(producer.put_singly, RUNS - 1)
    ray.kill(producer)
    ray.kill(consumer)
    tq.close()
    return seconds


def compare() -> None:
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 8}'  # Its default back end waits for those.
    ray.init("local", include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1")
    default, yuanrong, ours = map(_measure, ["SimpleStorage", "Yuanrong", BACKEND])
    ray.shutdown()
    title = f"TransferQueue: {SAMPLES} ragged rollouts of eight fields"
    print_head(title, "The faster of its two", "Its default", "Its Yuanrong", "Ours")
    for case, *seconds in zip(_CASES, default, yuanrong, ours, strict=True):
        print_row(case, min(seconds[:2]), *seconds)
