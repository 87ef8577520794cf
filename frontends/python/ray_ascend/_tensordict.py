"""What the `tensordict` package's classes need beyond their own pickling."""

import sys
from typing import Any

from .errors import InvalidInputError

# These say where the sender's tensors lie. With `_consolidated`, a TensorDict would pickle one
# block of bytes in place of its entries.
_ABOUT_MEMORY = ("_consolidated", "_is_shared", "_is_memmap", "_memmap_prefix")


def is_collection(value: Any) -> bool:
    """True for a TensorDict, a tensorclass, and their entries that hold no tensor."""
    tensordict = sys.modules.get("tensordict")
    return tensordict is not None and tensordict.is_tensor_collection(type(value))


def is_tensordict(value: Any) -> bool:
    tensordict = sys.modules.get("tensordict")
    return tensordict is not None and issubclass(type(value), tensordict.TensorDict)


def reduce(value: Any) -> tuple[Any, ...] | None:
    """How to pickle `value`, if it is a TensorDict or a stack of them."""
    if not (is_tensordict(value) or is_stack(value)):
        return None
    state = {key: item for key, item in value.__getstate__().items() if key not in _ABOUT_MEMORY}
    return object.__new__, (type(value),), state, None, None, restore


def restore(value: Any, state: dict[str, Any]) -> None:
    value.__setstate__(state)
    if is_tensordict(value) and any(type(one).__module__ == "numpy" for one in value.values()):
        raise InvalidInputError("a TensorDict holds only torch's tensors. Leave `library` out")
    follow_device(value)


def follow_device(value: Any) -> None:
    """A TensorDict that names a device must name the one on which its tensors have arrived."""
    if is_tensordict(value) and value.device is not None:
        tensor = sys.modules["torch"].Tensor
        leaves = value.values(include_nested=True, leaves_only=True)
        if devices := {leaf.device for leaf in leaves if isinstance(leaf, tensor)}:
            value._device = devices.pop() if len(devices) == 1 else None


def as_plain(value: Any) -> Any:
    """A collection's entries as a dict, or the Python values of an entry that holds no tensor."""
    tensordict = sys.modules["tensordict"]
    if tensordict.utils.is_non_tensor(value):
        return value.tolist()
    if tensordict.is_tensorclass(value):
        return {**value._non_tensordict, **dict(value._tensordict.items())}
    return dict(value.items())


def is_stack(value: Any) -> bool:
    """True for a lazy stack, as a column of Python objects is."""
    tensordict = sys.modules.get("tensordict")
    return tensordict is not None and issubclass(type(value), tensordict.LazyStackedTensorDict)


def take_from_stack(stack: Any, rows: list[int]) -> Any:
    if not rows:
        return type(stack)(stack_dim=0, batch_size=stack.batch_size[1:])
    return type(stack)(*(stack.tensordicts[row] for row in rows), stack_dim=0)


def set_length(value: Any, length: int) -> None:
    """For a TensorDict whose entries have that many rows, or are about to."""
    value._batch_size = sys.modules["torch"].Size([length, *value.batch_size[1:]])


def holds_entries(owner: Any, attribute: str) -> bool:
    """False for what a collection knows of itself."""
    return attribute in ("_tensordict", "_non_tensordict") or not is_collection(owner)
