import pytest

from support import serve_store


@pytest.fixture(scope="module")
def shared_store():
    with serve_store(256):
        yield


@pytest.fixture
def trainers(shared_store):
    from frameworks.models import Trainers

    import ray_ascend

    yield Trainers()
    ray_ascend.Weights("policy", {}).withdraw()
