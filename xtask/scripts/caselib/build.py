"""Building small ONNX models and their data sets."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

Array = NDArray[Any]
Values = dict[str, Any]
Dims = Sequence[int | str | None]
Rng = np.random.Generator

FLOAT = TensorProto.FLOAT
INT32 = TensorProto.INT32
INT64 = TensorProto.INT64
BOOL = TensorProto.BOOL
INT64_MIN = -(2**63)
INT64_MAX = 2**63 - 1


@dataclass
class Case:
    """A model, its (inputs, expected outputs) pairs and any files that lie beside it."""

    model: ModelProto
    data_sets: list[tuple[Values, Values]]
    files: dict[str, bytes] = field(default_factory=dict)


@dataclass
class BadFile:
    """The bytes of a file to refuse, and a word that the message must contain."""

    content: bytes
    must_mention: str
    files: dict[str, bytes] = field(default_factory=dict)


def normal(rng: Rng, *shape: int, scale: float = 1.0) -> Array:
    return np.asarray(rng.standard_normal(shape) * scale, np.float32)


def uniform(rng: Rng, low: float, high: float, *shape: int) -> Array:
    return np.asarray(rng.uniform(low, high, shape), np.float32)


def f32(value: Any) -> Array:
    return np.array(value, np.float32)


def i64(value: Any) -> Array:
    return np.array(value, np.int64)


def node(op: str, inputs: str, outputs: str, **attributes: Any) -> NodeProto:
    """A node from space-separated value names, where "_" stands for an omitted one."""

    def names(text: str) -> list[str]:
        return ["" if name == "_" else name for name in text.split()]

    return helper.make_node(op, names(inputs), names(outputs), **attributes)


def info(name: str, dims: Dims | None = None, element_type: int = FLOAT) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type, dims)


def declare(name: str, samples: Sequence[Array], dims: Dims | None = None) -> ValueInfoProto:
    """Declares a value. By default, sizes that differ between the samples are symbolic."""
    if dims is None:
        dims = [
            sizes[0] if len(set(sizes)) == 1 else f"{name}_dim{axis}"
            for axis, sizes in enumerate(zip(*(sample.shape for sample in samples), strict=True))
        ]
    return info(name, dims, helper.np_dtype_to_tensor_dtype(samples[0].dtype))


def make_model(graph: GraphProto, opset: int = 17, ir_version: int = 8) -> ModelProto:
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=ir_version)


def build(
    nodes: Sequence[NodeProto],
    weights: Values,
    feeds: Sequence[Values],
    expect: Callable[..., Values],
    *,
    dims: Mapping[str, Dims] | None = None,
    opset: int = 17,
    ir_version: int = 8,
) -> Case:
    """Makes one data set per feed. Results of `expect` in float64 are stored as float32."""

    def narrow(value: Any) -> Array:
        array = np.asarray(value)
        return array.astype(np.float32) if array.dtype == np.float64 else array

    def declare_all(sets: Sequence[Values]) -> list[ValueInfoProto]:
        return [declare(name, [s[name] for s in sets], (dims or {}).get(name)) for name in sets[0]]

    results = [{name: narrow(value) for name, value in expect(**feed).items()} for feed in feeds]
    initializers = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "main", declare_all(feeds), declare_all(results), initializers)
    return Case(make_model(graph, opset, ir_version), list(zip(feeds, results, strict=True)))


def make_external(tensor: TensorProto, **entries: str | int) -> bytes:
    """Points a tensor at another file and returns the bytes that it held."""
    data = bytes(tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return data
