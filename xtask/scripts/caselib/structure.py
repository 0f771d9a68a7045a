"""Graph structure and the file format."""

from __future__ import annotations

import numpy as np
from onnx import (
    AttributeProto,
    GraphProto,
    NodeProto,
    helper,
    numpy_helper,
)

from .build import (
    FLOAT,
    INT64_MAX,
    Array,
    Case,
    Dims,
    Rng,
    Values,
    build,
    declare,
    f32,
    i64,
    info,
    make_external,
    node,
    normal,
)
from .reference import conv2d, softmax, standardise


def outputs_without_own_producer(rng: Rng) -> Case:
    """An output may be an input, an initialiser or another output under a second name."""
    table = normal(rng, 3)
    nodes = [node("Add", "x table", "total"), node("Identity", "total", "alias"), node("Dropout", "total", "kept")]

    def expect(x: Array, state: Array) -> Values:
        return {"alias": x + table, "state": state, "table": table, "total": x + table, "kept": x + table, "x": x}

    feeds = [{"x": normal(rng, 2, 3), "state": normal(rng, 5)} for _ in range(2)]
    return build(nodes, {"table": table}, feeds, expect)


def initialiser_is_a_default(rng: Rng) -> Case:
    """An initialiser that is also an input need not be fed; if it is, the fed value holds for that run."""
    w = normal(rng, 4, 3)
    default = normal(rng, 3)
    nodes = [node("Mul", "w gain", "scaled"), node("MatMul", "x scaled", "y")]

    def expect(x: Array, gain: Array = default) -> Values:
        return {"y": x @ (w * gain)}

    feeds = [{"x": normal(rng, 2, 4)} for _ in range(3)]
    feeds[1]["gain"] = normal(rng, 3)
    case = build(nodes, {"w": w, "gain": default}, feeds, expect)
    case.model.graph.input.append(declare("gain", [default]))
    return case


def nodes_out_of_order(rng: Rng) -> Case:
    """Nodes run in dependency order: the format demands sorted nodes, but published models break that."""
    w = normal(rng, 4, 4)
    nodes = [
        node("Add", "active x", "y"),
        node("MatMul", "x w", "product"),
        node("Relu", "product", "active"),
        node("Constant", "", "w", value=numpy_helper.from_array(w)),
    ]
    return build(nodes, {}, [{"x": normal(rng, 3, 4)}], lambda x: {"y": np.maximum(x @ w, 0) + x})


def omitted_optional_values(rng: Rng) -> Case:
    """An empty name leaves out an optional input or output without shifting the later ones."""
    weights = {"top": f32(0.25), "sizes": i64([1, 2, 6, 8]), "gain": normal(rng, 4)}
    weights |= {"start": i64([0, 1]), "end": i64([1, 2]), "step": i64([1, 1])}
    nodes = [
        node("Clip", "x _ top", "capped"),
        node("Resize", "x _ _ sizes", "doubled"),
        node("Slice", "x start end _ step", "channel"),
        node("LayerNormalization", "x gain _", "normalised _ inverse_deviation"),
    ]

    def expect(x: Array) -> Values:
        return {
            "capped": np.minimum(x, 0.25),
            "doubled": x.repeat(2, axis=2).repeat(2, axis=3),
            "channel": x[:, 1:2],
            "normalised": standardise(x) * weights["gain"],
            "inverse_deviation": 1 / np.sqrt(x.var(-1, keepdims=True) + 1e-5),
        }

    return build(nodes, weights, [{"x": normal(rng, 1, 2, 3, 4)}], expect)


