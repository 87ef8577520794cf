"""The Python ends of transfers between actors."""

from typing import Any

import ray_ascend

from .workloads import Workload, read_pages


class End:
    def __init__(self, transport: str | None = None) -> None:
        if transport == "HCCL":
            ray_ascend.register_hccl_tensor_transport()

    def allocate(self, workload: Workload, as_torch: bool) -> None:
        self.tensors = workload.arrays()
        if as_torch:
            import torch

            self.tensors = {name: torch.from_numpy(array) for name, array in self.tensors.items()}

    def produce(self) -> dict[str, Any]:
        return self.tensors

    def consume(self, tensors: dict[str, Any]) -> int:
        return read_pages(tensors)

    def put(self) -> ray_ascend.Handle:
        return ray_ascend.put(self.tensors)

    def get(self, handle: ray_ascend.Handle) -> int:
        with handle:
            return read_pages(ray_ascend.get(handle))


class EndForRust:
    @ray_ascend.rust_callable
    def consume(self, tensors: dict[str, Any]) -> int:
        return read_pages(tensors)
