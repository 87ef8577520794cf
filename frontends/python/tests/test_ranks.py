"""Trainers that publish together, and workers that pull as a team."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ray_ascend import InvalidInputError, Layout, TimedOutError, Weights
from support import output_of, start_python

pytestmark = [pytest.mark.usefixtures("store"), pytest.mark.slow]


class Rank:
    def __init__(self, rank):
        self.rows, self.ranks = torch.zeros(2, 3), {"rank": rank, "world_size": 2}
        self.weights = Weights("policy", {"w": self.rows}, Layout.fsdp2({"w": (4, 3)}, rank, 2))

    def publish(self, version, fill, **options):
        self.rows.fill_(fill)
        self.weights.publish(version, **self.ranks, **options)

    def pull(self, **options):
        return self.weights.pull(team="engine", **self.ranks, **options)


def newest():
    whole = torch.zeros(4, 3)
    return Weights("policy", {"w": whole}).pull(timeout=0), whole.unique().tolist()


def test_a_publish_that_was_interrupted_is_not_completed_after_a_rollback():
    first, second = Rank(0), Rank(1)
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda one: one.publish(2, fill=1), (first, second)))
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        pytest.raises(KeyboardInterrupt, first.publish, 3, fill=1)
        words = r"ranks \[0\] of 2 did not come.*one `attempt`"
        pytest.raises(TimedOutError, second.publish, 3, fill=2, timeout=0.5).match(words)
        assert newest() == (2, [1])
        list(threads.map(lambda one: one.publish(3, fill=2), (first, second)))
    assert newest() == (3, [2])


def test_a_refusal_in_python_fails_the_other_ranks_and_they_can_go_on():
    trainers, workers = [Rank(0), Rank(1)], [Rank(0), Rank(1)]
    with ThreadPoolExecutor() as threads:
        for ranks, call in (
            (trainers, lambda one, **more: one.publish(1, 7, **more)),
            (workers, Rank.pull),
        ):
            waiting = threads.submit(call, ranks[0])
            pytest.raises(InvalidInputError, call, ranks[1], dtype="float7").match("float7")
            pytest.raises(InvalidInputError, waiting.result).match("rank 1 of 2 failed.*float7")
            list(threads.map(call, ranks))
    assert [(one.weights.version, one.rows.unique().tolist()) for one in workers] == [(1, [7])] * 2


def test_a_worker_with_slices_names_a_team_or_a_version():
    Weights("policy", {"w": torch.ones(4, 3)}).publish(1)
    worker = Rank(1)
    for options, words in (
        ({}, "only the slice.*one `team`.*or name the version"),
        ({"team": "engine"}, "Give `rank` and `world_size`"),
        (worker.ranks, "Give `team` too"),
    ):
        pytest.raises(InvalidInputError, worker.weights.pull, **options).match(words)
    assert not worker.rows.any()
    assert worker.weights.pull(1) == 1 and worker.rows.all()


def test_ranks_of_two_torch_jobs_never_meet(tmp_path):
    program = """
        import sys, torch, torch.distributed as dist, ray_ascend

        job, rank = int(sys.argv[1]), int(sys.argv[2])
        dist.init_process_group("gloo", f"file://{sys.argv[3]}{job}", rank=rank, world_size=2)
        if job == rank:
            layout = ray_ascend.Layout.fsdp2({"w": (4, 3)}, rank, 2)
            try:
                ray_ascend.Weights("policy", {"w": torch.zeros(2, 3)}, layout).publish(1)
            except ray_ascend.InvalidInputError as error:
                print("belong to two jobs" in str(error))
        dist.barrier()
        dist.destroy_process_group()
    """
    ranks = [
        start_python(program, job, rank, tmp_path / "job") for job in (0, 1) for rank in (0, 1)
    ]
    assert [output_of(rank) for rank in ranks] == ["True", "", "", "True"]
    pytest.raises(TimedOutError, newest).match("published nothing")
