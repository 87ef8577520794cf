"""What both transports tell Ray of a result's tensors."""

import pickle
from typing import Any

import torch

from .._lending import obstacle_to_lending


def set_aside_unusual(tensors: list[Any]) -> tuple[list[Any], dict[int, bytes]]:
    """Pickles the tensors that are no plain memory, such as sparse ones, to go with Ray's metadata.

    Gives a list with an empty tensor in the place of each, and the pickles by their places.
    """
    unusual = [index for index, tensor in enumerate(tensors) if obstacle_to_lending(tensor)]
    plain = list(tensors)
    for index in unusual:
        plain[index] = torch.empty(0, device="cpu")
    return plain, {index: pickle.dumps(tensors[index].detach()) for index in unusual}


def put_back(tensors: list[Any], pickles: dict[int, bytes]) -> list[Any]:
    for index, pickled in pickles.items():
        tensors[index] = pickle.loads(pickled)
    return tensors


def layouts(tensors: list[Any]) -> list[tuple[Any, Any]]:
    """Each tensor's shape and dtype. Equal ones are one object, which is pickled only once."""
    seen: dict[tuple[Any, Any], tuple[Any, Any]] = {}
    return [seen.setdefault(one := (tensor.shape, tensor.dtype), one) for tensor in tensors]
