"""This process's connection to the store."""

import atexit
import contextlib
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from . import _core
from .errors import InvalidInputError, SetupError, UnavailableError

T = TypeVar("T")

_PARENTS_JOB = "RAY_ASCEND_PARENTS_JOB"


@dataclass(frozen=True)
class _Connection:
    client: _core.Client
    # `None` for the worker that the variables name.
    address: str | None
    # What the address was looked up for. A process may join one job after another.
    setting: tuple[object, ...]


_connection: _Connection | None = None
_connecting = threading.RLock()
# A child has none of the threads of its parent's client, or of its Ray.
_is_unusable_fork = False
# A request's timeout and the lease, or `None` for the default.
_timeouts: tuple[float | None, float | None] = (None, None)
_deadline = ContextVar("deadline", default=math.inf)


def start_store(*, size_mb: int | None = None) -> None:
    """Starts the Ray job's store unless it has one, and connects to it.

    The first call that needs a store does the same. Call this in the driver so that its own
    `YR_DS_` variables count, or so that Rust actors find the store.

    `size_mb` is the size of each host's store in MiB, by default 30% of its memory. If the store
    runs already and is smaller, this fails.
    """
    if size_mb is not None and not (type(size_mb) is int and 0 < size_mb < 1 << 40):
        raise InvalidInputError(f"`size_mb` is {size_mb!r}. Give a whole number of MiB, from 1")
    if size_mb is not None and is_on_ray() and not is_external():
        from . import _job_store

        _job_store.head(arguments=f"--shared_memory_size_mb={size_mb}")
    with_client(lambda client: client.health_check())
    capacity = size_mb and with_client(lambda client: client.capacity_bytes())
    if size_mb and capacity and capacity >> 20 < size_mb:
        raise SetupError(
            f"the store runs already, with {capacity >> 20} MiB where {size_mb} are asked for. Ask "
            "before its first use or after `stop_store()`, and give no other size in "
            "YR_DS_WORKER_ARGS. For `ray-ascend store serve`, give `--size-mb`"
        )


def stop_store() -> None:
    """Removes the job's store with all that is in it, if Python started it."""
    global _connection
    with _connecting:
        _connection = None
        if is_on_ray() and not is_external():
            from . import _job_store

            _job_store.stop()


def set_timeouts(*, request: float | None = None, lease: float | None = None) -> None:
    """Sets this process's times, in seconds. One that is left out goes back to its default.

    `request` is how long a worker may stay silent: 10. `lease` is how long what this process puts
    from now on outlasts it: 30.
    """
    global _timeouts
    _check_seconds(request=request, lease=lease)
    _timeouts = (request, lease)


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """This thread's puts, gets, publishes and pulls in the block raise `TimedOutError` once that
    much time has passed, even while bytes are moving."""
    _check_seconds(seconds=seconds)
    before = _deadline.set(min(_deadline.get(), time.monotonic() + seconds))
    try:
        yield
    finally:
        _deadline.reset(before)


def _check_seconds(**times: float | None) -> None:
    for name, given in times.items():
        if given is not None and not (isinstance(given, int | float) and given >= 0):
            raise InvalidInputError(f"`{name}` is {given!r}. Give a number of seconds, from 0")


def is_external() -> bool:
    return bool(os.environ.get("YR_DS_WORKER_HOST", "").strip())


def is_on_ray() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def share_job_with_children() -> None:
    """Has the processes that this one starts use its Ray job's store, though they aren't of it."""
    if is_on_ray():
        context = sys.modules["ray"].get_runtime_context()
        job = [os.getpid(), context.gcs_address, context.namespace]
        os.environ.setdefault(_PARENTS_JOB, json.dumps(job))


def check_not_forked() -> None:
    if _is_unusable_fork:
        raise SetupError("the store's client does not survive fork(). Start processes by `spawn`")


def with_client(work: Callable[[_core.Client], T]) -> T:
    """Runs `work`, and once more if it fails because the job's store has been replaced."""
    check_not_forked()
    connection = _connection
    if connection is None or connection.setting != _setting():
        connection = _connect(connection)
    try:
        return work(_limited(connection.client))
    except UnavailableError:
        if _address() == connection.address:
            raise
    return work(_limited(_connect(connection).client))


def _limited(client: _core.Client) -> _core.Client:
    deadline = _deadline.get()
    return client if deadline == math.inf else client.within(max(0, deadline - time.monotonic()))


def _connect(outdated: _Connection | None) -> _Connection:
    global _connection
    with _connecting:
        if _connection is None or _connection is outdated:
            setting, address = _setting(), _address()
            _connection = _Connection(_core.Client(address, *_timeouts), address, setting)
        return _connection


def _setting() -> tuple[object, ...]:
    if is_external() or not is_on_ray():
        return os.environ.get("YR_DS_WORKER_HOST"), os.environ.get("YR_DS_WORKER_PORT"), _timeouts
    context = sys.modules["ray"].get_runtime_context()
    return context.get_node_id(), context.get_job_id(), _timeouts


def _address() -> str | None:
    if is_external():
        return None
    job = json.loads(os.environ.get(_PARENTS_JOB, "null"))
    is_child = job and job[0] != os.getpid()
    if not (is_child or is_on_ray()):
        raise SetupError(
            "there is no store, since YR_DS_WORKER_HOST is not set and this is no Ray job. Call "
            "`ray.init()` first, or run `ray-ascend store serve` and set the variables it prints"
        )
    from . import _job_store

    return _job_store.worker_of_other_job(*job[1:]) if is_child else _job_store.local_worker()


@atexit.register
def _flush() -> None:
    """A release leaves its deletion to a thread, which the exit would end."""
    if _connection is not None:
        _connection.client.flush()


def _note_fork() -> None:
    global _is_unusable_fork
    _is_unusable_fork = _is_unusable_fork or _connection is not None or is_on_ray()


os.register_at_fork(before=_core.before_fork, after_in_child=_note_fork)
