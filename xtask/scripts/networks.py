"""Time ferrule on many kinds of network: on a GPU beside PyTorch, or on the CPU beside other engines.

The networks have seeded weights, and nothing is downloaded. Each has a process, in which it is exported and its engines
are prepared. A few are prepared side by side, and then timed one at a time, from host memory to host memory. Seeded
networks magnify rounding, so an error means little but beside the peer's at the same precision.
"""

from __future__ import annotations

import argparse
import copy
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn

from networklib import engines, table
from networklib.engines import Engine
from networklib.table import Figures, Row
from networklib.workloads import WORKLOADS

GPU_PEERS = {"f32": ["graph"], "f16": ["graph", "compile"], "bf16": ["graph", "compile"]}

# In a workload's process: each engine with its error, or why it failed.
prepared: dict[str, tuple[Engine, float] | str] = {}


def peers_of(options: argparse.Namespace, precision: str) -> list[str]:
    usual = ["onnxruntime", "openvino"] if options.device == "cpu" else GPU_PEERS[precision]
    return list(options.peers or usual)


def export(net: nn.Module, x: torch.Tensor, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "x.npy", x.cpu().numpy())
    path = str(folder / "model.onnx")
    torch.onnx.export(net, (x,), path, input_names=["x"], output_names=["y"], dynamo=False, opset_version=17)


def prepare(options: argparse.Namespace, name: str) -> None:
    warnings.simplefilter("ignore")
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.set_grad_enabled(False)
    torch.set_num_threads(2)
    net, x = WORKLOADS[name].build("cuda" if torch.cuda.is_available() else "cpu")
    expected = copy.deepcopy(net).double()(x.double() if x.is_floating_point() else x).cpu().numpy()
    folder = options.dir / name
    export(net, x, folder)

    def start(kind: str, precision: str) -> Engine:
        if kind == "ferrule":
            flags = ["--device", options.device, "--threads", str(options.threads), "--precision", precision]
            return engines.Ferrule(options.ferrule.resolve(), folder, [*flags, "--strict"])
        if kind in ("graph", "compile"):
            return engines.cuda_graph(net, x, precision, is_compiled=kind == "compile")
        if kind == "openvino":
            return engines.openvino(folder, options.threads, precision)
        return engines.onnxruntime(folder, options.threads, on_webgpu=kind == "webgpu")

    for precision in options.precisions:
        for kind in ["ferrule", *peers_of(options, precision)]:
            try:
                engine = start(kind, precision)
                error = np.linalg.norm(engine.result() - expected) / np.linalg.norm(expected)
                prepared[f"{kind} {precision}"] = (engine, float(error))
            except Exception as failure:  # One engine's failure must not cost the others' figures.
                prepared[f"{kind} {precision}"] = repr(failure)[-300:]


def measure() -> Row:
    return {key: item if isinstance(item, str) else Figures(item[0].time(), item[1]) for key, item in prepared.items()}


def compare(options: argparse.Namespace, names: list[str]) -> dict[str, Row]:
    fork = multiprocessing.get_context("fork")
    processes = {name: ProcessPoolExecutor(1, fork) for name in names}
    preparations = {name: process.submit(prepare, options, name) for name, process in processes.items()}
    failures = {name: preparation.exception() for name, preparation in preparations.items()}
    rows = {}
    for name, process in processes.items():
        if failures[name]:
            print(f"{name} could not be built: {failures[name]!r}", file=sys.stderr)
        else:
            rows[name] = process.submit(measure).result()
            for engine, figures in rows[name].items():
                print(f"{name}, {engine}: {figures}", file=sys.stderr, flush=True)
        process.shutdown()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--ferrule", type=Path, required=True)
    parser.add_argument("--dir", type=Path, required=True, help="where the exported networks go")
    parser.add_argument("--device", default="vulkan")
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--precisions", nargs="+", choices=GPU_PEERS, help="[default: f32, and on a GPU f16]")
    parser.add_argument("--peers", nargs="+", choices=table.TITLES, help="in place of the usual ones")
    parser.add_argument("--jobs", type=int, default=2, help="workloads to prepare at once, each with a few GB")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        sys.exit(f"there is no workload {', '.join(sorted(unknown))}")
    if not options.precisions:
        options.precisions = ["f32"] if options.device == "cpu" else ["f32", "f16"]
    names = options.workloads or list(WORKLOADS)
    jobs = max(options.jobs, 1)
    rows: dict[str, Row] = {}
    for start in range(0, len(names), jobs):
        rows |= compare(options, names[start : start + jobs])
    for precision in options.precisions:
        print(f"\n{table.render(rows, precision, peers_of(options, precision))}")
    is_complete = all(isinstance(figures, Figures) for row in rows.values() for figures in row.values())
    if not is_complete or len(rows) < len(set(names)):
        sys.exit("some figures are missing")


if __name__ == "__main__":
    main()
