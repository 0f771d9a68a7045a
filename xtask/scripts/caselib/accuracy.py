"""Cases in which a shortcut inside one operator would show: leaks between windows, early rounding, and wrapping."""

from __future__ import annotations

import json
from collections.abc import Callable

import numpy as np
from onnx import helper

from .build import BOOL, FLOAT, INT64, Array, Case, Rng, Values, build, f32, i64, info, node, normal
from .reference import conv2d, softmax, standardise

MICROSOFT = "com.microsoft"


def within(rtol: float, atol: float, case: Case) -> Case:
    case.files["data.json"] = json.dumps({"rtol": rtol, "atol": atol}).encode()
    return case


def with_contrib_operators(case: Case) -> Case:
    case.model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    return case


def f16(value: object) -> Array:
    return np.array(value, np.float16)


def outliers_stay_in_their_windows(rng: Rng) -> Case:
    """A huge value, an infinity or a NaN changes no output whose window lacks it, and zeros give exactly zero."""
    weights = {"square": normal(rng, 64, 64, 3, 3, scale=0.04), "line": normal(rng, 24, 64, 1, 7, scale=0.04)}
    nodes = [
        node("Conv", "x square", "around", pads=[1, 1, 1, 1]),
        node("Conv", "x line", "causal", pads=[0, 12, 0, 0], dilations=[1, 2]),
        node("Sign", "around", "signs"),
        node("Mul", "signs hole", "in_the_hole"),
    ]
    weights["hole"] = np.zeros((42, 45), np.float32)
    weights["hole"][26:36, 6:14] = 1

    def feed(outlier: float) -> Values:
        x = normal(rng, 1, 64, 42, 45)
        x[:, :, 25:37, 5:15] = 0
        x[0, 3, 13, 13] = x[0, 63, 41, 44] = x[0, 0, 0, 22] = outlier
        return {"x": x}

    def expect(x: Array) -> Values:
        around = conv2d(x, weights["square"], (1, 1, 1, 1))
        causal = conv2d(x, weights["line"], (0, 12, 0, 0), dilations=(1, 2))
        return {"around": around, "causal": causal, "in_the_hole": np.sign(around) * weights["hole"]}

    return within(1e-3, 1e-4, build(nodes, weights, [feed(x) for x in (1e8, 3e4, np.inf, np.nan)], expect))


def counting_convolution_is_exact(rng: Rng) -> Case:
    """Ones count a window's pixels exactly, and positive weights on squares give no negative sum."""
    weights = {"ones": np.ones((16, 16, 3, 3), np.float32), "all": f32(144)}
    weights["blur"] = abs(normal(rng, 16, 16, 3, 3))
    nodes = [
        node("Conv", "mask ones", "count", pads=[1, 1, 1, 1]),
        node("Less", "count all", "is_partial"),
        node("Conv", "mask blur", "energy", pads=[1, 1, 1, 1]),
        node("Sqrt", "energy", "root"),
    ]
    mask = np.ones((1, 16, 24, 24), np.float32)
    mask[:, :, 5:15, 6:17] = 0

    def expect(mask: Array) -> Values:
        count, energy = (conv2d(mask, weights[name], (1, 1, 1, 1)) for name in ("ones", "blur"))
        return {"is_partial": count < 144, "root": np.sqrt(energy)}

    return build(nodes, weights, [{"mask": mask}], expect)


def transposed_convolution_spreads_no_nan(rng: Rng) -> Case:
    """A NaN reaches only the outputs that one of its taps does, whatever the stride and the dilation."""
    w = normal(rng, 4, 3, 3, 3)
    steps = {"uneven": (2, 1), "dilated": (1, 2), "both": (3, 2), "gaps": (4, 1)}
    nodes = [node("ConvTranspose", "x w", name, strides=[s, s], dilations=[d, d]) for name, (s, d) in steps.items()]
    x = normal(rng, 1, 4, 5, 5)
    x[0, 1, 2, 2] = np.nan

    def spread(x: Array, stride: int, dilation: int) -> Array:
        side = 4 * stride + 2 * dilation + 1
        y = np.zeros((1, 3, side, side))
        for row, column in np.ndindex(3, 3):
            places = y[:, :, row * dilation :: stride, column * dilation :: stride]
            places[:, :, :5, :5] += np.einsum("nchw,cf->nfhw", x, w[:, :, row, column])
        return y

    return build(nodes, {"w": w}, [{"x": x}], lambda x: {name: spread(x, *step) for name, step in steps.items()})


