"""Models that are built node by node, so that the usual tests need no PyTorch."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

from .layout import NOTE

SUPER_RESOLUTION = "super-resolution-10.onnx"
SUPER_RESOLUTION_SHA256 = "85f36ff88cc504a24af5e0602148bc56a8aa09a58eca8c0da2756f3e8186035e"
CHECKOUT = Path(__file__).resolve().parents[3]


class Net:
    """A graph under construction. Each node has one output, which shares its name."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def add(self, op: str, name: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Add a node, with the arrays among its inputs as initialisers, and return its output."""
        names = [value if isinstance(value, str) else f"{name}.{k}" for k, value in enumerate(inputs)]
        for label, value in zip(names, inputs, strict=True):
            if not isinstance(value, str):
                self.weights.append(numpy_helper.from_array(value, label))
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def conv(self, name: str, x: str, kernel: np.ndarray, *bias: np.ndarray, stride: int = 1) -> str:
        side = kernel.shape[-1]
        return self.add(
            "Conv", name, x, kernel, *bias, kernel_shape=[side] * 2, pads=[side // 2] * 4, strides=[stride] * 2
        )

    def model(self, into: Sequence[str | int], out: Sequence[str | int], opset: int = 17) -> onnx.ModelProto:
        """A model from the first node's input to the last node's output, both float32 of the given shapes."""
        inputs = [helper.make_tensor_value_info(self.nodes[0].input[0], onnx.TensorProto.FLOAT, into)]
        outputs = [helper.make_tensor_value_info(self.nodes[-1].output[0], onnx.TensorProto.FLOAT, out)]
        graph = helper.make_graph(self.nodes, "main", inputs, outputs, self.weights)
        return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])


def super_resolution(path: Path) -> None:
    """The published file if it is at hand, else a stand-in with a note that says so."""
    named = os.environ.get("FERRULE_ZOO_FILES")
    published = Path(named or CHECKOUT.parent / "shared" / "zoo") / SUPER_RESOLUTION
    if published.exists():
        content = published.read_bytes()
        if hashlib.sha256(content).hexdigest() != SUPER_RESOLUTION_SHA256:
            sys.exit(f"{published} does not have the SHA-256 {SUPER_RESOLUTION_SHA256}")
        path.write_bytes(content)
    elif named:
        sys.exit(f"FERRULE_ZOO_FILES is set, but {published} does not exist")
    else:
        onnx.save(seeded_super_resolution(), path)
        path.with_name(NOTE).write_text(f"the architecture of {SUPER_RESOLUTION} with seeded weights\n")


def seeded_super_resolution() -> onnx.ModelProto:
    """As in the published file, the weights are also inputs, and the pixel shuffle has 224 inside."""
    rng = np.random.default_rng(0)
    net = Net()
    x = "input"
    for n, (into, out, side) in enumerate([(1, 64, 5), (64, 64, 3), (64, 32, 3), (32, 9, 3)], start=1):
        kernel = rng.normal(0, np.sqrt(2 / into) / side, (out, into, side, side)).astype(np.float32)
        x = net.conv(f"conv{n}", x, kernel, rng.normal(0, 0.1, out).astype(np.float32))
        x = net.add("Relu", f"relu{n}", x) if n < 4 else x

    def reshape(name: str, value: str, *shape: int) -> str:
        sizes = numpy_helper.from_array(np.array(shape, np.int64))
        return net.add("Reshape", name, value, net.add("Constant", f"{name}.shape", value=sizes))

    x = net.add("Transpose", "interleaved", reshape("blocks", x, -1, 1, 3, 3, 224, 224), perm=[0, 1, 4, 2, 5, 3])
    reshape("output", x, -1, 1, 672, 672)
    model = net.model(["batch_size", 1, 224, 224], ["batch_size", 1, 672, 672], opset=10)
    model.graph.input.extend(helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in net.weights)
    return model


def unet3d(path: Path) -> None:
    """Four levels of two convolutions with instance norms, as nnU-Net has them."""
    rng = np.random.default_rng(0)
    net = Net()

    def kernel(*shape: int, fan_in: int) -> np.ndarray:
        return rng.normal(0, np.sqrt(2 / fan_in), shape).astype(np.float32)

    def level(name: str, x: str, into: int, out: int) -> str:
        for n, channels in enumerate([into, out]):
            x = net.add(
                "Conv", f"{name}.conv{n}", x, kernel(out, channels, 3, 3, 3, fan_in=27 * channels), pads=[1] * 6
            )
            gain, bias = rng.uniform(0.5, 1, (2, out)).astype(np.float32)
            x = net.add(
                "LeakyRelu", f"{name}.act{n}", net.add("InstanceNormalization", f"{name}.norm{n}", x, gain, bias)
            )
        return x

    halving = {"kernel_shape": [2] * 3, "strides": [2] * 3}
    skips = [level("down16", "input", 1, 16)]
    for width in (32, 64, 128):
        skips.append(level(f"down{width}", net.add("MaxPool", f"pool{width}", skips[-1], **halving), width // 2, width))
    x = skips.pop()
    for width in (64, 32, 16):
        x = net.add("ConvTranspose", f"grow{width}", x, kernel(2 * width, width, 2, 2, 2, fan_in=2 * width), **halving)
        x = level(f"up{width}", net.add("Concat", f"join{width}", skips.pop(), x, axis=1), 2 * width, width)
    net.add("Conv", "logits", x, kernel(3, 16, 1, 1, 1, fan_in=16))
    sides = ["depth", "height", "width"]
    onnx.save(net.model(["batch", 1, *sides], ["batch", 3, *sides]), path)


def resnet50(path: Path) -> None:
    """The graph that PyTorch's exporter writes for timm's weights: batch norms are folded into convolutions."""
    saved = load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))
    net = Net()

    def conv(name: str, norm: str, x: str, stride: int = 1) -> str:
        gain = saved[f"{norm}.weight"] / np.sqrt(saved[f"{norm}.running_var"] + np.float32(1e-5))
        bias = saved[f"{norm}.bias"] - gain * saved[f"{norm}.running_mean"]
        return net.conv(name, x, saved[f"{name}.weight"] * gain[:, None, None, None], bias, stride=stride)

    x = net.add("Relu", "act1", conv("conv1", "bn1", "input", 2))
    x = net.add("MaxPool", "maxpool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    for layer, blocks in enumerate([3, 4, 6, 3], start=1):
        for block in range(blocks):
            at = f"layer{layer}.{block}"
            stride = 2 if layer > 1 and block == 0 else 1
            y = net.add("Relu", f"{at}.act1", conv(f"{at}.conv1", f"{at}.bn1", x))
            y = net.add("Relu", f"{at}.act2", conv(f"{at}.conv2", f"{at}.bn2", y, stride))
            y = conv(f"{at}.conv3", f"{at}.bn3", y)
            x = conv(f"{at}.downsample.0", f"{at}.downsample.1", x, stride) if block == 0 else x
            x = net.add("Relu", f"{at}.act3", net.add("Add", f"{at}.add", y, x))
    x = net.add("Flatten", "features", net.add("GlobalAveragePool", "pool", x))
    net.add("Gemm", "logits", x, saved["fc.weight"], saved["fc.bias"], transB=1)
    onnx.save(net.model(["batch", 3, 224, 224], ["batch", 1000]), path)
