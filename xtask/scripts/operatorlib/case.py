"""The description of a case, and its model."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import ModelProto, ValueInfoProto, helper, numpy_helper

from caselib.build import Array, Rng, declare, info

ML = "ai.onnx.ml"
MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Drawn:
    """An operand that is drawn only when its case runs. It is an input of the model, or else a weight."""

    draw: Callable[[Rng], Array]
    is_weight: bool = False


# An array is a constant, and None is an operand that is left out.
Operand = Drawn | Array | None


def scaled(size: int, scale: float) -> int:
    return max(1, round(size * scale))


def normal(*shape: int, dtype: DTypeLike = np.float32, deviation: float = 1.0) -> Drawn:
    return Drawn(lambda rng: (rng.standard_normal(shape, np.float32) * deviation).astype(dtype))


def uniform(low: float, high: float, *shape: int) -> Drawn:
    return Drawn(lambda rng: rng.uniform(low, high, shape).astype(np.float32))


def integers(low: int, high: int, *shape: int, dtype: DTypeLike = np.int64) -> Drawn:
    return Drawn(lambda rng: rng.integers(low, high, shape).astype(dtype))


def flags(*shape: int, share: float = 0.5) -> Drawn:
    return Drawn(lambda rng: rng.random(shape) < share)


def constant(operand: Drawn) -> Drawn:
    return replace(operand, is_weight=True)


def weight(*shape: int, fan_in: int | None = None) -> Drawn:
    """Weights that keep the size of what they multiply. By default all axes but the first are summed over."""
    return constant(normal(*shape, deviation=(fan_in or int(np.prod(shape[1:]))) ** -0.5))


@dataclass(frozen=True)
class Case:
    op: str
    label: str
    operands: Sequence[Operand]
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: int = 1
    gives_floats: bool = False  # says so, where ONNX Runtime cannot infer it
    domain: str = ""
    opset: int = 23
    atol: float = 1e-4
    reference: Callable[..., Array] | None = None  # where ONNX Runtime is not accurate enough
    is_random: bool = False  # its results cannot be compared
    growth: float = 10  # of its work, at ten times the scale

    @property
    def name(self) -> str:
        return re.sub(r"\W+", "-", f"{self.op} {self.label}")

    def build(self) -> tuple[ModelProto, dict[str, Array]]:
        rng = np.random.default_rng(0)
        feeds: dict[str, Array] = {}
        weights: dict[str, Array] = {}
        names = ["" if operand is None else f"x{position}" for position, operand in enumerate(self.operands)]
        for name, operand in zip(names, self.operands, strict=True):
            if isinstance(operand, Drawn):
                (weights if operand.is_weight else feeds)[name] = np.asarray(operand.draw(rng))
            elif operand is not None:
                weights[name] = operand
        results = [f"y{position}" for position in range(self.outputs)]
        graph = helper.make_graph(
            [helper.make_node(self.op, names, results, domain=self.domain, **self.attributes)],
            self.name,
            [declare(name, [value]) for name, value in feeds.items()],
            [info(name) if self.gives_floats else ValueInfoProto(name=name) for name in results],
            [numpy_helper.from_array(value, name) for name, value in weights.items()],
        )
        opsets = [("", self.opset), (ML, 3), (MICROSOFT, 1)]
        imports = [helper.make_opsetid(domain, version) for domain, version in opsets if domain in ("", self.domain)]
        return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds
