"""Each mistake raises its own class, and names its cause."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np
import pytest

import ferrule
from ferrule import DeviceError, InputError, ModelError, UnsupportedError
from models import ARITHMETIC, LOOKUP, identity, parse

ROW = np.ones((1, 3), np.float32)


@pytest.mark.parametrize(
    ("model", "options", "error", "cause"),
    [
        ("absent.onnx", {}, ModelError, "absent.onnx"),
        (ARITHMETIC[:40], {}, ModelError, "truncated"),
        (b"", {}, ModelError, "empty"),
        (parse("g (float[2] x) => (float[2] y) { y = other.Frobnicate(x) }"), {}, UnsupportedError, "Frobnicate"),
        (parse("g (float[2, 3] x) => (float[] y) { y = MatMul(x, x) }"), {}, ModelError, "cannot multiply"),
        (7, {}, TypeError, "a path or bytes, not int"),
        (ARITHMETIC, {"device": "tpu"}, DeviceError, "tpu"),
        (ARITHMETIC, {"threads": 0}, InputError, "threads"),
        (ARITHMETIC, {"precision": "f8"}, InputError, "f16"),
        (ARITHMETIC, {"tune": "hard"}, InputError, "exhaustive"),
        (ARITHMETIC, {"split": "sideways"}, InputError, "sideways"),
        (ARITHMETIC, {"micro_batches": 2}, InputError, "needs a split"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_session_is_refused(model: Any, options: dict[str, Any], error: type[Exception], cause: str) -> None:
    with pytest.raises(error, match=cause):
        ferrule.InferenceSession(model, **options)


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({"a": ROW}, '"b".* is missing'),
        ({"a": ROW, "b": None}, '"b".* is missing'),
        ({"a": ROW, "b": ROW, "c": ROW}, 'no input "c"'),
        ({"a": ROW, 1: ROW}, "not a string"),
        ({"a": ROW, "b": ROW.astype(np.float64)}, "not f64"),
        ({"a": ROW, "b": ROW[0]}, r"not f32 \[3\]"),
        ({"a": ROW, "b": ROW[:, :2]}, r"\[1, 2\]"),
        ({"a": np.ones((2, 3), np.float32), "b": np.ones((5, 3), np.float32)}, "Add"),
        ({"a": ROW, "b": ROW.astype(np.complex64)}, '"b": no tensor holds complex64'),
        ({"a": ROW, "b": "text"}, '"b" must be f32 .* not string'),
        ({"a": ROW, "b": object()}, '"b": an array of objects must hold strings'),
        ({"a": ROW, "b": [[1, 2, 3], [4]]}, '"b"'),
    ],
)
def test_feeds_are_refused_and_the_session_lives_on(feeds: dict[str, Any], cause: str) -> None:
    session = ferrule.InferenceSession(ARITHMETIC)
    with pytest.raises(InputError, match=cause):
        session.run(None, feeds)
    assert session.run(["sum"], {"a": ROW, "b": ROW})[0].tolist() == [[2, 2, 2]]


def test_values_are_refused(device: str) -> None:
    with pytest.raises(InputError, match=r"Gather.*out of range"):
        ferrule.InferenceSession(LOOKUP, device=device).run(None, {"index": [3]})
    for element, value in [("int64", 0.5), ("uint8", 256)]:
        with pytest.raises(InputError, match=f"{element} cannot hold"):
            ferrule.InferenceSession(identity(element), device=device).run(None, {"x": value})


def test_outputs_must_exist() -> None:
    session = ferrule.InferenceSession(LOOKUP)
    with pytest.raises(InputError, match='no output "z"'):
        session.run(["z"], {"index": [0]})
    with pytest.raises(InputError, match='no output "z"'):
        session.run(None, {"index": [0]}, keep=["z"])


def test_a_result_beyond_all_memory_is_a_memory_error() -> None:
    model = parse("g (float[1] x, int64[1] shape) => (float[n] y) { y = Expand(x, shape) }")
    with pytest.raises(MemoryError):
        ferrule.InferenceSession(model, device="cpu").run(None, {"x": [1], "shape": [2**58]})


def test_an_error_crosses_to_another_process() -> None:
    with pytest.raises(ferrule.FerruleError) as caught:
        ferrule.InferenceSession("absent.onnx")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert type(copy) is ModelError and str(copy) == str(caught.value)
