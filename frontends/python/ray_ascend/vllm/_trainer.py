"""The trainer's side of the back end, for programs that use vLLM's own trainer API."""

import functools
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from .. import _background, _core, _dtensor, _meeting, _model, _views
from .._layout import Entry
from .._weights import Weights
from ..errors import InvalidInputError
from . import BACKEND, DEFAULT_NAME, DEFAULT_TIMEOUT, _versions

_versions.check(_versions.OLDEST_FOR_TRAINERS)

import torch  # noqa: E402
from vllm.distributed.weight_transfer import base  # noqa: E402


@dataclass
class TrainerInitInfo(base.TrainerInitInfo):  # type: ignore[misc]
    """`trainers` is by default torch.distributed's number of ranks, or 1. With `workers`, the
    weights are sent straight to the so many of one engine, and otherwise they are published."""

    backend: ClassVar[str] = BACKEND

    name: str = DEFAULT_NAME
    trainers: int | None = None
    workers: int | None = None
    dtype: Any = None
    timeout: float = DEFAULT_TIMEOUT


class Engine(base.TrainerWeightTransferEngine):  # type: ignore[misc]
    init_info_cls = TrainerInitInfo

    def __init__(self, info: TrainerInitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender)
        self._info, self._version = info, 0
        self._trainers = info.trainers or (_meeting.torch_ranks() or (0, 1))[1]
        # A `ModuleSource` would leave out the buffers, and gather shards that it can't describe.
        is_module = type(source) is base.ModuleSource
        tensors = source._module if is_module else _Shards(source, info.rank, self._trainers)
        self._weights: Weights | None = Weights(info.name, tensors)

    @classmethod
    def trainer_init(cls, init_info: Any, *, client: Any, source: Any = None) -> "Engine":
        if source is None:
            raise InvalidInputError("there is no `source`. Give a `ModuleSource` of the model")
        # It may be another back end's, with only its name changed.
        names = (one.name for one in fields(TrainerInitInfo) if hasattr(init_info, one.name))
        info = TrainerInitInfo(**{name: getattr(init_info, name) for name in names})
        if info.is_sender:
            client.init_weight_transfer_engine({"name": info.name, "timeout": info.timeout})
        return cls(info, client, source)

    def send_weights(self) -> None:
        """Every rank calls it. Rank 0 returns once the engines have the weights."""
        info, weights = self._info, self._weights
        if weights is None:
            raise InvalidInputError("the engine has been shut down. Call `trainer_init` again")
        self._version += 1
        who: dict[str, Any] = {"rank": info.rank, "world_size": self._trainers}
        who.update(dtype=info.dtype, timeout=info.timeout)
        update = functools.partial(self._update_engines, self._version)
        if info.workers is None:
            weights.publish(self._version, **who)
            if self.is_sender:
                self.client.start_weight_update()
                update()
        elif self.is_sender:
            # Ahead of the send, which would wait out its timeout for an engine that is down.
            self.client.start_weight_update()
            updating = _background.start(Future[None](), update)
            weights.send(self._version, workers=info.workers, **who)
            updating.result()
        else:
            weights.send(self._version, workers=info.workers, **who)

    def shutdown(self) -> None:
        """The last version that was published stays, for engines that start later."""
        self._weights = None

    def _update_engines(self, version: int) -> None:
        self.client.update_weights({"version": version, "workers": self._info.workers})
        self.client.finish_weight_update()


class _Shards(_model.Source):
    """Copies of what any other source yields, since it may use one buffer for all."""

    def __init__(self, source: Any, rank: int, trainers: int) -> None:
        self._source, self._rank, self._trainers = source, rank, trainers
        self._entries: list[Entry] = []

    def current(self, *, to_write: bool) -> dict[str, Any]:
        tensors, entries = {}, []
        for entry, tensor in self._shards():
            tensors[entry[0]] = tensor.detach().clone(memory_format=torch.contiguous_format)
            entries.append(entry)
        if entries != self._entries:
            self._entries = entries
        return tensors

    def entries(self, *, to_write: bool) -> list[Entry]:
        return self._entries

    def _shards(self) -> Iterator[tuple[Entry, Any]]:
        source = self._source
        if not hasattr(source, "iter_local"):
            held = getattr(source, "held_names", lambda: None)()
            owners = range(self._trainers) if held is None else [self._rank]
            for name, tensor in source:
                if tensor is not None:
                    yield self._share(name, tensor, list(owners))
            return
        metas = {meta.name: meta for meta in source.metadata}
        is_local = source.implements_iter_local()
        for name, tensor in source.iter_local() if is_local else source.iter_full():
            meta = metas[name]
            owners, tensor = list(meta.owners or range(self._trainers)), tensor.to(meta.dtype)
            if is_local and meta.placements:
                strides = torch.empty(meta.mesh_shape, device="meta").stride()
                place = (meta.placements, _views.position(owners.index(self._rank), strides))
                shapes = (tuple(tensor.shape), meta.shape)
                entry = _dtensor.shard_entry(name, *shapes, *place, meta.mesh_shape, is_fsdp2=True)
                yield entry, tensor
            else:
                yield self._share(name, tensor, owners)

    def _share(self, name: str, tensor: Any, owners: list[int]) -> tuple[Entry, Any]:
        """Of a tensor that all its owners have whole, each keeps only some rows."""
        whole = {name: tuple(tensor.shape)}
        [entry] = _core.Layout.fsdp2(whole, owners.index(self._rank), len(owners))
        if tensor.dim():
            first = min(len(tensor), owners.index(self._rank) * -(-len(tensor) // len(owners)))
            tensor = tensor.narrow(0, first, entry[1][0])
        return entry, tensor
