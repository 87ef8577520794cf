"""Follows the tensors of a dict to wherever their model moves them.

A `state_dict()` only shares its model's memory, and does not say whose that is. So when a dict is
given, this looks for the modules that hold the same memory, and from then on asks those.
"""

import gc
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from . import _dtensor, _fsdp1, _model, _tensors
from .errors import InvalidInputError

_ADVICE = "Give `Weights` the module itself, or make a new one after each such change"


@dataclass(frozen=True)
class _Owner:
    """A module's attribute, or a parameter that belongs to no module."""

    holder: weakref.ref[Any]
    attribute: str | None

    def tensor(self) -> Any:
        holder = self.holder()
        if holder is None or self.attribute is None:
            return holder
        return holder._parameters.get(self.attribute, holder._buffers.get(self.attribute))


@dataclass
class _Followed:
    owners: list[_Owner]
    # Otherwise it is a slice or another view of theirs, which can't be found again once they move.
    is_whole: bool


class DictTensors(_model.Source):
    """Named tensors, each replaced by its model's own if it came from a model."""

    def __init__(self, given: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        self.given = dict(given)
        self._callers_dict = given if isinstance(given, dict) else {}
        self._tensors = dict(self.given)
        self._followed: dict[str, _Followed] = {}
        self._sharded: weakref.WeakSet[Any] = weakref.WeakSet()
        self._fsdp1: weakref.WeakSet[Any] = weakref.WeakSet()
        storages = {name: _storage_of(tensor) for name, tensor in self._tensors.items()}
        if wanted := set(storages.values()) - {None}:
            self._find_owners(storages, wanted)

    def current(self, *, to_write: bool) -> dict[str, Any]:
        for name, tensor in self.given.items():
            if self._callers_dict.get(name, tensor) is not tensor:
                raise InvalidInputError(f"{name!r} has been replaced in the dict. {_ADVICE}")
        if to_write and self.is_frozen:
            raise InvalidInputError(_fsdp1.PULL_REFUSAL)
        _model.reshard(self._sharded)
        for name, followed in self._followed.items():
            live = _follow(name, self._tensors[name], followed)
            self._tensors[name] = _model.uncast(live, to_write)
        _check_no_flat_shards(self._tensors, self._fsdp1)
        return self._tensors

    def is_fsdp2(self) -> bool:
        return bool(self._sharded)

    def holder(self, name: str) -> Any:
        """A module that holds this tensor, if any does."""
        followed = self._followed.get(name)
        return followed and followed.owners[0].holder()

    def _find_owners(self, storages: dict[str, Any], wanted: set[Any]) -> None:
        torch = sys.modules["torch"]
        found = instances((torch.nn.Module, torch.nn.Parameter))
        modules = [one for one in found if isinstance(one, torch.nn.Module)]
        sharded = _model.sharded_among(modules)
        parameters = [one for one in found if isinstance(one, torch.nn.Parameter)]
        owners = _owners(modules, parameters, wanted)
        if sharded and not wanted <= owners.keys():
            # After a forward pass, FSDP2's modules hold gathered copies in place of their shards.
            _model.reshard(sharded)
            owners = _owners(modules, parameters, wanted)
        holders = {id(owner.holder()) for some in owners.values() for owner in some}
        for module in sharded:
            if not holders.isdisjoint(map(id, module.modules())):
                self._sharded.add(module)

        for name, storage in storages.items():
            tensor, sharers = self._tensors[name], owners.get(storage, [])
            same = [owner for owner in sharers if _is_same_view(owner.tensor(), tensor)]
            if sharers:
                self._followed[name] = _Followed(same or sharers, is_whole=bool(same))

        self._fsdp1.update(wrappers := _fsdp1.among(modules))
        of_no_module = (one for name, one in self.given.items() if name not in self._followed)
        self.is_frozen = _fsdp1.has_copies(of_no_module, wrappers)


def _check_no_flat_shards(tensors: dict[str, Any], wrappers: Iterable[Any]) -> None:
    """They would pass for replicas, since all ranks' have the same name and size."""
    shards = set(map(_model.storage_of, _fsdp1.flat_shards(wrappers))) - {None}
    for name, tensor in tensors.items() if shards else ():
        if _storage_of(tensor) in shards:
            raise InvalidInputError(
                f"{name!r} is this rank's flat shard of FSDP1. Give `Weights` the module itself"
            )


def _owners(modules: list[Any], parameters: list[Any], wanted: set[Any]) -> dict[Any, list[_Owner]]:
    """Who holds each of the wanted storages."""
    owners, in_modules = dict[Any, list[_Owner]](), set()
    for module in modules:
        for attribute, tensor in _model.own_tensors(module):
            in_modules.add(id(tensor))
            if (storage := _model.storage_of(tensor)) in wanted:
                owners.setdefault(storage, []).append(_Owner(weakref.ref(module), attribute))
    for parameter in parameters:
        if id(parameter) not in in_modules and (storage := _model.storage_of(parameter)) in wanted:
            owners.setdefault(storage, [_Owner(weakref.ref(parameter), None)])
    return owners


def _follow(name: str, last: Any, followed: _Followed) -> Any:
    # Once a model is gone, its tensors are just the caller's.
    live = [tensor for owner in followed.owners if (tensor := owner.tensor()) is not None]
    if not followed.is_whole:
        if any(_model.storage_of(tensor) != _storage_of(last) for tensor in live):
            raise InvalidInputError(f"{name!r} is a view of a parameter that has moved. {_ADVICE}")
        return last
    if not all(other is live[0] or _is_same_view(other, live[0]) for other in live[1:]):
        raise InvalidInputError(f"{name!r} was shared by parameters that have parted. {_ADVICE}")
    return live[0] if live else last


def _storage_of(tensor: Any) -> tuple[Any, int] | None:
    """Also for numpy's view of a torch tensor."""
    torch = sys.modules.get("torch")
    while torch is not None and tensor is not None and not isinstance(tensor, torch.Tensor):
        tensor = getattr(tensor, "base", None)
    return None if torch is None or tensor is None else _model.storage_of(tensor)


def _is_same_view(own: Any, given: Any) -> bool:
    if not _tensors.is_torch(given):
        return False
    # A DTensor's shard, given as a plain tensor, is published as that.
    if _dtensor.is_dtensor(own) != _dtensor.is_dtensor(given):
        return False
    one, other = (
        (held.device, held.data_ptr(), held.dtype, held.shape, held.stride())
        for held in map(_dtensor.local, (own, given))
    )
    return one == other


def instances(classes: tuple[type, ...]) -> list[Any]:
    objects = gc.get_objects()
    # After `gc.freeze()`, which vLLM calls, that list lacks all that was made before.
    if gc.get_freeze_count() and not any(one is classes[0] for one in objects):
        objects = list(_reachable(objects))
    # Not `isinstance`, which would ask proxies and lazy modules for their `__class__`.
    kinds = {id(kind) for kind in _subclasses(classes)}
    return [one for one in objects if id(type(one)) in kinds]


def _subclasses(classes: Iterable[type]) -> Iterator[type]:
    for kind in classes:
        yield kind
        yield from _subclasses(type.__subclasses__(kind))


def _reachable(roots: list[Any]) -> Iterable[Any]:
    layer = [*roots, sys.modules]
    for innermost in sys._current_frames().values():
        frame: Any = innermost
        while frame is not None:
            layer += frame.f_locals.values()
            frame = frame.f_back
    seen: dict[int, Any] = {}
    while layer:
        new = {id(one): one for one in filter(gc.is_tracked, layer) if id(one) not in seen}
        seen.update(new)
        layer = gc.get_referents(*new.values())
    return seen.values()
