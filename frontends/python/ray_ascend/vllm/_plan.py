"""What one worker does for each version of a checkpoint."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.model_executor.model_loader import reload as vllm_reload

from .. import _core, _views
from .._layout import Entry
from ..errors import InvalidInputError
from . import _completeness, _saved_names, _team
from ._rehearsal import Checkpoint, Fill, Listed, LoadWeights, Rehearsal, named_tensors
from ._reload import Reload

# Whole tensors come this much at a time, or one at a time if they are larger.
BATCH_BYTES = 128 << 20
_HALVES = (torch.bfloat16, torch.float16)


@dataclass
class Step:
    """Tensors that are filled together, in name order."""

    tensors: dict[str, Listed]
    native: _core.Step

    @classmethod
    def of(cls, entries: list[Entry], dtypes: dict[str, Any], cast: Any = None) -> "Step":
        tensors = {name: Listed(dtypes[name], tuple(shape)) for name, shape, _ in entries}
        texts = {name: str(one.dtype) for name, one in tensors.items()}
        native = _core.Step(_core.Layout(entries), texts, cast and str(cast))
        return cls(dict(sorted(tensors.items())), native)


@dataclass
class Plan:
    load_weights: LoadWeights
    # Straight into the model's own tensors, after the fills.
    in_place: Step | None = None
    fills: list[Fill] = field(default_factory=list)
    # Whether the reload's start or a fill overwrites weights.
    wipes: bool = False
    # Whole tensors for `load_weights`, with their names in the order to load them in.
    batches: list[tuple[Step, list[str]]] = field(default_factory=list)

    def steps(self) -> list[Step]:
        return [step for step in (self.in_place, *(step for step, _ in self.batches)) if step]


@dataclass
class _Findings:
    rehearsal: Rehearsal
    # By the name of the model's tensor. None of these names is also in `whole`.
    views: dict[str, list[_views.View]] = field(default_factory=lambda: defaultdict(list))
    tensors: dict[str, Listed] = field(default_factory=dict)
    whole: set[str] = field(default_factory=set)
    is_planned: bool = False


def make(reload: Reload, checkpoint: Checkpoint) -> Plan:
    """Every worker calls this at once. It leaves the model as it was, and refuses a checkpoint
    that doesn't fill it."""
    config = reload.config.hf_config
    load_weights = _saved_names.without_tied_head(reload.model.load_weights, config)
    try:
        return _make(reload, checkpoint, load_weights)
    except InvalidInputError:
        converting = _saved_names.converting(load_weights, config, checkpoint)
        if converting is None:
            raise
    return _make(reload, checkpoint, converting)


def _make(reload: Reload, checkpoint: Checkpoint, load_weights: LoadWeights) -> Plan:
    found: list[_Findings] = []

    def look() -> tuple[set[str], set[str]]:
        found.append(_look(reload, checkpoint, load_weights))
        return found[0].rehearsal.used, found[0].rehearsal.used_to_the_end

    used, to_the_end = (set[str]().union(*sets) for sets in zip(*_team.together(look), strict=True))
    _completeness.check_nothing_is_dropped(reload.config, checkpoint, used, to_the_end)
    plans: list[Plan] = []
    _team.together(lambda: plans.append(_steps(reload, checkpoint, load_weights, found[0], used)))
    return plans[0]


def _look(reload: Reload, checkpoint: Checkpoint, load_weights: LoadWeights) -> _Findings:
    model, can_plan = reload.model, reload.can_plan()
    with reload.undone(), Rehearsal(model) as rehearsal:
        reload.start()
        rehearsal.load(load_weights, checkpoint)
        _completeness.check_nothing_is_missing(model, reload.config, checkpoint, rehearsal)
        findings = _Findings(rehearsal)
        if can_plan and (plan := _plan_loads(model, checkpoint, load_weights)):
            _read_plan(plan, checkpoint, named_tensors(model), _half(reload), findings)
    return findings