def subnormal_constants_guard(rng: Rng) -> Case:
    """A subnormal constant keeps a logarithm, a root or a quotient finite, also from one kernel to the next."""
    weights = {"tiny": f32(1e-40), "each": f32([1e-39, 1e-42, 1e-44, 1e-38]), "double": np.array(1e-310)}
    nodes = [
        node("Add", "x tiny", "shifted"),
        node("Log", "shifted", "logarithm"),
        node("Div", "x shifted", "share"),
        node("Sign", "shifted", "sign"),
        node("Max", "x each", "limited"),
        node("Concat", "limited shifted", "joined", axis=0),
        node("Sqrt", "joined", "root"),
        node("Log", "root", "half_logarithm"),
        node("Cast", "x", "wide", to=11),
        node("Add", "wide double", "wide_shifted"),
        node("Log", "wide_shifted", "wide_logarithm"),
        node("Cast", "wide_logarithm", "narrowed", to=FLOAT),
    ]

    def expect(x: Array) -> Values:
        wide = x.astype(np.float64)
        shifted = wide + weights["tiny"]
        joined = np.concatenate([np.maximum(wide, weights["each"]), shifted])
        return {
            "logarithm": np.log(shifted),
            "share": wide / shifted,
            "sign": np.sign(shifted),
            "half_logarithm": np.log(joined) / 2,
            "narrowed": np.log(wide + 1e-310),
        }

    return build(nodes, weights, [{"x": f32([[0, 0, 0, 0], [1, 0, 3, 1e-30]])}], expect)


def float16_is_rounded_once(rng: Rng) -> Case:
    """A sum beyond the range of float16 is finite where the operator's scale or bias brings it back."""
    weights = {"w": np.full((80, 80), 32, np.float16), "bias": np.full(80, -60000, np.float16)}
    weights |= {"kernel": weights["w"].reshape(80, 80, 1, 1), "shape": i64([1, 80, 1, 1])}
    nodes = [
        node("Gemm", "x w bias", "gemm", transB=1),
        node("FusedMatMul", "x w", "scaled", alpha=2.0**-10, domain=MICROSOFT),
        node("Reshape", "x shape", "image"),
        node("Conv", "image kernel bias", "conv"),
        node("ConvTranspose", "image kernel bias", "spread"),
    ]

    def expect(x: Array) -> Values:
        sums = x.astype(np.float64) @ weights["w"].astype(np.float64)
        biased = f16(sums - 60000)
        as_picture = biased.reshape(1, 80, 1, 1)
        return {"gemm": biased, "scaled": f16(sums / 1024), "conv": as_picture, "spread": as_picture}

    return within(1e-3, 0, with_contrib_operators(build(nodes, weights, [{"x": f16(32 + normal(rng, 1, 80))}], expect)))


def attention_scores_are_wide(rng: Rng) -> Case:
    """Scores of float16 queries and keys may exceed that type, with a soft cap and a mask too."""
    nodes = [node("Attention", "q k v mask", "y", softcap=1e6)]
    feed = {"q": f16(200 + normal(rng, 1, 2, 3, 8)), "k": f16(200 + normal(rng, 1, 2, 5, 8) / 16)}
    feed |= {"v": f16(normal(rng, 1, 2, 5, 8)), "mask": f16(normal(rng, 3, 5))}

    def expect(q: Array, k: Array, v: Array, mask: Array) -> Values:
        scores = q.astype(np.float64) @ k.astype(np.float64).swapaxes(2, 3) / np.sqrt(8)
        return {"y": f16(softmax(1e6 * np.tanh(scores / 1e6) + mask) @ v)}

    return within(0, 0.1, build(nodes, {}, [feed], expect, opset=23))


def quantized_matmul_with_large_k_does_not_wrap(rng: Rng) -> Case:
    """A MatMul between DequantizeLinear nodes has a float's range, however large K is."""
    weights = {"w": np.full((40_000, 2), 255, np.uint8), "scale": f32(1 / 255)}
    nodes = [
        node("DequantizeLinear", "x scale", "a"),
        node("DequantizeLinear", "w scale", "b"),
        node("MatMul", "a b", "y"),
    ]
    x = rng.integers(250, 256, (3, 40_000), np.uint8)
    return build(nodes, weights, [{"x": x}], lambda x: {"y": (x / 255) @ np.ones((40_000, 2))})


def norm_of_a_flat_row(rng: Rng) -> Case:
    """A row without variance gives zeros, and one with little keeps its digits, however great its mean."""
    weights = {"scale": np.ones(300, np.float32), "one": np.ones(4, np.float32), "zero": np.zeros(4, np.float32)}
    nodes = [node("LayerNormalization", "x scale", "layer"), node("InstanceNormalization", "x one zero", "instance")]
    x = f32([1234.567, -98765.4, 0.1, 1000]).reshape(1, 4, 1) + np.zeros(300, np.float32)
    x[0, 3] += normal(rng, 300, scale=1e-3)
    return build(nodes, weights, [{"x": x}], lambda x: {"layer": standardise(x), "instance": standardise(x)})


def samples_outside_are_zero(rng: Rng) -> Case:
    """GridSample's padding is zero beside a border that is not finite."""
    modes = ("nearest", "bilinear", "bicubic")
    nodes = [node("GridSample", "x grid", mode, mode=mode) for mode in modes]
    feed = {"x": np.full((1, 2, 4, 4), np.inf, np.float32), "grid": f32([[[[-3, -3], [0, 4], [2.5, 0.1]]]])}
    return build(nodes, {}, [feed], lambda x, grid: dict.fromkeys(modes, np.zeros((1, 2, 1, 3))))


