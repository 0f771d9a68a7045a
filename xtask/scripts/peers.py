#!/usr/bin/env python3
"""Time ferrule beside its peers on one GPU, in one run, from host memory to host memory.

    peers.py [--ferrule BINARY] [--dir DIR] [--json FILE] [WORKLOAD...]

Nothing is downloaded: each network is built with seeded weights and exported to DIR in the ONNX
test layout, with PyTorch's f32 result as the expected output. Needs torch (CUDA), torchvision,
transformers and onnx; with onnxruntime and onnxruntime-ep-webgpu, the Vulkan peer is timed too.
Figures are median milliseconds. "wrong" means that the engine's result missed the tolerance.
"memory" is what ferrule holds beside weights and staging, over the largest set of live values.
The workload "matmul" is the rate of a 4096 x 4096 x 4096 GEMM alone, by the device's clock.
"""

from __future__ import annotations

import argparse
import copy
import json
import statistics
import subprocess
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn

PEAK_TOLERANCE = {"f32": 5e-5, "f16": 1e-2}  # share of the largest expected magnitude
MATMUL_SIDE = 4096
MATMUL_CHAIN = 16  # matmuls in a run, so that the GPU is busy enough to keep its clock up
Figure = float | str


def super_resolution() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 64, 5, padding=2), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(),
        nn.Conv2d(64, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 9, 3, padding=1), nn.PixelShuffle(3),
    )  # fmt: skip


def resnet50() -> nn.Module:
    import torchvision

    return torchvision.models.resnet50()


