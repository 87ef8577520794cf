"""Times the usual ways to sync weights from FSDP trainers to tensor-parallel workers, on the CPU.

    python sync_peers.py MODEL [--trainers N] [--tp T] [--mode MODE]...

MODEL is a Hugging Face folder of a Llama or Qwen2 model. If there is none, one with
Qwen2.5-0.5B's shapes and random float32 values is written there. Needs ray, torch and safetensors,
and for ray-numpy a cluster at RAY_ADDRESS.

Trainers hold FSDP2's row shards in the file's dtype. Workers hold vLLM's layout in bfloat16.
The timed span ends when every worker's tensors are overwritten. Prints a JSON line for each mode,
with each worker's hash: its tensors' bytes, joined in name order.

    gloo       gather on the first trainer, broadcast, slice: what most RL frameworks do
    dcp        torch.distributed.checkpoint through /dev/shm (even splits only)
    ray-numpy  each trainer puts its shards in Ray's object store, and workers copy their parts
    memcpy     one thread's copy of as many bytes as all the workers hold

These time this project's Python package, and run only when named.

    send       Weights.send and Weights.receive
    publish    Weights.publish and Weights.pull
    deltas     the same with one element in a hundred changed, and `deltas=True`
"""

import argparse
import contextlib
import hashlib
import json
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import ray
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from speeds.workloads import store, times
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

RUNS = 4  # The first is a warm-up.
OURS = ("send", "publish", "deltas")
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
QWEN_SMALL = {
    "model_type": "qwen2",
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}

Tensors = dict[str, torch.Tensor]


