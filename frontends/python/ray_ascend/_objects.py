"""`put` and `get`."""

import base64
import copy
import dataclasses
import functools
import json
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import _columns, _core, _fields, _into, _nested, _rows, _shared, _tensors, _transfer
from ._outline import Outline
from ._store import with_client
from .errors import InvalidInputError

# The outlines that stand for the two common values, whose own would grow with their length.
_STATE_DICT, _LIST = "state dict", "list"


@dataclasses.dataclass(frozen=True)
class _Ordered:
    """The outline of an OrderedDict of plain tensors, as a module's `state_dict()` is."""

    attributes: Outline


@dataclasses.dataclass(frozen=True)
class _Named:
    """The outline of any other mapping of tensors. The store has them under its keys."""

    whole: Outline
    class_name: str
    length: int

    def is_part(self, into: Any) -> bool:
        """Whether `into` is a state dict that asks only for tensors, and not for the whole."""
        is_whole = type(into).__name__ == self.class_name and len(into) == self.length
        return type(into) in (dict, OrderedDict) and not is_whole


class Handle:
    """Names what `put` has stored. It is small, and can be pickled.

    The object is freed with this handle, unless the handle has been pickled or turned into JSON.
    Others may then have it, so the object stays until any of them calls `release`, or until the
    process that put it ends. A `with` block releases it at its end.
    """

    # Keeps the process of the Ray task that put the object.
    _sender: object = None

    def __init__(self, text: str, outline: Any = _STATE_DICT) -> None:
        """Takes the JSON of `to_json`, of `ray-ascend store put`, or of a Rust or C handle."""
        self._text, self._outline = text, outline
        self._owner: _core.Owner | None = None

    def to_json(self) -> str:
        """The handle for Rust, C or the command line, which see only the tensors."""
        if self._owner is not None:
            _shared.keep(self._owner)
            self._owner = None
        return self._text

    def release(self) -> None:
        """Frees the object, whoever put it. Tensors that were got from it stay valid."""
        with_client(lambda client: client.delete(self._text))
        self._owner = self._sender = None
        _shared.forget(self._text)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (self.to_json(), self._outline)
        sender = _shared.sender_to_pass_on(self._text, self._sender)
        return (Handle, arguments) if sender is None else (Handle, arguments, {"_sender": sender})

    def __repr__(self) -> str:
        return f"<Handle {self._text[:80]}>"


Handle.__module__ = "ray_ascend"  # So that pickles name no private module.


def put(value: Any, *, ttl: float | None = None, through_host: bool = False) -> Handle:
    """Stores a snapshot of a tensor, or of any value that holds tensors and can be pickled.

    All that is no tensor travels inside the handle. With a `ttl`, the object stays for that many
    seconds, whatever becomes of the handle and this process. The snapshot of NPU tensors stays on
    their device, unless there is a `ttl` or `through_host`.
    """
    names, tensors, outline = _flatten(value)
    _shared.sweep()
    try:
        owner, _ = _transfer.store(names, tensors, through_host=through_host or ttl is not None)
    except InvalidInputError:
        if names is None or isinstance(outline, Outline):
            paths = _fields.paths(value, "value")
            _transfer.blame(tensors, [paths.get(id(one), "inside the value") for one in tensors])
        raise
    handle = Handle(owner.handle, outline)
    if ttl is None:
        handle._owner = owner
    else:
        owner.detach(ttl)
    return handle


def get(
    handle: Handle | Mapping[str, Any] | Sequence[Handle],
    *,
    rows: Iterable[int] | None = None,
    into: Any = None,
    library: _transfer.Library | None = None,
    device: Any = None,
) -> Any:
    """Gives what was put. CPU tensors share the store's memory until they are written.

    Each tensor arrives as what it was, unless `library` or `device` says otherwise. `into` is a
    value with tensors in the same places, or part of a state dict. Its tensors are overwritten, its
    other fields are replaced, and it is returned. If that cannot be done, nothing is written.

    `rows` takes those samples of a batch, in that order: those rows of each tensor and array, and
    those items of each list that has one for every sample. A list of handles gives their values.
    """
    if isinstance(handle, list | tuple):
        if rows is not None or into is not None:
            raise InvalidInputError("`rows` and `into` are for one handle. Get each by itself")
        handles = list(map(_as_handle, handle))
        fetched = _transfer.fetch_many([one._text for one in handles], library, device)
        return [_value(one._outline, *got) for one, got in zip(handles, fetched, strict=True)]
    one = _as_handle(handle)
    if rows is not None:
        if into is not None:
            raise InvalidInputError("`rows` makes new tensors. Leave `into` out")
        return _rows.take(one._text, functools.partial(_value, one._outline), rows, library, device)
    if into is not None:
        _fill(one._text, one._outline, into)
        return into
    return _value(one._outline, *_transfer.fetch(one._text, library=library, device=device))


