"""Operators that move elements, or make them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from caselib.build import INT64_MIN, f32, i64

from .case import Case, Drawn, constant, integers, normal, scaled


def views(scale: float) -> Iterator[Case]:
    rows = scaled(800, scale)
    height = 2 * scaled(40, scale)
    matrix = normal(rows, 500)
    image = normal(1, 64, height, 80)
    yield Case("Reshape", "matrix", [matrix, i64([-1])])
    yield Case("Flatten", "image", [image])
    yield Case("Squeeze", "image", [image, i64([0])])
    yield Case("Unsqueeze", "matrix", [matrix, i64([0])])
    yield Case("Transpose", "matrix", [matrix])
    yield Case("Transpose", "i64", [integers(0, 99, rows, 500)])
    yield Case("Transpose", "channels last", [image], {"perm": [0, 2, 3, 1]})
    yield Case("Transpose", "heads", [normal(1, scaled(512, scale), 12, 64)], {"perm": [0, 2, 1, 3]})
    yield Case("Transpose", "picture", [integers(0, 255, rows, 500, 3, dtype=np.uint8)], {"perm": [2, 0, 1]})
    yield Case("Transpose", "to three channels last", [normal(3, rows, 166)], {"perm": [1, 2, 0]})
    yield Case("Slice", "columns", [matrix, i64([50]), i64([450]), i64([1])])
    yield Case("Slice", "every other", [matrix, i64([0]), i64([500]), i64([1]), i64([2])])
    yield Case("Slice", "reversed", [matrix, i64([-1]), i64([INT64_MIN]), i64([1]), i64([-1])])
    yield Case("Split", "columns", [matrix], {"axis": 1, "num_outputs": 4}, outputs=4)
    yield Case("Split", "coordinates", [normal(125 * rows, 4)], {"axis": 1, "num_outputs": 4}, outputs=4)
    yield Case("Expand", "row", [normal(1, 500), i64([rows, 500])])
    yield Case("Expand", "column", [normal(rows, 1), i64([rows, 500])])
    yield Case("Tile", "both axes", [normal(scaled(200, scale), 125), i64([4, 4])])
    yield Case("Concat", "rows", [matrix] * 2, {"axis": 0})
    yield Case("Concat", "channels", [normal(1, 16, height, 80)] * 4, {"axis": 1})
    yield Case("Concat", "coordinates", [normal(125 * rows, 1)] * 4, {"axis": 1})
    yield Case("Concat", "many", [normal(rows, 5)] * 100, {"axis": 1})
    for mode in ("constant", "edge", "reflect", "wrap"):
        yield Case("Pad", mode, [image, i64([0, 0, 1, 3] * 2)], {"mode": mode})
    yield Case("CenterCropPad", "matrix", [matrix, i64([rows + 8, 400])])
    yield Case("DepthToSpace", "image", [image], {"blocksize": 2})
    yield Case("DepthToSpace", "pixel shuffle", [image], {"blocksize": 4, "mode": "CRD"})
    yield Case("SpaceToDepth", "image", [image], {"blocksize": 2})
    yield Case("Trilu", "matrix", [matrix])
    yield Case("EyeLike", "matrix", [matrix], opset=21)
    yield Case("ConstantOfShape", "matrix", [Drawn(lambda _: i64([rows, 500]))])
    yield Case("Range", "i64", [i64(0), Drawn(lambda _: i64(500 * rows)), i64(1)])
    yield Case("OneHot", "classes", [integers(0, 500, rows), i64(500), f32([0, 1])])
    lengths = integers(1, 100, scaled(32, scale))
    yield Case("ReverseSequence", "time first", [normal(100, scaled(32, scale), 128), lengths])


def indexing(scale: float) -> Iterator[Case]:
    rows = scaled(800, scale)
    n = 500 * rows
    matrix = normal(rows, 500)
    yield Case("Gather", "embedding", [constant(normal(5000, 500)), integers(0, 5000, rows)])
    yield Case("Gather", "elements", [normal(10_000), integers(0, 10_000, n)])
    yield Case("Gather", "columns", [matrix, integers(0, 500, 400)], {"axis": 1})
    yield Case("GatherElements", "rows", [matrix, integers(0, 500, rows, 500)], {"axis": 1})
    yield Case("GatherElements", "columns", [matrix, integers(0, rows, rows, 500)], {"axis": 0})
    yield Case("GatherND", "rows", [matrix, integers(0, rows, rows, 1)])
    yield Case("GatherND", "elements", [matrix, integers(0, min(rows, 500), n // 4, 2)])
    yield Case("GatherND", "batched", [normal(rows, 50, 10), integers(0, 50, rows, 20, 1)], {"batch_dims": 1})

    shuffled = Drawn(lambda rng: rng.permuted(np.tile(np.arange(500), (rows, 1)), axis=1))
    yield Case("ScatterElements", "rows", [matrix, shuffled, matrix], {"axis": 1})
    yield Case("ScatterElements", "few", [matrix, integers(0, 500, rows, 1), normal(rows, 1)], {"axis": 1})
    edges = [matrix, integers(0, rows, rows, 500), matrix]
    yield Case("ScatterElements", "added", edges, {"axis": 0, "reduction": "add"})
    some_rows = Drawn(lambda rng: rng.permutation(rows)[: rows // 2, None])
    yield Case("ScatterND", "rows", [matrix, some_rows, normal(rows // 2, 500)])
    points = integers(0, min(rows, 500), n // 4, 2)
    yield Case("ScatterND", "elements", [matrix, points, normal(n // 4)], {"reduction": "max"})
    cache = normal(1, 8, rows, 64)
    yield Case("TensorScatter", "one step", [cache, normal(1, 8, 1, 64), integers(0, rows, 1)], opset=24)


FAMILIES = [views, indexing]
