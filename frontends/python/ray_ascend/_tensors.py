"""Tells which objects are tensors for the store, and which are more than their elements."""

import operator
import sys
from collections.abc import Collection, Mapping
from typing import Any

from . import _fields, _tensordict

_IS_NESTED = operator.attrgetter("is_nested")


def is_tensor(value: Any) -> bool:
    """False for a numpy array of strings, objects, dates or records, which the store lacks."""
    if not _is_tensor_type(type(value)):
        return False
    return not is_numpy(value) or _is_stored(value.dtype) or hasattr(value, "mask")


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_numpy(value: Any) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def has_extras(tensor: Any) -> bool:
    """Whether it has a class or attributes of its own, which must be given to it again."""
    if type(tensor) in loaded("torch.Tensor"):
        return bool(vars(tensor))
    return _is_subclass(type(tensor))


def is_ragged(value: Any) -> bool:
    """Whether it is a nested tensor of torch, in either layout."""
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(value), torch.Tensor) and bool(value.is_nested)


def are_tensors(values: Collection[Any]) -> bool:
    """Whether each is stored as one tensor."""
    return all(map(is_tensor, values)) and not any(map(is_ragged, values))


def are_plain_and_distinct(values: Collection[Any]) -> bool:
    """Whether they are tensors, and their elements say everything. It is quick for thousands."""
    kinds = set(map(type, values))
    if not all(_is_tensor_type(kind) and not _is_subclass(kind) for kind in kinds):
        return False
    if torch_kinds := kinds.intersection(loaded("torch.Tensor")):
        plain = values if kinds == torch_kinds else (v for v in values if type(v) in torch_kinds)
        if any(map(vars, plain := list(plain))) or any(map(_IS_NESTED, plain)):
            return False
    if numpy_kinds := kinds.intersection(loaded("numpy.ndarray", "numpy.memmap")):
        arrays = values if kinds == numpy_kinds else filter(is_numpy, values)
        if not all(map(_is_stored, set(map(operator.attrgetter("dtype"), arrays)))):
            return False
    return len(set(map(id, values))) == len(values)


def has_names(value: Any) -> bool:
    is_mapping = isinstance(value, Mapping) and not _tensordict.is_collection(value)
    return is_mapping and set(map(type, value)) <= {str}


def loaded(*names: str) -> tuple[type, ...]:
    """Those of these classes whose modules are imported. The others can have no instances."""
    parts = (name.rpartition(".") for name in names)
    found = (getattr(sys.modules.get(module), name, None) for module, _, name in parts)
    return tuple(kind for kind in found if kind is not None)


def _is_tensor_type(kind: type) -> bool:
    numpy = sys.modules.get("numpy")
    return hasattr(kind, "__dlpack__") or (numpy is not None and issubclass(kind, numpy.ndarray))


@_fields.per_class
def _is_subclass(kind: type) -> bool:
    # A Parameter is detached, and a mapped file's tensor is copied. Either leaves a plain tensor.
    plain = loaded("torch.Tensor", "torch.nn.Parameter", "numpy.ndarray", "numpy.memmap")
    return issubclass(kind, plain) and kind not in plain + loaded("tensordict.MemoryMappedTensor")


def _is_stored(dtype: Any) -> bool:
    numpy = sys.modules["numpy"]
    is_exotic = issubclass(dtype.type, (numpy.void, numpy.longdouble, numpy.clongdouble))
    return dtype.kind not in "OSUTMm" and not is_exotic
