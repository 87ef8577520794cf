"""Makes the transports and the collective backend known to Ray. Each call may be repeated."""

import importlib
import logging
import os
from collections.abc import Sequence
from types import ModuleType

from ._store import is_external, start_store
from .errors import SetupError, UnsupportedError


def register_yr_tensor_transport(devices: Sequence[str] = ("npu", "cpu")) -> None:
    """Adds `tensor_transport="YR"`, and starts the job's store unless it has one.

    Call it in the driver, before a class or a call names the transport.
    """
    ray = _ray_for("this transport", since=(2, 55))
    from .direct_transport.yr_tensor_transport import YRTensorTransport

    if not ray.is_initialized() and not is_external():
        ray.init()  # As any other use of Ray would.
    start_store()
    _register_transport("YR", list(devices), YRTensorTransport)


def register_hccl_collective_backend() -> None:
    """Adds `ray.util.collective`'s backend `"HCCL"`. Call it in the driver and in each actor."""
    _ray_for("the HCCL backend", since=(2, 56))
    from ray.util.collective import backend_registry as registry

    from .collective.hccl_collective_group import HCCLGroup

    if not registry._global_registry.is_registered("HCCL"):
        registry.register_collective_backend("HCCL", HCCLGroup)


def register_hccl_tensor_transport() -> None:
    """Adds `tensor_transport="HCCL"` and the backend. Call it in the driver and in each actor."""
    register_hccl_collective_backend()
    from .direct_transport.hccl_tensor_transport import HCCLTensorTransport

    _register_transport("HCCL", ["npu", "cpu"], HCCLTensorTransport)


def _register_transport(name: str, devices: list[str], transport: type) -> None:
    import torch
    from ray.experimental.rdt import util

    try:
        util.register_tensor_transport(name, devices, transport, torch.Tensor)
    except ValueError:
        # Ray copies the driver's transports to each actor, from another thread.
        known = util.transport_manager_info.get(name)
        if known is None or known.transport_manager_class is not transport:
            raise
        known.devices.extend(set(devices).difference(known.devices))


def _ray_for(feature: str, since: tuple[int, int]) -> ModuleType:
    _follow_logging_level()
    ray = importlib.import_module("ray")
    if tuple(map(int, ray.__version__.split(".")[:2])) < since:
        raise UnsupportedError(
            f"{feature} needs Ray {since[0]}.{since[1]}, and this is {ray.__version__}. Upgrade "
            "it, or use `ray_ascend.put`, `Weights` and `Communicator`, which work with any"
        )
    return ray


def _follow_logging_level() -> None:
    if level := os.environ.get("RAY_ASCEND_LOGGING_LEVEL", "").strip():
        try:
            logging.getLogger("ray_ascend").setLevel(level.upper())
        except ValueError:
            raise SetupError(f"RAY_ASCEND_LOGGING_LEVEL is {level!r}. Set it to INFO") from None
