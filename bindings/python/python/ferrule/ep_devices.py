"""Devices as ONNX Runtime lists them, and its policies for choosing one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from . import _native, compat
from ._settings import Settings
from .errors import InputError
from .memory import OrtDeviceMemoryType, OrtMemoryInfo, memory_info
from .reports import Device, devices


class OrtHardwareDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    NPU = 2


class OrtExecutionProviderDevicePolicy(IntEnum):
    """`PREFER_GPU` and `MAX_PERFORMANCE` choose the best real GPU if there is one, and the others the CPU."""

    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


@dataclass(frozen=True)
class OrtHardwareDevice:
    """A processor. Its `metadata` has its name; the vendor is not known."""

    type: OrtHardwareDeviceType
    device_id: int
    metadata: dict[str, str]
    vendor: str = ""
    vendor_id: int = 0


@dataclass(frozen=True)
class OrtEpDevice:
    """A device with the provider that runs on it."""

    ep_name: str
    ep_options: dict[str, str]
    ep_metadata: dict[str, str]
    device: OrtHardwareDevice
    ep_vendor: str = "ferrule"

    def memory_info(self, memory_type: OrtDeviceMemoryType) -> OrtMemoryInfo:
        """Its own memory, or the host's."""
        is_gpu = self.device.type == OrtHardwareDeviceType.GPU
        return memory_info(self.device.device_id if is_gpu and memory_type == OrtDeviceMemoryType.DEFAULT else None)


SelectionDelegate = Callable[[Sequence[OrtEpDevice], dict[str, str], dict[str, str], int], Sequence[OrtEpDevice]]


def get_ep_devices() -> list[OrtEpDevice]:
    """The CPU, then each real GPU."""
    return [describe(devices()[0]), *map(describe, compat.gpus())]


def describe(device: Device) -> OrtEpDevice:
    """One of ferrule's devices. Any that is not a Vulkan device of its own counts as the CPU."""
    ids = [gpu.id for gpu in compat.gpus(with_software=True)] if device.id.startswith("vulkan") else []
    metadata = {"version": _native.VERSION}
    if device.id not in ids:
        hardware = OrtHardwareDevice(OrtHardwareDeviceType.CPU, 0, {"Description": device.name})
        return OrtEpDevice(compat.CPU, {}, metadata, hardware)
    hardware = OrtHardwareDevice(OrtHardwareDeviceType.GPU, ids.index(device.id), {"Description": device.name})
    return OrtEpDevice(compat.VULKAN, {"device_id": str(hardware.device_id)}, metadata, hardware)


def select(
    policy: OrtExecutionProviderDevicePolicy | SelectionDelegate, settings: Settings
) -> tuple[str, dict[str, str]]:
    """The provider that a policy chooses for a model, with its options."""
    if not callable(policy):
        fastest = (OrtExecutionProviderDevicePolicy.PREFER_GPU, OrtExecutionProviderDevicePolicy.MAX_PERFORMANCE)
        return (compat.FERRULE if policy in fastest else compat.CPU), {}
    header, properties = _native.read_metadata(settings)
    listed = get_ep_devices()
    chosen = policy(listed, {**header, **properties}, {}, len(listed))
    if not chosen:
        raise InputError("the selection delegate has chosen no device")
    return chosen[0].ep_name, chosen[0].ep_options
