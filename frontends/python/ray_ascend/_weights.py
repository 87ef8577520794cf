"""Getting a model's weights from trainers into workers."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from . import _background, _core, _dtensor, _fsdp1, _meeting, _megatron, _model, _npu, _tensors
from ._following import DictTensors
from ._layout import Layout
from ._lending import Loan
from ._renaming import Renaming
from ._store import with_client
from .errors import Error, InvalidInputError

_ALONE: dict[str, Any] = {"rank": 0, "world_size": 1, "job": None}
_BRIEF_TIMEOUT = 10


class Weights:
    """One process's share of the weights that a job knows by `name`.

    `tensors` is a torch module, whose parameters and persistent buffers are looked up at each call,
    or a dict of tensors. Nothing is copied: `publish` and `send` read them, and `pull` and
    `receive` overwrite them. One that `layout` lacks is the whole of its own name, or for a DTensor
    what its placements say.

    Names lose the prefixes of `torch.compile`, activation checkpointing and DDP. `rename` is then
    given each, and returns the name to use in its place, or `None` to leave that tensor out. A
    dict's names still have DDP's `module.` there, which could be a child's.

    It also takes a Megatron-Core model's `sharded_state_dict()`, and gives that Hugging Face's
    names. `config` is then the model's on Hugging Face, in any form that `Layout.vllm` takes.
    """

    def __init__(
        self,
        name: str,
        tensors: Any,
        layout: Layout | None = None,
        *,
        config: Any = None,
        rename: Callable[[str], str | None] | None = None,
    ) -> None:
        self.name = name
        self._renaming = Renaming(rename)
        self._warned_of: object = None
        self._given_layout = {} if layout is None else dict(layout._entries)
        self._native = _core.Weights(name, _core.Layout(list(self._given_layout.values())))
        # How each DTensor was placed, or the source's own entries, at the last `set_layout`.
        self._placed: object = {}
        self._version: int | None = None
        self._bytes_read = 0
        self._bytes_by_route = dict(self._native.bytes_by_route())
        self._turn = _background.Turn()
        self._at_exit: _npu.AtExit | None = None
        self._source = _source_of(tensors, layout, config)
        if isinstance(self._source, DictTensors):
            self._lay_out(self._renaming.apply(self._source.given))
        elif rename is not None and not isinstance(self._source, _model.ModuleTensors):
            raise InvalidInputError("a `sharded_state_dict()` has its own names. Give no `rename`")

    @property
    def version(self) -> int | None:
        """The version last given or taken. There is none after a write that failed midway."""
        return self._version

    @property
    def bytes_read(self) -> int:
        """What its pulls and receives have copied."""
        return self._bytes_read

    @property
    def bytes_by_route(self) -> dict[str, int]:
        """What its sends and receives have moved by `ipc`, `hccl`, `ring` and `store`."""
        return dict(self._bytes_by_route)

    @property
    def not_taken(self) -> list[str]:
        """The published tensors of which its last pull took nothing."""
        with self._turn.within(_BRIEF_TIMEOUT):
            return with_client(self._native.not_taken)

    def newest(self) -> int | None:
        """The number of the newest whole version, if there is one. It only looks."""
        return with_client(lambda client: _core.Weights.newest(client, self.name))

    def published(
        self, version: int | None = None, *, timeout: float = 600
    ) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The dtype and whole shape of each tensor of the newest version, or of that one."""
        call = _pulling({**_ALONE, "timeout": timeout}, version, None, False)
        found = with_client(lambda client: _core.Weights.published(client, self.name, call))
        return {name: (dtype, tuple(shape)) for name, dtype, shape in found}

    def publish(
        self,
        version: int,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        dtype: Any = None,
        keep_float32: Iterable[str] = (),
        deltas: bool = False,
        keep: int | None = None,
        attempt: int | None = None,
        timeout: float = 600,
    ) -> None:
        """Stores a snapshot as this rank's share of `version`.

        Every rank makes this call, which returns once the version is whole, or fails in all. It
        waits up to `timeout` seconds for the others. Ranks that give one `attempt` don't wait.

        The ranks are by default those of torch.distributed, or just this one. `dtype` casts the
        floats but for `keep_float32`, and `deltas` lets workers read only what changed. `keep`
        holds the last so many versions for workers that lag.
        """
        who = _who(rank, world_size) or dict(_ALONE)
        who.update(_whole_numbers(attempt=attempt), timeout=timeout)
        to_keep = _listed_once(keep_float32)

        def publish(client: _core.Client) -> None:
            with self._telling_failure(client, "publish", who):
                _whole_numbers(version=version, keep=keep)
                uncast = to_keep()
                if uncast and self._renaming.is_set:
                    self._current(to_write=False)  # It learns the new names.
                    uncast = self._renaming.of(uncast)
                call = _core.Publishing(who, version, _dtype(dtype), uncast, deltas, keep)
            with self._telling_failure(client, "publish", who, version):
                loan = self._lend_as(version)
            self._native.publish(client, call, loan)

        with self._turn.within(timeout):
            with_client(publish)
            self._native.forget()
            self._version = version

    def pull(
        self,
        version: int | None = None,
        *,
        team: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        timeout: float = 600,
        dtype: Any = None,
        strict: bool = False,
    ) -> int:
        """Overwrites the tensors with the newest whole version, or that one, and gives its number.

        Workers that each hold a part of the model name the version, or all give one `team`. A team
        takes one version or fails as a whole, and its ranks are by default torch.distributed's.

        It waits up to `timeout` seconds. `dtype` lets any of float32, bfloat16 and float16 go into
        tensors of that dtype. `strict` refuses a version of which any tensor would be `not_taken`.
        """
        who = {**_who_in(team, rank, world_size), "team": team, "timeout": timeout}
        with self._turn.within(timeout):
            return self._pull(who, version, dtype, strict)

    async def pull_async(
        self,
        version: int | None = None,
        *,
        team: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        timeout: float = 600,
        dtype: Any = None,
        strict: bool = False,
    ) -> int:
        """Like `pull`, on another thread. Compute nothing with the tensors meanwhile.

        Nothing is written once a cancellation has returned. If writing had begun, it either ends
        first or leaves `version` as `None`.
        """
        who = {**_who_in(team, rank, world_size), "team": team, "timeout": timeout}
        pull = functools.partial(self._pull, who, version, dtype, strict)
        return await _background.cancellable(self._turn, timeout, pull)

    def prefetch(
        self,
        version: int | None = None,
        *,
        timeout: float = 600,
        dtype: Any = None,
        strict: bool = False,
    ) -> _background.Prefetch:
        """Begins to bring this worker's share of the newest version, or of that one, to its host.

        It returns at once, writes no tensor, and ends an earlier prefetch. Await what it returns,
        or call its `result()`, for the version's number. A pull of that version with the same
        `dtype` and `strict` is then one local copy. The share's host memory is kept for the next.
        """
        call = _pulling({**_ALONE, "timeout": timeout}, version, dtype, strict)

        def start(client: _core.Client) -> _core.Prefetch:
            # Looking the tensors up would disturb a model that is computing.
            if started := self._native.prefetch_as_before(client, call):
                return started
            loan = _lend(self._current(to_write=True), inputs=None)
            return self._native.prefetch(client, call, loan)

        return _background.Prefetch(self._turn, timeout, functools.partial(with_client, start))

    def send(
        self,
        version: int,
        *,
        workers: int,
        rank: int | None = None,
        world_size: int | None = None,
        dtype: Any = None,
        avoid: Iterable[str] = (),
        timeout: float = 600,
    ) -> None:
        """Sends this rank's share of `version` straight to so many workers, while they `receive`.

        Every rank makes this call, and the ranks are by default as for `publish`. A refusal by a
        trainer or a worker fails it in all. A lost worker is named in the error, and the others
        still get the version. It waits up to `timeout` seconds for them, and for each step.

        `dtype` lets floats go into the workers' tensors of that dtype. `avoid` names routes that
        are not to be taken, as `bytes_by_route` does.
        """
        who = _who(rank, world_size) or dict(_ALONE)
        who.update(_whole_numbers(workers=workers), timeout=timeout)
        to_avoid = _listed_once(avoid)

        def send(client: _core.Client) -> None:
            with self._telling_failure(client, "send", who):
                _whole_numbers(version=version)
                call = _core.Sending(who, version, _dtype(dtype), to_avoid())
            with self._telling_failure(client, "send", who, version):
                loan = self._lend_as(version)
            self._native.send(client, call, loan)

        with self._turn.within(timeout), self._using_routes():
            with_client(send)
            self._native.forget()
            self._version = version

    def receive(
        self, *, rank: int | None = None, world_size: int | None = None, timeout: float = 600
    ) -> int:
        """Overwrites the tensors with what the trainers `send` meanwhile, and gives its version.

        The ranks number all the workers that are sent to, and are by default those of
        torch.distributed, or just this one. It waits up to `timeout` seconds for the trainers, and
        for each step.
        """
        who = {**(_who(rank, world_size) or _ALONE), "timeout": timeout}

        def receive(client: _core.Client) -> int:
            write = functools.partial(self._native.receive, client, who)
            return self._write(write, self._telling_failure(client, "receive", who))

        with self._turn.within(timeout), self._using_routes():
            self._version = received = with_client(receive)
        return received

    def withdraw(self) -> None:
        """Deletes every version of this name. They otherwise outlast their trainers."""
        with_client(lambda client: _core.Weights.withdraw(client, self.name))

    def _pull(self, who: dict[str, Any], version: int | None, dtype: Any, strict: bool) -> int:
        def pull(client: _core.Client) -> int:
            with self._telling_failure(client, "pull", who):
                call = _pulling(who, version, dtype, strict)
            write = functools.partial(self._native.pull, client, call)
            return self._write(write, self._telling_failure(client, "pull", who))

        self._version = pulled = with_client(pull)
        # A team's workers are expected to hold only some of the tensors each.
        left = self._native.some_not_taken() if who["world_size"] == 1 else None
        if left is not None and left[0] and left != self._warned_of:
            message = "the pull of %r has left %d of the published tensors, such as %s"
            logging.getLogger("ray_ascend").warning(message, self.name, *left)
        self._warned_of = left
        return pulled

    @contextlib.contextmanager
    def _telling_failure(
        self, client: _core.Client, call: str, who: dict[str, Any], version: int | None = None
    ) -> Iterator[None]:
        """Passes a failure on to the other ranks, which would otherwise wait for this one."""
        try:
            yield
        except Exception as error:
            why = str(error) if isinstance(error, Error) else repr(error)
            self._native.refuse(client, call, who, version, why)
            raise

    def _write(
        self, write: Callable[[Loan], int], telling_failure: AbstractContextManager[None]
    ) -> int:
        with telling_failure:
            tensors = self._current(to_write=True)
            loan = _lend(tensors, inputs=0)
        writes = self._native.writes()
        try:
            with loan:
                return write(loan)
        except BaseException:
            if self._native.writes() != writes:
                self._native.forget()
                self._version = None
            raise
        finally:
            self._bytes_read = self._native.bytes_read()
            if self._native.writes() != writes:
                _model.note_written(tensors.values())

    @contextlib.contextmanager
    def _using_routes(self) -> Iterator[None]:
        if self._at_exit is None:
            self._at_exit = _npu.AtExit(functools.partial(_close_routes, self._native, self._turn))
        try:
            yield
        finally:
            self._bytes_by_route = dict(self._native.bytes_by_route())

    def _lend_as(self, version: int) -> Loan:
        if self._source.is_frozen and self._version not in (None, version):
            raise InvalidInputError(_fsdp1.STALE_REFUSAL)
        return _lend(self._current(to_write=False), inputs=None)

    def _current(self, *, to_write: bool) -> dict[str, Any]:
        tensors = self._renaming.apply(self._source.current(to_write=to_write))
        if (entries := self._source.entries(to_write=to_write)) is None:
            self._lay_out(tensors)
        elif entries is not self._placed:
            self._native.set_layout(_core.Layout(entries))
            self._placed = entries
        return tensors

    def _lay_out(self, tensors: dict[str, Any]) -> None:
        """Gives the native half the pieces of the DTensors, if they are not placed as before."""
        laid_out = set(_core.Weights.names_like(list(self._given_layout), []))
        if laid_out:
            names = _core.Weights.names_like(list(tensors), list(laid_out))
            tensors = dict(zip(names, tensors.values(), strict=True))
        placed = {
            name: (tensor.shape, tensor.placements, tensor.device_mesh)
            for name, tensor in tensors.items()
            if name not in laid_out and _dtensor.is_dtensor(tensor)
        }
        if placed != self._placed:
            is_fsdp2 = self._source.is_fsdp2()
            entries = [_dtensor.entry(name, tensors[name], is_fsdp2) for name in placed]
            self._native.set_layout(_core.Layout([*self._given_layout.values(), *entries]))
            self._placed = placed


