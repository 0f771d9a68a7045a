"""The producer's side of DLPack's protocol, as the Python array API defines it."""

from __future__ import annotations

from typing import Any

from ._native import Buffer, Value

CPU = (1, 0)
VULKAN = 7


def export(
    tensor: Buffer | Value,
    *,
    stream: object = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """A capsule in host memory. A run has ended when it returns, so there is nothing for a `stream` to wait for."""
    if dl_device is not None and tuple(dl_device) != CPU:
        raise BufferError(f"a tensor can be exported only to the CPU, not to the device {dl_device}")
    is_versioned = max_version is not None and max_version[0] >= 1
    # A consumer that knows no versions cannot be told that it must not write.
    if isinstance(tensor, Buffer) and (tensor.is_writable or is_versioned) and not copy:
        return tensor.to_dlpack(is_versioned, False)
    if copy is False:
        raise BufferError("this tensor can be exported only as a copy")
    return Buffer.copy_of(tensor).to_dlpack(is_versioned, True)
