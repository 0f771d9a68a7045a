#!/usr/bin/env python3
"""Models through ferrule's execution provider for ONNX Runtime. Each FOLDER is a case in the layout of zoo.py.

    provider.py check FOLDER... [--device DEVICE] [--json]
    provider.py bench FOLDER... [--device DEVICE] [--threads N] [--engines ENGINE,...]

`check` compares the outputs with the expected ones. On a GPU, the values pass through the provider's GPU memory.

    pass          right, and ferrule ran every node
    shared        right, and ONNX Runtime ran some nodes
    unsupported   ONNX Runtime refuses the model before it asks any provider
    wrong, error  the run gives other results, or fails

`bench` times the first data set from host memory to host memory, and gives ratios to the first engine. Memory is what
the model adds to the process: at its peak, and after a few runs.

    ferrule       the Python package by itself
    enable        ONNX Runtime after `ferrule.provider.enable`
    gpu-memory    ONNX Runtime with the provider's GPU selected, so that it copies the values there and back
    webgpu        ONNX Runtime's WebGPU provider, from the package onnxruntime-ep-webgpu
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from providerlib import cases, overhead


def check(folders: list[Path], device: str, as_json: bool) -> bool:
    is_right = True
    for folder in folders:
        line = cases.check(folder, device)
        print(json.dumps(line) if as_json else f"{line['status']:12}{line['case']} {line['message']}", flush=True)
        is_right &= line["status"] == "pass"
    return is_right


def bench(folders: list[Path], engines: list[str], settings: overhead.Settings) -> bool:
    print(f"{'model':26}{'engine':12}{'ms':>10}{'ratio':>7}{'peak MB':>10}{'ratio':>7}{'held MB':>10}{'ratio':>7}")
    is_right = True
    for folder in folders:
        figures = overhead.measure(folder, engines, settings)
        is_right &= len(figures) == len(engines)
        base = figures.get(engines[0])
        for engine in engines:
            own = figures.get(engine)
            if not (own and base):
                print(f"{folder.name:26}{engine:12}{'no figures':>10}", flush=True)
                continue
            time = f"{own.ms:10.3f}{own.ms / base.ms:7.2f}"
            peak = f"{own.peak_mb:10.0f}{own.peak_mb / base.peak_mb:7.2f}"
            held = f"{own.held_mb:10.0f}{own.held_mb / base.held_mb:7.2f}"
            print(f"{folder.name:26}{engine:12}{time}{peak}{held}", flush=True)
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    checker = commands.add_parser("check", help="compare the outputs with the expected ones")
    checker.add_argument("--json", action="store_true", help="print a line of JSON for each case")
    timer = commands.add_parser("bench", help="measure time and memory")
    timer.add_argument("--threads", type=int, default=1)
    timer.add_argument("--seconds", type=float, default=3.0, help="for which each engine is timed")
    timer.add_argument("--engines", type=lambda text: text.split(","), default=["ferrule", "enable"])
    for command in checker, timer:
        command.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
        command.add_argument("--device", default="cpu", help="cpu, vulkan or vulkan:N")
    args = parser.parse_args()
    if args.command == "check":
        is_right = check(args.folders, args.device, args.json)
    elif unknown := set(args.engines) - set(overhead.ENGINES):
        parser.error(f"no such engine: {', '.join(unknown)}")
    else:
        is_right = bench(args.folders, args.engines, overhead.Settings(args.device, args.threads, args.seconds))
    sys.exit(not is_right)


if __name__ == "__main__":
    main()
