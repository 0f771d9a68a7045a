"""Whole graphs drawn at random, to find what goes wrong only where operators meet: in fusion, layouts and sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ..build import FLOAT, INT64, INT64_MAX, Array, Case, Dims, f32, i64, info, make_model
from .sampling import Draw

# Each value is [batch, channels, height, width]. Only the channels are known when the graph is drawn.
Value = tuple[str, int]


class Net:
    """A graph that grows by layers, most of which read the one before."""

    def __init__(self, d: Draw) -> None:
        self.d = d
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []

    def op(self, kind: str, *inputs: str | Array, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self.store(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [f"v{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def store(self, value: Array) -> str:
        self.weights.append(numpy_helper.from_array(value, f"w{len(self.weights)}"))
        return str(self.weights[-1].name)

    def size(self, x: str, axis: int) -> str:
        return self.op("Gather", self.op("Shape", x), i64([axis]))

    def shape(self, *sizes: str | int) -> str:
        return self.op("Concat", *(size if isinstance(size, str) else i64([size]) for size in sizes), axis=0)

    def tokens(self, x: str, channels: int) -> str:
        return self.op("Transpose", self.op("Reshape", x, i64([0, channels, -1])), perm=[0, 2, 1])

    def image(self, tokens: str, like: str) -> str:
        shape = self.shape(self.size(like, 0), -1, self.size(like, 2), self.size(like, 3))
        return self.op("Reshape", self.op("Transpose", tokens, perm=[0, 2, 1]), shape)

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        y = self.op("MatMul", x, self.d.floats(inputs, outputs, scale=inputs**-0.5))
        return self.op("Add", y, self.d.floats(outputs)) if self.d.flag() else y

    def like(self, x: str, other: str) -> str:
        """`x` with the height and width of `other`."""
        sizes = self.shape(self.size(other, 2), self.size(other, 3))
        return self.op("Resize", x, "", "", sizes, axes=[2, 3], mode="linear")


def convolution(n: Net, x: str, channels: int) -> Value:
    size = n.d.one_of(1, 3, 3, 5)
    groups = n.d.one_of(1, 1, channels)
    out_channels = channels if groups > 1 else n.d.one_of(3, 8, 16, 20, 32)
    stride = n.d.one_of(1, 1, 2)
    w = n.d.floats(out_channels, channels // groups, size, size, scale=(channels // groups) ** -0.5 / size)
    bias = [n.d.floats(out_channels)] * n.d.flag()
    return n.op("Conv", x, w, *bias, group=groups, pads=[size // 2] * 4, strides=[stride] * 2), out_channels


def activation(n: Net, x: str, channels: int) -> Value:
    y = n.op(n.d.one_of("Relu", "Sigmoid", "Tanh", "HardSwish", "Gelu", "Erf", "Abs", "Neg", "Softplus", "Elu"), x)
    return n.op(n.d.one_of("Add", "Sub", "Max"), y, x) if n.d.flag() else y, channels


def affine(n: Net, x: str, channels: int) -> Value:
    other = n.d.floats(*n.d.one_of((), (1,), (channels, 1, 1), (1, channels, 1, 1)))
    operands: list[str | Array] = [x, other]
    return n.op(n.d.one_of("Add", "Sub", "Mul", "Min"), *operands[:: n.d.one_of(1, -1)]), channels


def normalisation(n: Net, x: str, channels: int) -> Value:
    gain, shift, mean, variance = (np.abs(n.d.floats(channels)) + 0.5 for _ in range(4))
    axes = i64(n.d.one_of([1], [3], [2, 3], [1, 2, 3]))
    match n.d.between(0, 3):
        case 0:
            return n.op("BatchNormalization", x, gain, shift, mean, variance), channels
        case 1:
            return n.op("InstanceNormalization", x, gain, shift, epsilon=0.1), channels
        case 2:
            return n.op("Softmax", x, axis=n.d.axis(4)), channels
    centered = n.op("Sub", x, n.op("ReduceMean", x, axes)) if n.d.flag() else x
    spread = n.op("Add", n.op("ReduceMean", n.op("Pow", centered, f32(2)), axes), f32(0.1))
    return n.op("Div", centered, n.op("Sqrt", spread)), channels


def pooling(n: Net, x: str, channels: int) -> Value:
    if n.d.flag():
        statistic = n.op(n.d.one_of("ReduceMean", "ReduceMax"), x, i64(n.d.one_of([1], [2], [3], [2, 3], [0])))
        return n.op("Mul", x, n.op("Sigmoid", statistic)), channels
    window = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": n.d.several(2, 1, 2), "ceil_mode": n.d.flag()}
    return n.op(n.d.one_of("MaxPool", "AveragePool"), x, **window), channels


def view(n: Net, x: str, channels: int) -> Value:
    axis = n.d.between(2, 3)
    kept = n.d.between(1, channels)
    match n.d.between(0, 5):
        case 0:
            return n.op("Transpose", x, perm=[0, 1, 3, 2]), channels
        case 1:
            return n.op("Slice", x, i64([-kept]), i64([INT64_MAX]), i64([1])), kept
        case 2:
            start, end, step = n.d.one_of((0, INT64_MAX, 2), (-1, -INT64_MAX, -1), (0, 5, 1), (-3, 99, 1))
            return n.op("Slice", x, i64([start]), i64([end]), i64([axis]), i64([step])), channels
        case 3:
            return n.op(
                "Pad", x, i64(n.d.several(4, 0, 2)), "", i64([2, 3]), mode=n.d.one_of("constant", "edge")
            ), channels
        case 4:
            return n.op("Gather", x, n.d.integers(-channels, channels - 1, kept), axis=1), kept
    return n.op("Concat", x, n.op("Neg", x), axis=axis), channels


def regrouping(n: Net, x: str, channels: int) -> Value:
    if channels % 4 == 0 and n.d.flag():
        return n.op("DepthToSpace", x, blocksize=2, mode=n.d.one_of("DCR", "CRD")), channels // 4
    odd = n.op("Mod", n.shape(n.size(x, 2), n.size(x, 3)), i64(2))
    return n.op("SpaceToDepth", n.op("Pad", x, n.shape(0, 0, 0, 0, 0, 0, odd)), blocksize=2), channels * 4


def attention(n: Net, x: str, channels: int) -> Value:
    heads = n.d.between(1, 3)
    width = n.d.one_of(4, 16)
    tokens = n.tokens(x, channels)
    split = [n.op("Reshape", n.linear(tokens, channels, heads * width), i64([0, 0, heads, width])) for _ in range(3)]
    orders = [[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]]
    q, k, v = (n.op("Transpose", part, perm=order) for part, order in zip(split, orders, strict=True))
    scores = n.op(n.d.one_of("Mul", "Div"), n.op("MatMul", q, k), f32(n.d.one_of(0.5, 2)))
    if n.d.flag():
        places = n.op("Range", i64(0), n.op("Squeeze", n.size(tokens, 1)), i64(1))
        is_later = n.op("Greater", places, n.op("Unsqueeze", places, i64([1])))
        never = f32(n.d.one_of(-np.inf, -1e4, np.finfo(np.float32).min))
        added = n.op("Add", scores, n.op("Where", is_later, never, f32(0)))
        scores = n.d.one_of(added, n.op("Where", is_later, never, scores))
    y = n.op("Transpose", n.op("MatMul", n.op("Softmax", scores), v), perm=[0, 2, 1, 3])
    return n.image(n.op("Reshape", y, i64([0, 0, -1])), x), heads * width


def feed_forward(n: Net, x: str, channels: int) -> Value:
    tokens = n.tokens(x, channels)
    width = n.d.one_of(5, 32)
    normal = n.op("LayerNormalization", tokens, n.d.floats(channels), n.d.floats(channels), epsilon=0.1)
    hidden = n.op("Mul", n.op("Sigmoid", n.linear(normal, channels, width)), n.linear(normal, channels, width))
    return n.image(n.op("Add", tokens, n.linear(hidden, width, channels)), x), channels


def branch(n: Net, x: str, channels: int) -> Value:
    """An `If` on a size or on data, whose sides read the graph around them."""
    sides = [helper.make_node(kind, [x], [f"{kind}{len(n.nodes)}"]) for kind in ("Tanh", "Relu")]
    graphs = [helper.make_graph([side], side.op_type, [], [info(side.output[0])]) for side in sides]
    is_tall = n.op("Greater", n.size(x, 2), n.size(x, 3))
    is_odd = n.op("Cast", n.op("Mod", n.op("Cast", n.op("ReduceMax", "x"), to=INT64), i64(2)), to=TensorProto.BOOL)
    return n.op("If", n.d.one_of(is_tall, is_odd), then_branch=graphs[0], else_branch=graphs[1]), channels


Layer = Callable[[Net, str, int], Value]
LAYERS: list[Layer] = [convolution, convolution, activation, activation, affine, affine, normalisation, pooling]
LAYERS += [view, view, regrouping, attention, feed_forward, branch]


def network(d: Draw) -> Case:
    """A few layers with skips between them, and inputs of several sizes."""
    n = Net(d)
    values: list[Value] = [("x", d.one_of(1, 3, 8, 16))]
    for _ in range(d.between(3, 10)):
        x, channels = d.one_of(*LAYERS)(n, *d.one_of(values[-1], values[-1], values[-1], d.one_of(*values)))
        if d.between(0, 4) == 0:
            skip, more = d.one_of(*values)
            if more == channels:
                x = n.op("Add", x, n.like(skip, x))
            else:
                x = n.op("Concat", x, n.like(skip, x), axis=1)
                channels = channels + more
        values.append((x, channels))
    outputs = sorted({values[-1][0], d.one_of(*values[1:])[0]})
    shapes = [[d.between(1, 2), values[0][1], *d.several(2, 1, 12)] for _ in range(3)]
    dims: Dims = ["n", values[0][1], "h", "w"]
    if d.flag():
        dims = shapes[0]
        shapes = shapes[:1]
    graph = helper.make_graph(n.nodes, "main", [info("x", dims, FLOAT)], [info(y) for y in outputs], n.weights)
    return Case(make_model(graph, 20, 10), [({"x": d.floats(*shape)}, {}) for shape in shapes])
