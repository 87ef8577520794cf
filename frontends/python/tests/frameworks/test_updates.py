"""Updates of a real vLLM. Each engine first loads a checkpoint by itself, to show what is right."""

import re

import pytest
import torch
import vllm
from frameworks import engines
from frameworks.engines import IS_OLD, state_of, update
from frameworks.models import model_of
from safetensors.torch import load_file
from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector

from ray_ascend import Error, InvalidInputError

LAYERWISE = {"VLLM_RELOAD_MODE": "layerwise"}


def saved(family, folder):
    model = model_of(family, seed=1)
    model.save_pretrained(folder)
    return model.state_dict()


def check_updates(llm, trainers, family, first, workers=1):
    """Goes to other weights and back, by a publish and by a send. Gives each worker's counts."""
    expected, other = state_of(llm), model_of(family, seed=2).state_dict()

    def pull(tensors):
        update(llm, version=trainers.publish(tensors))

    def receive(tensors):
        calls = trainers.send(tensors, workers)
        update(llm, workers=workers)
        assert [call.result() for call in calls] == [None, None]

    pull(other)
    changed, counts = state_of(llm), llm.collective_rpc("probe_counts")
    assert all(changed[key] != expected[key] for key in expected if expected[key])
    for take, tensors, state in (receive, first, expected), (pull, first, expected):
        llm.collective_rpc("probe_wipe")
        take(tensors)
        assert state_of(llm) == state
    receive(other)
    assert state_of(llm) == changed
    assert [one[2] for one in llm.collective_rpc("probe_counts")] == [one[2] for one in counts]
    return counts


def check_refused(llm, words, **info):
    with pytest.raises(Exception, match=f"(?s){words}.*the old weights are intact"):
        update(llm, **info)


def size_of(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


DENSE = ["llama", "gpt2", "gpt_neox", "gemma2", "phi", "phi3"]
# vLLM 0.23 has no latent attention for the CPU.
MIXTURES = ["qwen2_moe", "mixtral", "glm4_moe"] + ([] if IS_OLD else ["deepseek_v3"])


@pytest.mark.parametrize("family", DENSE + MIXTURES)
def test_an_update_equals_vllms_own_load(family, trainers, tmp_path):
    first = saved(family, tmp_path)
    with engines.start(tmp_path) as llm:
        [(_, whole, _)] = check_updates(llm, trainers, family, first)
    # GPT-NeoX's loader reorders its heads by a copy, and Phi's makes a bias anew.
    assert IS_OLD or all("query_key_value" in name or name == "lm_head.bias" for name in whole)


@pytest.mark.skipif(IS_OLD, reason="vLLM 0.23 has no such kernel for the CPU")
def test_an_engine_that_quantizes_on_load_takes_whole_tensors(trainers, tmp_path):
    first = saved("qwen2", tmp_path)
    with engines.start(tmp_path, quantization="fp8") as llm:
        [(_, whole, _)] = check_updates(llm, trainers, "qwen2", first)
        assert any("float8" in one for one in state_of(llm).values())
    assert set(whole) == set(first)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        # With experts that are spread, vLLM 0.23 doesn't start on a CPU.
        ("qwen3_moe", {"tensor_parallel_size": 2, "enable_expert_parallel": not IS_OLD}),
        ("llama", {"pipeline_parallel_size": 2}),
    ],
)
def test_each_worker_takes_only_its_own(family, options, trainers, tmp_path):
    first = saved(family, tmp_path)
    with engines.start(tmp_path, **options) as llm:
        counts = check_updates(llm, trainers, family, first, workers=2)
        own = state_of(llm)
        # The checkpoint's own names, with an expert to each tensor.
        on_disk = load_file(tmp_path / "model.safetensors")
        update(llm, version=trainers.publish(on_disk, dtype=torch.bfloat16))
        assert state_of(llm) != own
        taken = state_of(llm)
        update(llm, version=trainers.publish(first))
        assert state_of(llm) == taken
    if family == "llama" or not IS_OLD:
        assert all(taken < 0.6 * size_of(first) for taken, _, _ in counts)


def test_what_does_not_fit_is_refused_by_name_and_the_engine_goes_on(trainers, tmp_path):
    first = saved("llama", tmp_path)
    other, layer = model_of("llama", seed=2).state_dict(), "model.layers.1."

    def without(*names):
        return {name: tensor for name, tensor in other.items() if name not in names}

    keys = [f"model.layers.{number}.self_attn.k_proj.weight" for number in range(2)]
    extra = {
        layer + "mlp.spare.weight": torch.ones(4),
        layer + "self_attn.o_proj.bias": torch.ones(128),
        "model.layers.2.input_layernorm.weight": torch.ones(128),
        layer + "mlp.down_proj.weight": torch.ones(128, 200),
        layer + "self_attn.q_proj.weight": torch.ones(256, 128),
        "lm_head.weight": torch.ones(250, 128),
    }
    faults = [(name, without(name)) for name in (keys[1], "model.norm.weight")]
    faults += [(keys[0], without(*keys)), *((name, other | {name: extra[name]}) for name in extra)]
    faults += [("lm_head.weight", other | {"lm_head.weight": torch.ones(250, 128).bfloat16()})]
    with engines.start(tmp_path, tensor_parallel_size=2) as llm:
        expected = state_of(llm)
        for name, tensors in faults:
            check_refused(llm, re.escape(name), version=trainers.publish(tensors))
            assert state_of(llm) == expected, name

        calls = trainers.send(without(keys[1]), workers=2)
        check_refused(llm, keys[1], workers=2)
        for call in calls:
            pytest.raises(InvalidInputError, call.result).match(keys[1])
        check_refused(llm, "no option 'verison'", verison=1)
        check_refused(llm, "`version` is '1'", version="1")
        llm.init_weight_transfer_engine({"init_info": {"timeout": 0.2}})
        check_refused(llm, "version 99", version=99)
        assert state_of(llm) == expected

        trainers.publish(other)
        update(llm)
        assert state_of(llm)["tokens"] != expected["tokens"]
        update(llm, version=trainers.publish(first))
        assert state_of(llm) == expected


