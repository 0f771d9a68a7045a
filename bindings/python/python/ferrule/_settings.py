"""A session's constructor arguments, which are also what its pickle holds."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from .errors import InputError


@dataclass(frozen=True)
class Settings:
    model: bytes | Path
    function: str | None
    device: str
    threads: int | None
    split: str | None
    micro_batches: int | None
    precision: str
    strict: bool
    tune: str
    memory_budget: int | None
    timeout: float | None
    seed: int | None = None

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


def locate(model: object) -> bytes | Path:
    """The model's content, or a path that does not depend on the working directory."""
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if isinstance(model, str | os.PathLike):
        return Path(model).absolute()
    raise TypeError(f"a model is a path or bytes, not {type(model).__name__}")
