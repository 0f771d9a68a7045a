"""Graphs of any number of nodes, in every shape that might make a compiler slow. Their tensors are tiny."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from .build import INT64_MAX, Array, Dims, f32, i64, info, make_model, node


class GraphBuilder:
    """A graph that grows until it has enough nodes."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.nodes: list[NodeProto] = []
        self.graph = GraphProto(name="large")
        self.functions: list[FunctionProto] = []
        self.rng = np.random.default_rng(0)

    def input(self, *dims: int | str) -> str:
        self.graph.input.append(info(f"x{len(self.graph.input)}", dims))
        return str(self.graph.input[-1].name)

    def constant(self, value: Array) -> str:
        self.graph.initializer.append(numpy_helper.from_array(value, f"w{len(self.graph.initializer)}"))
        return str(self.graph.initializer[-1].name)

    def noise(self, *shape: int) -> Array:
        return f32(self.rng.uniform(-0.3, 0.3, shape))

    def weight(self, *shape: int) -> str:
        return self.constant(self.noise(*shape))

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def chain(self, x: str, layer: Callable[[str], str]) -> str:
        while len(self.nodes) < self.size:
            x = layer(x)
        return x

    def many(self, make: Callable[[], str], share: float = 1.0) -> list[str]:
        values = []
        while len(self.nodes) < share * self.size:
            values.append(make())
        return values


KINDS: dict[str, Callable[[int], ModelProto]] = {}


def kind(draw: Callable[[GraphBuilder], str | list[str]]) -> None:
    """Lists a function that adds nodes and gives the outputs."""

    def model(size: int) -> ModelProto:
        g = GraphBuilder(size)
        outputs = draw(g)
        g.graph.node.extend(g.nodes)
        g.graph.output.extend(info(name) for name in ([outputs] if isinstance(outputs, str) else outputs))
        made = make_model(g.graph)
        made.functions.extend(g.functions)
        made.opset_import.extend(helper.make_opsetid(function.domain, 1) for function in g.functions[:1])
        return made

    KINDS[draw.__name__] = model


def feed(model: ModelProto) -> dict[str, Any]:
    """Inputs in which each free size is 3."""
    shapes = {own.name: [dim.dim_value or 3 for dim in own.type.tensor_type.shape.dim] for own in model.graph.input}
    return {name: np.full(shape, 0.5, np.float32) for name, shape in shapes.items()}


def branch(op: str, x: str, dims: Dims) -> GraphProto:
    return helper.make_graph([node(op, x, f"{x}_{op}")], op, [], [info(f"{x}_{op}", dims)])


@kind
def maps(g: GraphBuilder) -> str:
    return g.chain(g.input(4, 8), lambda x: g.add("Tanh", g.add("Neg", x)))


@kind
def reversed_order(g: GraphBuilder) -> str:
    y = g.chain(g.input(4, 8), lambda x: g.add("Tanh", x))
    g.nodes.reverse()
    return y


@kind
def diamonds(g: GraphBuilder) -> str:
    return g.chain(g.input(4, 8), lambda x: g.add("Add", g.add("Tanh", x), g.add("Sin", x)))


@kind
def views(g: GraphBuilder) -> str:
    shape = g.constant(i64([4, 8]))
    return g.chain(g.input(4, 8), lambda x: g.add("Reshape", g.add("Transpose", x), shape))


@kind
def slices(g: GraphBuilder) -> str:
    bounds = [g.constant(i64([bound])) for bound in (-1, -9, 1, -1)]
    return g.chain(g.add("Tanh", g.input(4, 8)), lambda x: g.add("Slice", x, *bounds))


@kind
def views_of_a_weight(g: GraphBuilder) -> str:
    bounds = [g.constant(i64([bound])) for bound in (-1, -99, 1, -1)]
    return g.add("MatMul", g.input(4, 65), g.chain(g.weight(65, 65), lambda w: g.add("Slice", w, *bounds)))


@kind
def matmuls(g: GraphBuilder) -> str:
    return g.chain(g.input("n", 8), lambda x: g.add("MatMul", x, g.weight(8, 8)))


@kind
def convolutions(g: GraphBuilder) -> str:
    def layer(x: str) -> str:
        return g.add("Relu", g.add("Conv", x, g.weight(2, 2, 3, 3), g.weight(2), pads=[1] * 4))

    return g.chain(g.input(1, 2, 4, 4), layer)


