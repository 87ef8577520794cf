"""`Weights` uses the tensors that the model computes with now, wherever they have moved."""

import gc

import pytest
import torch
from torch.distributed.tensor.placement_types import Shard, _StridedShard
from torch.nn.parallel.distributed import _MixedPrecision, _setup_mixed_precision_params

from ray_ascend import InvalidInputError, Weights
from ray_ascend._dtensor import shard_entry
from support import describe_all, output_of, start_python

pytestmark = pytest.mark.usefixtures("store")

WAYS = {
    "module": lambda model: model,
    "state dict": lambda model: model.state_dict(),
    "pairs": lambda model: [*model.named_parameters(), *model.named_buffers()],
}


def model_of(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
    model(torch.randn(5, 4))
    return model.eval()


def swap_data(model):
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()


MOVES = {
    "offloaded and back": lambda model: model.double().float(),
    "new data": swap_data,
    "new parameters": lambda model: model.load_state_dict(
        {name: tensor.clone() for name, tensor in model.state_dict().items()}, assign=True
    ),
}


def test_both_sides_follow_a_model_that_moves():
    question = torch.randn(2, 4)
    for way, give in WAYS.items():
        trained, served = model_of(1), model_of(2)
        trainer, worker = Weights(way, give(trained)), Weights(way, give(served))
        for version, move in enumerate(MOVES.values()):
            move(trained), move(served)
            trained.load_state_dict(model_of(10 + version).state_dict())
            trainer.publish(version, deltas=True)
            assert worker.pull() == version
            assert describe_all(served.state_dict()) == describe_all(trained.state_dict())
            assert torch.equal(served(question), trained(question))


def test_a_dict_is_followed_after_the_collector_is_frozen():
    served = model_of(2)
    Weights("policy", model_of(1)).publish(1)
    gc.freeze()
    try:
        worker = Weights("policy", served.state_dict())
    finally:
        gc.unfreeze()
    swap_data(served)
    worker.pull()
    assert describe_all(served.state_dict()) == describe_all(model_of(1).state_dict())


def test_a_parameter_of_no_module_is_followed_and_a_dead_models_tensors_are_kept():
    scale, state = torch.nn.Parameter(torch.zeros(2)), model_of(1).state_dict()
    weights = Weights("policy", {"scale": scale.detach(), **state})
    scale.data = torch.ones(2)
    gc.collect()
    weights.publish(1)
    held = {"scale": torch.zeros(2), **model_of(2).state_dict()}
    Weights("policy", held).pull()
    assert describe_all(held) == describe_all({"scale": torch.ones(2), **state})


def test_what_cannot_be_followed_is_refused_by_name():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model[1].weight = model[0].weight
    given = {"w": torch.ones(2)}
    cases = [
        (Weights("a", {"rows": model[0].bias.detach()[:2]}), "'rows' is a view of a parameter"),
        (Weights("b", {"array": model[0].bias.detach().numpy()}), "'array' is a view of a param"),
        (Weights("c", {"tied": model[0].weight.detach()}), "'tied' was shared by parameters"),
        (Weights("d", given), "'w' has been replaced in the dict"),
    ]
    for weights, _ in cases:
        weights.publish(1)
    model[0].bias.data = model[0].bias.data.clone()
    model[1].weight = torch.nn.Parameter(torch.zeros(4, 4))
    given["w"] = torch.zeros(2)
    for weights, words in cases:
        pytest.raises(InvalidInputError, weights.publish, 2).match(f"{words}.*the module itself")
        pytest.raises(InvalidInputError, weights.pull).match(words)


def test_a_pull_that_would_not_reach_the_model_is_refused():
    Weights("policy", model_of(1)).publish(1)
    copying, offloaded = model_of(2), model_of(2)
    before = describe_all(copying.state_dict())
    copying.register_state_dict_post_hook(
        lambda _, state, *__: state.update({"0.bias": state["0.bias"].clone()})
    )
    offloaded[0].to("meta")
    for model, words in (
        (copying, "only a copy of '0.bias'"),
        (offloaded, "'0.weight': it is on meta"),
        (torch.nn.ReLU(), "no parameters or buffers"),
    ):
        pytest.raises(InvalidInputError, Weights("policy", model).pull).match(words)
    assert describe_all(copying.state_dict()) == before


def test_torch_computes_from_no_copy_of_the_old_values():
    trained, served, question = model_of(1)[0], model_of(2)[0], torch.randn(2, 4)
    Weights("policy", trained).publish(1)
    stale = served(question.requires_grad_()).sum()
    with torch.autocast("cpu"):
        served(question)
        Weights("policy", served).pull()
        assert torch.equal(served(question), trained(question))
    pytest.raises(RuntimeError, stale.backward).match("modified by an inplace operation")


def test_fsdp2_moves_uneven_shards_and_keeps_gathered_copies(tmp_path):
    program = """
        import sys, pytest, torch, torch.distributed as dist, ray_ascend
        from torch.distributed.fsdp import fully_shard

        rank = int(sys.argv[1])
        dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
        mesh, question = dist.init_device_mesh("cpu", (2,)), torch.ones(2, 4)

        def model_of(seed):
            torch.manual_seed(seed)
            model = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Linear(7, 3))
            fully_shard(model[0], mesh=mesh, reshard_after_forward=False)
            return fully_shard(model, mesh=mesh)

        def before_a_pass(model):
            parameters = dict(model.named_parameters())
            with torch.no_grad():
                model(question)
            return parameters

        def fail_a_pass(model):
            with pytest.raises(RuntimeError, match="shapes"):
                model(torch.ones(2, 5))

        def begin_a_gather(model):
            model[0].reshard()
            model[0].unshard(async_op=True)

        ways = {"module": lambda one: one, "dict": lambda one: one.state_dict()}
        for name, give in {**ways, "early dict": before_a_pass}.items():
            trained, served = model_of(1), model_of(2)
            optimizer = torch.optim.SGD(trained.parameters(), lr=0.1)
            trainer, worker = (ray_ascend.Weights(name, give(one)) for one in (trained, served))
            for version in (1, 2, 3):
                trained(question).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                trainer.publish(version)
                with torch.no_grad():
                    before = served(question)
                    assert worker.pull(team="engine") == version
                    assert torch.equal(served(question), trained(question)), name
                    assert not torch.equal(served(question), before)
            for version, disturb in enumerate([fail_a_pass, begin_a_gather], 4):
                with torch.no_grad():
                    for parameter in trained.state_dict().values():
                        parameter.add_(1)
                    trainer.publish(version)
                    disturb(served)
                    worker.pull(version)
                    served.state_dict()
                    assert torch.equal(served(question), trained(question)), (name, disturb)
        dist.barrier()
        dist.destroy_process_group()
        print("equal")
    """
    ranks = [start_python(program, rank, tmp_path / "meeting") for rank in range(2)]
    assert [output_of(rank) for rank in ranks] == ["equal"] * 2


def test_fsdp1_gives_its_weights_as_a_module_and_nothing_stale_or_flat_as_a_dict(tmp_path):
    program = """
        import sys, pytest, torch, torch.distributed as dist
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, StateDictType
        from ray_ascend import InvalidInputError, Weights

        rank = int(sys.argv[1])
        dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
        question, served = torch.ones(2, 4), torch.nn.Linear(4, 4)

        def model_of(seed, **options):
            torch.manual_seed(seed)
            return FSDP(torch.nn.Linear(4, 4), device_id=torch.device("cpu"), **options)

        def refuses(words, call, *arguments):
            pytest.raises(InvalidInputError, call, *arguments).match(words)

        trained = model_of(1)
        live, frozen = Weights("live", trained), Weights("frozen", trained.state_dict())
        frozen.publish(1)
        for version in (1, 2):
            trained(question).sum().backward()
            torch.optim.SGD(trained.parameters(), lr=0.1).step()
            live.publish(version)
            assert Weights("live", served).pull() == version
            assert torch.equal(served(question), trained(question).detach())
        refuses("still the last version's", frozen.publish, 2)

        for use_orig_params in (False, True):
            model = model_of(2, use_orig_params=use_orig_params)
            refuses("flat shard", Weights("flat", model.named_parameters()).publish, 1)

        worker = model_of(3, device_mesh=dist.init_device_mesh("cpu", (2,)))
        with FSDP.state_dict_type(worker, StateDictType.FULL_STATE_DICT):
            whole = worker.state_dict()
        with FSDP.state_dict_type(worker, StateDictType.SHARDED_STATE_DICT):
            sharded = worker.state_dict()
        if rank == 0:  # Alone, so it must not begin to gather.
            for given in (worker, whole, sharded):
                refuses("would not reach the model", Weights("live", given).pull, 2)
        own = {name: tensor.detach() for name, tensor in whole.items()}
        Weights("live", own).pull()
        with FSDP.state_dict_type(worker, StateDictType.FULL_STATE_DICT):
            worker.load_state_dict(own)
        assert torch.equal(worker(question), served(question))
        dist.barrier()
        dist.destroy_process_group()
        print("equal")
    """
    ranks = [start_python(program, rank, tmp_path / "meeting") for rank in range(2)]
    assert [output_of(rank) for rank in ranks] == ["equal"] * 2


def test_a_checkpoint_of_fsdp1_is_a_dict_like_any_other():
    trained, saved = (
        model_of(1),
        {name: one.clone() for name, one in model_of(2).state_dict().items()},
    )
    saved["0.bias"]._has_been_cloned = True
    Weights("policy", trained).publish(1)
    Weights("policy", saved).pull()
    assert describe_all(saved) == describe_all(trained.state_dict())


@pytest.mark.parametrize("way", ["module", "state dict"])
def test_ddps_mixed_precision_gives_and_takes_the_weights_that_it_trains(way):
    model, other = model_of(1)[0], model_of(2)[0]
    _setup_mixed_precision_params(_MixedPrecision(torch.bfloat16), model)
    weights, others = Weights("policy", WAYS[way](model)), Weights("policy", other)
    exact = describe_all(model.state_dict())
    # As DDP's hook does before a forward pass, on a stream that only an accelerator has.
    for parameter in model.parameters():
        parameter._mp_param = parameter.data = parameter.data.bfloat16()
    weights.publish(1, attempt=1)
    others.pull()
    assert describe_all(other.state_dict()) == exact and model.weight.dtype == torch.bfloat16

    other.reset_parameters()
    others.publish(2, attempt=2)
    weights.pull()
    assert describe_all(model.state_dict()) == describe_all(other.state_dict())
    assert torch.equal(model.weight._fp_param, other.weight)


def test_uneven_strided_shards_that_could_be_cut_in_two_ways_need_their_module():
    def rows(size, **known):
        placements = [_StridedShard(0, split_factor=4), Shard(0)]
        shape = (1,) if size == 27 else (2,)
        return repr(shard_entry("w", shape, (size,), placements, (2, 2), (3, 4), **known)[2])

    pytest.raises(InvalidInputError, rows, 27, is_fsdp2=False).match("Give FSDP2's module")
    assert "20..21" in rows(27, is_fsdp2=True)
    assert "16..18" in rows(24, is_fsdp2=False)
