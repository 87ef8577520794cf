"""What a job does with its weights from day to day: serving meanwhile, names, casts and looking."""

import asyncio
import itertools
import json
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ray_ascend
from ray_ascend import InvalidInputError, Layout, Weights
from support import MIB, describe, describe_all, wait_until

pytestmark = pytest.mark.usefixtures("store")

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4))


def same(one, other):
    return describe_all(one.state_dict()) == describe_all(other.state_dict())


def command(*words, fails=False):
    line = [sys.executable, "-m", "ray_ascend", "weights", *map(str, words)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert (done.returncode != 0) == fails, done.stderr
    return done.stderr if fails else done.stdout


def test_an_event_loop_serves_while_it_waits_for_a_version():
    trained, served = network(), network()
    trainer, worker = Weights("policy", trained), Weights("policy", served)

    async def serve():
        ahead = worker.prefetch(1)
        await asyncio.sleep(0.1)
        assert (worker.newest(), ahead.done()) == (None, False)
        trainer.publish(1)
        assert (await ahead, worker.newest(), worker.version) == (1, 1, None)
        assert not same(trained, served)
        assert await worker.pull_async(1) == 1 and same(trained, served)

        pulling = asyncio.create_task(worker.pull_async(2))
        await asyncio.sleep(0.1)
        ahead = worker.prefetch(2)
        with pytest.raises(ray_ascend.TimedOutError, match="another call"):
            worker.pull(timeout=0.1)
        trained[0].bias.data += 1
        trainer.publish(2)
        assert await pulling == await ahead == 2 and same(trained, served)
        assert await Weights("policy", network()).prefetch() == 2

    asyncio.run(serve())


def test_nothing_is_written_once_a_cancellation_has_returned():
    sent, held = torch.zeros(8 * MIB), torch.zeros(8 * MIB)
    trainer, worker = Weights("policy", {"w": sent}), Weights("policy", {"w": held})

    async def cancel(version, delay):
        pulling = asyncio.create_task(worker.pull_async(version))
        await asyncio.sleep(delay)
        pulling.cancel()
        await asyncio.wait([pulling], timeout=20)
        assert pulling.done()
        return held.clone(), worker.version

    then, _ = asyncio.run(cancel(1, 0.1))
    for version, delay in enumerate([0, 0.001, 0.002, 0.004, 0.008, 0.016], 1):
        sent.fill_(version)
        trainer.publish(version)
        assert torch.equal(held, then)
        then, has = asyncio.run(cancel(version, delay))
        assert has is None or bool((then == has).all())
    assert worker.pull() == 6 and torch.equal(held, sent)


def test_a_worker_that_lags_finds_its_version():
    sent, held = torch.zeros(9), torch.zeros(9)
    trainer, worker = Weights("policy", {"w": sent}), Weights("policy", {"w": held})
    for version in range(1, 8):
        sent.fill_(version)
        trainer.publish(version, keep=4)
    for version in [4, 7, 5]:
        assert worker.pull(version) == version and held.tolist() == [version] * 9
    with pytest.raises(ray_ascend.ExpiredError):
        worker.pull(3)
    with pytest.raises(InvalidInputError, match="keep"):
        trainer.publish(8, keep=0)


def test_wrappers_leave_the_names_alone(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def wrap(model):
        layers = nn.Sequential(checkpoint_wrapper(model[0]), torch.compile(model[1]))
        return torch.compile(nn.parallel.DistributedDataParallel(layers))

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/g", rank=0, world_size=1)
    try:
        forms = [wrap, lambda model: dict(wrap(model).named_parameters()), lambda model: model]
        for number, (trainer, worker) in enumerate(itertools.product(forms, forms)):
            trained, served = network(), network()
            Weights(f"policy {number}", trainer(trained)).publish(1)
            weights = Weights(f"policy {number}", worker(served))
            assert weights.pull(strict=True) == 1 and same(trained, served)
            assert sorted(weights.published()) == sorted(trained.state_dict())

        wrapped = wrap(network())
        first, _ = next(wrapped.named_parameters())
        trainer = Weights("renamed", wrapped, rename=lambda name: f"actor.{name}")
        trainer.publish(1, dtype=torch.bfloat16, keep_float32=[first])
        assert trainer.published()["actor.0.weight"][0] == "float32"
    finally:
        torch.distributed.destroy_process_group()


def test_a_scripted_module_is_taken():
    trained, served = torch.jit.script(network()), torch.jit.script(network())
    Weights("policy", trained).publish(1)
    assert Weights("policy", served).pull() == 1 and same(trained, served)


def pull_prefetched(trainer, worker):
    trainer.publish(1)
    worker.pull(worker.prefetch().result())


def send(trainer, worker):
    with ThreadPoolExecutor() as pool:
        received = pool.submit(worker.receive)
        trainer.send(1, workers=1)
        received.result()


@pytest.mark.parametrize("move", [lambda a, b: (a.publish(1), b.pull()), pull_prefetched, send])
def test_a_child_called_module_is_not_taken_for_ddp(move):
    model, in_ddp = {"module.w": 1, "w": 2}, {"module.module.w": 1, "module.w": 2}
    for trained, served in [(model, {"module.w": 1}), (model, in_ddp), (in_ddp, model)]:
        given = {name: torch.full((2,), value) for name, value in trained.items()}
        held = {name: torch.zeros(2, dtype=torch.int64) for name in served}
        move(trainer := Weights("policy", given), Weights("policy", held, rename=str))
        assert {name: one.tolist() for name, one in held.items()} == {
            name: [value] * 2 for name, value in served.items()
        }
        del trainer


def test_keep_float32_takes_either_name_of_a_tie():
    tied = torch.tensor([1.001])
    trainer = Weights("policy", {"module.embedding": tied, "module.head": tied})
    trainer.publish(1, dtype=torch.bfloat16, keep_float32=["head"])
    Weights("policy", {"head": (held := torch.zeros(1))}).pull()
    assert torch.equal(held, tied)


def test_a_caller_renames_and_learns_what_it_has_left(caplog):
    trained, served = nn.ModuleDict({"actor": network(), "value": nn.Linear(4, 1)}), network()
    Weights("policy", trained).publish(1)
    with pytest.raises(InvalidInputError, match=r'nearest.*"actor\.0\.(weight|bias)"'):
        Weights("policy", served).pull()

    worker = Weights("policy", served, rename=lambda name: f"actor.{name}")
    with pytest.raises(InvalidInputError, match=r"value\.bias"):
        worker.pull(strict=True)
    assert not same(trained["actor"], served)
    assert worker.pull() == worker.pull() == 1 and same(trained["actor"], served)
    assert worker.not_taken == ["value.bias", "value.weight"]
    assert caplog.text.count("has left 2 of the published tensors") == 1

    Weights("actor", trained, rename=lambda name: name.partition("actor.")[2] or None).publish(1)
    assert Weights("actor", (other := network())).pull(strict=True) == 1 and same(other, served)
    with pytest.raises(InvalidInputError, match="of both"):
        Weights("policy", served, rename=lambda name: "w").pull()


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FLOATS, 2)))
def test_casts_round_as_torch_does(source, target):
    # Every half, and for float32 also the values at and around the ties between them.
    halves = torch.arange(-(2**15), 2**15).to(torch.int16)
    values = halves.view(target if source == torch.float32 else source).to(source)
    if source == torch.float32:
        tie = 1 << (15 if target == torch.bfloat16 else 12)
        steps = [values.view(torch.int32) + step for step in (0, tie - 1, tie, tie + 1)]
        values = torch.cat(steps).view(source)
    values = values[~values.isnan()]
    sent = {"w": values, "turned": values[:60_000].view(200, 300).T, "nan": values[:3] * torch.nan}
    held = {name: torch.empty(one.shape, dtype=target) for name, one in sent.items()}
    trainer, worker = Weights("policy", sent), Weights("policy", held)

    def check():
        assert all(
            describe(held[name]) == describe(sent[name].to(target)) for name in ["w", "turned"]
        )
        assert held["nan"].isnan().all()
        for tensor in held.values():
            tensor.zero_()

    trainer.publish(1, dtype=target)
    worker.pull()
    check()
    trainer.publish(2)
    with pytest.raises(InvalidInputError, match="Ask for a cast"):
        worker.pull()
    worker.pull(dtype=target)
    check()
    worker.pull(worker.prefetch(dtype=target).result(), dtype=target)
    check()
    with ThreadPoolExecutor() as threads:
        threads.submit(worker.receive)
        trainer.send(3, workers=1, dtype=target)
    check()


