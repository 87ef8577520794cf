"""The real Megatron-Core on Gloo, whose shards must make up the model that they came from."""

import subprocess
import sys

import pytest
from frameworks.models import model_of

from ray_ascend import InvalidInputError, Weights


def test_every_kind_of_parallelism_gives_the_hugging_face_model(shared_store, tmp_path):
    program = [sys.executable, "-m", "frameworks.megatron_rank", tmp_path / "meeting"]
    ranks = [subprocess.Popen([*program, str(rank)]) for rank in range(4)]
    try:
        assert [rank.wait(800) for rank in ranks] == [0] * 4
    finally:
        for rank in ranks:
            rank.kill()


def test_a_config_is_refused_for_anything_else():
    model = model_of("llama", seed=1)
    pytest.raises(InvalidInputError, Weights, "policy", model, config=model.config).match(
        "Megatron"
    )
