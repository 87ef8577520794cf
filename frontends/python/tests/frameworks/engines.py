"""A real vLLM, with a view into its workers."""

import contextlib
import hashlib
import os
from unittest import mock

import torch
import vllm

import ray_ascend

IS_OLD = vllm.__version__.startswith("0.23.")
PROMPTS = [{"prompt_token_ids": tokens} for tokens in ([5, 9, 200, 31], [249, 3, 77])]


class Probe:
    """vLLM adds these methods to each worker."""

    def probe_hashes(self):
        def digest(tensor):
            return hashlib.sha256(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy())

        named = self.model_runner.get_model().named_parameters()
        return {name: f"{one.dtype} {one.shape} {digest(one).hexdigest()}" for name, one in named}

    def probe_wipe(self):
        """As a deep sleep does, which the CPU platform lacks."""
        for name, parameter in self.model_runner.get_model().named_parameters():
            parameter.data.fill_(7)
            if IS_OLD and name.endswith(("w13_weight", "w2_weight")):
                parameter.data = parameter.mT  # As vllm-ascend 0.23 does when it wakes.

    def probe_counts(self):
        """The bytes that were taken, how many of them whole, and which plan it has."""
        updater = self.weight_transfer_engine._updater
        whole = [name for _, names in updater._plan.batches for name in names]
        return updater._intake.bytes_read(), whole, id(updater._plan)

    def probe_small_batches(self):
        from ray_ascend.vllm import _plan

        _plan.BATCH_BYTES = 100_000

    def probe_withdraw_midway(self):
        """In the next update, the version goes when half of it has been loaded."""
        plan = self.weight_transfer_engine._updater._plan
        load_weights = plan.load_weights

        def with_withdrawal(tensors):
            plan.load_weights = load_weights
            for name, tensor in tensors:
                if name.endswith("layers.1.input_layernorm.weight"):
                    ray_ascend.Weights("policy", {}).withdraw()
                yield name, tensor

        plan.load_weights = lambda tensors: load_weights(with_withdrawal(tensors))


OPTIONS = {
    "dtype": "bfloat16",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 32 << 20,
    "max_model_len": 128,
    "skip_tokenizer_init": True,
    "weight_transfer_config": {"backend": "ray_ascend"},
    "worker_extension_cls": "frameworks.engines.Probe",
}


@contextlib.contextmanager
def start(folder, variables=(), **options):
    # A process takes seconds to import vLLM. But vLLM can hang one that has had several workers.
    is_apart = any(name.endswith("parallel_size") for name in options)
    with (
        contextlib.ExitStack() as ending,
        mock.patch.dict(os.environ, variables, VLLM_ENABLE_V1_MULTIPROCESSING=str(int(is_apart))),
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda work: work()),
    ):
        ending.callback(lambda: vllm.distributed.cleanup_dist_env_and_memory())
        llm = vllm.LLM(str(folder), **OPTIONS | options)
        ending.callback(llm.llm_engine.engine_core.shutdown)
        llm.init_weight_transfer_engine({"init_info": {"name": "policy", "timeout": 60}})
        yield llm


def update(llm, **info):
    llm.start_weight_update()
    llm.update_weights({"update_info": info})
    llm.finish_weight_update()


def state_of(llm):
    """Every worker's parameters, and the greedy tokens."""
    greedy = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    # vLLM's CPU kernel can't compute with experts that are spread over the workers.
    is_spread = llm.llm_engine.vllm_config.parallel_config.enable_expert_parallel
    answers = [] if is_spread else llm.generate(PROMPTS, greedy, use_tqdm=False)
    workers = enumerate(llm.collective_rpc("probe_hashes"))
    state = {(rank, name): one for rank, hashes in workers for name, one in hashes.items()}
    return state | {"tokens": [list(one.outputs[0].token_ids) for one in answers]}
