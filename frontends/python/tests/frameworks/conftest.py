import os

import pytest

from support import serve_store

# There are more processes than cores, and idle threads spin.
os.environ["OMP_NUM_THREADS"] = "1"
# vLLM would compile a few functions even in eager mode.
os.environ["TORCHDYNAMO_DISABLE"] = "1"


@pytest.fixture(scope="module")
def shared_store():
    with serve_store(256):
        yield


@pytest.fixture
def trainers(shared_store):
    from frameworks.models import Trainers

    import ray_ascend

    trainers = Trainers()
    yield trainers
    # A failed test would otherwise keep their ranks from the next.
    trainers.ranks.clear()
    ray_ascend.Weights("policy", {}).withdraw()
