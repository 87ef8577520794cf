"""Which elements of its whole a DTensor holds on this rank."""

import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ._core import Piece
from ._layout import Entry
from .errors import InvalidInputError

# The indices that are held along one axis, in their local order.
Runs = list[range]


class _Cut(NamedTuple):
    axis: int
    rank: int
    ranks: int
    # A strided cut shards each of so many parts by itself.
    parts: int


def is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, "placements") and hasattr(tensor, "to_local")


def local(tensor: Any) -> Any:
    """A DTensor's own memory, or any other tensor itself."""
    if not is_dtensor(tensor):
        return tensor
    with sys.modules["torch"].no_grad():
        held = tensor.to_local()
    # The result of a `redistribute` may still be on its way.
    return held.wait() if hasattr(held, "wait") else held


def entry(name: str, tensor: Any, is_fsdp2: bool) -> Entry:
    shape, mesh = tuple(local(tensor).shape), tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return name, shape, []
    for placement in tensor.placements:
        if not (placement.is_replicate() or hasattr(placement, "dim")):
            raise InvalidInputError(
                f"{name!r} is placed as {placement}, so no rank holds its values. Call "
                "`redistribute` to shard or replicate it"
            )
    place = (tensor.placements, coordinate, mesh.shape)
    return shard_entry(name, shape, tensor.shape, *place, is_fsdp2=is_fsdp2)


def shard_entry(
    name: str,
    shape: tuple[int, ...],
    whole: Sequence[int],
    placements: Sequence[Any],
    coordinate: Sequence[int],
    mesh: Sequence[int],
    *,
    is_fsdp2: bool,
) -> Entry:
    """For a shard of this `shape`. A placement that has no `dim` is a replica."""
    cuts = [
        _Cut(placement.dim, rank, ranks, getattr(placement, "split_factor", 1))
        for placement, rank, ranks in zip(placements, coordinate, mesh, strict=True)
        if hasattr(placement, "dim")
    ]
    readings = [_held(whole, _as_fsdp2_cuts(cuts)), _held(whole, cuts)]
    fitting = [
        axes for axes in readings if _shape(axes) == shape or 0 in _shape(axes) and 0 in shape
    ]
    if not fitting:
        raise InvalidInputError(
            f"{name!r} holds {shape} on this rank, but its placements {placements} mean "
            f"{_shape(readings[-1])}. Give its pieces in a `Layout`"
        )
    if not is_fsdp2 and 0 not in shape and fitting[0] != fitting[-1]:
        raise InvalidInputError(
            f"FSDP2 and `distribute_tensor` cut {name!r} differently, since its size is uneven. "
            "Give FSDP2's module, or the pieces in a `Layout`"
        )
    boxes = itertools.product(*map(_with_positions, fitting[0]))
    return name, shape, [_piece(name, tuple(whole), box) for box in boxes]


def _shape(axes: list[Runs]) -> tuple[int, ...]:
    return tuple(sum(map(len, runs)) for runs in axes)


def _as_fsdp2_cuts(cuts: list[_Cut]) -> list[_Cut]:
    """FSDP2 cuts each tensor-parallel shard, and calls that a strided cut that comes first. Where
    sizes are uneven, `distribute_tensor` makes other shards from the same placements."""
    first, last = list[_Cut](), list[_Cut]()
    for place, cut in enumerate(cuts):
        later = math.prod(one.ranks for one in cuts[place + 1 :] if one.axis == cut.axis)
        if 1 < cut.parts == later:
            last.insert(0, cut._replace(parts=1))
        else:
            first.append(cut)
    return first + last


def _held(whole: Sequence[int], cuts: list[_Cut]) -> list[Runs]:
    axes = [[range(size)] for size in whole]
    for axis, rank, ranks, parts in cuts:
        split = (_chunk(axes[axis], part, parts) for part in range(parts))
        axes[axis] = [run for part in split for run in _chunk(part, rank, ranks)]
    return axes


def _chunk(runs: Runs, index: int, count: int) -> Runs:
    """As `torch.chunk`: each has the same length, rounded up, so the last may be short or empty."""
    length = -(-sum(map(len, runs)) // count)
    start, stop = index * length, (index + 1) * length
    cuts = (run[max(start - at, 0) : max(stop - at, 0)] for run, at in _with_positions(runs))
    return [cut for cut in cuts if cut]


def _with_positions(runs: Runs) -> list[tuple[range, int]]:
    return list(zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False))


def _piece(name: str, shape: Sequence[int], box: Sequence[tuple[range, int]]) -> Piece:
    piece = Piece(name, shape).at([position for _, position in box])
    for axis, (run, _) in enumerate(box):
        piece = piece.narrow(axis, run.start, run.stop)
    return piece
