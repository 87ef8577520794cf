"""The options that users give through vLLM, as dicts."""

from dataclasses import dataclass
from typing import Any, TypeVar

from ..errors import InvalidInputError
from . import DEFAULT_NAME, DEFAULT_TIMEOUT

T = TypeVar("T")


@dataclass
class InitInfo:
    name: str = DEFAULT_NAME
    timeout: float = DEFAULT_TIMEOUT
    # For a send to several engines: the number of this one's first worker among them all.
    first_worker: int = 0


@dataclass
class UpdateInfo:
    version: int | None = None
    # If it is given, the trainers `send` to so many workers. Otherwise they have published.
    workers: int | None = None


@dataclass
class LoadOptions:
    name: str = DEFAULT_NAME
    timeout: float = DEFAULT_TIMEOUT
    version: int | None = None


def parse(kind: type[T], given: dict[str, Any]) -> T:
    known = kind.__annotations__
    for key, value in given.items():
        if key not in known:
            raise InvalidInputError(f"there is no option {key!r}. Give {' or '.join(known)}")
        expected = int | float if known[key] is float else known[key]
        is_out_of_range = isinstance(value, int | float) and not 0 <= value < 1 << 63
        if is_out_of_range or not isinstance(value, expected):
            what = "text" if expected is str else "a number, from 0"
            raise InvalidInputError(f"`{key}` is {value!r}. Give {what}")
    return kind(**given)
