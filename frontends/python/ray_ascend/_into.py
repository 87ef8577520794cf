"""Makes a caller's value equal to a stored one, and keeps the caller's tensors and containers.

The two are compared first, and nothing is written unless all of it can be. Then the tensors are
filled, and each container on the way to one gets the stored value's other fields.
"""

import contextlib
import pickle
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from . import _fields, _targets, _tensordict, _tensors, _transfer
from .errors import InvalidInputError

# Any other native class has state that its items and attributes don't show.
_OPEN_BASES = (object, SimpleNamespace, dict, OrderedDict, defaultdict, list, deque)
_ALIKE = ({dict, OrderedDict}, {list, tuple})


def fill(handle: str, build: Callable[[list[Any]], tuple[Any, dict[int, Any]]], into: Any) -> None:
    """`build` is like `Outline.build`."""
    names, previews = _transfer.preview(handle)
    stored, used = build(previews)
    plan = _Plan(stored, used, into)
    matched = plan.match(stored, into, "into")
    if matched is not into:
        _check_same_tuple(matched, into)
    for place in used.keys() - set(plan.places):
        # It lies inside a native object, which `into` takes whole. A preview on meta is empty.
        if getattr(used[place], "is_meta", False):
            _refuse("the value has a tensor inside a native object, where `into` cannot hold it")
    if plan.targets:
        _transfer.fetch_into(handle, [names[i] for i in plan.places], plan.targets, plan.paths)
    for container, fields in plan.changes:
        _fields.overwrite(container, fields)
    for container, _ in plan.changes:
        _tensordict.follow_device(container)


class _Plan:
    """What to write. In its methods, `new` is a part of the stored value, and `old` of `into`."""

    def __init__(self, stored: Any, used: dict[int, Any], into: Any) -> None:
        self.places: list[int] = []
        self.targets: list[Any] = []
        self.paths: list[str] = []
        self.changes: list[tuple[Any, tuple[dict[Any, Any], dict[str, Any]]]] = []
        self._place_of = {id(tensor): place for place, tensor in used.items()}
        self._new_holders, self._into = _holders(stored), into
        self._sources: dict[int, tuple[Any, str]] = {}  # For each `old`, its `new` and its path.

    def match(self, new: Any, old: Any, path: str) -> Any:
        """Gives what must stand in the place of `old`: itself, unless it is a tuple."""
        if id(old) in self._sources and self._sources[id(old)][0] is new:
            return old
        if _tensors.is_tensor(new):
            self._match_tensor(new, old, path)
            if not _tensors.has_extras(new):
                self._sources[id(old)] = new, path
                return old
        else:
            _check_form(new, old, path)
        if id(old) in self._sources:
            _refuse(f"{path} and {self._sources[id(old)][1]} are one object, but two were put")
        if not isinstance(old, tuple):
            self._sources[id(old)] = new, path

        old_items = _fields.items(old)
        items = self._match_all(_fields.items(new), old_items, old, path, _fields.item_path)
        attributes = self._match_all(
            _fields.attributes(new), _fields.attributes(old), old, path, _fields.attribute_path
        )
        if isinstance(old, tuple) and list(map(id, items.values())) != list(map(id, old)):
            if old is self._into:  # It cannot be replaced, so `fill` compares the two.
                self.changes.append((old, ({}, attributes)))
            old = _fields.native_base(type(old)).__new__(type(old), tuple(items.values()))
        # A plain dict has no room for an OrderedDict's attributes.
        self.changes.append((old, (items, attributes if type(old) is type(new) else {})))
        return old

    def _match_tensor(self, new: Any, old: Any, path: str) -> None:
        if _tensors.is_ragged(new):
            raise InvalidInputError(f"{path} is ragged, so it cannot be filled. Leave `into` out")
        if id(new) not in self._place_of:
            _refuse(f"{path} is computed when its owner is unpickled, so it cannot be filled")
        is_wrong_class = _tensors.has_extras(new) and type(old) is not type(new)
        if is_wrong_class or not _tensors.is_tensor(old):
            _refuse(f"{path} is a {type(old).__name__}, but a {type(new).__name__} was put")
        _targets.check_layout(new, old, path)
        self.places.append(self._place_of[id(new)])
        self.targets.append(old)
        self.paths.append(path)

    def _match_all(
        self,
        new: dict[Any, Any],
        old: dict[Any, Any],
        owner: Any,
        path: str,
        path_to: Callable[[str, Any, Any], str],
    ) -> dict[Any, Any]:
        matched = dict(new)
        for key, field in new.items():
            if id(field) in self._new_holders:
                if key not in old:
                    _refuse(
                        f"`into` lacks {key!r}: tensors were put at {path_to(path, owner, key)}"
                    )
                matched[key] = self.match(field, old[key], path_to(path, owner, key))
        for key, field in old.items():
            if id(new.get(key)) in self._new_holders or type(field) in _fields.SCALARS:
                continue
            # Dropping a tensor would leave its owner with old values. A private one is a cache.
            is_private = path_to is _fields.attribute_path and key.startswith("_")
            if not is_private and _holders(field):
                _refuse(f"{path_to(path, owner, key)} holds a tensor, but none was put there")
        return matched


def _holders(value: Any) -> set[int]:
    """The ids of the tensors in `value`, and of the objects from which one can be reached."""
    owners, found = defaultdict(list), []
    for owner, inside in _fields.walk(value):
        if _tensors.is_tensor(owner):
            found.append(id(owner))
        for field in inside:
            owners[id(field)].append(id(owner))
    for holder in found:
        found += owners.pop(holder, ())
    return set(found)


def _check_form(new: Any, old: Any, path: str) -> None:
    if type(old) is not type(new) and {type(old), type(new)} not in _ALIKE:
        _refuse(f"{path} is a {type(old).__name__}, but a {type(new).__name__} was put")
    if not isinstance(old, tuple) and _fields.native_base(type(old)) not in _OPEN_BASES:
        _refuse(f"{path} is a {type(old).__name__}, which cannot be filled in place")
    if isinstance(old, deque) and old.maxlen != new.maxlen:
        _refuse(f"{path} has the maxlen {old.maxlen}, but {new.maxlen} was put")


def _check_same_tuple(wanted: tuple[Any, ...], into: tuple[Any, ...]) -> None:
    if len(wanted) != len(into):
        _refuse(f"`into` is a tuple of {len(into)} items, but {len(wanted)} were put")
    for index, (new, old) in enumerate(zip(wanted, into, strict=True)):
        if not _are_equal(new, old):
            path = _fields.item_path("into", into, index)
            raise InvalidInputError(
                f"{path} differs from what was put, and a tuple cannot be changed. Put a dict, a "
                "list or a dataclass, or leave `into` out"
            )


def _are_equal(new: Any, old: Any) -> bool:
    with contextlib.suppress(Exception):  # Not everything can be compared, or pickled.
        if new is old or (type(new) is type(old) and (new == old) is True):
            return True
        return pickle.dumps(new) == pickle.dumps(old)  # For NaN and arrays of strings.
    return False


def _refuse(problem: str) -> NoReturn:
    raise InvalidInputError(f"{problem}. Give the same form as was put, or leave `into` out")
