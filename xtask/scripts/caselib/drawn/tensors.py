"""Operators that move, select and fold elements."""

from __future__ import annotations

import math

import numpy as np
from onnx import helper

from ..build import INT64_MAX, INT64_MIN, f32, i64
from .sampling import Draw, NodeSpec, Stored


def broadcast(d: Draw) -> NodeSpec:
    shape = d.shape(0, 0)
    a, b = (d.numbers(*[d.one_of(size, size, 1) for size in shape[d.between(0, len(shape)) :]]) for _ in range(2))
    op = d.one_of("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Less", "Equal", "Sum", "Mean", "Pow")
    b = np.abs(b) if op == "Pow" else np.where(b == 0, 3, b)
    fmod = d.flag() if op == "Mod" else None
    return NodeSpec(op, d.one_of(7, 10, 13, 21), a, d.weight(np.asarray(b, a.dtype)), fmod=fmod)


def reduce(d: Draw) -> NodeSpec:
    kind = d.one_of("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
    opset = d.one_of(7, 11, 13, 18)
    shape = d.shape(min_size=0 if kind in ("Sum", "L1") else 1)
    x = d.numbers(*shape) if kind in ("Sum", "Mean", "Max", "Min") else d.floats(*shape)
    axes = d.maybe(d.axes(len(shape), opset))
    if opset < (13 if kind == "Sum" else 18):
        return NodeSpec(f"Reduce{kind}", opset, x, axes=axes, keepdims=d.flag())
    return NodeSpec(f"Reduce{kind}", opset, x, d.indices(axes or []), keepdims=d.flag(), noop_with_empty_axes=d.flag())


def along_an_axis(d: Draw) -> NodeSpec:
    x = d.numbers(*d.shape(2))
    opset = d.one_of(7, 10, 11, 13, 14)
    axis = d.axis(x.ndim, opset)
    k = d.between(1, x.shape[axis])
    newer = d.flag() if opset > 11 else None
    return d.one_of(
        NodeSpec(d.one_of("ArgMax", "ArgMin"), opset, x, axis=axis, keepdims=d.flag(), select_last_index=newer),
        NodeSpec(d.one_of("Softmax", "LogSoftmax", "Hardmax"), opset, f32(x), axis=d.maybe(axis)),
        NodeSpec("TopK", opset, x, d.indices([k]), outputs=2, axis=axis, largest=newer),
        NodeSpec("TopK", 9, x, outputs=2, axis=axis, k=k),
        NodeSpec("CumSum", opset, x, d.indices(axis), exclusive=d.flag(), reverse=d.flag()),
        NodeSpec("LpNormalization", opset, f32(x), axis=axis, p=d.between(1, 2)),
        NodeSpec("Flatten", opset, x, axis=d.one_of(axis, x.ndim)),
    )


def slices(d: Draw) -> NodeSpec:
    x = d.numbers(*d.shape(min_size=0))
    opset = d.one_of(9, 10, 13)
    axes = d.axes(x.ndim, opset)
    starts = [d.one_of(*d.several(3, -4, 6), INT64_MAX) for _ in axes]
    steps = [d.one_of(1, 1, 2, 3, -1, -2) for _ in axes]
    ends = [d.one_of(d.between(-7, 7), INT64_MAX if step > 0 else INT64_MIN) for step in steps]
    if opset < 10:
        return NodeSpec("Slice", opset, x, starts=starts, ends=ends, axes=axes)
    return NodeSpec("Slice", opset, x, *map(d.indices, (starts, ends, axes, steps)))


def pad(d: Draw) -> NodeSpec:
    x = d.floats(*d.shape(min_size=3))
    opset = d.one_of(7, 11, 18, 19)
    mode = d.one_of("constant", "edge", "reflect", "wrap" if opset > 18 else "constant")
    min_pad = -1 if mode == "constant" else 0
    if opset < 11:
        return NodeSpec("Pad", opset, x, pads=d.several(2 * x.ndim, min_pad, 2), mode=mode, value=d.maybe(1.5))
    axes = d.maybe(d.axes(x.ndim)) if opset >= 18 else None
    pads = d.indices(d.several(2 * len(axes or x.shape), min_pad, 2))
    return NodeSpec("Pad", opset, x, pads, d.maybe(d.weight(f32(1.5))), d.indices(axes) if axes else None, mode=mode)


def rearrange(d: Draw) -> NodeSpec:
    x = d.numbers(*d.shape(min_size=0))
    axis = d.axis(x.ndim)
    inserted = d.axes(x.ndim + 1)[:1]
    cut = d.between(0, x.shape[axis])
    parts = [cut, x.shape[axis] - cut]
    ones = [i for i, size in enumerate(x.shape) if size == 1]
    return d.one_of(
        NodeSpec("Split", 11, x, outputs=2, axis=axis, split=d.maybe(parts)),
        NodeSpec("Split", 13, x, d.indices(parts), outputs=2, axis=axis),
        NodeSpec("Split", 18, x, outputs=3, axis=axis, num_outputs=3),
        NodeSpec("Concat", 11, x, d.weight(x), x, axis=axis),
        NodeSpec("Tile", 13, x, d.indices(d.several(x.ndim, 0, 3))),
        NodeSpec("Expand", 13, x, d.indices([2, *(d.one_of(1, size if size != 1 else 3) for size in x.shape)])),
        NodeSpec("Reshape", 14, x, d.indices(d.one_of([0, -1], [-1], [1, x.size], [0, 1, -1])), allowzero=d.flag()),
        NodeSpec("Transpose", 13, x, perm=d.maybe(d.rng.permutation(x.ndim).tolist())),
        NodeSpec("Squeeze", 11, x, axes=d.maybe(ones[:1]) or None),
        NodeSpec("Squeeze", 13, x, d.maybe(d.indices(ones[:1]))),
        NodeSpec("Unsqueeze", 11, x, axes=inserted),
        NodeSpec("Trilu", 14, x, d.maybe(d.indices(d.between(-3, 3))), upper=d.flag()),
        NodeSpec("Shape", 15, x, start=d.between(-5, 5), end=d.maybe(d.between(-5, 5))),
    )


def gather(d: Draw) -> NodeSpec:
    x = d.numbers(*d.shape(2))
    axis = d.axis(x.ndim)
    batch = d.flag()
    dtype = d.one_of(np.int32, np.int64)
    size = x.shape[axis]
    within = [d.between(1, length) for length in x.shape]
    columns = [d.integers(-n, n - 1, *x.shape[:batch], 3) for n in x.shape[batch : d.between(batch + 1, x.ndim)]]
    return d.one_of(
        NodeSpec("Gather", 13, x, d.weight(d.integers(-size, size - 1, *d.shape(0, 0)[:2], dtype=dtype)), axis=axis),
        NodeSpec("GatherElements", 13, x, d.weight(d.integers(-size, size - 1, *within, dtype=dtype)), axis=axis),
        NodeSpec("GatherND", 13, x, d.weight(np.stack(columns, -1)), batch_dims=batch),
    )


def scatter(d: Draw) -> NodeSpec:
    x = d.numbers(*d.shape(2))
    reduction = d.one_of("add", "mul", "max", "min")
    axis = d.axis(x.ndim)
    within = [d.between(1, size) for size in x.shape]
    places = d.integers(-x.shape[axis], x.shape[axis] - 1, *within)
    updates = d.numbers(*within).astype(x.dtype)
    rows = d.integers(-len(x), len(x) - 1, 3, 1)
    return d.one_of(
        NodeSpec("ScatterElements", 18, x, d.weight(places), updates, axis=axis, reduction=reduction),
        NodeSpec("ScatterND", 18, x, d.weight(rows), x[[0, -1, 0]], reduction=reduction),
        NodeSpec("ScatterND", 11, x, d.weight(rows[:1]), -x[:1]),
        NodeSpec("Scatter", 9, x, np.argsort(x, axis, kind="stable"), -x, axis=axis),
    )


def select(d: Draw) -> NodeSpec:
    x = d.numbers(*d.shape())
    axis = d.maybe(d.axis(x.ndim))
    flags = d.integers(0, 1, d.between(1, x.size if axis is None else x.shape[axis]), dtype=np.bool_)
    return d.one_of(
        NodeSpec("NonZero", 13, x * d.flag()),
        NodeSpec("Compress", 11, x, d.weight(flags), axis=axis),
        NodeSpec("Unique", 11, x, outputs=4, axis=axis, sorted=d.flag()),
        NodeSpec("OneHot", 11, i64(x), d.indices(3), d.weight(f32([2, 5])), axis=axis),
        NodeSpec("Range", 11, *(d.weight(np.array(d.between(-6, 6) * 0.75, x.dtype)) for _ in range(3))),
        NodeSpec("ReverseSequence", 10, d.floats(4, 4, 2), d.integers(0, 4, 4), time_axis=1, batch_axis=0),
    )


def matmuls(d: Draw) -> NodeSpec:
    m, k, n = d.several(3, 0, 7)
    flip_a, flip_b = d.several(2, 0, 1)
    a = d.floats(*((k, m) if flip_a else (m, k)))
    b = d.weight(d.floats(*((n, k) if flip_b else (k, n))))
    bias = d.maybe(d.weight(d.floats(*d.one_of((), (n,), (m, 1), (1, n), (m, n)))))
    left = d.one_of((k,), (m, k), (2, 1, m, k))
    right = d.one_of((k,), (k, n), (3, k, n), (1, 1, 1, k, n))
    return d.one_of(
        NodeSpec(
            "Gemm", d.one_of(7, 13), a, b, bias, transA=flip_a, transB=flip_b, alpha=d.maybe(0.5), beta=d.maybe(2.0)
        ),
        NodeSpec("MatMul", 13, d.floats(*left), d.weight(d.floats(*right))),
    )


def einsum(d: Draw) -> NodeSpec:
    sizes = dict(zip("abcd", d.several(4, 1, 4), strict=True))
    terms = ["".join(d.rng.permutation(list(sizes))[: d.between(1, 3)]) for _ in range(d.between(1, 3))]
    result = "".join(letter for letter in d.rng.permutation(sorted(set("".join(terms)))) if d.flag())
    operands = [d.floats(*(sizes[letter] for letter in term)) for term in terms]
    return NodeSpec("Einsum", 12, *operands, equation=",".join(terms) + d.one_of("", f"->{result}"))


def fourier(d: Draw) -> NodeSpec:
    points = d.one_of(1, 7, 12, 30, 64, 100, 360, 1042, 9000)
    parts = d.between(1, 2)
    x = d.floats(2, points, 3, parts, scale=0.1 / math.sqrt(points))
    length = d.between(1, 2 * points)
    onesided = d.flag() if parts == 1 else 0
    axis = d.between(1, 2) if points < 100 else 1
    inverse = 0 if onesided else d.flag()
    window = d.weight(d.floats(min(length, points)))
    return d.one_of(
        NodeSpec(
            "DFT", 20, x[..., [0, -1]].copy(), d.maybe(Stored(i64(length))), Stored(i64(1)), inverse=1, onesided=1
        ),
        NodeSpec("DFT", 17, x, d.maybe(Stored(i64(length))), axis=axis, inverse=inverse, onesided=onesided),
        NodeSpec(
            "STFT", 17, x[:, :, 0, :1].copy(), d.indices(d.between(1, 9) + points // 4), window, onesided=onesided
        ),
    )


def unary(d: Draw) -> NodeSpec:
    """Over many magnitudes, and the values that are not numbers."""
    x = d.floats(5, 7) * f32(10.0 ** d.integers(-3, 2, 5, 1))
    x.flat[:4] = [0, np.inf, -np.inf, np.nan] if d.flag() else [0, 1, -1, 0.5]
    names = (
        "Abs Neg Sign Floor Ceil Round Reciprocal Sqrt Exp Log Erf Sin Cos Asin Acos Atan Sinh Cosh Asinh Acosh Atanh"
    )
    names += " IsNaN IsInf LeakyRelu Elu Selu ThresholdedRelu Softplus Softsign HardSigmoid Tanh Sigmoid"
    name = d.one_of(*names.split())
    opset = d.one_of(9, 13, 22)
    dtype = d.one_of(np.float32, np.float16, np.float64)
    is_cpu_only = name in ("Sin", "Cos") and dtype == np.float64  # `--strict` refuses these on Vulkan
    return NodeSpec(name, opset, x if is_cpu_only else x.astype(dtype))


def typed(d: Draw) -> NodeSpec:
    """The types that the suite seldom uses."""
    types = [np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32, np.uint64, np.int64, np.float16, np.float64]
    dtype = d.one_of(*types)
    other = d.one_of(np.bool_, np.float32, *types)
    a, b = (d.integers(1, 11, 3, 3, dtype=dtype) for _ in range(2))
    return d.one_of(
        NodeSpec(
            d.one_of("Add", "Sub", "Mul", "Div", "Max", "Greater", "Equal", "MatMul", "BitwiseXor"), 21, a, d.weight(b)
        ),
        NodeSpec(d.one_of("Neg", "Abs", "Sign", "Relu", "ReduceMax", "ReduceSum", "ReduceL2", "ArgMin"), 21, a),
        NodeSpec("Cast", 21, a, to=helper.np_dtype_to_tensor_dtype(np.dtype(other))),
        NodeSpec("Clip", 13, a, d.maybe(d.weight(b[0, 0, ...])), d.maybe(d.weight(b[0, 1, ...]))),
        NodeSpec("Pow", 15, a, d.weight(d.integers(0, 2, 3, dtype=other))),
        NodeSpec("Where", 16, a > 5, a, d.weight(b[0])),
        NodeSpec("CumSum", 14, a, d.indices(1)),
        NodeSpec("TopK", 11, a, d.indices([2]), outputs=2),
        NodeSpec("Pad", 13, a, d.indices([1, 0, 0, 2]), d.weight(b[0, 0, ...])),
        NodeSpec("MaxPool", 12, a[None], kernel_shape=[2], pads=[1, 0]),
    )


MAKERS = [
    unary,
    typed,
    broadcast,
    reduce,
    along_an_axis,
    slices,
    pad,
    rearrange,
    gather,
    scatter,
    select,
    matmuls,
    einsum,
    fourier,
]
