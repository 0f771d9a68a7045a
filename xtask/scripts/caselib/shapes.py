"""Shapes and indices."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .build import (
    INT64_MAX,
    INT64_MIN,
    Array,
    Case,
    Rng,
    Values,
    build,
    i64,
    node,
    normal,
    uniform,
)
from .reference import conv2d, pad2d, windows


def empty_cache_then_growing(rng: Rng) -> Case:
    """A KV cache of length zero is an ordinary input, before and after runs with longer ones."""
    nodes = [
        node("Concat", "past new", "present", axis=-2),
        node("Transpose", "present", "keys", perm=[0, 1, 3, 2]),
        node("MatMul", "new keys", "scores"),
        node("Relu", "past", "past_relu"),
    ]

    def expect(past: Array, new: Array) -> Values:
        present = np.concatenate([past, new], axis=2)
        return {"present": present, "scores": new @ present.swapaxes(2, 3), "past_relu": np.maximum(past, 0)}

    lengths = [(0, 3), (3, 1), (4, 1), (0, 2)]
    feeds = [{"past": normal(rng, 1, 2, old, 4), "new": normal(rng, 1, 2, new, 4)} for old, new in lengths]
    return build(nodes, {}, feeds, expect)


def scalars_have_rank_zero(rng: Rng) -> Case:
    """Scalars work as inputs, outputs and (negative) indices, and differ from one-element vectors."""
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape last", "width"),
        node("Unsqueeze", "width front", "width_vector"),
        node("Expand", "gain width_vector", "filled"),
        node("Gather", "x index", "row"),
        node("ReduceMax", "x", "largest", keepdims=0),
        node("Mul", "largest gain", "scaled"),
        node("Shape", "gain", "no_dims"),
    ]

    def expect(x: Array, gain: Array, index: Array) -> Values:
        width = x.shape[-1]
        filled = np.full(width, gain)
        return {"width": i64(width), "filled": filled, "row": x[index], "scaled": x.max() * gain, "no_dims": i64([])}

    feeds = [{"x": normal(rng, 3, n), "gain": normal(rng), "index": i64(index)} for n, index in [(4, -1), (1, 1)]]
    return build(nodes, {"last": i64(-1), "front": i64([0])}, feeds, expect)


def slice_bounds_and_steps(rng: Rng) -> Case:
    """Slice clamps extreme bounds without overflow, steps backwards and may select nothing."""
    ranges = {
        "flipped": (-1, INT64_MIN, -1),
        "tail": (1, INT64_MAX, 3),
        "backwards": (INT64_MAX, 0, -2),
        "head": (INT64_MIN, -2, 1),
        "nothing": (1, 4, -1),
    }
    weights = {"axis": i64([-2])}
    nodes = []
    for name, (start, end, step) in ranges.items():
        weights |= {f"{name}_start": i64([start]), f"{name}_end": i64([end]), f"{name}_step": i64([step])}
        nodes.append(node("Slice", f"x {name}_start {name}_end axis {name}_step", name))
    feeds = [{"x": normal(rng, 2, length, 3)} for length in (7, 10)]
    return build(nodes, weights, feeds, lambda x: {name: x[:, slice(*r)] for name, r in ranges.items()})


def resize_coordinate_modes(rng: Rng) -> Case:
    """Resize honours its coordinate and rounding modes, and clamps at the borders."""
    source: dict[str, Callable[[Array, int], Array]] = {
        "half_pixel": lambda i, size: (i + 0.5) * size / len(i) - 0.5,
        "asymmetric": lambda i, size: i * size / len(i),
        "align_corners": lambda i, size: i * (size - 1) / (len(i) - 1),
    }
    nodes = []
    for name in source:
        mode = {"coordinate_transformation_mode": name}
        nodes.append(node("Resize", "x _ _ sizes", f"floor_{name}", mode="nearest", nearest_mode="floor", **mode))
        nodes.append(node("Resize", "x _ _ sizes", f"linear_{name}", mode="linear", **mode))

    def resize(x: Array, name: str, linear: bool) -> Array:
        for axis, length in [(2, 8), (3, 6)]:
            size = x.shape[axis]
            at = np.clip(source[name](np.arange(length), size), 0, size - 1)
            distance = np.abs((at if linear else np.floor(at))[:, None] - np.arange(size))
            x = np.moveaxis(np.tensordot(np.maximum(1 - distance, 0), x, (1, axis)), 0, axis)
        return x

    def expect(x: Array) -> Values:
        return {f"{kind}_{name}": resize(x, name, kind == "linear") for name in source for kind in ("floor", "linear")}

    return build(nodes, {"sizes": i64([1, 2, 8, 6])}, [{"x": normal(rng, 1, 2, 4, 7)}], expect)


def pool_ceil_mode_edges(rng: Rng) -> Case:
    """With ceil_mode, a window may overhang the input, but one that starts in the end padding is dropped."""
    pool: Values = {"kernel_shape": [3, 3], "strides": [3, 3], "pads": [1, 1, 1, 1], "ceil_mode": 1}
    nodes = [node("MaxPool", "x", "largest", **pool), node("AveragePool", "x", "mean", **pool)]

    def expect(x: Array) -> Values:
        cells = windows(pad2d(x, (1, 1, 2, 1), np.nan), (3, 3), (3, 3))
        return {"largest": np.nanmax(cells, axis=(4, 5)), "mean": np.nanmean(cells, axis=(4, 5))}

    return build(nodes, {}, [{"x": uniform(rng, -3, -1, 1, 2, 6, 5)}], expect, opset=22, ir_version=10)


def grouped_dilated_conv(rng: Rng) -> Case:
    """Groups need not be depthwise, and strides, dilations and pads may differ on every side."""
    weights = {"w": normal(rng, 10, 3, 3, 2, scale=0.3), "v": normal(rng, 12, 1, 3, 3, scale=0.3)}
    grouped: Values = {"group": 2, "dilations": [2, 3], "strides": [1, 2], "pads": [0, 1, 2, 3]}
    depthwise: Values = {"group": 6, "strides": [2, 2], "pads": [0, 0, 1, 1]}
    nodes = [node("Conv", "x w", "grouped", **grouped), node("Conv", "x v", "two_per_channel", **depthwise)]

    def expect(x: Array) -> Values:
        return {"grouped": conv2d(x, weights["w"], **grouped), "two_per_channel": conv2d(x, weights["v"], **depthwise)}

    return build(nodes, weights, [{"x": normal(rng, 2, 6, 7, 9)}], expect)


CASES = [
    empty_cache_then_growing,
    scalars_have_rank_zero,
    slice_bounds_and_steps,
    resize_coordinate_modes,
    pool_ceil_mode_edges,
    grouped_dilated_conv,
]
