"""Collectives on HCCL."""

import contextlib
import copy
import os
from typing import Any

from . import _core, _meeting, _npu, _reduction
from ._lending import Loan
from ._store import is_on_ray
from .errors import InvalidInputError


class Communicator:
    """One rank's connection to the other NPUs that take part in its collectives.

    All ranks must call the same collectives in the same order. Each returns when it is done. A CPU
    tensor is copied to the NPU and back. After any failure but a refused argument, and after
    Ctrl-C, every rank must make a new communicator.

    The ranks compare each call first, and raise `GroupFailedError` if they disagree. They cannot
    tell two tensors of one dtype and shape apart, so build a list in the same order on every rank.
    """

    def __init__(
        self,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        address: str | None = None,
        name: str = "default",
        device: int | None = None,
        timeout: float = 300,
    ) -> None:
        """Waits for all ranks. `timeout` is in seconds, and also holds for each operation.

        Ranks that are given meet at `address`, a `host:port` of rank 0, or by `name` in a Ray job.
        Otherwise they are those of torch.distributed, or of `RANK`, `WORLD_SIZE`, `MASTER_ADDR`
        and `MASTER_PORT`. The device is by default torch's current one.
        """
        device = _npu.current_device() if device is None else device
        if device is None:
            device = int(os.environ.get("LOCAL_RANK") or 0) if rank is None else 0
        with _meet(rank, world_size, address, name, timeout) as meeting:
            self._native = _core.Communicator(meeting, device, name, timeout)
        self.rank, self.world_size = self._native.rank, self._native.world_size
        self.device = device
        self._at_exit = _npu.AtExit(self._native.retire)

    def with_timeout(self, timeout: float) -> "Communicator":
        """The same communicator, whose operations may each take so many seconds."""
        other = copy.copy(self)
        other._native = self._native.with_timeout(timeout)
        return other

    def all_reduce(self, tensors: Any, op: Any = "sum") -> None:
        """Combines all ranks' values in place, of one tensor or of each in a list.

        `op` is "sum", "product", "max", "min" or "avg", or torch's `ReduceOp` for one of those.
        """
        self._reduce("all_reduce", [], tensors, op)

    def reduce(self, tensor: Any, root: int = 0, op: Any = "sum") -> None:
        """Like `all_reduce`, but only the tensor of `root` changes."""
        read, written = ([], tensor) if self.rank == root else (tensor, [])
        self._reduce("reduce", read, written, op, root)

    def broadcast(self, tensors: Any, root: int = 0) -> None:
        """Overwrites one tensor, or each in a list, with that of `root`."""
        read, written = (tensors, []) if self.rank == root else ([], tensors)
        self._run("broadcast", read, written, root)

    def all_gather(self, output: Any, tensor: Any) -> None:
        """Gathers each rank's `tensor`, into one tensor that holds them all or into a list."""
        self._run("all_gather", tensor, output)

    def reduce_scatter(self, output: Any, parts: Any, op: Any = "sum") -> None:
        """Combines all ranks' `parts`, one tensor or a list, and gives this rank its own."""
        self._reduce("reduce_scatter", parts, output, op)

    def all_to_all(self, output: Any, tensor: Any) -> None:
        """Sends an equal part of `tensor` to each rank, and receives one from each."""
        self._run("all_to_all", tensor, output)

    def send(self, tensors: Any, to: int) -> None:
        """Sends one tensor or a list, and waits until that rank has received it."""
        self._run("send", tensors, [], to)

    def recv(self, tensors: Any, source: int) -> None:
        """Overwrites one tensor or a list with what `source` sends."""
        self._run("recv", [], tensors, source)

    def barrier(self) -> None:
        """Waits until every rank has called this."""
        self._run("barrier", [], [])

    def abort(self, reason: str = "it was aborted") -> None:
        """Fails the running and all later operations, from any thread."""
        self._native.abort(reason)

    def destroy(self) -> None:
        """Frees HCCL's resources. The other ranks need not call it at the same time."""
        self._native.destroy()

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    def _reduce(self, operation: str, read: Any, written: Any, op: Any, root: int = 0) -> None:
        name = _reduction.name_of(op)
        if name != _reduction.AVERAGE:
            return self._run(operation, read, written, root, name)
        # HCCL has no average.
        inputs, outputs = _as_list(read), _reduction.apart(_as_list(written))
        sums = list(map(_reduction.summable, outputs))
        self._run(operation, list(map(_reduction.summable, inputs)), sums, root)
        _reduction.divide(sums, self.world_size, outputs)

    def _run(self, operation: str, read: Any, written: Any, peer: int = 0, op: str = "sum") -> None:
        if peer < 0:
            raise InvalidInputError(f"there is no rank {peer}. Ranks count from 0")
        inputs = _as_list(read)
        with Loan(inputs + _as_list(written), inputs=len(inputs)) as loan:
            self._native.run(operation, loan.batch, len(inputs), peer, op)


def _as_list(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]


def _meet(
    rank: int | None, world_size: int | None, address: str | None, name: str, timeout: float
) -> contextlib.AbstractContextManager[_core.Meeting]:
    if rank is None and world_size is None and address is None:
        if (ranks := _meeting.torch_ranks()) is None:
            return contextlib.nullcontext(_core.Meeting.from_env())
        return _meeting.through(_meeting.TorchKey(name), *ranks, timeout)
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise InvalidInputError(f"there is no rank {rank} among {world_size}. Give both, from 0")
    if address is None and is_on_ray():
        return _meeting.through(_meeting.RayKey(name), rank, world_size, timeout)
    host, _, port = (address or "").rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise InvalidInputError(f"ranks cannot meet at {address!r}. Give rank 0's `host:port`")
    return contextlib.nullcontext(_core.Meeting(host, int(port), rank, world_size))
