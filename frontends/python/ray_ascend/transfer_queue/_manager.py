"""TransferQueue's two plug-in points: what starts a back end, and what serves a client."""

import asyncio
import atexit
import contextlib
import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from tensordict import TensorDict
from transfer_queue.metadata import BatchMeta, extract_field_schema
from transfer_queue.storage import (
    AsyncSimpleStorageManager,
    StorageKeyNotFoundError,
    StorageManager,
    StorageManagerFactory,
)
from transfer_queue.storage.bootstrap import StorageBootstrapProvider

from .. import _line
from .._sample_keeper import SampleKeeper
from .._store import check_not_forked, start_store
from ..errors import Error, ExpiredError, InvalidInputError
from . import _cells

BACKEND = "RayAscend"
_KEEPER = (
    "the keeper of TransferQueue's samples, which ends with the process that first called `init`"
)
_KEEPER_TIMEOUT = 120
_CLOSING_TIMEOUT = 10
# A checkpoint has files of this many samples of one field.
_SAMPLES_IN_A_FILE = 1024

# The keepers that this process has started. Each ends with its actor's handle.
_started: dict["_Keeper", Any] = {}
# Each is stopped with the client that `init` made next, and not with any that a program adds.
_with_closer: set["_Keeper"] = set()


class MissingSampleError(ExpiredError, StorageKeyNotFoundError):  # type: ignore[misc]
    """A sample has been cleared, or lacks a field that was asked for."""


@dataclasses.dataclass(frozen=True)
class _Keeper:
    """It travels in the configuration. Unpickling it imports this module, which registers the back
    end in every process that joins."""

    address: _line.Address


@StorageBootstrapProvider.register_provider(BACKEND)
def _start(config: Any) -> _Keeper:
    start_store()
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor = ray.remote(SampleKeeper).options(num_cpus=0, scheduling_strategy=here).remote()
    serving = actor.serve.remote(ray.util.get_node_ip_address())
    keeper = _Keeper(ray.get(serving, timeout=_KEEPER_TIMEOUT))
    _started[keeper] = actor
    # Ray has registered its shutdown already, so this runs before that.
    atexit.register(_stop, keeper)
    # OmegaConf would take a dataclass apart, but leaves a set alone.
    config.backend[BACKEND] = {"keeper": frozenset([keeper])}
    return keeper


def _stop(keeper: _Keeper | None) -> None:
    if keeper is not None and (actor := _started.pop(keeper, None)) and ray.is_initialized():
        # Failing that, the objects go with the keeper's leases.
        with contextlib.suppress(Error):
            _line.Line(keeper.address, _KEEPER, _CLOSING_TIMEOUT).call("clear_all")
        ray.kill(actor)


@StorageManagerFactory.register(BACKEND)
class RayAscendStorageManager(StorageManager):  # type: ignore[misc]
    _closes: _Keeper | None = None

    def __init__(self, controller_info: Any, config: Any, zmq_context: Any = None) -> None:
        check_not_forked()
        [keeper] = config["keeper"]
        if keeper in _started and keeper not in _with_closer:
            _with_closer.add(keeper)
            self._closes = keeper
        self._keeper = _line.Line(keeper.address, _KEEPER, _KEEPER_TIMEOUT)
        self._has_put = False
        super().__init__(controller_info, config, zmq_context)

    async def put_data(
        self, data: TensorDict, metadata: BatchMeta, data_parser: Callable[[Any], Any] | None = None
    ) -> None:
        samples = metadata.global_indexes
        if not samples:
            return
        schema = extract_field_schema(data)
        fields = dict(data.items())
        parsed = fields if data_parser is None else _parse(fields, data_parser)
        await asyncio.to_thread(self._put, parsed, samples)
        await self.notify_data_update(metadata.partition_ids[0], samples, schema)

    async def get_data(self, metadata: BatchMeta) -> TensorDict:
        samples, fields = metadata.global_indexes, metadata.field_names
        if not (samples and fields):
            return TensorDict({}, len(samples))
        columns = await asyncio.to_thread(self._get, fields, samples, _cells.as_batch)
        return TensorDict(columns, len(samples))

    async def clear_data(self, metadata: BatchMeta) -> None:
        await asyncio.to_thread(self._keeper.call, "clear", metadata.global_indexes)

    async def save_checkpoint(self, checkpoint_dir: str) -> None:
        await asyncio.to_thread(self._save, Path(checkpoint_dir, BACKEND))

    async def load_checkpoint(self, checkpoint_dir: str) -> None:
        await asyncio.to_thread(self._load, Path(checkpoint_dir, BACKEND))

    def close(self) -> None:
        _stop(self._closes)
        super().close()

    def _put(self, fields: dict[str, Any], samples: list[int]) -> None:
        owner, columns = _cells.store(fields, len(samples))
        self._keeper.call("keep", owner.handle, columns, samples, not self._has_put)
        self._has_put = True
        owner.abandon()

    def _get(self, fields: list[str], samples: list[int], join: _cells.Join) -> dict[str, Any]:
        tried = None
        while True:
            handles, found = self._keeper.call("find", fields, samples)
            for field, columns in found.items():
                _check_complete(field, samples, [positions for positions, _ in columns.values()])
            try:
                return _cells.gather(handles, found, join)
            except ExpiredError:
                # Otherwise a sample may only have been overwritten meanwhile.
                if handles == tried:
                    raise
                tried = handles

    def _save(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        for number, (field, all_samples) in enumerate(self._keeper.call("samples").items()):
            for start in range(0, len(all_samples), _SAMPLES_IN_A_FILE):
                samples = all_samples[start : start + _SAMPLES_IN_A_FILE]
                values = self._get([field], samples, _cells.as_list)[field]
                torch.save((field, samples, values), folder / f"{number}-{start}.pt")

    def _load(self, folder: Path) -> None:
        if not folder.is_dir():
            raise InvalidInputError(f"there is no {folder}. Use the back end that saved it")
        self._keeper.call("clear_all")
        for file in folder.glob("*.pt"):
            field, samples, values = torch.load(file, weights_only=False)
            self._put({field: values}, samples)


# By this, TransferQueue knows that samples end with the job, and puts them in every checkpoint.
AsyncSimpleStorageManager.register(RayAscendStorageManager)


def _check_complete(field: str, samples: list[int], positions: list[list[int]]) -> None:
    if sum(map(len, positions)) < len(samples):
        missing = [samples[at] for at in sorted(set(range(len(samples))).difference(*positions))]
        raise MissingSampleError(
            f"{len(missing)} of the samples lack the field {field!r}, such as those of the indexes "
            f"{missing[:5]}. They have been cleared, or it was never put"
        )


def _parse(fields: dict[str, Any], parser: Callable[[Any], Any]) -> dict[str, Any]:
    """Gives the parser what TransferQueue promises it: dense tensors, and lists for all else."""

    def as_promised(value: Any) -> Any:
        is_dense = isinstance(value, torch.Tensor) and not value.is_nested
        return value.clone() if is_dense else _cells.samples_of(value)

    parsed = parser({field: as_promised(value) for field, value in fields.items()})
    if not isinstance(parsed, dict) or parsed.keys() != fields.keys():
        raise InvalidInputError(f"`data_parser` must return a dict with the keys {list(fields)}")
    return parsed


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """TransferQueue warns that it cannot close an unknown back end. Ours closes itself."""
    return f"_TQ_STORAGE with key {BACKEND} " not in record.getMessage()


logging.getLogger("transfer_queue.interface").addFilter(_is_worth_logging)
