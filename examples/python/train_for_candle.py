"""Trains a small model, and checks that the Rust worker `candle_worker` computes the same logits.

cargo build --release --example candle_worker
python examples/python/train_for_candle.py target/release/examples/candle_worker
"""

import json
import subprocess
import sys
from collections import OrderedDict

import ray
import torch
from torch import nn

import ray_ascend

VOCABULARY, WIDTH = 96, 32
PROMPT = [5, 17, 60]


def main(program: str) -> None:
    ray.init()
    layers = OrderedDict(
        embed=nn.Embedding(VOCABULARY, WIDTH),
        up=nn.Linear(WIDTH, 4 * WIDTH),
        gate=nn.SiLU(),
        down=nn.Linear(4 * WIDTH, WIDTH),
        norm=nn.RMSNorm(WIDTH, 1e-5),
        head=nn.Linear(WIDTH, VOCABULARY, bias=False),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    weights = ray_ascend.Weights("policy", model)
    actor = ray_ascend.RustActor("Policy", program=program)

    for step in range(1, 4):
        tokens = torch.randint(VOCABULARY - 1, (64,))
        nn.functional.cross_entropy(model(tokens), tokens + 1).backward()
        optimizer.step()
        optimizer.zero_grad()
        weights.publish(step)

        outside_ray = json.loads(subprocess.check_output([program, *map(str, PROMPT)]))
        for version, logits in (outside_ray, actor.logits.remote(PROMPT).get()):
            assert version == step
            torch.testing.assert_close(torch.as_tensor(logits), model(torch.tensor(PROMPT)))
        print(f"version {step}: the logits match")


if __name__ == "__main__":
    main(sys.argv[1])
