"""Gives the shards of a Megatron-Core GPT model the names and shapes of Hugging Face's."""

import functools
import itertools
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from . import _model, _tensors, _views
from ._following import DictTensors, instances
from ._layout import Entry, read_config
from ._views import View
from .errors import InvalidInputError

_FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
# Each would change what a tensor's values mean.
_ALIEN_SETTINGS = ("attention_output_gate", "layernorm_zero_centered_gamma", "rotary_interleaved")

_LAYER, _EXPERT = "model.layers.{}.", "mlp.experts.{}."
# Megatron's modules, and theirs. `{}` is a number, and `*` stands for each of the fused modules.
_MODULES = {
    "embedding.word_embeddings.": "model.embed_tokens.",
    "output_layer.": "lm_head.",
    "decoder.final_layernorm.": "model.norm.",
} | {
    "decoder.layers." + own: _LAYER + theirs
    for own, theirs in {
        "input_layernorm.": "input_layernorm.",
        "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
        "self_attention.linear_qkv.": "self_attn.*.",
        "self_attention.q_layernorm.": "self_attn.q_norm.",
        "self_attention.k_layernorm.": "self_attn.k_norm.",
        "self_attention.linear_proj.": "self_attn.o_proj.",
        "pre_mlp_layernorm.": "post_attention_layernorm.",
        "mlp.linear_fc1.layer_norm_": "post_attention_layernorm.",
        "mlp.linear_fc1.": "mlp.*.",
        "mlp.linear_fc2.": "mlp.down_proj.",
        "mlp.router.": "mlp.gate.",
        "mlp.experts.experts.linear_fc1.": _EXPERT + "*.",
        "mlp.experts.experts.linear_fc2.": _EXPERT + "down_proj.",
        "mlp.shared_experts.linear_fc1.": "mlp.shared_expert.*.",
        "mlp.shared_experts.linear_fc2.": "mlp.shared_expert.down_proj.",
        "mlp.shared_experts.gate_": "mlp.shared_expert_gate.",
    }.items()
}
_MIXTRAL = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_KEY = re.compile(r"(?:module\.)*(.*)(weight|bias)")
_NUMBER = re.compile(r"(\d+)\.")


def is_sharded_state(value: Any) -> bool:
    mapping = sys.modules.get("megatron.core.dist_checkpointing.mapping")
    return mapping is not None and any(
        isinstance(leaf, mapping.ShardedBase) for _, leaf in _leaves(value)
    )


class MegatronTensors(_model.Source):
    """The tensors of a `sharded_state_dict()`, or of a list of those for a virtual pipeline."""

    def __init__(self, state: Any, config: Any) -> None:
        shards = {
            name: leaf
            for name, leaf in _leaves(state)
            if _tensors.is_torch(getattr(leaf, "data", None))
            and not leaf.key.endswith("_extra_state")
        }
        self._tensors = DictTensors({name: shard.data for name, shard in shards.items()})
        names = _Names({} if config is None else read_config(config))
        self._all = [
            _entry(name, shard, names, getattr(self._tensors.holder(name), "config", None))
            for name, shard in shards.items()
        ]
        # Like Megatron's own checkpoints, a version has each element from one rank.
        self._main = [one for one in self._all if _is_main(shards[one[0]].replica_id)]

    def current(self, *, to_write: bool) -> dict[str, Any]:
        for wrapper in () if to_write else self._lagging_wrappers:
            _gather_now(wrapper)
        tensors, entries = self._tensors.current(to_write=to_write), self.entries(to_write=to_write)
        return {name: tensors[name].detach().view(shape) for name, shape, _ in entries}

    def entries(self, *, to_write: bool) -> list[Entry]:
        return self._all if to_write else self._main

    @functools.cached_property
    def _lagging_wrappers(self) -> list[Any]:
        """With `overlap_param_gather`, a step reaches the other ranks only at the next forward
        pass. Every rank must gather in the same order: that of its tensors."""
        module = sys.modules.get("megatron.core.distributed.distributed_data_parallel")
        wrappers = instances((module.DistributedDataParallel,)) if module else []
        lagging = (one for one in wrappers if one.ddp_config.overlap_param_gather)
        around = {inner: wrapper for wrapper in lagging for inner in wrapper.modules()}
        holders = (self._tensors.holder(name) for name, _, _ in self._all)
        return list(dict.fromkeys(around[holder] for holder in holders if holder in around))


def _gather_now(wrapper: Any) -> None:
    """The next forward pass must still gather, since a step may come between."""
    groups = [*wrapper.bucket_groups, *wrapper.expert_parallel_bucket_groups]
    still_due = [group for group in groups if not group.param_gather_dispatched]
    wrapper.start_param_sync(force_sync=True)
    for group in still_due:
        group.param_gather_dispatched = False


