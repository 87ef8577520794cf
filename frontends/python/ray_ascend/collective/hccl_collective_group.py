"""Ray's collective interface over a `Communicator`."""

from typing import Any

from ray.util.collective.collective_group.base_collective_group import BaseGroup

from .._communicator import Communicator


class HCCLGroup(BaseGroup):  # type: ignore[misc]
    """Ray wraps each tensor, and each list of them, in a list of one. Both forms are taken."""

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        self.communicator = Communicator(rank, world_size, name=group_name)

    @classmethod
    def backend(cls) -> str:
        return "HCCL"

    @classmethod
    def check_backend_availability(cls) -> bool:
        """Ray also asks the driver, which needs no NPU. A rank without one fails as it joins."""
        return True

    def destroy_group(self) -> None:
        self.communicator.destroy()

    def allreduce(self, tensor: Any, allreduce_options: Any = None) -> None:
        self.communicator.all_reduce(tensor, _op(allreduce_options))

    def barrier(self, barrier_options: Any = None) -> None:
        self.communicator.barrier()

    def reduce(self, tensor: Any, reduce_options: Any = None) -> None:
        root = getattr(reduce_options, "root_rank", 0)
        self.communicator.reduce(tensor, root, _op(reduce_options))

    def broadcast(self, tensor: Any, broadcast_options: Any = None) -> None:
        self.communicator.broadcast(tensor, getattr(broadcast_options, "root_rank", 0))

    def allgather(self, tensor_list: list[Any], tensor: Any, allgather_options: Any = None) -> None:
        self.communicator.all_gather(_unwrapped(tensor_list), tensor)

    def reducescatter(
        self, tensor: Any, tensor_list: list[Any], reducescatter_options: Any = None
    ) -> None:
        self.communicator.reduce_scatter(
            tensor, _unwrapped(tensor_list), _op(reducescatter_options)
        )

    def send(self, tensor: Any, send_options: Any = None) -> None:
        self.communicator.send(tensor, getattr(send_options, "dst_rank", 0))

    def recv(self, tensor: Any, recv_options: Any = None) -> None:
        self.communicator.recv(tensor, getattr(recv_options, "src_rank", 0))


def _op(options: Any) -> Any:
    return "sum" if options is None else options.reduceOp


def _unwrapped(tensors: list[Any]) -> Any:
    return tensors[0] if tensors and isinstance(tensors[0], list) else tensors
