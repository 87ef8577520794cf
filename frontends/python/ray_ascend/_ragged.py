"""torch's nested tensors, as the values and offsets of a ragged column.

Handles hold outlines that name `jagged` and `strided`, so those must keep their names.
"""

import sys
from typing import Any

from . import _tensors
from .errors import InvalidInputError

# The endings of the names under which a column's parts are stored.
VALUES, OFFSETS, SHAPES = ":values", ":offsets", ":shapes"


def axis_of(nested: Any) -> int:
    """The axis on which the rows of a jagged tensor differ."""
    return next(axis for axis, size in enumerate(nested.shape) if type(size) is not int)


def parts_of(nested: Any) -> dict[str, Any]:
    """Dense tensors by their endings. Rows lie end to end on the first axis of the values."""
    torch = sys.modules["torch"]
    nested = nested.detach() if nested.requires_grad else nested
    if nested.layout is not torch.jagged:
        rows = nested.unbind()
        shapes = torch.tensor([row.shape for row in rows], dtype=torch.int64, device="cpu")
        values = torch.cat([row.reshape(-1) for row in rows]) if rows else nested.values()
        lengths = shapes.new_tensor([row.numel() for row in rows])
        return {VALUES: values, OFFSETS: offsets_of(lengths), SHAPES: shapes}
    values = nested.values().movedim(axis_of(nested) - 1, 0)
    offsets, lengths = nested.offsets().detach().long(), nested.lengths()
    if lengths is not None:  # It has gaps between its rows.
        spans = zip(offsets.tolist(), lengths.tolist(), strict=False)
        values = torch.cat([values[:0], *(values[start : start + size] for start, size in spans)])
        offsets = offsets_of(lengths)
    return {VALUES: values, OFFSETS: offsets}


def offsets_of(lengths: Any) -> Any:
    return sys.modules["torch"].cat([lengths.new_zeros(1), lengths]).cumsum(0)


def as_parts(entries: dict[Any, Any]) -> dict[Any, Any]:
    """The same entries, with the parts of each ragged tensor in its place."""
    plain = {}
    for key, item in entries.items():
        if type(key) is str and _tensors.is_ragged(item):
            plain.update({key + ending: part for ending, part in parts_of(item).items()})
        else:
            plain[key] = item
    return plain


def jagged(values: Any, offsets: Any, axis: int = 1) -> Any:
    _check_is_torch(values)
    # Without the longest row's length, torch would pad each to the length of them all.
    lengths = [] if offsets.is_meta else offsets.cpu().diff().tolist()
    return sys.modules["torch"].nested.nested_tensor_from_jagged(
        values if axis == 1 else values.movedim(0, axis - 1).contiguous(),
        offsets,
        jagged_dim=axis,
        min_seqlen=min(lengths, default=None),
        max_seqlen=max(lengths, default=None),
    )


def strided(values: Any, offsets: Any, shapes: Any) -> Any:
    _check_is_torch(values)
    rows = zip(values.split(offsets.diff().tolist()), shapes.tolist(), strict=False)
    nested = sys.modules["torch"].nested.as_nested_tensor
    return nested([row.reshape(shape) for row, shape in rows], values.dtype)


def _check_is_torch(values: Any) -> None:
    if _tensors.is_numpy(values):
        raise InvalidInputError("numpy has no ragged arrays. Leave `library` out")
