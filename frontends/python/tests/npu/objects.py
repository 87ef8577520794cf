"""`put`, `get` and `Weights`."""

from unittest import mock

import pytest
import torch
import torch_npu

from ray_ascend import InvalidInputError, Layout, Piece, Weights, get, put
from support import MIB, describe, describe_all, pattern, serve_store


def devices(tensors):
    return [str(tensor.device) for tensor in tensors.values()]


with serve_store(256):
    sent = {"large": pattern(1, 4 * MIB), "half": torch.randn(3, 5).half(), "none": torch.ones(0)}
    on_npu = {name: tensor.to("npu") for name, tensor in sent.items()}
    handle = put(on_npu)
    for device, expected in ((None, "npu:0"), ("npu:1", "npu:1"), ("cpu", "cpu")):
        received = get(handle, device=device)
        assert (describe_all(received), devices(received)) == (describe_all(sent), [expected] * 3)

    some = get(put({"large": on_npu["large"].view(4, -1)}), rows=[3, 1])["large"]
    assert (describe(some), some.is_cpu) == (describe(sent["large"].view(4, -1)[[3, 1]]), False)
    assert [devices(one) for one in get([handle, put(sent)])] == [["npu:0"] * 3, ["cpu"] * 3]

    assert '"ipc"' in handle.to_json()
    for staged in (put(on_npu, through_host=True), put(on_npu, ttl=60)):
        assert '"npu"' not in staged.to_json()
        assert describe_all(get(staged)) == describe_all(sent)

    mixed = put({**on_npu, "half": sent["half"]})
    assert devices(get(mixed)) == ["npu:0", "cpu", "npu:0"]
    assert describe_all(get(mixed)) == describe_all(sent)
    targets = {"large": torch.zeros_like(sent["large"]), "half": torch.empty_like(on_npu["half"])}
    get(mixed, into=targets)
    assert describe_all(targets) == {name: describe(sent[name]) for name in targets}

    # These copies are only queued, on torch's launch thread and then on a stream of its own.
    pinned = [pattern(seed, MIB).pin_memory() for seed in range(20)]
    with torch.npu.stream(torch.npu.Stream()):
        late = [tensor.to("npu", non_blocking=True) for tensor in pinned]
        assert list(map(describe, get(put(late), device="cpu"))) == list(map(describe, pinned))
        late[0].copy_(pinned[1], non_blocking=True)
        get(put([pinned[2]]), into=late[:1])
        assert describe(late[0]) == describe(pinned[2])

    whole = torch.randn(4, 6)
    for rank, rows in enumerate(whole.chunk(2)):
        trainer = Weights("policy", {"w": rows.to("npu")}, Layout.fsdp2({"w": (4, 6)}, rank, 2))
        trainer.publish(7, rank=rank, world_size=2, dtype=torch.bfloat16, attempt=0)
    layout, held = Layout(), torch.empty(4, 2, dtype=torch.bfloat16, device="npu:1")
    layout.insert("columns", (4, 2), [Piece("w", (4, 6)).narrow(1, 2, 4)])
    assert Weights("policy", {"columns": held}, layout).pull(7) == 7
    assert describe(held) == describe(whole[:, 2:4].bfloat16())

    # Reading `npu_stream` drains the launch thread, so no call may use an earlier reading.
    worker = Weights("policy", {"columns": held}, layout)
    for _ in range(2):
        with mock.patch.object(torch.npu.Stream, "npu_stream", mock.PropertyMock()) as read:
            worker.pull(7)
        read.assert_called()

    plain = torch_npu.empty_with_format((1, 2, 3, 4), dtype=torch.half, device="npu", acl_format=1)
    Weights("nhwc", {"w": (values := torch.randn(1, 2, 3, 4).half())}).publish(1)
    assert torch_npu.get_npu_format(plain) == 1 and Weights("nhwc", {"w": plain}).pull() == 1
    with put({"w": plain}, through_host=True) as handle:
        assert describe(get(handle, device="cpu")["w"]) == describe(values)

    fractal = torch_npu.empty_with_format((32, 32), dtype=torch.half, device="npu", acl_format=29)
    pytest.raises(InvalidInputError, put, {"w": fractal}).match("'w'.*FRACTAL_NZ.*npu_format_cast")
    # Converting would give a copy, which the model does not compute with.
    refusal = pytest.raises(InvalidInputError, Weights("policy", {"w": fractal}).pull)
    assert refusal.match("'w'.*FRACTAL_NZ.*weight_nz_mode=0") and "cast" not in str(refusal.value)
print("done")
