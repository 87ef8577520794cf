"""Runs on a node, as a Ray task, and says whether that node can run a Rust program's actors."""

import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Optional

import ray

TRIAL_SECONDS = 300
CPP_WORKER_FLAG = "--cpp_worker_command="


def raylet_starts_cpp_workers() -> bool:
    """A raylet learns that once, when it starts. It is an ancestor of this process."""
    process = os.getppid()
    while process > 0:
        folder = Path("/proc", str(process))
        for word in os.fsdecode((folder / "cmdline").read_bytes()).split("\0"):
            if word.startswith(CPP_WORKER_FLAG):
                return word != CPP_WORKER_FLAG
        process = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])
    return False


def ray_cpp_version() -> Optional[str]:
    try:
        return metadata.version("ray-cpp")
    except metadata.PackageNotFoundError:
        return None


def try_program(worker: Path, variables: dict[str, str]) -> Optional[str]:
    """Starts the program as Ray would. Gives its last words if it fails."""
    trial = subprocess.run(
        ["bash", "-c", 'exec "$0" --trial', worker],
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=TRIAL_SECONDS,
        check=False,
    )
    lines = trial.stderr.decode(errors="replace").strip().splitlines()
    words = lines[-1][:500] if lines else f"it ended with status {trial.returncode}"
    return words if trial.returncode else None


def inspect(variables: Optional[dict[str, str]]) -> dict[str, object]:
    """The fields of `Findings` in inspection.rs. The program is tried only with `variables`."""
    worker = Path(ray.__file__).parent / "cpp" / "default_worker"
    has_cpp_workers = raylet_starts_cpp_workers()
    failure = try_program(worker, variables) if variables and has_cpp_workers else None
    return {
        "node_id": ray.get_runtime_context().get_node_id(),
        "architecture": platform.machine(),
        "ray_cpp": ray_cpp_version(),
        "has_cpp_workers": has_cpp_workers,
        "trial_failure": failure,
    }


def __getattr__(name: str) -> object:
    """Each node's task calls `inspect` by a name of its own. inspection.rs says why."""
    if name.startswith("inspect_"):
        return inspect
    raise AttributeError(name)
