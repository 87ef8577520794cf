"""The script of the manual's page for an Ascend machine."""

import subprocess
import sys
import tempfile
from pathlib import Path

from support import serve_store

page = (Path(__file__).parents[4] / "docs/ascend.md").read_text()
with serve_store(64), tempfile.NamedTemporaryFile("w", suffix=".py") as script:
    script.write(page.split("```python")[1].split("```")[0])
    script.flush()
    first, second = subprocess.check_output([sys.executable, script.name], text=True).splitlines()
assert first == second and f"'ipc': {4 * 1025 * 1024}" in first, (first, second)
print("done")
