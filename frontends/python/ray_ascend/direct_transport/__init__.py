"""The transports `"YR"` and `"HCCL"` of Ray's direct transport."""

from .hccl_tensor_transport import HCCLTensorTransport
from .yr_tensor_transport import YRTensorTransport

__all__ = ["HCCLTensorTransport", "YRTensorTransport"]
