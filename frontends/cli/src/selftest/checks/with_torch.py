"""The check of torch_npu's tensors. It answers one question, as `children.rs` describes."""

import importlib
import importlib.util
import json
import os
import sys
import time
from typing import Any

ROWS, COLUMNS = 1024, 1024


def finding(result: str, detail: str, speed: float | None = None) -> dict[str, Any]:
    return {"result": result, "detail": detail, "gb_per_s": speed}


def check(seat: dict[str, Any]) -> dict[str, Any]:
    store, names = seat["store"], ("torch", "torch_npu", "ray_ascend")
    if lacking := [name for name in names if importlib.util.find_spec(name) is None]:
        return finding("skipped", f"{sys.executable} has no {lacking[0]}")
    if "RAY_ASCEND_SIM" in os.environ and "ASCEND_HOME_PATH" not in os.environ:
        return finding("skipped", "torch_npu can use the simulator only as a CANN folder")
    if "Err" in store:
        return finding("failed", f"there is no store: {store['Err']}")
    os.environ["YR_DS_WORKER_HOST"], os.environ["YR_DS_WORKER_PORT"] = store["Ok"].split(":")
    torch, torch_npu, ours = map(importlib.import_module, names)

    def compare(what: str, arrived: Any, expected: Any) -> None:
        if not torch.equal(arrived.cpu(), expected):
            raise ValueError(f"{what} gave WRONG BYTES")

    values = torch.randn(ROWS, COLUMNS)
    given = values.to("npu")
    for through_host in (False, True):
        compare("a get", ours.get(ours.put(given, through_host=through_host)), values)
    with ours.Communicator(0, 1, address=seat["meeting"]) as group:
        group.all_reduce(given)
    del group  # Its streams must go before torch_npu finalizes ACL.
    compare("all_reduce", given, values)
    held = torch.zeros(ROWS, COLUMNS, dtype=torch.bfloat16).to("npu")
    trainer, worker = (ours.Weights("torch", {"w": one}) for one in (given, held))
    for version in (1, 2):
        given.copy_(values * version)
        start = time.perf_counter()
        trainer.publish(version, dtype=torch.bfloat16)
        worker.pull(version)
        speed = 2 * held.numel() / (time.perf_counter() - start) / 1e9
        compare("a pull", held, (values * version).bfloat16())
    return finding("passed", f"torch {torch.__version__}, torch_npu {torch_npu.__version__}", speed)


if __name__ == "__main__":
    _, seat = json.loads(input())["Check"]
    print("\n@ray-ascend", json.dumps({"Ok": check(seat)}), flush=True)
    sys.stdin.read()
