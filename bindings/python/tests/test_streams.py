"""State that stays on the device."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ferrule
from ferrule import InputError
from models import ARITHMETIC, DECODER, parse, profiling, transferred_bytes

TOKENS = np.random.default_rng(0).random((2, 6, 4), np.float32)
CACHE = "present_*=past_*"


def step(position: int) -> dict[str, Any]:
    return {"x": TOKENS[:, position : position + 1]}


def expected(position: int) -> Any:
    past = {"past_key": TOKENS[:, :position], "past_value": np.tanh(TOKENS[:, :position])}
    return onnxruntime.InferenceSession(DECODER).run(["y"], {**step(position), **past})[0]


def test_a_kv_cache_starts_empty_and_stays_on_the_device(device: str, tmp_path: Path) -> None:
    session = ferrule.InferenceSession(DECODER, profiling(tmp_path), device=device)
    stream = session.stream(CACHE)
    for position in range(6):
        (y,) = stream.run(None, step(position))
        assert_allclose(y, expected(position), atol=1e-6)
    assert_array_equal(stream.state["past_key"], TOKENS)
    assert transferred_bytes(session) == [2 * y.nbytes if device == "vulkan" else 0] * 6


def test_a_stream_is_copied_rewound_and_reset(device: str) -> None:
    stream = ferrule.InferenceSession(DECODER, device=device).stream({"present_*": "past_*"}, keep=["y"])
    stream.run(None, {"x": TOKENS[:, :3]})
    branch = stream.copy()
    stream.run(None, {"x": -TOKENS[:, :2]})
    (y,) = branch.run(None, step(3))
    assert isinstance(y, ferrule.Value)
    assert_allclose(y, expected(3), atol=1e-6)
    stream.rewind(3)
    assert_allclose(stream.run(["y"], step(2))[0], expected(2), atol=1e-6)
    stream.reset()
    assert stream.state == {}
    assert_array_equal(stream.run(["present_key"], step(5))[0], step(5)["x"])


def test_a_given_state_counts_in_the_first_step_only(device: str) -> None:
    stream = ferrule.InferenceSession(ARITHMETIC, device=device).stream(["sum=a"])
    feed = {"a": [[10, 20, 30]], "b": [[1, 2, 3]]}
    assert [stream.run(["sum"], feed)[0].tolist() for _ in range(2)] == [[[11, 22, 33]], [[12, 24, 36]]]


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_the_state_does_not_follow_a_feed(device: str) -> None:
    model = parse("g (float[1] x, float[1] old) => (float[1] y, float[1] new) { y = Identity(old) new = Identity(x) }")
    stream, x = ferrule.InferenceSession(model, device=device).stream("new=old"), np.ones(1, np.float32)
    delayed = []
    for _ in range(3):
        delayed += stream.run(None, {"x": x})[0].tolist()
        x += 1
    assert delayed == [0, 1, 2]


def test_mistakes_leave_the_state_as_it_was() -> None:
    session = ferrule.InferenceSession(DECODER)
    for state, cause in [("present_key", "OUTPUT=INPUT"), ("y=z", 'no input "z"'), ("z*=past_*", 'no output "z')]:
        with pytest.raises(InputError, match=cause):
            session.stream(state)
    stream = session.stream(CACHE)
    stream.run(None, step(0))
    with pytest.raises(InputError, match="Concat"):
        stream.run(None, {"x": TOKENS[:1, :1]})
    for positions in (2, -1):
        with pytest.raises(InputError, match="cannot rewind"):
            stream.rewind(positions)
    assert_allclose(stream.run(None, step(1))[0], expected(1), atol=1e-6)
