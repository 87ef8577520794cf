"""`get` of values that hold NPU tensors, and `into=`."""

import pytest
import torch
import torch_npu  # noqa: F401
from values import tensordict

from ray_ascend import InvalidInputError, get, put
from support import MIB, describe, pattern, serve_store


def on_npu(seed):
    return pattern(seed, MIB).to("npu")


with serve_store(256):
    for through_host in (False, True):
        batch = tensordict.TensorDict({"ids": on_npu(1)}, [MIB], device="npu:0")
        handle = put({"batch": batch, "step": 7}, through_host=through_host)
        for device in ("npu:0", "npu:1", "cpu"):
            assert get(handle, device=device)["batch"].device == torch.device(device)
        held = tensordict.TensorDict({"ids": on_npu(2)}, [MIB], device="npu:0")
        ids, into = held["ids"], {"batch": held, "step": 6}
        get(handle, into=into)
        assert (into["step"], held.device, held["ids"] is ids) == (7, ids.device, True)
        assert describe(ids) == describe(pattern(1, MIB))

    tied = dict.fromkeys("ab", on_npu(0))
    with pytest.raises(InvalidInputError, match="share memory"):
        get(put({"a": on_npu(1), "b": on_npu(2)}), into=tied)
    assert describe(tied["a"]) == describe(pattern(0, MIB))
    get(put({"a": on_npu(1), "b": on_npu(1)}), into=tied)
    assert describe(tied["a"]) == describe(pattern(1, MIB))

    # Each device takes a request of its own, and the first must not write if the second is wrong.
    mixed = {"a": on_npu(0), "b": torch.zeros(3)}
    with pytest.raises(InvalidInputError, match="'b'.*must match"):
        get(put({"a": on_npu(1), "b": torch.ones(2)}), into=mixed)
    assert describe(mixed["a"]) == describe(pattern(0, MIB))
print("done")
