"""What is timed, on which store and how often, and how a time is shown."""

import contextlib
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_UNITS = {"GiB": GIB, "MiB": MIB, "KiB": KIB}
_PAGE = 4096


class Workload(NamedTuple):
    tensors: int
    size: int

    @classmethod
    def parse(cls, text: str) -> "Workload | None":
        found = re.fullmatch(r"(\d+)x(\d+)([KMG]iB)", text)
        return cls(int(found[1]), int(found[2]) * _UNITS[found[3]]) if found else None

    def __str__(self) -> str:
        unit = next(unit for unit, size in _UNITS.items() if self.size % size == 0)
        size = f"{self.size // _UNITS[unit]} {unit}"
        return size if self.tensors == 1 else f"{self.tensors} × {size}"

    @property
    def total(self) -> int:
        return self.tensors * self.size

    @property
    def runs(self) -> int:
        return max(6, min(150, 600 * MIB // (self.total + 16 * KIB * self.tensors)))

    def arrays(self) -> dict[str, Any]:
        """They hold what `stamp` writes in `benches`."""
        return {str(i): np.full(self.size, 1 + i % 255, np.uint8) for i in range(self.tensors)}


_SIZES = [Workload(1, KIB << 2 * step) for step in range(11)]
USUAL = _SIZES + [Workload(count, 14 * KIB) for count in (8, 100, 1000, 10_000)]


def read_pages(tensors: dict[str, Any]) -> int:
    """Checks a byte of every page, and gives the number of tensors."""
    for index, tensor in enumerate(tensors.values()):
        pages = (tensor if isinstance(tensor, np.ndarray) else tensor.numpy())[::_PAGE].tobytes()
        assert pages.count(1 + index % 255) == len(pages), "the bytes that arrived are wrong"
    return len(tensors)


@contextlib.contextmanager
def store(*options: str) -> Iterator[None]:
    """One for our package, at the address that it uses by default."""
    os.environ.update(YR_DS_WORKER_HOST="127.0.0.1", YR_DS_WORKER_PORT="31501")
    command = [sys.executable, "-m", "ray_ascend", "store", "serve", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            if server.stdout is None or server.stdout.readline() != b"ready\n":
                sys.exit("the store did not start")
            yield
        finally:
            server.terminate()


def times(runs: int, work: Callable[[], object]) -> list[float]:
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return seconds


def median(seconds: list[float]) -> float:
    """The first third warms up."""
    return statistics.median(seconds[len(seconds) // 3 :])


def print_head(title: str, *columns: str) -> None:
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}", flush=True)


def print_row(case: object, peer: float, *ours: float | None) -> None:
    """The peer's time, and ours as ratios to that."""
    ratios = ("" if one is None else f"{one / peer:.2f}" for one in ours)
    digits = 2 if peer < 0.01 else 1 if peer < 0.1 else 0
    print(f"| {case} | {peer * 1000:.{digits}f} ms | {' | '.join(ratios)} |", flush=True)