def _source_of(tensors: Any, layout: Layout | None, config: Any) -> _model.Source:
    if _megatron.is_sharded_state(tensors):
        if layout is not None:
            raise InvalidInputError("a `sharded_state_dict()` says what it holds. Give no `layout`")
        return _megatron.MegatronTensors(tensors, config)
    if config is not None:
        raise InvalidInputError("`config` is for Megatron-Core. Give its `sharded_state_dict()`")
    if isinstance(tensors, _model.Source):
        return tensors
    is_module = isinstance(tensors, _tensors.loaded("torch.nn.Module"))
    return _model.ModuleTensors(tensors) if is_module else DictTensors(tensors)


def _close_routes(native: _core.Weights, turn: _background.Turn) -> None:
    """They may hold a communicator, or memory on an NPU."""
    if not turn.lock.locked():
        native.close()


def _lend(tensors: dict[str, Any], inputs: int | None) -> Loan:
    return Loan(list(map(_dtensor.local, tensors.values())), list(tensors), inputs)


def _who(rank: int | None, world_size: int | None) -> dict[str, Any] | None:
    """The ranks that are given, or else torch.distributed's, if there are any."""
    if (rank is None) != (world_size is None):
        raise InvalidInputError("only one of `rank` and `world_size` is given. Give both")
    own = _meeting.torch_ranks()
    if rank is None:
        if own is None:
            return None
        rank, world_size = own
    is_whole_job = own is not None and 1 < own[1] == world_size
    job = _meeting.torch_job() if is_whole_job else None
    return {**_whole_numbers(rank=rank, world_size=world_size), "job": job}


