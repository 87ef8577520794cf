"""Reads a cluster's version, and puts a package of files into its head for the nodes to fetch.

It talks only to the head's key-value store, which is safe with any version of Ray. It runs in the
folder of `request.json`, and answers in the files `version` and `uri`. Then it stays, because the
head deletes a package that nobody renews.
"""

import hashlib
import io
import json
import time
import zipfile
from pathlib import Path

from ray._raylet import GcsClient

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
    answer("uri", uri)
    while True:
        time.sleep(KEPT_SECONDS / 5)
        try:
            keep(head, uri, request["files"])
        except Exception as error:  # The head may be restarting, so try again next time.
            print(error)


main()