def _as_handle(handle: Any) -> Handle:
    if isinstance(handle, Handle):
        return handle
    if isinstance(handle, Mapping):
        return Handle(handle_text(handle))
    raise InvalidInputError(f"a {type(handle).__name__} is no handle. Give what `put` returned")


def _value(outline: Any, names: list[str], tensors: list[Any]) -> Any:
    if outline == _STATE_DICT:
        return dict(zip(names, tensors, strict=True))
    if isinstance(outline, _Ordered):
        ordered = OrderedDict(zip(names, tensors, strict=True))
        vars(ordered).update(outline.attributes.build([])[0])
        return ordered
    return tensors if outline == _LIST else _build(outline, tensors)[0]


def handle_text(fields: Mapping[str, Any]) -> str:
    """The JSON of a handle that came as msgpack."""
    return json.dumps(fields, default=lambda data: base64.b64encode(data).decode())


def _flatten(value: Any) -> tuple[list[str] | None, list[Any], Any]:
    """Gives the tensors' names if they have any, the tensors, and the outline."""
    if type(value) in _fields.SCALARS:
        kind = type(value).__name__
        raise InvalidInputError(f"a {kind} is no tensor. Give tensors, or a dict or list of them")
    if _tensors.has_names(value):
        names, tensors = list(value), list(value.values())
        if type(value) in (dict, OrderedDict) and _tensors.are_plain_and_distinct(tensors):
            if type(value) is dict:
                return names, tensors, _STATE_DICT
            hidden: list[Any] = []
            attributes = Outline.of(vars(value), hidden, whole=value)
            if not hidden:
                return names, tensors, _Ordered(attributes)
        if _tensors.are_tensors(tensors):
            outline = _Named(Outline.of(value, tensors), type(value).__name__, len(names))
            names += [f"${place}" for place in range(len(names), len(tensors))]
            return names, tensors, outline
    elif type(value) is list:
        if _tensors.are_plain_and_distinct(value):
            return None, value, _LIST
    elif _tensors.are_plain_and_distinct([value]):
        return None, [value], _nested.mark(0)
    # Rust and C find a sequence's tensors by position, so one that is there twice is stored twice.
    tensors = list(value) if type(value) in (list, tuple) and _tensors.are_tensors(value) else []
    if tensors:
        return None, tensors, Outline.of(value, tensors)
    ragged: dict[int, dict[str, int]] = {}
    whole = Outline.of(value, tensors, ragged=ragged)
    return _columns.names(value, tensors, ragged), tensors, whole


def _build(outline: Any, tensors: list[Any]) -> tuple[Any, dict[int, Any]]:
    if isinstance(outline, _Named):
        outline = outline.whole
    if isinstance(outline, Outline):
        return outline.build(tensors)
    # It is one tensor's mark, or was pickled by the first release.
    return _nested.put_together(copy.deepcopy(outline), tensors), dict(enumerate(tensors))


def _fill(handle: str, outline: Any, into: Any) -> None:
    is_state_dict = outline == _STATE_DICT or isinstance(outline, _Ordered)
    if is_state_dict or (isinstance(outline, _Named) and outline.is_part(into)):
        if not isinstance(into, Mapping):
            raise InvalidInputError("`into` is no state dict. Give the same form as was put")
        _transfer.fetch_into(handle, list(into.keys()), list(into.values()))
        if isinstance(outline, _Ordered) and type(into) is OrderedDict:
            into.__dict__ = outline.attributes.build([])[0]
    elif outline == _LIST:
        if not isinstance(into, list | tuple):
            raise InvalidInputError("`into` is no list. Give the same form as was put")
        _transfer.fetch_into(handle, None, list(into))
    elif _nested.is_mark(outline):
        _transfer.fetch_into(handle, None, [into], ["into"])
    else:
        _into.fill(handle, functools.partial(_build, outline), into)