def _who_in(team: str | None, rank: int | None, world_size: int | None) -> dict[str, Any]:
    if team is None and (rank is not None or world_size is not None):
        raise InvalidInputError("`rank` and `world_size` are a team's. Give `team` too")
    who = _ALONE if team is None else _who(rank, world_size)
    if who is None:
        raise InvalidInputError("torch.distributed gives no ranks. Give `rank` and `world_size`")
    return who


def _whole_numbers(**numbers: int | None) -> dict[str, Any]:
    for name, number in numbers.items():
        if number is not None and not 0 <= number < 1 << 64:
            raise InvalidInputError(f"`{name}` is {number}. Give a whole number, from 0")
    return numbers


def _listed_once(names: Iterable[str]) -> Callable[[], list[str]]:
    """A call may be tried twice, and a generator would be empty the second time."""
    return functools.cache(lambda: [names] if isinstance(names, str) else list(names))


def _pulling(who: dict[str, Any], version: int | None, dtype: Any, strict: bool) -> _core.Pulling:
    _whole_numbers(version=version)
    return _core.Pulling(who, version, _dtype(dtype), strict)


def _dtype(dtype: Any) -> str | None:
    """Takes torch's dtype, numpy's, or a name."""
    return None if dtype is None else str(getattr(dtype, "__name__", dtype))
