"""Usage: python -m speeds FOLDER_OF_PROGRAMS [TABLE | COUNTxSIZE]..."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from ray.experimental.collective import create_collective_group

import ray_ascend

from .actors import End
from .workloads import KIB, MIB, USUAL, Workload, median, print_head, print_row, store, times

# The simulator copies every byte several times.
_MOST_SIMULATED = 150 * MIB
# Times one route on a workload, and gives the median.
Route = Callable[[Workload], float | None]


class Program:
    """`speeds.rs` or `speeds.cpp` of `benches/examples`."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        assert process.stdin is not None and process.stdout is not None
        self.jobs, self.answers = process.stdin, process.stdout

    def route(self, job: str) -> Route:
        def run(workload: Workload) -> float:
            print(job, *workload, workload.runs, file=self.jobs, flush=True)
            return median([float(word) for word in self.answers.readline().split()])

        return run


@contextlib.contextmanager
def _start(path: Path) -> Iterator[Program]:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(path, text=True, **pipes) as process:
        yield Program(process)
    assert process.returncode == 0, f"{path} failed"


def _in_one_process(round_trip: Callable[[Any], Any], as_torch: bool = False) -> Route:
    def run(workload: Workload) -> float:
        arrays = workload.arrays()
        sent = {name: torch.from_numpy(one) for name, one in arrays.items()} if as_torch else arrays
        seconds = times(workload.runs, lambda: round_trip(sent))
        got = round_trip(sent)
        assert all(np.array_equal(got[name], array) for name, array in arrays.items())
        return median(seconds)

    return run


def _through_the_store(value: Any) -> Any:
    with ray_ascend.put(value) as handle:
        return ray_ascend.get(handle)


def _on(npu: str) -> dict[str, Any]:
    keep = "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES"
    return {"env_vars": {"RAY_ASCEND_SIM": "2", "ASCEND_RT_VISIBLE_DEVICES": npu, keep: "1"}}


def _between_actors(by_handle: bool = False, transport: str | None = None) -> Route:
    """New actors, since a direct transfer changes how a process pickles tensors."""
    placed = ray.remote(num_cpus=0, enable_tensor_transport=bool(transport))(End)
    producer, consumer = (placed.options(runtime_env=_on(npu)).remote(transport) for npu in "01")
    if transport == "HCCL":
        create_collective_group([producer, consumer], transport)
    produce = (
        producer.produce.options(tensor_transport=transport) if transport else producer.produce
    )
    produce, consume = (producer.put, consumer.get) if by_handle else (produce, consumer.consume)

    def run(workload: Workload) -> float | None:
        if transport == "HCCL" and workload.total > _MOST_SIMULATED:
            return None
        ray.get(producer.allocate.remote(workload, bool(transport)))
        seconds = times(workload.runs, lambda: ray.get(consume.remote(produce.remote())))
        ray.get(producer.allocate.remote(Workload(0, 0), False))
        return median(seconds)

    return run


def _to_rust() -> Route:
    """Between languages, the driver is the producer."""
    consumer = ray_ascend.RustActor("End")

    def run(workload: Workload) -> float:
        arrays = workload.arrays()
        return median(times(workload.runs, lambda: consumer.consume.remote(arrays).get()))

    return run


def _all_reduce() -> Route:
    group = ray_ascend.Communicator(0, 1, name="speeds")

    def run(workload: Workload) -> float:
        tensors = [torch.full((workload.size // 4,), 1.5) for _ in range(workload.tensors)]
        seconds = times(workload.runs, lambda: group.all_reduce(tensors))
        assert all(bool((tensor == 1.5).all()) for tensor in tensors), "a sum is wrong"
        return median(seconds)

    return run


def _table(title: str, routes: dict[str, Route], workloads: list[Workload]) -> None:
    print_head(title, *routes)
    for workload in workloads:
        peer, *ours = (route(workload) for route in routes.values())
        assert peer is not None
        print_row(workload, peer, *ours)


def _on_cluster(tables: list[str], workloads: list[Workload], rust: Program, c: Program) -> None:
    if "store" in tables:
        routes = {
            "Ray": _in_one_process(lambda value: ray.get(ray.put(value))),
            "Python": _in_one_process(_through_the_store),
            "With torch": _in_one_process(_through_the_store, as_torch=True),
            "Rust": rust.route("store"),
            "C": c.route("store"),
        }
        _table("A put, a get and a release", routes, workloads)
    if "actors" in tables:
        ray_ascend.register_yr_tensor_transport(["cpu"])
        ray_ascend.register_hccl_tensor_transport()
        routes = {
            "Ray": _between_actors(),
            "A handle": _between_actors(by_handle=True),
            '`"YR"`': _between_actors(transport="YR"),
            '`"HCCL"`, simulated': _between_actors(transport="HCCL"),
            "Rust's refs": rust.route("refs"),
            "Rust to Python": rust.route("to-python"),
            "Python to Rust": _to_rust(),
        }
        _table("From actor to actor", routes, workloads)
    if "collectives" in tables:
        routes = {
            "Rust": rust.route("all-reduce"),
            "C": c.route("all-reduce"),
            "Python": _all_reduce(),
        }
        # With so few bytes, the time is that of our own work and the simulator's calls.
        small = [Workload(10**power, KIB) for power in range(5)]
        _table("An all-reduce by one simulated rank. Python's is of CPU tensors", routes, small)


def main(programs: str, *words: str) -> None:
    workloads = [workload for word in words if (workload := Workload.parse(word))]
    known = ["store", "actors", "collectives", "queue"]
    tables = [word for word in words if not Workload.parse(word)] or known
    if not set(tables) <= set(known):
        sys.exit(f"give any of {known}, and workloads such as 8x14KiB")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="speeds", RAY_USAGE_STATS_ENABLED="0")
    if "queue" in tables:
        # It starts a cluster of its own, and its Yuanrong back end litters its folders.
        with tempfile.TemporaryDirectory() as home:
            cache = os.environ.get("RAY_ASCEND_HOME") or str(Path.home() / ".cache/ray-ascend")
            command = [sys.executable, "-Wignore", "-c", "import speeds.rollouts as r; r.compare()"]
            variables = {**os.environ, "HOME": home, "RAY_ASCEND_HOME": cache}
            subprocess.run(command, check=True, cwd=home, env=variables)
    if tables == ["queue"]:
        return
    os.environ.update(RAY_ASCEND_SIM="2", RANK="0", WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    with store(), _start(Path(programs, "speeds")) as rust:
        address = rust.answers.readline().strip()
        job = ray.job_config.JobConfig(**json.loads(rust.answers.readline()))
        ray.init(address, job_config=job, log_to_driver=False)
        with _start(Path(programs, "speeds-c")) as c:
            _on_cluster(tables, workloads or USUAL, rust, c)
        ray.shutdown()


main(*sys.argv[1:])