def tensors_in_typed_fields(rng: Rng) -> Case:
    """Tensors without raw_data are read right: float16 bits, bool and int8 all sit in int32_data."""
    stored: Values = {
        "half": normal(rng, 5).astype(np.float16),
        "flag": np.array([True, False, False, True, True]),
        "byte": np.array([-128, -1, 0, 1, 127], np.int8),
        "unsigned": np.array([0, 1, 255, 2**16, 2**31], np.uint32),
        "long": i64([-(2**20), -1, 0, 300, 2**20]),
        "double": rng.standard_normal(5),
        "single": normal(rng, 5),
    }
    nodes = [node("Cast", name, f"{name}_float", to=FLOAT) for name in stored]
    nodes += [node("Mul", f"x {name}_float", f"x_{name}") for name in stored]
    case = build(nodes, {}, [{"x": normal(rng, 5)}], lambda x: {f"x_{k}": x * f32(v) for k, v in stored.items()})
    for name, value in stored.items():
        element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
        case.model.graph.initializer.append(helper.make_tensor(name, element_type, value.shape, value, raw=False))
    return case


def external_data_at_odd_offsets(rng: Rng) -> Case:
    """External tensors may share a file at unaligned offsets, or fill one with no offset or length given."""
    w = normal(rng, 5, 3)
    b = normal(rng, 3)
    order = i64([2, 0, 1])
    gain = normal(rng, 3)
    nodes = [node("Gemm", "x w b", "h"), node("Gather", "h order", "picked", axis=1), node("Mul", "picked gain", "y")]
    weights = {"w": w, "b": b, "order": order, "gain": gain}
    case = build(nodes, weights, [{"x": normal(rng, 2, 5)}], lambda x: {"y": (x @ w + b)[:, order] * gain})
    *packed, alone = case.model.graph.initializer
    blob = b""
    for tensor in reversed(packed):
        blob += b"\xff" * 3
        blob += make_external(tensor, location="model.data", offset=len(blob), length=len(tensor.raw_data))
    case.files = {"model.data": blob + b"\xff", "parts/gain.bin": make_external(alone, location="parts/gain.bin")}
    return case


def dimension_names_are_only_labels(rng: Rng) -> Case:
    """A symbolic dimension may be any text, and different names may turn out to be one size."""
    w = normal(rng, 3, 2, 3, 3, scale=0.3)
    nodes = [node("Conv", "x w", "conv", strides=[2, 2], pads=[1, 1, 1, 1]), node("Relu", "conv", "y")]
    dims: dict[str, Dims] = {
        "x": ["batch size", 2, "Dim.0", None],
        "y": ["unk__12", "Relu_dim_1", "floor(Dim.0/2 - 1/2) + 1", "((width - 1)//2) + 1"],
    }

    def expect(x: Array) -> Values:
        return {"y": np.maximum(conv2d(x, w, (1, 1, 1, 1), (2, 2)), 0)}

    feeds = [{"x": normal(rng, n, 2, height, width)} for n, height, width in [(1, 6, 8), (3, 7, 5), (1, 6, 8)]]
    return build(nodes, {"w": w}, feeds, expect, dims=dims)


def branches_capture_outer_values(rng: Rng) -> Case:
    """Branches see values and initialisers from any enclosing graph, and siblings may reuse a name."""

    def branch(*nodes: NodeProto) -> GraphProto:
        return helper.make_graph(nodes, "branch", [], [info(nodes[-1].output[0], [2, 3])])

    w = normal(rng, 3)
    inner = node(
        "If",
        "second",
        "chosen",
        then_branch=branch(node("Add", "early local", "result")),
        else_branch=branch(node("Sub", "x w", "result")),
    )
    nodes = [
        node("Neg", "x", "early"),
        node("Relu", "early", "late"),
        node(
            "If",
            "first",
            "y",
            then_branch=branch(node("Mul", "late w", "local"), inner),
            else_branch=branch(node("Add", "late w", "local")),
        ),
    ]

    def expect(x: Array, first: Array, second: Array) -> Values:
        late = np.maximum(-x, 0)
        return {"y": (late * w - x if second else x - w) if first else late + w}

    choices = [(True, True), (False, True), (True, False)]
    feeds = [{"x": normal(rng, 2, 3), "first": np.array(a), "second": np.array(b)} for a, b in choices]
    return build(nodes, {"w": w}, feeds, expect)


