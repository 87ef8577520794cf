"""Tiny models with random weights, and trainers that hold them as FSDP2 would."""

from concurrent.futures import ThreadPoolExecutor

import torch
import transformers

from ray_ascend import Layout, Weights

# vLLM pads a vocabulary to a multiple of 64, and its CPU kernels need heads of 32.
SIZES = {"vocab_size": 250, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SIZES | {"intermediate_size": 192, "num_key_value_heads": 2, "head_dim": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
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
    "gpt2": SIZES,
    "gpt_neox": SIZES | {"intermediate_size": 192},
    "gemma2": LLAMA,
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


class Trainers:
    def __init__(self, name="policy"):
        self.name, self.version, self.threads = name, 0, ThreadPoolExecutor(2)

    def publish(self, tensors, **options):
        for call in self._call(Weights.publish, tensors, options):
            call.result()
        return self.version

    def send(self, tensors, workers, **options):
        """Gives the calls, which wait for the workers."""
        return self._call(Weights.send, tensors, options | {"workers": workers})

    def _call(self, method, tensors, options):
        self.version += 1
        shapes = {name: tensor.shape for name, tensor in tensors.items()}

        def call(rank):
            rows = {name: tensor.chunk(2)[rank:][:1] for name, tensor in tensors.items()}
            rows = {name: own[0] if own else tensors[name][:0] for name, own in rows.items()}
            weights = Weights(self.name, rows, Layout.fsdp2(shapes, rank, 2))
            method(weights, self.version, rank=rank, world_size=2, timeout=120, **options)

        return [self.threads.submit(call, rank) for rank in range(2)]
