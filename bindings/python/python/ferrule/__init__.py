"""Runs ONNX models and language models on CPU SIMD and on any Vulkan GPU.

The interface is ONNX Runtime's, so most scripts need only `import ferrule as onnxruntime`.
"""

from ._native import VERSION, Value
from .compat import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    set_default_logger_severity,
    set_seed,
)
from .errors import (
    BudgetError,
    CancelledError,
    DeadlineError,
    DeviceError,
    DeviceLostError,
    FallbackWarning,
    FerruleError,
    InputError,
    ModelError,
    UnsupportedError,
)
from .language_model import Generation, LanguageModel
from .reports import Device, Kernel, ModelMetadata, NodeArg, Profile, Split, devices
from .session import InferenceSession

__version__ = VERSION

__all__ = [
    "BudgetError",
    "CancelledError",
    "DeadlineError",
    "Device",
    "DeviceError",
    "DeviceLostError",
    "ExecutionMode",
    "ExecutionOrder",
    "FallbackWarning",
    "FerruleError",
    "Generation",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InputError",
    "Kernel",
    "LanguageModel",
    "ModelError",
    "ModelMetadata",
    "NodeArg",
    "Profile",
    "RunOptions",
    "SessionOptions",
    "Split",
    "UnsupportedError",
    "Value",
    "devices",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
    "set_seed",
]
