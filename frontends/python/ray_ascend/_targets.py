"""Checks of the tensors that a get is to overwrite."""

import operator
import sys
from typing import Any, NamedTuple

from ._tensors import is_numpy, is_torch, loaded
from .errors import InvalidInputError


class Overlap(NamedTuple):
    """Two targets, by their indices, that share memory as tied weights do."""

    first: int
    second: int
    # How many bytes into the first the second starts. None if their strides don't line up.
    offset: int | None


def check_layout(source: Any, target: Any, path: str) -> None:
    """A DLPack tensor need not show its layout. The request that fills it checks that."""
    if not (is_torch(target) or is_numpy(target)) or getattr(target, "is_nested", False):
        return
    if source.dtype is target.dtype and source.shape == target.shape:
        return
    if (put := _layout(source)) != (given := _layout(target)):
        raise InvalidInputError(f"{path} is {given}, but {put} was put. They must match")


def overlaps(targets: list[Any]) -> list[Overlap]:
    """Targets with gaps, such as columns, count as overlapping only if they start together."""
    if _are_plainly_apart(targets):
        return []
    spans = sorted(
        (str(getattr(one, "device", "cpu")), _start(one), index)
        for index, one in enumerate(targets)
        if (is_torch(one) or is_numpy(one)) and one.nbytes
    )
    found = []
    starters: dict[tuple[str, int], int] = {}
    furthest: dict[str, tuple[int, int, int]] = {}  # On each device: an end, a start, an index.
    for device, start, index in spans:
        target, first = targets[index], starters.setdefault((device, start), index)
        if first != index and not (_is_contiguous(target) and _is_contiguous(targets[first])):
            is_same_view = _view_of(target) == _view_of(targets[first])
            found.append(Overlap(first, index, 0 if is_same_view else None))
        elif _is_contiguous(target):
            end, earlier_start, earlier = furthest.get(device, (0, 0, 0))
            if start < end:
                found.append(Overlap(earlier, index, start - earlier_start))
            if start + target.nbytes > end:
                furthest[device] = start + target.nbytes, start, index
    return found


def agree(first: Any, second: Any, offset: int) -> bool:
    """Whether two received CPU tensors have the same bytes where their targets overlap."""
    size = min(first.nbytes - offset, second.nbytes)
    if is_numpy(first) and is_numpy(second):
        one, other = (each.reshape(-1).view("u1") for each in (first, second))
        return bool((one[offset : offset + size] == other[:size]).all())
    torch = sys.modules["torch"]
    one, other = (torch.as_tensor(each).reshape(-1).view(torch.uint8) for each in (first, second))
    word = torch.uint8 if (offset | size) % 8 else torch.int64  # The wider, the quicker.
    return bool(torch.equal(one[offset : offset + size].view(word), other[:size].view(word)))


def _are_plainly_apart(targets: list[Any]) -> bool:
    """The usual answer, found with no loop in Python."""
    kinds = set(map(type, targets))
    if kinds.issubset(loaded("numpy.ndarray")):
        own_memory = all(map(operator.attrgetter("flags.owndata"), targets))
        return own_memory and len(set(map(id, targets))) == len(targets)
    if not kinds.issubset(loaded("torch.Tensor", "torch.nn.Parameter")):
        return False
    starts = list(map(sys.modules["torch"].Tensor.data_ptr, targets))
    ends = sorted(map(operator.add, starts, map(operator.attrgetter("nbytes"), targets)))
    return all(map(operator.le, ends, sorted(starts)[1:]))


def _start(tensor: Any) -> int:
    return int(tensor.data_ptr() if is_torch(tensor) else tensor.__array_interface__["data"][0])


def _is_contiguous(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() if is_torch(tensor) else tensor.flags.c_contiguous)


def _view_of(tensor: Any) -> tuple[str, Any]:
    return _layout(tensor), tensor.stride() if is_torch(tensor) else tensor.strides


def _layout(tensor: Any) -> str:
    dtype = tensor.dtype.name if is_numpy(tensor) else str(tensor.dtype)
    return f"{dtype.removeprefix('torch.')}{list(tensor.shape)}"
