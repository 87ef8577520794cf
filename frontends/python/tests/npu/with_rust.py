"""NPU tensors to a Rust actor and back."""

from ray_ascend import RustActor
from support import MIB, describe_all, job_with_rust, pattern

with job_with_rust():
    sent = {"a": pattern(1, 2 * MIB).to("npu"), "b": pattern(2, 10)}
    peer = RustActor("Peer", {}, resources={"NPU": 1})
    assert peer.are_on_npu.remote(sent).get() == {"a": True, "b": False}
    received = peer.echo.remote(sent).get()
    assert [tensor.device.type for tensor in received.values()] == ["npu", "cpu"]
    assert describe_all(received) == describe_all(sent)
print("done")
