#!/usr/bin/env python3
"""Time ferrule beside llama.cpp on the same GGUF files: networks of real sizes with seeded weights.

    decoders.py --ferrule PROGRAM --llama FOLDER [--device vulkan|cpu] [--threads N] [NETWORK...]

FOLDER holds llama.cpp's shared libraries. The columns are tokens a second: for a prompt of 512, for decoding from an
empty cache, after --depth tokens, and of 16 sequences at once. ferrule's include drawing each token.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from decoderlib.exported import write_onnx
from decoderlib.llama_cpp import PROMPT, SEQUENCES, STEPS, time_llama
from decoderlib.networks import NETWORKS, Network, write_gguf

Row = dict[str, float]
COLUMNS = ["prompt", "decode", "deep", "16 at once", "first token, s", "GB", "decode, GB/s"]


def last_json(command: list[Any], environment: dict[str, str] | None = None) -> Any:
    result = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, check=False, env=environment
    )
    if result.returncode:
        sys.exit(f"{command[0]} has failed: {result.stderr[-600:]}")
    return json.loads(result.stdout.splitlines()[-1])


def bench(args: argparse.Namespace, model: Path, *flags: Any) -> Any:
    device = ["--device", args.device, "--threads", args.threads, "--strict"]
    return last_json([args.ferrule, "bench", model, *device, "--json", *flags])


def start_and_memory(result: dict[str, Any]) -> Row:
    memory = result["peak_device_memory_bytes"] or result["peak_memory_bytes"]
    return {"first token, s": (result["load_ms"] + result["first_run_ms"]) / 1e3, "GB": memory / 1e9}


def time_gguf(args: argparse.Namespace, model: Path) -> Row:
    result = bench(args, model, "--prompt-tokens", PROMPT, "--depth", args.depth, "--sequences", SEQUENCES)
    keys = {"prompt": "prompt_", "decode": "", "deep": "deep_", "16 at once": "batch_"}
    return {column: result[f"{key}tokens_per_second"] for column, key in keys.items()} | start_and_memory(result)


def time_onnx(args: argparse.Namespace, name: str, net: Network) -> Row:
    is_cpu = args.device == "cpu"
    model = args.dir / f"{name}-{'f32' if is_cpu else 'f16'}.onnx"
    if not model.exists():
        write_onnx(model, net, np.float32 if is_cpu else np.float16)
    flags = ["--state", "present.*=past_key_values.*", "--precision", "auto" if is_cpu else "f16"]

    def decode(batch: int, depth: int) -> Any:
        past = f"past_key_values.0.key={batch}x{net.kv_heads}x{depth}x{net.head}"
        shapes = f"input_ids={batch}x1,attention_mask={batch}x{depth + 1},{past}"
        return bench(args, model, *flags, "--shape", shapes, "--runs", STEPS, "--warmup", 3 if is_cpu else 200)

    shapes = f"input_ids=1x{PROMPT},attention_mask=1x{PROMPT}"
    prompt = bench(
        args, model, *flags[2:], "--shape", shapes, "--select", "logits", "--warmup", 1 if is_cpu else 20, "--runs", 3
    )
    first = decode(1, 0)
    return start_and_memory(first) | {
        "prompt": 1e3 * PROMPT / prompt["median_ms"],
        "decode": 1e3 / first["median_ms"],
        "deep": 1e3 / decode(1, args.depth)["median_ms"],
        "16 at once": 1e3 * SEQUENCES / decode(SEQUENCES, 0)["median_ms"],
    }


def time_peer(args: argparse.Namespace, model: Path) -> Row:
    """In a process of its own, so that the device is free afterwards. It would take a GPU if it saw one."""
    hidden = {"VK_DRIVER_FILES": os.devnull} if args.device == "cpu" else {}
    row: Row = last_json([sys.executable, sys.argv[0], "--gguf", model, *sys.argv[1:]], os.environ | hidden)
    return row


def print_row(label: str, row: Row, bytes_a_step: float) -> None:
    row = row | {"decode, GB/s": row["decode"] * bytes_a_step / 1e9}
    cells = [
        f"{row[column]:.{0 if row[column] >= 100 else 1 if row[column] >= 10 else 2}f}" if column in row else ""
        for column in COLUMNS
    ]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def compare(args: argparse.Namespace, name: str, file_type: str) -> None:
    net = NETWORKS[name]
    model = args.dir / f"{name}-{file_type}.gguf"
    if not model.exists():
        partial = model.with_suffix(".partial")
        write_gguf(partial, net, file_type)
        partial.rename(model)
    size = net.bytes_a_step(file_type)
    ours = time_gguf(args, model)
    print_row(f"`{name}` {file_type}, ferrule", ours, size)
    if args.llama:
        theirs = time_peer(args, model)
        print_row("llama.cpp", theirs, size)
        ratios = " | ".join(f"**{ours[column] / theirs[column]:.2f}**" for column in COLUMNS[:4])
        print(f"| ratio | {ratios} | | | |", flush=True)
    if args.onnx and file_type == "Q4_0" and not net.experts:
        print_row("ferrule, from ONNX", time_onnx(args, name, net), size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("networks", nargs="*", metavar="NETWORK", help=f"{', '.join(NETWORKS)} [default: 1b]")
    parser.add_argument("--ferrule", metavar="PROGRAM", required=True)
    parser.add_argument("--llama", type=Path, metavar="FOLDER", help="without it, only ferrule is timed")
    parser.add_argument("--types", nargs="+", default=["Q4_0", "Q4_K_M"], choices=["Q4_0", "Q4_K_M"])
    parser.add_argument("--onnx", action="store_true", help="also time each dense network from ONNX")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--depth", type=int, default=4096, help=f"a multiple of {PROMPT}")
    parser.add_argument("--dir", type=Path, default=Path("target/decoders"), help="where the networks are kept")
    parser.add_argument("--gguf", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.gguf:
        print(json.dumps(time_llama(args.llama, args.gguf, args.threads, args.depth)), flush=True)
        os._exit(0)  # llama.cpp's Vulkan backend may crash as the process ends
    if unknown := set(args.networks) - set(NETWORKS):
        parser.error(f"no such network: {', '.join(unknown)}")
    args.dir.mkdir(parents=True, exist_ok=True)
    print(f"| | {' | '.join(COLUMNS)} |\n| --- |{' --: |' * len(COLUMNS)}", flush=True)
    for name in args.networks or ["1b"]:
        for file_type in args.types:
            compare(args, name, file_type)


if __name__ == "__main__":
    main()
