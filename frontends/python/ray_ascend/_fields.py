"""The fields of any object, which are its items and its attributes, and the paths to them.

They are read and written where they are kept, past any method that a subclass overrides.
"""

import contextlib
import functools
import sys
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable, Iterator
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
    NoneType,
)
from typing import Any, TypeVar

T = TypeVar("T")

SCALARS = frozenset({NoneType, bool, int, float, complex, str, bytes})
CODE = (type, FunctionType, BuiltinFunctionType, ModuleType)

_MUTABLE_CONTAINERS = (OrderedDict, dict, list, deque, set)
_CONTAINERS = (*_MUTABLE_CONTAINERS, tuple, frozenset, MappingProxyType)


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Caches an answer about a class. mypy doubts that `lru_cache` itself can hash one."""
    return functools.lru_cache(function)


def items(value: Any) -> dict[Any, Any]:
    """By key, or by position."""
    base: Any = _container_base(type(value))
    if base is not None:
        return dict(
            base.items(value) if hasattr(base, "items") else enumerate(base.__iter__(value))
        )
    numpy = sys.modules.get("numpy")
    if numpy is not None and type(value) is numpy.ndarray and value.dtype == object:
        return dict(enumerate(value.flat))
    return {}


def attributes(value: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if type(value).__dictoffset__:
        own = object.__getattribute__(value, "__dict__")
        # A dict that offers its keys as attributes may be its own `__dict__`.
        found = {"__dict__": value} if own is value else dict(own)
    for name in _slots(type(value)):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    return found


def overwrite(value: Any, fields: tuple[dict[Any, Any], dict[str, Any]]) -> None:
    """Leaves `value` with just these items and attributes. A tuple keeps its items."""
    new_items, new_attributes = fields
    if type(value).__dictoffset__:
        object.__getattribute__(value, "__dict__").clear()
    for name in _slots(type(value)):
        with contextlib.suppress(AttributeError):
            object.__delattr__(value, name)
    base: Any = _container_base(type(value))
    if base in _MUTABLE_CONTAINERS:
        base.clear(value)
        if issubclass(base, dict):
            for key, item in new_items.items():
                base.__setitem__(value, key, item)
        else:
            (base.update if base is set else base.extend)(value, new_items.values())
    for name, attribute in new_attributes.items():
        if name == "__dict__" or name in _slots(type(value)):
            object.__setattr__(value, name, attribute)
        else:
            object.__getattribute__(value, "__dict__")[name] = attribute


@per_class
def native_base(kind: type) -> Any:
    """The class that lays out the memory of `kind`'s instances, such as `dict` or `object`."""
    return next(
        base for base in kind.__mro__ if type(vars(base).get("__new__")) is BuiltinFunctionType
    )


def item_path(path: str, owner: Any, key: Any) -> str:
    names = getattr(type(owner), "_fields", ()) if isinstance(owner, tuple) else ()
    return f"{path}.{names[key]}" if names and key < len(names) else f"{path}[{key!r}]"


def attribute_path(path: str, owner: Any, name: str) -> str:
    """Leaves out the attribute in which a UserDict or a TensorDict keeps its entries."""
    is_implied = name == "_tensordict" or (name == "data" and isinstance(owner, UserDict))
    return path if is_implied else f"{path}.{name}"


def paths(value: Any, root: str) -> dict[int, str]:
    """The shortest path to each object inside `value`, by its id. It is slow, and for errors."""
    found = {id(value): root}
    for owner, _ in walk(value):
        path = found[id(owner)]
        for key, item in items(owner).items():
            found.setdefault(id(item), item_path(path, owner, key))
        for name, attribute in attributes(owner).items():
            found.setdefault(id(attribute), attribute_path(path, owner, name))
    return found


def walk(value: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Gives each object once, with the objects in its fields. It passes over scalars and code."""
    seen, queue = {id(value)}, [value]
    for owner in queue:
        inside = [
            field
            for field in (*items(owner).values(), *attributes(owner).values())
            if type(field) not in SCALARS and not issubclass(type(field), CODE)
        ]
        yield owner, inside
        for field in inside:
            if id(field) not in seen:
                seen.add(id(field))
                queue.append(field)


@per_class
def _container_base(kind: type) -> type | None:
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


@per_class
def _slots(kind: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in kind.__mro__
        if "__slots__" in vars(base) or base is defaultdict
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    )
