"""One of four Megatron-Core trainers. It fills its shards from a transformers model by hand."""

import re
import sys

import pytest
import torch
import torch.distributed as dist
from frameworks.models import model_of
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.moe import grouped_gemm_util
from megatron.core.transformer.transformer_config import TransformerConfig

from ray_ascend import InvalidInputError, Weights

PADDED_WORDS = 256
# Megatron asks for a CUDA device, for buffers that are not weights, and for kernels that never run.
torch.cuda.current_device = lambda: "cpu"
torch.Tensor.cuda = lambda tensor: tensor
grouped_gemm_util.grouped_gemm_is_available = lambda: True


def build(config, tensor=1, pipeline=1, expert=1, grouped=False, **changes):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor, pipeline, expert_model_parallel_size=expert)
    experts = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", None)
    shared = getattr(config, "shared_expert_intermediate_size", None)
    has_norms = config.model_type.startswith("qwen3")
    settings = TransformerConfig(
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=config.num_key_value_heads,
        kv_channels=config.head_dim,
        ffn_hidden_size=config.intermediate_size,
        gated_linear_unit=True,
        normalization="RMSNorm",
        add_bias_linear=False,
        add_qkv_bias=config.model_type.startswith("qwen2"),
        qk_layernorm=has_norms,
        num_moe_experts=experts,
        moe_ffn_hidden_size=experts and getattr(config, "moe_intermediate_size", 192),
        moe_shared_expert_intermediate_size=shared,
        moe_shared_expert_gate=bool(shared),
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=pipeline,
        expert_model_parallel_size=expert,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        **changes,
    )
    spec = get_gpt_layer_local_spec(
        experts, grouped, has_norms, moe_use_legacy_grouped_gemm=grouped, normalization="RMSNorm"
    )
    return GPTModel(
        settings,
        spec,
        PADDED_WORDS,
        max_sequence_length=64,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=config.tie_word_embeddings,
        position_embedding_type="none",
    )


def own(whole, axis=0):
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    return whole.chunk(ranks, axis)[parallel_state.get_tensor_model_parallel_rank()]


def words(matrix):
    return own(torch.nn.functional.pad(matrix, (0, 0, 0, PADDED_WORDS - len(matrix))))


def values_of_layer(theirs, config):
    """By the names of a Megatron layer's own parameters."""
    attention, mlp = theirs.self_attn, theirs.mlp
    values = {
        "input_layernorm.weight": theirs.input_layernorm.weight,
        "pre_mlp_layernorm.weight": theirs.post_attention_layernorm.weight,
        "self_attention.linear_proj.weight": own(attention.o_proj.weight, 1),
    }
    for kind in ("weight", "bias") if attention.q_proj.bias is not None else ("weight",):
        parts = [getattr(getattr(attention, f"{one}_proj"), kind) for one in "qkv"]
        groups = [part.unflatten(0, (config.num_key_value_heads, -1)) for part in parts]
        values[f"self_attention.linear_qkv.{kind}"] = own(torch.cat(groups, 1).flatten(0, 1))
    for one in "qk" if hasattr(attention, "q_norm") else ():
        values[f"self_attention.{one}_layernorm.weight"] = getattr(attention, f"{one}_norm").weight

    def add_mlp(prefix, gate, up, down):
        values[prefix + "linear_fc1.weight"] = torch.cat([own(gate), own(up)])
        values[prefix + "linear_fc2.weight"] = own(down, 1)

    for prefix, dense in (
        ("mlp.", mlp),
        ("mlp.shared_experts.", getattr(mlp, "shared_expert", None)),
    ):
        if hasattr(dense, "gate_proj"):
            add_mlp(prefix, dense.gate_proj.weight, dense.up_proj.weight, dense.down_proj.weight)
    if hasattr(mlp, "shared_expert_gate"):
        values["mlp.shared_experts.gate_weight"] = mlp.shared_expert_gate.weight
    if hasattr(mlp, "experts"):
        values["mlp.router.weight"] = mlp.gate.weight
        ranks = parallel_state.get_expert_model_parallel_world_size()
        numbers = torch.arange(4).chunk(ranks)[parallel_state.get_expert_model_parallel_rank()]
        prefixes = [f"mlp.experts.local_experts.{place}." for place in range(len(numbers))]
        for prefix, number in zip(prefixes, numbers, strict=True):
            add_mlp(
                prefix, *mlp.experts.gate_up_proj[number].chunk(2), mlp.experts.down_proj[number]
            )
        for number in "12":
            matrices = [values[f"{prefix}linear_fc{number}.weight"].T for prefix in prefixes]
            values[f"mlp.experts.weight{number}"] = torch.stack(matrices)
    return values


