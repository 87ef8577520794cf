"""Pulls into NPU tensors: awaited, after a prefetch, and with each cast."""

import asyncio
import itertools

import torch
import torch_npu  # noqa: F401

from ray_ascend import Weights
from support import serve_store

FLOATS = [torch.float32, torch.bfloat16, torch.float16]

with serve_store(128):
    for number, (given, wanted) in enumerate(itertools.product(FLOATS, FLOATS)):
        trained, served = (torch.zeros(300, 1000, dtype=one).to("npu") for one in (given, wanted))
        trainer, worker = (Weights(f"policy {number}", {"w": one}) for one in (trained, served))
        for version in (1, 2):
            values = torch.randn(300, 1000, generator=torch.Generator().manual_seed(version))
            trained.copy_(values.to(given))
            trainer.publish(version)
            if version == 2:
                before = served.cpu()
                assert worker.prefetch(dtype=wanted).result() == 2
                assert torch.equal(served.cpu(), before)
            assert asyncio.run(worker.pull_async(dtype=wanted)) == version
            assert torch.equal(served.cpu(), values.to(given).to(wanted))
        trainer.withdraw()
print("done")
