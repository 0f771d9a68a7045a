"""What a case costs in ferrule and in ONNX Runtime, each in a fresh process."""

from __future__ import annotations

import json
import multiprocessing
import statistics
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

SECONDS = 0.1  # for which an engine is timed
MIB = 2**20


@dataclass(frozen=True)
class Cost:
    ms: float  # the median of warm runs
    first_ms: float  # from the file to the first result
    mib: float  # the growth of the process's peak memory, with the inputs


def runs_for(ms: float) -> int:
    return min(max(int(1e3 * SECONDS / max(ms, 1e-3)), 3), 500)


@dataclass(frozen=True)
class Ferrule:
    program: Path
    device: str
    threads: int

    def report(self, command: str, folder: Path, runs: int) -> dict[str, Any]:
        arguments = [str(self.program), command, "--json", "--device", self.device, "--threads", str(self.threads)]
        arguments += ["model.onnx", "--input", "inputs.npz", "--warmup", "1", "--runs", str(runs)]
        done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(done.stderr.strip() or f"exit status {done.returncode}")
        report: dict[str, Any] = json.loads(done.stdout)
        return report

    def cost(self, folder: Path) -> Cost:
        """On a GPU, the time is that of the kernels and the memory is the device's."""
        trial = self.report("bench", folder, 1)
        first_ms = trial["load_ms"] + trial["first_run_ms"]
        if self.device == "cpu":
            warm = self.report("bench", folder, runs_for(trial["median_ms"]))
            return Cost(warm["median_ms"], first_ms, warm["peak_memory_bytes"] / MIB)
        warm = self.report("profile", folder, runs_for(trial["median_ms"]))
        ms = sum(kernel["ms"] for kernel in warm["kernel_times"])
        return Cost(ms, first_ms, warm["peak_device_memory_bytes"] / MIB)


def process_mib(key: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) / 1024


def time_onnxruntime(folder: Path, threads: int) -> tuple[Cost, int]:
    base = process_mib("VmRSS")
    feeds = dict(np.load(folder / "inputs.npz"))
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    start = time.perf_counter()
    session = ort.InferenceSession(str(folder / "model.onnx"), options, providers=["CPUExecutionProvider"])
    result_bytes = sum(result.nbytes for result in session.run(None, feeds))
    first_ms = 1e3 * (time.perf_counter() - start)

    def run() -> float:
        start = time.perf_counter()
        session.run(None, feeds)
        return 1e3 * (time.perf_counter() - start)

    times = [run() for _ in range(runs_for(run()))]
    return Cost(statistics.median(times), first_ms, process_mib("VmHWM") - base), result_bytes


def onnxruntime_cost(folder: Path, threads: int) -> tuple[Cost, int]:
    """Its cost, and the bytes of the results."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["numpy", "onnx", "onnxruntime"])
    with ProcessPoolExecutor(1, context) as child:
        return child.submit(time_onnxruntime, folder, threads).result()
