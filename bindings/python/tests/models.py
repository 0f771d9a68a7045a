"""Small models for the tests."""

from __future__ import annotations

from pathlib import Path

import onnx.parser

REPOSITORY = Path(__file__).parents[3]
UPSCALER = REPOSITORY / "assets/upscaler.onnx"


def parse(graph: str, header: str = "") -> bytes:
    """A model from a graph in ONNX's text form."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "other": 1]{header}> {graph}')
    return bytes(model.SerializeToString())


def identity(element: str = "float") -> bytes:
    return parse(f"same ({element}[] x) => ({element}[] y) {{ y = Identity(x) }}")


ARITHMETIC = parse("""
    arithmetic (float[n, 3] a, float[n, 3] b) => (float[n, 3] sum, float[n, 3] product) {
        sum = Add(a, b)
        product = Mul(a, b)
    }""")

LOOKUP = parse("""
    lookup (int64[n] index) => (float[n] y) <float[3] table = {10, 20, 30}> {
        y = Gather(table, index)
    }""")

COUNTER = parse("""
    counter (int64 passes, float start) => (float total) <bool always = {1}> {
        total = Loop(passes, always, start) <body = pass (int64 i, bool go, float x) => (bool again, float next) {
            again = Identity(go)
            one = Constant<value = float {1}>()
            next = Add(x, one)
        }>
    }""")
