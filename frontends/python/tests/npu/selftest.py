"""The command's own check of torch_npu."""

import json
import os
import subprocess
import sys

words = ["selftest", "--only", "torch_npu", "--json", "--report", os.devnull]
report = json.loads(subprocess.check_output([sys.executable, "-m", "ray_ascend", *words]))
assert [check["result"] for check in report["checks"]] == ["passed"] * 3, report
print("done")
