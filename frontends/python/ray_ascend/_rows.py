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
    kinds = _transfer.kinds_in(metadata)
    kind_of = {name: kinds[place % len(kinds)] for place, name in enumerate(shapes)}

    def cut(left_out: set[str]) -> tuple[Any, set[str]]:
        """Also gives those that were left out, but turn out to be needed."""
        lengths, selections = _select(shapes, rows, left_out)
        batch = _Batch(rows, lengths)
        received = with_client(lambda client: client.gather([handle], selections))
        sent = "".join(kind_of[name] for name in received.names)
        got = dict(zip(*_transfer.unpack(received, sent, library, device), strict=True))
        value = build(list(shapes), [got[name] for name in shapes])
        value = batch.select_in(value, {id(got[name]): name for name in lengths if name in got})
        names = {id(tensor): name for name, tensor in got.items()}
        empty = {names.get(id(tensor)) for tensor in batch.empty_in_items}
        return value, left_out if None in empty else left_out.intersection(empty)

    # A tensor is named for the first sample that has it, but others may share it.
    chosen = {None, *rows}
    of_others = {name for name in shapes if _columns.sample_of(name) not in chosen}
    value, shared = cut(of_others)
    return cut(of_others - shared)[0] if shared else value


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
    shapes: dict[str, list[int]], rows: list[int], left_out: set[str]
) -> tuple[dict[str, int], list[tuple[str, tuple[list[int], list[int]] | None]]]:
    """Gives each column's length, and what to take of each column or other tensor."""
    lengths, picks = {}, ([0] * len(rows), rows)
    selections: list[tuple[str, tuple[list[int], list[int]] | None]] = []
    for name, shape in shapes.items():
        stem = name.rpartition(":")[0]
        is_ragged = name in (parts := (stem + VALUES, stem + OFFSETS)) and all(
            map(shapes.get, parts)
        )
        if is_ragged and name.endswith(OFFSETS):
            continue
        column = stem if is_ragged else name
        if shape and name in left_out:
            selections.append((column, ([], [])))  # It stands in until its list is cut.
        elif not shape or _columns.sample_of(name) is not None:
            selections += [(part, None) for part in (parts if is_ragged else [name])]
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
        # The tensors with no rows in the chosen items of lists.
        self.empty_in_items: list[Any] = []
        for column, length in lengths.items():
            self._check_length(repr(column), length)

    def select_in(self, value: Any, columns: dict[int, str]) -> Any:
        """`columns` has the name of each dense tensor that was cut, by its id."""
        self._columns = columns
        if type(value) is list and all(map(_tensors.is_tensor, value)) and columns:
            if len(value) > 1 and len({(one.dtype, one.shape) for one in value}) == 1:
                _refuse("a list of like tensors may be samples or columns", "Put them in a dict")
            return value
        if self._first is None:
            self._check_length("its first column", _length_without_tensors(value))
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
            return self._note_empty(part[self._rows])
        if _tensordict.is_stack(part):
            if part.stack_dim != 0:
                _refuse(f"{path} is stacked on another axis than the first")
            self._check_length(path, len(part))
            return self._note_empty(_tensordict.take_from_stack(part, self._rows))
        is_collated = type(part) is tuple and path != "value" and not _has_tensors(part)
        if isinstance(part, list) or is_collated:
            return self._select_items(part, path)
        if _tensordict.is_tensordict(part) and part.batch_dims:
            self._check_length(path, part.batch_size[0])
            _tensordict.set_length(part, len(self._rows))
        return self._select_fields(part, path)

    def _select_items(self, items: Any, path: str) -> Any:
        if self._first is None or len(items) != self._first[1]:
            if _has_tensors(items):
                self._check_length(path, len(items))
            return items
        chosen = self._note_empty([items[row] for row in self._rows])
        if type(items) is tuple:
            return tuple(chosen)
        list.__setitem__(items, slice(None), chosen)
        return items

    def _note_empty(self, items: Any) -> Any:
        inside = (part for part, _ in _fields.walk(items) if _tensors.is_tensor(part) and part.ndim)
        for tensor in inside:
            if (tensor.size(0) if _tensors.is_ragged(tensor) else len(tensor)) == 0:
                self.empty_in_items.append(tensor)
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


def _has_tensors(value: Any) -> bool:
    return any(_tensors.is_tensor(part) and part.ndim for part, _ in _fields.walk(value))


def _length_without_tensors(value: Any) -> int:
    """That of the outermost arrays and stacks, which are surely columns, or else of the lists."""
    outermost, seen, queue = [], {id(value)}, [value]
    for part in queue:
        if _columns.samples_in(part) is not None:
            outermost.append(part)
            continue
        fields = (*_fields.items(part).values(), *_fields.attributes(part).values())
        queue += [
            one for one in fields if id(one) not in seen and not isinstance(one, _fields.CODE)
        ]
        seen.update(map(id, fields))
    columns = [one for one in outermost if not isinstance(one, list)] or outermost
    if len(lengths := set(map(len, columns))) != 1:
        _refuse(f"it has no tensor to count them by, and lists of the lengths {sorted(lengths)}")
    return lengths.pop()


def _refuse(problem: str, fix: str = "Put what is no column of the batch by itself") -> NoReturn:
    raise InvalidInputError(f"cannot take rows: {problem}. {fix}")