def test_nothing_is_answered_from_the_old_weights_prefix_cache(trainers, tmp_path):
    first, prompt = saved("llama", tmp_path), {"prompt_token_ids": [*range(3, 203)] * 2}
    greedy = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    with engines.start(tmp_path, max_model_len=512) as llm:

        def answer():
            [one] = llm.generate(prompt, greedy, use_tqdm=False)
            return one.num_cached_tokens, list(one.outputs[0].token_ids)

        expected = answer()
        assert expected[0] == 0 and answer()[0] > 0
        update(llm, version=trainers.publish(model_of("llama", seed=2).state_dict()))
        cached, tokens = answer()
        assert cached == 0 and tokens != expected[1]
        update(llm, version=trainers.publish(first))
        assert answer() == expected


class Connector(ExampleConnector):
    resets, is_willing = 0, True

    def reset_cache(self):
        Connector.resets += 1
        return Connector.is_willing


def test_a_connector_is_emptied_and_a_deep_sleep_leaves_nothing_intact(trainers, tmp_path):
    first = saved("llama", tmp_path)
    connector = {"kv_connector": "Connector", "kv_connector_module_path": __name__}
    where = {"kv_connector_extra_config": {"shared_storage_path": str(tmp_path / "kv")}}
    transfer = vllm.config.KVTransferConfig(kv_role="kv_both", **connector, **where)
    with engines.start(tmp_path, kv_transfer_config=transfer) as llm:
        llm.collective_rpc("sleep", kwargs={"level": 2})
        pytest.raises(InvalidInputError, update, llm, verison=1).match("NOT intact")
        before = Connector.resets
        update(llm, version=trainers.publish(first))
        assert Connector.resets == before + 1
        check_refused(llm, "verison", verison=1)

        Connector.is_willing = False
        pytest.raises(Error, update, llm).match("the KV connector has kept")
        Connector.is_willing = True
        update(llm)
        assert Connector.resets == before + 3


def test_a_missing_expert_is_named(trainers, tmp_path):
    saved("qwen3_moe", tmp_path)
    tensors, name = (
        load_file(tmp_path / "model.safetensors"),
        "model.layers.0.mlp.experts.2.up_proj.weight",
    )
    del tensors[name]
    with engines.start(tmp_path) as llm:
        expected = state_of(llm)
        pytest.raises(InvalidInputError, update, llm, version=trainers.publish(tensors)).match(name)
        assert state_of(llm) == expected


def test_whole_tensors_come_in_batches_and_a_failure_midway_says_so(trainers, tmp_path):
    first = saved("llama", tmp_path)
    with engines.start(tmp_path, LAYERWISE) as llm:
        expected = state_of(llm)
        llm.collective_rpc("probe_small_batches")
        [(_, whole, _)] = check_updates(llm, trainers, "llama", first)
        assert set(whole) == set(first) - {"lm_head.weight"}

        llm.collective_rpc("probe_withdraw_midway")
        pytest.raises(RuntimeError, update, llm, version=trainers.publish(first)).match(
            "NOT intact"
        )
        # A refusal that writes nothing does not make them whole again.
        pytest.raises(RuntimeError, update, llm, verison=1).match("NOT intact")
        update(llm, version=trainers.publish(first))
        assert state_of(llm) == expected


def test_a_replica_starts_from_the_newest_version_with_no_file(trainers, tmp_path):
    first = saved("qwen3_moe", tmp_path)
    with engines.start(tmp_path) as llm:
        expected = state_of(llm)
    (tmp_path / "model.safetensors").unlink()
    trainers.publish(model_of("qwen3_moe", seed=2).state_dict())
    trainers.publish(first, dtype=torch.bfloat16)
    with engines.start(tmp_path, load_format="ray_ascend") as llm:
        assert state_of(llm) == expected
        check_updates(llm, trainers, "qwen3_moe", first)
    elsewhere = {"model_loader_extra_config": {"name": "critic", "timeout": 0.2}}
    with (
        pytest.raises(RuntimeError, match="start from the weights 'critic'.*published nothing"),
        engines.start(tmp_path, load_format="ray_ascend", **elsewhere),
    ):
        pass