def _plan_loads(model: Any, checkpoint: Checkpoint, load_weights: LoadWeights) -> Any:
    from vllm.distributed.weight_transfer.base import ParamMeta

    own, model.load_weights = model.load_weights, load_weights
    try:
        # It refuses loaders that combine several tensors. Those get theirs whole.
        with contextlib.suppress(RuntimeError):
            metas = [ParamMeta(name, *listed) for name, listed in checkpoint.items()]
            return vllm_reload.plan_loads(model, metas)
    finally:
        model.load_weights = own


def _half(reload: Reload) -> Any:
    return reload.config.dtype if reload.config.dtype in _HALVES else None


def _read_plan(
    plan: Any, checkpoint: Checkpoint, tensors: dict[str, Any], half: Any, found: _Findings
) -> None:
    found.is_planned = True
    for name, (dtype, shape) in checkpoint.items():
        places = plan.get_dest(name)
        if not places:
            found.whole |= {name} if places is None or name in found.rehearsal.used else set()
            continue
        views = []
        for (box, live), write in zip(places, plan.entries[name].writes, strict=True):
            target = f"{write.module}.{write.tensor}".removeprefix(".")
            held, start = tensors[target], live.storage_offset() - tensors[target].storage_offset()
            is_copied = dtype == live.dtype or (dtype, live.dtype) == (torch.float32, half)
            is_inside = held.is_contiguous() and 0 <= start < held.numel()
            if is_copied and is_inside and held.dtype == live.dtype and live.dim() == len(box):
                ranges = tuple(range(*ends) for ends in box)
                views.append((target, _views.View(name, shape, ranges, start, live.stride())))
                found.tensors[target] = Listed(held.dtype, tuple(held.shape))
        if len(views) < len(places):
            found.whole.add(name)
            continue
        for target, view in views:
            found.views[target].append(view)


def _steps(
    reload: Reload,
    checkpoint: Checkpoint,
    load_weights: LoadWeights,
    found: _Findings,
    used: set[str],
) -> Plan:
    """`used` has the names that any worker reads."""
    rehearsal, plan = found.rehearsal, Plan(load_weights)
    ties = _completeness.ties(reload.model, reload.config, checkpoint, rehearsal, used)
    plan.wipes = bool(rehearsal.wiped)
    if not found.is_planned:
        # A loader may keep a tensor without reading it, so only the other workers' are left out.
        others = (used - rehearsal.used) | set(ties.values())
        found.whole = checkpoint.keys() - others
    else:
        if entries := _entries(found, ties):
            dtypes = {name: one.dtype for name, one in found.tensors.items()}
            plan.in_place = Step.of(entries, dtypes, _half(reload))
        plan.fills = rehearsal.fills
        filled = {fill.place.tensor for fill in plan.fills}
        plan.wipes |= not all(_completeness.is_vocabulary(reload.model, one) for one in filled)
    whole = {name: listed for name, listed in checkpoint.items() if name in found.whole}
    for names in _batches(whole):
        entries = [(name, whole[name].shape, _pieces(name, whole[name], ties)) for name in names]
        plan.batches.append((Step.of(entries, {name: whole[name].dtype for name in names}), names))
    return plan


def _entries(found: _Findings, ties: dict[str, str]) -> list[Entry]:
    """A name whose views make no pieces goes whole, also for the other tensors that it fills."""
    while True:
        entries, whole_before = [], len(found.whole)
        for target, views in found.views.items():
            views = [view.tied_to(ties) for view in views if view.name not in found.whole]
            entry = _views.entry(target, math.prod(found.tensors[target].shape), views)
            if entry is None:
                found.whole.update(view.name for view in views)
            elif views:
                entries.append(entry)
        if len(found.whole) == whole_before:
            return entries


def _pieces(name: str, listed: Listed, ties: dict[str, str]) -> list[_core.Piece]:
    piece = _core.Piece(name, listed.shape)
    return [piece, piece.tied(ties[name])] if name in ties else [piece]


def _batches(tensors: Checkpoint) -> Iterator[list[str]]:
    names: list[str] = []
    total = 0
    for name, (dtype, shape) in tensors.items():
        size = math.prod(shape) * dtype.itemsize
        if names and total + size > BATCH_BYTES:
            yield names
            names, total = [], 0
        names.append(name)
        total += size
    if names:
        yield names
