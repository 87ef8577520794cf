"""Ray's one-sided transport interface over the store.

The sender owns each object until Ray collects it. If the sender dies, the object's lease runs out.
"""

from dataclasses import dataclass, field
from typing import Any

from ray.experimental import CommunicatorMetadata, TensorTransportManager, TensorTransportMetadata

from .. import _core, _transfer
from .._lending import ON_NPU
from ..errors import InvalidInputError
from . import _description


@dataclass
class YRCommunicatorMetadata(CommunicatorMetadata):  # type: ignore[misc]
    """A reader needs nothing of the sender."""


@dataclass(eq=False)
class YRTransportMetadata(TensorTransportMetadata):  # type: ignore[misc]
    """Where a result's tensors are."""

    handle: str = ""
    pickles: dict[int, bytes] = field(default_factory=dict)

    __eq__ = object.__eq__
    __hash__ = object.__hash__


class YRTensorTransport(TensorTransportManager):  # type: ignore[misc]
    """Ray makes one in each process, and calls it from several threads."""

    def __init__(self) -> None:
        # By Ray's ids. A task that is retried stores its result again.
        self._owners: dict[str, list[_core.Owner]] = {}

    def tensor_transport_backend(self) -> str:
        return "YR"

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        """Otherwise Ray would kill both actors over a late transfer."""
        return True

    def abort_transport(self, obj_id: str, communicator_metadata: Any) -> None:
        """Each request to the store ends by itself, at its deadline."""

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        """Ray asks at every call. An actor connects when it needs to, and says if it can't."""
        return True

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> YRCommunicatorMetadata:
        return YRCommunicatorMetadata()

    def extract_tensor_transport_metadata(
        self, obj_id: str, rdt_object: list[Any]
    ) -> YRTransportMetadata:
        metadata = YRTransportMetadata(tensor_meta=[], tensor_device=None)
        if not rdt_object:
            return metadata
        try:
            owner, kinds = _transfer.store(None, rdt_object)
        except InvalidInputError:
            rdt_object, metadata.pickles = _description.set_aside_unusual(rdt_object)
            owner, kinds = _transfer.store(None, rdt_object)
        self._owners.setdefault(obj_id, []).append(owner)
        metadata.handle, metadata.tensor_meta = owner.handle, _description.layouts(rdt_object)
        metadata.tensor_device = "npu" if ON_NPU in kinds else "cpu"
        return metadata

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: YRTransportMetadata,
        communicator_metadata: YRCommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        metadata = tensor_transport_metadata
        if not metadata.tensor_meta:
            return []
        if target_buffers:
            _transfer.fetch_into(metadata.handle, None, target_buffers)
        tensors = list(target_buffers or _transfer.fetch(metadata.handle)[1])
        return _description.put_back(tensors, metadata.pickles)

    def send_multiple_tensors(self, tensors: list[Any], *_: Any, **__: Any) -> None:
        raise InvalidInputError("YR is one-sided, so a sender has nothing to do. Let a reader get")

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Any, tensors: Any = None) -> None:
        """It does not wait for the store, since Ray may call it on its only I/O thread."""
        self._owners.pop(obj_id, None)
