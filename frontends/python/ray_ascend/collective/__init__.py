"""The backend `"HCCL"` of `ray.util.collective`."""

from .hccl_collective_group import HCCLGroup

__all__ = ["HCCLGroup"]
