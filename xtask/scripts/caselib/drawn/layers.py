"""The layers of the default domain."""

from __future__ import annotations

import numpy as np

from ..build import Values, f32
from .trial import Draw, Stored, Trial


def window(d: Draw, kernel: list[int], *, dilates: bool = True) -> Values:
    """ONNX Runtime departs from the specification for SAME padding with dilations, or with gaps between windows."""
    rank = len(kernel)
    if d.between(0, 2) == 0:
        strides = [d.between(1, size) for size in kernel]
        return {"auto_pad": d.one_of("SAME_UPPER", "SAME_LOWER", "VALID"), "strides": strides}
    pads = [d.between(0, size - 1) for size in kernel * 2]
    dilations = d.maybe(d.several(rank, 1, 2)) if dilates else None
    return {"pads": d.maybe(pads), "strides": d.maybe(d.several(rank, 1, 3)), "dilations": dilations}


def conv(d: Draw) -> Trial:
    kernel, groups, (channels, filters) = d.several(d.one_of(1, 2, 2, 3), 1, 3), d.one_of(1, 1, 3), d.several(2, 1, 9)
    x = d.floats(d.between(1, 2), groups * channels, *d.several(len(kernel), 5, 11))
    w, bias = d.floats(groups * filters, channels, *kernel, scale=0.1), d.maybe(d.weight(d.floats(groups * filters)))
    return Trial("Conv", d.one_of(7, 11, 22), x, d.weight(w), bias, group=groups, **window(d, kernel))


def conv_transpose(d: Draw) -> Trial:
    kernel, groups, (channels, filters) = d.several(d.one_of(1, 2, 2, 3), 1, 4), d.one_of(1, 1, 2), d.several(2, 1, 3)
    x, attributes = d.floats(2, groups * channels, *d.several(len(kernel), 4, 6)), window(d, kernel)
    w, bias = d.floats(groups * channels, filters, *kernel), d.maybe(d.weight(d.floats(groups * filters)))
    if strides := attributes["strides"]:
        attributes["output_padding"] = d.maybe([d.between(0, stride - 1) for stride in strides])
        if "auto_pad" in attributes and d.flag():
            sizes = zip(x.shape[2:], strides, kernel, strict=True)
            attributes["output_shape"] = [(n - 1) * stride + d.between(1, size) for n, stride, size in sizes]
    return Trial("ConvTranspose", 11, x, d.weight(w), bias, group=groups, **attributes)


def pool(d: Draw) -> Trial:
    kernel = d.several(d.one_of(1, 2, 2, 3), 1, 3)
    x = d.floats(2, 3, *d.several(len(kernel), 5, 10))
    plain, dilated = ({"kernel_shape": kernel, **window(d, kernel, dilates=flag)} for flag in (False, True))
    return d.one_of(
        Trial("MaxPool", d.one_of(10, 12, 22), x, ceil_mode=d.flag(), **dilated),
        Trial("MaxPool", 12, x, outputs=2, storage_order=d.flag(), ceil_mode=d.flag(), **dilated),
        Trial("AveragePool", d.one_of(10, 19, 22), x, ceil_mode=d.flag(), count_include_pad=d.flag(), **plain),
        Trial("AveragePool", 19, x, **{d.one_of("ceil_mode", "count_include_pad"): 1}, **dilated),
        Trial("LpPool", 18, x, p=d.between(1, 3), ceil_mode=d.flag(), **dilated),
        Trial(d.one_of("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"), 7, x),
    )


def resize(d: Draw) -> Trial:
    x, mode = d.floats(1, 2, *d.several(2, 2, 9)), d.one_of("nearest", "linear", "cubic")
    scales = f32([1, 1, *(d.one_of(0.5, 0.75, 1.5, 2, 2.5, 4) for _ in range(2))])
    if d.between(0, 3) == 0:
        return d.one_of(
            Trial("Upsample", 7, x, scales=scales.tolist(), mode=mode),
            Trial("Upsample", 9, x, d.weight(scales), mode=mode),
            Trial("Resize", 10, x, d.weight(scales), mode=mode),
        )
    mappings = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
    attributes: Values = {"mode": mode, "coordinate_transformation_mode": d.one_of(*mappings)}
    if mode == "nearest":
        attributes["nearest_mode"] = d.one_of("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": d.maybe(-0.5), "exclude_outside": d.flag()}
    if d.flag():
        return Trial("Resize", 19, x, None, d.weight(scales), **attributes)
    policy, sizes = d.one_of("stretch", "stretch", "not_larger", "not_smaller"), d.indices(d.several(2, 2, 12))
    return Trial("Resize", 19, x, None, None, sizes, axes=[2, 3], keep_aspect_ratio_policy=policy, **attributes)


