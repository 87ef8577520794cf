"""Finds the tensors that a model computes with now.

Frameworks move those: FSDP2 pads its uneven shards at the first forward pass, and offloading gives
each parameter other memory. So nothing here is kept from one call to the next.
"""

import abc
import sys
from collections.abc import Iterable
from typing import Any

from . import _dtensor, _fsdp1, _tensors
from ._layout import Entry
from .errors import InvalidInputError


class Source(abc.ABC):
    """Where `Weights` gets its tensors at each call."""

    # Whether they are copies that FSDP1 has made, which no training changes.
    is_frozen = False

    @abc.abstractmethod
    def current(self, *, to_write: bool) -> dict[str, Any]: ...

    def entries(self, *, to_write: bool) -> list[Entry] | None:
        """The tensors' pieces, if it knows them. It gives the same list while they are the same."""
        return None

    def is_fsdp2(self) -> bool:
        """Whether the tensors are known to be those of a model that FSDP2 has sharded."""
        return False


class ModuleTensors(Source):
    """A module's parameters and persistent buffers, under the names of its `state_dict()`."""

    def __init__(self, module: Any) -> None:
        self._module = _inside_ddp(module)

    def current(self, *, to_write: bool) -> dict[str, Any]:
        modules = list(self._module.modules())
        if to_write and _fsdp1.among(modules):
            raise InvalidInputError(_fsdp1.PULL_REFUSAL)
        reshard(modules)
        found = self._module.state_dict(keep_vars=True)
        found = {name: one for name, one in found.items() if not name.endswith("_extra_state")}
        if not found:
            raise InvalidInputError(
                "the module has no parameters or buffers, as when it is frozen into a graph. Give "
                "the module that has them"
            )
        if to_write:
            _check_are_own(found, modules)
        return {name: uncast(one, to_write) for name, one in found.items()}

    def is_fsdp2(self) -> bool:
        return bool(sharded_among(self._module.modules()))


def _inside_ddp(module: Any) -> Any:
    parallel = sys.modules["torch"].nn.parallel
    inner = dict(module.named_children()).get("_orig_mod", module)
    is_wrapper = isinstance(inner, (parallel.DistributedDataParallel, parallel.DataParallel))
    return _inside_ddp(inner.module) if is_wrapper else module


def uncast(tensor: Any, to_write: bool) -> Any:
    """From a forward pass to a backward one, DDP's mixed precision puts a rounded copy in place."""
    rounded = getattr(tensor, "_mp_param", None)
    if rounded is None or rounded.data_ptr() != tensor.data_ptr():
        return tensor
    if not to_write:
        return tensor._fp_param
    tensor.data = tensor._fp_param  # The next forward pass then rounds what is written.
    return tensor


def reshard(modules: Iterable[Any]) -> None:
    """Has FSDP2 drop its gathered copies, from which it would otherwise go on computing."""
    for module in sharded_among(modules):
        # Its public `reshard` does nothing after a forward pass that has raised, and keeps a gather
        # that is under way for the next pass.
        state = module._get_fsdp_state()
        has_several = hasattr(state, "_fsdp_param_groups")
        for group in state._fsdp_param_groups if has_several else [state._fsdp_param_group]:
            if group is not None:
                group.wait_for_unshard()
                group._to_sharded()


def sharded_among(modules: Iterable[Any]) -> list[Any]:
    """Those that FSDP2's `fully_shard` has been given."""
    classes = _tensors.loaded(
        "torch.distributed.fsdp.FSDPModule", "torch.distributed._composable.fsdp.FSDPModule"
    )
    return [module for module in modules if isinstance(module, classes)]


def own_tensors(module: Any) -> Iterable[tuple[str, Any]]:
    """What one module holds itself, without its children's."""
    for kind in ("_parameters", "_buffers"):
        # A module that is still being made or unpickled may lack these.
        held = vars(module).get(kind) or {}
        yield from ((name, one) for name, one in list(held.items()) if one is not None)


def storage_of(tensor: Any) -> tuple[Any, int] | None:
    """The device and address of a torch tensor's allocation, unless it has none."""
    try:
        held = _dtensor.local(tensor)
        address = held.untyped_storage().data_ptr()
    except (AttributeError, RuntimeError, ValueError):  # It is sparse, lazy or a wrapper.
        return None
    return (held.device, address) if address else None


def _check_are_own(found: dict[str, Any], modules: list[Any]) -> None:
    own = {id(tensor): tensor for module in modules for _, tensor in own_tensors(module)}
    others = {name: tensor for name, tensor in found.items() if id(tensor) not in own}
    storages = set(map(storage_of, own.values())) - {None} if others else set()
    for name, tensor in others.items():
        if storage_of(tensor) not in storages:
            raise InvalidInputError(
                f"the module's `state_dict()` gives only a copy of {name!r}, so a pull would not "
                "reach the model. Pull into a dict of your own, and then call `load_state_dict`"
            )


def note_written(tensors: Iterable[Any]) -> None:
    """Tells torch what an in-place operator would, so that it uses nothing it has worked out from
    the old values."""
    if (torch := sys.modules.get("torch")) is None:
        return
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
    torch.clear_autocast_cache()
    torch.nn.utils.parametrize._cache.clear()
