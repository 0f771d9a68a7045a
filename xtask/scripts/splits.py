"""Time splits beside one device, on networks of real sizes with seeded weights.

gpu      One GPU as two devices: through its own memory, and through the link that two physical GPUs would use.
offload  A language model on a GPU that is limited to half its weights, beside llama.cpp with as many layers there.
ranks    MPI ranks of one thread each, beside one such rank and beside what `ferrule plan` predicts.
plan     What `ferrule plan` predicts for a 70B model on clusters that are only described.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from decoderlib.llama_cpp import time_llama
from decoderlib.networks import NETWORKS, stored_bytes, write_gguf
from splitlib.vision import VITS, write_vit

DEPTH = 2048
FILE_TYPE = "Q4_0"

DEVICE = """[device]
name = "a large GPU"
gflops = 30000
half_gflops = 200000
quantized_gflops = 170000
gbps = 2000
memory_gib = 24
host_gbps = 20
[inside]
gbps = 20
latency_us = 20
[between]
gbps = 10
latency_us = 50
"""


def run(command: list[Any], **environment: str) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, check=False, env=os.environ | environment)
    if result.returncode:
        sys.exit(f"{shlex.join(words)} has failed: {result.stderr[-600:]}")
    return result


def lines(command: list[Any], **environment: str) -> list[Any]:
    return [json.loads(line) for line in run([*command, "--json"], **environment).stdout.splitlines()]


def gguf(options: argparse.Namespace, name: str, is_hollow: bool = False) -> Path:
    path: Path = options.dir / f"{name}-{FILE_TYPE}{'-hollow' if is_hollow else ''}.gguf"
    if not path.exists():
        write_gguf(path.with_suffix(".partial"), NETWORKS[name], FILE_TYPE, is_hollow)
        path.with_suffix(".partial").rename(path)
    return path


def vit(options: argparse.Namespace, name: str) -> Path:
    path: Path = options.dir / f"{name}.onnx"
    if not path.exists():
        write_vit(path, VITS[name])
    return path


def gpu(options: argparse.Namespace) -> None:
    decoder = [options.ferrule, "bench", gguf(options, "1b"), "--depth", DEPTH, "--strict"]
    encoder = [options.ferrule, "bench", vit(options, "vit-large"), "--shape", "8x3x224x224", "--precision", "f16"]
    encoder += ["--warmup", 60, "--runs", 30, "--strict"]

    def measure(flags: list[str], mask: str) -> list[float]:
        tokens = lines([*decoder, *flags], FERRULE_VULKAN_MASK=mask)[0]
        pictures = lines([*encoder, *flags], FERRULE_VULKAN_MASK=mask)[0]
        times = [1e3 / tokens["tokens_per_second"], 1e3 / tokens["deep_tokens_per_second"], pictures["median_ms"]]
        return [*times, tokens["peak_device_memory_bytes"] / 1e6, pictures["peak_device_memory_bytes"] / 1e6]

    print(f"| | 1b, ms | After {DEPTH} tokens, ms | ViT-L, ms | 1b, MB | ViT-L, MB |\n| --- |{' --: |' * 5}")
    alone = measure(["--device", "vulkan"], "")
    print(f"| One device | {' | '.join(f'{figure:.3g}' for figure in alone)} |", flush=True)
    for link, mask in ("", ""), (", through the host", "sharing"):
        for split in "pipeline", "tensor":
            figures = measure(["--device", "vulkan,vulkan", "--split", split], mask)
            ratios = " | ".join(f"{figure / own:.2f}x" for figure, own in zip(figures, alone, strict=True))
            print(f"| `{split}`{link} | {ratios} |", flush=True)


def offload(options: argparse.Namespace) -> None:
    net = NETWORKS["8b"]
    model = gguf(options, "8b")
    bench = [options.ferrule, "bench", model, "--device", "vulkan", "--threads", options.threads, "--json"]
    result = run([*bench, "--prompt-tokens", 16], FERRULE_VULKAN_MEMORY_MB=str(net.bytes_a_step(FILE_TYPE) / 2e6))
    note = re.search(r"([\d.]+) MB on vulkan", result.stderr)
    if not note:
        sys.exit(f"nothing was offloaded: {result.stderr}")
    # llama.cpp counts the vocabulary's product as a layer, and gets any part of a layer whole.
    head = stored_bytes(*net.tensors(FILE_TYPE)["output"])
    layers = math.ceil((1e6 * float(note[1]) - head) / ((net.bytes_a_step(FILE_TYPE) - head) / net.layers))
    ours = json.loads(result.stdout)["tokens_per_second"]
    print(f"ferrule, with {note[1]} MB on the GPU: {ours:.1f} tokens a second", flush=True)
    if options.llama:
        peer = [sys.executable, sys.argv[0], *sys.argv[1:], "--gpu-layers", layers + 1]
        theirs = json.loads(run(peer).stdout.splitlines()[-1])["decode"]
        print(f"llama.cpp, with {layers} layers and the last product there: {theirs:.1f}; ratio {ours / theirs:.2f}")


def ranks(options: argparse.Namespace) -> None:
    flags = [vit(options, "vit-base"), "--shape", "32x3x224x224", "--device", "cpu", "--threads", 1]
    launch = [*shlex.split(options.mpirun), "-n", options.ranks, options.ferrule]
    alone = lines([options.ferrule, "bench", *flags, "--warmup", 0, "--runs", 2])[0]["min_ms"]
    predicted = {line["strategy"]: line["latency_ms"] for line in lines([*launch, "plan", *flags, "--mpi"])}
    print("| Split | ms | Efficiency | `plan`, ms |\n| --- | --: | --: | --: |")
    print(f"| One rank | {alone:.0f} | | {predicted['single']:.0f} |", flush=True)
    for split in "pipeline", "tensor", "data":
        timed = lines([*launch, "bench", *flags, "--mpi", "--split", split, "--warmup", 1, "--runs", 3])[0]["median_ms"]
        print(f"| `{split}` | {timed:.0f} | {alone / timed / options.ranks:.0%} | {predicted[split]:.0f} |", flush=True)


def plan(options: argparse.Namespace) -> None:
    cluster = options.dir / "cluster.toml"
    for nodes, devices in (1, 8), (8, 1):
        cluster.write_text(f"nodes = {nodes}\ndevices_per_node = {devices}\n{DEVICE}")
        steps = ["--shape", f"1x1x{DEPTH}", "--shape", "1x512"]
        print(run([options.ferrule, "plan", gguf(options, "70b", True), "--cluster", cluster, *steps]).stdout)


SUBJECTS = {"gpu": gpu, "offload": offload, "ranks": ranks, "plan": plan}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("subjects", nargs="+", choices=SUBJECTS)
    parser.add_argument("--ferrule", metavar="PROGRAM", required=True)
    parser.add_argument("--dir", type=Path, required=True, help="where the networks are kept")
    parser.add_argument("--llama", type=Path, metavar="FOLDER", help="llama.cpp's shared libraries")
    parser.add_argument("--threads", type=int, default=8, help="of the CPU that takes the offloaded layers")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--mpirun", default="mpirun --bind-to none", help="the launcher, with its flags")
    parser.add_argument("--gpu-layers", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.gpu_layers is not None:
        print(
            json.dumps(time_llama(options.llama, gguf(options, "8b"), options.threads, 0, options.gpu_layers)),
            flush=True,
        )
        os._exit(0)  # llama.cpp's Vulkan backend may crash as the process ends
    options.dir.mkdir(parents=True, exist_ok=True)
    for subject in options.subjects:
        SUBJECTS[subject](options)


if __name__ == "__main__":
    main()