def angle_of_a_negative_real_bin(rng: Rng) -> Case:
    """What exporters write for atan2 gives +π for a real signal's negative first and last bins."""
    weights = {"zero": f32(0), "pi": f32(np.pi), "first": i64(0), "second": i64(1)}
    nodes = [
        node("DFT", "x", "bins", axis=1, onesided=1),
        node("Gather", "bins first", "real", axis=2),
        node("Gather", "bins second", "imaginary", axis=2),
        node("Div", "imaginary real", "slope"),
        node("Atan", "slope", "right"),
        node("Add", "right pi", "above"),
        node("Sub", "right pi", "below"),
        node("Greater", "imaginary zero", "is_above"),
        node("Where", "is_above above below", "left"),
        node("Less", "real zero", "is_left"),
        node("Where", "is_left left right", "angle"),
    ]

    def expect(x: Array) -> Values:
        bins = np.fft.rfft(x[..., 0].astype(np.float64))
        return {"angle": np.arctan2(bins.imag + 0.0, bins.real)}

    return within(0, 1e-3, build(nodes, weights, [{"x": normal(rng, 12, 20, 1)}], expect))


def causal_queries_are_the_last(rng: Rng) -> Case:
    """With fewer queries than keys, MultiHeadAttention's mask ends where the keys do."""
    nodes = [node("MultiHeadAttention", "q k v", "y", num_heads=1, unidirectional=1, domain=MICROSOFT)]

    def expect(q: Array, k: Array, v: Array) -> Values:
        is_visible = np.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], dtype=bool)
        return {"y": softmax(np.where(is_visible, q @ k.swapaxes(1, 2) / 2, -np.inf)) @ v}

    feeds = [{"q": normal(rng, 2, n, 4), "k": normal(rng, 2, 6, 4), "v": normal(rng, 2, 6, 4)} for n in (3, 1, 6)]
    return with_contrib_operators(build(nodes, {}, feeds, expect))


def grouped_attention_without_new_keys(rng: Rng) -> Case:
    """A layer that shares another's cache brings no keys, and leaves the cache as it is."""
    inputs = "q none none keys values last total"
    nodes = [node("GroupQueryAttention", inputs, "y same_keys same_values", num_heads=1, kv_num_heads=1)]
    nodes[0].domain = MICROSOFT
    feed = {"q": normal(rng, 1, 2, 8), "none": normal(rng, 1, 0, 8)}
    feed |= {"keys": normal(rng, 1, 1, 5, 8), "values": normal(rng, 1, 1, 5, 8)}
    feed |= {"last": np.array([4], np.int32), "total": np.array(5, np.int32)}

    def expect(q: Array, keys: Array, values: Array, **_: Array) -> Values:
        scores = np.where(np.tri(2, 5, 3, dtype=bool), q @ keys[0].swapaxes(1, 2) / np.sqrt(8), -np.inf)
        return {"y": softmax(scores) @ values[0], "same_keys": keys, "same_values": values}

    return with_contrib_operators(build(nodes, {}, [feed], expect))


def each_pass_draws_afresh(rng: Rng) -> Case:
    """Random operators give new numbers in each pass, with a seed too, whether the loop is unrolled or not."""
    steps = [node("RandomUniform", "", "noise", shape=[64], seed=1.0), node("Identity", "go", "again")]
    ports = [info("pass", [], INT64), info("go", [], BOOL)], [info("again", [], BOOL), info("noise", [64])]
    body = helper.make_graph(steps, "body", *ports)
    weights = {"three": i64(3), "always": np.array(True), "first": i64(0), "last": i64(-1), "least": f32(0.2)}
    nodes = [node("Loop", "passes always", "decided", body=body), node("Loop", "three always", "unrolled", body=body)]
    for name in ("decided", "unrolled"):
        nodes += [
            node("Gather", f"{name} first", f"{name}_first"),
            node("Gather", f"{name} last", f"{name}_last"),
            node("Sub", f"{name}_first {name}_last", f"{name}_change"),
            node("Abs", f"{name}_change", f"{name}_distances"),
            node("ReduceMean", f"{name}_distances", f"{name}_mean", keepdims=0),
            node("Greater", f"{name}_mean least", f"{name}_is_fresh"),
        ]
    fresh = {"decided_is_fresh": np.array(True), "unrolled_is_fresh": np.array(True)}
    return build(nodes, weights, [{"passes": i64(2)}, {"passes": i64(40)}], lambda passes: fresh)


CASES: list[Callable[[Rng], Case]] = [
    outliers_stay_in_their_windows,
    counting_convolution_is_exact,
    transposed_convolution_spreads_no_nan,
    subnormal_constants_guard,
    float16_is_rounded_once,
    attention_scores_are_wide,
    quantized_matmul_with_large_k_does_not_wrap,
    norm_of_a_flat_row,
    samples_outside_are_zero,
    angle_of_a_negative_real_bin,
    causal_queries_are_the_last,
    grouped_attention_without_new_keys,
    each_pass_draws_afresh,
]
