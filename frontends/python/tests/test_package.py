"""The package as a whole, and its command."""

import ast
import json
import os
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest

import ray_ascend
from support import BUILT, run_python


def command(*arguments, **variables):
    words = [sys.executable, "-m", "ray_ascend", *arguments]
    return subprocess.run(words, env={**os.environ, **variables}, capture_output=True, text=True)


def test_importing_it_imports_no_ray_torch_or_numpy():
    program = """
        import sys, ray_ascend, ray_ascend.utils
        print(sorted({"ray", "torch", "numpy"} & set(sys.modules)))
    """
    assert run_python(program) == "[]"


def test_the_examples_in_the_readme_and_the_manual_run():
    tests = Path(__file__).parent
    subprocess.run([sys.executable, tests / "run_manual.py", tests.parents[2]], check=True)


def test_the_reference_is_not_stale():
    root, fresh = Path(__file__).parents[3], BUILT / "python-api.md"
    fresh.write_text(run_python((root / "dev/xtask/python/reference.py").read_text()) + "\n")
    committed = root / "docs/python-api.md"
    assert committed.read_text() == fresh.read_text(), f"run `cp {fresh} {committed}`"


def test_a_pickled_handle_keeps_its_form():
    pickled = b'cray_ascend\nHandle\n(V{"version":1}\nVlist\ntR.'
    handle = pickle.loads(pickled)
    assert pickletools.optimize(pickle.dumps(handle, 0)) == pickled


def test_the_stub_lists_what_the_native_half_has():
    stub = ast.parse(Path(ray_ascend.__file__).with_name("_core.pyi").read_text())
    classes = [node for node in stub.body if isinstance(node, ast.ClassDef)]
    assert len(classes) > 5
    for node in classes:
        listed = {getattr(item, "name", None) or item.target.id for item in node.body}
        present = vars(getattr(ray_ascend._core, node.name))
        assert {one for one in listed if one[0] != "_"} == {one for one in present if one[0] != "_"}


def test_doctor_finds_the_datasystem_of_this_python_whatever_is_on_path():
    done = command("doctor", "--json", PATH="/usr/bin:/bin")
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert done.returncode == 0
    assert sys.prefix in checks["datasystem"]["detail"]
    assert sys.prefix in checks["ray"]["detail"] and "ray-cpp" not in checks["ray"]["detail"]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--version"], 0, f"ray-ascend {ray_ascend.__version__}"),
        (["setup"], 0, "The datasystem is ready"),
        (["resources", "--json"], 0, "{"),
        (["kuberay", "generate", "--accelerator", "npu"], 0, "kind: RayCluster"),
        (["kuberay", "generate", "--accelerator", "npu", "--name", "No Name"], 2, "No Name"),
        (["store", "delete", "{}"], 1, "error:"),
        (["demo"], 2, "Usage: ray-ascend"),
    ],
)
def test_the_command_prints_and_exits_as_the_rust_program_does(arguments, code, words):
    done = command(*arguments)
    assert done.returncode == code and words in done.stdout + done.stderr, done.stderr
