"""Runs a model's `load_weights` on blank tensors, to see what it would write. It writes nothing."""

import math
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import InvalidInputError


class Listed(NamedTuple):
    """One of the trainers' tensors."""

    dtype: Any
    shape: tuple[int, ...]


Checkpoint = dict[str, Listed]
LoadWeights = Callable[[Iterable[tuple[str, Any]]], Any]


class Place(NamedTuple):
    """Some elements of the model's tensor of this name, as `as_strided` takes them."""

    tensor: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass
class Fill:
    """A write that needs no checkpoint, such as of the zeros that pad a vocabulary."""

    place: Place
    operator: Any
    arguments: tuple[Any, ...]

    def apply(self, tensors: dict[str, Any]) -> None:
        name, *geometry = self.place
        self.operator(tensors[name].data.as_strided(*geometry), *self.arguments)


class Rehearsal(TorchDispatchMode):  # type: ignore[misc]
    """While it is entered, no operator writes the model's tensors."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = model
        # For each storage, the model's tensors in it, or the checkpoint's names that it came from.
        self._held = WeakIdKeyDictionary()
        self._origins = WeakIdKeyDictionary()
        self._blanks = WeakIdKeyDictionary()
        self._is_loading = self._has_loaded = False
        # The names that some operator has read, and those whose last element it has.
        self.used: set[str] = set()
        self.used_to_the_end: set[str] = set()
        # For each of the model's tensors, the places that were written and from which names.
        self.written: dict[str, dict[Place, set[str]]] = defaultdict(dict)
        self.fills: list[Fill] = []
        # The tensors that were overwritten before the load began.
        self.wiped: set[str] = set()
        # The parameters that `load_weights` says it has loaded.
        self.reported: set[str] = set()
        self._watch()

    def load(self, load_weights: LoadWeights, checkpoint: Checkpoint) -> None:
        self._watch()
        for tensor in named_tensors(self._model).values():
            # In a layerwise reload, a wrapper would keep the blanks, and rework a layer from them.
            while _is_wrapper(getattr(tensor, "weight_loader", None)):
                tensor.weight_loader = tensor.weight_loader.__wrapped__
        last = "the checkpoint"

        def blanks() -> Iterator[tuple[str, Any]]:
            nonlocal last
            for name, (dtype, shape) in checkpoint.items():
                blank = _blank(dtype, shape)
                self._origins[blank.untyped_storage()] = {name}
                self._blanks[blank.untyped_storage()] = name
                last = f"{name!r} of the shape {list(shape)}"
                yield name, blank
            last = "the checkpoint"

        self._is_loading = True
        try:
            with torch.no_grad():
                self.reported = set(load_weights(blanks()) or ())
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"[:400]
            raise InvalidInputError(
                f"vLLM's model does not take {last} ({cause}). Use one model on both sides, with "
                "the names of its checkpoint"
            ) from error
        finally:
            self._is_loading, self._has_loaded = False, True

    def __torch_dispatch__(self, call: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        named = named or {}
        # The tensors of vLLM's planner are of a type that writes nothing itself.
        if types or call.is_view:
            return call(*given, **named)
        tensors = list(filter(_is_dense, tree_leaves((given, named))))
        storages = list(map(_storage, tensors))
        last_parts = (one for one in tensors if _storage(one) in self._blanks and _ends(one))
        self.used_to_the_end.update(self._blanks[_storage(one)] for one in last_parts)
        origins = set[str]().union(*(self._origins.get(storage, ()) for storage in storages))
        self.used |= origins
        target = named.get("out", given[0]) if call._schema.is_mutable else None
        place = self._place_of(target) if _is_dense(target) else None
        if place is not None:
            is_constant = not origins and sum(one in self._held for one in storages) == 1
            self._note(place, origins, Fill(place, call, given[1:]) if is_constant else None)
            return target
        result = target if origins and _is_dense(target) else call(*given, **named)
        for one in filter(_is_dense, tree_leaves(result) if origins else ()):
            self._origins[_storage(one)] = origins
        return result

    def _note(self, place: Place, origins: set[str], fill: Fill | None) -> None:
        if self._is_loading:
            self.written[place.tensor].setdefault(place, set()).update(origins)
            self.fills += [] if fill is None else [fill]
        elif not self._has_loaded:
            self.wiped.add(place.tensor)

    def _watch(self) -> None:
        tensors = {name: one for name, one in named_tensors(self._model).items() if _is_dense(one)}
        self._held.update((_storage(one), {}) for one in tensors.values())
        for name, tensor in tensors.items():
            self._held[_storage(tensor)][name] = tensor.storage_offset() * tensor.element_size()

    def _place_of(self, view: Any) -> Place | None:
        if (starts := self._held.get(_storage(view))) is None:
            return None
        first = view.storage_offset() * view.element_size()
        name = min(starts, key=lambda one: (starts[one] > first, abs(first - starts[one])))
        return Place(name, tuple(view.shape), view.stride(), view.storage_offset())


def named_tensors(model: Any) -> dict[str, Any]:
    """Each parameter and buffer, under its first name."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _blank(dtype: Any, shape: tuple[int, ...]) -> Any:
    """Zeros that take no memory until they are written."""
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=dtype).view(shape)


def _ends(view: Any) -> bool:
    """Whether it has the last element of its storage."""
    reach = sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    return bool(
        (view.storage_offset() + reach + 1) * view.element_size() == _storage(view).nbytes()
    )


def _is_wrapper(loader: Any) -> bool:
    return getattr(loader, "__name__", None) == "online_process_loader"


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def _storage(tensor: Any) -> Any:
    return tensor.untyped_storage()
