"""The `onnx.backend` adapter, under ONNX's own test runner."""

from __future__ import annotations

import unittest
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test import BackendTest

import ferrule
from ferrule import InferenceSession, backend
from models import ARITHMETIC, REPOSITORY


class Runner(BackendTest):
    """ONNX's own compares a sequence's tensors row by row, and so cannot take one that has no axes."""

    @classmethod
    def assert_similar_outputs(
        cls, ref_outputs: Sequence[Any], outputs: Sequence[Any], rtol: float, atol: float, model_dir: str | None = None
    ) -> None:
        assert len(outputs) == len(ref_outputs)
        for expected, got in zip(ref_outputs, outputs, strict=True):
            assert isinstance(got, list) == isinstance(expected, list)
            wanted, own = (expected, got) if isinstance(expected, list) else ([expected], [got])
            super().assert_similar_outputs(wanted, own, rtol, atol, model_dir)


class SeededBackend(backend.Backend):
    """Without a seed, a case that is listed for its random numbers would pass now and then."""

    @classmethod
    def prepare(cls, model: Any, device: str | None = "CPU", **kwargs: Any) -> backend.BackendRep:
        return super().prepare(model, device, seed=0, **kwargs)


def status(case: unittest.TestCase) -> str:
    """How a case ends, in the words of `ferrule check`."""
    try:
        case.debug()
    except ferrule.UnsupportedError:
        return "unsupported"
    except AssertionError:
        return "wrong"
    except ferrule.FerruleError as error:
        return f"error: {error}"
    return "pass"


def test_the_runner_agrees_with_ferrule_check() -> None:
    """`cargo xtask test` holds `ferrule check` to the same list."""
    lines = (REPOSITORY / "xtask/known-failures/cpu.txt").read_text(encoding="utf-8").splitlines()
    known = {line.split()[0]: line.split()[1] for line in lines if not line.startswith("#")}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow or divide by zero on purpose
        cases = Runner(SeededBackend, __name__).test_cases["OnnxBackendNodeModelTest"]
    names = [name for name in unittest.defaultTestLoader.getTestCaseNames(cases) if name.endswith("_cpu")]
    statuses = {name.removesuffix("_cpu"): status(cases(name)) for name in names}
    assert {name: own for name, own in statuses.items() if own != "pass"} == known


def test_inputs_and_outputs_go_by_name_or_in_order(device: str) -> None:
    assert backend.supports_device(device.upper()) and not backend.supports_device("CUDA")
    model, row = backend.prepare(onnx.load_from_string(ARITHMETIC), device), np.array([[1, 2, 3]], np.float32)
    assert model.run([row, row])[0].tolist() == [[2, 4, 6]]
    assert model.run({"b": row, "a": row})["product"].tolist() == [[1, 4, 9]]


def test_a_model_may_be_a_path_its_bytes_or_a_session(tmp_path: Path) -> None:
    path, row = tmp_path / "model.onnx", np.array([[1, 2, 3]], np.float32)
    path.write_bytes(ARITHMETIC)
    for model in (path, ARITHMETIC, InferenceSession(path), backend.prepare(path)):
        assert backend.run(model, [row, row])[0].tolist() == [[2, 4, 6]]


def test_a_node_runs_alone() -> None:
    node = onnx.helper.make_node("Clip", ["x", "", "most"], ["y"])
    assert backend.run_node(node, [np.array([1, 5], np.int32), np.int32(3)])[0].tolist() == [1, 3]
