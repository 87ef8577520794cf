"""What torch_npu asks of those who use its tensors' memory."""

import atexit
import importlib
import importlib.util
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from .errors import InvalidInputError

# The formats in which elements lie in row-major order: NCHW, NHWC, ND and NCDHW.
_PLAIN_FORMATS = {0, 1, 2, 30}
_FRACTAL_NZ = 29
_FOR_SOURCES = "Give a copy that `torch_npu.npu_format_cast(tensor, 2)` has made for this call"
# Converting gives a copy, and writing that would leave the model as it was.
_FOR_TARGETS = (
    "Have the model keep it in the format ND: set `torch.npu.config.allow_internal_format = False` "
    "before it is loaded, or in vllm-ascend `weight_nz_mode=0`"
)


def is_available() -> bool:
    """Whether torch can put tensors on an NPU in this process."""
    if "torch_npu" not in sys.modules and importlib.util.find_spec("torch_npu") is None:
        return False
    return bool(importlib.import_module("torch_npu").npu.is_available())


def current_device() -> int | None:
    """torch's current NPU, if the program uses torch_npu."""
    torch_npu = sys.modules.get("torch_npu")
    return None if torch_npu is None else int(torch_npu.npu.current_device())


def check_format(tensor: Any, is_written: bool) -> None:
    number = int(sys.modules["torch_npu"].get_npu_format(tensor))
    if number not in _PLAIN_FORMATS:
        name = "FRACTAL_NZ" if number == _FRACTAL_NZ else f"number {number}"
        advice = _FOR_TARGETS if is_written else _FOR_SOURCES
        raise InvalidInputError(
            f"it is in the NPU's internal format {name}, whose bytes are not in row-major order. "
            f"{advice}"
        )


def finish_queued_work(device: int) -> None:
    """Waits for all that this thread has asked torch to do on its current stream."""
    npu = sys.modules["torch_npu"].npu
    with npu.device(device):  # A thread that has chosen none would otherwise open NPU 0.
        stream = npu.current_stream(device)
        # torch_npu launches from a background thread, and reading this waits for that to catch up.
        _ = stream.npu_stream
        stream.synchronize()


def current_stream() -> Any:
    """This thread's, if the program has begun to use an NPU through torch."""
    torch_npu = sys.modules.get("torch_npu")
    is_in_use = torch_npu is not None and torch_npu.npu.is_initialized()
    return sys.modules["torch_npu"].npu.current_stream() if is_in_use else None


def adopt(stream: Any) -> None:
    """Has a new thread use another's `current_stream`. It would otherwise open NPU 0."""
    if stream is not None:
        npu = sys.modules["torch_npu"].npu
        npu.set_device(stream.device)
        npu.set_stream(stream)


class AtExit:
    """If this still lives when the program ends, `close` runs before torch_npu finalizes ACL."""

    def __init__(self, close: Callable[[], None]) -> None:
        self.close = close
        _at_exit.add(self)
        # The last to be registered runs first.
        atexit.unregister(_close_all)
        atexit.register(_close_all)


_at_exit = weakref.WeakSet[AtExit]()
os.register_at_fork(after_in_child=_at_exit.clear)


def _close_all() -> None:
    for one in list(_at_exit):
        one.close()
