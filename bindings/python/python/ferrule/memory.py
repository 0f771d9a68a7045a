"""ONNX Runtime's names for the places where a tensor can be."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from . import _native, compat
from .errors import DeviceError, InputError

# Each stands for a GPU under Vulkan, as the providers do.
_GPU_TYPES = ("vulkan", "gpu", "cuda", "dml", "webgpu")


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtDeviceMemoryType(IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtMemoryInfoDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtDeviceVendorId(IntEnum):
    """PCI vendor ids."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


@dataclass(frozen=True)
class OrtDevice:
    """A kind of device and an index among those of that kind."""

    _name: str
    _id: int
    _vendor_id: int

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        return OrtDevice(_known_type(ort_device_name), device_id, max(vendor_id, 0))

    def device_id(self) -> int:
        return self._id

    def device_type(self) -> int:
        return OrtMemoryInfoDeviceType.CPU if self._name == "cpu" else OrtMemoryInfoDeviceType.GPU

    def device_vendor_id(self) -> int:
        return self._vendor_id

    def device_mem_type(self) -> OrtDeviceMemoryType:
        return OrtDeviceMemoryType.DEFAULT


class OrtMemoryInfo:
    """The memory of a device, which has a name such as "Cpu" or "Cuda"."""

    def __init__(self, name: str, allocator_type: OrtAllocatorType, device_id: int, mem_type: OrtMemType) -> None:
        self.name = name
        self.allocator_type = allocator_type
        self.device_id = device_id
        self.mem_type = mem_type
        self.device_vendor_id = 0
        is_pinned = name.endswith("Pinned")
        self.device_mem_type = OrtDeviceMemoryType.HOST_ACCESSIBLE if is_pinned else OrtDeviceMemoryType.DEFAULT
        is_on_host = is_pinned or mem_type != OrtMemType.DEFAULT
        self._device_type = "cpu" if is_on_host else name.lower()

    @staticmethod
    def create_v2(
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
    ) -> OrtMemoryInfo:
        info = OrtMemoryInfo(name, allocator_type, device_id, OrtMemType.DEFAULT)
        info.device_vendor_id = vendor_id
        info.device_mem_type = device_mem_type
        is_on_host = device_mem_type == OrtDeviceMemoryType.HOST_ACCESSIBLE
        info._device_type = "cpu" if is_on_host else OrtMemoryInfoDeviceType(device_type).name.lower()
        return info


class OrtArenaCfg:
    """The sizes of one of ONNX Runtime's arenas. ferrule plans its memory instead, so nothing reads them."""

    def __init__(
        self,
        max_mem: int | Mapping[str, int] = 0,
        arena_extend_strategy: int = -1,
        initial_chunk_size_bytes: int = -1,
        max_dead_bytes_per_chunk: int = -1,
    ) -> None:
        self.max_mem = 0 if isinstance(max_mem, Mapping) else max_mem
        self.arena_extend_strategy = arena_extend_strategy
        self.initial_chunk_size_bytes = initial_chunk_size_bytes
        self.max_dead_bytes_per_chunk = max_dead_bytes_per_chunk
        self.initial_growth_chunk_size_bytes = -1
        self.max_power_of_two_extend_bytes = -1
        if isinstance(max_mem, Mapping):
            if unknown := max_mem.keys() - vars(self).keys():
                raise InputError(f"an arena has no setting {unknown.pop()!r}")
            vars(self).update(max_mem)


def memory_info(gpu: int | None) -> OrtMemoryInfo:
    """The memory of the GPU with this `device_id`, or else the host's."""
    name = "Cpu" if gpu is None else "Vulkan"
    return OrtMemoryInfo(name, OrtAllocatorType.ORT_DEVICE_ALLOCATOR, gpu or 0, OrtMemType.DEFAULT)


class Place(NamedTuple):
    """An open GPU, with the names by which it was asked for."""

    device_type: str
    device_id: int
    gpu: _native.Gpu


def place(device_type: str, device_id: int) -> Place | None:
    """Opens a GPU. The host is None."""
    name = _known_type(device_type)
    return None if name == "cpu" else Place(name, device_id, _native.Gpu(_gpu_id(name, device_id)))


def _known_type(device_type: str) -> str:
    name = device_type.lower()
    if name != "cpu" and name not in _GPU_TYPES:
        raise DeviceError(f"there is no device type {device_type!r}, only {['cpu', *_GPU_TYPES]}")
    return name


@functools.cache
def _gpu_id(device_type: str, device_id: int) -> str:
    ids = [gpu.id for gpu in compat.gpus(with_software=device_type == "vulkan")]
    if not 0 <= device_id < len(ids):
        raise DeviceError(f"there is no device_id {device_id} of the type {device_type!r}: its devices are {ids}")
    return ids[device_id]
