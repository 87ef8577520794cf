import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[4]


def test_fsdp2_trains_a_real_model_on_the_rollouts_of_a_vllm_on_ray():
    program = [sys.executable, ROOT / "examples/python/train_with_vllm.py"]
    subprocess.run([*program, os.environ["TESTS_MODEL"]], check=True)
