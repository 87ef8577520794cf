"""One rank's share of a Llama's forward pass, over tensors in vLLM's layout.

It stands in for an inference engine in `fsdp2_to_tensor_parallel.py`.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb


class TensorParallelLlama:
    def __init__(self, config: Any, tensors: dict[str, torch.Tensor]) -> None:
        self.config, self.tensors = config, tensors

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        embedding = self.tensors["model.embed_tokens.weight"]
        own = tokens - dist.get_rank() * len(embedding)
        is_own = (own >= 0) & (own < len(embedding))
        hidden = _summed(embedding[own * is_own] * is_own[..., None])
        rotation = LlamaRotaryEmbedding(self.config)(hidden, torch.arange(tokens.shape[1])[None])

        for number in range(self.config.num_hidden_layers):
            layer = f"model.layers.{number}"
            normed = self._norm(hidden, f"{layer}.input_layernorm")
            hidden += _summed(self._attend(normed, f"{layer}.self_attn", rotation))
            normed = self._norm(hidden, f"{layer}.post_attention_layernorm")
            gate, up = self._project(normed, f"{layer}.mlp.gate_up_proj").chunk(2, -1)
            hidden += _summed(self._project(functional.silu(gate) * up, f"{layer}.mlp.down_proj"))

        own = self._norm(hidden, "model.norm") @ self.tensors.get("lm_head.weight", embedding).T
        parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, own)
        return torch.cat(parts, -1)[..., : self.config.vocab_size]

    def _attend(self, hidden: torch.Tensor, name: str, rotation: Any) -> torch.Tensor:
        fused = self._project(hidden, f"{name}.qkv_proj")
        heads = fused.unflatten(-1, (-1, self.config.head_dim)).transpose(1, 2)
        queries = self.config.num_attention_heads // dist.get_world_size()
        query, (key, value) = heads[:, :queries], heads[:, queries:].chunk(2, 1)
        query, key = apply_rotary_pos_emb(query, key, *rotation)
        attended = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )
        return self._project(attended.transpose(1, 2).flatten(2), f"{name}.o_proj")

    def _project(self, hidden: torch.Tensor, name: str) -> torch.Tensor:
        return hidden @ self.tensors[f"{name}.weight"].T

    def _norm(self, hidden: torch.Tensor, name: str) -> torch.Tensor:
        weight = self.tensors[f"{name}.weight"]
        return functional.rms_norm(hidden, weight.shape, weight, self.config.rms_norm_eps)


def _summed(part: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(part)
    return part
