"""Writing and reading models with their test data, in the standard ONNX layout."""

from __future__ import annotations

import json
import shutil
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

Feed = dict[str, np.ndarray]

RTOL = 1e-3
NOTE = "note.txt"  # beside a model that stands in for another


@dataclass(frozen=True)
class Model:
    about: str
    build: Callable[[Path], object]  # writes the model to the given path
    feeds: Callable[[Path], list[Feed]]  # given that path, the inputs of each data set
    exported: bool = True  # needs PyTorch
    atol: float = 1e-4  # every element: |got - expected| <= atol + RTOL * |expected|
    l2: float = 1e-3  # every output: norm(got - expected) <= l2 * norm(expected)


def session(path: Path | str) -> ort.InferenceSession:
    """The reference engine: the graph is run as written."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def write_values(folder: Path, stem: str, protos: Sequence[Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for k, proto in enumerate(protos):
        (folder / f"{stem}_{k}.pb").write_bytes(proto.SerializeToString())


def read_tensors(folder: Path, stem: str) -> Feed:
    count = len(list(folder.glob(f"{stem}_*.pb")))
    tensors = [onnx.load_tensor(folder / f"{stem}_{k}.pb") for k in range(count)]
    return {tensor.name: numpy_helper.to_array(tensor).copy() for tensor in tensors}


def get(name: str, model: Model, root: Path) -> Path:
    """Make root/name unless it exists. The folder appears only once it is complete."""
    folder = root / name
    scratch = root / f".{name}.partial"
    if folder.exists():
        return folder
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        path = scratch / "model.onnx"
        model.build(path)
        feeds = model.feeds(path)
        reference = session(path)
        for n, feed in enumerate(feeds):
            data = scratch / f"test_data_set_{n}"
            results = zip(reference.run(None, feed), reference.get_outputs(), strict=True)
            write_values(data, "input", [numpy_helper.from_array(feed[i.name], i.name) for i in reference.get_inputs()])
            write_values(data, "output", [numpy_helper.from_array(value, o.name) for value, o in results])
        (scratch / "data.json").write_text(json.dumps({"rtol": RTOL, "atol": model.atol, "l2": model.l2}))
        return scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def conformance(root: Path) -> None:
    """Write the onnx package's node test cases, each with its tolerances in data.json.

    operators.json, which is written last, names the operator that each case is about.
    """
    from onnx.backend.test.case.node import collect_testcases

    def encode(value: Any, info: onnx.ValueInfoProto) -> Any:
        if isinstance(value, onnx.TensorProto):
            return value
        if info.type.HasField("sequence_type"):
            return numpy_helper.from_list(value, info.name)
        if info.type.HasField("optional_type"):
            return numpy_helper.from_optional(value, info.name)
        return numpy_helper.from_array(np.asarray(value), info.name)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow or divide by zero on purpose
        cases = collect_testcases()
    operators = {}
    for case in cases:
        assert case.model is not None and case.data_sets is not None, "node cases carry their model and data"
        folder = root / case.name
        graph = case.model.graph
        for n, (inputs, outputs) in enumerate(case.data_sets):
            write_values(folder / f"test_data_set_{n}", "input", list(map(encode, inputs, graph.input)))
            write_values(folder / f"test_data_set_{n}", "output", list(map(encode, outputs, graph.output)))
        onnx.save(case.model, folder / "model.onnx")
        # The suite's own runner allows bfloat16 two units in the last place.
        coarse = any(info.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16 for info in graph.output)
        rtol = max(case.rtol, 2**-6) if coarse else case.rtol
        (folder / "data.json").write_text(json.dumps({"rtol": rtol, "atol": case.atol}))
        tested = [node for node in graph.node if node.op_type != "Constant"] or graph.node
        operators[case.name] = tested[-1].op_type
    # An expanded case runs an operator's definition in terms of other operators.
    operators = {name: operators.get(name.split("_expanded")[0], own) for name, own in operators.items()}
    (root / "operators.json").write_text(json.dumps(operators, indent=0))
    print(f"{len(cases)} cases of onnx {onnx.__version__} in {root}")
