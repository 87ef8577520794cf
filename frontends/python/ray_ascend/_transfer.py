"""A list of tensors into the store, and out of it as what they were."""

import atexit
import collections
import functools
import importlib
import importlib.util
from typing import Any, Literal

from . import _core, _npu, _targets
from ._lending import NUMPY, ON_NPU, OTHER, TORCH, Loan
from ._store import with_client
from .errors import InvalidInputError

Library = Literal["torch", "numpy"]

# In an object's metadata: a letter of `_lending` for each tensor, or one for all.
_KINDS = "python.kinds"


def store(
    names: list[str] | None, tensors: list[Any], *, through_host: bool = False
) -> tuple[_core.Owner, str]:
    """Gives the object's owner, and its tensors' kinds."""

    def put(client: _core.Client) -> tuple[_core.Owner, str]:
        loan = Loan(tensors, names)
        kinds = "".join(loan.kinds if len(set(loan.kinds)) > 1 else loan.kinds[:1])
        if ON_NPU in kinds:
            _leave_snapshots_alone_at_exit()
        return client.put(names, loan.batch, {_KINDS: kinds}, through_host), kinds

    return with_client(put)


@functools.cache
def _leave_snapshots_alone_at_exit() -> None:
    """torch_npu finalizes ACL in a handler that it registered earlier, and so runs after this."""
    atexit.register(_core.Client.freeze_offers)


def blame(tensors: list[Any], paths: list[str]) -> None:
    """Refuses the tensor that cannot be stored, by its path. Call it when `store` has refused."""
    try:
        Loan(tensors, paths)
    except InvalidInputError as error:
        raise error from None


def fetch_into(
    handle: str, names: list[str] | None, targets: list[Any], paths: list[str] | None = None
) -> None:
    """Fills every target, or writes nothing. With `paths` for its errors, a name may repeat."""
    loan = Loan(targets, paths or names, inputs=0)
    overlaps = _targets.overlaps(targets)
    is_mixed = 0 < loan.kinds.count(ON_NPU) < len(targets)
    if not (overlaps or is_mixed or (paths and names and len(set(names)) < len(names))):
        return _fetch_in_one_request(handle, names, targets, loan)

    # One request fills tensors of one device that lie apart, each name once. So check all first.
    stored_names, previews = preview(handle)
    sources = dict(zip(stored_names, previews, strict=True))
    names = stored_names if names is None else names
    if len(names) != len(targets):
        raise InvalidInputError(f"the object has {len(names)} tensors. Give a target for each")
    paths = paths or [f"the target of {name!r}" for name in names]
    for name, target, path in zip(names, targets, paths, strict=True):
        if name not in sources:
            raise InvalidInputError(f"the object has no tensor {name!r}. Leave its target out")
        _targets.check_layout(sources[name], target, path)
    for first, second, offset in overlaps:
        pair = (_read(handle, names[i], sources[names[i]]) for i in (first, second))
        if offset is None or not _targets.agree(next(pair), next(pair), offset):
            raise InvalidInputError(
                f"{paths[first]} and {paths[second]} share memory, so they cannot both hold what "
                "was put. Give each a tensor of its own"
            )

    turns: dict[tuple[bool, int], list[int]] = collections.defaultdict(list)
    named, apart = set(), {overlap.second for overlap in overlaps}
    for index, name in enumerate(names):
        is_alone = index in apart or name in named
        turns[loan.kinds[index] == ON_NPU, index if is_alone else -1].append(index)
        named.add(name)
    for turn in turns.values():
        _fetch_in_one_request(handle, [names[i] for i in turn], [targets[i] for i in turn])


def _fetch_in_one_request(
    handle: str, names: list[str] | None, targets: list[Any], loan: Loan | None = None
) -> None:
    unused = [] if loan is None else [loan]

    def get(client: _core.Client) -> None:
        # A request uses its loan up, and `with_client` may try again.
        with unused.pop() if unused else Loan(targets, names, inputs=0) as lent:
            client.get_into(handle, names, lent.batch)

    with_client(get)


def preview(handle: str) -> tuple[list[str], list[Any]]:
    """Gives names and tensors with no copy. Those that are still on an NPU come empty, on meta."""
    if described := _describe_on_npu(handle):
        layouts, _ = described
        empties = [_empty(dtype, shape, "meta") for _, dtype, shape in layouts]
        return [name for name, _, _ in layouts], empties
    return fetch(handle, device="cpu")


def _may_be_on_npu(handle: str) -> bool:
    return '"npu"' in handle


