"""Whole jobs with no set-up: an asynchronous loop, and a Rust worker for a Python trainer."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ray_ascend
from support import BUILT, MIB, run_ray, stores

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "examples/python"


def run_example(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0 and "blocking ray.get" not in done.stderr, done.stderr
    return done.stdout


def test_the_asynchronous_loop_survives_a_rollback():
    assert "all versions matched" in run_example("async_rl.py")


def test_the_candle_example_gives_the_trainers_logits():
    printed = run_example("train_for_candle.py", BUILT / "examples/candle_worker")
    assert printed.count("the logits match") == 3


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
