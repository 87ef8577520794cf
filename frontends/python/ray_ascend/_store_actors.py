"""The actors that run a store's datasystem workers, where Python has started it.

A node gets its worker when a process there first asks for one. Any actor makes its node look busy
to an autoscaler, so a worker that has no client and no object retires.
"""

import contextlib
import logging
import threading
import time
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from . import _core
from .errors import Error, SetupError

START_TIMEOUT = 180
_WATCH_PERIOD = 2
# Whoever was given an address has this long to connect, before its worker counts as unused.
_CONNECT_TIME = 30

_log = logging.getLogger("ray_ascend")


class PythonStoreNode:
    """Runs one worker, which joins the head's."""

    def __init__(self, options: str, metastore: str | None) -> None:
        self._worker = _core.Worker(options, ray.util.get_node_ip_address(), metastore)

    def address(self) -> str:
        return self._worker.address

    def is_unused(self) -> bool:
        return self._worker.is_unused()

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
        self._last_asked: dict[str, float] = {}
        self._covers_all_nodes = False
        own = ray.get_runtime_context().current_actor
        threading.Thread(target=self._watch, args=(job, own), daemon=True).start()

    @property
    def _worker(self) -> _core.Worker:
        if isinstance(self._started, Error):
            raise SetupError(f"node {self._node} has no store: {self._started}")
        return self._started

    def failure(self) -> str | None:
        return str(self._started) if isinstance(self._started, Error) else None

    def worker_on(self, node: str) -> str:
        if node == self._node:
            return self._worker.address
        with contextlib.suppress(SetupError):  # Its last joiner may have died.
            return self._address_of(node, self._joiner(node))
        return self._address_of(node, self._joiner(node))

    def cover_all_nodes(self) -> dict[str, Any]:
        """Gives every node a worker for good, and describes the store."""
        self._covers_all_nodes = True
        others = {node: self._joiner(node) for node in _live_nodes() if node != self._node}
        addresses = {self._node: self._worker.address}
        for node, joiner in others.items():
            try:
                addresses[node] = self._address_of(node, joiner)
            except SetupError as error:
                _log.warning("%s", error)  # The job may never use that node.
        return {
            "options": self._options,
            "metastore": self._worker.metastore,
            "addresses": addresses,
        }

    def stop(self) -> None:
        # The others can't end in order without this one.
        stops = [joiner.stop.remote() for joiner in list(self._joiners.values())]
        ray.wait(stops, num_returns=len(stops), timeout=_CONNECT_TIME)
        self._worker.stop()

    def _joiner(self, node: str) -> Any:
        with self._lock:
            self._last_asked[node] = time.monotonic()
            if node not in self._joiners:
                if (node_id := _live_nodes().get(node)) is None:
                    raise SetupError(f"{node} is no node of the cluster. Run the program on one")
                there = NodeAffinitySchedulingStrategy(node_id, soft=False)
                placed = ray.remote(PythonStoreNode).options(num_cpus=0, scheduling_strategy=there)
                self._joiners[node] = placed.remote(self._options, self._worker.metastore)
            return self._joiners[node]

    def _address_of(self, node: str, joiner: Any) -> str:
        try:
            address = str(ray.get(joiner.address.remote(), timeout=START_TIMEOUT))
        except ray.exceptions.RayError as error:
            with self._lock:
                if self._joiners.get(node) is joiner:
                    ray.kill(self._joiners.pop(node))
            fix = "Check that it has this package, and run `ray-ascend doctor` there"
            raise SetupError(f"node {node} has no store: {error}\n{fix}") from None
        self._last_asked[node] = time.monotonic()
        return address

    def _watch(self, job: str | None, own: Any) -> None:
        while True:
            time.sleep(_WATCH_PERIOD)
            try:
                if job is not None and _has_ended(job):
                    ray.kill(own)
                for node, joiner in list(self._joiners.items()):
                    self._retire_if_unused(node, joiner)
            except ray.exceptions.RayError as error:
                _log.debug("the store's next round tries again: %s", error)

    def _retire_if_unused(self, node: str, joiner: Any) -> None:
        def is_due() -> bool:
            # With etcd, any worker may come to keep the index, so none can go.
            may_retire = self._worker.metastore is not None and not self._covers_all_nodes
            return may_retire and time.monotonic() - self._last_asked[node] > _CONNECT_TIME

        if is_due() and _is_unused(joiner):
            with self._lock:
                if is_due() and self._joiners.get(node) is joiner:
                    ray.wait([joiner.stop.remote()], timeout=_CONNECT_TIME)
                    ray.kill(self._joiners.pop(node))


def _is_unused(joiner: Any) -> bool:
    try:
        return bool(ray.get(joiner.is_unused.remote(), timeout=_WATCH_PERIOD))
    except ray.exceptions.RayError as error:
        return isinstance(error, ray.exceptions.ActorDiedError)


def _live_nodes() -> dict[str, str]:
    """Each node's id, by its address."""
    return {node["NodeManagerAddress"]: node["NodeID"] for node in ray.nodes() if node["Alive"]}


def _has_ended(job: str) -> bool:
    # Ray's public state API needs the dashboard, which a cluster may lack.
    return any(one["JobID"] == job and one["IsDead"] for one in ray._private.state.jobs())
