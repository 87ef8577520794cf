"""Reads a cluster's version, ships files to its nodes, and collects a job's output.

It runs in the folder of `request.json`, and answers in the files `version` and `uri`. Until the
version is known to match, it uses only the head's key-value store, which is safe with any Ray. Then
it stays, because the head deletes a package that nobody renews. Meanwhile, what is printed in the
job that the file `job` names goes into the file `output`.
"""

import hashlib
import io
import json
import threading
import time
import zipfile
from pathlib import Path

from ray._raylet import GcsClient, GcsLogSubscriber

TIMEOUT_SECONDS = 20
UPLOAD_SECONDS = 300
KEPT_SECONDS = 600


def answer(name: str, text: str) -> None:
    Path("partial").write_text(text)
    Path("partial").rename(name)


def uri_of(files: dict[str, str]) -> str:
    digest = hashlib.sha256()
    for name, path in sorted(files.items()):
        digest.update(name.encode())
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return f"gcs://_ray_pkg_{digest.hexdigest()[:32]}.zip"


def zipped(files: dict[str, str]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(
        content, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as package:
        for name, path in files.items():
            package.write(path, name)
    return content.getvalue()


def keep(head: GcsClient, uri: str, files: dict[str, str]) -> None:
    head.pin_runtime_env_uri(uri, KEPT_SECONDS, TIMEOUT_SECONDS)
    if not head.internal_kv_exists(uri.encode(), None, TIMEOUT_SECONDS):
        head.internal_kv_put(uri.encode(), zipped(files), True, None, UPLOAD_SECONDS)


def copy_output(logs: GcsLogSubscriber) -> None:
    job = Path("job")
    with open("output", "a", encoding="utf-8", errors="replace") as output:
        while True:
            try:
                batch = logs.poll()
            except Exception as error:  # The head may be restarting.
                print(error)
                time.sleep(1)
                continue
            if batch and batch["job"] and job.exists() and batch["job"] == job.read_text():
                source = f"(pid={batch['pid']}, ip={batch['ip']})"
                output.writelines(f"{source} {line}\n" for line in batch["lines"])
                output.flush()


def main() -> None:
    request = json.loads(Path("request.json").read_bytes())
    head = GcsClient(address=request["address"])
    found = head.internal_kv_get(b"CLUSTER_METADATA", b"cluster", TIMEOUT_SECONDS)
    version = json.loads(found or "{}").get("ray_version", "unknown")
    answer("version", version)
    if version != request["version"]:
        return

    uri = uri_of(request["files"])
    keep(head, uri, request["files"])
    logs = GcsLogSubscriber(address=request["address"])
    logs.subscribe()
    threading.Thread(target=copy_output, args=[logs], daemon=True).start()
    answer("uri", uri)
    while True:
        time.sleep(KEPT_SECONDS / 5)
        try:
            keep(head, uri, request["files"])
        except Exception as error:  # The head may be restarting, so try again next time.
            print(error)


main()
