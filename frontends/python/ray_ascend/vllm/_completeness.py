"""Refuses a checkpoint that vLLM would load in silence, but that is not the model's."""

import math
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ..errors import InvalidInputError
from ._rehearsal import Checkpoint, Rehearsal
from ._saved_names import TIED_HEAD, names_in_memory

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_MOST_NAMED = 8


def check_nothing_is_missing(
    model: Any, config: Any, checkpoint: Checkpoint, rehearsal: Rehearsal
) -> None:
    """Call it while the model is in its checkpoint's layout. vLLM itself counts a fused parameter
    as loaded once any one of its parts is."""
    parameters = dict(model.named_parameters())
    counts = {
        name: sum(math.prod(place.shape) for place in rehearsal.written.get(name, ()))
        for name in parameters
    }
    # Padding looks like a missing part, so a padded parameter is held to the best of its kind.
    best: dict[Any, int] = {}
    for name, parameter in parameters.items():
        kind = (_family(name), parameter.shape)
        best[kind] = max(best.get(kind, 1), counts[name])

    for name, parameter in parameters.items():
        module = model.get_submodule(name.rpartition(".")[0])
        is_padded = name in rehearsal.wiped or _pads_experts(module)
        needed = best[_family(name), parameter.shape] if is_padded else parameter.numel()
        if counts[name] >= min(needed, parameter.numel()):
            continue
        if counts[name] or not (name in rehearsal.reported or _is_optional(name, model, config)):
            guesses = sorted(set(_likely_sources(name, config, rehearsal)) - checkpoint.keys())
            listed = ", ".join(map(repr, guesses[:_MOST_NAMED]))
            raise InvalidInputError(
                f"the trainers give {counts[name]} of the {parameter.numel()} elements of vLLM's "
                f"{name!r}{f', and seem to lack {listed}' if listed else ''}. Give every tensor of "
                "the model, frozen ones too"
            )


def check_no_bias_is_dropped(config: Any, checkpoint: Checkpoint, used: set[str]) -> None:
    """`used` has the names that any worker reads. Quantized checkpoints do have spare biases."""
    for name in checkpoint if config.quantization is None else ():
        if name.endswith(".bias") and name not in used and name[:-4] + "weight" in used:
            raise InvalidInputError(
                f"the trainers have {name!r}, but that layer has no bias in vLLM's model. Use one "
                "configuration on both sides"
            )


def ties(
    model: Any, checkpoint: Checkpoint, rehearsal: Rehearsal, used: set[str]
) -> dict[str, str]:
    """The embedding's name, with that of an output layer which vLLM skips as tied to it."""
    heads = [name for name in checkpoint if name not in used and name.endswith(TIED_HEAD)]
    embeddings = [
        source
        for name, places in (rehearsal.written.items() if heads else ())
        if is_vocabulary(model, name)
        for sources in places.values()
        for source in sources
    ]
    for head in heads:
        alike = {one for one in embeddings if checkpoint[one] == checkpoint[head]}
        if len(alike) == 1:
            return {alike.pop(): head}
    return {}


def is_vocabulary(model: Any, name: str) -> bool:
    return isinstance(model.get_submodule(name.rpartition(".")[0]), VocabParallelEmbedding)


def _family(name: str) -> str:
    return _NUMBER.sub("", name)


def _pads_experts(module: Any) -> bool:
    experts = getattr(module, "moe_config", None)
    sizes = ("hidden_dim", "intermediate_size_per_partition")
    return any(getattr(experts, f"{one}_unpadded", 0) != getattr(experts, one, 0) for one in sizes)


def _is_optional(name: str, model: Any, config: Any) -> bool:
    """Whether vLLM makes the parameter itself, or has been told that no update brings it."""
    path, _, last = name.rpartition(".")
    method = getattr(model.get_submodule(path), "quant_method", None)
    is_derived = getattr(method, "uses_meta_device", False) and not last.endswith(
        ("weight", "bias")
    )
    kept = getattr(config, "sleep_preserve_parameter_names", ())
    return (
        isinstance(method, BaseKVCacheMethod)
        or is_derived
        or last == "input_scale_ub"
        or any(fnmatchcase(name, pattern) for pattern in kept)
    )


def _likely_sources(name: str, config: Any, rehearsal: Rehearsal) -> Iterator[str]:
    """The names from which other layers fill this parameter, or else those beside it."""
    layer = _NUMBER.search(name)
    alike = [one for one in rehearsal.written if one != name and _family(one) == _family(name)]
    sources = {s for one in alike for some in rehearsal.written[one].values() for s in some}
    if layer and sources:
        yield from (_NUMBER.sub(layer[0], source, count=1) for source in sources)
        return
    parent = name.rsplit(".", 2)[0]
    yield from (one for one in names_in_memory(config.hf_config) if one.rsplit(".", 2)[0] == parent)
