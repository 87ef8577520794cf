"""Owns the objects whose handles have left this process, until somebody releases them."""

import contextlib
import sys
import threading
import time

from . import _core
from ._store import is_on_ray, with_client
from .errors import Error

_FEWEST_TO_SWEEP = 64
_SWEEP_PERIOD = 5

_owners: dict[str, _core.Owner] = {}
_sweep_at = _FEWEST_TO_SWEEP
# Held while a thread keeps this Ray worker alive.
_staying = threading.Lock()


def keep(owner: _core.Owner) -> None:
    _owners[owner.handle] = owner
    _stay_if_in_task()


def forget(handle: str) -> None:
    _owners.pop(handle, None)


def sweep() -> None:
    """Forgets the objects that others have released, whenever their number has doubled."""
    global _sweep_at
    if len(_owners) >= _sweep_at:
        _forget_released()
        _sweep_at = max(_FEWEST_TO_SWEEP, 2 * len(_owners))


def _forget_released() -> None:
    handles = list(_owners)
    stored = with_client(lambda client: client.still_stored(handles))
    for handle, is_stored in zip(handles, stored, strict=True):
        if not is_stored:
            forget(handle)


def sender_to_pass_on(handle: str, received: object) -> object:
    """A value of Ray's own that the handle's sender owns, if Ray is now pickling the handle.

    After a task's `max_calls`, Ray ends its process as soon as no other holds such a value.
    """
    if received is None and not (handle in _owners and _is_in_task()):
        return None
    ray = sys.modules["ray"]
    if not ray.get_runtime_context().worker.get_serialization_context().is_in_band_serialization():
        return None
    return _owned_value() if received is None else received


def _owned_value() -> object:
    # Of bytes, which Ray does not pickle: it may be pickling a handle on this thread.
    return sys.modules["ray"].put(b"")


def _is_in_task() -> bool:
    if not is_on_ray():
        return False
    ray = sys.modules["ray"]
    worker = ray.get_runtime_context().worker
    return bool(worker.mode == ray.WORKER_MODE and worker.actor_id.is_nil())


def _stay_if_in_task() -> None:
    """Ray ends a task's process once it is idle, which would end the objects. But it leaves one
    alone that owns a value of Ray's own."""
    if _is_in_task() and _staying.acquire(blocking=False):
        threading.Thread(target=_stay, args=(_owned_value(),), daemon=True).start()


def _stay(_reason: object) -> None:
    while True:
        time.sleep(_SWEEP_PERIOD)
        with contextlib.suppress(Error):  # The store may come back.
            _forget_released()
        if not _owners:
            _staying.release()
            # An object that came just before the release has no thread of its own.
            if not (_owners and _staying.acquire(blocking=False)):
                return
