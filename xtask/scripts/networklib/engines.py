"""The engines that run a workload, each from host memory to host memory."""

from __future__ import annotations

import copy
import json
import statistics
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

WARM_UP_SECONDS = 0.25  # an idle GPU takes this long to raise its clock
SECONDS = 0.25  # for which an engine is timed
TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Timing:
    ms: float  # the median
    slowest: list[str] = field(default_factory=list)  # kinds of kernel, with their milliseconds


class Engine(Protocol):
    def result(self) -> np.ndarray: ...

    def time(self) -> Timing: ...


@dataclass(frozen=True)
class Peer:
    result: Callable[[], np.ndarray]

    def times(self, seconds: float) -> list[float]:
        found: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(found) < 2 or time.perf_counter() < deadline:
            start = time.perf_counter()
            self.result()
            found.append(1e3 * (time.perf_counter() - start))
        return found

    def time(self) -> Timing:
        self.times(WARM_UP_SECONDS)
        return Timing(statistics.median(self.times(SECONDS)))


class Ferrule:
    def __init__(self, program: Path, folder: Path, flags: list[str]) -> None:
        self.program = program
        self.folder = folder
        self.flags = flags
        self.trial_ms = self.report("bench", 1, 2)["median_ms"]

    def call(self, command: str, *flags: str) -> str:
        words = [str(self.program), command, "model.onnx", "--input", "x.npy", *self.flags, *flags]
        done = subprocess.run(words, cwd=self.folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(done.stderr.strip() or f"exit status {done.returncode}")
        return done.stdout

    def report(self, command: str, warm_up: int, runs: int) -> Any:
        return json.loads(self.call(command, "--json", "--warmup", str(warm_up), "--runs", str(runs)))

    def result(self) -> np.ndarray:
        self.call("run", "--output", "y.npy")
        return np.asarray(np.load(self.folder / "y.npy"))

    def time(self) -> Timing:
        # The trial ran beside other work, so it may be many times too long.
        runs = min(max(round(4e3 * SECONDS / self.trial_ms), 2), 500)
        report = self.report("profile", runs, runs)
        kinds: Counter[str] = Counter()
        for kernel in report["kernel_times"]:
            kinds[kernel["name"][:40]] += kernel["ms"]
        return Timing(report["median_ms"], [f"{kind} {ms:.2f}" for kind, ms in kinds.most_common(3)])


def cuda_graph(net: nn.Module, x: torch.Tensor, precision: str, is_compiled: bool) -> Peer:
    """PyTorch without TF32, replayed as a CUDA graph. The input and the output are f32 whatever the precision."""
    torch.backends.cudnn.benchmark = True
    dtype = TYPES[precision]
    net = copy.deepcopy(net).to(dtype)
    if precision != "f32" and x.dim() == 4:
        net = net.to(memory_format=torch.channels_last)
    if is_compiled:
        net = torch.compile(net)
    source = x.cpu()
    staged = x.clone()

    def forward() -> torch.Tensor:
        return net(staged.to(dtype) if staged.is_floating_point() else staged).float().contiguous()

    for _ in range(3):
        forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = forward()
    host = torch.empty(result.shape, pin_memory=True)

    def run(weights: nn.Module = net) -> np.ndarray:  # The graph has only their addresses.
        staged.copy_(source, non_blocking=True)
        graph.replay()
        return np.asarray(host.copy_(result).numpy())

    return Peer(run)


def onnxruntime(folder: Path, threads: int, on_webgpu: bool) -> Peer:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if on_webgpu:
        import onnxruntime_ep_webgpu as webgpu

        ort.register_execution_provider_library("webgpu", webgpu.get_library_path())
        device = next(device for device in ort.get_ep_devices() if device.ep_name == webgpu.get_ep_name())
        options.add_provider_for_devices([device], {})
    session = ort.InferenceSession(str(folder / "model.onnx"), options)
    feed = {"x": np.load(folder / "x.npy")}
    return Peer(lambda: session.run(None, feed)[0])


def openvino(folder: Path, threads: int, precision: str) -> Peer:
    import openvino as ov

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision, "ENABLE_CPU_PINNING": False}
    request = ov.Core().compile_model(folder / "model.onnx", "CPU", settings).create_infer_request()
    feed = {"x": np.load(folder / "x.npy")}
    return Peer(lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0])
