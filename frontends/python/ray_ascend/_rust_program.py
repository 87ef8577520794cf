"""Lets any Ray job start and call a Rust program's actors, whatever its `JobConfig`."""

import contextlib
import functools
import json
import os
import subprocess
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ._store import is_external, start_store
from .errors import InvalidInputError, SetupError, TimedOutError

# With it set, the program prints how Ray can start it, and its `main` does not run.
_ASK = "RAY_ASCEND_DESCRIBE_LAUNCH"
# The first time, the program compiles its bridge to Ray.
_TIMEOUT = 600
_STORE_VARIABLES = ("YR_DS_WORKER_HOST", "YR_DS_WORKER_PORT")

_is_our_call = ContextVar("is_our_call", default=False)
# By node and path, for the nodes that have been inspected.
_has_program: dict[tuple[str, str], bool] = {}


@contextlib.contextmanager
def calls_allowed() -> Iterator[None]:
    """Ray refuses a call to another language unless the job loads its Python code from each node's
    files, which a Rust actor has no need of. This lifts that for the calls in the block alone."""
    _lift_check()
    before = _is_our_call.set(True)
    try:
        yield
    finally:
        _is_our_call.reset(before)


@functools.cache
def _lift_check() -> None:
    from ray import cross_language

    check, allowing = cross_language._format_args, SimpleNamespace(load_code_from_local=True)
    cross_language._format_args = lambda worker, *rest: check(
        allowing if _is_our_call.get() else worker, *rest
    )


def with_launch(options: dict[str, Any], program: Any) -> dict[str, Any]:
    """Adds to an actor's options what makes Ray start it as this program."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    path = Path(program).absolute()
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise InvalidInputError(
            f"there is no program at {path}. Build it with cargo, and name that"
        )
    start_store()
    nodes = _inspect_nodes(str(path))
    environment = dict(options.get("runtime_env") or {})
    store = {name: os.environ[name] for name in _STORE_VARIABLES if name in os.environ}
    # A store on loopback serves only this host, so it is right on any node that can be used.
    is_here = is_external() and store[_STORE_VARIABLES[0]] in ("127.0.0.1", "localhost")
    own = {**(store if is_here else {}), **environment.get("env_vars", {})}
    environment["env_vars"] = {**own, **_launch(path, path.stat().st_mtime_ns)}
    placement = {}
    if not all(nodes.values()):
        if not any(nodes.values()):
            raise SetupError(f"no node has a program at {path}. Copy it there")
        holder = next(node for node, has_it in nodes.items() if has_it)
        placement["scheduling_strategy"] = NodeAffinitySchedulingStrategy(holder, soft=False)
    return {**placement, **options, "runtime_env": environment}


@functools.cache
def _launch(path: Path, _build: int) -> dict[str, str]:
    import ray

    # Any other program would run its `main`.
    if _ASK.encode() not in path.read_bytes():
        raise InvalidInputError(
            f"{path} has no actors of this ray-ascend. Build it with this release"
        )
    variables = {**os.environ, _ASK: "1", "RAY_ASCEND_RAY_DIR": str(Path(ray.__file__).parent)}
    try:
        done = subprocess.run(
            [path], env=variables, capture_output=True, text=True, timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise TimedOutError(f"{path} did not answer within {_TIMEOUT} s. Try again") from None
    _, is_answer, launch = done.stdout.rpartition(f"{_ASK}=")
    if not is_answer:
        raise SetupError(f"{path} cannot be started as an actor: {done.stderr.strip()}")
    return dict(json.loads(launch))


def _inspect_nodes(path: str) -> dict[str, bool]:
    """Whether each node has the program. A Rust actor would abort a node that lacks ray-cpp."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # It is pickled whole, so a node need not have this package.
    def inspect(program: str) -> tuple[bool, bool]:
        worker = Path(ray.__file__).parent / "cpp/default_worker"
        return worker.exists(), os.access(program, os.X_OK)

    nodes = {one["NodeID"]: one["NodeManagerAddress"] for one in ray.nodes() if one["Alive"]}
    task = ray.remote(num_cpus=0)(inspect)
    asked = {
        node: task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote(
            path
        )
        for node in nodes
        if not _has_program.get((node, path))
    }
    for node, answer in asked.items():
        has_cpp_workers, _has_program[node, path] = ray.get(answer, timeout=_TIMEOUT)
        if not has_cpp_workers:
            del _has_program[node, path]
            raise SetupError(
                f"node {nodes[node]} cannot start Rust actors. Run `pip install "
                f"ray-cpp=={ray.__version__}` there, and start its Ray again"
            )
    return {node: _has_program[node, path] for node in nodes}
