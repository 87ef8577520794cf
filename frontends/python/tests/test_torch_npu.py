"""Every route with the real torch_npu, on the simulator. Each program of `npu/` is a process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PROGRAMS = sorted(path.stem for path in Path(__file__).with_name("npu").glob("*.py"))


@pytest.mark.parametrize("program", PROGRAMS)
def test_program_passes_and_breaks_no_rule_of_cann(program, torch_npu_variables, tmp_path):
    misuse = tmp_path / "misuse"
    variables = {**torch_npu_variables, "RAY_ASCEND_SIM": "2", "RAY_ASCEND_SIM_LOG": str(misuse)}
    command = [sys.executable, "-m", f"npu.{program}"]
    done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["done"]), done.stderr
    assert (misuse.read_text() if misuse.exists() else "") == ""
