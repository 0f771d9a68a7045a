"""ONNX Runtime's options and providers, and what they mean for ferrule's devices."""

from __future__ import annotations

import operator
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from . import _arrays, _native
from ._settings import Edits, Weight
from .errors import DeviceError, FallbackWarning, InputError, UnsupportedError
from .reports import Device, devices

if TYPE_CHECKING:
    from .ep_devices import OrtEpDevice, OrtExecutionProviderDevicePolicy, SelectionDelegate
    from .lora import LoraAdapter
    from .ort_value import OrtValue

CPU = "CPUExecutionProvider"
VULKAN = "VulkanExecutionProvider"
FERRULE = "FerruleExecutionProvider"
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
    """Has ONNX Runtime's attributes and no others. Those not listed here tune its executor or its log, and do nothing.

    Attributes:
        intra_op_num_threads: The CPU's threads. With 0, it gets one for each physical core.
        use_per_session_threads: If false, that number is the one of `set_global_thread_pool_sizes`.
        optimized_model_filepath: Where a new session writes its model: as a module if the name ends in `.ferrule`, and
            else in the format that it came in.
        enable_profiling: Times each kernel of each run, until `end_profiling`.
        profile_file_prefix: What the name of the profile's file starts with.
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
    # Each of these is replaced and never changed, so that a shallow copy is independent.
    _entries: Mapping[str, str] = field(default_factory=dict, init=False, repr=False)
    _edits: Edits = field(default=Edits(), init=False, repr=False)
    _providers: tuple[Provider, ...] = field(default=(), init=False, repr=False)
    _policy: OrtExecutionProviderDevicePolicy | SelectionDelegate | None = field(default=None, init=False, repr=False)
    # A session's copy shares this one.
    _load: _Cancellation = field(default_factory=lambda: _Cancellation(), init=False, repr=False, compare=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Sets an entry. The manual lists those that have a meaning here; the others tune ONNX Runtime's executor."""
        self._entries = {**self._entries, key: _entry(key, value)}

    def get_session_config_entry(self, key: str) -> str:
        return _look_up(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes the size of each input axis that has this label."""
        (size,) = _arrays.sizes([size])
        self._edits = replace(self._edits, labelled_sizes=_with(self._edits.labelled_sizes, name, size))

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fixes the size of each input axis that has this denotation, such as "DATA_BATCH"."""
        (size,) = _arrays.sizes([size])
        self._edits = replace(self._edits, denoted_sizes=_with(self._edits.denoted_sizes, denotation.upper(), size))

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replaces a weight, in each model that has one of this name, by a copy of `value`."""
        self._edits = replace(self._edits, weights=(*self._edits.weights, _weight(name, value)))

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Gives weights that the model keeps in other files, which then need not exist. They are copied."""
        if len(names) != len(values):
            raise InputError("there must be one value for each name")
        self._edits = replace(
            self._edits, external_weights=(*self._edits.external_weights, *map(_weight, names, values))
        )

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Gives the first bytes of each buffer as the content of a data file that the model names."""
        if not len(names) == len(buffers) == len(lengths):
            raise InputError("there must be one buffer and one length for each name")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            content = bytes(buffer) if isinstance(buffer, bytes) else memoryview(buffer).tobytes()
            if not 0 <= length <= len(content):
                raise InputError(f"the buffer for {name!r} has {len(content)} bytes, not {length}")
            self._edits = replace(self._edits, external_files=_with(self._edits.external_files, name, content[:length]))

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        """Appends a provider, for sessions that are given none."""
        self._providers = (*self._providers, (name, dict(options)))

    def add_provider_for_devices(self, ep_devices: Sequence[OrtEpDevice], options: Mapping[str, str]) -> None:
        """Appends the provider of one of `get_ep_devices`."""
        if len(ep_devices) != 1:
            raise InputError("a provider takes one device: for several, give a session a `device` and a `split`")
        self.add_provider(ep_devices[0].ep_name, {**ep_devices[0].ep_options, **options})

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        """Chooses the device of sessions that are given no provider."""
        self._policy = policy

    def set_provider_selection_policy_delegate(self, delegate: SelectionDelegate) -> None:
        """Lets a function choose it, from the devices, the model's metadata, the runtime's and the most to return."""
        self._policy = delegate

    def has_providers(self) -> bool:
        return bool(self._providers) or self._policy is not None

    def set_load_cancellation_flag(self, value: bool) -> None:
        """Set it, from any thread, to end the loading of sessions that have these options with `CancelledError`."""
        self._load.set(value)

    def register_custom_ops_library(self, path: str) -> None:
        raise UnsupportedError(f"{path} has kernels for ONNX Runtime itself: use it there, with ferrule.provider")


class RunOptions:
    """A cancel handle and LoRA adapters for the runs that are given it. Its other attributes do nothing."""

    __slots__ = (
        "_adapters",
        "_entries",
        "_runs",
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
        self._adapters: list[LoraAdapter] = []
        self._entries: dict[str, str] = {}
        self._runs = _Cancellation()

    @property
    def terminate(self) -> bool:
        """Set it, from any thread, to end those runs with `CancelledError`. Clear it to use the options again."""
        return self._runs.is_set

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._runs.set(value)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Sets an entry. With "memory.enable_memory_arena_shrinkage", idle memory is freed after each run."""
        self._entries[key] = _entry(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return _look_up(self._entries, key)

    def add_active_adapter(self, adapter: LoraAdapter) -> None:
        """Feeds the adapter's parameters to each run."""
        self._adapters.append(adapter)


class _Cancellation:
    """A flag that stops work. A pickle or a deep copy of it is clear."""

    def __init__(self) -> None:
        self.is_set = False
        self.interrupt = _native.Interrupt()

    def __reduce__(self) -> tuple[type[_Cancellation], tuple[()]]:
        return _Cancellation, ()

    def set(self, value: bool) -> None:
        if value:
            self.interrupt.cancel()
        elif self.is_set:
            self.interrupt = _native.Interrupt()
        self.is_set = bool(value)


class _NoSuchEntry(InputError, KeyError, RuntimeError):
    """A config entry has not been set. ONNX Runtime raises `RuntimeError` for that."""


def _entry(key: object, value: object) -> str:
    if not isinstance(key, str) or not isinstance(value, str):
        raise TypeError(f"a config entry is two strings, not {key!r} and {value!r}")
    return value


def _look_up(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise _NoSuchEntry(f"there is no config entry {key}")
    return entries[key]


def _with(pairs: tuple[tuple[str, Any], ...], key: str, value: Any) -> tuple[tuple[str, Any], ...]:
    return tuple({**dict(pairs), key: value}.items())


def _weight(name: str, value: OrtValue) -> Weight:
    buffer = _native.Buffer.copy_of(getattr(value, "_content", value))
    shape, element_type, _, _ = _native.describe(buffer)
    return Weight(name, element_type, shape, buffer.to_bytes())


_seed: int | None = None


def set_seed(seed: int | None) -> None:
    """Seeds the random operators of all later sessions. With None, each session gets a new seed again."""
    global _seed
    _seed = None if seed is None else operator.index(seed) % 2**64


def default_seed() -> int | None:
    """What `set_seed` was last given."""
    return _seed


def set_default_logger_severity(severity: int) -> None:
    """Has no effect: the package writes no log, and uses `warnings`."""


def get_device() -> str:
    """Whether the machine has a real "GPU", or only its "CPU"."""
    return "GPU" if gpus() else "CPU"


def get_available_providers() -> list[str]:
    """The providers that have a device here, the best first."""
    return [VULKAN, CPU] if gpus() else [CPU]


def get_all_providers() -> list[str]:
    """The providers that a session can report, whether they have a device here or not."""
    return [VULKAN, CPU]


def gpus(with_software: bool = False) -> list[Device]:
    """What a `device_id` is an index into: discrete GPUs, then integrated ones, and then maybe software drivers."""
    listed = [device for device in devices() if device.is_gpu or (with_software and device.id != "cpu")]
    return sorted(listed, key=lambda device: (not device.is_gpu, not device.is_discrete))


def provider_of(device: str) -> str:
    """The name of the provider for one of ferrule's devices."""
    return VULKAN if "vulkan" in device else CPU


def with_options(
    providers: Sequence[Provider], options: Sequence[Mapping[str, Any]] | None
) -> list[tuple[str, dict[str, str]]]:
    """Each provider with its options as text, from either way to give them."""
    if isinstance(providers, str):
        providers = [providers]
    if options and (isinstance(options, Mapping) or len(providers) != len(options)):
        raise InputError("provider_options must have one entry for each provider")
    pairs = []
    for position, provider in enumerate(providers):
        match (provider, options[position] if options else {}) if isinstance(provider, str) else provider:
            case (str(name), Mapping() | None as own):
                pairs.append((name, {str(key): str(value) for key, value in (own or {}).items()}))
            case _:
                raise InputError(f"a provider is a name, with or without a dict of options, unlike {provider!r}")
    return pairs


def first_available(providers: Sequence[tuple[str, dict[str, str]]]) -> tuple[str, dict[str, str]]:
    """The first provider that has a device here, or else the CPU's. Any GPU's provider stands for Vulkan."""
    for name, options in providers:
        if name in (CPU, FERRULE) or (name in _GPUS and gpus()):
            return name, options
        reason = "no GPU has a Vulkan driver here" if name in _GPUS else "ferrule has no equivalent"
        warnings.warn(f"skipping {name}: {reason}", FallbackWarning, stacklevel=4)
    return CPU, {}


def device_for(providers: Sequence[Provider], options: Sequence[Mapping[str, Any]] | None) -> str:
    """The device of the first provider that has one here."""
    name, own = first_available(with_options(providers, options))
    if name == CPU:
        return "cpu"
    if "device_id" not in own:
        return own.get("device", "auto") if name in (FERRULE, VULKAN) else "auto"
    ids = [device.id for device in gpus()]
    index = _parse(name, "device_id", own["device_id"], int)
    if not 0 <= index < len(ids):
        raise DeviceError(f"{name} has no device_id {index}: the GPUs are {ids}")
    return str(ids[index])


def _flag(text: str) -> bool:
    return ["0", "1", "false", "true"].index(text.lower()) % 2 == 1


_KEYWORDS: dict[str, Callable[[str], Any]] = {
    "threads": int,
    "precision": str,
    "strict": _flag,
    "tune": str,
    "split": str,
    "micro_batches": int,
    "memory_budget": int,
    "timeout": float,
    "seed": int,
}


def keywords_for(name: str, options: Mapping[str, str]) -> dict[str, Any]:
    """The keywords of a session that a provider's options stand for, other than its device.

    Most options of ONNX Runtime's own providers tune their libraries and arenas, and stand for none.
    """
    keywords: dict[str, Any] = {}
    for key, text in options.items():
        if key == "gpu_mem_limit":
            # ONNX Runtime's default, and its way to say that there is none, is the largest `size_t`.
            if 0 < (limit := _parse(name, key, text, int)) < 2**63:
                keywords["memory_budget"] = limit
        elif name in (FERRULE, VULKAN) and key in _KEYWORDS:
            keywords[key] = _parse(name, key, text, _KEYWORDS[key])
        elif name in (FERRULE, VULKAN) and key not in ("device", "device_id"):
            raise InputError(f"{name} has no option {key!r}, only {['device', 'device_id', *_KEYWORDS]}")
    return keywords


def _parse(provider: str, key: str, text: str, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(text)
    except ValueError:
        raise InputError(f"the option {key} of {provider} cannot be {text!r}") from None
