"""Small models for the tests."""

from __future__ import annotations

import json
from pathlib import Path

import onnx.parser

import ferrule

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

# Attention with one head and no weights. Each step appends to its KV cache.
DECODER = parse("""
    decoder (float[batch, new, 4] x, float[batch, past_length, 4] past_key, float[batch, past_length, 4] past_value)
        => (float[batch, new, 4] y, float[batch, all, 4] present_key, float[batch, all, 4] present_value) {
        value = Tanh(x)
        present_key = Concat<axis = 1>(past_key, x)
        present_value = Concat<axis = 1>(past_value, value)
        keys = Transpose<perm = [0, 2, 1]>(present_key)
        scores = MatMul(x, keys)
        shares = Softmax(scores)
        y = MatMul(shares, present_value)
    }""")


def transferred_bytes(session: ferrule.InferenceSession) -> list[int]:
    """Ends the session's profile, and gives the bytes that each run has copied to and from its device."""
    runs = [0]
    for event in json.loads(Path(session.end_profiling()).read_text()):
        if event["name"] == "model_run":
            runs.append(0)
        elif event["args"].get("kernel") in ("Upload", "Download"):
            runs[-1] += event["args"]["bytes"]
    return runs[:-1]


def profiling(folder: Path) -> ferrule.SessionOptions:
    return ferrule.SessionOptions(enable_profiling=True, profile_file_prefix=str(folder / "profile"))
