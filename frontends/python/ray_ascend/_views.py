"""Turns the views by which a framework cuts its tensors into pieces."""

import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from . import _core
from ._core import Piece
from ._layout import Entry
from .errors import InvalidInputError


@dataclass(frozen=True)
class View:
    """A box of a checkpoint's tensor, and where its elements lie in some flat memory."""

    name: str
    shape: tuple[int, ...]
    box: tuple[range, ...]
    start: int
    strides: tuple[int, ...]
    # Another name whose values must be the same.
    tied: str | None = None

    def rows(self, rows: range) -> "View":
        """The part of it that is in these rows of the checkpoint's tensor. It may be empty."""
        own = self.box[0]
        kept = range(max(own.start, rows.start), min(own.stop, rows.stop))
        start = self.start + (kept.start - own.start) * self.strides[0]
        return replace(self, box=(kept, *self.box[1:]), start=start)

    def moved(self, name: str, rows: int, by: int) -> "View":
        """The same elements, `by` rows further on in a checkpoint's tensor of so many rows."""
        box = (range(self.box[0].start + by, self.box[0].stop + by), *self.box[1:])
        return replace(self, name=name, shape=(rows, *self.shape[1:]), box=box)

    def tied_to(self, ties: dict[str, str]) -> "View":
        return replace(self, tied=ties.get(self.name))

    def long_axes(self) -> list[int]:
        return [axis for axis, part in enumerate(self.box) if len(part) > 1]


def entry(name: str, elements: int, views: Sequence[View]) -> Entry | None:
    """A shape for memory of so many elements in which each view is a box, and those pieces."""
    views = [view for view in views if all(view.box)]
    used = {view.strides[axis] for view in views for axis in view.long_axes()}
    strides = sorted(used | {1}, reverse=True)
    shape = [outer // inner for outer, inner in itertools.pairwise([elements, *strides])]
    if math.prod(shape) != elements:
        return None
    found = (name, shape, [piece for view in views for piece in _pieces(view, strides)])
    try:
        _core.Layout([found])
    except InvalidInputError:  # A view runs over the end of a row.
        return None
    return found


def position(start: int, strides: Sequence[int]) -> list[int]:
    """The index of an element, in dense memory with these strides."""
    outer = [start + 1, *strides]
    return [start % whole // stride for whole, stride in zip(outer, strides, strict=False)]


def _pieces(view: View, strides: list[int]) -> list[Piece]:
    piece = Piece(view.name, view.shape).at(position(view.start, strides))
    for axis, part in enumerate(view.box):
        is_thin = len(part) == 1
        piece = piece.select(axis, part[0]) if is_thin else piece.narrow(axis, part[0], part.stop)
    piece = piece.axes([strides.index(view.strides[axis]) for axis in view.long_axes()])
    return [piece] if view.tied is None else [piece, piece.tied(view.tied)]


def without_copies() -> Any:
    """A context in which `contiguous` and `clone` give the view itself, which tells its place."""
    torch = sys.modules["torch"]

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc, name-defined]
        def __torch_function__(self, call: Any, _: Any, given: Any = (), named: Any = None) -> Any:
            is_copy = call in (torch.Tensor.contiguous, torch.Tensor.clone)
            return given[0] if is_copy else call(*given, **(named or {}))

    return Mode()
