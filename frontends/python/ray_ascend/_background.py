"""Calls that go on in another thread while the caller's event loop serves."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from . import _core

T = TypeVar("T")

_TURN_PERIOD = 0.02


def _start(future: "Future[T]", work: Callable[[], T]) -> None:
    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name="ray-ascend", daemon=True).start()


class Prefetch(Future[int]):
    """A future that can also be awaited. Cancelling a wait for it leaves the prefetch alone."""

    def __init__(self, turn: threading.Lock, begin: Callable[[], _core.Prefetch]) -> None:
        def begin_in_turn() -> int:
            with turn:
                native = begin()
            return native.wait()

        super().__init__()
        # A `pull_async` may have the turn, and its event loop must go on.
        if not turn.acquire(blocking=False):
            _start(self, begin_in_turn)
            return
        try:
            _start(self, begin().wait)
        finally:
            turn.release()

    def __await__(self) -> Generator[Any, None, int]:
        import asyncio

        return asyncio.wrap_future(self).__await__()


async def cancellable(turn: threading.Lock, work: Callable[[], T]) -> T:
    """Runs `work` with the lock. A cancellation interrupts it, and returns once it has ended."""
    import asyncio

    cancellation, future = _core.Cancellation(), Future[T]()

    def run() -> T:
        cancellation.heed()
        while not turn.acquire(timeout=_TURN_PERIOD):
            if cancellation.is_cancelled():
                raise InterruptedError
        try:
            return work()
        finally:
            turn.release()

    _start(future, run)
    ended = asyncio.wrap_future(future)
    try:
        return await asyncio.shield(ended)
    finally:
        cancellation.cancel()
        while not ended.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([ended])
        ended.exception()  # So that asyncio does not report it as overlooked.
