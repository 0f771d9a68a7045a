"""Running a case in the standard ONNX layout through the provider."""

from __future__ import annotations

import ctypes
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, numpy_helper

from .sessions import open_session, operators_left

DEFAULT_TOLERANCE = {"rtol": 1e-3, "atol": 1e-7, "l2": np.inf}
NUMPY_TYPES = range(TensorProto.FLOAT, TensorProto.BFLOAT16)  # those that ONNX Runtime takes and gives as arrays


def read_value(path: Path, info: onnx.ValueInfoProto) -> Any:
    if info.type.HasField("sequence_type"):
        return numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
    if info.type.HasField("optional_type"):
        return numpy_helper.to_optional(onnx.OptionalProto.FromString(path.read_bytes()))
    return numpy_helper.to_array(onnx.load_tensor(path))


def has_numpy_type(info: onnx.ValueInfoProto) -> bool:
    return not info.type.HasField("tensor_type") or info.type.tensor_type.elem_type in NUMPY_TYPES


def to_ort_value(array: np.ndarray) -> Any:
    tensor = numpy_helper.from_array(array)
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, tensor.data_type)
    ctypes.memmove(value.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return value


def from_ort_value(value: Any) -> np.ndarray:
    content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=content))


def difference(got: Any, expected: Any, tolerance: dict[str, float]) -> str | None:
    if expected is None or got is None:
        return None if got is expected else "only one of the optional values is empty"
    if isinstance(expected, list):
        if len(got) != len(expected):
            return f"{len(got)} values, not {len(expected)}"
        return next(filter(None, (difference(a, b, tolerance) for a, b in zip(got, expected, strict=True))), None)
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{got.dtype}{got.shape}, not {expected.dtype}{expected.shape}"
    if expected.dtype.kind in "biuO":
        return None if np.array_equal(got, expected) else f"{np.sum(got != expected)} elements differ"
    got = got.astype(np.float64)
    expected = expected.astype(np.float64)
    is_close = np.isclose(got, expected, tolerance["rtol"], tolerance["atol"], equal_nan=True)
    if not is_close.all():
        return f"{np.sum(~is_close)} of {got.size} elements differ, the first {got[~is_close][0]}"
    is_finite = np.isfinite(expected)
    error = np.linalg.norm(got[is_finite] - expected[is_finite])
    return f"off by {error:.1e}" if error and error > tolerance["l2"] * np.linalg.norm(expected[is_finite]) else None


def run(session: Any, folder: Path) -> str | None:
    """What is wrong with the session's results on the case's data sets."""
    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [info for info in graph.input if info.name not in weights]
    stated = folder / "data.json"
    tolerance = DEFAULT_TOLERANCE | (json.loads(stated.read_text()) if stated.exists() else {})
    data_sets = sorted(folder.glob("test_data_set_*"))
    if not data_sets:
        return "it has no data set"
    for data in data_sets:
        feed = {info.name: read_value(data / f"input_{k}.pb", info) for k, info in enumerate(inputs)}
        # Further files override initialisers, by name.
        for k in range(len(inputs), len(list(data.glob("input_*.pb")))):
            tensor = onnx.load_tensor(data / f"input_{k}.pb")
            feed[tensor.name] = numpy_helper.to_array(tensor)
        expected = [read_value(data / f"output_{k}.pb", info) for k, info in enumerate(graph.output)]
        # The first run may compile, and only the next one knows its outputs' shapes and writes straight to them.
        for _ in range(2):
            if all(map(has_numpy_type, [*inputs, *graph.output])):
                got = session.run(None, feed)
            else:
                values = {name: to_ort_value(array) for name, array in feed.items()}
                got = [from_ort_value(value) for value in session.run_with_ort_values(None, values)]
            if found := difference(got, expected, tolerance):
                return f"{data.name}: {found}"
    return None


def is_valid_for_onnxruntime(model: Path) -> bool:
    """Whether ONNX Runtime by itself gets as far as looking for kernels."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    try:
        ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:
        return "Load model from" not in str(error)
    return True


def check(folder: Path, device: str) -> dict[str, str]:
    """A line like that of `ferrule check --json`. `provider.py --help` explains the statuses."""

    def line(status: str, message: object) -> dict[str, str]:
        return {"case": folder.name, "status": status, "message": " ".join(str(message).split())[:300]}

    try:
        session = open_session(folder / "model.onnx", device, {"strict": "1", "seed": "0"})
    except Exception as error:
        return line("error" if is_valid_for_onnxruntime(folder / "model.onnx") else "unsupported", error)
    try:
        found = run(session, folder)
    except Exception as error:
        return line("error", error)
    if found:
        return line("wrong", found)
    left = operators_left(session)
    return line("shared", f"ONNX Runtime runs {', '.join(sorted(left))}") if left else line("pass", "")
