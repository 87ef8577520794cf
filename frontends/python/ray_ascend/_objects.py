"""`put` and `get`."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from . import _core, _nested, _transfer
from ._store import with_client
from .errors import InvalidInputError

# The outlines that stand for the two common values, whose own would grow with their length.
_STATE_DICT, _LIST = "state dict", "list"


class Handle:
    """Names what `put` has stored. It is small, and can be pickled.

    The object is freed with this handle, unless the handle has been pickled or turned into JSON.
    Others may then have it, so the object stays until any of them calls `release`, or until the
    process that put it ends. A `with` block releases it at its end.
    """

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
        self._owner = None
        _shared.forget(self._text)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self.to_json(), self._outline)

    def __repr__(self) -> str:
        return f"<Handle {self._text[:80]}>"


Handle.__module__ = "ray_ascend"  # So that pickles name no private module.


def put(value: Any, *, ttl: float | None = None, through_host: bool = False) -> Handle:
    """Stores a snapshot of a state dict, a list of tensors or one tensor.

    Containers may be nested, and whatever else is in them travels inside the handle. With a
    `ttl`, the object stays for that many seconds, whatever becomes of the handle and this process.
    The snapshot of NPU tensors stays on their device, unless there is a `ttl` or `through_host`.
    """
    names, tensors, outline = _flatten(value)
    _shared.sweep()
    owner, _ = _transfer.store(names, tensors, through_host=through_host or ttl is not None)
    handle = Handle(owner.handle, outline)
    if ttl is None:
        handle._owner = owner
    else:
        owner.detach(ttl)
    return handle


def get(
    handle: Handle | Mapping[str, Any],
    *,
    into: Any = None,
    library: _transfer.Library | None = None,
    device: Any = None,
) -> Any:
    """Gives what was put. CPU tensors share the store's memory until they are written.

    Each tensor arrives as what it was, unless `library` or `device` says otherwise. With `into`, a
    value of the same form or part of a state dict, its tensors are overwritten and it is returned.
    """
    if isinstance(handle, Mapping):
        handle = Handle(handle_text(handle))
    if not isinstance(handle, Handle):
        raise InvalidInputError(f"a {type(handle).__name__} is no handle. Give what `put` returned")
    if into is not None:
        _transfer.fetch_into(handle._text, *_targets(handle._outline, into))
        return into
    names, tensors = _transfer.fetch(handle._text, library=library, device=device)
    if handle._outline == _STATE_DICT:
        return dict(zip(names, tensors, strict=True))
    return tensors if handle._outline == _LIST else _nested.put_together(handle._outline, tensors)


def handle_text(fields: Mapping[str, Any]) -> str:
    """The JSON of a handle that came as msgpack."""
    return json.dumps(fields, default=lambda data: base64.b64encode(data).decode())


def _flatten(value: Any) -> tuple[list[str] | None, list[Any], Any]:
    if _nested.is_state_dict(value):
        return list(value), list(value.values()), _STATE_DICT
    if type(value) is list and _nested.are_tensors(value):
        return None, value, _LIST
    tensors: list[Any] = []
    outline = _nested.take_apart(value, tensors)
    if outline is value and not isinstance(value, tuple):
        kind = type(value).__name__
        raise InvalidInputError(f"a {kind} is no tensor. Give tensors, or a dict or list of them")
    return None, tensors, outline


def _targets(outline: Any, into: Any) -> tuple[list[str] | None, list[Any]]:
    if outline == _STATE_DICT and isinstance(into, Mapping):
        return list(into), list(into.values())
    if outline == _LIST and isinstance(into, list | tuple):
        return None, list(into)
    if isinstance(outline, str):
        raise InvalidInputError(f"`into` is no {outline}. Give the same form as was put")
    return None, _nested.at_places(outline, into)


class _Shared:
    """The owners of objects whose handles have left this process."""

    _FEWEST_TO_SWEEP = 64

    def __init__(self) -> None:
        self._owners: dict[str, _core.Owner] = {}
        self._sweep_at = self._FEWEST_TO_SWEEP

    def keep(self, owner: _core.Owner) -> None:
        self._owners[owner.handle] = owner

    def forget(self, handle: str) -> None:
        self._owners.pop(handle, None)

    def sweep(self) -> None:
        """Forgets the objects that others have released, whenever their number has doubled."""
        if len(self._owners) < self._sweep_at:
            return
        handles = list(self._owners)
        stored = with_client(lambda client: client.still_stored(handles))
        for handle, is_stored in zip(handles, stored, strict=True):
            if not is_stored:
                self.forget(handle)
        self._sweep_at = max(self._FEWEST_TO_SWEEP, 2 * len(self._owners))


_shared = _Shared()
