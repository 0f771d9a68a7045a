"""Descriptions of devices, models and runs."""

from __future__ import annotations

from dataclasses import dataclass, field

from . import _native


@dataclass(frozen=True)
class Device:
    """A device. Sizes are in bytes, where they are known."""

    id: str
    """What `device=` takes, such as "cpu" or "vulkan:0"."""
    name: str
    is_gpu: bool
    """False for the CPU and for a software driver."""
    features: list[str]
    total_memory: int | None
    free_memory: int | None
    is_discrete: bool = False
    """Whether it is a GPU with memory of its own."""


def devices() -> list[Device]:
    """The CPU, then each Vulkan device."""
    return [Device(**device) for device in _native.devices()]


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as the model declares it."""

    name: str
    type: str
    """Such as "tensor(float)" or "seq(tensor(int64))"."""
    shape: list[int | str | None]
    """For each axis its size, or else its label if it has one."""
    optional: bool


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says about itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Split:
    """A partition of a model: the part that one device runs."""

    device: str
    is_fallback: bool
    """Whether it runs here because the session's first device does not support it."""
    operators: dict[str, int]
    """The number of the model's nodes, by operator."""
    kernels: list[str]


@dataclass(frozen=True)
class OrtEpAssignedNode:
    """A node of the model."""

    name: str
    op_type: str


@dataclass(frozen=True)
class OrtEpAssignedSubgraph:
    """A partition, as ONNX Runtime describes one."""

    ep_name: str
    _nodes: list[OrtEpAssignedNode] = field(repr=False)

    def get_nodes(self) -> list[OrtEpAssignedNode]:
        """The nodes that it runs, wholly or in part. Those that compiling has removed are in no partition."""
        return list(self._nodes)


@dataclass(frozen=True)
class Kernel:
    """One kernel of a run, timed by its device's own clock."""

    name: str
    device: str
    nodes: list[str]
    """The model's nodes that were fused into it."""
    ms: float
    gflops: float
    gbps: float


@dataclass(frozen=True)
class Profile:
    """Where the time of a run goes. Each time is the median of several runs."""

    ms: float
    upload_ms: float
    download_ms: float
    kernels: list[Kernel]
    """In execution order."""
    diagnosis: list[str]
    """The bottlenecks, in plain sentences."""
    trace: str = field(repr=False)
    """The JSON of a trace that Chrome and Perfetto open."""
