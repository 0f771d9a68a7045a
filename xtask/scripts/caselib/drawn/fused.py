"""The float operators of the domain com.microsoft."""

from __future__ import annotations

import numpy as np

from ..build import Array, Values
from .layers import conv
from .quantized import MS
from .sampling import Draw, NodeSpec, Operand, Stored


def padding_mask(d: Draw, batch: int, queries: int, keys: int) -> Array | None:
    """Any of the forms of a mask. The first key is always seen."""
    ends = d.integers(1, keys, batch, dtype=np.int32)
    flags = (np.arange(keys) < ends[:, None]).astype(np.int32)
    return d.one_of(None, ends, flags, np.repeat(flags[:, None], queries, 1))


def rotary_tables(d: Draw, pairs: int) -> list[Operand]:
    angles = d.floats(16, pairs)
    return [Stored(np.cos(angles)), Stored(np.sin(angles))]


def packed_attention(d: Draw) -> NodeSpec:
    batch, heads = d.several(2, 1, 3)
    new = d.between(1, 5)
    past = d.one_of(0, 3)
    widths = [heads * 4, heads * 4, heads * (4 if past else d.one_of(4, 6))]
    w = Stored(d.floats(10, sum(widths), scale=0.3))
    bias = Stored(d.floats(sum(widths)))
    mask = padding_mask(d, batch, new, past + new)
    cache = d.floats(2, batch, heads, past, 4) if past else None
    scores = None if past else d.maybe(d.floats(d.one_of(1, batch), heads, new, new))
    attributes: Values = {"num_heads": heads, "unidirectional": d.flag(), "scale": d.maybe(0.3)}
    attributes |= {"qkv_hidden_sizes": widths if widths[0] != widths[2] else None, "outputs": 2 if past else 1}
    return NodeSpec(MS + "Attention", 17, d.floats(batch, new, 10), w, bias, mask, cache, scores, **attributes)


def multi_head_attention(d: Draw) -> NodeSpec:
    batch, heads = d.several(2, 1, 3)
    new = d.between(1, 5)
    past = d.one_of(0, 3)
    keys = new if past else d.one_of(new, 6)
    q, k, v = (d.floats(batch, size, heads * 4) for size in (new, keys, keys))
    bias = d.maybe(Stored(d.floats(heads * 12)))
    mask = padding_mask(d, batch, new, past + keys)
    if not past and d.between(0, 3) == 0:
        k = d.floats(batch, heads, keys, 4)
        v = d.floats(batch, heads, keys, 4)
        bias = None
    scores = d.maybe(d.floats(d.one_of(1, batch), d.one_of(1, heads), new, past + keys))
    cache = [d.floats(batch, heads, past, 4) for _ in range(2 if past else 0)]
    attributes: Values = {"num_heads": heads, "unidirectional": d.flag() * (keys == new), "outputs": 1 + len(cache)}
    return NodeSpec(
        MS + "MultiHeadAttention", 17, q, k, v, bias, mask, scores, *cache, scale=d.maybe(0.3), **attributes
    )


def group_query_attention(d: Draw) -> NodeSpec:
    batch, few, run = d.several(3, 1, 2)
    new = d.one_of(1, 4)
    past = d.one_of(0, 5)
    spare = d.one_of(0, 0, new + 2)
    qkv: list[Operand] = [d.floats(batch, new, heads * 16) for heads in (few * run, few, few)]
    if d.flag():
        qkv = [d.floats(batch, new, few * (run + 2) * 16), None, None]
    cache = [d.floats(batch, few, past + spare, 16) for _ in range(2)]
    last = np.full(batch, past + new - 1, np.int32)
    last[1:] -= 2 if past else 0
    for part in cache:
        part *= (np.arange(past + spare) <= last[:, None] - new)[:, None, :, None]
    rotates = d.flag()
    tables = rotary_tables(d, 8) if rotates else [None, None]
    extras: list[Operand] = [d.maybe(d.integers(0, 5, batch, new)) if rotates else None]
    extras += [d.one_of(None, None, d.floats(1, 1, new, past + new)), d.one_of(None, None, d.floats(few * run))]
    extras += [None, None, *(Stored(d.floats(16)) for _ in range(d.one_of(0, 0, 2)))]
    attributes: Values = {"num_heads": few * run, "kv_num_heads": few, "do_rotary": rotates, "scale": d.maybe(0.3)}
    attributes |= {"rotary_interleaved": d.flag(), "local_window_size": d.maybe(3), "softcap": d.one_of(0.0, 0.0, 2.0)}
    total = np.array(past + new, np.int32)
    return NodeSpec(
        MS + "GroupQueryAttention", 17, *qkv, *cache, last, total, *tables, *extras, outputs=3, **attributes
    )


