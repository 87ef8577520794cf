"""The workers of one engine, which go through an update in step."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from vllm.distributed import get_world_group

from ..errors import Error

T = TypeVar("T")


def is_first() -> bool:
    return bool(get_world_group().rank_in_group == 0)


def gather(own: T) -> list[T]:
    """Every worker's value, by rank. Data-parallel engines that share experts count as one."""
    group = get_world_group()
    gathered: list[Any] = [own] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(gathered, own, group=group.cpu_group)
    return gathered


def together(work: Callable[[], T]) -> list[T]:
    """Runs `work`, as every worker does, and gives their results. If one fails, all do."""
    result: Any = None
    failure = cause = None
    try:
        result = work()
    except Exception as error:
        failure, cause = error if isinstance(error, Error) else Error(repr(error)), error
    results, failures = zip(*gather((result, failure)), strict=True)
    for rank, failure in enumerate(failures):
        if failure is not None:
            who = f"worker {rank} of {len(failures)}: " if len(failures) > 1 else ""
            raise type(failure)(f"{who}{failure}") from cause
    return list(results)
