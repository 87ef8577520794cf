"""Sends tensors from Python ray-ascend's adapter to Rust and back, and compares every byte.

The arguments are the command of the Rust side, ``dev/xtask/examples/interop_peer.rs``.
"""

import json
import math
import subprocess
import sys
import uuid
import warnings
from typing import Any

import torch

DTYPES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
]
SHAPES = [(), (3,), (300,), (70_000,), (2, 2), (2, 1, 3), (1, 2, 1, 2), (1, 1, 2, 1, 2)]


def random_tensor(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    dtype = getattr(torch, name)
    limit = 2 if dtype == torch.bool else 256
    data = torch.randint(limit, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8)
    return data.view(dtype).view(shape)


def describe(tensor: torch.Tensor) -> list[Any]:
    data = tensor.flatten().view(torch.uint8).tolist() if tensor.numel() else []
    return [str(tensor.dtype).removeprefix("torch."), list(tensor.shape), data]


def require(holds: bool, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}")


def round_trip(adapter: Any, peer: "subprocess.Popen[str]", tensors: list[torch.Tensor]) -> None:
    assert peer.stdin and peer.stdout
    keys = [f"tensor_{uuid.uuid4()}" for _ in tensors]
    adapter.put(keys, tensors)
    print(json.dumps({"keys": keys}), file=peer.stdin, flush=True)
    answer = json.loads(peer.stdout.readline())
    expected = [describe(tensor) for tensor in tensors]
    require(answer["read"] == expected, f"Rust reads {len(tensors)} tensors that Python put")

    theirs = [answer["handle"]["keys"][str(index)] for index in range(len(tensors))]
    received: list[Any] = [None] * len(theirs)
    # The adapter's `get` loses its results.
    adapter._get_batch(theirs, received)
    actual = [describe(tensor) for tensor in received]
    require(actual == expected, f"Python reads {len(tensors)} tensors that Rust put")
    require(all(tensor.data_ptr() % 64 == 0 for tensor in received), "those are aligned")
    adapter.delete(keys)


def main() -> None:
    warnings.simplefilter("ignore")
    from ray_ascend.direct_transport.yr_tensor_transport_util import CPUClientAdapter

    torch.manual_seed(0)
    pipe = subprocess.PIPE
    with subprocess.Popen(sys.argv[1:], stdin=pipe, stdout=pipe, text=True) as peer:
        assert peer.stdout
        adapter = CPUClientAdapter("127.0.0.1", int(peer.stdout.readline()))
        adapter.init()
        every_kind = [random_tensor(name, shape) for name in DTYPES for shape in SHAPES]
        round_trip(adapter, peer, every_kind)
        # So few bytes go through a socket instead of shared memory.
        round_trip(adapter, peer, [random_tensor("float32", (3,))])
        round_trip(adapter, peer, [random_tensor("int16", (33,)) for _ in range(9216)])
        # Its shutdown needs the worker, which ends with the peer.
        del adapter


if __name__ == "__main__":
    main()
