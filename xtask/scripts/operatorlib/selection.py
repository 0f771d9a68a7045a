"""Operators that select, sample or transform: those with an algorithm of their own."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from caselib.build import Array, Rng, f32, i64

from .case import MICROSOFT, Case, Drawn, flags, integers, normal, scaled, uniform, weight


def boxes(count: int, extent: float) -> Drawn:
    """The corners of boxes within a square."""

    def draw(rng: Rng) -> Array:
        least = rng.uniform(0, 0.8 * extent, (count, 2))
        return f32(np.concatenate([least, least + rng.uniform(0.02, 0.2, (count, 2)) * extent], axis=1))

    return Drawn(draw)


def selections(scale: float) -> Iterator[Case]:
    rows = scaled(800, scale)
    n = 500 * rows
    yield Case("TopK", "50 of a long row", [normal(1, n), i64([50])], outputs=2)
    yield Case("TopK", "5 of each row", [normal(rows, 500), i64([5])], outputs=2)
    yield Case("TopK", "2 of 8 experts", [normal(n // 8, 8), i64([2])], outputs=2)
    yield Case("TopK", "columns", [normal(500, rows), i64([5])], {"axis": 0}, outputs=2)
    yield Case("TopK", "whole rows", [normal(rows, 500), i64([500])], outputs=2)
    yield Case("TopK", "a tenth", [normal(n), i64([n // 10])], outputs=2, growth=12)
    yield Case("Unique", "few values", [integers(0, 1000, n)], outputs=4)
    yield Case("Unique", "many values", [integers(0, n, n // 4)], outputs=4, growth=12)
    yield Case("NonZero", "sparse", [flags(rows, 500, share=0.01)])
    yield Case("NonZero", "dense", [flags(n)])
    yield Case("Compress", "elements", [normal(n), flags(n)])
    yield Case("Compress", "rows", [normal(rows, 500), flags(rows)], {"axis": 0})

    anchors = scaled(8400, scale)
    corners = Drawn(lambda rng: boxes(anchors, 640).draw(rng)[None])
    confident = Drawn(lambda rng: f32(rng.random((1, 80, anchors)) ** 200))
    yield Case("NonMaxSuppression", "80 classes", [corners, confident, i64([100]), f32([0.45]), f32([0.25])])
    yield Case("NonMaxSuppression", "proposals", [corners, uniform(0, 1, 1, 1, anchors), i64([1000]), f32([0.7])])


def matrices(scale: float) -> Iterator[Case]:
    for label, (count, side) in {"3 by 3": (40_000, 3), "32 by 32": (100, 32)}.items():
        shape = (scaled(count, scale), side, side)
        regular = Drawn(lambda rng, shape=shape: f32(np.eye(shape[1]) + rng.normal(0, 0.3 / shape[1], shape)))  # type: ignore[misc]
        yield Case("Det", label, [regular], opset=21)
        yield Case("Inverse", label, [regular], domain=MICROSOFT)
    points = [normal(scaled(400, scale), 32), normal(500, 32)]
    yield Case("CDist", "squared", points, {"metric": "sqeuclidean"}, domain=MICROSOFT)


def fourier_transform(signal: Array) -> Array:
    spectrum = np.fft.fft(signal.astype(np.float64).view(np.complex128), axis=1)
    return f32(np.concatenate([spectrum.real, spectrum.imag], axis=2))


def signals(scale: float) -> Iterator[Case]:
    for length in (16, 400, 1024, 8191):
        signal = normal(scaled(100_000 // length, scale), length, 2, deviation=length**-0.5)
        yield Case("DFT", f"{length} points", [signal], reference=fourier_transform)
    yield Case("DFT", "real", [normal(scaled(100, scale), 1024, 1, deviation=0.03)], {"onesided": 1}, atol=2e-3)
    for length in (400, 512):
        speech = normal(1, length + scaled(16_000, scale), 1, deviation=0.05)
        yield Case("STFT", f"frames of {length}", [speech, i64(160), weight(length), i64(length)], atol=2e-3)
    for op in ("BlackmanWindow", "HammingWindow", "HannWindow"):
        yield Case(op, "long", [Drawn(lambda _: i64(scaled(40_000, scale)))])


def sampling(scale: float) -> Iterator[Case]:
    for label, (channels, side) in {"many channels": (64, 40), "one channel": (1, 320)}.items():
        height = 2 * scaled(side // 2, scale)
        image = normal(1, channels, height, side)
        larger = normal(1, channels, 2 * height, 2 * side)
        for mode in ("nearest", "linear", "cubic"):
            yield Case("Resize", f"{mode}, doubled, {label}", [image, None, f32([1, 1, 2, 2])], {"mode": mode})
            smaller = [larger, None, None, i64([1, channels, height * 3 // 2, side * 3 // 4])]
            yield Case("Resize", f"{mode}, smaller, {label}", smaller, {"mode": mode}, atol=2e-3)
            grid = uniform(-1.1, 1.1, 1, 2 * height, side, 2)
            yield Case("GridSample", f"{mode}, {label}", [image, grid], {"mode": mode}, atol=2e-3)
        antialias = {"mode": "linear", "antialias": 1}
        yield Case("Resize", f"antialiased, {label}", [larger, None, f32([1, 1, 0.5, 0.25])], antialias)
    volume = normal(1, 8, scaled(16, scale), 20, 20)
    yield Case("Resize", "volume", [volume, None, f32([1, 1, 2, 2, 2])], {"mode": "linear"})
    yield Case("GridSample", "volume", [volume, uniform(-1, 1, 1, scaled(16, scale), 20, 20, 3)], atol=2e-3)
    yield Case("AffineGrid", "image", [normal(1, 2, 3), i64([1, 3, scaled(400, scale), 500])])

    count = scaled(30, scale)
    features = normal(1, 256, 50, 50)
    regions = [features, boxes(count, 50), integers(0, 1, count)]
    bins = {"output_height": 7, "output_width": 7}
    yield Case("RoiAlign", "2 by 2 samples", regions, bins | {"sampling_ratio": 2}, opset=21)
    yield Case("RoiAlign", "adaptive", regions, bins, opset=21)
    numbered = Drawn(lambda rng: np.pad(boxes(count, 50).draw(rng), [(0, 0), (1, 0)]))
    yield Case("MaxRoiPool", "7 by 7", [features, numbered], {"pooled_shape": [7, 7]}, opset=21)
    height = scaled(40, scale)
    columns = normal(1, 32 * 9, height * 40)
    yield Case("Col2Im", "3 by 3", [columns, i64([height, 40]), i64([3, 3])], {"pads": [1] * 4})
    patches = normal(1, 3 * 256, height * 14)
    yield Case("Col2Im", "patches", [patches, i64([16 * height, 224]), i64([16, 16])], {"strides": [16, 16]})
    deformed = [normal(1, 32, height, 40), weight(32, 32, 3, 3), normal(1, 18, height, 40)]
    yield Case("DeformConv", "3 by 3", deformed, {"pads": [1] * 4})


FAMILIES = [selections, matrices, signals, sampling]
