"""The layers of the default domain."""

from __future__ import annotations

import numpy as np

from ..build import Values, f32
from .sampling import Draw, NodeSpec, Stored


def window(d: Draw, kernel: list[int], *, dilates: bool = True) -> Values:
    """ONNX Runtime departs from the specification for SAME padding with dilations, or with gaps between windows."""
    rank = len(kernel)
    if d.between(0, 2) == 0:
        strides = [d.between(1, size) for size in kernel]
        return {"auto_pad": d.one_of("SAME_UPPER", "SAME_LOWER", "VALID"), "strides": strides}
    pads = [d.between(0, size - 1) for size in kernel * 2]
    dilations = d.maybe(d.several(rank, 1, 2)) if dilates else None
    return {"pads": d.maybe(pads), "strides": d.maybe(d.several(rank, 1, 3)), "dilations": dilations}


def conv(d: Draw) -> NodeSpec:
    kernel = d.several(d.one_of(1, 2, 2, 3), 1, 3)
    groups = d.one_of(1, 1, 3)
    channels, out_channels = d.several(2, 1, 9)
    x = d.floats(d.between(1, 2), groups * channels, *d.several(len(kernel), 5, 11))
    w = d.floats(groups * out_channels, channels, *kernel, scale=0.1)
    bias = d.maybe(d.weight(d.floats(groups * out_channels)))
    return NodeSpec("Conv", d.one_of(7, 11, 22), x, d.weight(w), bias, group=groups, **window(d, kernel))


def conv_transpose(d: Draw) -> NodeSpec:
    kernel = d.several(d.one_of(1, 2, 2, 3), 1, 4)
    groups = d.one_of(1, 1, 2)
    channels, out_channels = d.several(2, 1, 3)
    x = d.floats(2, groups * channels, *d.several(len(kernel), 4, 6))
    attributes = window(d, kernel)
    w = d.floats(groups * channels, out_channels, *kernel)
    bias = d.maybe(d.weight(d.floats(groups * out_channels)))
    if strides := attributes["strides"]:
        attributes["output_padding"] = d.maybe([d.between(0, stride - 1) for stride in strides])
        if "auto_pad" in attributes and d.flag():
            sizes = zip(x.shape[2:], strides, kernel, strict=True)
            attributes["output_shape"] = [(n - 1) * stride + d.between(1, size) for n, stride, size in sizes]
    return NodeSpec("ConvTranspose", 11, x, d.weight(w), bias, group=groups, **attributes)


def pool(d: Draw) -> NodeSpec:
    kernel = d.several(d.one_of(1, 2, 2, 3), 1, 3)
    x = d.floats(2, 3, *d.several(len(kernel), 5, 10))
    plain, dilated = ({"kernel_shape": kernel, **window(d, kernel, dilates=flag)} for flag in (False, True))
    return d.one_of(
        NodeSpec("MaxPool", d.one_of(10, 12, 22), x, ceil_mode=d.flag(), **dilated),
        NodeSpec("MaxPool", 12, x, outputs=2, storage_order=d.flag(), ceil_mode=d.flag(), **dilated),
        NodeSpec("AveragePool", d.one_of(10, 19, 22), x, ceil_mode=d.flag(), count_include_pad=d.flag(), **plain),
        NodeSpec("AveragePool", 19, x, **{d.one_of("ceil_mode", "count_include_pad"): 1}, **dilated),
        NodeSpec("LpPool", 18, x, p=d.between(1, 3), ceil_mode=d.flag(), **dilated),
        NodeSpec(d.one_of("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"), 7, x),
    )


def resize(d: Draw) -> NodeSpec:
    x = d.floats(1, 2, *d.several(2, 2, 9))
    mode = d.one_of("nearest", "linear", "cubic")
    scales = f32([1, 1, *(d.one_of(0.5, 0.75, 1.5, 2, 2.5, 4) for _ in range(2))])
    if d.between(0, 3) == 0:
        return d.one_of(
            NodeSpec("Upsample", 7, x, scales=scales.tolist(), mode=mode),
            NodeSpec("Upsample", 9, x, d.weight(scales), mode=mode),
            NodeSpec("Resize", 10, x, d.weight(scales), mode=mode),
        )
    mappings = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
    attributes: Values = {"mode": mode, "coordinate_transformation_mode": d.one_of(*mappings)}
    if mode == "nearest":
        attributes["nearest_mode"] = d.one_of("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": d.maybe(-0.5), "exclude_outside": d.flag()}
    if d.flag():
        return NodeSpec("Resize", 19, x, None, d.weight(scales), **attributes)
    policy = d.one_of("stretch", "stretch", "not_larger", "not_smaller")
    sizes = d.indices(d.several(2, 2, 12))
    return NodeSpec("Resize", 19, x, None, None, sizes, axes=[2, 3], keep_aspect_ratio_policy=policy, **attributes)


def sample(d: Draw) -> NodeSpec:
    rank = d.between(2, 3)
    x = d.floats(2, 3, *d.several(rank, 2, 6))
    grid = d.floats(2, *d.several(rank, 1, 4), rank)
    mode = d.one_of("linear", "nearest", "cubic")
    padding = d.one_of("zeros", "border", "reflection")
    corners = d.rng.uniform(-1, 6, (3, 2))
    regions = f32(np.concatenate([corners, corners + d.rng.uniform(0.2, 6, (3, 2))], 1))
    roi: Values = {"output_height": 2, "output_width": 3, "sampling_ratio": d.between(0, 2), "spatial_scale": 0.75}
    return d.one_of(
        NodeSpec("GridSample", 20, x, grid, mode=mode, padding_mode=padding, align_corners=d.flag()),
        NodeSpec("RoiAlign", 16, x, regions, d.integers(0, 1, 3), mode=d.one_of("avg", "max"), **roi),
        NodeSpec("AffineGrid", 20, d.floats(2, rank, rank + 1), d.indices(x.shape), align_corners=d.flag()),
    )


