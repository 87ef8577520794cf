"""Finds or starts a Ray job's store, which Python and Rust share.

Either language's store has a *head*: an actor with the name `HEAD` in the job's namespace. Only one
actor can have that name, so a job never has two stores.
"""

import concurrent.futures
import os
import subprocess
import sys
import time
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from . import _core, _rust_program
from ._store_actors import START_TIMEOUT, PythonStoreHead
from .errors import SetupError, TimedOutError

HEAD = "ray-ascend/store/head"
_PAUSE = 0.2

# An actor that the driver started ends with this handle.
_started: Any = None


def find_head() -> Any:
    return _find(HEAD)


def head(
    port: int | None = None,
    metastore_port: int | None = None,
    etcd: str | None = None,
    arguments: str = "",
) -> Any:
    """The job's head. If there is none, it starts one with these in place of the variables."""
    global _started
    if (found := find_head()) is not None:
        return found
    options = _core.Worker.options_from_env(port, metastore_port, etcd, arguments)
    context = ray.get_runtime_context()
    is_driver = context.worker.mode != ray.WORKER_MODE
    # An actor ends with the process that started it. Any but the driver may end before the job.
    placed = ray.remote(PythonStoreHead).options(
        name=HEAD,
        get_if_exists=True,
        lifetime=None if is_driver else "detached",
        num_cpus=0,
        max_concurrency=64,
        scheduling_strategy=NodeAffinitySchedulingStrategy(context.get_node_id(), soft=False),
    )
    _started = placed.remote(options, None if is_driver else context.get_job_id())
    if not is_pythons(_started):
        return _started
    if (failure := answer(_started.failure.remote())) is not None:
        _remove(_started)
        raise SetupError(f"the job's store did not start: {failure}")
    if port or os.environ.get("YR_DS_WORKER_PORT", "").strip():
        # Other programs may count on a worker at that port of every node.
        answer(_started.cover_all_nodes.remote())
    return _started


def is_pythons(actor: Any) -> bool:
    return bool(actor._ray_actor_language == ray.Language.PYTHON)


def local_worker() -> str:
    """The address of this node's datasystem worker, which is started if need be."""
    node, give_up = ray.util.get_node_ip_address(), time.monotonic() + START_TIMEOUT
    while time.monotonic() < give_up:
        try:
            found = head()
            if is_pythons(found):
                return _ask_python(found, node)
            address = _ask_rust(found, "ask_for_worker", node)
            if address is None and (own := _find(f"ray-ascend/store/{node}")) is not None:
                address = _ask_rust(own, "address_text")
            if address is not None:
                return str(address)
        except ray.exceptions.RayActorError:
            pass  # It has just died or retired, and will be replaced.
        time.sleep(_PAUSE)
    raise TimedOutError(
        f"the job's store gave {node} no datasystem worker within {START_TIMEOUT} s. Check that "
        "the process which started it still runs"
    )


def worker_of_other_job(cluster: str, namespace: str) -> str:
    """Like `local_worker`. A child asks, since a process can be in only one job."""
    command = [sys.executable, "-m", __name__, cluster, namespace]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=2 * START_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise TimedOutError(f"Ray at {cluster} did not answer. Check that it runs") from None
    if done.returncode != 0:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise SetupError(
            f"cannot reach the store of the Ray job that started this process: {cause}"
        )
    return done.stdout.split()[-1]


def _print_worker(cluster: str, namespace: str) -> None:
    ray.init(cluster, namespace=namespace, log_to_driver=False)
    # A store that this process started would end with it.
    give_up = time.monotonic() + START_TIMEOUT
    while find_head() is None:
        if time.monotonic() >= give_up:
            raise SystemExit("it has none. Call `ray_ascend.start_store()` in its driver")
        time.sleep(_PAUSE)
    print(local_worker())


def stop() -> None:
    found = find_head()
    if found is None or not is_pythons(found):
        return
    # Killing it is enough to end the workers, but does not wait until their ports are free.
    ray.wait([found.stop.remote()], timeout=START_TIMEOUT)
    _remove(found)


def answer(ref: Any) -> Any:
    # `ray.get` would print a warning in an async actor.
    future = ref.future()
    if not concurrent.futures.wait([future], START_TIMEOUT).done:
        problem = f"the job's store did not answer within {START_TIMEOUT} s"
        raise TimedOutError(f"{problem}. Check its actors with `ray list actors`")
    try:
        return future.result()
    except ray.exceptions.RayActorError as error:
        if error.actor_init_failed:
            raise SetupError(f"the job's store did not start: {error}") from None
        raise


def _remove(old_head: Any) -> None:
    ray.kill(old_head)
    # For a moment, Ray goes on giving it by its name.
    for _ in range(50):
        if (found := find_head()) is None or found._actor_id != old_head._actor_id:
            return
        time.sleep(_PAUSE)


def _find(name: str) -> Any:
    try:
        return ray.get_actor(name)
    except ValueError:
        return None


def _ask_python(found: Any, node: str) -> str:
    try:
        return str(answer(found.worker_on.remote(node)))
    except (ray.exceptions.ActorDiedError, SetupError) as error:
        # A head that has died keeps its name until it is killed.
        if not isinstance(error, ray.exceptions.RayTaskError):
            _remove(found)
        raise


def _ask_rust(actor: Any, method: str, *arguments: str) -> Any:
    with _rust_program.calls_allowed():
        return answer(getattr(actor, method).remote(*arguments))


if __name__ == "__main__":
    _print_worker(*sys.argv[1:])
