"""TransferQueue's two plug-in points: what starts a back end, and what serves a client."""

import asyncio
import atexit
import contextlib
import dataclasses
import logging
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from tensordict import TensorDict
from transfer_queue.metadata import BatchMeta, extract_field_schema
from transfer_queue.storage import StorageKeyNotFoundError, StorageManager, StorageManagerFactory
from transfer_queue.storage.bootstrap import StorageBootstrapProvider

from .._sample_keeper import SampleKeeper
from .._store import start_store
from ..errors import Error, ExpiredError, InvalidInputError, TimedOutError, UnavailableError
from . import _cells

BACKEND = "RayAscend"
_KEEPER_TIMEOUT = 120
_CLOSING_TIMEOUT = 10
# A checkpoint has files of this many samples of one field.
_SAMPLES_IN_A_FILE = 1024

# The keepers that this process has started, by their names. Each ends with its handle.
_started: dict[str, Any] = {}


class MissingSampleError(ExpiredError, StorageKeyNotFoundError):  # type: ignore[misc]
    """A sample has been cleared, or lacks a field that was asked for."""


@dataclasses.dataclass(frozen=True)
class _KeeperName:
    """It travels in the configuration. Unpickling it imports this module, which registers the back
    end in every process that joins."""

    name: str
    namespace: str


@StorageBootstrapProvider.register_provider(BACKEND)
def _start(config: Any) -> _KeeperName:
    start_store()
    context = ray.get_runtime_context()
    keeper = _KeeperName(f"ray-ascend/samples/{uuid.uuid4().hex}", context.namespace)
    here = NodeAffinitySchedulingStrategy(context.get_node_id(), soft=False)
    placed = ray.remote(SampleKeeper).options(
        name=keeper.name, num_cpus=0, scheduling_strategy=here
    )
    _started[keeper.name] = placed.remote()
    # Ray has registered its shutdown already, so this runs before that.
    atexit.register(_stop, keeper.name)
    ray.get(_started[keeper.name].connect.remote(), timeout=_KEEPER_TIMEOUT)
    # OmegaConf would take a dataclass apart, but leaves a set alone.
    config.backend[BACKEND] = {"keeper": frozenset([keeper])}
    return keeper


def _stop(name: str) -> None:
    keeper = _started.pop(name, None)
    if keeper is not None and ray.is_initialized():
        # Failing that, the objects go with the keeper's leases.
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(keeper.clear_all.remote(), timeout=_CLOSING_TIMEOUT)
            ray.kill(keeper)


@StorageManagerFactory.register(BACKEND)
class RayAscendStorageManager(StorageManager):  # type: ignore[misc]
    def __init__(self, controller_info: Any, config: Any, zmq_context: Any = None) -> None:
        [keeper] = config["keeper"]
        self._keeper_name = keeper.name
        self._keeper = ray.get_actor(keeper.name, keeper.namespace)
        super().__init__(controller_info, config, zmq_context)

    async def put_data(
        self, data: TensorDict, metadata: BatchMeta, data_parser: Callable[[Any], Any] | None = None
    ) -> None:
        samples = metadata.global_indexes
        if not samples:
            return
        schema = extract_field_schema(data)
        fields = dict(data.items())
        await self._put(fields if data_parser is None else _parse(fields, data_parser), samples)
        await self.notify_data_update(metadata.partition_ids[0], samples, schema)

    async def get_data(self, metadata: BatchMeta) -> TensorDict:
        samples, fields = metadata.global_indexes, metadata.field_names
        return TensorDict(await self._get(fields, samples) if samples else {}, len(samples))

    async def clear_data(self, metadata: BatchMeta) -> None:
        await self._ask("clear", metadata.global_indexes)

    async def save_checkpoint(self, checkpoint_dir: str) -> None:
        folder = Path(checkpoint_dir, BACKEND)
        folder.mkdir(parents=True)
        for number, (field, all_samples) in enumerate((await self._ask("samples")).items()):
            for start in range(0, len(all_samples), _SAMPLES_IN_A_FILE):
                samples = all_samples[start : start + _SAMPLES_IN_A_FILE]
                values = _cells.samples_of((await self._get([field], samples))[field])
                torch.save((field, samples, values), folder / f"{number}-{start}.pt")

    async def load_checkpoint(self, checkpoint_dir: str) -> None:
        folder = Path(checkpoint_dir, BACKEND)
        if not folder.is_dir():
            raise InvalidInputError(f"there is no {folder}. Use the back end that saved it")
        await self._ask("clear_all")
        for file in folder.glob("*.pt"):
            field, samples, values = torch.load(file, weights_only=False)
            await self._put({field: values}, samples)

    def close(self) -> None:
        _stop(getattr(self, "_keeper_name", ""))
        super().close()

    async def _put(self, fields: dict[str, Any], samples: list[int]) -> None:
        owner, columns = await asyncio.to_thread(_cells.store, fields, len(samples))
        await self._ask("keep", owner.handle, columns, samples)
        owner.abandon()

    async def _get(self, fields: list[str], samples: list[int]) -> dict[str, Any]:
        tried = None
        while True:
            handles, found = await self._ask("find", fields, samples)
            for field, columns in found.items():
                _check_complete(field, samples, [positions for positions, _ in columns.values()])
            try:
                return await asyncio.to_thread(_cells.gather, handles, found) if fields else {}
            except ExpiredError:
                # Otherwise a sample may only have been overwritten meanwhile.
                if handles == tried:
                    raise
                tried = handles

    async def _ask(self, method: str, *arguments: Any) -> Any:
        answer = getattr(self._keeper, method).remote(*arguments)
        try:
            return await asyncio.wait_for(answer, _KEEPER_TIMEOUT)
        except ray.exceptions.RayTaskError as error:
            raise error.cause if isinstance(error.cause, Error) else error from None
        except ray.exceptions.RayActorError as error:
            raise UnavailableError(
                "the actor that keeps TransferQueue's samples has ended, and they with it. It "
                "lasts as long as the process that first called `init`, and until that closes"
            ) from error
        except asyncio.TimeoutError:
            raise TimedOutError(
                f"the actor that keeps TransferQueue's samples was silent for {_KEEPER_TIMEOUT} s. "
                "Check the node of the process that first called `init`"
            ) from None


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
