"""Elementwise operators, reductions and normalisations."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from caselib.build import f32, i64

from .case import MICROSOFT, Case, constant, flags, integers, normal, scaled, uniform, weight

ANY_NUMBER = """Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN
    LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tanh ThresholdedRelu"""
FRACTIONS = "Acos Asin Atanh Log Reciprocal Sqrt Tan"
BINARY = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul PRelu Sub Sum"
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"


def unary(scale: float) -> Iterator[Case]:
    n = scaled(400_000, scale)
    yield from (Case(op, "f32", [normal(n)]) for op in ANY_NUMBER.split())
    yield from (Case(op, "f32", [uniform(0.01, 0.99, n)]) for op in FRACTIONS.split())
    yield from (Case(op, "f64", [normal(n, dtype=np.float64)]) for op in ("Exp", "Neg", "Sin", "Tanh"))
    yield from (Case(op, "f16", [normal(n, dtype=np.float16)], atol=2e-3) for op in ("Relu", "Sigmoid"))
    yield from (Case(op, "i64", [integers(-99, 99, n)]) for op in ("Abs", "BitwiseNot", "Neg", "Sign"))
    yield from (Case(op, "fused", [normal(n)], domain=MICROSOFT) for op in ("FastGelu", "QuickGelu"))
    yield Case("Acosh", "f32", [uniform(1, 9, n)])
    yield Case("Not", "bool", [flags(n)])
    yield Case("Clip", "f32", [normal(n), f32(0), f32(1)])
    yield Case("Dropout", "inference", [normal(n)])
    yield Case("Bernoulli", "f32", [uniform(0, 1, n)], is_random=True, opset=21)
    yield Case("RandomNormalLike", "f32", [normal(n)], is_random=True, opset=21)
    yield Case("RandomUniformLike", "f32", [normal(n)], is_random=True, opset=21)
    yield Case("Multinomial", "wide", [normal(4, n // 4)], {"sample_size": 8}, is_random=True, opset=21)


def binary(scale: float) -> Iterator[Case]:
    rows = scaled(800, scale)
    n = 500 * rows
    yield from (Case(op, "f32", [normal(n), uniform(1, 2, n)]) for op in BINARY.split())
    for op in ("Add", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Less", "Max", "Mod", "Mul"):
        yield Case(op, "i64", [integers(-9999, 9999, n), integers(1, 99, n)])
    for op in ("Add", "Div", "Mod"):
        yield Case(op, "i32", [integers(-9999, 9999, n, dtype=np.int32), integers(1, 99, n, dtype=np.int32)])
    yield from (Case(op, "bool", [flags(n), flags(n)]) for op in ("And", "Or", "Xor"))
    yield Case("Add", "u8", [integers(0, 99, n, dtype=np.uint8)] * 2)
    yield Case("Add", "f64", [normal(n, dtype=np.float64)] * 2)
    yield Case("Add", "row", [normal(rows, 500), normal(500)])
    yield Case("Add", "column", [normal(rows, 500), normal(rows, 1)])
    yield Case("Add", "outer", [normal(rows, 1), normal(500)])
    yield Case("Mul", "three channels last", [normal(n // 3, 3), normal(3)])
    yield Case("Mod", "f32", [normal(n), uniform(1, 2, n)], {"fmod": 1})
    yield Case("Pow", "f32", [uniform(0.1, 2, n), normal(n)])
    yield Case("Pow", "square", [normal(n), f32(2)])
    yield Case("BitShift", "u32", [integers(0, 31, n, dtype=np.uint32)] * 2, {"direction": "LEFT"})
    yield Case("Where", "f32", [flags(n), normal(n), normal(n)])
    yield Case("Where", "mask", [flags(500), normal(rows, 500), f32(0)])


def conversions(scale: float) -> Iterator[Case]:
    rows = scaled(800, scale)
    n = 500 * rows
    for source, target in [
        ("float32", "FLOAT16"), ("float16", "FLOAT"), ("float32", "INT64"), ("int64", "FLOAT"), ("uint8", "FLOAT"),
        ("float32", "UINT8"), ("float32", "DOUBLE"), ("int64", "INT32"), ("bool", "FLOAT"), ("int64", "BOOL"),
    ]:  # fmt: skip
        operand = integers(0, 2 if source == "bool" else 200, n, dtype=source)
        yield Case("Cast", f"{source} to {target.lower()}", [operand], {"to": getattr(TensorProto, target)})
    step, zero = f32(1 / 32), np.array(128, np.uint8)
    yield Case("QuantizeLinear", "u8", [normal(n), step, zero])
    yield Case("DequantizeLinear", "u8", [integers(0, 255, n, dtype=np.uint8), step, zero])
    yield Case("DequantizeLinear", "per row", [integers(-99, 99, rows, 500, dtype=np.int8), weight(rows)], {"axis": 0})
    yield Case("DynamicQuantizeLinear", "u8", [normal(n)], outputs=3, atol=1)


def reductions(scale: float) -> Iterator[Case]:
    rows = scaled(800, scale)
    n = 500 * rows
    layouts = {"rows": ((rows, 500), 1), "columns": ((rows, 500), 0), "all": ((n,), 0), "short rows": ((n // 4, 4), 1)}
    for label, (shape, axis) in layouts.items():
        for kind in REDUCTIONS.split():
            yield Case(f"Reduce{kind}", label, [uniform(0.999, 1.001, *shape), i64([axis])], atol=1e-2)
        yield from (Case(op, label, [normal(*shape)], {"axis": axis}) for op in ("ArgMax", "ArgMin", "Hardmax"))
        yield from (Case(op, label, [normal(*shape)], {"axis": axis}) for op in ("LogSoftmax", "Softmax"))
        yield Case("LpNormalization", label, [normal(*shape)], {"axis": axis}, opset=21)
        yield Case("CumSum", label, [uniform(0, 1, *shape), i64(axis)])
    yield Case("CumSum", "i64", [integers(0, 2, rows, 500), i64(1)])
    yield Case("ReduceSum", "i64", [integers(0, 99, rows, 500), i64([1])])
    yield Case("ReduceMean", "channels", [normal(1, 64, scaled(80, scale), 80), i64([1])])
    for op in ("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"):
        yield Case(op, "many channels", [normal(scaled(4, scale), 2048, 7, 7)], opset=21)
        yield Case(op, "one channel", [normal(1, 1, rows, 500)], opset=21)
    yield Case("SoftmaxCrossEntropyLoss", "rows", [normal(rows, 500), integers(0, 500, rows)])
    yield Case("NegativeLogLikelihoodLoss", "rows", [normal(rows, 500), integers(0, 500, rows)], opset=21)


def normalisations(scale: float) -> Iterator[Case]:
    for label, width in {"wide": 768, "narrow": 16}.items():
        x = normal(1, scaled(400_000 // width, scale), width)
        yield Case("LayerNormalization", label, [x, weight(width), weight(width)])
        yield Case("RMSNormalization", label, [x, weight(width)])
        yield Case("SkipLayerNormalization", label, [x, x, weight(width), weight(width)], domain=MICROSOFT)
    for label, (channels, side) in {"many channels": (512, 28), "four channels": (4, 320)}.items():
        x = normal(1, channels, scaled(side, scale), side)
        affine = [weight(channels), weight(channels)]
        statistics = [weight(channels), constant(uniform(1, 2, channels))]
        yield Case("BatchNormalization", label, [x, *affine, *statistics])
        yield Case("BatchNormalization", f"training, {label}", [x, *affine, *statistics], outputs=5, opset=9)
        yield Case("InstanceNormalization", label, [x, *affine])
        yield Case("GroupNormalization", label, [x, *affine], {"num_groups": 4})
        yield Case("MeanVarianceNormalization", label, [x], atol=1e-3)
        yield Case("LRN", label, [x], {"size": 5})


FAMILIES = [unary, binary, conversions, reductions, normalisations]
