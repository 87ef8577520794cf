"""Refuses a checkpoint that vLLM would load in silence, but that is not the model's."""

import math
import re
from fnmatch import fnmatchcase
from typing import Any

from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ..errors import InvalidInputError
from ._rehearsal import Checkpoint, Rehearsal
from ._reload import served_parameters
from ._saved_names import TIED_HEAD, names_in_memory

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_MOST_NAMED = 8
# vLLM and vllm-ascend make these with the model, and fill them later.
_DERIVED = (".input_scale_ub", ".ascend_conv1d_weight")
_GIVE_ALL = "Give every tensor of the model, frozen ones too"


def check_nothing_is_missing(
    model: Any, config: Any, checkpoint: Checkpoint, rehearsal: Rehearsal
) -> None:
    """Call it while the model is in its checkpoint's layout. vLLM itself counts a fused parameter
    as loaded once any one of its parts is."""
    parameters = dict(model.named_parameters())
    # In a layerwise reload, tied parameters are apart, and one of them is loaded for all.
    served = {
        name: id(served_parameters(_module_of(model, name)).get(name.rpartition(".")[2], parameter))
        for name, parameter in parameters.items()
    }
    counts, best = dict.fromkeys(served.values(), 0), dict[Any, int]()
    for name, parameter in parameters.items():
        count = sum(math.prod(place.shape) for place in rehearsal.written.get(name, ()))
        counts[served[name]] = max(counts[served[name]], count)
        kind = (_family(name), parameter.shape)
        best[kind] = max(best.get(kind, 1), count)

    for name, parameter in parameters.items():
        # Padding looks like a missing part, so a padded parameter is held to the best of its kind.
        is_padded = name in rehearsal.wiped or _pads_experts(_module_of(model, name))
        needed = best[_family(name), parameter.shape] if is_padded else parameter.numel()
        if (count := counts[served[name]]) >= min(needed, parameter.numel()):
            continue
        if count or not (name in rehearsal.reported or _is_optional(name, model, config)):
            guesses = _likely_missing(name, config, checkpoint, rehearsal)
            listed = ", ".join(map(repr, guesses[:_MOST_NAMED]))
            raise InvalidInputError(
                f"the trainers give {count} of the {parameter.numel()} elements of vLLM's "
                f"{name!r}{f', and seem to lack {listed}' if listed else ''}. {_GIVE_ALL}"
            )
    # vLLM has buffers of its own too, so transformers says which belong in a checkpoint.
    unwritten = dict(model.named_buffers()).keys() - rehearsal.written.keys() - checkpoint.keys()
    for name in unwritten.intersection(names_in_memory(config.hf_config)):
        if not _is_kept(name, config):
            raise InvalidInputError(f"the trainers lack the buffer {name!r}. {_GIVE_ALL}")


def check_nothing_is_dropped(
    config: Any, checkpoint: Checkpoint, used: set[str], used_to_the_end: set[str]
) -> None:
    """The sets are for all the workers together."""
    for name, (_, shape) in checkpoint.items():
        # Quantized checkpoints do have spare biases.
        is_bias = name.endswith(".bias") and config.quantization is None
        if is_bias and name not in used and name.removesuffix("bias") + "weight" in used:
            problem = "that layer has no bias in vLLM's model"
        elif name in used and name not in used_to_the_end and 0 not in shape:
            problem = f"its shape {list(shape)} is larger than in vLLM's model"
        else:
            continue
        raise InvalidInputError(
            f"the trainers have {name!r}, but {problem}. Use one configuration on both sides"
        )


def ties(
    model: Any, config: Any, checkpoint: Checkpoint, rehearsal: Rehearsal, used: set[str]
) -> dict[str, str]:
    """The embedding's name, with that of an output layer which vLLM skips as tied to it."""
    configs = (config.hf_config, config.hf_text_config)
    if not any(getattr(one, "tie_word_embeddings", False) for one in configs):
        return {}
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
        if embeddings and not alike:
            raise InvalidInputError(
                f"{head!r} is tied to {embeddings[0]!r} in vLLM's model, but the trainers' two "
                "differ in dtype or shape. Tie them there too, or untie them in the config"
            )
    return {}


def is_vocabulary(model: Any, name: str) -> bool:
    return isinstance(_module_of(model, name), VocabParallelEmbedding)


def _family(name: str) -> str:
    return _NUMBER.sub("", name)


def _pads_experts(module: Any) -> bool:
    experts = getattr(module, "moe_config", None)
    sizes = ("hidden_dim", "intermediate_size_per_partition")
    return any(getattr(experts, f"{one}_unpadded", 0) != getattr(experts, one, 0) for one in sizes)


def _module_of(model: Any, name: str) -> Any:
    return model.get_submodule(name.rpartition(".")[0])


def _is_optional(name: str, model: Any, config: Any) -> bool:
    """Whether vLLM makes the parameter itself, or has been told that no update brings it."""
    method = getattr(_module_of(model, name), "quant_method", None)
    quantizes_on_load = getattr(method, "uses_meta_device", False)
    # For a direct reload, vLLM has marked those that were there before it reworked the model.
    is_new = hasattr(model, "_ckpt_param_names") and not hasattr(model.get_parameter(name), "_ckpt")
    return (
        is_new
        or isinstance(method, BaseKVCacheMethod)
        or (quantizes_on_load and not name.endswith(("weight", "bias")))
        or name.endswith(_DERIVED)
        or _is_kept(name, config)
    )


def _is_kept(name: str, config: Any) -> bool:
    patterns = getattr(config, "sleep_preserve_parameter_names", ())
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _likely_missing(
    name: str, config: Any, checkpoint: Checkpoint, rehearsal: Rehearsal
) -> list[str]:
    """Names like those from which other layers fill this parameter, or else those beside it."""
    layer, parent = _NUMBER.search(name), name.rsplit(".", 2)[0]
    alike = (places for one, places in rehearsal.written.items() if _family(one) == _family(name))
    sources = {source for places in alike for some in places.values() for source in some}
    by_analogy = {_NUMBER.sub(layer[0], source, count=1) for source in sources} if layer else set()
    beside = {one for one in names_in_memory(config.hf_config) if one.rsplit(".", 2)[0] == parent}
    return sorted(by_analogy - checkpoint.keys() or beside - checkpoint.keys())
