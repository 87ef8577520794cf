"""HCCL collectives, zero-copy tensor transport and weight sync for Ray and Huawei Ascend NPUs.

Ray, torch and numpy are imported only by the calls that use them.
"""

from ._communicator import Communicator
from ._core import COMMIT as __commit__
from ._core import VERSION as __version__
from ._core import Piece
from ._layout import Layout
from ._objects import Handle, get, put
from ._register import (
    register_hccl_collective_backend,
    register_hccl_tensor_transport,
    register_yr_tensor_transport,
)
from ._rust import RustActor, RustRef, rust_callable
from ._store import set_timeouts, start_store, stop_store, time_limit
from ._weights import Weights
from .errors import (
    DeviceError,
    Error,
    ExpiredError,
    GroupFailedError,
    InvalidInputError,
    OutOfMemoryError,
    SetupError,
    StoreFullError,
    TimedOutError,
    UnavailableError,
    UnsupportedError,
)

__all__ = [
    "Communicator",
    "DeviceError",
    "Error",
    "ExpiredError",
    "GroupFailedError",
    "Handle",
    "InvalidInputError",
    "Layout",
    "OutOfMemoryError",
    "Piece",
    "RustActor",
    "RustRef",
    "SetupError",
    "StoreFullError",
    "TimedOutError",
    "UnavailableError",
    "UnsupportedError",
    "Weights",
    "__commit__",
    "__version__",
    "get",
    "put",
    "register_hccl_collective_backend",
    "register_hccl_tensor_transport",
    "register_yr_tensor_transport",
    "rust_callable",
    "set_timeouts",
    "start_store",
    "stop_store",
    "time_limit",
]
