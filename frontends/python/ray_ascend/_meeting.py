"""How the ranks of a new communicator learn the address of rank 0.

Rank 0 listens on a free port, and posts its address under a key that all can read, in the
key-value store of Ray or of torch.distributed. It erases the post when the meeting ends.
"""

import contextlib
import os
import socket
import sys
import time
import uuid
import weakref
from collections.abc import Iterator

from . import _core
from .errors import GroupFailedError, InvalidInputError

_PAUSE = 0.02

# A rank can be done with a meeting, and at the next of that name, before rank 0 is.
_attended: set[bytes] = set()
_jobs = weakref.WeakKeyDictionary[object, str]()


class RayKey:
    def __init__(self, name: str) -> None:
        import ray
        from ray.experimental import internal_kv

        self._ray, self._values = ray, internal_kv
        self._key = f"ray-ascend/meeting/{ray.get_runtime_context().namespace}/{name}".encode()

    def host(self) -> str:
        return str(self._ray.util.get_node_ip_address())

    def read(self) -> bytes | None:
        return bytes(self._values._internal_kv_get(self._key) or b"") or None

    def write(self, post: bytes) -> None:
        self._values._internal_kv_put(self._key, post)

    def erase(self) -> None:
        self._values._internal_kv_del(self._key)


class TorchKey:
    def __init__(self, name: str) -> None:
        self._store = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
        self._key = f"ray-ascend/meeting/{name}"

    def host(self) -> str:
        return os.environ.get("MASTER_ADDR") or socket.gethostname()

    def read(self) -> bytes | None:
        return (self._store.get(self._key) or None) if self._store.check([self._key]) else None

    def write(self, post: bytes) -> None:
        self._store.set(self._key, post)

    def erase(self) -> None:
        # A get of a key that has just been deleted would block.
        self.write(b"")


SharedKey = RayKey | TorchKey


def torch_ranks() -> tuple[int, int] | None:
    """This rank and the number of ranks, if the program has initialized torch.distributed."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return None
    return distributed.get_rank(), distributed.get_world_size()


def torch_job() -> str:
    """Text that the ranks of torch.distributed share, and no other job has."""
    distributed = sys.modules["torch.distributed"]
    world = distributed.group.WORLD
    if world not in _jobs:
        store = distributed.distributed_c10d._get_default_store()
        _jobs[world] = bytes(store.compare_set("ray-ascend/job", "", uuid.uuid4().hex)).decode()
    return _jobs[world]


@contextlib.contextmanager
def through(key: SharedKey, rank: int, world_size: int, timeout: float) -> Iterator[_core.Meeting]:
    if rank != 0:
        post, address = _wait_for_post(key, timeout)
        yield _core.Meeting(*address, rank, world_size)
        _attended.add(post)
        return
    if _live_address(key.read()) is not None:
        raise InvalidInputError("another group of this name is forming. Give each its own name")
    meeting = _core.Meeting.on_free_port(key.host(), world_size)
    key.write(f"{key.host()} {meeting.port} {uuid.uuid4()}".encode())
    try:
        yield meeting
    finally:
        key.erase()


def _wait_for_post(key: SharedKey, timeout: float) -> tuple[bytes, tuple[str, int]]:
    give_up = time.monotonic() + timeout
    while True:
        post = key.read()
        if post is not None and post not in _attended and (address := _live_address(post)):
            return post, address
        if time.monotonic() >= give_up:
            raise GroupFailedError(
                f"missing ranks [0] after {timeout} s. Check that it runs, can be reached and uses "
                "the same name, or raise the timeout"
            )
        time.sleep(_PAUSE)


def _live_address(post: bytes | None) -> tuple[str, int] | None:
    """A rank 0 that was killed has left its post behind."""
    if post is None:
        return None
    host, port, _ = post.decode().split()
    try:
        socket.create_connection((host, int(port)), timeout=3).close()
    except OSError:
        return None
    return host, int(port)