def suppress(d: Draw) -> NodeSpec:
    batch = d.between(1, 2)
    classes = d.between(1, 3)
    count = d.between(1, 40)
    boxes = np.abs(d.floats(batch, count, 4))
    scores = d.floats(batch, classes, count)
    settings = d.indices([d.between(0, 50)]), d.weight(f32([d.one_of(0, 0.2, 0.6)])), d.maybe(d.weight(f32([0.5])))
    return NodeSpec("NonMaxSuppression", 11, boxes, scores, *settings, center_point_box=d.flag())


def norm(d: Draw) -> NodeSpec:
    x = d.floats(2, 6, *d.several(d.between(0, 3), 3, 5)) + 1
    axis = d.axis(x.ndim)
    channels = [d.weight(np.abs(d.floats(6)) + 0.5) for _ in range(4)]
    gain, shift = (d.weight(d.floats(*x.shape[axis:])) for _ in range(2))
    return d.one_of(
        NodeSpec("BatchNormalization", d.one_of(7, 9, 15), x, *channels, epsilon=d.maybe(0.1)),
        NodeSpec("InstanceNormalization", 7, x, *channels[:2], epsilon=d.maybe(0.1)),
        NodeSpec("GroupNormalization", 21, x, *channels[:2], num_groups=d.one_of(1, 2)),
        NodeSpec("LayerNormalization", 17, x, gain, d.maybe(shift), outputs=d.one_of(1, 3), axis=axis),
        NodeSpec("RMSNormalization", 23, x, gain, axis=axis),
        NodeSpec("SimplifiedLayerNormalization", 17, x, gain, axis=axis),
        NodeSpec("LRN", 13, x, size=d.one_of(1, 3, 5), alpha=0.5, beta=d.maybe(0.5), bias=d.maybe(2.0)),
    )


def recurrent(d: Draw) -> NodeSpec:
    op, gates, functions = d.one_of(("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    direction = d.one_of("forward", "reverse", "bidirectional")
    both = 1 + (direction == "bidirectional")
    steps = d.one_of(1, 3, 40)
    batch, width, hidden = d.several(3, 1, 4)
    w, r = (Stored(d.floats(both, gates * hidden, size, scale=0.3)) for size in (width, hidden))
    operands = [d.weight(d.floats(both, 2 * gates * hidden)), d.integers(1, steps, batch, dtype=np.int32)]
    operands.append(d.floats(both, batch, hidden))
    attributes: Values = {"hidden_size": hidden, "direction": direction, "clip": d.maybe(0.8)}
    attributes["activations"] = d.maybe([d.one_of("Tanh", "Sigmoid", "Softsign") for _ in range(functions * both)])
    if op == "GRU":
        attributes["linear_before_reset"] = d.flag()
    if op == "LSTM":
        operands += [d.floats(both, batch, hidden), d.weight(d.floats(both, 3 * hidden, scale=0.3))]
        attributes["input_forget"] = d.flag()
    x = d.floats(steps, batch, width)
    outputs = 3 if op == "LSTM" else 2
    return NodeSpec(op, d.one_of(7, 14), x, w, r, *map(d.maybe, operands), outputs=outputs, **attributes)


def attention(d: Draw) -> NodeSpec:
    batch, few, run = d.several(3, 1, 2)
    queries, keys = d.several(2, 1, 5)
    past = d.one_of(0, 3)
    keys = queries if past else keys
    q = d.floats(batch, few * run, queries, 8)
    k = d.floats(batch, few, keys, 8)
    v = d.floats(batch, few, keys, 4)
    mask = d.floats(*d.one_of((), (batch, 1), (1, few * run)), queries, past + keys)
    cache = [d.floats(batch, few, past, size) for size in (8, 4)] if past else []
    attributes: Values = {"is_causal": d.flag(), "scale": d.maybe(0.2), "softcap": d.one_of(None, None, 2.0)}
    if d.flag():
        q, k, v = (x.swapaxes(1, 2).reshape(batch, x.shape[2], -1) for x in (q, k, v))
        attributes |= {"q_num_heads": few * run, "kv_num_heads": few}
    return NodeSpec(
        "Attention", 23, q, k, v, d.one_of(None, mask, mask > 0), *cache, outputs=1 + len(cache), **attributes
    )


def withdrawn(d: Draw) -> NodeSpec:
    x = d.floats(2, 3, 6, 7)
    return d.one_of(
        NodeSpec(d.one_of("Affine", "ScaledTanh", "ParametricSoftplus"), 8, x, alpha=0.5, beta=1.5),
        NodeSpec("Scale", 8, x, scale=0.3),
        NodeSpec("ImageScaler", 8, x, scale=0.3, bias=[1.0, 2.0, 3.0]),
        NodeSpec("Crop", 8, x, border=d.several(4, 0, 2), scale=d.maybe([2, 3])),
        NodeSpec("DynamicSlice", 8, x, d.indices([1]), d.indices([-1]), d.indices([d.between(1, 3)])),
    )


MAKERS = [withdrawn, conv, conv_transpose, pool, resize, sample, suppress, norm, recurrent, attention]
