"""Each operator at realistic sizes.

`bench` times the cases: on the CPU beside ONNX Runtime, and on a GPU beside the time that the device takes to read the
operands and write the results. It needs Linux. `write` stores small cases with ONNX Runtime's results, for
`ferrule check`.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

from operatorlib import cases, page
from operatorlib.case import Case, normal
from operatorlib.cost import MIB, Cost, Ferrule, onnxruntime_cost
from zoolib.layout import RTOL, session, write_values


def chosen(names: Sequence[str], scale: float) -> list[Case]:
    found = [case for case in cases(scale) if not names or case.op in names or case.name in names]
    if unknown := set(names) - {name for case in found for name in (case.op, case.name)}:
        sys.exit(f"there is no case of {', '.join(sorted(unknown))}")
    return found


def write(case: Case, root: Path) -> None:
    folder = root / case.name
    folder.mkdir(parents=True)
    model, feeds = case.build()
    onnx.save(model, folder / "model.onnx")
    results = [case.reference(*feeds.values())] if case.reference else session(folder / "model.onnx").run(None, feeds)
    data = folder / "test_data_set_0"
    write_values(data, "input", [numpy_helper.from_array(value, name) for name, value in feeds.items()])
    write_values(data, "output", [numpy_helper.from_array(value) for value in results])
    (folder / "data.json").write_text(json.dumps({"rtol": RTOL, "atol": case.atol}))


class Benchmark:
    def __init__(self, ferrule: Ferrule, folder: Path) -> None:
        self.ferrule = ferrule
        self.folder = folder
        # What the engines take for next to nothing is no part of an operator's memory.
        self.save(Case("Neg", "idle", [normal(1)]))
        self.our_idle = ferrule.cost(folder)
        self.their_idle, _ = onnxruntime_cost(folder, ferrule.threads)
        large = 2**24
        self.save(Case("Neg", "bandwidth", [normal(large)]))
        self.ms_per_byte = ferrule.cost(folder).ms / (8 * large)

    def save(self, case: Case) -> int:
        """Returns the bytes of its operands."""
        model, feeds = case.build()
        onnx.save(model, self.folder / "model.onnx")
        np.savez(self.folder / "inputs.npz", allow_pickle=False, **feeds)
        return int(model.ByteSize()) + sum(value.nbytes for value in feeds.values())

    def measure(self, case: Case) -> tuple[Cost, Cost, float]:
        """ferrule's cost, the peer's, and the time of the memory traffic."""
        operand_bytes = self.save(case)
        theirs, result_bytes = onnxruntime_cost(self.folder, self.ferrule.threads)
        ours = self.ferrule.cost(self.folder)
        ours = replace(ours, mib=max(ours.mib - self.our_idle.mib, 0))
        traffic = operand_bytes + result_bytes
        traffic_ms = self.our_idle.ms + traffic * self.ms_per_byte
        if self.ferrule.device == "cpu":
            return ours, replace(theirs, mib=max(theirs.mib - self.their_idle.mib, 0)), traffic_ms
        return ours, Cost(traffic_ms, 0, traffic / MIB), traffic_ms


def bench(names: Sequence[str], ferrule: Ferrule, page_path: Path | None) -> None:
    rows = []
    failures = []
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(ferrule, Path(folder))
        device_name = ferrule.report("bench", Path(folder), 1)["device_name"]
        print(page.HEADING)
        for small, large in zip(chosen(names, 1), chosen(names, 10), strict=True):
            try:
                our_small, their_small, _ = benchmark.measure(small)
                our_large, their_large, traffic_ms = benchmark.measure(large)
            except RuntimeError as error:
                failures.append(f"{small.name}: {error}")
                continue
            rows.append(page.Row(small, [our_small, our_large], [their_small, their_large], traffic_ms))
            print(rows[-1].line(), flush=True)
    if failures:
        sys.exit("\n".join(failures))
    print(f"\n{page.summary(rows)}")
    if page_path:
        threads = "one thread" if ferrule.threads == 1 else f"{ferrule.threads} threads"
        method = f"Measured on {device_name} with {threads}, beside ONNX Runtime {ort.__version__}."
        page_path.write_text(page.render(rows, method))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    writing = commands.add_parser("write")
    writing.add_argument("folder", type=Path)
    writing.add_argument("--scale", type=float, default=0.05)
    timing = commands.add_parser("bench")
    timing.add_argument("--ferrule", type=Path, required=True)
    timing.add_argument("--device", default="cpu")
    timing.add_argument("--threads", type=int, default=1)
    timing.add_argument("--page", type=Path, help="where to write the page of the docs")
    for command in (writing, timing):
        command.add_argument("names", nargs="*", help="operators or cases [default: all]")
    options = parser.parse_args()
    if options.command == "bench":
        bench(options.names, Ferrule(options.ferrule.resolve(), options.device, options.threads), options.page)
        return
    for case in chosen(options.names, options.scale):
        if not case.is_random:
            write(case, options.folder)


if __name__ == "__main__":
    main()
