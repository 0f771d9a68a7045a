"""Timing ONNX Runtime and OpenVINO on one data set."""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from .layout import RTOL, Feed, Model, read_tensors

Runner = Callable[[], Sequence[np.ndarray]]
Loader = Callable[[], Runner]  # what an engine does between a path and being ready to run


def named_dimensions(path: Path) -> dict[str, tuple[str, int]]:
    """Each named dimension of the model's inputs, with an (input, axis) that has it."""
    return {
        dim.dim_param: (info.name, axis)
        for info in onnx.load(path).graph.input
        for axis, dim in enumerate(info.type.tensor_type.shape.dim)
        if dim.dim_param
    }


def onnxruntime_loader(path: Path, feed: Feed, threads: int, static: bool, _: str) -> tuple[str, Loader]:
    """ONNX Runtime has no setting for the precision: it keeps the model's."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if static:
        with ProcessPoolExecutor(1) as child:  # keeps the parsed model out of this process's peak memory
            for dimension, (name, axis) in child.submit(named_dimensions, path).result().items():
                options.add_free_dimension_override_by_name(dimension, feed[name].shape[axis])

    def load() -> Runner:
        model = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        return lambda: model.run(None, feed)

    return ort.__version__, load


def openvino_loader(path: Path, feed: Feed, threads: int, static: bool, precision: str) -> tuple[str, Loader]:
    import openvino as ov

    core = ov.Core()
    core.get_versions("CPU")  # loads the plug-in, which is no part of loading a model
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    if precision == "f32":
        config |= {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}

    def load() -> Runner:
        model = core.read_model(path)
        if static:
            model.reshape({name: list(value.shape) for name, value in feed.items()})
        request = core.compile_model(model, "CPU", config).create_infer_request()
        return lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()

    return ov.__version__.split("-")[0], load


ENGINES = {"onnxruntime": onnxruntime_loader, "openvino": openvino_loader}


def peak_rss_mb() -> int | None:
    """This process's peak resident memory so far, in MiB. Linux only."""
    status = Path("/proc/self/status")
    return int(status.read_text().split("VmHWM:")[1].split()[0]) // 1024 if status.exists() else None


def compare(results: Sequence[np.ndarray], data: Path) -> dict[str, Any]:
    """Whether the results are within the model's tolerance, and their errors (None if a shape differs or a value is not
    finite). `zoo.py --help` explains the keys."""
    tolerance = {"rtol": RTOL, "atol": Model.atol, "l2": Model.l2}
    stated = data.parent / "data.json"
    if stated.exists():
        tolerance |= json.loads(stated.read_text())
    expected = read_tensors(data, "output").values()
    pairs = [(got.astype(np.float64), want.astype(np.float64)) for got, want in zip(results, expected, strict=True)]
    if not all(got.shape == want.shape and np.isfinite(got).all() for got, want in pairs):
        return {"ok": False, "error": None, "relative_error": None}
    error = max(np.abs(got - want).max(initial=0) for got, want in pairs)
    share = max(np.linalg.norm(got - want) / (np.linalg.norm(want) or 1) for got, want in pairs)
    ok = all(
        np.allclose(got, want, tolerance["rtol"], tolerance["atol"])
        and np.linalg.norm(got - want) <= tolerance["l2"] * np.linalg.norm(want)
        for got, want in pairs
    )
    return {"ok": ok, "error": float(f"{error:.2g}"), "relative_error": float(f"{share:.2g}")}


def compare_file(outputs: Path, data: Path) -> dict[str, Any]:
    """Like `compare`, for the .npz file that `ferrule run --output` wrote."""
    with np.load(outputs) as results:
        return compare([results[name] for name in read_tensors(data, "output")], data)


def bench(
    folder: Path, engine: str, threads: int, data_set: int, static: bool, seconds: float, precision: str
) -> Iterator[dict[str, Any]]:
    """Load a model and give what that took; then time one data set each time the next item is asked for.
    `zoo.py --help` explains the keys."""
    data = folder / f"test_data_set_{data_set}"
    if not data.is_dir():
        sys.exit(f"{data} does not exist: run `get` first, or choose another data set")
    feed = read_tensors(data, "input")
    version, load = ENGINES[engine](folder / "model.onnx", feed, threads, static, precision)
    base = peak_rss_mb()
    start = time.perf_counter()
    run = load()
    loaded = time.perf_counter()
    run()
    load_ms = 1e3 * (loaded - start)
    first_ms = 1e3 * (time.perf_counter() - loaded)
    run()
    peak = peak_rss_mb()  # before the expected outputs are read
    errors = compare(run(), data)
    facts = {
        "model": folder.name, "data_set": data_set, "engine": engine, "version": version, "threads": threads,
        "static": static, "load_ms": round(load_ms, 1), "first_ms": round(first_ms, 3), "base_rss_mb": base,
        "peak_rss_mb": peak, **errors,
    }  # fmt: skip
    yield facts
    while True:
        yield facts | times(run, seconds)


def times(run: Runner, seconds: float) -> dict[str, Any]:
    wall: list[float] = []
    cpu: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(wall) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        start_cpu = time.process_time()
        run()
        wall.append(1e3 * (time.perf_counter() - start))
        cpu.append(1e3 * (time.process_time() - start_cpu))
    return {
        "runs": len(wall), "median_ms": round(statistics.median(wall), 3), "min_ms": round(min(wall), 3),
        "median_cpu_ms": round(statistics.median(cpu), 3),
    }  # fmt: skip
