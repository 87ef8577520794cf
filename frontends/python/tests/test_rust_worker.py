"""A Rust worker for a Python trainer, in a Ray job with no set-up."""

import sys
from pathlib import Path

import pytest
import torch

import ray_ascend
from support import BUILT, MIB, run_python, run_ray, stores

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "examples/python"


def test_the_candle_example_gives_the_trainers_logits():
    program = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], None, '__main__')"
    script, worker = EXAMPLES / "train_for_candle.py", BUILT / "examples/candle_worker"
    assert run_python(program, script, worker).count("the logits match") == 3


def test_a_jobs_store_has_the_size_that_is_asked_for_and_a_wrong_program_is_refused():
    with run_ray():
        ray_ascend.start_store(size_mb=96)
        assert [store["capacity_bytes"] for store in stores().values()] == [96 * MIB]
        with pytest.raises(ray_ascend.SetupError, match="96 MiB where 200"):
            ray_ascend.start_store(size_mb=200)
        with pytest.raises(ray_ascend.StoreFullError, match=r"start_store\(size_mb=3\d\d\)"):
            ray_ascend.Weights("policy", {"w": torch.zeros(25 * MIB)}).publish(1)

        for program, words in [("absent", "no program"), (sys.executable, "has no actors")]:
            with pytest.raises(ray_ascend.InvalidInputError, match=words):
                ray_ascend.RustActor("Policy", program=program)