def _leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(inner, (*path, str(key)))
    else:
        yield ".".join(path), value


def _is_main(replica: int | tuple[int, ...]) -> bool:
    return not any(replica) if isinstance(replica, tuple) else replica == 0


def _entry(name: str, shard: Any, names: "_Names", settings: Any) -> Entry:
    for setting in _ALIEN_SETTINGS:
        if getattr(settings, setting, False):
            raise _unknown(f"the model has `{setting}`, which {', '.join(_FAMILIES)} lack")
    memory = sys.modules["torch"].empty(shard.data.shape, dtype=shard.data.dtype, device="meta")
    with _views.without_copies():
        shard = replace(shard, data=memory)
        parts = [leaf for _, leaf in _leaves(shard.build() if hasattr(shard, "build") else shard)]
    if all(_is_plain_view(part, memory) for part in parts):
        is_gated = len(parts) == 2
        views = [view for part in parts for view in names.views(part, is_gated, settings)]
        if found := _views.entry(name, memory.numel(), views):
            return found
    raise _unknown(f"{name!r} is not cut into plain boxes, as with `singleton_local_shards`")


def _is_plain_view(part: Any, memory: Any) -> bool:
    is_shard = hasattr(part, "global_offset") and part.flattened_range is None
    return is_shard and part.data.untyped_storage() is memory.untyped_storage()


def _unknown(problem: str) -> InvalidInputError:
    return InvalidInputError(f"{problem}. Give `Weights` the module, and its pieces in a `Layout`")


class _Names:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config, self._family = config, config.get("model_type", _FAMILIES[0])
        if self._family not in _FAMILIES:
            raise _unknown(f"the model is a {self._family}, and none of {', '.join(_FAMILIES)}")

    def views(self, part: Any, is_gated: bool, settings: Any) -> Iterator[View]:
        """A layer's or an expert's number is either in Megatron's key, or an axis of its own."""
        numbers = _NUMBER.findall(re.sub(r"fc\d", "", part.key))
        match = _KEY.fullmatch(re.sub(r"\.\d+\.", ".", part.key))
        if match is None or match[1] not in _MODULES:
            raise _unknown(f"Hugging Face's name for {part.key!r} is not known")
        template = _MODULES[match[1]] + match[2]
        stacked = template.count("{}") - len(numbers)
        lengths = (1,) * part.prepend_axis_num + tuple(part.data.shape)
        strides = (0,) * part.prepend_axis_num + part.data.stride()
        box = tuple(range(at, at + n) for at, n in zip(part.global_offset, lengths, strict=True))
        for indices in itertools.product(*box[:stacked]):
            steps = zip(indices, box, strides, strict=False)
            start = part.data.storage_offset() + sum((at - own[0]) * by for at, own, by in steps)
            name = self._in_family(template.format(*numbers, *indices))
            shape = tuple(part.global_shape[stacked:])
            yield from self._cut(
                View(name, shape, box[stacked:], start, strides[stacked:]), is_gated, settings
            )

    def _cut(self, view: View, is_gated: bool, settings: Any) -> Iterator[View]:
        if "self_attn.*" in view.name:
            heads, groups = self._heads(settings)
            head = view.shape[0] // (heads + 2 * groups)
            rows = {"q_proj": heads // groups * head, "k_proj": head, "v_proj": head}
            yield from self._unfuse(view, rows, groups)
        elif "*" in view.name:
            modules = ["gate_proj", "up_proj"] if is_gated else ["up_proj"]
            yield from self._unfuse(view, dict.fromkeys(modules, view.shape[0] // len(modules)), 1)
        elif view.name.startswith(("model.embed_tokens.", "lm_head.")):
            # Megatron pads the vocabulary.
            words = self._config.get("vocab_size", view.shape[0])
            yield view.rows(range(words)).moved(view.name, words, 0)
        else:
            yield view

    def _unfuse(self, view: View, rows: dict[str, int], groups: int) -> Iterator[View]:
        """Each group has so many rows of each module in turn."""
        first = 0
        for group, (module, count) in itertools.product(range(groups), rows.items()):
            name = self._in_family(view.name.replace("*", module))
            own = view.rows(range(first, first + count))
            yield own.moved(name, groups * count, group * count - first)
            first += count

    def _heads(self, settings: Any) -> tuple[int, int]:
        if settings is not None:
            return settings.num_attention_heads, settings.num_query_groups
        if heads := self._config.get("num_attention_heads"):
            return heads, self._config.get("num_key_value_heads") or heads
        raise InvalidInputError(
            "the shards belong to no live model, which would tell its number of heads. Give "
            "Hugging Face's `config`"
        )

    def _in_family(self, name: str) -> str:
        for usual, own in _MIXTRAL.items() if self._family == "mixtral" else ():
            name = name.replace(usual, own)
        return name