def local_functions_pass_attributes(rng: Rng) -> Case:
    """Attributes reach nested local functions, defaults apply, and each call has its own names."""

    def bind(target: NodeProto, name: str, source: str) -> NodeProto:
        target.attribute.add(name=name, ref_attr_name=source, type=AttributeProto.FLOAT)
        return target

    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    leak_body = [bind(node("LeakyRelu", "x", "y"), "alpha", "slope")]
    block_body = [bind(node("Leak", "x", "t", domain="local"), "slope", "amount"), node("Add", "t x", "y")]
    default = [helper.make_attribute("amount", 0.5)]
    nodes = [node("Block", "x", "t", domain="local", amount=0.125), node("Block", "t", "y", domain="local")]

    def block(x: Array, amount: float) -> Array:
        return np.asarray(np.where(x < 0, amount * x, x) + x)

    feeds = [{"x": normal(rng, 3, 4)}]
    case = build(nodes, {}, feeds, lambda x: {"y": block(block(x, 0.125), 0.5)}, opset=18, ir_version=9)
    case.model.opset_import.append(opsets[1])
    case.model.functions.append(helper.make_function("local", "Leak", ["x"], ["y"], leak_body, opsets, ["slope"]))
    case.model.functions.append(helper.make_function("local", "Block", ["x"], ["y"], block_body, opsets, [], default))
    return case


def opset8_attributes(rng: Rng) -> Case:
    """Old models give pads, bounds, axes and scales as attributes, and list their weights among the inputs."""
    w = normal(rng, 2, 2, 3, 3, scale=0.3)
    nodes = [
        node("Pad", "x", "padded", mode="reflect", pads=[0, 0, 1, 2, 0, 0, 1, 0]),
        node("Conv", "padded w", "conv"),
        node("Clip", "conv", "clipped", min=-0.5, max=1.0),
        node("Upsample", "clipped", "large", scales=[1.0, 1.0, 2.0, 3.0]),
        node("Slice", "large", "channel", axes=[1], starts=[1], ends=[INT64_MAX]),
        node("Squeeze", "channel", "plane", axes=[1]),
        node("Unsqueeze", "plane", "y", axes=[3]),
    ]

    def expect(x: Array) -> Values:
        clipped = np.clip(conv2d(np.pad(x, [(0, 0), (0, 0), (1, 1), (2, 0)], "reflect"), w), -0.5, 1.0)
        return {"y": clipped.repeat(2, axis=2).repeat(3, axis=3)[:, 1, :, :, None]}

    case = build(nodes, {"w": w}, [{"x": normal(rng, 1, 2, 4, 5)}], expect, opset=8, ir_version=3)
    case.model.graph.input.insert(0, declare("w", [w]))
    return case


def opset11_softmax_flattens(rng: Rng) -> Case:
    """Before opset 13, Softmax spans every axis from `axis` on, and `axis` defaults to 1."""
    nodes = [node("Softmax", "x", "by_default"), node("LogSoftmax", "x", "from_axis_2", axis=2)]

    def expect(x: Array) -> Values:
        return {"by_default": softmax(x, (1, 2, 3)), "from_axis_2": np.log(softmax(x, (2, 3)))}

    return build(nodes, {}, [{"x": normal(rng, 2, 3, 4, 2)}], expect, opset=11, ir_version=6)


CASES = [
    outputs_without_own_producer,
    initialiser_is_a_default,
    nodes_out_of_order,
    omitted_optional_values,
    tensors_in_typed_fields,
    external_data_at_odd_offsets,
    dimension_names_are_only_labels,
    branches_capture_outer_values,
    local_functions_pass_attributes,
    opset8_attributes,
    opset11_softmax_flattens,
]
