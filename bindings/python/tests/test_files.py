"""A session keeps its answers, whatever becomes of the model's files."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ferrule
from models import parse

FEEDS = {"index": np.array([0, 700, 999]), "axes": np.array([0])}


def lookup(seed: int, rows: int = 1000) -> onnx.ModelProto:
    """Its table is read in place, its matrix is packed, and its form depends on `axes`."""
    model = onnx.load_from_string(
        parse("""
        lookup (int64[n] index, int64[1] axes) => (float[] y) {
            rows = Gather(table, index)
            product = MatMul(rows, matrix)
            y = Unsqueeze(product, axes)
        }""")
    )
    rng = np.random.default_rng(seed)
    for name, shape in (("table", (rows, 400)), ("matrix", (400, 8))):
        model.graph.initializer.append(numpy_helper.from_array(rng.standard_normal(shape, np.float32), name))
    return model


@pytest.mark.parametrize("rows", [1000, 1], ids=["rewritten", "cut short"])
@pytest.mark.parametrize("is_external", [False, True], ids=["one file", "external data"])
def test_a_file_is_written_over(device: str, tmp_path: Path, rows: int, is_external: bool) -> None:
    path = tmp_path / "model.onnx"
    onnx.save(lookup(0), path, save_as_external_data=is_external, location="weights")
    session = ferrule.InferenceSession(path, device=device)
    before = session.run(None, FEEDS)[0]

    changed = tmp_path / "weights" if is_external else path
    changed.write_bytes(lookup(1, rows).SerializeToString())
    assert (session.run(None, FEEDS)[0] == before).all()
    with pytest.raises(ferrule.FerruleError, match=f"{changed.name}: the file has changed"):
        session.run(None, FEEDS | {"axes": np.array([1])})
    assert (session.run(None, FEEDS)[0] == before).all()


@pytest.mark.parametrize("name", ["copy.onnx", "copy.ferrule"])
def test_the_options_can_have_the_model_written(tmp_path: Path, name: str) -> None:
    model = parse("negate (float[n] x) => (float[n] y) { y = Neg(x) }")
    ferrule.InferenceSession(model, ferrule.SessionOptions(optimized_model_filepath=tmp_path / name), device="cpu")
    assert ferrule.InferenceSession(tmp_path / name, device="cpu").run(None, {"x": [2]})[0] == -2


@pytest.mark.parametrize("name", ["model.onnx", "model.ferrule"])
def test_only_a_module_may_be_written_onto_its_own_file(tmp_path: Path, name: str) -> None:
    path = tmp_path / name
    options = ferrule.SessionOptions(optimized_model_filepath=path)
    ferrule.InferenceSession(parse("negate (float[n] x) => (float[n] y) { y = Neg(x) }"), options, device="cpu")
    if name == "model.onnx":
        with pytest.raises(ferrule.FerruleError, match="would be lost"):
            ferrule.InferenceSession(path, options, device="cpu")
    else:
        assert ferrule.InferenceSession(path, options, device="cpu").run(None, {"x": [2]})[0] == -2
    assert ferrule.InferenceSession(path, device="cpu").run(None, {"x": [2]})[0] == -2
