"""Graphs that tempt a wrong rewrite."""

from __future__ import annotations

import numpy as np

from .build import (
    BOOL,
    FLOAT,
    INT32,
    INT64,
    Array,
    Case,
    Rng,
    Values,
    build,
    f32,
    node,
    normal,
    uniform,
)
from .reference import conv2d, sigmoid, softmax


def fused_value_is_still_needed(rng: Rng) -> Case:
    """A value inside a fusable chain survives if it is a graph output or has a second reader."""
    w = normal(rng, 8, 6, scale=0.4)
    b = normal(rng, 6)
    nodes = [
        node("MatMul", "x w", "product"),
        node("Add", "product b", "biased"),
        node("Relu", "biased", "relu"),
        node("Sigmoid", "biased", "gate"),
        node("Mul", "biased gate", "silu"),
        node("Sub", "silu relu", "y"),
    ]

    def expect(x: Array) -> Values:
        biased = x @ w + b
        return {"y": biased * sigmoid(biased) - np.maximum(biased, 0), "product": x @ w, "gate": sigmoid(biased)}

    return build(nodes, {"w": w, "b": b}, [{"x": normal(rng, 4, 8)}], expect)


def matmul_add_is_not_a_bias(rng: Rng) -> Case:
    """An Add after MatMul may run along rows, widen the result or raise its rank."""
    weights = {"w": normal(rng, 5, 4), "v": normal(rng, 5, 1), "u": normal(rng, 5, 4)}
    weights |= {"column": normal(rng, 4, 1), "row": normal(rng, 1, 6), "stack": normal(rng, 3, 1, 4)}
    terms = {"per_row": ("w", "column"), "wider": ("v", "row"), "higher_rank": ("u", "stack")}
    nodes = []
    for name, (matrix, addend) in terms.items():
        nodes += [node("MatMul", f"x {matrix}", f"x{matrix}"), node("Add", f"x{matrix} {addend}", name)]

    def expect(x: Array) -> Values:
        return {name: x @ weights[matrix] + weights[addend] for name, (matrix, addend) in terms.items()}

    return build(nodes, weights, [{"x": normal(rng, 4, 5)}], expect)


def conv_batchnorm_shared_weights(rng: Rng) -> Case:
    """Folding BatchNormalization into one Conv leaves other users of its weights alone."""
    weights = {"w": normal(rng, 4, 3, 3, 3, scale=0.2), "b": normal(rng, 4)}
    nodes = [node("Conv", "x2 w b", "y2")]
    for i in range(2):
        weights |= {f"{name}{i}": uniform(rng, 0.5, 2, 4) for name in ("gain", "shift", "mean", "var")}
        nodes += [
            node("Conv", f"x{i} w b", f"conv{i}"),
            node("BatchNormalization", f"conv{i} gain{i} shift{i} mean{i} var{i}", f"y{i}", epsilon=0.1),
        ]

    def expect(**inputs: Array) -> Values:
        p = {name: value[:, None, None] for name, value in weights.items() if name != "w"}
        y = [conv2d(inputs[f"x{i}"], weights["w"]) + p["b"] for i in range(3)]
        for i in range(2):
            y[i] = (y[i] - p[f"mean{i}"]) / np.sqrt(p[f"var{i}"] + 0.1) * p[f"gain{i}"] + p[f"shift{i}"]
        return {f"y{i}": y[i] for i in range(3)}

    return build(nodes, weights, [{f"x{i}": normal(rng, 1, 3, 5, 6) for i in range(3)}], expect)


def transposes_that_do_not_fold(rng: Rng) -> Case:
    """Only a swap of the last two axes is a matrix transpose, and two Transposes need not cancel."""
    w = normal(rng, 4, 4)
    b = normal(rng, 4)
    nodes = [
        node("Transpose", "m", "same", perm=[0, 1]),
        node("MatMul", "same w", "product"),
        node("Add", "product b", "identity_perm"),
        node("Transpose", "x", "reversed"),
        node("MatMul", "reversed w", "default_perm"),
        node("Transpose", "x", "rotated", perm=[1, 2, 0]),
        node("Add", "rotated b", "shifted"),
        node("Softmax", "shifted", "soft", axis=1),
        node("Transpose", "soft", "two_perms", perm=[0, 2, 1]),
    ]

    def expect(m: Array, x: Array) -> Values:
        soft = softmax(x.transpose(1, 2, 0) + b, axis=1)
        return {"identity_perm": m @ w + b, "default_perm": x.T @ w, "two_perms": soft.transpose(0, 2, 1)}

    return build(nodes, {"w": w, "b": b}, [{"m": normal(rng, 4, 4), "x": normal(rng, 4, 4, 4)}], expect)


def cast_chains_lose_information(rng: Rng) -> Case:
    """A Cast to a narrower type takes effect even if another Cast follows at once."""
    nodes = [
        node("Cast", "x", "whole", to=INT32),
        node("Cast", "whole", "whole_is_set", to=BOOL),
        node("Cast", "x", "long", to=INT64),
        node("Cast", "long", "truncated", to=FLOAT),
        node("Cast", "x", "flag", to=BOOL),
        node("Cast", "flag", "zero_or_one", to=FLOAT),
    ]

    def expect(x: Array) -> Values:
        return {"whole_is_set": np.trunc(x) != 0, "truncated": np.trunc(x), "zero_or_one": f32(x != 0)}

    x = np.concatenate([f32([0, 0.75, -0.75, 256]), normal(rng, 9, scale=3)])
    return build(nodes, {}, [{"x": x}], expect)


CASES = [
    fused_value_is_still_needed,
    matmul_add_is_not_a_bias,
    conv_batchnorm_shared_weights,
    transposes_that_do_not_fold,
    cast_chains_lose_information,
]