def sample(d: Draw) -> Trial:
    rank = d.between(2, 3)
    x, grid = d.floats(2, 3, *d.several(rank, 2, 6)), d.floats(2, *d.several(rank, 1, 4), rank)
    mode, padding = d.one_of("linear", "nearest", "cubic"), d.one_of("zeros", "border", "reflection")
    corners = d.rng.uniform(-1, 6, (3, 2))
    regions = f32(np.concatenate([corners, corners + d.rng.uniform(0.2, 6, (3, 2))], 1))
    roi: Values = {"output_height": 2, "output_width": 3, "sampling_ratio": d.between(0, 2), "spatial_scale": 0.75}
    return d.one_of(
        Trial("GridSample", 20, x, grid, mode=mode, padding_mode=padding, align_corners=d.flag()),
        Trial("RoiAlign", 16, x, regions, d.integers(0, 1, 3), mode=d.one_of("avg", "max"), **roi),
        Trial("AffineGrid", 20, d.floats(2, rank, rank + 1), d.indices(x.shape), align_corners=d.flag()),
    )


def suppress(d: Draw) -> Trial:
    batch, classes, count = d.between(1, 2), d.between(1, 3), d.between(1, 40)
    boxes, scores = np.abs(d.floats(batch, count, 4)), d.floats(batch, classes, count)
    settings = d.indices([d.between(0, 50)]), d.weight(f32([d.one_of(0, 0.2, 0.6)])), d.maybe(d.weight(f32([0.5])))
    return Trial("NonMaxSuppression", 11, boxes, scores, *settings, center_point_box=d.flag())


def norm(d: Draw) -> Trial:
    x = d.floats(2, 6, *d.several(d.between(0, 3), 3, 5)) + 1
    axis, channels = d.axis(x.ndim), [d.weight(np.abs(d.floats(6)) + 0.5) for _ in range(4)]
    gain, shift = (d.weight(d.floats(*x.shape[axis:])) for _ in range(2))
    return d.one_of(
        Trial("BatchNormalization", d.one_of(7, 9, 15), x, *channels, epsilon=d.maybe(0.1)),
        Trial("InstanceNormalization", 7, x, *channels[:2], epsilon=d.maybe(0.1)),
        Trial("GroupNormalization", 21, x, *channels[:2], num_groups=d.one_of(1, 2)),
        Trial("LayerNormalization", 17, x, gain, d.maybe(shift), outputs=d.one_of(1, 3), axis=axis),
        Trial("RMSNormalization", 23, x, gain, axis=axis),
        Trial("SimplifiedLayerNormalization", 17, x, gain, axis=axis),
        Trial("LRN", 13, x, size=d.one_of(1, 3, 5), alpha=0.5, beta=d.maybe(0.5), bias=d.maybe(2.0)),
    )


def recurrent(d: Draw) -> Trial:
    op, gates, functions = d.one_of(("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    direction = d.one_of("forward", "reverse", "bidirectional")
    both, steps, (batch, width, hidden) = 1 + (direction == "bidirectional"), d.one_of(1, 3, 40), d.several(3, 1, 4)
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
    x, outputs = d.floats(steps, batch, width), 3 if op == "LSTM" else 2
    return Trial(op, d.one_of(7, 14), x, w, r, *map(d.maybe, operands), outputs=outputs, **attributes)


def attention(d: Draw) -> Trial:
    (batch, few, run), (queries, keys), past = d.several(3, 1, 2), d.several(2, 1, 5), d.one_of(0, 3)
    keys = queries if past else keys
    q, k, v = d.floats(batch, few * run, queries, 8), d.floats(batch, few, keys, 8), d.floats(batch, few, keys, 4)
    mask = d.floats(*d.one_of((), (batch, 1), (1, few * run)), queries, past + keys)
    cache = [d.floats(batch, few, past, size) for size in (8, 4)] if past else []
    attributes: Values = {"is_causal": d.flag(), "scale": d.maybe(0.2), "softcap": d.one_of(None, None, 2.0)}
    if d.flag():
        q, k, v = (x.swapaxes(1, 2).reshape(batch, x.shape[2], -1) for x in (q, k, v))
        attributes |= {"q_num_heads": few * run, "kv_num_heads": few}
    return Trial("Attention", 23, q, k, v, d.one_of(None, mask, mask > 0), *cache, outputs=1 + len(cache), **attributes)


def withdrawn(d: Draw) -> Trial:
    x = d.floats(2, 3, 6, 7)
    return d.one_of(
        Trial(d.one_of("Affine", "ScaledTanh", "ParametricSoftplus"), 8, x, alpha=0.5, beta=1.5),
        Trial("Scale", 8, x, scale=0.3),
        Trial("ImageScaler", 8, x, scale=0.3, bias=[1.0, 2.0, 3.0]),
        Trial("Crop", 8, x, border=d.several(4, 0, 2), scale=d.maybe([2, 3])),
        Trial("DynamicSlice", 8, x, d.indices([1]), d.indices([-1]), d.indices([d.between(1, 3)])),
    )


MAKERS = [withdrawn, conv, conv_transpose, pool, resize, sample, suppress, norm, recurrent, attention]
