"""The `ray_ascend` back end and load format of vLLM, which finds them by an entry point.

`TrainerInitInfo` is for vLLM's `WeightTransferTrainerFactory.trainer_init`.
"""

import importlib
from typing import Any

from .. import _store
from . import _caches

BACKEND = "ray_ascend"
DEFAULT_NAME = "policy"
DEFAULT_TIMEOUT = 600

_is_registered = False


def register() -> None:
    """vLLM calls this in each of its processes, whether or not the user has chosen the back end."""
    global _is_registered
    _store.share_job_with_children()
    if _is_registered:
        return
    _is_registered = True
    # Each is imported only when it is chosen, and then says if this vLLM is unsupported.
    for kind, module in ("Engine", "_engine"), ("Trainer", "_trainer"):
        if factory := _find("distributed.weight_transfer.factory", f"WeightTransfer{kind}Factory"):
            factory.register_engine(BACKEND, f"{__name__}.{module}", "Engine")
    if core := _find("v1.engine.core", "EngineCore"):
        _caches.clear_after_updates(core, BACKEND)
    if register_loader := _find("model_executor.model_loader", "register_model_loader"):
        from ._loader import Loader

        register_loader(BACKEND)(Loader)


def _find(module: str, name: str) -> Any:
    """A part of vLLM, unless this one is too old for it."""
    try:
        return getattr(importlib.import_module(f"vllm.{module}"), name, None)
    except ModuleNotFoundError:
        return None


def __getattr__(name: str) -> Any:
    if name != "TrainerInitInfo":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._trainer import TrainerInitInfo

    # A trainer's process may have loaded no plug-in.
    register()
    return TrainerInitInfo
