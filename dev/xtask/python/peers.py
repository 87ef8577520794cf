"""Times Python ray-ascend and Ray's object store over the span of `ray-ascend bench transport`.

Usage: peers.py HEAD_ADDRESS PEER[,PEER...] COUNTxBYTES...

The peers `numpy` and `torch` use Ray's object store, and `upstream` Huawei's package.

The producer runs on the cluster's first node and the consumer on its last. Each result is a line
of JSON. `cargo xtask compare` starts the cluster and runs this.
"""

import json
import statistics
import sys
import time
from typing import Any

import numpy as np
import ray
import torch

import ray_ascend

PAGE = 4096


class Unsliced(list[Any]):
    """A list that is its own slice."""

    def __getitem__(self, index: Any) -> Any:
        return self if isinstance(index, slice) else super().__getitem__(index)


def mend_get() -> None:
    """ray-ascend 0.1.1 puts what it fetched into a slice of the caller's list, and so loses it."""
    from ray_ascend.direct_transport.yr_tensor_transport_util import CPUClientAdapter

    lossy_get = CPUClientAdapter.get

    def get(adapter: Any, keys: list[str], tensors: list[Any]) -> None:
        assert len(keys) <= adapter.MAX_KEYS_PER_BATCH, "this mends a single batch"
        fetched = Unsliced(tensors)
        lossy_get(adapter, keys, fetched)
        tensors[:] = fetched

    CPUClientAdapter.get = get


def raw(tensor: Any) -> Any:
    return (tensor if isinstance(tensor, np.ndarray) else tensor.numpy()).view(np.uint8)


def mark(run: int, index: int) -> int:
    return 1 + (run + index) % 255


class Producer:
    def allocate(self, peer: str, count: int, size: int) -> None:
        tensors = (torch.empty(size // 4) for _ in range(count))
        self.tensors = [tensor.numpy() if peer == "numpy" else tensor for tensor in tensors]

    def stamp(self, run: int) -> None:
        for index, tensor in enumerate(self.tensors):
            raw(tensor).fill(mark(run, index))

    def produce(self) -> list[Any]:
        return self.tensors

    def wait_until_freed(self) -> None:
        ray.experimental.wait_tensor_freed(self.tensors[-1], timeout=120)


class Consumer:
    def __init__(self, peer: str) -> None:
        if peer == "upstream":
            mend_get()

    def consume(self, tensors: list[Any]) -> None:
        # Kept, so that their release falls outside the span.
        self.tensors = tensors
        self.pages = [raw(tensor)[::PAGE].tobytes() for tensor in tensors]

    def check_and_release(self, count: int, size: int, run: int) -> bool:
        tensors, self.tensors = self.tensors, []
        return len(tensors) == count and all(
            set(pages) == {mark(run, index)}
            and tensor.nbytes == size
            and (raw(tensor) == pages[0]).all()
            for index, (tensor, pages) in enumerate(zip(tensors, self.pages, strict=True))
        )


def measure(peer: str, producer: Any, consumer: Any, count: int, size: int) -> dict[str, Any]:
    is_direct = peer == "upstream"
    warm_ups, runs, pause = (3, 7, 0.2) if count * size > 1 << 20 else (20, 101, 0.005)
    if is_direct and count > 1000:
        warm_ups, runs = 1, 3  # Each takes many seconds.
    produce = producer.produce.options(tensor_transport="YR") if is_direct else producer.produce
    ray.get(producer.allocate.remote(peer, count, size))
    times, correct = [], True
    for run in range(warm_ups + runs):
        ray.get(producer.stamp.remote(run))
        start = time.perf_counter()
        tensors = produce.remote()
        ray.get(consumer.consume.remote(tensors))
        times.append(time.perf_counter() - start)
        correct &= ray.get(consumer.check_and_release.remote(count, size, run))
        del tensors
        if is_direct:
            ray.get(producer.wait_until_freed.remote())
        time.sleep(pause)
    median = statistics.median(times[warm_ups:])
    return {"peer": peer, "workload": [count, size], "median_s": median, "correct": correct}


def main(head: str, peers: str, *workloads: str) -> None:
    node = head.split(":")[0]
    ray.init(head, _node_ip_address=node, include_dashboard=False, log_to_driver=False)
    nodes = sorted(node["NodeManagerAddress"] for node in ray.nodes())
    for peer in peers.split(","):
        if peer == "upstream":
            ray_ascend.register_yr_tensor_transport(["cpu"])
        # New actors, since a direct transfer changes how a process pickles tensors.
        first, last = (
            ray.remote(
                num_cpus=0,
                resources={f"node:{node}": 0.001},
                enable_tensor_transport=peer == "upstream",
            )
            for node in (nodes[0], nodes[-1])
        )
        producer, consumer = first(Producer).remote(), last(Consumer).remote(peer)
        for workload in workloads:
            count, size = map(int, workload.split("x"))
            print(json.dumps(measure(peer, producer, consumer, count, size)), flush=True)
        ray.kill(producer)
        ray.kill(consumer)


if __name__ == "__main__":
    main(*sys.argv[1:])
