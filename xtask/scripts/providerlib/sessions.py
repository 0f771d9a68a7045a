"""Sessions of ONNX Runtime on ferrule's provider, registered in the official way."""

from __future__ import annotations

import functools
from collections import Counter
from pathlib import Path
from typing import Any

import onnxruntime as ort

import ferrule.provider


@functools.cache
def devices() -> dict[str, Any]:
    """The provider's devices, by ferrule's names for them. `vulkan` is the first GPU."""
    ort.register_execution_provider_library(ferrule.provider.NAME, ferrule.provider.get_library_path())
    found = {own.ep_metadata["device"]: own for own in ort.get_ep_devices() if own.ep_name == ferrule.provider.NAME}
    return found | ({"vulkan": found["vulkan:0"]} if "vulkan:0" in found else {})


def open_session(model: Path, memory: str, options: dict[str, str]) -> Any:
    """`memory` is the device that holds the inputs and outputs, and by default runs the model."""
    session_options = ort.SessionOptions()
    session_options.log_severity_level = 4
    session_options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session_options.add_provider_for_devices([devices()[memory]], options)
    return ort.InferenceSession(model, session_options, enable_fallback=False)


def operators_left(session: Any) -> Counter[str]:
    """The nodes that ONNX Runtime runs itself, by operator."""
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name != ferrule.provider.NAME]
    return Counter(node.op_type for part in parts for node in part.get_nodes())
