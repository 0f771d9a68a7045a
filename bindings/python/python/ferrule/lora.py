"""LoRA adapters in ONNX Runtime's `.onnx_adapter` format, which is a FlatBuffer (https://flatbuffers.dev/internals)."""

from __future__ import annotations

import os
import struct
from pathlib import Path

from ._native import Buffer
from .errors import InputError, ModelError

_IDENTIFIER = b"TORT"
_FORMAT_VERSION = 1


class LoraAdapter:
    """Values for inputs of a model that have defaults. `RunOptions.add_active_adapter` feeds them to runs."""

    def __init__(self) -> None:
        self._parameters: dict[str, Buffer] = {}

    def Load(self, file_path: str | os.PathLike[str]) -> None:
        """Reads an adapter's file."""
        try:
            self._parameters = _parameters(Path(file_path).read_bytes())
        except (OSError, ValueError, OverflowError, struct.error) as error:
            raise ModelError(f"{file_path} is no readable adapter: {error}") from None


def _parameters(data: bytes) -> dict[str, Buffer]:
    """The root table has the format's version, two other versions and the parameters.

    A parameter has a name, sizes, ONNX's code for its type, and its bytes.
    """
    if data[4:8] != _IDENTIFIER:
        raise InputError("it does not start as one")
    root = _follow(data, 0)
    if (version := _integer(data, root, 0)) != _FORMAT_VERSION:
        raise InputError(f"its format has the version {version}")
    parameters = {}
    for slot in _vector(data, root, 3, 4):
        table = _follow(data, slot)
        name = _vector(data, table, 0, 1)
        shape = [struct.unpack_from("<q", data, position)[0] for position in _vector(data, table, 1, 8)]
        content = _vector(data, table, 3, 1)
        tensor = Buffer.from_bytes(data[content.start : content.stop], _integer(data, table, 2), shape)
        parameters[data[name.start : name.stop].decode()] = tensor
    return parameters


def _follow(data: bytes, position: int) -> int:
    """Where the offset at `position` leads."""
    return position + int(struct.unpack_from("<I", data, position)[0])


def _field(data: bytes, table: int, index: int) -> int | None:
    """The position of a table's field, unless that is absent."""
    vtable = table - struct.unpack_from("<i", data, table)[0]
    entry = 4 + 2 * index
    if entry >= struct.unpack_from("<H", data, vtable)[0]:
        return None
    offset: int = struct.unpack_from("<H", data, vtable + entry)[0]
    return table + offset if offset else None


def _integer(data: bytes, table: int, index: int) -> int:
    position = _field(data, table, index)
    return 0 if position is None else int(struct.unpack_from("<i", data, position)[0])


def _vector(data: bytes, table: int, index: int, width: int) -> range:
    """The position of each item of a vector or a string."""
    position = _field(data, table, index)
    if position is None:
        return range(0)
    start = _follow(data, position) + 4
    end = start + width * struct.unpack_from("<I", data, start - 4)[0]
    if end > len(data):
        raise InputError("it is truncated")
    return range(start, end, width)
