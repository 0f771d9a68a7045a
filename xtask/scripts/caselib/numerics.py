"""Numerics and device limits."""

from __future__ import annotations

import numpy as np

from .build import (
    Array,
    Case,
    Rng,
    Values,
    build,
    f32,
    i64,
    node,
    normal,
    uniform,
)
from .reference import sigmoid, softmax, standardise


def int64_keeps_all_bits(rng: Rng) -> Case:
    """int64 arithmetic and comparisons are exact beyond 2^32 and beyond 2^53."""
    nodes = [
        node("Add", "a b", "total"),
        node("Mul", "a three", "tripled"),
        node("Equal", "a b", "equal"),
        node("Greater", "a b", "greater"),
        node("Where", "greater a b", "larger"),
    ]

    def expect(a: Array, b: Array) -> Values:
        return {"total": a + b, "tripled": a * 3, "equal": a == b, "larger": np.maximum(a, b)}

    a = np.concatenate([i64([2**32, 2**31, 2**53 + 1, -(2**40), 2**32 - 1]), rng.integers(-(2**60), 2**60, 6)])
    b = np.concatenate([i64([0, 1, 2**53, -(2**40), 1]), rng.integers(-(2**60), 2**60, 6)])
    return build(nodes, {"three": i64(3)}, [{"a": a, "b": b}], expect)


def activations_saturate(rng: Rng) -> Case:
    """Activations built on exp stay finite for large arguments."""
    nodes = [node(op, "x", op.lower()) for op in ("Tanh", "Sigmoid", "Softplus", "Softmax")]
    nodes.append(node("Gelu", "x", "gelu", approximate="tanh"))

    def expect(x: Array) -> Values:
        x = x.astype(np.float64)
        gelu = x * sigmoid(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))
        softplus = np.logaddexp(0, x)
        return {"tanh": np.tanh(x), "sigmoid": sigmoid(x), "softplus": softplus, "softmax": softmax(x), "gelu": gelu}

    large = f32([12, 21, 45, 89, 90, 200, 1e4, 1e4 + 1])
    feed = {"x": np.stack([large, -large - 100, -large, normal(rng, 8)])}
    return build(nodes, {}, [feed], expect, opset=20, ir_version=9)


def attention_with_infinite_mask(rng: Rng) -> Case:
    """Long runs of -inf in a mask give weight zero, and IsNaN catches the rows masked in full."""
    nodes = [
        node("MatMul", "q k", "scores"),
        node("Add", "scores mask", "masked"),
        node("Softmax", "masked", "soft"),
        node("IsNaN", "soft", "undefined"),
        node("Where", "undefined zero soft", "attention"),
        node("MatMul", "attention v", "y"),
    ]

    def expect(q: Array, k: Array, v: Array, mask: Array) -> Values:
        with np.errstate(invalid="ignore"):
            return {"y": np.nan_to_num(softmax(q @ k + mask)) @ v}

    mask = np.zeros((4, 300), np.float32)
    mask[0, :270] = mask[1, 1:] = mask[2] = -np.inf
    mask[3, ::2] = np.finfo(np.float32).min
    feed = {"q": normal(rng, 2, 4, 8, scale=0.3), "k": normal(rng, 2, 8, 300), "v": normal(rng, 2, 300, 8)}
    return build(nodes, {"zero": f32(0)}, [feed | {"mask": mask}], expect)


def float16_layernorm_large_variance(rng: Rng) -> Case:
    """LayerNormalization of float16 takes its statistics in float32: the variance may exceed 65504."""
    gain = uniform(rng, 0.5, 1.5, 96).astype(np.float16)
    shift = normal(rng, 96, scale=0.1).astype(np.float16)
    x = (normal(rng, 3, 96) * f32([[1], [600], [1]])).astype(np.float16)
    x[2, 17] = 9000

    def expect(x: Array) -> Values:
        return {"y": (standardise(x) * gain + shift).astype(np.float16)}

    return build([node("LayerNormalization", "x gain shift", "y")], {"gain": gain, "shift": shift}, [{"x": x}], expect)


def uint8_int8_matmul_does_not_saturate(rng: Rng) -> Case:
    """MatMulInteger is exact even where two neighbouring products overflow 16 bits."""
    a = rng.integers(0, 256, (5, 67), np.uint8)
    w = rng.integers(-128, 128, (67, 19), np.int8)
    a[0] = 255
    w[:, 0] = 127
    w[:, 1] = -128
    weights = {"w": w, "a_zero": np.array(7, np.uint8), "w_zero": np.array(-3, np.int8)}

    def expect(a: Array) -> Values:
        return {"y": (a.astype(np.int32) - 7) @ (w.astype(np.int32) + 3)}

    return build([node("MatMulInteger", "a w a_zero w_zero", "y")], weights, [{"a": a}], expect)


def more_than_65535_workgroups(rng: Rng) -> Case:
    """Kernels cover 17 million elements, 70000 rows and 70000 matrices, past one dispatch axis."""
    nodes = [
        node("Add", "column row", "grid"),
        node("Sqrt", "grid", "roots"),
        node("ReduceMean", "roots", "row_means", axes=[1], keepdims=0),
        node("ReduceMean", "roots", "column_means", axes=[0], keepdims=0),
        node("Add", "a b", "pairs"),
        node("Softmax", "pairs", "soft"),
        node("MatMul", "soft pairs", "products"),
        node("ReduceMean", "products", "product_means", axes=[1], keepdims=0),
    ]

    def expect(column: Array, row: Array, a: Array, b: Array) -> Values:
        roots = np.sqrt(column + row)
        return {
            "row_means": roots.mean(1, np.float64),
            "column_means": roots.mean(0, np.float64),
            "product_means": (softmax(a + b) @ (a + b)).mean(1),
        }

    feed = {"column": uniform(rng, 1, 9, 4300, 1), "row": uniform(rng, 1, 9, 1, 4100)}
    feed |= {"a": uniform(rng, 1, 3, 280, 1, 2, 2), "b": uniform(rng, 1, 3, 1, 250, 2, 2)}
    return build(nodes, {}, [feed], expect)


CASES = [
    int64_keeps_all_bits,
    activations_saturate,
    attention_with_infinite_mask,
    float16_layernorm_large_variance,
    uint8_int8_matmul_does_not_saturate,
    more_than_65535_workgroups,
]
