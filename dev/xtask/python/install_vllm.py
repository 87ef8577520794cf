"""Makes vLLM of the given version run on this CPU, in the environment of this Python.

The makers' CPU build fetches oneDNN and a fork of triton. So this takes their ordinary wheel, and
compiles the portable kernels of their source package. The environment must have torch already.
"""

import fcntl
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

PACKAGES = Path(sysconfig.get_path("purelib"))
# Beside the other scripts, they would import it in place of the installed one.
PLUG_IN = Path(__file__).parent / "plug_in/portable_cpu.py"
KERNELS = PACKAGES / "portable_cpu_kernels.so"
RECEIPT = Path(sys.prefix, "kernels.txt")
# The bindings leave it out on x86.
LEFT_OUT = "topk_topp_sampler.cpp"
# So that vLLM needs no settings, and looks for nothing outside this machine.
VARIABLES = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def run(*command: object, **variables: str) -> None:
    words = list(map(str, command))
    subprocess.run(words, env=os.environ | variables, stdout=sys.stderr, check=True)


def pip(*arguments: object, **variables: str) -> None:
    run(sys.executable, "-m", "pip", "--quiet", *arguments, **variables)


def download_source(version: str, folder: Path) -> Path:
    source = ["--no-binary=vllm", "--no-deps", "--no-build-isolation", f"vllm=={version}"]
    # pip runs the package's setup to read its version.
    settings = {"VLLM_TARGET_DEVICE": "empty", "VLLM_VERSION_OVERRIDE": version}
    pip("download", "--dest", folder, *source, **settings)
    with tarfile.open(folder / f"vllm-{version}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder / f"vllm-{version}"


def compile_kernels(source: Path) -> None:
    run(sys.executable, source / "csrc/cpu/generate_cpu_attn_dispatch.py")
    recipe = (source / "cmake/cpu_extension.cmake").read_text()
    listed = re.findall(r'"(.*?)"', recipe.partition("\nset(VLLM_EXT_SRC\n")[2].partition(")")[0])
    files = [source / name for name in listed if not name.endswith(LEFT_OUT)]

    torch = PACKAGES / "torch"
    folders = [source / "csrc", torch / "include", torch / "include/torch/csrc/api/include"]
    names = ["CPU_EXTENSION", "STANDALONE_CPU_MRV2", "NUMA_DISABLED"]
    compiler = ["g++", "-std=c++20", "-O1", "-w", "-fPIC", "-fopenmp", "-DTORCH_EXTENSION_NAME=_C"]
    compiler += [f"-I{folder}" for folder in (*folders, sysconfig.get_path("include"))]
    compiler += [f"-DVLLM_{name}" for name in names]
    # Reading torch's headers would be most of each file's time.
    header = source / "torch.h"
    header.write_text("#include <torch/all.h>\n")
    vector = [*compiler, "-mavx2", "-mfma", "-mf16c"]
    run(*vector, "-x", "c++-header", header)

    def compile_one(file: Path) -> Path:
        # With those instructions, the bindings would ask for oneDNN.
        command = compiler if file.stem == "torch_bindings" else [*vector, f"-include{header}"]
        run(*command, "-c", file, "-o", file.with_suffix(".o"))
        return file.with_suffix(".o")

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        objects = list(threads.map(compile_one, files))
    libraries = [f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
    run("g++", "-shared", "-fopenmp", *objects, *libraries, "-o", KERNELS)


def add_platform() -> None:
    shutil.copy(PLUG_IN, PACKAGES)
    listing = PACKAGES / "portable_cpu-0.dist-info"
    listing.mkdir(exist_ok=True)
    (listing / "METADATA").write_text("Metadata-Version: 2.1\nName: portable-cpu\nVersion: 0\n")
    entry = "[vllm.platform_plugins]\nportable_cpu = portable_cpu:name\n"
    (listing / "entry_points.txt").write_text(entry)
    lines = (f"import os; os.environ.setdefault{pair!r}\n" for pair in VARIABLES.items())
    (PACKAGES / "portable_cpu.pth").write_text("".join(lines))


def main(version: str) -> None:
    if platform.machine() != "x86_64":
        raise SystemExit("these kernels need x86_64. Elsewhere, install vLLM's own CPU build")
    turn = os.open(sys.prefix, os.O_RDONLY)
    fcntl.flock(turn, fcntl.LOCK_EX)  # Another chore may be installing it too.
    if not RECEIPT.exists():
        with tempfile.TemporaryDirectory() as folder:
            source = download_source(version, Path(folder))
            torch = [f"{name}=={metadata.version(name)}" for name in ("torch", "numba")]
            pip("install", "--requirement", source / "requirements/common.txt", *torch)
            pip("install", "--no-deps", f"vllm=={version}")
            pip("uninstall", "--yes", "triton")
            compile_kernels(source)
        RECEIPT.touch()
    add_platform()


if __name__ == "__main__":
    main(*sys.argv[1:])
