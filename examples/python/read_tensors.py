"""Calls the Rust actor of the `called_by_python` example, which runs this file."""

import json
import os
import struct
import sys

import ray
from tokenizer import Tokenizer
from yr.datasystem import KVClient


def tensor_bytes(value: bytes) -> bytes:
    """The data in a value of Python ray-ascend's layout."""
    offset, length = struct.unpack_from("<II", value, 12)
    return value[offset : offset + length]


def main(address: str, job_config: str) -> None:
    job = ray.job_config.JobConfig(**json.loads(job_config))
    ray.init(address, job_config=job, logging_level="error")
    store = KVClient(os.environ["YR_DS_WORKER_HOST"], int(os.environ["YR_DS_WORKER_PORT"]))
    store.init()

    squares = ray.cross_language.cpp_actor_class("Squares::new", "Squares").remote()
    handle = ray.get(squares.up_to.remote(5))
    key = handle["keys"]["squares"]
    print(memoryview(tensor_bytes(store.get([key])[0])).cast("i").tolist())
    print(ray.get(squares.total.remote(handle)))
    store.delete([key])

    # A failure in Rust or in Python fails the calls that take its result.
    importable = {"env_vars": {"PYTHONPATH": os.path.dirname(__file__)}}
    tokenizer = Tokenizer.options(runtime_env=importable).remote([])  # type: ignore[attr-defined]
    for end in (-1, squares.up_to.remote(-2), tokenizer.encode.remote("end")):
        try:
            ray.get(squares.up_to.remote(end))
        except ray.exceptions.RayError as error:
            print(str(error).partition("RayException: ")[2].splitlines()[-1])


if __name__ == "__main__":
    main(*sys.argv[1:])
