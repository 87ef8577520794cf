import os
import signal
import subprocess
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

from support import BUILT, run_ray, serve_store

if "TESTS_BUILT" not in os.environ:
    pytest.exit("run these tests with `cargo xtask python`, which builds and isolates them", 2)

# Actors and child processes import the tests' own modules.
os.environ["PYTHONPATH"] += os.pathsep + os.path.dirname(__file__)
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="token-for-tests")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# Ray and torch would start pools of processes that no test uses.
os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
# A shell's background job ignores Ctrl-C, and so would its children.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def store():
    """A datasystem worker with no Ray, which the variables name."""
    with serve_store(256):
        yield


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
        if version("torch") != "2.7.1":
            source = Path(__file__).with_name("npu") / "beside_cuda.cc"
            variables["LD_PRELOAD"] = library = f"{folder}/beside_cuda.so"
            subprocess.run(["c++", "-shared", "-fPIC", source, "-o", library], check=True)
        yield {
            **{name: value for name, value in variables.items() if folder in value},
            "PYTHONPATH": os.environ["PYTHONPATH"] + os.pathsep + os.environ["TESTS_TORCH_NPU"],
        }
