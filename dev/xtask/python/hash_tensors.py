"""Prints the SHA-256 of a safetensors file's tensors, joined in name order."""

import hashlib
import json
import sys
from pathlib import Path


def hash_tensors(file: bytes) -> str:
    data_start = 8 + int.from_bytes(file[:8], "little")
    header = json.loads(file[8:data_start])
    header.pop("__metadata__", None)
    digest = hashlib.sha256()
    for name in sorted(header):
        start, end = header[name]["data_offsets"]
        digest.update(file[data_start + start : data_start + end])
    return digest.hexdigest()


print(hash_tensors(Path(sys.argv[1]).read_bytes()))
