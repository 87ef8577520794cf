"""The Python actor that `peer/driver.rs` calls."""

import dataclasses

import ray
import torch

import ray_ascend
from support import pattern


@dataclasses.dataclass
class Batch:
    step: int
    tokens: tuple


@ray.remote
class Callee:
    @ray_ascend.rust_callable
    def __init__(self, first):
        self._first = first

    def start_store(self):
        ray_ascend.start_store()

    @ray_ascend.rust_callable
    def first(self):
        return self._first

    @ray_ascend.rust_callable
    def invert(self, tensors):
        return {name: tensor.bitwise_not_() for name, tensor in tensors.items()}

    @ray_ascend.rust_callable
    def next_step(self, batch):
        return Batch(batch["step"] + 1, tuple(reversed(batch["tokens"])))

    @ray_ascend.rust_callable
    def make(self, size):
        return [pattern(0, size)]

    @ray_ascend.rust_callable
    def ask_rust(self, name):
        return ray_ascend.RustActor.named(name).make.remote(9, 1000).get()

    def publish(self, name, version):
        weights = ray_ascend.Weights(name, {"w": torch.arange(24.0).view(4, 6)})
        weights.publish(version, dtype=torch.bfloat16)