@kind
def transformer(g: GraphBuilder) -> str:
    heads = g.constant(i64([0, 0, 2, 4]))
    rows = g.constant(i64([0, 0, 8]))

    def linear(x: str) -> str:
        return g.add("Add", g.add("MatMul", x, g.weight(8, 8)), g.weight(8))

    def layer(x: str) -> str:
        normed = g.add("LayerNormalization", x, g.weight(8), g.weight(8))
        orders = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        q, k, v = (g.add("Transpose", g.add("Reshape", linear(normed), heads), perm=order) for order in orders)
        mixed = g.add("MatMul", g.add("Softmax", g.add("MatMul", q, k)), v)
        x = g.add("Add", x, linear(g.add("Reshape", g.add("Transpose", mixed, perm=orders[0]), rows)))
        return g.add("Add", x, linear(g.add("Relu", linear(x))))

    return g.chain(g.input("batch", "tokens", 8), layer)


@kind
def shape_arithmetic(g: GraphBuilder) -> str:
    zero, one, rest = (g.constant(i64([value])) for value in (0, 1, -1))

    def layer(x: str) -> str:
        rows = g.add("Sub", g.add("Add", g.add("Gather", g.add("Shape", x), zero), one), one)
        return g.add("Tanh", g.add("Reshape", x, g.add("Concat", rows, rest, axis=0)))

    return g.chain(g.input("n", 8), layer)


@kind
def free_slices(g: GraphBuilder) -> str:
    """Each layer drops a row, if there is one, and adds another."""
    start = g.constant(i64([1]))
    end = g.constant(i64([INT64_MAX]))
    pads = g.constant(i64([0, 0, 1, 0]))
    return g.chain(g.input("n", 2), lambda x: g.add("Pad", g.add("Tanh", g.add("Slice", x, start, end)), pads))


@kind
def free_concat(g: GraphBuilder) -> str:
    """A Concat of many parts of a free size."""
    x = g.input("n", 1)
    pads = g.constant(i64([0, 0, 1, 0]))
    return g.add("Concat", *g.many(lambda: g.add("Mul", g.add("Pad", x, pads), g.weight(1))), axis=0)


@kind
def nested_concats(g: GraphBuilder) -> str:
    row = g.input(1, 1)
    return g.chain(row, lambda x: g.add("Concat", x, row, axis=0))


@kind
def wide_concat(g: GraphBuilder) -> str:
    x = g.input(1, 8)
    return g.add("Concat", *g.many(lambda: g.add("Add", x, g.weight(8))), axis=0)


@kind
def wide_sum(g: GraphBuilder) -> str:
    """All its terms are alive at once."""
    x = g.input(4, 8)
    return g.add("Sum", *g.many(lambda: g.add("MatMul", x, g.weight(8, 8))))


@kind
def wide_split(g: GraphBuilder) -> str:
    parts = [f"part{index}" for index in range(g.size)]
    g.nodes.append(helper.make_node("Split", [g.input(g.size, 2)], parts))
    return g.add("Concat", *[g.add("Tanh", part) for part in parts], axis=1)


@kind
def long_skips(g: GraphBuilder) -> str:
    """A stack of values, as a backward pass keeps them."""
    stack = [g.input(4, 8)]
    while len(g.nodes) < g.size / 2:
        stack.append(g.add("Softmax", stack[-1]))
    return g.chain(stack[-1], lambda x: g.add("Add", x, stack.pop()))


@kind
def constants(g: GraphBuilder) -> str:
    return g.chain(g.input(8), lambda x: g.add("Add", x, g.add("Constant", value=numpy_helper.from_array(g.noise(8)))))


@kind
def folded(g: GraphBuilder) -> str:
    return g.add("Add", g.input(8), g.chain(g.weight(8), lambda w: g.add("Add", w, g.weight(8))))


@kind
def inputs(g: GraphBuilder) -> str:
    return g.chain(g.input(8), lambda x: g.add("Add", x, g.input(8)))


@kind
def free_inputs(g: GraphBuilder) -> str:
    """Each input has a size of its own, and all turn out to be equal."""
    return g.chain(g.input("n"), lambda x: g.add("Add", x, g.input(f"n{len(g.nodes)}")))


@kind
def free_inputs_reversed(g: GraphBuilder) -> str:
    names = [g.input(f"n{index}") for index in range(g.size + 1)]
    return g.chain(names.pop(), lambda x: g.add("Add", x, names.pop()))


@kind
def outputs(g: GraphBuilder) -> list[str]:
    x = g.input(8)
    return g.many(lambda: g.add("Add", x, g.weight(8)))


