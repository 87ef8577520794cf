"""Names a value's tensors by their paths, such as `batch.tokens` and `images[3].pixels`.

Rust and C find a batch's columns by these names, and `rows` which sample a tensor belongs to.
"""

import re
from collections import UserDict, deque
from collections.abc import Iterable
from typing import Any

from . import _fields, _tensordict, _tensors

_FIRST_INDEX = re.compile(r"\[(\d+)\]")


def names(value: Any, tensors: list[Any], ragged: dict[int, dict[str, int]]) -> list[str]:
    """`ragged` is as `Outline.of` fills it. A tensor with no path of its own goes by its place."""
    # For each tensor that is still looked for, the places of its parts.
    unnamed = {id(tensor): {"": place} for place, tensor in enumerate(tensors)}
    for parts in ragged.values():
        for place in parts.values():
            unnamed.pop(id(tensors[place]), None)
    unnamed |= ragged
    found: dict[str, int] = {}

    def name(parts: dict[str, int], path: str) -> None:
        while not path or any(path + ending in found for ending in ("", *parts)):
            path += f"${min(parts.values())}" if path else str(min(parts.values()))
        found.update({path + ending: place for ending, place in parts.items()})

    # It keeps what it has seen, so that no id is used twice.
    seen, queue = {id(value): value}, deque([(value, "")])
    while queue and unnamed:
        part, path = queue.popleft()
        if id(part) in unnamed:
            name(unnamed.pop(id(part)), path)
        for step, field in _steps(part):
            if type(field) not in _fields.SCALARS and id(field) not in seen:
                seen[id(field)] = field
                queue.append((field, path + step if path else step.removeprefix(".")))
    for parts in unnamed.values():
        name(parts, "")
    return sorted(found, key=found.__getitem__)


def sample_of(name: str) -> int | None:
    """The item of a list, or of a column of objects, in which the tensor of this name lies."""
    index = _FIRST_INDEX.search(name)
    return int(index[1]) if index else None


def samples_in(value: Any) -> list[Any] | None:
    """The items of what may hold one object for each sample."""
    if _tensordict.is_stack(value):
        return list(value.tensordicts) if value.stack_dim == 0 else None
    if _tensors.is_numpy(value) and not _tensors.is_tensor(value) and value.ndim:
        return list(value)
    return value if isinstance(value, list) else None


def _steps(value: Any) -> Iterable[tuple[str, Any]]:
    if issubclass(type(value), _fields.CODE) or _tensors.is_tensor(value):
        return ()
    if (samples := samples_in(value)) is not None:
        return ((f"[{index}]", item) for index, item in enumerate(samples))
    if _tensordict.is_tensordict(value):
        return ((f".{key}", item) for key, item in value.items())
    implied = "data" if isinstance(value, UserDict) else "_tensordict"
    items = ((_step(key), item) for key, item in _fields.items(value).items())
    attributes = _fields.attributes(value).items()
    return (*items, *(("" if key == implied else f".{key}", item) for key, item in attributes))


def _step(key: Any) -> str:
    # Only a list's items have brackets.
    return f".{key}".replace("[", "(").replace("]", ")") if type(key) in (str, int) else ".?"
