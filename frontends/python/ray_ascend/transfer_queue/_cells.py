"""A batch's fields as the columns of one object, and back.

Tensors whose samples differ only on their first axis are a ragged column, and scalars a dense one.
Any other field is a ragged column of bytes, with a pickle for each sample. A column's name has its
field and its form, so the columns of one name can be gathered into one.
"""

import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy
import torch
from ray import cloudpickle
from tensordict import NonTensorData
from tensordict.utils import is_non_tensor
from transfer_queue.storage import AsyncSimpleStorageManager

from .. import _core, _ragged, _transfer
from .._ragged import OFFSETS, VALUES
from .._sample_keeper import Found
from .._store import with_client
from ..errors import InvalidInputError

_PICKLES = "pickles"
# Makes one field of the gathered tensors, given that field's columns.
Join = Callable[[dict[str, Any], Found], Any]


def store(fields: dict[str, Any], samples: int) -> tuple[_core.Owner, dict[str, str]]:
    """Gives the object's owner, and the column of each field."""
    columns, tensors = {}, {}
    for field, value in fields.items():
        form, parts = _split(field, value)
        rows = len(parts[OFFSETS]) - 1 if OFFSETS in parts else len(parts[""])
        if rows != samples:
            raise InvalidInputError(f"{field!r} has {rows} samples. Give it {samples}, as all have")
        columns[field] = f"{field}/{form}"
        tensors.update({columns[field] + ending: part for ending, part in parts.items()})
    # A reader on another host gets the first bytes with the table.
    names = sorted(tensors, key=lambda name: not name.endswith(OFFSETS))
    return _transfer.store(names, [tensors[name] for name in names], through_host=True)[0], columns


def samples_of(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return list(value.unbind())
    # A TensorDict takes an array of strings for one object that all its samples share.
    shared = value.data if isinstance(value, NonTensorData) else None
    is_sequence = isinstance(shared, list) or (isinstance(shared, numpy.ndarray) and shared.ndim)
    if shared is not None and is_sequence and (len(shared),) == value.batch_size[:1]:
        return list(shared)
    return list(value.tolist() if is_non_tensor(value) else value)


def _split(field: str, value: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(value, torch.Tensor):
        return _split_samples(field, samples_of(value))
    if value.is_nested:
        if value.layout is not torch.jagged or _ragged.axis_of(value) != 1:
            return _split_samples(field, samples_of(value))
        parts = _ragged.parts_of(value)
    elif value.ndim == 1:
        return str(value.dtype), {"": value}
    else:
        offsets = numpy.arange(len(value) + 1) * value.shape[1]
        parts = {VALUES: value.flatten(0, 1), OFFSETS: offsets}
    return _form(parts[VALUES]), parts


def _form(tensor: Any) -> str:
    return f"{tensor.dtype}{tuple(tensor.shape[1:])}"


def _split_samples(field: str, samples: list[Any]) -> tuple[str, dict[str, Any]]:
    are_tensors = all(type(one) is torch.Tensor and one.ndim for one in samples)
    if are_tensors and len({(_form(one), one.device) for one in samples}) == 1:
        return _form(samples[0]), {VALUES: torch.cat(samples), OFFSETS: _offsets(samples)}
    try:
        pickles = list(map(_pickle, samples))
    except Exception as error:
        raise InvalidInputError(
            f"cannot take a snapshot of the field {field!r}: {error}. Leave it out, or give "
            "something that can be pickled"
        ) from error
    values = numpy.frombuffer(b"".join(pickles), numpy.uint8)
    return _PICKLES, {VALUES: values, OFFSETS: _offsets(pickles)}


class _PicklerForCpu(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.device.type == "npu":
            return value.cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def _pickle(sample: Any) -> bytes:
    if hasattr(sample, "clone") and hasattr(sample, "cpu"):
        sample = sample.cpu().clone()  # The pickle of a view would have all the bytes of its batch.
    _PicklerForCpu(file := io.BytesIO()).dump(sample)
    return file.getvalue()


def _offsets(rows: list[Any]) -> Any:
    return numpy.cumsum([0, *map(len, rows)])


def gather(handles: list[str], found: dict[str, Found], join: Join) -> dict[str, Any]:
    wanted: list[tuple[str, Any]] = [
        (column, rows) for columns in found.values() for column, (_, rows) in columns.items()
    ]
    received = with_client(lambda client: client.gather(handles, wanted))
    tensors = dict(zip(received.names, received.take_torch(torch, None), strict=True))
    return {field: join(tensors, columns) for field, columns in found.items()}


def as_batch(tensors: dict[str, Any], columns: Found) -> Any:
    """The form that TransferQueue's default back end gives, which has one dtype for all samples."""
    if len(columns) == 1 and not (column := next(iter(columns))).endswith(_PICKLES):
        if column in tensors:
            return tensors[column]
        return _ragged.jagged(tensors[column + VALUES], tensors[column + OFFSETS])
    return AsyncSimpleStorageManager._pack_field_values(as_list(tensors, columns))


def as_list(tensors: dict[str, Any], columns: Found) -> list[Any]:
    """Each sample as it was put."""
    samples: dict[int, Any] = {}
    for column, (positions, _) in columns.items():
        samples.update(zip(positions, _rows(tensors, column), strict=True))
    return [samples[at] for at in sorted(samples)]


def _rows(tensors: dict[str, Any], column: str) -> Any:
    if column in tensors:
        return tensors[column].unbind()
    values, offsets = tensors[column + VALUES], tensors[column + OFFSETS].tolist()
    is_pickled = column.endswith(_PICKLES)
    source = values.numpy().data if is_pickled else values
    rows = (source[start:end] for start, end in zip(offsets, offsets[1:], strict=False))
    return map(pickle.loads, rows) if is_pickled else rows