def test_a_long_wait_says_what_it_is_for(caplog):
    caplog.set_level(logging.WARNING, "ray_ascend")
    worker = Weights("policy", {"w": torch.zeros(2)})
    with ThreadPoolExecutor() as threads:
        pulling = threads.submit(worker.pull, 3, timeout=60)
        try:
            wait_until(lambda: "has lasted" in caplog.text, 30)
        finally:
            Weights("policy", {"w": torch.ones(2)}).publish(3)
    assert pulling.result() == 3 and '"policy"' in caplog.text and "version 3" in caplog.text


def test_a_model_is_published_listed_saved_and_withdrawn_by_the_command(tmp_path):
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=300, tie_word_embeddings=True, **sizes)
    first, trained = (transformers.LlamaForCausalLM(config) for _ in range(2))
    first.save_pretrained(model := tmp_path / "a model")
    assert "nothing is published" in command("list")
    command("publish", model)
    assert "--replace" in command("publish", model, fails=True)
    served = transformers.LlamaForCausalLM(config)
    assert Weights("policy", served).pull() == 0 and same(served, first)

    trainer = Weights("policy", trained)
    for version in (1, 2):
        trainer.publish(version, keep=2)
    Weights("late", {"w": torch.ones(2)}).publish(5, rank=0, world_size=3, attempt=0)
    listed = json.loads(command("list", "--json"))
    assert [(one["name"], one["versions"]) for one in listed] == [("late", []), ("policy", [1, 2])]
    assert "version 5: unfinished, lacks ranks [1, 2]" in command("list")
    assert "model.norm.weight" in command("show", "policy")
    assert "[1, 2]" in command("show", "policy", "--version", 3, fails=True)
    assert '"policy"' in command("show", "polcy", fails=True)

    for options, dtype in [
        ([], torch.float32),
        (["--shard-mb", 1, "--dtype", "float16"], torch.half),
    ]:
        command("save", "policy", "-o", saved := tmp_path / str(dtype), "--config", model, *options)
        loaded = transformers.LlamaForCausalLM.from_pretrained(saved, dtype=dtype)
        assert same(loaded, trained.to(dtype))
        assert "already" in command("save", "policy", "-o", saved, fails=True)

    command("withdraw", "policy")
    assert trainer.newest() is None


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("extra", [{}, {"attention_bias": True}, {"mlp_bias": True, "head_dim": 8}])
def test_the_ready_layout_takes_all_that_transformers_makes(family, extra):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 64}
    config = {"num_attention_heads": 32, **sizes, **extra}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **config)
    )
    Weights("policy", model).publish(1)
    layout = Layout.vllm({"model_type": family, **config}, 0, 1)
    held = {name: torch.zeros(shape) for name, shape in layout.shapes().items()}
    Weights("policy", held, layout).pull(1, strict=True)
    everything = (held.values(), model.state_dict().values())
    ours, theirs = (torch.cat([one.flatten() for one in side]).sort().values for side in everything)
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("value", [576.0, float("nan"), "576", -1, True])
def test_a_bad_value_in_a_config_is_refused_by_its_field(value, tmp_path):
    sizes = {"intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 64}
    config = {"model_type": "llama", "num_attention_heads": 4, "hidden_size": value, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for form in (config, tmp_path):
        with pytest.raises(InvalidInputError, match="hidden_size"):
            Layout.vllm(form, 0, 1)
