import contextlib
import os
import subprocess
import sys
import tempfile

import pytest
from support import BUILT, run_ray

if "TESTS_BUILT" not in os.environ:
    pytest.exit("run these tests with `cargo xtask python`, which builds and isolates them", 2)

# Actors and child processes import the tests' own modules.
os.environ["PYTHONPATH"] += os.pathsep + os.path.dirname(__file__)
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.fixture
def store(monkeypatch):
    """A datasystem worker with no Ray, which the variables name."""
    with serve(256) as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield


@contextlib.contextmanager
def serve(size_mb):
    command = [sys.executable, "-m", "ray_ascend", "store", "serve", "--size-mb", str(size_mb)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "--port", "0"], text=True, **pipes) as server:
        try:
            assert server.stdout.readline() == "ready\n", server.stderr.read()
            yield dict(word.split("=") for word in server.stderr.readline().split())
        finally:
            server.terminate()
    assert server.returncode == 0


@pytest.fixture(scope="module")
def cluster():
    with run_ray():
        yield


@pytest.fixture(scope="session")
def torch_npu_variables():
    """What a process needs to run the real torch_npu on two simulated NPUs."""
    with tempfile.TemporaryDirectory() as folder:
        script = 'eval "$("$0" "$1" split)" && env -0'
        command = ["sh", "-c", script, BUILT / "simulated-cann", folder]
        listed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        variables = dict(entry.split("=", 1) for entry in listed.split("\0") if entry)
        yield {
            **{name: value for name, value in variables.items() if folder in value},
            "PYTHONPATH": os.environ["PYTHONPATH"] + os.pathsep + os.environ["TESTS_TORCH_NPU"],
        }
