"""Takes the tensors out of a value, and puts them back.

What is left is an *outline*: the same containers, with `{"$tensor": place}` for each tensor.
Rust writes a value whose tensors travel apart from it in the same way.
"""

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ._lending import is_tensor_type
from .errors import InvalidInputError

_PLACE = "$tensor"


def are_tensors(items: Collection[Any]) -> bool:
    return all(map(is_tensor_type, set(map(type, items))))


def is_state_dict(value: Any) -> bool:
    is_named = isinstance(value, Mapping) and set(map(type, value)) <= {str}
    return is_named and are_tensors(value.values())


def take_apart(value: Any, tensors: list[Any]) -> Any:
    """Gives the value's outline, and adds its tensors to `tensors`."""
    if not is_tensor_type(type(value)):
        return _rebuild(value, lambda item: take_apart(item, tensors))
    tensors.append(value)
    return {_PLACE: len(tensors) - 1}


def put_together(outline: Any, tensors: list[Any]) -> Any:
    if _is_place(outline):
        return tensors[outline[_PLACE]]
    return _rebuild(outline, lambda item: put_together(item, tensors))


def at_places(outline: Any, value: Any) -> list[Any]:
    """What `value` has where `outline` has its tensors, in their order."""
    if _is_place(outline):
        return [value]
    wanted, given = _items(outline), _items(value)
    if missing := [key for key in wanted if key not in given]:
        raise InvalidInputError(f"`into` lacks {missing[0]!r}. Give the same form as was put")
    return [one for key, item in wanted.items() for one in at_places(item, given[key])]


def as_dicts_and_lists(value: Any) -> Any:
    """The value with only the containers that msgpack has."""
    items = {key: as_dicts_and_lists(item) for key, item in _items(value).items()}
    if isinstance(value, list | tuple):
        return list(items.values())
    return items if isinstance(value, Mapping) or dataclasses.is_dataclass(type(value)) else value


def _is_place(outline: Any) -> bool:
    return type(outline) is dict and len(outline) == 1 and _PLACE in outline


def _items(value: Any) -> Mapping[Any, Any]:
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}


def _rebuild(value: Any, change: Callable[[Any], Any]) -> Any:
    """A container like `value` of its changed items. Anything else is given back."""
    items = {key: change(item) for key, item in _items(value).items()}
    if dataclasses.is_dataclass(type(value)):
        value = copy.copy(value)
        for name, item in items.items():
            object.__setattr__(value, name, item)  # It may be frozen.
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(items.values())
    if isinstance(value, list):
        return list(items.values())
    return items if isinstance(value, Mapping) else value
