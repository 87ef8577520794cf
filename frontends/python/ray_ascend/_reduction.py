"""The names of reductions, and the average, which is a sum that is then divided."""

import sys
from typing import Any

from . import _targets, _tensors
from .errors import InvalidInputError

AVERAGE = "avg"
_NAMES = ("sum", "product", "max", "min", AVERAGE)


def name_of(op: Any) -> str:
    """Takes a name, or a `ReduceOp` of torch or of Ray."""
    # torch has an enum, and a class whose instances hold one of its members.
    name = op if isinstance(op, str) else getattr(getattr(op, "op", op), "name", None)
    if not isinstance(name, str) or name.lower() not in (*_NAMES, "prod"):
        raise InvalidInputError(
            f"HCCL cannot reduce by {name or op!r}. Give one of {', '.join(_NAMES)}, or the same "
            "of `torch.distributed.ReduceOp`"
        )
    return name.lower()


def apart(outputs: list[Any]) -> list[Any]:
    """Each once, since a list may have a tied weight twice, and it must be divided once."""
    distinct = list({_identity(output): output for output in outputs}.values())
    if _targets.overlaps(distinct):
        raise InvalidInputError("two tensors to average share some memory. Give only the larger")
    return distinct


def summable(tensor: Any) -> Any:
    """The same tensor, but a float32 copy of one in float16, whose sum could overflow."""
    dtype = str(getattr(tensor, "dtype", None)).removeprefix("torch.")
    is_torch = _tensors.is_torch(tensor)
    if "float" not in dtype or not (is_torch or _tensors.is_numpy(tensor)):
        raise InvalidInputError(
            f"cannot average a {type(tensor).__name__} of {dtype}. Give floats of torch or numpy, "
            'or reduce by "sum" and divide'
        )
    if dtype != "float16":
        return tensor
    return tensor.detach().float() if is_torch else tensor.astype("float32")


def divide(sums: list[Any], ranks: int, outputs: list[Any]) -> None:
    for total, output in zip(sums, outputs, strict=True):
        if _tensors.is_numpy(output):
            sys.modules["numpy"].divide(total, ranks, out=output, casting="unsafe")
            continue
        with sys.modules["torch"].inference_mode():
            total.div_(ranks)
            if total is not output:
                output.copy_(total)


def _identity(tensor: Any) -> tuple[Any, ...]:
    if not hasattr(tensor, "data_ptr") and not _tensors.is_numpy(tensor):
        return (id(tensor),)
    if _tensors.is_numpy(tensor):
        return tensor.__array_interface__["data"][0], tensor.shape, tensor.strides
    return tensor.device, tensor.data_ptr() or id(tensor), tuple(tensor.shape), tensor.stride()
