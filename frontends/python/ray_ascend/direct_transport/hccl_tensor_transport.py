"""Ray's two-sided transport interface over an HCCL group."""

from dataclasses import dataclass, field
from typing import Any

import torch
from ray.experimental.rdt.collective_tensor_transport import (
    CollectiveTensorTransport,
    CollectiveTransportMetadata,
)
from ray.util.collective import get_group_handle

from .._communicator import Communicator
from .._lending import Loan
from . import _description


@dataclass
class HCCLTransportMetadata(CollectiveTransportMetadata):  # type: ignore[misc]
    """What a reader allocates for a result's tensors."""

    on_cpu: list[bool] = field(default_factory=list)
    pickles: dict[int, bytes] = field(default_factory=dict)


class HCCLTensorTransport(CollectiveTensorTransport):  # type: ignore[misc]
    """Sends between two actors of one `ray.experimental.collective.create_collective_group`."""

    def tensor_transport_backend(self) -> str:
        return "HCCL"

    def extract_tensor_transport_metadata(
        self, obj_id: str, rdt_object: list[Any]
    ) -> HCCLTransportMetadata:
        tensors, pickles = _description.set_aside_unusual(rdt_object)
        # The send runs on another thread, which has another current stream. And if it refused a
        # tensor, Ray would kill both actors. So check them, and wait for their values, here.
        Loan([tensor for tensor in tensors if not tensor.is_cpu])
        on_cpu = [tensor.is_cpu for tensor in tensors]
        return HCCLTransportMetadata(
            tensor_meta=_description.layouts(tensors),
            tensor_device="cpu" if all(on_cpu) else "npu",
            on_cpu=on_cpu,
            pickles=pickles,
        )

    def send_multiple_tensors(
        self, tensors: list[Any], tensor_transport_metadata: Any, communicator_metadata: Any
    ) -> None:
        pickled = _as_ours(tensor_transport_metadata).pickles
        sent = [tensor for index, tensor in enumerate(tensors) if index not in pickled]
        _communicator(communicator_metadata).send(sent, communicator_metadata.dst_rank)

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Any,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        metadata = _as_ours(tensor_transport_metadata)
        communicator = _communicator(communicator_metadata)
        tensors = list(target_buffers or []) or [
            torch.empty(
                shape, dtype=dtype, device="cpu" if on_cpu else f"npu:{communicator.device}"
            )
            for (shape, dtype), on_cpu in zip(metadata.tensor_meta, metadata.on_cpu, strict=True)
        ]
        sent = [tensor for index, tensor in enumerate(tensors) if index not in metadata.pickles]
        communicator.recv(sent, communicator_metadata.src_rank)
        return _description.put_back(tensors, metadata.pickles)


def _as_ours(metadata: Any) -> HCCLTransportMetadata:
    """Ray's own metadata for collectives describes plain tensors of one device."""
    if isinstance(metadata, HCCLTransportMetadata):
        return metadata
    on_cpu = [metadata.tensor_device == "cpu"] * len(metadata.tensor_meta)
    return HCCLTransportMetadata(**vars(metadata), on_cpu=on_cpu)


def _communicator(metadata: Any) -> Communicator:
    communicator: Communicator = get_group_handle(metadata.communicator_name).communicator
    return communicator
