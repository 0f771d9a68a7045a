"""A network as onnxruntime-genai exports it: MatMulNBits with blocks of 32, and GroupQueryAttention."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from .networks import CONTEXT, Network, random_bytes, scales

MICROSOFT = "com.microsoft"


class Writer:
    """Collects nodes, and puts large weights in a second file."""

    def __init__(self, path: Path, dtype: Any) -> None:
        self.rng = np.random.default_rng(0)
        self.dtype = dtype
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.data = path.with_suffix(".data").open("wb")

    def weight(self, array: NDArray[Any]) -> str:
        name = f"w{len(self.weights)}"
        if array.nbytes < 256:
            self.weights.append(onnx.numpy_helper.from_array(array, name))
            return name
        tensor = TensorProto(name=name, dims=array.shape, data_location=TensorProto.EXTERNAL)
        tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        place = {"location": Path(self.data.name).name, "offset": self.data.tell(), "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        array.tofile(self.data)
        self.weights.append(tensor)
        return name

    def ints(self, values: int | list[int]) -> str:
        return self.weight(np.array(values, np.int64))

    def op(self, kind: str, *inputs: str, outputs: list[str] | None = None, **attributes: Any) -> str:
        outputs = outputs or [f"v{len(self.nodes)}"]
        self.nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs[0]

    def product(self, x: str, n: int, k: int) -> str:
        codes = self.weight(random_bytes(self.rng, n, k // 32, 16))
        steps = self.weight(scales(self.rng, n * k // 32, 0.1 / k**0.5).astype(self.dtype).ravel())
        return self.op(
            "MatMulNBits", x, codes, steps, domain=MICROSOFT, K=k, N=n, bits=4, block_size=32, accuracy_level=4
        )

    def norm(self, x: str, width: int) -> str:
        gain = self.weight(self.rng.uniform(0.9, 1.1, width).astype(self.dtype))
        return self.op("SimplifiedLayerNormalization", x, gain, axis=-1, epsilon=1e-5)


def write_onnx(path: Path, net: Network, dtype: Any) -> None:
    """Logits are those of the last position only, as llama.cpp's are."""
    w = Writer(path, dtype)
    real = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    port = helper.make_tensor_value_info
    angles = np.outer(np.arange(CONTEXT), 1e4 ** -np.linspace(0, 1, net.head // 2, endpoint=False))
    rotation = w.weight(np.cos(angles).astype(dtype)), w.weight(np.sin(angles).astype(dtype))
    count = w.op("ReduceSum", "attention_mask", w.ints([1]))
    last = w.op("Cast", w.op("Sub", count, w.ints([1])), to=TensorProto.INT32)
    total = w.op("Cast", w.op("Gather", w.op("Shape", "attention_mask"), w.ints(1)), to=TensorProto.INT32)
    inputs = [port("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"])]
    inputs += [port("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"])]
    outputs = [port("logits", real, ["batch_size", 1, net.vocabulary])]
    table = np.resize(w.rng.standard_normal((1021, net.width)).astype(dtype), (net.vocabulary, net.width))
    x = w.op("Gather", w.weight(table), "input_ids")
    size = net.products()
    heads: dict[str, Any] = {"num_heads": net.heads, "kv_num_heads": net.kv_heads, "do_rotary": 1, "domain": MICROSOFT}
    for layer in range(net.layers):
        past = [f"past_key_values.{layer}.{part}" for part in ("key", "value")]
        present = [f"present.{layer}.{part}" for part in ("key", "value")]
        inputs += [port(name, real, ["batch_size", net.kv_heads, "past_sequence_length", net.head]) for name in past]
        outputs += [
            port(name, real, ["batch_size", net.kv_heads, "total_sequence_length", net.head]) for name in present
        ]
        y = w.norm(x, net.width)
        qkv = [w.product(y, *size[name]) for name in ("attn_q", "attn_k", "attn_v")]
        y = w.op("GroupQueryAttention", *qkv, *past, last, total, *rotation, outputs=[f"a{layer}", *present], **heads)
        x = w.op("Add", x, w.product(y, *size["attn_output"]))
        y = w.norm(x, net.width)
        gate = w.product(y, *size["ffn_gate"])
        y = w.op("Mul", w.op("Mul", gate, w.op("Sigmoid", gate)), w.product(y, *size["ffn_up"]))
        x = w.op("Add", x, w.product(y, *size["ffn_down"]))
    x = w.norm(w.op("Slice", x, w.ints([-1]), w.ints([2**62]), w.ints([1])), net.width)
    w.op("Identity", w.product(x, net.vocabulary, net.width), outputs=["logits"])
    w.data.close()
    opsets = helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)
    graph = helper.make_graph(w.nodes, "llama", inputs, outputs, w.weights)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
