"""A caller's own names for a model's tensors."""

from collections.abc import Callable
from typing import Any

from . import _core
from .errors import InvalidInputError


class Renaming:
    def __init__(self, rename: Callable[[str], str | None] | None) -> None:
        self._rename = rename
        self.is_set = rename is not None
        # For the names that it was last given, each one's new name, also by its plain form.
        self._given: list[str] = []
        self._new: dict[str, str | None] = {}

    def apply(self, tensors: dict[str, Any]) -> dict[str, Any]:
        if self._rename is None:
            return tensors
        if list(tensors) != self._given:
            self._new, self._given = _new_names(self._rename, list(tensors)), list(tensors)
        return {new: one for name, one in tensors.items() if (new := self._new[name]) is not None}

    def of(self, names: list[str]) -> list[str]:
        """What some of the model's names have become. Any other stays as it is."""
        return [self._new.get(one) or one for one in _core.Weights.names_like(names, self._given)]


def _new_names(rename: Callable[[str], str | None], names: list[str]) -> dict[str, str | None]:
    new_names, owners = dict[str, str | None](), dict[str, str]()
    for name, plain in zip(names, _core.Weights.names_like(names, []), strict=True):
        new = new_names[name] = new_names[plain] = rename(plain)
        if new is not None and not isinstance(new, str):
            raise InvalidInputError(f"`rename` makes {new!r} of {plain!r}. Return a str or None")
        if new is not None and owners.setdefault(new, plain) != plain:
            raise InvalidInputError(
                f"`rename` makes {new!r} of both {owners[new]!r} and {plain!r}. Give each its own"
            )
    if not owners:
        raise InvalidInputError("`rename` leaves out every tensor. Have it return the new name")
    return new_names