def _describe_on_npu(handle: str) -> Any:
    return _may_be_on_npu(handle) and with_client(lambda client: client.describe_on_npu(handle))


def _read(handle: str, name: str, previewed: Any) -> Any:
    if not getattr(previewed, "is_meta", False):
        return previewed
    tensor = previewed.new_empty(previewed.shape, device="npu")
    _fetch_in_one_request(handle, [name], [tensor])
    return tensor.cpu()


def fetch(
    handle: str, *, kinds: str | None = None, library: Library | None = None, device: Any = None
) -> tuple[list[str], list[Any]]:
    """Gives names and tensors. `kinds` is for an object that Rust has put, which records none."""
    # Getting an object that is still on an NPU would bring it through the host.
    if described := _describe_on_npu(handle):
        layouts, metadata = described
        if _arrives_as(kinds_in(metadata, kinds), library, device) == ON_NPU:
            targets = [_empty(dtype, shape, device or "npu") for _, dtype, shape in layouts]
            _fetch_in_one_request(handle, None, targets)
            return [name for name, _, _ in layouts], targets

    received = with_client(lambda client: client.get(handle))
    return unpack(received, kinds_in(received.metadata, kinds), library, device, handle)


def fetch_many(
    handles: list[str], library: Library | None, device: Any
) -> list[tuple[list[str], list[Any]]]:
    """Like `fetch` for each, with few requests."""
    on_host = [handle for handle in handles if not _may_be_on_npu(handle)]
    received = iter(with_client(lambda client: client.get_many(on_host)))

    def next_one(handle: str) -> tuple[list[str], list[Any]]:
        if _may_be_on_npu(handle):
            return fetch(handle, library=library, device=device)
        one = next(received)
        return unpack(one, kinds_in(one.metadata), library, device, handle)

    return list(map(next_one, handles))


def kinds_in(metadata: dict[str, str], default: str | None = None) -> str:
    """A letter for each of an object's tensors, or one for all."""
    return metadata.get(_KINDS) or default or OTHER


def unpack(
    received: _core.Received,
    sent: str,
    library: Library | None,
    device: Any,
    handle: str | None = None,
) -> tuple[list[str], list[Any]]:
    """Gives names and tensors, each as what it was `sent` as.

    With the `handle` of a whole object, an NPU copies straight from the store, which is quicker.
    """
    count = len(received.names)
    wanted = {kind: _arrives_as(kind, library, device) for kind in set(sent)}
    if set(wanted.values()) in ({TORCH}, {NUMPY}):
        return received.names, _take(received, wanted[sent[0]], None)

    tensors: dict[int, Any] = {}
    for kind in set(wanted.values()):
        places = [i for i in range(count) if wanted[sent[i % len(sent)]] == kind]
        if kind != ON_NPU:
            taken = _take(received, kind, places)
        else:
            taken = [_empty(*received.layout(index), device or "npu") for index in places]
            if handle is None:
                received.copy_to(places, Loan(taken, inputs=0).batch)
            else:
                _fetch_in_one_request(handle, [received.names[index] for index in places], taken)
        tensors.update(zip(places, taken, strict=True))
    return received.names, [tensors[index] for index in range(count)]


def _arrives_as(kind: str, library: Library | None, device: Any) -> str:
    if library not in (None, "torch", "numpy"):
        raise InvalidInputError(f"the library is {library!r}. Give 'torch' or 'numpy'")
    place = None if device is None else str(device).partition(":")[0]
    if place not in (None, "cpu", "npu") or (place, library) == ("npu", "numpy"):
        raise InvalidInputError(
            f"tensors cannot arrive on {device}. Give 'cpu', or 'npu' for torch"
        )
    if place == "npu":
        if not _npu.is_available():
            raise InvalidInputError("torch sees no NPU here. Install torch_npu, or ask for 'cpu'")
        return ON_NPU
    if library == "numpy" or (library is None and (kind == NUMPY or not _has_torch())):
        return NUMPY
    return ON_NPU if kind == ON_NPU and place is None and _npu.is_available() else TORCH


@functools.cache
def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _take(received: _core.Received, kind: str, places: list[int] | None) -> list[Any]:
    if kind == NUMPY:
        return received.take_numpy(importlib.import_module("numpy"), places)
    return received.take_torch(importlib.import_module("torch"), places)


def _empty(dtype: str, shape: list[int], device: Any) -> Any:
    torch = importlib.import_module("torch")
    return torch.empty(shape, dtype=getattr(torch, dtype), device=device)
