"""A list of tensors into the store, and out of it as what they were."""

import atexit
import functools
import importlib
import importlib.util
from typing import Any, Literal

from . import _core, _npu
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


def fetch_into(handle: str, names: list[str] | None, targets: list[Any]) -> None:
    def get(client: _core.Client) -> None:
        loan = Loan(targets, names, inputs=0)
        places = [i for i, kind in enumerate(loan.kinds) if kind == ON_NPU]
        if 0 < len(places) < len(targets):
            return _fetch_into_both(handle, names or client.get(handle).names, targets, places)
        with loan:
            client.get_into(handle, names, loan.batch)

    with_client(get)


def _fetch_into_both(handle: str, names: list[str], targets: list[Any], on_npu: list[int]) -> None:
    """One request fills only tensors of one device."""
    if len(names) != len(targets):
        raise InvalidInputError(f"the object has {len(names)} tensors. Give a target for each")
    for places in (on_npu, sorted(set(range(len(targets))).difference(on_npu))):
        fetch_into(handle, [names[i] for i in places], [targets[i] for i in places])


def fetch(
    handle: str, *, kinds: str | None = None, library: Library | None = None, device: Any = None
) -> tuple[list[str], list[Any]]:
    """Gives names and tensors. `kinds` is for an object that Rust has put, which records none."""
    # Getting an object that is still on an NPU would bring it through the host.
    if described := with_client(lambda client: client.describe_on_npu(handle)):
        layouts, metadata = described
        if _arrives_as(metadata.get(_KINDS) or kinds or OTHER, library, device) == ON_NPU:
            targets = [_empty(dtype, shape, device or "npu") for _, dtype, shape in layouts]
            fetch_into(handle, None, targets)
            return [name for name, _, _ in layouts], targets

    received = with_client(lambda client: client.get(handle))
    count = len(received.names)
    sent = received.metadata.get(_KINDS) or kinds or OTHER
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
            fetch_into(handle, [received.names[index] for index in places], taken)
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


def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _take(received: _core.Received, kind: str, places: list[int] | None) -> list[Any]:
    if kind == NUMPY:
        return received.take_numpy(importlib.import_module("numpy"), places)
    return received.take_torch(importlib.import_module("torch"), places)


def _empty(dtype: str, shape: list[int], device: Any) -> Any:
    torch = importlib.import_module("torch")
    return torch.empty(shape, dtype=getattr(torch, dtype), device=device)
