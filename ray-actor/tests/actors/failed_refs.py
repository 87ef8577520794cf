"""The Python side of `python.rs`."""

import json
import os
import sys
import time

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

PATIENCE = 90


@ray.remote(num_cpus=0)
class Mortal:
    def echo(self, value):
        return value

    def die(self):
        os._exit(1)

    def own(self):
        return [ray.put(b"owned")]


@ray.remote(num_cpus=0, max_retries=0)
def die():
    os._exit(1)


@ray.remote(num_cpus=0)
def throw():
    raise ValueError("as asked")


def cancelled():
    ref = throw.options(resources={"absent": 1}).remote()
    ray.cancel(ref)
    return ref


def unschedulable():
    nowhere = NodeAffinitySchedulingStrategy(ray.NodeID.from_random().hex(), soft=False)
    return throw.options(scheduling_strategy=nowhere).remote()


def orphaned():
    owner = Mortal.remote()
    [ref] = ray.get(owner.own.remote(), timeout=PATIENCE)
    ray.wait([owner.die.remote()], timeout=PATIENCE)
    give_up = time.monotonic() + PATIENCE
    while error_of(ref) is None and time.monotonic() < give_up:
        time.sleep(0.05)
    return ref


def error_of(ref):
    try:
        ray.get(ref, timeout=PATIENCE)
    except ray.exceptions.RayError as error:
        return str(error)
    return None


def failures(joiner_class):
    joiner, restarting = joiner_class.remote(b"a"), Mortal.options(max_restarts=1).remote()
    mortal = Mortal.remote()
    for words, ref in [
        ("cancelled", cancelled()),
        ("NodeAffinity", unschedulable()),
        ("as asked", throw.remote()),
        ("died", mortal.die.remote()),
        ("unavailable", restarting.die.remote()),
        ("died", die.remote()),
        ("owner", orphaned()),
    ]:
        for place, arguments in enumerate([(ref, b"c"), (b"b", ref), (ref, ref)]):
            error = error_of(joiner.join.remote(*arguments))
            assert error and f"argument {place % 2 + 1} failed" in error, (words, error)
            assert words in error, (words, error)
        assert ray.get(joiner.join.remote(b"b", b"c"), timeout=PATIENCE) == b"abc"

    unborn = joiner_class.remote(cancelled())
    error = error_of(unborn.join.remote(b"b", b"c"))
    assert error and "cancelled" in error, error


def lookalikes(joiner_class):
    joiner = joiner_class.remote(b"")
    for value in (b"\x2a\x0eThe actor died", b"\xc1rs1!\x01", b"\xc1rs1!\x03" * 50_000, b""):
        for argument in (value, ray.put(value)):
            assert ray.get(joiner.join.remote(argument, b"."), timeout=PATIENCE) == value + b"."


def main():
    check, address, job = sys.argv[1:]
    config = json.loads(job)
    config["runtime_env"]["env_vars"].update(PYTHONPATH=os.getcwd(), PYTHONDONTWRITEBYTECODE="1")
    ray.init(address, job_config=ray.job_config.JobConfig(**config), logging_level="error")
    globals()[check](ray.cross_language.cpp_actor_class("Joiner::new", "Joiner"))
