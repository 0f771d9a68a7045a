"""Drawing one node at random, and making a case of it with a reference engine's results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from ..build import Array, Case, Rng, Values, declare, normal

T = TypeVar("T")

# How often a node is drawn again when ONNX Runtime refuses it.
ATTEMPTS = 40


@dataclass
class Stored:
    """An operand that is an initialiser and not an input."""

    value: Array


Operand = Array | Stored | None


class NodeSpec:
    """One node. An operator's name starts with its domain, and an attribute that is None is left out."""

    def __init__(self, op: str, opset: int, /, *operands: Operand, outputs: int = 1, **attributes: Any) -> None:
        self.domain, _, self.op = op.rpartition(".")
        self.opset = opset
        self.operands = list(operands)
        self.outputs = outputs
        self.attributes = attributes
        while self.operands and self.operands[-1] is None:
            self.operands.pop()


class Draw:
    """Random choices."""

    def __init__(self, rng: Rng) -> None:
        self.rng = rng

    def one_of(self, *choices: T) -> T:
        return choices[self.rng.integers(len(choices))]

    def flag(self) -> int:
        return self.one_of(0, 1)

    def maybe(self, value: T) -> T | None:
        return value if self.flag() else None

    def between(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high + 1))

    def several(self, count: int, low: int, high: int) -> list[int]:
        return [self.between(low, high) for _ in range(count)]

    def shape(self, min_rank: int = 1, min_size: int = 1) -> list[int]:
        return self.several(self.between(min_rank, 4), min_size, 5)

    def axis(self, rank: int, opset: int = 11) -> int:
        """Axes may count from the end since opset 11."""
        return self.between(-rank if opset >= 11 else 0, rank - 1)

    def axes(self, rank: int, opset: int = 11) -> list[int]:
        chosen = self.rng.permutation(rank)[: self.between(1, rank)]
        return [int(axis) - rank * self.flag() * (opset >= 11) for axis in chosen]

    def floats(self, *shape: int, scale: float = 1.0) -> Array:
        return normal(self.rng, *shape, scale=scale)

    def scales(self, *shape: int) -> Array:
        return np.asarray(self.rng.uniform(0.01, 0.05, shape), np.float32)

    def integers(self, low: int, high: int, *shape: int, dtype: Any = np.int64) -> Array:
        return np.asarray(self.rng.integers(low, high + 1, shape), dtype)

    def numbers(self, *shape: int) -> Array:
        """Small whole numbers, with ties, of one of the common types."""
        return self.integers(-4, 4, *shape, dtype=self.one_of(np.float32, np.float32, np.int32, np.int64))

    def weight(self, value: Array) -> Array | Stored:
        """An operand that is usually stored."""
        return Stored(value) if self.between(0, 3) else value

    def indices(self, values: int | Sequence[int]) -> Array | Stored:
        return self.weight(np.array(values, np.int64))


# ONNX Runtime's long transforms are inexact, and it misreads a half spectrum that is cut or padded.
NEEDS_ONNX_EVALUATOR = ("DFT", "STFT")

Maker = Callable[[Draw], NodeSpec | Case]


def case_of(make: Maker, rng: Rng) -> Case:
    """The first node or graph drawn that ONNX Runtime runs. Some sizes of its inputs are declared free."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    onnxruntime.set_default_logger_severity(4)
    for _ in range(ATTEMPTS):
        drawn = make(Draw(rng))
        case = without_results(drawn, Draw(rng)) if isinstance(drawn, NodeSpec) else drawn
        names = [output.name for output in case.model.graph.output]
        try:
            session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
            if isinstance(drawn, NodeSpec) and drawn.op in NEEDS_ONNX_EVALUATOR:
                session = ReferenceEvaluator(case.model)
            for feed, results in case.data_sets:
                results |= zip(names, session.run(None, feed), strict=True)
        except Exception as error:  # Its errors have no common base.
            refusal = error
            continue
        for output in case.model.graph.output:
            output.CopyFrom(declare(output.name, [results[output.name]], [None] * results[output.name].ndim))
        return case
    raise RuntimeError(f"ONNX Runtime refuses every {make.__name__}") from refusal


def without_results(spec: NodeSpec, draw: Draw) -> Case:
    names = ["" if operand is None else f"x{index}" for index, operand in enumerate(spec.operands)]
    operands = dict(zip(names, spec.operands, strict=True))
    feed: Values = {name: value for name, value in operands.items() if isinstance(value, np.ndarray)}
    weights = [numpy_helper.from_array(x.value, name) for name, x in operands.items() if isinstance(x, Stored)]
    inputs = [declare(name, [x], [draw.one_of(size, size, None) for size in x.shape]) for name, x in feed.items()]
    outputs = [f"y{index}" for index in range(spec.outputs)]
    node = helper.make_node(spec.op, names, outputs, domain=spec.domain, **spec.attributes)
    graph = helper.make_graph(
        [node], "main", inputs, [helper.make_empty_tensor_value_info(y) for y in outputs], weights
    )
    opsets = [helper.make_opsetid("", spec.opset), helper.make_opsetid("com.microsoft", 1)]
    return Case(helper.make_model(graph, opset_imports=opsets, ir_version=10), [(feed, {})])
