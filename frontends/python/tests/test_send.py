"""Weights that are sent straight to workers."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ray_ascend import InvalidInputError, Layout, TimedOutError, Weights, time_limit

pytestmark = pytest.mark.usefixtures("store")


class Job:
    """Two trainers with half of a layer's rows each, and a worker with the layer in bfloat16."""

    def __init__(self):
        self.whole, self.model = torch.zeros(700, 900), torch.nn.Linear(900, 700, bias=False)
        self.worker = Weights("policy", self.model.bfloat16())
        self.trainers = [
            Weights("policy", {"weight": rows}, Layout.fsdp2({"weight": (700, 900)}, rank, 2))
            for rank, rows in enumerate(self.whole.chunk(2))
        ]

    def start(self, version, **last_options):
        """Gives the trainers' calls and then the worker's, once they have ended."""
        self.whole.normal_(generator=torch.Generator().manual_seed(version))
        usual = {"workers": 1, "world_size": 2, "dtype": torch.bfloat16, "timeout": 90}
        with ThreadPoolExecutor(3) as threads:
            return [
                threads.submit(self.trainers[0].send, version, rank=0, **usual),
                threads.submit(self.trainers[1].send, version, rank=1, **usual | last_options),
                threads.submit(self.worker.receive, timeout=90),
            ]

    def sync(self, version, **last_options):
        calls = self.start(version, **last_options)
        assert [call.result() for call in calls] == [None, None, version]
        assert self.worker.version == version
        assert torch.equal(self.model.weight, self.whole.bfloat16())


def test_a_module_gets_each_version_by_the_best_route_that_is_allowed():
    job, half = Job(), 350 * 900 * 2 + 16
    job.sync(1)
    # As when it has been offloaded.
    job.model.weight.data = torch.zeros_like(job.model.weight)
    job.sync(2, avoid=["ring"])
    assert job.worker.bytes_by_route == {"ipc": 0, "hccl": 0, "ring": 3 * half, "store": half}
    assert job.trainers[1].bytes_by_route == {"ipc": 0, "hccl": 0, "ring": half, "store": half}
    assert job.worker.bytes_read == 4 * half


def test_a_refusal_on_either_side_fails_every_call_and_writes_nothing():
    job = Job()
    job.sync(1)
    before = job.model.weight.clone()
    for options, words in ({"avoid": "rung"}, 'no route "rung"'), ({"dtype": None}, "a cast"):
        for call in job.start(2, **options):
            pytest.raises(InvalidInputError, call.result).match(words)
    job.model.register_buffer("spare", torch.empty(1, device="meta"))
    for call in job.start(3):
        pytest.raises(InvalidInputError, call.result).match("spare")
    assert job.worker.version == 1 and torch.equal(job.model.weight, before)
    del job.model.spare
    job.sync(4)


def test_a_wait_ends_at_its_timeout_its_time_limit_or_an_interrupt():
    weights = Weights("policy", {"w": torch.ones(3)})
    pytest.raises(TimedOutError, weights.receive, timeout=0.2).match("no trainer sent")
    pytest.raises(TimedOutError, weights.send, 1, workers=2, timeout=0.2).match(r"workers \[0, 1\]")
    for call in weights.receive, lambda: weights.send(1, workers=1):
        with time_limit(0.3):
            pytest.raises(TimedOutError, call)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        pytest.raises(KeyboardInterrupt, call)
    assert weights.version is None
