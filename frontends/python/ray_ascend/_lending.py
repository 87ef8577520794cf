"""Lends the memory of torch, numpy and DLPack tensors to the native half, for one call."""

import sys
from collections.abc import Sequence
from typing import Any

from . import _core, _npu, _tensors
from .errors import InvalidInputError

# What a tensor was, so that a reader can be given the same.
TORCH, NUMPY, ON_NPU, OTHER = "t", "n", "d", "x"


class Loan:
    """Tensors as plain, contiguous memory. One that is not so is replaced by a copy.

    Use it in a `with` block, whose end copies back what was written to such copies. The first
    `inputs` tensors are only read, and by default all are.
    """

    def __init__(
        self, tensors: list[Any], names: Sequence[str] | None = None, inputs: int | None = None
    ) -> None:
        self.batch, self.names = _core.Batch(), names
        self.kinds: list[str] = []
        self._copies: list[tuple[Any, Any]] = []
        self._npus: set[int] = set()
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        inputs = len(tensors) if inputs is None else inputs
        while (index := len(self.batch)) < len(tensors):
            if numpy is not None and type(tensors[index]) is numpy.ndarray:
                self.batch.add_plain_numpy(tensors, numpy.ndarray, inputs)
                self.kinds += NUMPY * (len(self.batch) - index)
            elif torch is not None:
                self.batch.add_plain_torch(tensors, torch)
                self.kinds += TORCH * (len(self.batch) - index)
            try:
                if len(self.batch) == index:
                    self.kinds += self._add(tensors[index], index >= inputs)
            except InvalidInputError as error:
                name = index if names is None else names[index]
                raise InvalidInputError(f"cannot use tensor {name!r}: {error}") from None
        for npu in self._npus:
            _npu.finish_queued_work(npu)

    def __enter__(self) -> "Loan":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        for original, copy in self._copies if failure is None else []:
            if hasattr(original, "copy_"):
                with sys.modules["torch"].inference_mode():
                    original.copy_(copy)
            else:
                original[...] = copy

    def _add(self, tensor: Any, is_written: bool) -> str:
        if _tensors.is_torch(tensor):
            return self._add_torch(tensor, is_written)
        if _tensors.is_numpy(tensor):
            return self._add_numpy(tensor, is_written)
        if not hasattr(tensor, "__dlpack__"):
            kind = type(tensor).__name__
            raise InvalidInputError(f"it is a {kind}. Give a torch, numpy or DLPack tensor")
        try:
            capsule = tensor.__dlpack__(max_version=(1, 1), copy=False if is_written else None)
        except TypeError:  # It is from before DLPack 1.0.
            capsule = tensor.__dlpack__()
        return ON_NPU if self.batch.add_dlpack(capsule) else OTHER

    def _add_torch(self, tensor: Any, is_written: bool) -> str:
        if (obstacle := obstacle_to_lending(tensor)) is not None:
            raise InvalidInputError(obstacle)
        npu = None if tensor.is_cpu else tensor.device.index
        if npu is not None:
            _npu.check_format(tensor, is_written)
            self._npus.add(npu)
        if tensor.numel() and not tensor.untyped_storage().data_ptr():
            raise InvalidInputError("its storage has been freed. Give a tensor that holds values")
        plain = tensor
        if tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous():
            axes = zip(tensor.shape, tensor.stride(), strict=True)
            if is_written and any(size > 1 and stride == 0 for size, stride in axes):
                raise InvalidInputError(
                    "it is expanded, so its elements share memory. Compute with a contiguous "
                    "tensor instead"
                )
            plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
            self._copies += [(tensor, plain)] * is_written
        self.batch.add_memory(plain, plain.data_ptr(), str(plain.dtype), plain.shape, npu)
        return TORCH if npu is None else ON_NPU

    def _add_numpy(self, array: Any, is_written: bool) -> str:
        if hasattr(array, "mask"):
            raise InvalidInputError(
                "it has a mask, which would be lost. Give its data and its mask"
            )
        if is_written and not array.flags.writeable:
            raise InvalidInputError(
                "it is read-only. Make the array that you compute with writable"
            )
        plain = array
        if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
            plain = array.astype(array.dtype.newbyteorder("="), order="C")
            self._copies += [(array, plain)] * is_written
        address = plain.__array_interface__["data"][0]
        self.batch.add_memory(plain, address, plain.dtype.name, plain.shape, None)
        return NUMPY


def obstacle_to_lending(tensor: Any) -> str | None:
    """Why a torch tensor has no elements of its own in memory that we can reach, if so."""
    torch = sys.modules["torch"]
    if hasattr(tensor, "placements"):
        return "it is a DTensor. Give its `to_local()` or its `full_tensor()`, or use `Weights`"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"it is a {type(tensor).__name__}, which wraps other tensors. Give those"
    if tensor.is_nested or tensor.is_quantized or tensor.layout is not torch.strided:
        return "it is sparse, nested or quantized. Give the dense tensors that it is made of"
    if tensor.device.type not in ("cpu", "npu"):
        return f"it is on {tensor.device}. Keep it on the CPU or an NPU"
    return None
