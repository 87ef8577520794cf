"""Gives vLLM the tensors of a transformers model as its `save_pretrained` would have.

In memory those differ from the checkpoint's: a layer's experts are one stack, for example.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from .. import _views
from ._rehearsal import Checkpoint, LoadWeights

TIED_HEAD = "lm_head.weight"


@dataclass
class _Cut:
    """How a saved tensor is made of one in memory, by steps that vLLM's planner can follow."""

    name: str
    box: tuple[slice, ...]
    order: list[int]
    shape: tuple[int, ...]


def without_tied_head(load_weights: LoadWeights, config: Any) -> LoadWeights:
    """A tied output layer is not saved, and some of vLLM's models refuse it."""
    if not getattr(config, "tie_word_embeddings", False):
        return load_weights
    return lambda tensors: load_weights(one for one in tensors if one[0] != TIED_HEAD)


def converting(load_weights: LoadWeights, config: Any, listed: Checkpoint) -> LoadWeights | None:
    """`load_weights` for the names in memory. There is none if they are the saved ones."""
    cuts = _cuts(config, listed)
    if not cuts:
        return None

    def converted(tensors: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        for name, tensor in tensors:
            for cut in cuts[name]:
                yield cut.name, tensor[cut.box].permute(cut.order).reshape(cut.shape)

    return lambda tensors: load_weights(converted(tensors))


def names_in_memory(config: Any) -> list[str]:
    """Those that a transformers model has, if there is one for this configuration."""
    model = _blank_model(config)
    if model is None:
        return []
    is_tied = getattr(config, "tie_word_embeddings", False)
    return [name for name in model.state_dict() if not (is_tied and name == TIED_HEAD)]


def _blank_model(config: Any) -> Any:
    with contextlib.suppress(Exception), torch.device("meta"):
        return getattr(transformers, config.architectures[0])(config)


def _cuts(config: Any, listed: Checkpoint) -> dict[str, list[_Cut]]:
    blanks = {name: torch.empty(one.shape, device="meta") for name, one in listed.items()}
    model = _blank_model(config)
    try:
        with _views.without_copies():
            saved = transformers.core_model_loading.revert_weight_conversion(model, dict(blanks))
    except Exception:  # There is no such model, or these are not its tensors.
        return {}
    names = {blank.untyped_storage(): name for name, blank in blanks.items()}
    cuts = defaultdict(list)
    for name, view in saved.items():
        source = names.get(view.untyped_storage())
        if source is None or (cut := _cut(name, view, blanks[source])) is None:
            return {}
        cuts[source].append(cut)
    return cuts if saved.keys() != listed.keys() and len(cuts) == len(listed) else {}


def _cut(name: str, view: Any, whole: Any) -> _Cut | None:
    axes = {whole.stride(axis): axis for axis in range(whole.dim()) if whole.size(axis) > 1}
    long = [(size, by) for size, by in zip(view.shape, view.stride(), strict=True) if size > 1]
    lengths = {axes.get(stride, -1): size for size, stride in long}
    starts = _views.position(view.storage_offset(), whole.stride())
    box = tuple(slice(at, at + lengths.get(axis, 1)) for axis, at in enumerate(starts))
    if whole[box].numel() != view.numel():
        return None
    order = [*lengths, *(axis for axis in range(whole.dim()) if axis not in lengths)]
    return _Cut(name, box, order, tuple(view.shape))
