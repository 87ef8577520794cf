"""TransferQueue's fields from NPU 1 come back on the CPU, and leave NPU 0 alone."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import torch_npu  # noqa: F401
from npu.send import ask_simulator

from support import describe, serve_store

sys.path.append(os.environ["TESTS_TENSORDICT"])
from ray_ascend.transfer_queue import _cells  # noqa: E402

torch.npu.set_device(1)
# One with torch_npu 2.7.1. 2.14 has made a second by now.
contexts = ask_simulator(b"live")[b"contexts"]
rows = torch.rand(2, 5)
on_npu = rows.to("npu")
fields = {"dense": on_npu, "dicts": [{"row": row} for row in on_npu], "gaps": [on_npu[0], None]}
with serve_store(128), ThreadPoolExecutor() as threads:
    owner, columns = threads.submit(_cells.store, fields, 2).result()
    found = {field: {column: ([0, 1], ([0, 0], [0, 1]))} for field, column in columns.items()}
    got = _cells.gather([owner.handle], found, _cells.as_list)
arrived = [*got["dense"], *(sample["row"] for sample in got["dicts"]), got["gaps"][0]]
assert list(map(describe, arrived)) == list(map(describe, [*rows, *rows, rows[0]]))
assert all(tensor.is_cpu for tensor in arrived) and got["gaps"][1] is None
assert ask_simulator(b"live")[b"contexts"] == contexts
print("done")
