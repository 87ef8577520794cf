"""The actors that run a store's datasystem workers, where Python has started it.

Rust's `NodeWorker` decides which nodes have one, and for how long. These make the calls to Ray.
"""

import logging
import threading
import time
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from . import _core
from .errors import Error, SetupError

START_TIMEOUT = 180
_STOP_TIMEOUT = 30
_WATCH_PERIOD = 2

_log = logging.getLogger("ray_ascend")


class PythonStoreNode:
    """Runs one worker, which joins the head's."""

    def __init__(self, options: str, metastore: str | None) -> None:
        self._worker = _core.Worker(options, ray.util.get_node_ip_address(), metastore)

    def address(self) -> str | None:
        return self._worker.address()

    def retire_if_unused(self) -> bool:
        return self._worker.retire_if_unused()

    def stop(self) -> None:
        self._worker.stop()


class PythonStoreHead:
    """Runs the first worker, and starts the others. Rust knows it and `worker_on` by name."""

    def __init__(self, options: str, job: str | None) -> None:
        """It ends with the `job`, if one is given. Otherwise Ray ends it with its driver."""
        self._options, self._node = options, ray.util.get_node_ip_address()
        # Ray aborts a threaded actor whose constructor raises, so the methods report a failure.
        self._started: _core.Worker | Error
        try:
            self._started = _core.Worker(options, self._node, None)
        except Error as error:
            self._started = error
        self._lock = threading.Lock()
        self._joiners: dict[str, Any] = {}
        self._keeps_joiners = False
        own = ray.get_runtime_context().current_actor
        threading.Thread(target=self._watch, args=(job, own), daemon=True).start()

    @property
    def _worker(self) -> _core.Worker:
        if isinstance(self._started, Error):
            raise SetupError(str(self._started))
        return self._started

    def failure(self) -> str | None:
        return str(self._started) if isinstance(self._started, Error) else None

    def worker_on(self, node: str) -> str:
        problem: object = "it was stopped"
        for _ in range(2):  # Its last joiner may have died or retired.
            with self._lock:
                nodes = _live_nodes()
                if own := self._worker.ask(node, node in nodes):
                    return own
                self._start_due(nodes, ahead=False)
                joiner = self._joiners.get(node)
            try:
                if joiner and (address := ray.get(joiner.address.remote(), timeout=START_TIMEOUT)):
                    return str(address)
            except ray.exceptions.RayError as error:
                problem = error
            self._remove(node, joiner)
        fix = "Check that it has this package, and run `ray-ascend doctor` there"
        raise SetupError(f"node {node} has no store: {problem}\n{fix}")

    def cover_all_nodes(self) -> dict[str, Any]:
        """Gives every node a worker for good, and describes the store."""
        self._keeps_joiners, nodes, addresses = True, _live_nodes(), {}
        with self._lock:
            self._start_due(nodes, ahead=True)
        for node in nodes:
            try:
                addresses[node] = self.worker_on(node)
            except SetupError as error:
                _log.warning("%s", error)  # The job may never use that node.
        metastore = self._worker.metastore()
        return {"options": self._options, "metastore": metastore, "addresses": addresses}

    def stop(self) -> None:
        # The others can't end in order without this one.
        stops = [joiner.stop.remote() for joiner in list(self._joiners.values())]
        ray.wait(stops, num_returns=len(stops), timeout=_STOP_TIMEOUT)
        self._worker.stop()

    def _start_due(self, nodes: dict[str, str], ahead: bool) -> None:
        bare = {node: node_id for node, node_id in nodes.items() if node not in self._joiners}
        for node in self._worker.due(bare, ahead):
            there = NodeAffinitySchedulingStrategy(nodes[node], soft=False)
            placed = ray.remote(PythonStoreNode).options(num_cpus=0, scheduling_strategy=there)
            self._joiners[node] = placed.remote(self._options, self._worker.metastore())

    def _remove(self, node: str, joiner: Any) -> None:
        with self._lock:
            if joiner and self._joiners.get(node) is joiner:
                ray.kill(self._joiners.pop(node))

    def _watch(self, job: str | None, own: Any) -> None:
        while True:
            time.sleep(_WATCH_PERIOD)
            try:
                if job is not None and _has_ended(job):
                    ray.kill(own)
                for node, joiner in list(self._joiners.items()):
                    if not self._keeps_joiners and _has_retired(joiner):
                        self._remove(node, joiner)
            except ray.exceptions.RayError as error:
                _log.debug("the store's next round tries again: %s", error)


def _has_retired(joiner: Any) -> bool:
    try:
        return bool(ray.get(joiner.retire_if_unused.remote(), timeout=_WATCH_PERIOD))
    except ray.exceptions.RayError as error:
        return isinstance(error, ray.exceptions.ActorDiedError)


def _live_nodes() -> dict[str, str]:
    """Each node's id, by its address."""
    return {node["NodeManagerAddress"]: node["NodeID"] for node in ray.nodes() if node["Alive"]}


def _has_ended(job: str) -> bool:
    # Ray's public state API needs the dashboard, which a cluster may lack.
    return any(one["JobID"] == job and one["IsDead"] for one in ray._private.state.jobs())
