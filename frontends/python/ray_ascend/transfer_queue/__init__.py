"""A storage back end for TransferQueue, which importing this package registers as `RayAscend`."""

from ._manager import BACKEND, MissingSampleError

__all__ = ["BACKEND", "MissingSampleError"]