def values_of(model, theirs):
    values = {
        "embedding.word_embeddings.weight": words(theirs.model.embed_tokens.weight),
        "output_layer.weight": words(theirs.lm_head.weight),
        "decoder.final_layernorm.weight": theirs.model.norm.weight,
    }
    for place, layer in enumerate(model.decoder.layers):
        found = values_of_layer(theirs.model.layers[layer.layer_number - 1], theirs.config)
        values |= {f"decoder.layers.{place}.{name}": value for name, value in found.items()}
    return {name: values[name].reshape(one.shape) for name, one in model.named_parameters()}


def as_saved(theirs):
    """What transformers would write to a checkpoint."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(theirs, dict(theirs.named_parameters()))


@torch.no_grad()
def check(family, layers_apart=False, **parallelism):
    first, second = model_of(family, seed=1), model_of(family, seed=2)
    model = build(first.config, **parallelism)
    state = model.sharded_state_dict(metadata={"non_homogeneous_layers": layers_apart})
    weights = Weights(family, state, config=first.config)
    for version, theirs in enumerate((first, second)):
        for name, value in values_of(model, theirs).items():
            # Other memory, as after offloading.
            model.get_parameter(name).data = value.clone()
        weights.publish(version)
        expected = as_saved(theirs)
        pulled = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
        Weights(family, pulled).pull(version)
        torch.testing.assert_close(pulled, expected, rtol=0, atol=0)
        dist.barrier()

    if dist.get_rank() == 0:
        Weights("saved", as_saved(first)).publish(0, rank=0, world_size=1)
    dist.barrier()
    Weights("saved", state, config=first.config).pull(0)
    torch.testing.assert_close(
        dict(model.named_parameters()), values_of(model, first), rtol=0, atol=0
    )
    dist.barrier()


def check_gather_that_lags():
    theirs = model_of("llama", seed=1)
    model = build(theirs.config, tensor=2)
    model.load_state_dict(values_of(model, theirs), strict=False)
    lagging = DistributedDataParallelConfig(
        overlap_grad_reduce=True, overlap_param_gather=True, use_distributed_optimizer=True
    )
    wrapper = DistributedDataParallel(model.config, lagging, model)
    weights = Weights("lags", model.sharded_state_dict(), config=theirs.config)
    # A step of the distributed optimizer, which changes only this rank's part.
    for bucket in (bucket for buffer in wrapper.buffers for bucket in buffer.buckets):
        bucket.param_data.chunk(2)[parallel_state.get_data_parallel_rank()].neg_()
    weights.publish(1)
    worker = model_of("llama", seed=2)
    Weights("lags", worker).pull(1)
    expected = {name: -tensor for name, tensor in theirs.state_dict().items()}
    torch.testing.assert_close(worker.state_dict(), expected, rtol=0, atol=0)

    # A step that follows the publish is still gathered, as a forward pass would ask.
    [data] = [bucket.param_data for buffer in wrapper.buffers for bucket in buffer.buckets]
    stepped = -data
    data.chunk(2)[parallel_state.get_data_parallel_rank()].neg_()
    for group in wrapper.bucket_groups:
        group.finish_param_sync()
    assert torch.equal(data, stepped)


@torch.no_grad()
def check_without_config():
    theirs = model_of("qwen3", seed=1, vocab_size=PADDED_WORDS)
    model = build(theirs.config, tensor=2)
    model.load_state_dict(values_of(model, theirs), strict=False)
    Weights("plain", model.sharded_state_dict()).publish(1)
    worker = model_of("qwen3", seed=2, vocab_size=PADDED_WORDS)
    Weights("plain", worker).pull(1)
    torch.testing.assert_close(worker.state_dict(), theirs.state_dict(), rtol=0, atol=0)

    def refused(words, state, **options):
        pytest.raises(InvalidInputError, Weights, "no", state, **options).match(re.escape(words))

    refused("is a gemma2", model.sharded_state_dict(), config={"model_type": "gemma2"})
    refused("linear_fc1", model.sharded_state_dict(metadata={"singleton_local_shards": True}))
    model.decoder.extra = torch.nn.Linear(2, 2)
    refused("decoder.extra.weight", model.sharded_state_dict())
    model = build(theirs.config, attention_output_gate=True)
    refused("attention_output_gate", model.sharded_state_dict())


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=4)
    check("llama", tensor=2, pipeline=2)
    check("qwen2", tensor=4, layers_apart=True)
    check("qwen3_moe", tensor=2, expert=2)
    check("qwen2_moe", pipeline=2, expert=2, layers_apart=True)
    check("mixtral", tensor=2, expert=2, grouped=True)
    check_gather_that_lags()
    check_without_config()
    dist.barrier()
