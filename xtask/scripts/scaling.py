"""Measures how the time and memory of loading, compiling and running a model grow with its number of nodes.

Each kind of graph is written at two sizes, with tensors so small that only the graph counts, and run once by `ferrule`
on a small stack. Growth is the processor time for each node at the larger size over that at the smaller: 1 is linear.
"""

from __future__ import annotations

import argparse
import os
import resource
import shlex
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from caselib.large import KINDS, feed

STACK_BYTES = 512 << 10


@dataclass
class Usage:
    seconds: float
    megabytes: float
    failure: str | None


def measure(command: list[str], limit: int) -> Usage:
    """Runs a command that may take `limit` seconds of processor time."""

    def confine() -> None:
        resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES, STACK_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (limit, limit + 1))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    with tempfile.TemporaryFile("w+") as errors, tempfile.NamedTemporaryFile("r") as peak:
        # A child's own peak would start from this process's, so GNU time starts it.
        timed = ["time", "--quiet", "--format=%M", f"--output={peak.name}", *command]
        child = subprocess.Popen(timed, stdout=subprocess.DEVNULL, stderr=errors, preexec_fn=confine)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        errors.seek(0)
        failure = (
            f"over {limit} s" if child.returncode == 128 + signal.SIGXCPU else " ".join(errors.read().split())[:200]
        )
        return Usage(usage.ru_utime + usage.ru_stime, int(peak.read()) / 1024, failure if child.returncode else None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ferrule", help="the program")
    parser.add_argument("kinds", nargs="*", help=f"default: all of {', '.join(KINDS)}")
    parser.add_argument("--dir", type=Path, required=True, help="where the models are kept")
    parser.add_argument("--nodes", type=int, nargs=2, default=[10_000, 100_000], metavar=("SMALL", "LARGE"))
    parser.add_argument("--command", default="run --device cpu --threads 1", help="what is done with each model")
    parser.add_argument("--limit", type=int, default=60, help="seconds of processor time for each run")
    options = parser.parse_intermixed_args()
    options.dir.mkdir(parents=True, exist_ok=True)

    def usage(kind: str, nodes: int) -> Usage:
        path, inputs = (options.dir / f"{kind}-{nodes}.{extension}" for extension in ("onnx", "npz"))
        if not path.exists():
            model = KINDS[kind](nodes)
            np.savez(inputs, **feed(model))
            path.write_bytes(model.SerializeToString())
        return measure([options.ferrule, *shlex.split(options.command), str(path), f"--input={inputs}"], options.limit)

    few, many = options.nodes
    failed = False
    print(f"| Graph | {few:,} nodes, s | {many:,} nodes, s | Growth | Peak, MB |\n| --- | --- | --- | --- | --- |")
    for kind in options.kinds or KINDS:
        small = usage(kind, few)
        large = small if small.failure else usage(kind, many)
        growth = large.seconds / many / (small.seconds / few)
        figures = large.failure or f"{large.seconds:.2f} | {growth:.1f} | {large.megabytes:.0f}"
        print(f"| {kind} | {small.seconds:.2f} | {figures} |", flush=True)
        failed |= large.failure is not None
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
