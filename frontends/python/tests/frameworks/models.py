"""Tiny models with random weights, and trainers that hold them as FSDP2 would."""

from concurrent.futures import ThreadPoolExecutor

import torch
import transformers

from ray_ascend import Weights, _core, _model

# vLLM pads a vocabulary to a multiple of 64, and its CPU kernels need heads of 32.
SIZES = {"vocab_size": 250, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SIZES | {"intermediate_size": 192, "num_key_value_heads": 2, "head_dim": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT = {"num_key_value_heads": 4, "head_dim": 64, "q_lora_rank": 64, "first_k_dense_replace": 1}
LATENT |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "topk_method": "noaux_tc"}
FAMILIES = {
    "llama": LLAMA | {"tie_word_embeddings": True},
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "qwen2_moe": LLAMA
    | EXPERTS
    | {"shared_expert_intermediate_size": 96, "moe_intermediate_size": 48},
    "qwen3_moe": LLAMA | EXPERTS,
    "mixtral": LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": LLAMA | EXPERTS | {"n_routed_experts": 4},
    "deepseek_v3": LLAMA | EXPERTS | LATENT,
    "gpt2": SIZES,
    "gpt_neox": SIZES | {"intermediate_size": 192},
    "gemma2": LLAMA,
    "phi": SIZES | {"intermediate_size": 512},
    "phi3": LLAMA,
}


def model_of(family, seed, **changes):
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | tokens | changes)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.normal_(std=0.3)
        # Otherwise a tied model would only repeat its last token.
        model.get_input_embeddings().weight /= 30
    return model


class Shards(_model.Source):
    """One rank's rows of whichever tensors it is told to hold."""

    def hold(self, tensors, rank):
        self.rows = {
            name: tensor.chunk(2)[rank] if len(tensor) > 1 else tensor[rank:]
            for name, tensor in tensors.items()
        }
        self.layout = _core.Layout.fsdp2(
            {name: one.shape for name, one in tensors.items()}, rank, 2
        )

    def current(self, *, to_write):
        return self.rows

    def entries(self, *, to_write):
        return self.layout


class Trainers:
    def __init__(self):
        self.version, self.threads = 0, ThreadPoolExecutor(2)
        self.ranks = [(shards, Weights("policy", shards)) for shards in (Shards(), Shards())]

    def publish(self, tensors, **options):
        for call in self._call(Weights.publish, tensors, options):
            call.result()
        return self.version

    def send(self, tensors, workers, **options):
        """Gives the calls, which wait for the workers."""
        return self._call(Weights.send, tensors, options | {"workers": workers})

    def _call(self, method, tensors, options):
        self.version += 1
        options |= {"world_size": 2, "timeout": 90}
        for rank, (shards, _) in enumerate(self.ranks):
            shards.hold(tensors, rank)
        return [
            self.threads.submit(method, weights, self.version, rank=rank, **options)
            for rank, (_, weights) in enumerate(self.ranks)
        ]
