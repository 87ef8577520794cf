"""Tells the tensors of `FullyShardedDataParallel`, which look like a model's weights and are not.

It keeps each rank's share as one flat vector, and its `state_dict()` gathers copies.
"""

from collections.abc import Iterable
from typing import Any

from . import _dtensor, _tensors

PULL_REFUSAL = (
    "FSDP1's `state_dict()` gives only copies, so a pull would not reach the model. Pull into a "
    "dict of each whole tensor's `detach()`, and then call `load_state_dict`"
)
STALE_REFUSAL = (
    "FSDP1's `state_dict()` gives only copies, so these are still the last version's weights. Give "
    "`Weights` the module itself, or make a new one for each version"
)


def among(modules: Iterable[Any]) -> list[Any]:
    classes = _tensors.loaded("torch.distributed.fsdp.FullyShardedDataParallel")
    return [module for module in modules if isinstance(module, classes)]


def has_copies(of_no_module: Iterable[Any], wrappers: list[Any]) -> bool:
    """Whether any is from a `state_dict()`. It marks its whole copies, but not its sharded ones."""
    # The mark outlasts `torch.save`, so without a model they are just a checkpoint's.
    return bool(wrappers) and any(
        hasattr(tensor, "_has_been_cloned") or _dtensor.is_dtensor(tensor)
        for tensor in of_no_module
    )


def flat_shards(wrappers: Iterable[Any]) -> list[Any]:
    handles = (wrapper._handle for wrapper in wrappers)
    return [one.flat_param for one in handles if one and one.is_sharded(one.flat_param)]
