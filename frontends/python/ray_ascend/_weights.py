"""Publishing and pulling a model's weights."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any

from . import _core, _dtensor, _meeting
from ._layout import Layout
from ._lending import Loan
from ._store import with_client
from .errors import InvalidInputError


class Weights:
    """One process's share of the weights that a job knows by `name`.

    The tensors are kept, and not copied: `publish` reads them and `pull` overwrites them. A tensor
    that `layout` lacks is the whole of its own name, or for a DTensor what its placements say.
    """

    def __init__(
        self,
        name: str,
        tensors: Mapping[str, Any] | Iterable[tuple[str, Any]],
        layout: Layout | None = None,
    ) -> None:
        self.name = name
        self._tensors = dict(tensors)
        entries = {} if layout is None else dict(layout._entries)
        for key, tensor in self._tensors.items():
            if key not in entries and _dtensor.is_dtensor(tensor):
                entries[key] = _dtensor.entry(key, tensor)
        self._native = _core.Weights(name, _core.Layout(list(entries.values())))
        self._version: int | None = None
        self._bytes_read = 0
        self._turn = threading.Lock()

    @property
    def version(self) -> int | None:
        """The version last published or pulled. There is none after a pull that failed midway."""
        return self._version

    @property
    def bytes_read(self) -> int:
        """What its pulls have copied out of the store."""
        return self._bytes_read

    def publish(
        self,
        version: int,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        dtype: Any = None,
        keep_float32: Iterable[str] = (),
        deltas: bool = False,
        attempt: int | None = None,
    ) -> None:
        """Stores a snapshot as this rank's share of `version`. It waits for no other process.

        The ranks are by default those of torch.distributed, or just this one. `dtype` casts the
        float32 tensors but for `keep_float32`, and `deltas` lets workers read only what changed.
        """
        rank, world_size = _ranks(rank, world_size)
        how = _whole_numbers(version=version, rank=rank, world_size=world_size, attempt=attempt)
        how.update(dtype=_name_of(dtype), keep_float32=list(keep_float32), deltas=deltas)
        names = list(self._tensors)
        with self._turn:
            with_client(lambda client: self._native.publish(client, names, self._lend().batch, how))
            self._native.forget()
            self._version = version

    def pull(self, version: int | None = None, *, timeout: float = 600, dtype: Any = None) -> int:
        """Overwrites the tensors with the newest whole version, or that one, and gives its number.

        It waits up to `timeout` seconds for it. `dtype` lets float32 go into tensors of that dtype.
        """
        how = _whole_numbers(version=version)
        how.update(timeout=timeout, dtype=_name_of(dtype))

        def pull(client: _core.Client) -> int:
            with self._lend(inputs=0) as loan:
                return self._native.pull(client, list(self._tensors), loan.batch, how)

        with self._turn:
            writes = self._native.writes()
            try:
                self._version = pulled = with_client(pull)
            except BaseException:
                if self._native.writes() != writes:
                    self._native.forget()
                    self._version = None
                raise
            finally:
                self._bytes_read = self._native.bytes_read()
        return pulled

    def withdraw(self) -> None:
        """Deletes every version of this name. They otherwise outlast their trainers."""
        with_client(lambda client: _core.Weights.withdraw(client, self.name))

    def _lend(self, inputs: int | None = None) -> Loan:
        tensors = list(map(_dtensor.local, self._tensors.values()))
        return Loan(tensors, list(self._tensors), inputs)


def _ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is not None and world_size is not None:
        return rank, world_size
    if rank is not None or world_size is not None:
        raise InvalidInputError("only one of `rank` and `world_size` is given. Give both")
    return _meeting.torch_ranks() or (0, 1)


def _whole_numbers(**numbers: int | None) -> dict[str, Any]:
    for name, number in numbers.items():
        if number is not None and not 0 <= number < 1 << 64:
            raise InvalidInputError(f"`{name}` is {number}. Give a whole number, from 0")
    return numbers


def _name_of(dtype: Any) -> str | None:
    """Takes torch's dtype, numpy's, or a name."""
    return None if dtype is None else str(getattr(dtype, "__name__", dtype))
