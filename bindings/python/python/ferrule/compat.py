"""ONNX Runtime's options and functions. Settings that have no meaning in ferrule are accepted and ignored."""

from __future__ import annotations

import operator
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from ._native import Interrupt
from .errors import DeviceError, FallbackWarning
from .reports import devices

CPU = "CPUExecutionProvider"
VULKAN = "VulkanExecutionProvider"
_GPUS = {
    f"{name}ExecutionProvider"
    for name in ("CUDA", "CoreML", "Dml", "MIGraphX", "NvTensorRTRTX", "ROCM", "Tensorrt", "Vulkan", "WebGpu")
}

Provider = str | tuple[str, Mapping[str, Any]]


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    """Has ONNX Runtime's attributes and no others. Two have an effect.

    Attributes:
        intra_op_num_threads: The CPU's threads. With 0, it gets one for each physical core.
        optimized_model_filepath: Where a new session writes its model: as a module if the name ends in `.ferrule`, and
            else in the format that it came in.
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    log_severity_level: int = -1
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str | os.PathLike[str] = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]


class RunOptions:
    """A cancel handle for the runs that are given it. Only `terminate` has an effect."""

    __slots__ = (
        "_interrupt",
        "_terminate",
        "log_severity_level",
        "log_verbosity_level",
        "logid",
        "only_execute_path_to_fetches",
    )

    def __init__(self) -> None:
        self.log_severity_level = -1
        self.log_verbosity_level = 0
        self.logid = ""
        self.only_execute_path_to_fetches = False
        self._terminate = False
        self._interrupt = Interrupt()

    @property
    def terminate(self) -> bool:
        """Set it, from any thread, to end those runs with `CancelledError`. Clear it to use the options again."""
        return self._terminate

    @terminate.setter
    def terminate(self, value: bool) -> None:
        if value:
            self._interrupt.cancel()
        elif self._terminate:
            self._interrupt = Interrupt()
        self._terminate = value


_seed: int | None = None


def set_seed(seed: int | None) -> None:
    """Seeds the random operators of all later sessions. With None, each session gets a new seed again."""
    global _seed
    _seed = None if seed is None else operator.index(seed) % 2**64


def default_seed() -> int | None:
    """What `set_seed` was last given."""
    return _seed


def set_default_logger_severity(severity: int) -> None:
    """Has no effect."""


def get_device() -> str:
    """Whether the machine has a real "GPU", or only its "CPU"."""
    return "GPU" if any(device.is_gpu for device in devices()) else "CPU"


def get_available_providers() -> list[str]:
    """The providers that have a device here, the best first."""
    return [VULKAN, CPU] if get_device() == "GPU" else [CPU]


def device_for(providers: Sequence[Provider], options: Sequence[Mapping[str, Any]] | None) -> str:
    """The device of the first provider that has one here. Any GPU's provider stands for Vulkan."""
    for position, provider in enumerate(providers):
        if isinstance(provider, str):
            name = provider
            settings = options[position] if options else {}
        else:
            name, settings = provider
        if name == CPU:
            return "cpu"
        gpus = [device.id for device in devices() if device.is_gpu] if name in _GPUS else []
        if gpus and "device_id" not in settings:
            return "auto"
        if gpus and not 0 <= int(settings["device_id"]) < len(gpus):
            raise DeviceError(f"{name} has no device_id {settings['device_id']}: the GPUs are {gpus}")
        if gpus:
            return gpus[int(settings["device_id"])]
        reason = "no GPU has a Vulkan driver here" if name in _GPUS else "ferrule has no equivalent"
        warnings.warn(f"skipping {name}: {reason}", FallbackWarning, stacklevel=3)
    return "cpu"
