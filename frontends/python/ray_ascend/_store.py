"""This process's connection to the store."""

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from . import _core
from .errors import SetupError, UnavailableError

T = TypeVar("T")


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


def start_store() -> None:
    """Starts the Ray job's store unless it has one, and connects to it.

    The first call that needs a store does the same. Call this in the driver so that its own
    `YR_DS_` variables count, or so that Rust actors find the store.
    """
    with_client(lambda client: client.health_check())


def stop_store() -> None:
    """Removes the job's store with all that is in it, if Python started it."""
    global _connection
    with _connecting:
        _connection = None
        if is_on_ray() and not is_external():
            from . import _job_store

            _job_store.stop()


def is_external() -> bool:
    return bool(os.environ.get("YR_DS_WORKER_HOST", "").strip())


def is_on_ray() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def with_client(work: Callable[[_core.Client], T]) -> T:
    """Runs `work`, and once more if it fails because the job's store has been replaced."""
    if _is_unusable_fork:
        raise SetupError("the store's client does not survive fork(). Start processes by `spawn`")
    connection = _connection
    if connection is None or connection.setting != _setting():
        connection = _connect(connection)
    try:
        return work(connection.client)
    except UnavailableError:
        if _address() == connection.address:
            raise
    return work(_connect(connection).client)


def _connect(outdated: _Connection | None) -> _Connection:
    global _connection
    with _connecting:
        if _connection is None or _connection is outdated:
            setting, address = _setting(), _address()
            _connection = _Connection(_core.Client(address), address, setting)
        return _connection


def _setting() -> tuple[object, ...]:
    if is_external() or not is_on_ray():
        return os.environ.get("YR_DS_WORKER_HOST"), os.environ.get("YR_DS_WORKER_PORT")
    context = sys.modules["ray"].get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _address() -> str | None:
    if is_external():
        return None
    if not is_on_ray():
        raise SetupError(
            "there is no store, since YR_DS_WORKER_HOST is not set and this is no Ray job. Call "
            "`ray.init()` first, or run `ray-ascend store serve` and set the variables it prints"
        )
    from . import _job_store

    return _job_store.local_worker()


def _note_fork() -> None:
    global _is_unusable_fork
    _is_unusable_fork = _is_unusable_fork or _connection is not None or is_on_ray()


os.register_at_fork(before=_core.before_fork, after_in_child=_note_fork)
