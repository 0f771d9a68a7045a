"""ONNX Runtime's functions for the whole process. Most concern parts of it that ferrule does not have."""

from __future__ import annotations

import platform
from collections.abc import Callable, Mapping
from typing import Any

from ._native import VERSION
from .errors import InputError, UnsupportedError
from .memory import OrtArenaCfg, OrtMemoryInfo
from .reports import devices

_threads = 0


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Sets the threads of each later session whose options turn `use_per_session_threads` off."""
    global _threads
    if intra_op_num_threads < 0:
        raise InputError(f"a number of threads cannot be {intra_op_num_threads}")
    _threads = intra_op_num_threads


def global_threads() -> int:
    """What `set_global_thread_pool_sizes` was last given."""
    return _threads


def get_version_string() -> str:
    """ferrule's own version."""
    return VERSION


def get_build_info() -> str:
    return f"ferrule {VERSION} for {platform.system()} on {platform.machine()}"


def print_debug_info() -> None:
    """Prints the version and the devices."""
    print(get_build_info())
    for device in devices():
        print(f"{device.id}: {device.name} ({', '.join(device.features)})")


def has_collective_ops() -> bool:
    """Whether a model may hold ONNX Runtime's NCCL operators. It may not; a session's `split` serves instead."""
    return False


def enable_telemetry_events() -> None:
    """Has no effect: ferrule has no telemetry."""


def disable_telemetry_events() -> None:
    """Has no effect: ferrule has no telemetry."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Has no effect: the package writes no log."""


def set_default_logger_callback(callback: Callable[..., Any] | None, severity: int = 2) -> None:
    """Has no effect: the package writes no log."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Has no effect: ferrule needs none of those libraries."""


def create_and_register_allocator(mem_info: OrtMemoryInfo, arena_config: OrtArenaCfg | None) -> None:
    """Has no effect: ferrule has no arenas to share."""


def create_and_register_allocator_v2(
    provider_type: str, mem_info: OrtMemoryInfo, options: Mapping[str, str], arena_config: OrtArenaCfg | None
) -> None:
    """Has no effect: ferrule has no arenas to share."""


def register_execution_provider_library(registration_name: str, library_path: str) -> None:
    raise UnsupportedError(f"{library_path} is a plugin for ONNX Runtime itself, which ferrule cannot load")


def unregister_execution_provider_library(registration_name: str) -> None:
    raise InputError(f"no library is registered as {registration_name!r}")