class Encoder(nn.Module):
    """A transformers model reduced to one tensor in and one out."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x)[0]


def minilm() -> nn.Module:
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    return Encoder(BertModel(config, add_pooling_layer=False))


def vit_base() -> nn.Module:
    from transformers import ViTConfig, ViTForImageClassification

    return Encoder(ViTForImageClassification(ViTConfig(num_labels=1000)))


@dataclass(frozen=True)
class Workload:
    network: Callable[[], nn.Module]
    shape: tuple[int, ...]
    tokens: bool = False


WORKLOADS = {
    "superres-224": Workload(super_resolution, (1, 1, 224, 224)),
    "superres-720": Workload(super_resolution, (1, 1, 720, 720)),
    "resnet50-b1": Workload(resnet50, (1, 3, 224, 224)),
    "resnet50-b32": Workload(resnet50, (32, 3, 224, 224)),
    "minilm-b1": Workload(minilm, (1, 128), tokens=True),
    "minilm-b32": Workload(minilm, (32, 128), tokens=True),
    "vit-base-b1": Workload(vit_base, (1, 3, 224, 224)),
}


def write_case(folder: Path, net: nn.Module, x: torch.Tensor, expected: np.ndarray) -> None:
    data = folder / "test_data_set_0"
    data.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            net, (x,), str(folder / "model.onnx"), input_names=["x"], output_names=["y"], dynamo=False, opset_version=17
        )
    onnx.save_tensor(numpy_helper.from_array(x.numpy(), "x"), data / "input_0.pb")
    onnx.save_tensor(numpy_helper.from_array(expected, "y"), data / "output_0.pb")


def tolerance(expected: np.ndarray, precision: str) -> float:
    return PEAK_TOLERANCE[precision] * float(np.abs(expected).max())


def measure(run: Callable[[], np.ndarray], expected: np.ndarray, precision: str) -> Figure:
    for _ in range(5):
        result = run()
    if not np.abs(result - expected).max() <= tolerance(expected, precision):
        return "wrong"
    times: list[float] = []
    deadline = time.perf_counter() + 0.5
    while len(times) < 10 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def cuda_runner(net: nn.Module, x: torch.Tensor, precision: str, replay: bool) -> Callable[[], np.ndarray]:
    """f32 in and out whatever the precision: from ordinary host memory, into a pinned buffer that is reused."""
    dtype = {"f32": torch.float32, "f16": torch.float16}[precision]
    net = copy.deepcopy(net).to("cuda", dtype)
    if precision == "f16":
        net = net.to(memory_format=torch.channels_last)
    staged = x.cuda()

    def forward() -> torch.Tensor:
        return net(staged.to(dtype) if staged.is_floating_point() else staged).float().contiguous()

    for _ in range(3):
        result = forward()
    graph = torch.cuda.CUDAGraph()
    if replay:
        with torch.cuda.graph(graph):
            result = forward()

    host = torch.empty(result.shape, pin_memory=True)

    def run() -> np.ndarray:
        staged.copy_(x, non_blocking=True)
        if replay:
            graph.replay()
        return np.asarray(host.copy_(result if replay else forward()).numpy())

    return run


@cache
def webgpu_device() -> Any:
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as webgpu

    ort.register_execution_provider_library("webgpu", webgpu.get_library_path())
    return next(device for device in ort.get_ep_devices() if device.ep_name == webgpu.get_ep_name())


def webgpu_runner(folder: Path, x: torch.Tensor) -> Callable[[], np.ndarray]:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_provider_for_devices([webgpu_device()], {})
    session = ort.InferenceSession(str(folder / "model.onnx"), options)
    return lambda: session.run(None, {"x": x.numpy()})[0]


def device_flags(precision: str) -> list[str]:
    return ["--device", "vulkan", "--strict", "--precision", precision]


def is_right(binary: str, folder: Path, expected: np.ndarray, precision: str) -> bool:
    (folder / "data.json").write_text(json.dumps({"rtol": 0, "atol": tolerance(expected, precision)}))
    return subprocess.run([binary, "check", folder, *device_flags(precision)], check=False).returncode == 0


def time_ferrule(binary: str, folder: Path, expected: np.ndarray, precision: str, row: dict[str, Figure]) -> Figure:
    """Also adds its device memory to the row."""
    if not is_right(binary, folder, expected, precision):
        return "wrong"
    command = [binary, "bench", f"{folder}/model.onnx", "--data", f"{folder}/test_data_set_0", "--json"]
    flags = ["--warmup", "30", "--runs", "100", *device_flags(precision)]
    result = json.loads(subprocess.check_output(command + flags))
    memory = result["plan_memory_bytes"]
    row[f"live MiB {precision}"] = memory["live"] / 2**20
    row[f"memory {precision}"] = memory["scratch"] / memory["live"]
    return float(result["median_ms"])


def compare(name: str, root: Path, ferrule: str | None) -> dict[str, Figure]:
    workload = WORKLOADS[name]
    folder = root / name
    torch.manual_seed(0)
    net = workload.network().eval()
    x = torch.randint(1000, 30000, workload.shape) if workload.tokens else torch.rand(workload.shape)
    expected = net(x).numpy()
    write_case(folder, net, x, expected)

    def time_cuda(precision: str, replay: bool) -> Figure:
        return measure(cuda_runner(net, x, precision, replay), expected, precision)

    row: dict[str, Figure] = {}
    engines: dict[str, Callable[[], Figure]] = {
        "webgpu f32": lambda: measure(webgpu_runner(folder, x), expected, "f32")
    }
    for p in PEAK_TOLERANCE:
        engines[f"eager {p}"] = partial(time_cuda, p, replay=False)
        engines[f"graph {p}"] = partial(time_cuda, p, replay=True)
        if ferrule:
            engines[f"ferrule {p}"] = partial(time_ferrule, ferrule, folder, expected, p, row)
    for engine, timer in engines.items():
        try:
            row[engine] = timer()
        except Exception as error:  # one engine's failure must not cost the others' figures
            print(f"{name}, {engine}: {error!r:.200}", flush=True)
            row[engine] = "failed"
    return row


def matmul_rates(root: Path, ferrule: str, precision: str) -> tuple[Figure, float]:
    """The TFLOP/s of ferrule, which learns the sizes only at run time, and of PyTorch."""
    folder = root / f"matmul-{precision}"
    data = folder / "test_data_set_0"
    data.mkdir(parents=True, exist_ok=True)
    dtype = {"f32": torch.float32, "f16": torch.float16}[precision]
    torch.manual_seed(0)
    x, w = (torch.randn(2, MATMUL_SIDE, MATMUL_SIDE, device="cuda") / MATMUL_SIDE**0.5).to(dtype)

    def chain(y: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        for _ in range(MATMUL_CHAIN):
            y = y @ w
        return y

    arrays = {"input_0": x, "input_1": w, "output_0": chain(x.double(), w.double()).to(dtype)}
    protos = [numpy_helper.from_array(array.cpu().numpy()) for array in arrays.values()]
    for name, proto in zip(arrays, protos, strict=True):
        onnx.save_tensor(proto, data / f"{name}.pb")
    nodes = [helper.make_node("MatMul", [f"x{i}", "w"], [f"x{i + 1}"]) for i in range(MATMUL_CHAIN)]
    shapes = {"x0": ["m", "n"], "w": ["n", "n"], f"x{MATMUL_CHAIN}": ["m", "n"]}
    ports = [helper.make_tensor_value_info(name, protos[0].data_type, shape) for name, shape in shapes.items()]
    graph = helper.make_graph(nodes, "matmul", ports[:2], ports[2:])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "model.onnx")

    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    chain(x, w)
    start.record()
    chain(x, w)
    end.record()
    end.synchronize()
    peer = MATMUL_CHAIN * 2 * MATMUL_SIDE**3 / start.elapsed_time(end) / 1e9
    if not is_right(ferrule, folder, arrays["output_0"].cpu().numpy(), precision):
        return "wrong", peer
    command = [ferrule, "profile", f"{folder}/model.onnx", "--data", str(data), "--json", *device_flags(precision)]
    kernels = json.loads(subprocess.check_output(command))["kernel_times"]
    return statistics.median(kernel["gflops"] for kernel in kernels) / 1e3, peer


def print_speeds(table: dict[str, dict[str, Figure]], precision: str) -> None:
    pairs = [(row[f"graph {precision}"], row[f"ferrule {precision}"]) for row in table.values()]
    speeds = [peer / own for peer, own in pairs if isinstance(peer, float) and isinstance(own, float)]
    if len(speeds) == len(table):
        mean = statistics.geometric_mean(speeds)
        median = statistics.median(speeds)
        print(
            f"{precision} against the graph: geometric mean {mean:.2f}x, median {median:.2f}x, min {min(speeds):.2f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join([*WORKLOADS, "matmul"]))
    parser.add_argument("--ferrule", metavar="BINARY")
    parser.add_argument("--dir", type=Path, default=Path("gpu-workloads"))
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.set_grad_enabled(False)

    names = args.workloads or [*WORKLOADS, "matmul"]
    table = {name: compare(name, args.dir, args.ferrule) for name in names if name != "matmul"}
    print(f"{torch.cuda.get_device_name()}; webgpu is ONNX Runtime; eager and graph are PyTorch {torch.__version__}")
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    print(" " * 14 + "".join(f"{column:>13}" for column in columns))
    for name, row in table.items():
        cells = [row.get(column, "") for column in columns]
        print(f"{name:14}" + "".join(f"{v:>13}" if isinstance(v, str) else f"{v:13.3f}" for v in cells))
    for precision in PEAK_TOLERANCE if args.ferrule else []:
        if table:
            print_speeds(table, precision)
        if "matmul" in names:
            own, peer = matmul_rates(args.dir, args.ferrule, precision)
            rate = own if isinstance(own, str) else f"{own:.1f}"
            print(f"{precision} matmul in TFLOP/s: ferrule {rate}, PyTorch {peer:.1f}")
    if args.json:
        args.json.write_text(json.dumps(table, indent=1))


if __name__ == "__main__":
    main()