def rotary_embedding(d: Draw) -> NodeSpec:
    x = d.one_of(d.floats(2, 3, 16), d.floats(2, 2, 3, 8))
    partly = d.flag()
    tables = rotary_tables(d, 2 if partly else 4)
    places = d.integers(0, 9, 2, 3)
    attributes: Values = {"interleaved": d.flag(), "num_heads": 2, "rotary_embedding_dim": 4 * partly}
    return d.one_of(
        NodeSpec(MS + "RotaryEmbedding", 17, x, d.one_of(places, places[0, :1]), *tables, **attributes),
        NodeSpec("RotaryEmbedding", 23, x, *tables, places, **attributes),
    )


def fused_norm(d: Draw) -> NodeSpec:
    x = d.floats(2, 3, 8)
    skip = d.floats(*d.one_of((2,), (1,), ()), 3, 8)
    gain, shift, bias = (Stored(d.floats(8)) for _ in range(3))
    words, places, segments = (Stored(d.floats(9, 8)) for _ in range(3))
    tokens, kinds = (d.integers(0, 8, 2, 3, dtype=np.int32) for _ in range(2))
    mask = np.array([[1, 1, 1], [1, 1, 0]], np.int32)
    order = d.maybe(d.integers(0, 8, 2, 3, dtype=np.int32))
    embeddings: list[Operand] = [tokens, kinds, words, places, segments]
    if d.flag():
        embeddings[1] = embeddings[4] = None
    return d.one_of(
        NodeSpec(MS + "SkipLayerNormalization", 17, x, skip, gain, d.maybe(shift), d.maybe(bias), epsilon=d.maybe(0.1)),
        NodeSpec(MS + "SkipSimplifiedLayerNormalization", 17, x, skip, gain, d.maybe(bias), epsilon=d.maybe(0.1)),
        NodeSpec(MS + "EmbedLayerNormalization", 17, *embeddings, gain, shift, d.maybe(mask), order, outputs=3),
    )


def fused_gelu(d: Draw) -> NodeSpec:
    x = d.floats(2, 3, 8, scale=3)
    bias = d.weight(d.floats(8))
    return d.one_of(
        NodeSpec(MS + "Gelu", 17, x),
        NodeSpec(MS + "BiasGelu", 17, x, bias),
        NodeSpec(MS + "FastGelu", 17, x, d.maybe(bias)),
        NodeSpec(MS + "QuickGelu", 17, x, alpha=d.maybe(1.0)),
    )


def fused_conv(d: Draw) -> NodeSpec:
    plain = conv(d)
    name, values = d.one_of(
        ("Relu", None), ("Tanh", None), ("LeakyRelu", [0.1]), ("Clip", [-0.5, 0.5]), ("HardSigmoid", [0.2, 0.5])
    )
    return NodeSpec(
        MS + "FusedConv", 17, *plain.operands, activation=name, activation_params=values, **plain.attributes
    )


def fused_matmul(d: Draw) -> NodeSpec:
    flags: Values = {"transA": d.flag(), "transB": d.flag(), "alpha": d.maybe(0.5)}
    a = d.floats(3, 3, 3)
    b = d.floats(3, 3, 3)
    name = d.one_of("LeakyRelu", "Elu", "Selu", "Softplus", "Softsign", "ThresholdedRelu")
    activation: Values = {"activation": name, "activation_alpha": None if "Soft" in name else 0.1}
    activation["activation_gamma"] = 1.5 if name == "Selu" else None
    return d.one_of(
        NodeSpec(MS + "FusedMatMul", 17, a, d.weight(b), transBatchA=d.flag(), transBatchB=d.flag(), **flags),
        NodeSpec(MS + "FusedGemm", 17, a[0], d.weight(b[0]), b[1, 0], **activation, **flags),
    )


def stateful(d: Draw) -> NodeSpec:
    steps = d.one_of(1, 3, 40)
    heads = d.between(1, 2)
    q, k, v = (d.floats(2, steps, count * 4, scale=0.3) for count in (heads * d.between(1, 2), heads, heads))
    gates = [-np.abs(d.floats(2, steps, heads * d.one_of(1, 4))), d.scales(2, steps, heads) * 9]
    counts: Values = {"q_num_heads": q.shape[2] // 4, "kv_num_heads": heads}
    taps: list[Operand] = [d.floats(2, 5, steps), Stored(d.floats(5, 1, 4))]
    taps += [d.maybe(Stored(d.floats(5))), d.maybe(d.floats(2, 5, 3))]
    return d.one_of(
        NodeSpec(MS + "LinearAttention", 17, q, k, v, d.maybe(d.floats(2, heads, 4, 4)), *gates, outputs=2, **counts),
        NodeSpec(MS + "CausalConvWithState", 17, *taps, outputs=2, activation=d.maybe("silu"), ndim=d.maybe(1)),
    )


MAKERS = [stateful, packed_attention, multi_head_attention, group_query_attention, rotary_embedding]
MAKERS += [fused_norm, fused_gelu, fused_conv, fused_matmul]
