"""Products, convolutions, pools, attention and recurrent layers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from caselib.build import Array, Rng, f32

from .case import MICROSOFT, Case, Drawn, Operand, constant, integers, normal, scaled, weight


def products(scale: float) -> Iterator[Case]:
    rows = scaled(128, scale)
    yield Case("MatMul", "weights", [normal(rows, 512), weight(512, 512)])
    yield Case("MatMul", "two inputs", [normal(rows, 512, deviation=0.05), normal(512, 512)])
    yield Case("MatMul", "one row", [normal(1, 768), weight(768, 4 * rows, fan_in=768)])
    yield Case("MatMul", "one column", [normal(6 * rows, 512, deviation=0.05), normal(512, 1)])
    yield Case("MatMul", "long sums", [normal(4, 400 * rows, deviation=0.01), normal(400 * rows, 4)], atol=1e-3)
    yield Case("MatMul", "points", [normal(1000 * rows, 3), normal(3, 3)])
    yield Case("MatMul", "many small", [normal(200 * rows, 4, 4), normal(200 * rows, 4, 4)])
    yield Case("MatMul", "heads", [normal(scaled(12, scale), 128, 64), normal(scaled(12, scale), 64, 128)])
    yield Case("MatMul", "f64", [normal(rows, 256, dtype=np.float64), normal(256, 256, dtype=np.float64)])
    yield Case("MatMul", "i64", [integers(-9, 9, rows, 64), integers(-9, 9, 64, 64)])
    yield Case("Gemm", "linear layer", [normal(rows, 512), weight(512, 512), weight(512)], {"transB": 1})
    yield Case("Gemm", "transposed", [normal(512, rows, deviation=0.05), normal(512, 512)], {"transA": 1})
    equations: dict[str, list[tuple[int, ...]]] = {
        "bhqd,bhkd->bhqk": [(1, scaled(12, scale), 128, 64)] * 2,
        "nd,nd->n": [(24 * rows, 128)] * 2,
        "i,j->ij": [(6 * rows,), (500,)],
        "ij,jk,kl->il": [(rows, 256), (256, 16), (16, 256)],
    }
    for equation, shapes in equations.items():
        yield Case("Einsum", equation, [normal(*shape, deviation=0.3) for shape in shapes], {"equation": equation})

    # Seven bits of weights, with which no instruction set saturates.
    bytes_in = integers(0, 255, rows, 512, dtype=np.uint8)
    bytes_of_weights = constant(integers(-63, 63, 512, 512, dtype=np.int8))
    unsigned = [f32(1 / 64), np.array(128, np.uint8)]
    signed = [f32(1 / 1024), np.array(0, np.int8)]
    yield Case("MatMulInteger", "weights", [bytes_in, bytes_of_weights, unsigned[1]])
    yield Case("QLinearMatMul", "weights", [bytes_in, *unsigned, bytes_of_weights, *signed, *unsigned], atol=1)
    image = integers(0, 255, 1, 64, scaled(28, scale), 28, dtype=np.uint8)
    filters = constant(integers(-63, 63, 64, 64, 3, 3, dtype=np.int8))
    padded = {"pads": [1] * 4}
    yield Case("QLinearConv", "3 by 3", [image, *unsigned, filters, *signed, *unsigned], padded, atol=1)
    yield Case("ConvInteger", "3 by 3", [image, filters, unsigned[1]], padded)
    nibbles = constant(integers(0, 255, 512, 16, 16, dtype=np.uint8))
    blocks = [normal(rows, 512), nibbles, weight(512, 16, fan_in=10_000)]
    yield Case("MatMulNBits", "4 bits", blocks, {"K": 512, "N": 512, "block_size": 32}, domain=MICROSOFT)


def convolutions(scale: float) -> Iterator[Case]:
    def convolution(label: str, sizes: list[int], filters: list[int], op: str = "Conv", **attributes: Any) -> Case:
        channels, first, *rest = sizes
        pads = {"pads": [size // 2 for size in filters[2:]] * 2} if op == "Conv" else {}
        operands = [normal(1, channels, max(2, scaled(first, scale)), *rest), weight(*filters)]
        return Case(op, label, operands, pads | attributes, atol=1e-3)

    yield convolution("3 by 3", [64, 28, 28], [64, 64, 3, 3])
    yield convolution("1 by 1", [256, 28, 28], [64, 256, 1, 1])
    yield convolution("stem", [3, 112, 224], [32, 3, 7, 7], strides=[2, 2])
    yield convolution("one channel", [1, 400, 500], [1, 1, 5, 5])
    yield convolution("to one channel", [32, 80, 128], [1, 32, 3, 3])
    yield convolution("depthwise", [128, 56, 56], [128, 1, 3, 3], group=128)
    yield convolution("depthwise, wide", [64, 28, 28], [64, 1, 31, 31], group=64)
    yield convolution("groups", [128, 28, 28], [128, 4, 3, 3], group=32)
    yield convolution("dilated", [64, 28, 28], [64, 64, 3, 3], dilations=[6, 6], pads=[6] * 4)
    yield convolution("1-D", [128, 500], [128, 128, 7])
    yield convolution("1-D filter bank", [1, 16_000], [64, 1, 400], strides=[160])
    yield convolution("1-D depthwise", [512, 500], [512, 1, 31], group=512)
    yield convolution("3-D", [16, 8, 32, 32], [16, 16, 3, 3, 3])
    yield convolution("3-D, one channel", [1, 16, 48, 48], [8, 1, 3, 3, 3])
    yield convolution("3-D depthwise", [32, 8, 32, 32], [32, 1, 3, 3, 3], group=32)
    transposed = "ConvTranspose"
    yield convolution("2 by 2", [64, 28, 28], [64, 64, 2, 2], transposed, strides=[2, 2])
    yield convolution("4 by 4", [64, 28, 28], [64, 32, 4, 4], transposed, strides=[2, 2], pads=[1] * 4)
    yield convolution("depthwise", [64, 28, 28], [64, 1, 4, 4], transposed, strides=[2, 2], group=64)
    yield convolution("1-D", [128, 200], [128, 64, 16], transposed, strides=[8])
    yield convolution("3-D", [32, 8, 16, 16], [32, 16, 2, 2, 2], transposed, strides=[2, 2, 2])


def pools(scale: float) -> Iterator[Case]:
    image = normal(1, 64, 2 * scaled(40, scale), 80)
    plane = normal(1, 1, 2 * scaled(400, scale), 500)
    halving = {"kernel_shape": [2, 2], "strides": [2, 2]}
    layouts: dict[str, tuple[Drawn, dict[str, Any]]] = {
        "2 by 2": (image, halving),
        "3 by 3": (image, {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),
        "13 by 13": (image, {"kernel_shape": [13, 13], "pads": [6] * 4}),
        "one channel": (plane, {"kernel_shape": [3, 3], "pads": [1] * 4}),
        "1-D, wide": (normal(1, 8, scaled(50_000, scale)), {"kernel_shape": [101], "pads": [50, 50]}),
        "3-D": (normal(1, 16, 2 * scaled(12, scale), 32, 32), {"kernel_shape": [2] * 3, "strides": [2] * 3}),
    }
    for label, (x, window) in layouts.items():
        yield from (Case(op, label, [x], window) for op in ("AveragePool", "LpPool", "MaxPool"))
    yield Case("MaxPool", "with indices", [image], halving, outputs=2)
    shape = (1, 64, scaled(40, scale), 40)

    def places(rng: Rng) -> Array:
        count = int(np.prod(shape))
        return (4 * np.arange(count) + rng.integers(0, 4, count)).reshape(shape)

    yield Case("MaxUnpool", "2 by 2", [normal(*shape), Drawn(places)], halving)


def attention(scale: float) -> Iterator[Case]:
    heads = normal(scaled(1, scale), 8, 128, 64)
    yield Case("Attention", "128 tokens", [heads] * 3)
    yield Case("Attention", "causal", [heads] * 3, {"is_causal": 1})
    cache = normal(1, 4, scaled(1000, scale), 64)
    yield Case("Attention", "one query", [normal(1, 16, 1, 64), cache, cache])
    yield Case("Attention", "small windows", [normal(scaled(64, scale), 3, 49, 32)] * 3)
    tokens = normal(scaled(1, scale), 128, 512)
    yield Case("MultiHeadAttention", "128 tokens", [tokens] * 3, {"num_heads": 8}, domain=MICROSOFT)
    crossed = [tokens, heads, heads]
    yield Case(
        "MultiHeadAttention", "scores", crossed, {"num_heads": 8}, outputs=4, gives_floats=True, domain=MICROSOFT
    )
    length = scaled(800, scale)
    angles = constant(normal(length, 32))
    yield Case("RotaryEmbedding", "heads", [normal(1, 8, length, 64), angles, angles, integers(0, length, 1, length)])


def recurrent(scale: float) -> Iterator[Case]:
    for op, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
        for label, (steps, batch, hidden, directions) in {
            "small": (500, 1, 32, 1),
            "both directions": (50, 8, 128, 2),
            "wide": (20, 1, 512, 1),
        }.items():
            matrix = weight(directions, gates * hidden, hidden, fan_in=4 * hidden)
            bias = weight(directions, 2 * gates * hidden)
            operands: list[Operand] = [normal(scaled(steps, scale), batch, hidden), matrix, matrix, bias]
            direction = "forward" if directions == 1 else "bidirectional"
            yield Case(op, label, operands, {"hidden_size": hidden, "direction": direction}, outputs=2)


FAMILIES = [products, convolutions, pools, attention, recurrent]
