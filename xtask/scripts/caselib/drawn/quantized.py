"""Quantised operators.

Where a result is rounded to an integer, the scales are arbitrary, so that no value is likely to lie halfway.
Weights have 7 bits, since ONNX Runtime's int8 kernels saturate with more on some processors.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..build import Array
from .layers import window
from .sampling import Draw, NodeSpec, Operand, Stored

MS = "com.microsoft."


def codes(d: Draw, dtype: Any, *shape: int) -> Array:
    return d.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype)


def parameters(d: Draw, dtype: Any, times: float = 1.0) -> list[Operand]:
    """A scale and a zero point."""
    return [Stored(np.asarray(d.scales() * times, np.float32)), Stored(np.asarray(codes(d, dtype) // 2))]


def weights(d: Draw, shape: list[int], channels: int) -> list[Operand]:
    """Codes, a scale for all or for each channel, and a zero point to match."""
    each = d.one_of((), (channels,))
    zero = np.full(each, d.one_of(0, 3), np.int8)
    return [Stored(d.integers(-60, 60, *shape, dtype=np.int8)), Stored(d.scales(*each)), Stored(zero)]


def linear_quantization(d: Draw) -> NodeSpec:
    shape = d.shape(2)
    dtype = d.one_of(np.uint8, np.int8, np.uint16, np.int16)
    axis = d.axis(len(shape))
    block = d.one_of(None, None, 2)
    blocks = [*shape]
    blocks[axis] = (shape[axis] + 1) // 2
    each = blocks if block else d.one_of([], [shape[axis]])
    scale = d.weight(d.scales(*each))
    zero = d.weight(codes(d, dtype, *each))
    domain = d.one_of("", "", MS)
    op, x = d.one_of(("QuantizeLinear", d.floats(*shape)), ("DequantizeLinear", codes(d, dtype, *shape)))
    return NodeSpec(domain + op, 21, x, scale, zero, axis=axis, block_size=block)


def integer_conv(d: Draw) -> NodeSpec:
    kernel = d.several(d.between(1, 2), 1, 3)
    groups = d.one_of(1, 3)
    channels, out_channels = d.several(2, 1, 5)
    dtype = d.one_of(np.uint8, np.int8)
    attributes = {"group": groups, **window(d, kernel)}
    x = codes(d, dtype, 2, groups * channels, *d.several(len(kernel), 5, 7))
    w = weights(d, [groups * out_channels, channels, *kernel], groups * out_channels)
    rest = [
        *parameters(d, dtype),
        *w,
        *parameters(d, dtype, 9),
        d.maybe(Stored(codes(d, np.int8, groups * out_channels).astype(np.int32))),
    ]
    return d.one_of(
        NodeSpec("ConvInteger", 10, x, w[0], d.maybe(codes(d, dtype)), **attributes),
        NodeSpec("QLinearConv", 10, x, *rest, **attributes),
        NodeSpec(MS + "QLinearConv", 10, np.moveaxis(x, 1, -1).copy(), *rest, channels_last=1, **attributes),
    )


def integer_matmul(d: Draw) -> NodeSpec:
    m, k, n = d.several(3, 1, 12)
    a = codes(d, np.uint8, m, k)
    a_scale, a_zero = parameters(d, np.uint8)
    y = parameters(d, np.uint8, 9)
    b, scale, zero = weights(d, [k, n], n)
    bias = d.maybe(d.weight(d.floats(n)))
    whole_bias = d.maybe(Stored(d.integers(-99, 99, n, dtype=np.int32)))
    return d.one_of(
        NodeSpec("MatMulInteger", 10, a, b, d.maybe(a_zero), d.maybe(zero)),
        NodeSpec("QLinearMatMul", 10, a, a_scale, a_zero, b, scale, zero, *y),
        NodeSpec(MS + "MatMulIntegerToFloat", 17, a, b, a_scale, scale, a_zero, zero, bias),
        NodeSpec(MS + "DynamicQuantizeMatMul", 17, d.floats(2, m, k), b, scale, d.maybe(zero), bias),
        NodeSpec(
            MS + "QGemm", 17, a, a_scale, a_zero, b, scale, zero, whole_bias, *d.one_of([], y), alpha=d.maybe(0.5)
        ),
    )


def qlinear(d: Draw) -> NodeSpec:
    dtype = d.one_of(np.uint8, np.int8)
    last = d.flag()
    a, b = ([codes(d, dtype, 1, 3, 4, size), *parameters(d, dtype)] for size in (4, d.one_of(1, 4)))
    y = parameters(d, dtype)
    unit = [Stored(np.array(1 / 256, np.float32)), Stored(np.array(np.iinfo(dtype).min, dtype))]
    return d.one_of(
        NodeSpec(MS + "QLinearAdd", 17, *a, *b, *y),
        NodeSpec(MS + "QLinearMul", 17, *a, *b, *y),
        NodeSpec(MS + "QLinearSigmoid", 17, *a, *y),
        NodeSpec(MS + "QLinearLeakyRelu", 17, *a, *y, alpha=0.2),
        NodeSpec(MS + "QLinearSoftmax", 17, *a, *unit, axis=d.between(1, 3), opset=d.one_of(11, 13)),
        NodeSpec(MS + "QLinearWhere", 17, d.floats(4) > 0, *a, *b, *y),
        NodeSpec(MS + "QLinearConcat", 17, *y, *a, *b, axis=3),
        NodeSpec(
            MS + "QLinearAveragePool",
            17,
            *a,
            *y,
            kernel_shape=[2, 3],
            channels_last=last,
            **window(d, [2, 3], dilates=False),
        ),
        NodeSpec(MS + "QLinearGlobalAveragePool", 17, *a, *y, channels_last=last),
        NodeSpec(MS + "NhwcMaxPool", 17, a[0], kernel_shape=[2, 3], **window(d, [2, 3], dilates=False)),
    )


def matmul_n_bits(d: Draw) -> NodeSpec:
    bits = d.one_of(2, 4, 4, 8)
    block = d.one_of(16, 32, 128)
    k = d.one_of(16, 40, 128, 200)
    n = d.between(1, 19)
    blocks = -(-k // block)
    b = Stored(codes(d, np.uint8, n, blocks, block * bits // 8))
    scales = d.scales(n * blocks) / 2**bits
    zeros = d.one_of(None, Stored(codes(d, np.uint8, n * -(-blocks * bits // 8))), Stored(d.floats(n * blocks) + 8))
    x = d.floats(*d.one_of((1,), (2, 5)), k)
    bias = d.maybe(Stored(d.floats(n)))
    groups = d.one_of(None, None, Stored(d.rng.permutation(k).astype(np.int32) // block)) if bits == 4 else None
    if zeros is not None and zeros.value.dtype == np.uint8:
        groups = None  # ONNX Runtime would ignore the zero points
    return NodeSpec(
        MS + "MatMulNBits", 17, x, b, Stored(scales), zeros, groups, bias, K=k, N=n, bits=bits, block_size=block
    )


def gather_block_quantized(d: Draw) -> NodeSpec:
    bits = d.one_of(2, 4, 8)
    blocks = d.between(1, 3)
    table = Stored(codes(d, np.uint8, 7, blocks * 16 * bits // 8))
    scales = Stored(d.scales(7, blocks))
    zeros = d.maybe(Stored(codes(d, np.uint8, 7, -(-blocks * bits // 8))))
    return NodeSpec(
        MS + "GatherBlockQuantized", 17, table, d.integers(-7, 6, 2, 3), scales, zeros, bits=bits, block_size=16
    )


def matmul_bnb4(d: Draw) -> NodeSpec:
    k = d.between(1, 40)
    n = d.between(1, 9)
    b = Stored(codes(d, np.uint8, -(-k * n // 2)))
    scales = Stored(d.scales(-(-k * n // 16)) * 9)
    return NodeSpec(MS + "MatMulBnb4", 17, d.floats(2, k), b, scales, K=k, N=n, block_size=16, quant_type=d.flag())


def quantized_layer(d: Draw) -> NodeSpec:
    """What dynamic quantisation makes of attention, embeddings and recurrent layers."""
    x_scale, x_zero = parameters(d, np.uint8, 0.1)
    w, scale, zero = weights(d, [6, 24], 24)
    attention = [codes(d, np.uint8, 2, 3, 6), w, Stored(d.floats(24)), x_scale, scale, None, x_zero, zero]
    tokens = [d.integers(0, 4, 2, 3, dtype=np.int32) for _ in range(2)]
    tables = [Stored(codes(d, np.uint8, *shape)) for shape in [(5, 8)] * 3 + [(8,)] * 2]
    scales, zeros = zip(*(parameters(d, np.uint8) for _ in tables), strict=True)
    each = d.one_of((2,), (2, 12))
    matrices = [Stored(d.integers(-60, 60, 2, size, 12, dtype=np.int8)) for size in (5, 3)]
    of_each = [Stored(d.scales(*each) / 4), Stored(np.zeros(each, np.int8))]
    lstm = [d.floats(3, 1, 5), *matrices, Stored(d.floats(2, 24)), *[None] * 4, *of_each, *of_each]
    return d.one_of(
        NodeSpec(MS + "QAttention", 17, *attention, num_heads=2, unidirectional=d.flag()),
        NodeSpec(MS + "QEmbedLayerNormalization", 17, *tokens, *tables, None, *scales, *zeros, outputs=2),
        NodeSpec(MS + "DynamicQuantizeLSTM", 17, *lstm, outputs=3, hidden_size=3, direction="bidirectional"),
    )


def experts(d: Draw) -> NodeSpec:
    """Mixtures of experts, with gated MLPs whose two first layers are interleaved."""
    count = d.between(2, 5)
    rows = d.one_of(1, 7)
    width = d.one_of(32, 64)
    hidden = d.one_of(32, 96)
    inputs = [d.floats(rows, width), d.floats(rows, count)]
    settings: dict[str, Any] = {"k": d.between(1, 2), "normalize_routing_weights": d.flag(), "swiglu_fusion": 1}
    settings |= {"activation_type": "swiglu", "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 2.0}
    bits = d.one_of(0, 4, 8)
    layers: list[Operand] = []
    for n, k in (2 * hidden, width), (width, hidden):
        if bits:
            layers += [Stored(codes(d, np.uint8, count, n, k * bits // 8)), Stored(d.scales(count, n) / 2**bits)]
        else:
            layers.append(Stored(d.floats(count, n, k) / 4))
        layers.append(d.maybe(Stored(d.floats(count, n))))
    if bits:
        settings["normalize_routing_weights"] = 1  # ONNX Runtime's CPU kernel would ignore a 0
        return NodeSpec(MS + "QMoE", 17, *inputs, *layers, expert_weight_bits=bits, **settings)
    return NodeSpec(MS + "MoE", 17, *inputs, *layers, **settings)


MAKERS = [linear_quantization, integer_conv, integer_matmul, qlinear]
MAKERS += [matmul_n_bits, gather_block_quantized, matmul_bnb4, quantized_layer, experts]
