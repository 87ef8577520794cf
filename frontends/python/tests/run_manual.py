"""Runs the Python code in the README and the manual of the project in the folder that is given.

The manual's examples take some names for granted, which this supplies.
"""

import asyncio
import contextlib
import os
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import ray
import torch
import transformers

import ray_ascend
from support import job_with_rust, run_python

os.environ.update(RAY_ASCEND_SIM="1", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="token-for-tests")


def run(code, **given):
    names = {"ray": ray, "ray_ascend": ray_ascend, "torch": torch, "__name__": __name__, **given}
    exec(code, names)
    return SimpleNamespace(**names)


def objects(code):
    model = torch.nn.Linear(300, 300)
    assert torch.equal(run(code, model=model).state["weight"], model.weight)


def rollouts(code):
    tokens = [torch.arange(length) for length in range(1, 5)]
    given = {"tokens": tokens, "rewards": torch.arange(4.0), "texts": list("abcd")}
    mine = run(code, rank=1, world_size=2, **given).mine
    assert [row.tolist() for row in mine["tokens"]] == [[0, 1], [0, 1, 2, 3]]
    assert (mine["rewards"].tolist(), mine["text"]) == ([1, 3], ["b", "d"])


def weights(code):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 128}
    config = transformers.LlamaConfig(num_attention_heads=4, **sizes)
    trainer, worker = transformers.LlamaForCausalLM(config), torch.nn.Module()
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        for name, shape in ray_ascend.Layout.vllm(folder, 0, 1).shapes().items():
            module, (*path, last) = worker, name.split(".")
            for step in path:
                module = module._modules.setdefault(step, torch.nn.Module())
            setattr(module, last, torch.nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16)))
        in_trainer, in_worker = code.replace("path/to/model", folder).split("\n\n")
        run(in_trainer, model=trainer)
        run(in_worker, model=worker, rank=0, size=1)
    assert torch.equal(worker.lm_head.weight, trainer.lm_head.weight.bfloat16())


def sends(code):
    trainer, *workers = (torch.nn.Linear(8, 8) for _ in range(3))
    in_trainer, in_worker = code.split("\n\n")
    with ThreadPoolExecutor(2) as threads:
        for rank, worker in enumerate(workers):
            own = ray_ascend.Weights("sent", worker.bfloat16())
            threads.submit(run, in_worker, weights=own, rank=rank)
        run(in_trainer, weights=ray_ascend.Weights("sent", trainer))
    assert all(torch.equal(worker.weight, trainer.weight.bfloat16()) for worker in workers)


def updates(code):
    trainer, worker = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    ray_ascend.Weights("served", trainer).publish(3)
    engine = SimpleNamespace(paused=contextlib.nullcontext)
    assert asyncio.run(run(code).update(ray_ascend.Weights("served", worker), engine)) == 3
    assert torch.equal(worker.weight, trainer.weight)


def collectives(code):
    assert run(code, rank=0, world_size=1, gradients=torch.ones(4)).gradients.tolist() == [1] * 4


def rust(code):
    assert run(code, seed=1, prompts=torch.arange(5)).tokens.tolist() == [0, 1, 2, 3, 4]


RUNNERS = {"Weights(": weights, "Communicator(": collectives, "RustActor(": rust, "put(": objects}
# Not every release's manual has these.
NEWER_RUNNERS = {".send(": sends, "rows=": rollouts, ".prefetch(": updates}


def examples(page):
    """Less those for vLLM and TransferQueue, which their own tests run."""
    found = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    elsewhere = r"vllm\.LLM|ray_ascend\.(vllm|transfer)|, torch_npu"
    return [code for code in found if not re.search(elsewhere, code)]


def main(tree):
    [readme] = examples(tree / "README.md")
    run_python(readme)
    ran = set()
    with job_with_rust():
        for code in (code for page in (tree / "docs").glob("*.md") for code in examples(page)):
            runner = next(one for sign, one in (NEWER_RUNNERS | RUNNERS).items() if sign in code)
            runner(code)
            ran.add(runner)
    assert ran >= set(RUNNERS.values())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
