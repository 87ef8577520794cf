"""An *outline* is a snapshot of all of a value but its tensors' elements, which the store holds.

It is a pickle in which each tensor is a call of `_tensor` with its place in the stored object. A
ragged tensor is a call that joins its parts.

Handles hold outlines, so what their pickles name must keep its name and its module.
"""

import copyreg
import dataclasses
import io
import pickle
import sys
from collections import OrderedDict
from collections.abc import Sequence
from types import FunctionType, MappingProxyType
from typing import Any

from . import _fields, _ragged, _tensordict, _tensors
from ._lending import obstacle_to_lending
from .errors import Error, InvalidInputError

_PROTOCOL = 5
_STANDARD_MODULES = ("builtins", "collections")
_PICKLING_HOOKS = frozenset({"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"})


@dataclasses.dataclass(frozen=True)
class Outline:
    pickled: bytes
    # Classes, functions and references to remote objects. Whatever pickles the handle pickles
    # these, so Ray still ships a class of `__main__`, and still counts its refs.
    kept: tuple[Any, ...]

    @classmethod
    def of(
        cls,
        value: Any,
        tensors: list[Any],
        whole: Any = None,
        ragged: dict[int, dict[str, int]] | None = None,
    ) -> "Outline":
        """Adds the value's tensors to `tensors`, unless they are there already. For each ragged
        one's id, `ragged` gets the places of its parts, by the endings of their names.

        An error's path starts at `whole`, if the value is only a part of what is put.
        """
        file = io.BytesIO()
        pickler = _Pickler(file, tensors, {} if ragged is None else ragged)
        try:
            # The second list fills while the value is pickled.
            pickler.dump((value, pickler.parameters))
        except Exception as error:
            paths = _fields.paths(value if whole is None else whole, "value")
            path = paths.get(id(pickler.current), "a part of the value")
            raise InvalidInputError(
                f"cannot take a snapshot of {path}, a {type(pickler.current).__name__}: {error}. "
                "Leave it out, or give something that can be pickled"
            ) from error
        return cls(file.getvalue(), tuple(pickler.kept))

    def build(self, tensors: Sequence[Any]) -> tuple[Any, dict[int, Any]]:
        """Gives a new value, and the tensors that went into it by their places."""
        used: dict[int, Any] = {}

        def tensor(place: int, subclass: type | None = None) -> Any:
            used[place] = tensors[place] if subclass is None else _view(tensors[place], subclass)
            return used[place]

        unpickler = _Unpickler(io.BytesIO(self.pickled))
        unpickler.stand_ins = {"_tensor": tensor, "_kept": self.kept.__getitem__}
        try:
            value, parameters = unpickler.load()
        except Error:
            raise
        except Exception as error:
            raise InvalidInputError(
                f"the value cannot be unpickled here: {error!r}. Its classes must be the sender's, "
                "and must take the tensors that `library` and `device` ask for"
            ) from error
        for parameter, requires_grad, attributes in parameters:
            if type(parameter) is sys.modules["torch"].Tensor:
                parameter.__class__ = sys.modules["torch"].nn.Parameter
            if not _tensors.is_numpy(parameter):
                vars(parameter.requires_grad_(requires_grad)).update(attributes)
        return value, used


def _tensor(place: int, subclass: type | None = None) -> Any:
    raise NotImplementedError("`Outline.build` stands in for it")


def _kept(index: int) -> Any:
    raise NotImplementedError("`Outline.build` stands in for it")


class _Unpickler(pickle.Unpickler):
    stand_ins: dict[str, Any]

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in self.stand_ins:
            return self.stand_ins[name]
        return super().find_class(module, name)


