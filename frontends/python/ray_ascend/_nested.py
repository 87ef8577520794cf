"""Takes the tensors out of a value, and puts them back.

What is left is an *outline*: the same dicts and lists, with `{"$tensor": place}` for each tensor.
Rust writes a value whose tensors travel apart from it in the same way.
"""

from collections.abc import Collection, Mapping
from typing import Any

from ._lending import is_tensor_type

_PLACE = "$tensor"


def are_tensors(items: Collection[Any]) -> bool:
    return all(map(is_tensor_type, set(map(type, items))))


def is_state_dict(value: Any) -> bool:
    is_named = isinstance(value, Mapping) and set(map(type, value)) <= {str}
    return is_named and are_tensors(value.values())


def take_apart(value: Any, tensors: list[Any]) -> Any:
    """Gives the value's outline, and adds its tensors to `tensors`."""
    if is_tensor_type(type(value)):
        tensors.append(value)
        return {_PLACE: len(tensors) - 1}
    if isinstance(value, Mapping):
        return {key: take_apart(item, tensors) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(take_apart(item, tensors) for item in value)
    return value


def put_together(outline: Any, tensors: list[Any]) -> Any:
    if type(outline) is dict:
        if len(outline) == 1 and _PLACE in outline:
            return tensors[outline[_PLACE]]
        return {key: put_together(item, tensors) for key, item in outline.items()}
    if type(outline) in (list, tuple):
        return type(outline)(put_together(item, tensors) for item in outline)
    return outline
