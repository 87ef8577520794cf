import contextlib
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from unittest import mock

BUILT = Path(os.environ.get("TESTS_BUILT", ""))
PEER = BUILT / "examples/python_tests_peer"
MIB = 1 << 20


@contextlib.contextmanager
def run_ray(**options):
    import ray

    # Ray's workers outlive `shutdown` for a moment, and may still write their logs.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        ray.init(
            address="local",
            num_cpus=8,
            include_dashboard=False,
            object_store_memory=200 * MIB,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
            **options,
        )
        try:
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def job_with_rust():
    import ray

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([PEER, "serve"], text=True, **pipes) as cluster:
        address, config = cluster.stdout.readline().strip(), cluster.stdout.readline()
        ray.init(address, job_config=ray.job_config.JobConfig(**json.loads(config)))
        try:
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def serve_store(size_mb):
    command = [sys.executable, "-m", "ray_ascend", "store", "serve", "--size-mb", str(size_mb)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "--port", "0"], text=True, **pipes) as server:
        try:
            assert server.stdout.readline() == "ready\n", server.stderr.read()
            variables = dict(word.split("=") for word in server.stderr.readline().split())
            with mock.patch.dict(os.environ, variables):
                yield
        finally:
            server.terminate()
    assert server.returncode == 0


def start_python(program, *arguments, python=sys.executable, **variables):
    command = [python, "-c", textwrap.dedent(program), *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env={**os.environ, **variables}, text=True, **pipes)


def output_of(process):
    try:
        output, _ = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output.strip()


def run_python(program, *arguments, **options):
    return output_of(start_python(program, *arguments, **options))


def wait_until(is_so, seconds=20):
    give_up = time.monotonic() + seconds
    while not is_so():
        assert time.monotonic() < give_up, "it never became so"
        time.sleep(0.1)


def stores():
    """The figures of each datasystem worker on this host, by its address."""
    command = [sys.executable, "-m", "ray_ascend", "store", "stats", "--json"]
    return json.loads(subprocess.run(command, capture_output=True).stdout or "{}")


def used_bytes():
    return sum(store["used_bytes"] or 0 for store in stores().values())


def workers():
    """The process ids of the datasystem workers. The tests have a PID namespace of their own."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cmdline").read_bytes().split(b"\0")[0].endswith(b"datasystem_worker"):
                found.append(int(process.name))
    return found


def pattern(seed, size):
    import torch

    return (torch.arange(size) % 251).to(torch.uint8) ^ seed


def zoo():
    """A torch tensor of each dtype, and of each sort of strides and flags."""
    import torch

    generator = torch.Generator().manual_seed(1)
    names = """int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
        complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
        float8_e8m0fnu"""
    bits = torch.randint(0, 256, (3, 64), dtype=torch.uint8, generator=generator)
    matrix = torch.randn(300, 400, generator=generator)
    waves = torch.randn(5, dtype=torch.complex64, generator=generator)
    with torch.inference_mode():
        inferred = matrix * 2
    return {
        **{name: bits.view(getattr(torch, name)) for name in names.split()},
        "bool": matrix > 0,
        "scalar": torch.tensor(3.5),
        "empty": torch.empty(0, 3, dtype=torch.bfloat16),
        "transposed": matrix.T,
        "sliced": matrix[7:200:3, 5:],
        "offset": matrix[100:],
        "expanded": matrix[0].expand(4, 400),
        "overlapping": matrix.view(-1).unfold(0, 8, 2)[:9],
        "channels last": matrix.view(4, 3, 100, 100).to(memory_format=torch.channels_last),
        "conjugate": waves.conj(),
        "negated": waves[:1].conj().imag,
        "leaf": matrix.clone().requires_grad_(),
        "computed": matrix.clone().requires_grad_() * 3,
        "parameter": torch.nn.Parameter(matrix.clone()),
        "inferred": inferred,
    }


def describe(tensor):
    """All that makes two tensors equal, bit for bit."""
    import torch

    plain = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    plain = plain.clone(memory_format=torch.contiguous_format)
    data = bytes(plain.view(torch.uint8).numpy()) if plain.numel() else b""
    return str(tensor.dtype), tuple(tensor.shape), data


def describe_all(tensors):
    return {name: describe(tensor) for name, tensor in tensors.items()}
