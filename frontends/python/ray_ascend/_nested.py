"""A value as dicts and lists with `{"$tensor": place}` for each tensor, which is how Rust has it.

Handles that the first release pickled hold the same marks, also inside tuples and dataclasses.
"""

import copy
import dataclasses
import enum
from collections import UserList, deque
from collections.abc import Mapping, Set
from types import NoneType, SimpleNamespace
from typing import Any, NoReturn

from . import _fields, _ragged, _tensordict, _tensors
from .errors import InvalidInputError

_PLACE = "$tensor"
_MSGPACK_SCALARS = (NoneType, bool, int, float, str, bytes)


def mark(place: int) -> dict[str, int]:
    return {_PLACE: place}


def is_mark(value: Any) -> bool:
    return type(value) is dict and len(value) == 1 and _PLACE in value


def take_apart(value: Any, root: str) -> tuple[Any, list[Any], list[str]]:
    """Gives the value as msgpack can write it, its tensors, and their paths from `root`."""
    tensors: list[Any] = []
    paths: list[str] = []
    enclosing: set[int] = set()

    def convert(part: Any, path: str) -> Any:
        if type(part) in _MSGPACK_SCALARS:
            return part
        if _tensors.is_ragged(part):
            _refuse(path, "it is ragged, and has no name", "Give it as an entry of a dict")
        if _tensors.is_tensor(part):
            tensors.append(part)
            paths.append(path)
            return mark(len(tensors) - 1)
        if id(part) in enclosing:
            _refuse(path, "it contains itself")
        enclosing.add(id(part))
        plain = _as_plain(part, path)
        if is_mark(plain):
            _refuse(path, f"its only key is {_PLACE!r}, which marks a tensor", "Rename the key")
        if type(plain) is dict:
            plain = {
                convert_key(key, path): convert(item, f"{path}[{key!r}]")
                for key, item in _ragged.as_parts(plain).items()
            }
        elif type(plain) is list:
            if not set(map(type, plain)).issubset(_MSGPACK_SCALARS):
                plain = [convert(item, f"{path}[{index}]") for index, item in enumerate(plain)]
        else:
            plain = convert(plain, path)
        enclosing.remove(id(part))
        return plain

    def convert_key(key: Any, path: str) -> Any:
        plain = convert(key, f"a key of {path}")
        if type(plain) not in _MSGPACK_SCALARS:
            _refuse(path, f"it has a {type(key).__name__} as a key", "Use strings or numbers")
        return plain

    return convert(value, root), tensors, paths


def put_together(marked: Any, tensors: list[Any]) -> Any:
    # Each tensor is marked once, so a further mark is a map that only looks like one.
    unplaced = dict(enumerate(tensors))

    def convert(part: Any, path: str) -> Any:
        if is_mark(part) and type(place := part[_PLACE]) is int:
            if place not in unplaced:
                raise InvalidInputError(
                    f"{path}, or an earlier map like it, has {_PLACE!r} as its only key, which "
                    "marks a tensor. Rename that key where the value is made"
                )
            return unplaced.pop(place)
        if dataclasses.is_dataclass(type(part)):
            value = copy.copy(part)
            for field in dataclasses.fields(value):
                item = convert(getattr(part, field.name), f"{path}.{field.name}")
                object.__setattr__(value, field.name, item)  # It may be frozen.
            return value
        if isinstance(part, dict):
            return {key: convert(item, f"{path}[{key!r}]") for key, item in part.items()}
        if isinstance(part, list | tuple):
            items = [
                item if type(item) in _MSGPACK_SCALARS else convert(item, f"{path}[{index}]")
                for index, item in enumerate(part)
            ]
            return items if isinstance(part, list) else getattr(part, "_make", tuple)(items)
        return part

    return convert(marked, "the value")


def _as_plain(value: Any, path: str) -> Any:
    """One step towards msgpack's types. What the result holds may need more."""
    if type(value) in (dict, list):
        return value
    if _tensordict.is_collection(value):
        return _tensordict.as_plain(value)
    if dataclasses.is_dataclass(type(value)):
        declared = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        # Python itself sets such attributes as `__orig_class__`.
        added = {key: one for key, one in _fields.attributes(value).items() if key[:2] != "__"}
        return {**declared, **added, **declared}
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if isinstance(value, list | tuple | deque | UserList | Set | range):
        return list(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, bytearray):
        return bytes(value)
    is_numpy = isinstance(value, _tensors.loaded("numpy.ndarray", "numpy.generic"))
    if is_numpy and value.dtype.kind in "biufOSUT" and value.dtype.char != "g":
        return value.tolist()
    _refuse(path, f"it is a {type(value).__name__}")


def _refuse(
    path: str, problem: str, fix: str = "Give tensors, numbers and strings in dicts and lists"
) -> NoReturn:
    raise InvalidInputError(f"Rust cannot be given {path}: {problem}. {fix}")