class _Pickler(pickle.Pickler):
    def __init__(
        self, file: io.BytesIO, tensors: list[Any], ragged: dict[int, dict[str, int]]
    ) -> None:
        super().__init__(file, _PROTOCOL)
        self.kept: list[Any] = []
        # Only a module's parameters stay Parameters. Each has `requires_grad` and attributes.
        self.parameters: list[tuple[Any, bool, dict[str, Any]]] = []
        self.current: Any = None  # To blame for a failure.
        self._tensors, self._ragged = tensors, ragged
        # torch can add two jagged tensors only if they have the very same offsets.
        self._shared_offsets: dict[str, Any] = {}
        self._places = {id(tensor): place for place, tensor in enumerate(tensors)}
        self._modules = _tensors.loaded("torch.nn.Module")
        self._references = _tensors.loaded(
            "ray_ascend.Handle", "ray.ObjectRef", "ray.actor.ActorHandle"
        )
        self._torch_tensor = _tensors.loaded("torch.Tensor")

    def reducer_override(self, value: Any) -> Any:
        """Pickle calls it for each object but plain scalars, dicts, lists, tuples and sets."""
        kind = type(value)
        if kind in self._torch_tensor and not vars(value) and not value.is_nested:
            return _tensor, (self._place(value),)
        if value is _tensor or value is _kept:
            return NotImplemented
        self.current = value
        if issubclass(kind, (type, FunctionType, *self._references)):
            if kind is FunctionType:
                _check_captures_nothing(value)
            self.kept.append(value)
            return _kept, (len(self.kept) - 1,)
        if _tensors.is_ragged(value):
            return self._reduce_ragged(value)
        if _tensors.is_tensor(value) or _tensors.is_numpy(value):
            return self._reduce_array(value)
        if issubclass(kind, self._modules):
            own = value.parameters(recurse=False)
            self.parameters += [(one, one.requires_grad, vars(one)) for one in own]
        if kind is MappingProxyType:
            return _read_only, (dict(value),)
        if _is_taken_by_fields(kind):
            base, items = _fields.native_base(kind), _fields.items(value)
            immutable = [tuple(items.values())] if base in (tuple, frozenset) else []
            fields = {} if immutable else items, _fields.attributes(value)
            return base.__new__, (kind, *immutable), fields, None, None, _fields.overwrite
        return _tensordict.reduce(value) or NotImplemented

    def _reduce_ragged(self, nested: Any) -> Any:
        parts = _ragged.parts_of(nested)
        self._ragged[id(nested)] = {ending: self._place(one) for ending, one in parts.items()}
        if _ragged.SHAPES in parts:
            return _ragged.strided, tuple(parts.values())
        axis = _ragged.axis_of(nested)
        offsets = self._shared_offsets.setdefault(str(nested.shape[axis]), parts[_ragged.OFFSETS])
        return _ragged.jagged, (parts[_ragged.VALUES], offsets, axis)

    def _reduce_array(self, value: Any) -> Any:
        kind, is_stored = type(value), _tensors.is_tensor(value)
        if _tensors.has_extras(value):
            if not _tensors.is_numpy(value) and obstacle_to_lending(value):
                return _tensor, (self._place(value),)  # The store's refusal gives the best reason.
            plain = None if is_stored else sys.modules["numpy"].asarray(value)
            call = (_tensor, (self._place(value), kind)) if is_stored else (_view, (plain, kind))
            return *call, _fields.attributes(value), None, None, _set_attributes
        return (_tensor, (self._place(value),)) if is_stored else NotImplemented

    def _place(self, tensor: Any) -> int:
        place = self._places.setdefault(id(tensor), len(self._tensors))
        if place == len(self._tensors):
            self._tensors.append(tensor)
        return place


def _view(tensor: Any, subclass: type) -> Any:
    """A tensor that was asked for in the other library stays plain."""
    if subclass is type(tensor) or not issubclass(subclass, type(tensor)):
        return tensor
    return tensor.view(subclass) if _tensors.is_numpy(tensor) else tensor.as_subclass(subclass)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    if hasattr(tensor, "__dict__") or _tensors.has_extras(tensor):
        _fields.overwrite(tensor, ({}, attributes))


def _read_only(entries: dict[Any, Any]) -> Any:
    return MappingProxyType(entries)


@_fields.per_class
def _is_taken_by_fields(kind: type) -> bool:
    """Whether to copy an instance's items and attributes, since pickle would get it wrong."""
    if issubclass(kind, _tensors.loaded("transformers.tokenization_utils_base.BatchEncoding")):
        return True  # Its own pickle lacks `n_sequences`.
    base = _fields.native_base(kind)
    own = [vars(one) for one in kind.__mro__ if one.__module__ not in _STANDARD_MODULES]
    if kind in copyreg.dispatch_table or not all(map(_PICKLING_HOOKS.isdisjoint, own)):
        return False
    if base is object:  # Pickle would call `__getattr__` before the instance has its attributes.
        return any("__getattr__" in members for members in own)
    # Pickle would give a subclass's constructor the base's arguments, and may drop its attributes.
    is_container = issubclass(base, (dict, list, tuple, set, frozenset))
    return is_container and base.__module__ in _STANDARD_MODULES and kind not in (base, OrderedDict)


def _check_captures_nothing(function: FunctionType) -> None:
    """A function is kept and not copied, so what it has captured could change after the put."""
    if "<" not in function.__qualname__:  # It is no lambda or local function.
        return
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    captured += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    constants = (*_fields.SCALARS, *_fields.CODE, *_tensors.loaded("torch.dtype", "torch.device"))
    for one in captured:
        if isinstance(one, tuple):
            captured += one
        elif not isinstance(one, constants):
            raise TypeError(
                f"it has captured a {type(one).__name__}, which `functools.partial` could hold"
            )