def random_model(config: dict[str, Any]) -> Tensors:
    """Its output layer is tied to its embedding."""
    hidden, inner, vocabulary = (config[f"{n}_size"] for n in ("hidden", "intermediate", "vocab"))
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "self_attn.o_proj.weight": (hidden, hidden),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
    }
    for letter, rows in zip("qkv", (hidden, keys, keys), strict=True):
        layer |= {
            f"self_attn.{letter}_proj.weight": (rows, hidden),
            f"self_attn.{letter}_proj.bias": (rows,),
        }
    shapes = {"model.embed_tokens.weight": (vocabulary, hidden), "model.norm.weight": (hidden,)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    torch.manual_seed(0)
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def read_model(folder: Path) -> tuple[dict[str, Any], Tensors]:
    tensors: Tensors = {}
    for file in sorted(folder.glob("*.safetensors")):
        tensors |= load_file(file)
    return json.loads((folder / "config.json").read_text()), tensors


def trainer_rows(rows: int, rank: int, trainers: int) -> range:
    step = -(-rows // trainers)
    return range(min(rank * step, rows), min((rank + 1) * step, rows))


@dataclass
class Part:
    """`view`, in a worker's tensor, holds a checkpoint's tensor from `start` along `axis`."""

    view: torch.Tensor
    axis: int | None
    start: int

    def fill(self, rows: torch.Tensor, first_row: int = 0) -> None:
        """Copy what this part needs from some of that tensor's rows."""
        if self.axis == 1:
            rows = rows.narrow(1, self.start, self.view.shape[1])
        own = self.start if self.axis == 0 else 0
        low, high = max(own, first_row), min(own + len(self.view), first_row + len(rows))
        if low < high:
            self.view[low - own : high - own] = rows[low - first_row : high - first_row]


class Worker:
    """One tensor-parallel rank's tensors, as vLLM lays them out."""

    def __init__(self, folder: Path, rank: int, tp: int) -> None:
        self.config, model = read_model(folder)
        self.shapes = {name: tensor.shape for name, tensor in model.items()}
        self.rank, self.tp = rank, tp
        self.tensors: Tensors = {}
        self.parts: dict[str, Part] = {}
        for local, names in self.sources().items():
            self.allocate(local, names)

    def sources(self) -> dict[str, list[str]]:
        sources: dict[str, list[str]] = {}
        for name in self.shapes:
            module = name.split(".")[-2]
            fused = next((fused for fused, modules in FUSED.items() if module in modules), module)
            sources[name.replace(module, fused)] = [
                name.replace(module, m) for m in FUSED.get(fused, [module])
            ]
        return sources

    def cut(self, name: str) -> tuple[int | None, int, int]:
        """The axis, start and length of this rank's share, which may run into padding."""
        module, shape, ways, rank = name.split(".")[-2], self.shapes[name], self.tp, self.rank
        if module in ("o_proj", "down_proj") and len(shape) == 2:
            return 1, rank * shape[1] // ways, shape[1] // ways
        rows = shape[0]
        if module in ("embed_tokens", "lm_head"):
            rows = -(-rows // 64) * 64
        elif module in ("k_proj", "v_proj"):
            ways = min(ways, self.config["num_key_value_heads"])
            rank //= self.tp // ways
        elif module not in ("q_proj", "gate_proj", "up_proj"):
            return None, 0, rows
        return 0, rank * rows // ways, rows // ways

    def allocate(self, local: str, names: list[str]) -> None:
        cuts = [self.cut(name) for name in names]
        axis, lengths = cuts[0][0] or 0, [length for _, _, length in cuts]
        shape = list(self.shapes[names[0]])
        shape[axis] = sum(lengths)
        self.tensors[local] = torch.zeros(shape, dtype=torch.bfloat16)
        for name, view, (cut_axis, start, _) in zip(
            names, self.tensors[local].split(lengths, axis), cuts, strict=True
        ):
            self.parts[name] = Part(view, cut_axis, start)

    def take(self, *trainers: dict[str, Any]) -> None:
        warnings.simplefilter("ignore")  # The arrays are read-only.
        for rank, shards in enumerate(trainers):
            for name, bits in shards.items():
                first = trainer_rows(self.shapes[name][0], rank, len(trainers)).start
                self.parts[name].fill(torch.from_numpy(bits).view(torch.bfloat16), first)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(self.tensors):
            digest.update(self.tensors[name].view(torch.int16).numpy())
        return digest.hexdigest()


class Trainer:
    def __init__(self, folder: Path, rank: int, trainers: int) -> None:
        model = read_model(folder)[1]
        self.shapes = {name: tensor.shape for name, tensor in model.items()}
        rows = {name: trainer_rows(len(tensor), rank, trainers) for name, tensor in model.items()}
        self.shards = {name: model[name][r.start : r.stop].clone() for name, r in rows.items()}
        self.casts = {name: shard.bfloat16() for name, shard in self.shards.items()}

    def cast(self) -> Tensors:
        return {name: self.casts[name].copy_(shard) for name, shard in self.shards.items()}

    def give(self) -> dict[str, Any]:
        return {name: cast.view(torch.int16).numpy() for name, cast in self.cast().items()}


def expected_workers(folder: Path, tp: int) -> Iterator[Worker]:
    model = read_model(folder)[1]
    for rank in range(tp):
        worker = Worker(folder, rank, tp)
        for name, tensor in model.items():
            worker.parts[name].fill(tensor)
        yield worker


def by_gloo(me: Trainer | Worker, trainers: Any, readers: Any, count: int) -> None:
    casts = me.cast() if isinstance(me, Trainer) else {}
    for name, shape in me.shapes.items():
        step = -(-shape[0] // count)
        whole = torch.empty((step * count, *shape[1:]), dtype=torch.bfloat16)
        if isinstance(me, Trainer):
            shard = casts[name]
            if len(shard) < step:
                shard = torch.cat([shard, shard.new_zeros((step - len(shard), *shape[1:]))])
            dist.gather(
                shard, list(whole.split(step)) if dist.get_rank() == 0 else None, 0, trainers
            )
        if isinstance(me, Worker) or dist.get_rank() == 0:
            dist.broadcast(whole, 0, readers)
        if isinstance(me, Worker):
            me.parts[name].fill(whole[: shape[0]])


def by_checkpoint(me: Trainer | Worker, side: Any, folder: str) -> None:
    mesh = DeviceMesh.from_group(side, "cpu")

    def placed(name: str, local: torch.Tensor, axis: int | None) -> DTensor:
        shape, placement = me.shapes[name], Replicate() if axis is None else Shard(axis)
        return DTensor.from_local(
            local, mesh, [placement], shape=shape, stride=torch.empty(shape, device="meta").stride()
        )

    if isinstance(me, Trainer):
        state = {name: placed(name, cast, 0) for name, cast in me.cast().items()}
        dcp.save(
            state, storage_writer=dcp.FileSystemWriter(folder, sync_files=False), process_group=side
        )
    dist.barrier()
    if isinstance(me, Worker):
        state = {name: placed(name, part.view, part.axis) for name, part in me.parts.items()}
        dcp.load(state, checkpoint_id=folder, no_dist=True)


class Ours:
    """One rank's calls of our package."""

    def __init__(
        self, me: Trainer | Worker, rank: int, mode: str, args: argparse.Namespace
    ) -> None:
        import ray_ascend

        self.me, self.mode, self.version, self.workers = me, mode, 0, args.tp
        if isinstance(me, Trainer):
            self.ranks = {"rank": rank, "world_size": args.trainers}
            tensors, layout = me.shards, ray_ascend.Layout.fsdp2(me.shapes, rank, args.trainers)
        else:
            self.ranks = {"rank": me.rank, "world_size": args.tp}
            tensors, layout = me.tensors, ray_ascend.Layout.vllm(args.model, me.rank, args.tp)
        self.weights = ray_ascend.Weights(mode, tensors, layout)

    def prepare(self) -> None:
        """Gives the next sync something to do. Every second one has the file's values."""
        self.version += 1
        if isinstance(self.me, Trainer):
            for shard in self.me.shards.values():
                shard.view(-1)[:: 100 if self.mode == "deltas" else 1].neg_()

    def sync(self) -> None:
        cast = {"dtype": torch.bfloat16, **self.ranks}
        match self.mode, self.me:
            case "send", Trainer():
                self.weights.send(self.version, workers=self.workers, **cast)
            case "send", _:
                self.weights.receive(**self.ranks)
            case _, Trainer():
                self.weights.publish(self.version, deltas=self.mode == "deltas", **cast)
            case _:
                self.weights.pull(self.version)


def torch_rank(rank: int, mode: str, args: argparse.Namespace, scratch: str) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    count, world = args.trainers, args.trainers + args.tp
    dist.init_process_group("gloo", f"file://{scratch}/meeting", world_size=world, rank=rank)
    trainers, workers = dist.new_group(range(count)), dist.new_group(range(count, world))
    readers = dist.new_group([0, *range(count, world)])
    me = (
        Trainer(args.model, rank, count)
        if rank < count
        else Worker(args.model, rank - count, args.tp)
    )
    seconds, ours = [], Ours(me, rank, mode, args) if mode in OURS else None
    for _ in range(2 * RUNS if ours else RUNS):
        if ours:
            ours.prepare()
        dist.barrier()
        start = time.perf_counter()
        if ours:
            ours.sync()
        elif mode == "gloo":
            by_gloo(me, trainers, readers, count)
        else:
            by_checkpoint(me, trainers if rank < count else workers, f"{scratch}/checkpoint")
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    digests: list[Any] = [None] * world
    dist.all_gather_object(digests, me.digest() if isinstance(me, Worker) else None)
    if rank == 0:
        report(mode, seconds, digests[count:])
        if ours:
            ours.weights.withdraw()
    dist.barrier()
    os._exit(0)  # Gloo can deadlock on the interpreter's lock in `destroy_process_group`.


def by_ray(args: argparse.Namespace) -> None:
    ray.init(address=os.environ["RAY_ADDRESS"], _node_ip_address="127.0.0.1")
    trainer, worker = (ray.remote(num_cpus=0)(kind) for kind in (Trainer, Worker))
    trainers = [trainer.remote(args.model, rank, args.trainers) for rank in range(args.trainers)]
    workers = [worker.remote(args.model, rank, args.tp) for rank in range(args.tp)]
    seconds = []
    for _ in range(RUNS):
        start = time.perf_counter()
        shards = [trainer.give.remote() for trainer in trainers]
        ray.get([worker.take.remote(*shards) for worker in workers])
        seconds.append(time.perf_counter() - start)
        del shards
        time.sleep(0.5)
    report("ray-numpy", seconds, ray.get([worker.digest.remote() for worker in workers]))
    ray.shutdown()


def by_memcpy(args: argparse.Namespace) -> None:
    workers = list(expected_workers(args.model, args.tp))
    source = torch.ones(
        sum(t.nbytes for worker in workers for t in worker.tensors.values()), dtype=torch.uint8
    ).numpy()
    target = source.copy()
    seconds = times(RUNS, lambda: numpy.copyto(target, source))
    report("memcpy", seconds, [worker.digest() for worker in workers])


def report(mode: str, seconds: list[float], digests: list[str]) -> None:
    figures = {"median_s": statistics.median(seconds[1:]), "first_s": seconds[0]}
    print(json.dumps({"mode": mode, **figures, "sha256": digests}), flush=True)


def main() -> None:
    modes = ("gloo", "dcp", "ray-numpy", "memcpy")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--trainers", type=int, default=2)
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--mode", action="append", choices=modes + OURS, help="repeatable")
    args = parser.parse_args()
    args.model = args.model.resolve()
    if not args.model.exists():
        args.model.mkdir(parents=True)
        save_file(random_model(QWEN_SMALL), args.model / "model.safetensors")
        (args.model / "config.json").write_text(json.dumps(QWEN_SMALL))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for mode in args.mode or modes:
        if mode == "ray-numpy":
            by_ray(args)
        elif mode == "memcpy":
            by_memcpy(args)
        else:
            serving = store("--size-mb", "6144") if mode in OURS else contextlib.nullcontext()
            with serving, tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
                torch.multiprocessing.spawn(
                    torch_rank, (mode, args, scratch), args.trainers + args.tp
                )


if __name__ == "__main__":
    main()
