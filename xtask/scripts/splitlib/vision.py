"""Vision transformers of real sizes, with seeded weights and any batch size."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from decoderlib.exported import Writer

SIDE = 224
CLASSES = 1000


@dataclass(frozen=True)
class Vit:
    layers: int
    width: int
    heads: int
    patch: int


VITS = {"vit-base": Vit(12, 768, 12, 16), "vit-large": Vit(24, 1024, 16, 14)}


def write_vit(path: Path, net: Vit) -> None:
    w = Writer(path, np.float32)
    noise = w.rng.standard_normal(1_000_003).astype(np.float32)

    def weight(*shape: int, scale: float) -> str:
        return w.weight(np.resize(np.roll(noise, len(w.weights)), shape) * np.float32(scale))

    def linear(x: str, k: int, n: int) -> str:
        return w.op("Add", w.op("MatMul", x, weight(k, n, scale=k**-0.5)), weight(n, scale=0.02))

    def norm(x: str) -> str:
        gain = w.weight(w.rng.uniform(0.9, 1.1, net.width).astype(np.float32))
        return w.op("LayerNormalization", x, gain, weight(net.width, scale=0.02), axis=-1)

    def heads(x: str, order: list[int]) -> str:
        split = w.op("Reshape", linear(x, net.width, net.width), w.ints([0, 0, net.heads, net.width // net.heads]))
        return w.op("Transpose", split, perm=order)

    taps = weight(net.width, 3, net.patch, net.patch, scale=1 / net.patch)
    patches = w.op("Reshape", w.op("Conv", "x", taps, strides=[net.patch] * 2), w.ints([0, net.width, -1]))
    # The class token is one more row of the position embeddings.
    x = w.op("Pad", w.op("Transpose", patches, perm=[0, 2, 1]), w.ints([0, 1, 0, 0, 0, 0]))
    x = w.op("Add", x, weight((SIDE // net.patch) ** 2 + 1, net.width, scale=0.02))
    scale = w.weight(np.array((net.width // net.heads) ** -0.5, np.float32))
    for _ in range(net.layers):
        y = norm(x)
        scores = w.op("Mul", w.op("MatMul", heads(y, [0, 2, 1, 3]), heads(y, [0, 2, 3, 1])), scale)
        y = w.op("MatMul", w.op("Softmax", scores, axis=-1), heads(y, [0, 2, 1, 3]))
        y = w.op("Reshape", w.op("Transpose", y, perm=[0, 2, 1, 3]), w.ints([0, 0, net.width]))
        x = w.op("Add", x, linear(y, net.width, net.width))
        y = w.op("Gelu", linear(norm(x), net.width, 4 * net.width))
        x = w.op("Add", x, linear(y, 4 * net.width, net.width))
    w.op("Identity", linear(w.op("Gather", norm(x), w.ints(0), axis=1), net.width, CLASSES), outputs=["y"])
    w.data.close()
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3, SIDE, SIDE])]
    outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", CLASSES])]
    graph = helper.make_graph(w.nodes, "vit", inputs, outputs, w.weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
