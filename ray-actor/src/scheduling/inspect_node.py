"""Runs on a node, as a Ray task, and says whether that node can run a Rust program's actors."""

from __future__ import annotations

import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import ray

# Ray brings this along, and importing Ray makes it visible.
import psutil  # isort: skip

TRIAL_SECONDS = 300
CPP_WORKER_FLAG = "--cpp_worker_command="


def raylet_starts_cpp_workers() -> bool:
    """A raylet learns that once, when it starts. It is an ancestor of this process."""
    words = (word for process in psutil.Process().parents() for word in process.cmdline())
    flag = next((word for word in words if word.startswith(CPP_WORKER_FLAG)), CPP_WORKER_FLAG)
    return bool(flag != CPP_WORKER_FLAG)


def came_with_the_node(file: Path) -> bool:
    """Whether it is older than this container or machine's start, and so part of its image."""
    return bool(file.exists() and file.stat().st_ctime < psutil.Process(1).create_time())


def ray_cpp_version() -> str | None:
    try:
        return metadata.version("ray-cpp")
    except metadata.PackageNotFoundError:
        return None


def try_program(worker: Path, variables: dict[str, str]) -> str | None:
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


def inspect(variables: dict[str, str] | None) -> dict[str, object]:
    """The fields of `Findings` in inspection.rs. The program is tried only with `variables`."""
    worker = Path(ray.__file__).parent / "cpp" / "default_worker"
    has_cpp_workers = raylet_starts_cpp_workers()
    failure = try_program(worker, variables) if variables and has_cpp_workers else None
    return {
        "node_id": ray.get_runtime_context().get_node_id(),
        "architecture": platform.machine(),
        "ray_cpp": ray_cpp_version(),
        "has_cpp_workers": has_cpp_workers,
        "is_from_image": came_with_the_node(worker),
        "trial_failure": failure,
    }


def __getattr__(name: str) -> object:
    """Each node's task calls `inspect` by a name of its own. inspection.rs says why."""
    if name.startswith("inspect_"):
        return inspect
    raise AttributeError(name)