@kind
def branches(g: GraphBuilder) -> str:
    x = g.input(4, 8)
    test = g.add("Less", g.add("ReduceSum", x, keepdims=0), g.weight())
    g.size //= 3
    return g.chain(
        x, lambda y: g.add("If", test, then_branch=branch("Sin", y, [4, 8]), else_branch=branch("Cos", y, [4, 8]))
    )


@kind
def calls(g: GraphBuilder) -> str:
    body = [node("Neg", "x", "t"), node("Tanh", "t", "y")]
    g.functions.append(helper.make_function("own", "Layer", ["x"], ["y"], body, [helper.make_opsetid("", 17)]))
    g.size //= 2
    return g.chain(g.input(4, 8), lambda x: g.add("Layer", x, domain="own"))


@kind
def data_sizes(g: GraphBuilder) -> str:
    """The length of each layer depends on the values of the last."""
    limit = g.constant(f32(1e9))
    return g.chain(g.input(8), lambda x: g.add("Compress", g.add("Tanh", x), g.add("Less", x, limit), axis=0))


@kind
def data_shapes(g: GraphBuilder) -> str:
    """Each layer is reshaped to sizes that are computed from its values."""
    shape = g.constant(i64([4, 8]))

    def layer(x: str) -> str:
        zero = g.add("Cast", g.add("IsNaN", g.add("ReduceSum", x, keepdims=0)), to=TensorProto.INT64)
        return g.add("Add", x, g.add("Reshape", g.add("Tanh", x), g.add("Add", shape, zero)))

    return g.chain(g.input(4, 8), layer)


@kind
def shrinking(g: GraphBuilder) -> str:
    """Each layer drops a row, as long as there is one."""
    start = g.constant(i64([1]))
    end = g.constant(i64([INT64_MAX]))
    return g.chain(g.input("n", 2), lambda x: g.add("Tanh", g.add("Slice", x, start, end)))


@kind
def crops(g: GraphBuilder) -> str:
    """Each layer drops 16 rows at either end, as long as there are any."""
    zero, start, back, end = (g.constant(i64([index])) for index in (0, 16, -16, INT64_MAX))
    return g.chain(g.input("n", 2), lambda x: g.add("Tanh", g.add("Slice", g.add("Slice", x, start, end), zero, back)))


@kind
def halving(g: GraphBuilder) -> str:
    """Each layer halves a image of any size, and doubles it again."""
    scales = g.constant(f32([1, 1, 2, 2]))

    def layer(x: str) -> str:
        return g.add("Resize", g.add("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), "", scales)

    return g.chain(g.input(1, 2, "height", "width"), layer)


@kind
def shared_weight(g: GraphBuilder) -> str:
    weight = g.weight(128, 128)
    return g.chain(g.input(1, 128), lambda x: g.add("Tanh", g.add("MatMul", x, weight)))


@kind
def quantized(g: GraphBuilder) -> str:
    scale = g.constant(f32(0.01))
    zero = g.constant(np.array(128, np.uint8))

    def layer(x: str) -> str:
        weight = g.add("DequantizeLinear", g.constant((g.noise(8, 8) * 100).astype(np.int8)), scale)
        return g.add("MatMul", g.add("DequantizeLinear", g.add("QuantizeLinear", x, scale, zero), scale, zero), weight)

    return g.chain(g.input(4, 8), layer)


@kind
def data_axes(g: GraphBuilder) -> str:
    """An axis comes from the input, so the graph can be built only for an example."""
    x = g.input(4, 8)
    axis = g.add("Cast", g.add("ReduceMax", x, keepdims=0), to=TensorProto.INT64)
    return g.chain(x, lambda y: g.add("Tanh", g.add("CumSum", y, g.add("Mul", axis, g.constant(i64(len(g.nodes)))))))


@kind
def loops(g: GraphBuilder) -> str:
    passes = g.constant(i64(2))
    truth = g.constant(np.array(True))
    ports = [info("i", [], TensorProto.INT64), info("go", [], TensorProto.BOOL), info("old", [4, 8])]
    steps = [node("Identity", "go", "again"), node("Tanh", "old", "new")]
    body = helper.make_graph(steps, "body", ports, [info("again", [], TensorProto.BOOL), info("new", [4, 8])])
    g.size //= 3
    return g.chain(g.input(4, 8), lambda x: g.add("Loop", passes, truth, x, body=body))


@kind
def sequence(g: GraphBuilder) -> str:
    x = g.input(1, 8)
    items = g.chain(g.add("SequenceEmpty"), lambda old: g.add("SequenceInsert", old, g.add("Add", x, g.weight(8))))
    return g.add("ConcatFromSequence", items, axis=0)
