"""Takes some samples of a batch: first its tensors' rows, and then those of its other columns."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from . import _columns, _fields, _tensordict, _tensors, _transfer
from ._ragged import OFFSETS, VALUES
from ._store import with_client
from .errors import InvalidInputError


def take(
    handle: str,
    build: Callable[[list[str], list[Any]], Any],
    wanted: Iterable[int],
    library: _transfer.Library | None,
    device: Any,
) -> Any:
    """`build` makes the value from all its tensors, and their names."""
    rows = _as_numbers(wanted)
    layouts, metadata = with_client(lambda client: client.describe(handle))
    shapes = {name: shape for name, _, shape in layouts}
    lengths, selections = _select(shapes, rows)
    batch = _Batch(rows, lengths)
    kinds = _transfer.kinds_in(metadata)
    kind_of = {name: kinds[place % len(kinds)] for place, name in enumerate(shapes)}

    received = with_client(lambda client: client.gather([handle], selections))
    sent = "".join(kind_of[name] for name in received.names)
    got = dict(zip(*_transfer.unpack(received, sent, library, device), strict=True))
    value = build(list(shapes), [got[name] for name in shapes])
    return batch.select_in(value, {id(got[name]): name for name in lengths if name in got})


def _as_numbers(rows: Any) -> list[int]:
    try:
        listed = rows.tolist() if hasattr(rows, "tolist") else list(rows)
        numbers = list(map(operator.index, listed))
    except TypeError:
        raise InvalidInputError(f"`rows` is {rows!r:.60}. Give a list of numbers") from None
    if bool in set(map(type, listed)):
        raise InvalidInputError("`rows` is a mask. Give the numbers of the rows, as `nonzero` does")
    if numbers and min(numbers) < 0:
        raise InvalidInputError(f"there is no row {min(numbers)}. Rows count from 0")
    return numbers


def _select(
    shapes: dict[str, list[int]], rows: list[int]
) -> tuple[dict[str, int], list[tuple[str, list[tuple[int, int]] | None]]]:
    """Gives each column's length, and what to take of each column or other tensor."""
    lengths, picks, chosen = {}, [(0, row) for row in rows], set(rows)
    selections: list[tuple[str, list[tuple[int, int]] | None]] = []
    for name, shape in shapes.items():
        stem = name.rpartition(":")[0]
        is_ragged = name in (parts := (stem + VALUES, stem + OFFSETS)) and all(
            map(shapes.get, parts)
        )
        if is_ragged and name.endswith(OFFSETS):
            continue
        column = stem if is_ragged else name
        sample = _columns.sample_of(name)
        if not shape or sample in chosen:
            selections += [(part, None) for part in (parts if is_ragged else [name])]
        elif sample is not None:
            selections.append((column, []))  # It stands in until its list is cut.
        else:
            lengths[column] = shapes[stem + OFFSETS][0] - 1 if is_ragged else shape[0]
            selections.append((column, picks))
    return lengths, selections


class _Batch:
    """Cuts a new value, whose tensors have only the wanted rows already."""

    def __init__(self, rows: list[int], lengths: dict[str, int]) -> None:
        self._rows = rows
        # The first column that was found, and its length.
        self._first: tuple[str, int] | None = None
        self._done: dict[int, tuple[Any, Any]] = {}  # By an object's id: it, and what it became.
        self._columns: dict[int, str] = {}
        for column, length in lengths.items():
            self._check_length(repr(column), length)

    def select_in(self, value: Any, columns: dict[int, str]) -> Any:
        """`columns` has the name of each dense tensor that was cut, by its id."""
        self._columns = columns
        if type(value) is list and all(map(_tensors.is_tensor, value)) and columns:
            return value
        if self._first is None:
            # Arrays and stacks are surely columns, so they go before lists.
            inside = [part for part, _ in _fields.walk(value) if _columns.samples_in(part)]
            if not inside:
                _refuse("the value has no tensor, array or list with rows")
            sure = value if value is inside[0] else min(inside, key=lambda one: type(one) is list)
            self._check_length("its first column", len(sure))
        value = self._select(value, "value")
        for name in self._columns.values():
            if not name.endswith(":shapes"):
                _refuse(f"the tensor {name!r} lies where it is not known to be a column")
        return value

    def _check_length(self, column: str, length: int) -> None:
        other, its_length = self._first = self._first or (column, length)
        if length != its_length:
            _refuse(f"{column} has {length} rows, but {other} has {its_length}")
        if self._rows and max(self._rows) >= length:
            raise InvalidInputError(
                f"{column} has {length} rows, and so no row {max(self._rows)}. Rows count from 0"
            )

    def _select(self, part: Any, path: str) -> Any:
        if type(part) in _fields.SCALARS or issubclass(type(part), _fields.CODE):
            return part
        if id(part) not in self._done:
            self._done[id(part)] = part, part  # For a value that contains itself.
            self._done[id(part)] = part, self._select_anew(part, path)
        return self._done[id(part)][1]

    def _select_anew(self, part: Any, path: str) -> Any:
        if _tensors.is_tensor(part):
            is_column = self._columns.pop(id(part), None) is not None or _tensors.is_ragged(part)
            if part.ndim and not is_column:
                _refuse(f"{path} is also inside a list, or is of a class of its own")
            return part
        if _tensors.is_numpy(part) and part.ndim:
            self._check_length(path, len(part))
            return part[self._rows]
        if _tensordict.is_stack(part):
            if part.stack_dim != 0:
                _refuse(f"{path} is stacked on another axis than the first")
            self._check_length(path, len(part))
            return _tensordict.take_from_stack(part, self._rows)
        is_texts = type(part) is tuple and set(map(type, part)) == {str}
        if isinstance(part, list) or is_texts:
            return self._select_items(part, path)
        if _tensordict.is_tensordict(part) and part.batch_dims:
            self._check_length(path, part.batch_size[0])
            _tensordict.set_length(part, len(self._rows))
        return self._select_fields(part, path)

    def _select_items(self, items: Any, path: str) -> Any:
        if self._first is None or len(items) != self._first[1]:
            if any(_tensors.is_tensor(part) and part.ndim for part, _ in _fields.walk(items)):
                self._check_length(path, len(items))
            return items
        chosen = [items[row] for row in self._rows]
        if type(items) is tuple:
            return tuple(chosen)
        list.__setitem__(items, slice(None), chosen)
        return items

    def _select_fields(self, owner: Any, path: str) -> Any:
        items, attributes = _fields.items(owner), _fields.attributes(owner)
        new_items = {
            key: self._select(item, _fields.item_path(path, owner, key))
            for key, item in items.items()
        }
        new_attributes = {
            key: self._select(item, _fields.attribute_path(path, owner, key))
            if _tensordict.holds_entries(owner, key)
            else item
            for key, item in attributes.items()
        }
        before = (*items.values(), *attributes.values())
        if all(map(operator.is_, before, (*new_items.values(), *new_attributes.values()))):
            return owner
        if isinstance(owner, tuple):
            owner = tuple.__new__(type(owner), new_items.values())
        elif type(owner).__name__ == "mappingproxy":
            return type(owner)(new_items)
        _fields.overwrite(owner, (new_items, new_attributes))
        return owner


def _refuse(problem: str) -> NoReturn:
    raise InvalidInputError(
        f"cannot take rows: {problem}. Put what is no column of the batch by itself"
    )
