"""What a process's tensors hold of a checkpoint."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import _core
from ._core import Piece
from .errors import InvalidInputError

Entry = tuple[str, Sequence[int], Sequence[Piece]]


class Layout:
    """Each local tensor's shape and pieces. What no piece covers is padding, and is left alone."""

    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}

    @classmethod
    def fsdp2(cls, shapes: Mapping[str, Sequence[int]], rank: int, world_size: int) -> "Layout":
        """What `rank` holds when FSDP2 shards a checkpoint of these shapes. DTensors need none."""
        return cls._of(_core.Layout.fsdp2(dict(shapes), rank, world_size))

    @classmethod
    def vllm(cls, config: Any, rank: int, size: int, *, layers: range | None = None) -> "Layout":
        """What vLLM holds of a Llama or Qwen model, at `rank` of this tensor-parallel size.

        `config` is the path of a `config.json` or of its folder, its dict, or transformers' object.
        `layers` are those of one stage of a pipeline.
        """
        if layers is not None and layers.step != 1:
            raise InvalidInputError(f"a stage can't have the layers {layers}. Give a run of them")
        stage = None if layers is None else (layers.start, layers.stop)
        return cls._of(_core.Layout.vllm(json.dumps(read_config(config)), rank, size, stage))

    def insert(self, name: str, shape: Sequence[int], pieces: Iterable[Piece]) -> None:
        """Says which pieces the local tensor of this name and shape holds, replacing any before."""
        entry = (name, tuple(shape), list(pieces))
        _core.Layout([entry])  # It checks them.
        self._entries[name] = entry

    def remove(self, name: str) -> None:
        """Takes a tensor out of the layout."""
        del self._entries[name]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each local tensor's shape, with any padding."""
        return {name: tuple(shape) for name, shape, _ in self._entries.values()}

    def pieces(self, name: str) -> list[Piece]:
        """What one local tensor holds."""
        return list(self._entries[name][2])

    @classmethod
    def _of(cls, entries: list[Entry]) -> "Layout":
        layout = cls()
        layout._entries = {entry[0]: entry for entry in entries}
        return layout


def read_config(config: Any) -> Any:
    if not isinstance(config, str | os.PathLike):
        return dict(config) if isinstance(config, Mapping) else config.to_dict()
    path = Path(config, "config.json") if Path(config).is_dir() else Path(config)
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InvalidInputError(
            f"cannot read {path}: {error}. Give a model's config.json"
        ) from None
