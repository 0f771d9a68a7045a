"""The time and memory of a model through the provider, beside ferrule by itself and other providers."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

import ferrule
import ferrule.provider

from .sessions import devices

ROUNDS = 5  # in which the engines take turns, so that a change of load hits all alike
MAX_ERROR = 1e-3  # as a share of the norm of ferrule's own outputs, unless a model states another


@dataclass(frozen=True)
class Settings:
    device: str
    threads: int
    seconds: float


@dataclass(frozen=True)
class Figures:
    ms: float  # the median
    peak_mb: float  # how far the model raises the peak of resident memory
    held_mb: float  # and the resident memory after a few runs


def by_itself(model: Path, settings: Settings) -> Any:
    return ferrule.InferenceSession(model, device=settings.device, threads=settings.threads)


def enabled(model: Path, settings: Settings) -> Any:
    ferrule.provider.enable(settings.device, threads=settings.threads)
    return ort.InferenceSession(model)


def on_gpu_memory(model: Path, settings: Settings) -> Any:
    options = ort.SessionOptions()
    options.add_provider_for_devices([devices()[settings.device]], {"threads": str(settings.threads)})
    return ort.InferenceSession(model, options, enable_fallback=False)


def webgpu(model: Path, _: Settings) -> Any:
    import onnxruntime_ep_webgpu as plugin

    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    device = next(device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name())
    options = ort.SessionOptions()
    options.add_provider_for_devices([device], {})
    return ort.InferenceSession(model, options, enable_fallback=False)


ENGINES: dict[str, Callable[[Path, Settings], Any]] = {
    "ferrule": by_itself,
    "enable": enabled,
    "gpu-memory": on_gpu_memory,
    "webgpu": webgpu,
}


def status_mb(key: str) -> float:
    """A figure of this process's memory. Linux only."""
    status = Path("/proc/self/status")
    return int(status.read_text().split(f"{key}:")[1].split()[0]) / 1024 if status.exists() else np.nan


def serve(engine: str, folder: Path, settings: Settings, pipe: Connection) -> None:
    """Loads a model and sends its outputs and memory. Then it times a round whenever it is asked to."""
    ort.set_default_logger_severity(3)
    tensors = [onnx.load_tensor(path) for path in (folder / "test_data_set_0").glob("input_*.pb")]
    feed = {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}
    before = status_mb("VmRSS")
    session = ENGINES[engine](folder / "model.onnx", settings)
    for _ in range(2):
        session.run(None, feed)
    memory = status_mb("VmHWM") - before, status_mb("VmRSS") - before
    pipe.send((session.run(None, feed), memory))
    while pipe.recv():
        times: list[float] = []
        deadline = time.perf_counter() + settings.seconds / ROUNDS
        while len(times) < 2 or time.perf_counter() < deadline:
            start = time.perf_counter()
            session.run(None, feed)
            times.append(1e3 * (time.perf_counter() - start))
        pipe.send(times[len(times) // 4 :])  # the first ones wake the threads and the GPU


def error(got: list[np.ndarray], expected: list[np.ndarray]) -> float:
    pairs = [(a.astype(np.float64), b.astype(np.float64)) for a, b in zip(got, expected, strict=True)]
    if any(a.shape != b.shape for a, b in pairs):
        return np.inf
    return float(np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs]))


def measure(folder: Path, engines: list[str], settings: Settings) -> dict[str, Figures]:
    """Each engine has a process of its own. One that fails, or disagrees with the first, says so and is left out."""
    context = multiprocessing.get_context("spawn")
    pipes = {}
    for engine in engines:
        pipes[engine], theirs = context.Pipe()
        context.Process(target=serve, args=(engine, folder, settings, theirs), daemon=True).start()
        theirs.close()
    loaded = {}
    for engine, pipe in pipes.items():
        with contextlib.suppress(EOFError):  # its traceback is on the terminal
            loaded[engine] = pipe.recv()
    times: dict[str, list[float]] = {engine: [] for engine in loaded}
    for _ in range(ROUNDS):
        for engine in loaded:
            pipes[engine].send(True)
            times[engine] += pipes[engine].recv()
    stated = folder / "data.json"
    allowed = json.loads(stated.read_text()).get("l2", MAX_ERROR) if stated.exists() else MAX_ERROR
    figures = {}
    for engine, (outputs, memory) in loaded.items():
        pipes[engine].send(False)
        off = error(outputs, next(iter(loaded.values()))[0])
        if off <= allowed:
            figures[engine] = Figures(statistics.median(times[engine]), *memory)
        else:
            print(f"{folder.name}: the outputs of {engine} are off by {off:.1e} of their norm", file=sys.stderr)
    return figures
