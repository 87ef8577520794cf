"""A program on NPU 1 leaves NPU 0 alone, and may end while it has communicators."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import torch
import torch_npu  # noqa: F401
from npu.send import ask_simulator

from ray_ascend import Communicator, Weights, get, put
from support import serve_store

torch.npu.set_device(1)
# One with torch_npu 2.7.1. 2.14 has made a second by now.
contexts = ask_simulator(b"live")[b"contexts"]
trained, served = torch.rand(300, 1000).to("npu"), torch.zeros(300, 1000).to("npu")
with serve_store(128):
    Weights("policy", {"w": trained}).publish(1)
    assert asyncio.run(Weights("policy", {"w": served}).pull_async()) == 1
    with ThreadPoolExecutor() as threads:
        handle = threads.submit(put, trained, through_host=True).result()
    assert torch.equal(get(handle).cpu(), trained.cpu())
assert torch.equal(served.cpu(), trained.cpu())
assert ask_simulator(b"live")[b"contexts"] == contexts

with Communicator(0, 1, address="127.0.0.1:29611") as destroyed:
    destroyed.all_reduce(served)
live = Communicator(0, 1, address="127.0.0.1:29612").with_timeout(30)
live.all_reduce(served)
print("done")
