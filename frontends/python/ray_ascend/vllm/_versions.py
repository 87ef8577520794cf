"""Which vLLM this is. The back end rests on its internals, so it takes none that it hasn't seen."""

import os
import re

import vllm

from ..errors import UnsupportedError

OLDEST, NEWEST = (0, 23), (0, 36)
# The first whose trainers have an engine.
OLDEST_FOR_TRAINERS = (0, 27)


def check(oldest: tuple[int, int] = OLDEST) -> None:
    # vllm-ascend reads the same variable, for a vLLM that was built from an untagged commit.
    version = os.environ.get("VLLM_VERSION") or vllm.__version__
    if not oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        raise UnsupportedError(
            f"this is vLLM {version}, and this part of ray_ascend works with vLLM "
            f"{oldest[0]}.{oldest[1]} to {NEWEST[0]}.{NEWEST[1]}. Install one of those. If this is "
            "a build of one, name that in VLLM_VERSION"
        )
