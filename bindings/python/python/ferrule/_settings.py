"""A session's constructor arguments, which are also what its pickle holds."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from .errors import InputError

HUB_PREFIX = "hf:"


@dataclass(frozen=True)
class Weight:
    name: str
    element_type: int
    shape: list[int]
    content: bytes


@dataclass(frozen=True)
class Edits:
    """What `SessionOptions` change about an ONNX model."""

    labelled_sizes: tuple[tuple[str, int], ...] = ()
    denoted_sizes: tuple[tuple[str, int], ...] = ()
    weights: tuple[Weight, ...] = ()
    external_weights: tuple[Weight, ...] = ()
    external_files: tuple[tuple[str, bytes], ...] = ()
    external_folder: Path | None = None


@dataclass(frozen=True)
class Settings:
    model: bytes | Path | str
    function: str | None = None
    device: str = "auto"
    threads: int | None = None
    split: str | None = None
    micro_batches: int | None = None
    precision: str = "auto"
    strict: bool = False
    tune: str = "off"
    memory_budget: int | None = None
    timeout: float | None = None
    seed: int | None = None
    edits: Edits | None = None

    def __post_init__(self) -> None:
        for name, count in (("threads", self.threads), ("micro_batches", self.micro_batches)):
            if count is not None and not 0 < count < 2**32:
                raise InputError(f"{name} must be a positive count, not {count}")
        if self.memory_budget is not None and not 0 < self.memory_budget <= sys.maxsize:
            raise InputError(f"memory_budget must be a positive number of bytes, not {self.memory_budget}")
        if self.micro_batches is not None and self.split is None:
            raise InputError("micro_batches needs a split")
        if self.seed is not None and not 0 <= self.seed < 2**64:
            raise InputError(f"seed must be from 0 to 2**64 - 1, not {self.seed}")


def locate(model: object) -> bytes | Path | str:
    """The model's content, its name on the hub, or a path that does not depend on the working directory."""
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if isinstance(model, str | os.PathLike):
        name = os.fsdecode(model)
        return name if name.startswith(HUB_PREFIX) else Path(name).absolute()
    raise TypeError(f"a model is a path or bytes, not {type(model).__name__}")
