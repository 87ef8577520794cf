"""Takes a version into one worker's model, in step with the engine's other workers."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.model_loader import reload as vllm_reload

from .. import _core
from .._lending import Loan
from .._store import with_client
from ..errors import Error, ExpiredError, InvalidInputError
from . import _plan, _team
from ._rehearsal import Checkpoint, Listed, named_tensors
from ._reload import Reload, keeping_parameters

# An update to the newest version starts over so often, if the trainers free each before it is done.
_MOST_TRIES = 16

# vLLM shows only what is logged under its own name.
_log = init_logger("vllm.ray_ascend")


class Updater:
    def __init__(self, name: str, timeout: float, reload: Reload) -> None:
        self.name, self._timeout, self._reload = name, timeout, reload
        self._intake = _core.Intake(name)
        self._fingerprint: int | None = None
        self._checkpoint: Checkpoint = {}
        self._plan: _plan.Plan | None = None
        self._has_written = False
        # Whether a failed update has written some worker, and none has succeeded since.
        self.is_spoilt = False

    def pull(self, version: int | None) -> None:
        def find(client: _core.Client) -> str:
            return self._intake.find(client, version, self._timeout)

        for _ in range(_MOST_TRIES - 1 if version is None else 0):
            try:
                return self._update(find, version)
            except ExpiredError:
                if self.is_spoilt and not self._reload.can_start_over:
                    raise
        self._update(find, version)

    def receive(self, version: int | None, rank: int, workers: int) -> None:
        self._update(lambda to: self._intake.meet(to, rank, workers, self._timeout), version)

    def _update(self, find: Callable[[_core.Client], str], wanted: int | None) -> None:
        self._has_written, bytes_before = False, self._intake.bytes_read()
        try:
            found = _team.together(lambda: with_client(find))[0]
            version, fingerprint = _team.together(lambda: self._intake.choose(found))[0]
            if wanted not in (None, version):
                raise InvalidInputError(f"the trainers send version {version}, and not {wanted}")
            plan = self._plan_for(fingerprint)
            _team.together(lambda: with_client(lambda client: self._check(plan, client)))
            with self._reload.undone_if_it_fails():
                _team.together(lambda: self._load(plan))
                _team.together(self._reload.finish)
        except Error as error:
            self._intake.end(str(error))
            self.is_spoilt |= any(_team.gather(self._has_written))
            raise
        self._intake.end(None)
        self.is_spoilt = False
        taken = self._intake.bytes_read() - bytes_before
        _log.info("Took version %d of the weights %r: %d bytes", version, self.name, taken)

    def _plan_for(self, fingerprint: int) -> _plan.Plan:
        if self._plan is None or fingerprint != self._fingerprint:
            listed = _team.together(lambda: self._list() if _team.is_first() else {})[0]
            if self._plan is None or listed != self._checkpoint:
                self._plan = _plan.make(self._reload, listed)
            self._fingerprint, self._checkpoint = fingerprint, listed
        return self._plan

    def _list(self) -> Checkpoint:
        """Layer by layer, since a layerwise reload keeps a layer's tensors until all have come."""
        tensors = sorted(with_client(self._intake.checkpoint), key=lambda one: _in_order(one[0]))
        return {name: Listed(getattr(torch, dtype), tuple(shape)) for name, dtype, shape in tensors}

    def _check(self, plan: _plan.Plan, client: _core.Client) -> None:
        for step in plan.steps():
            self._intake.check(client, step.native)

    @torch.no_grad()
    def _load(self, plan: _plan.Plan) -> None:
        model, self._has_written = self._reload.model, plan.wipes
        self._reload.start()
        tensors = named_tensors(model)
        for fill in plan.fills:
            fill.apply(tensors)
        if plan.in_place is not None:
            writes, listed = self._intake.writes(), plan.in_place.tensors
            try:
                self._take(plan.in_place, {n: tensors[n].view(listed[n].shape) for n in listed})
            finally:
                self._has_written |= self._intake.writes() != writes
            # vLLM 0.34 keeps no count.
            for name in listed if hasattr(vllm_reload.direct, "mark_loaded") else ():
                vllm_reload.direct.mark_loaded(model, name)
        if plan.batches:
            with keeping_parameters(model):
                plan.load_weights(self._whole_tensors(plan))

    def _whole_tensors(self, plan: _plan.Plan) -> Iterator[tuple[str, Any]]:
        device = self._reload.device if self._reload.device.type == "npu" else "cpu"
        for step, names in plan.batches:
            # Each is new, since a loader may keep it.
            tensors = {
                name: torch.empty(shape, dtype=dtype, device=device)
                for name, (dtype, shape) in step.tensors.items()
            }
            self._take(step, tensors)
            self._has_written = True
            for name in names:
                yield name, tensors.pop(name)

    def _take(self, step: _plan.Step, tensors: dict[str, Any]) -> None:
        def take(client: _core.Client) -> None:
            with Loan(list(tensors.values()), list(tensors), inputs=0) as loan:
                self._intake.take(client, step.native, loan.batch)

        with_client(take)


def _in_order(name: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdigit() else (-1, part) for part in re.split(r"(\d+)", name)]
