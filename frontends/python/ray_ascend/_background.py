"""Calls that go on in another thread while the caller's event loop serves."""

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from . import _core, _npu
from .errors import TimedOutError

T = TypeVar("T")

_TURN_PERIOD = 0.02


def start(future: Future[T], work: Callable[[], T]) -> Future[T]:
    """Has a new thread fulfil `future`. One of a pool would hold up the program's end."""

    def run() -> None:
        try:
            _npu.adopt(callers_stream)
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    context, callers_stream = contextvars.copy_context(), _npu.current_stream()
    threading.Thread(target=context.run, args=(run,), name="ray-ascend", daemon=True).start()
    return future


class Turn:
    """Lets one call at a time use some weights."""

    def __init__(self) -> None:
        self.lock = threading.Lock()

    @contextlib.contextmanager
    def within(self, timeout: float, is_cancelled: Callable[[], bool] = bool) -> Iterator[None]:
        since = time.monotonic()
        while not self.lock.acquire(timeout=_TURN_PERIOD):
            if is_cancelled():
                raise InterruptedError
            if time.monotonic() - since > timeout:
                raise TimedOutError(
                    "another call of these weights is still under way. Await it, or cancel it"
                )
        try:
            yield
        finally:
            self.lock.release()


class Prefetch(Future[int]):
    """A future that can also be awaited. Cancelling a wait for it leaves the prefetch alone."""

    def __init__(self, turn: Turn, timeout: float, begin: Callable[[], _core.Prefetch]) -> None:
        # Its thread refers to `begin`, and so keeps the weights from being collected.
        def wait(native: _core.Prefetch | None) -> int:
            if native is None:
                with turn.within(timeout):
                    native = begin()
            return native.wait()

        super().__init__()
        native = None
        # A `pull_async` may have the turn, and its event loop must go on.
        if turn.lock.acquire(blocking=False):
            try:
                native = begin()
            finally:
                turn.lock.release()
        start(self, lambda: wait(native))

    def __await__(self) -> Generator[Any, None, int]:
        import asyncio

        return asyncio.wrap_future(self).__await__()


async def cancellable(turn: Turn, timeout: float, work: Callable[[], T]) -> T:
    """Runs `work` in its turn. A cancellation interrupts it, and returns once it has ended."""
    import asyncio

    cancellation = _core.Cancellation()

    def run() -> T:
        cancellation.heed()
        with turn.within(timeout, cancellation.is_cancelled):
            return work()

    ended = asyncio.wrap_future(start(Future[T](), run))
    try:
        return await asyncio.shield(ended)
    finally:
        cancellation.cancel()
        while not ended.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([ended])
        ended.exception()  # So that asyncio does not report it as overlooked.
