#!/usr/bin/env python3
"""Small ONNX models that runtimes tend to get wrong, and files they must refuse.

    python cases.py DIR          models that must run and give the expected outputs
    python cases.py --bad DIR    files that must be refused with a clear message

Everything is seeded. Expected values come from plain numpy, except in the cases called
drawn_*: operators and graphs made at random, with results from ONNX Runtime (for Fourier
transforms, from onnx's evaluator). --rounds says how many of each family to draw.

Models use the standard ONNX test layout: DIR/NAME/model.onnx, and input_K.pb and
output_K.pb in DIR/NAME/test_data_set_N. Every tensor file carries the name of its
value. Load a model once and run its data sets in order. Shapes and element types must
match exactly, as must integers and booleans; floats must match to the rtol and atol
in DIR/NAME/data.json.

A file to refuse is DIR/NAME/model.onnx. Loading it, or else running it on
DIR/NAME/test_data_set_0, must end in an error (no crash, no hang) whose text, in lower
case, contains the word in DIR/NAME/must_mention.txt. DIR/neighbour.bin is not a case.
"""

from __future__ import annotations

import argparse
import itertools
import json
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from onnx import numpy_helper

from caselib import accuracy, drawn, numerics, refused, rewrites, shapes, structure
from caselib.build import (
    Case,
    Rng,
    Values,
)

CASES = [*rewrites.CASES, *structure.CASES, *shapes.CASES, *numerics.CASES, *accuracy.CASES]


def tensor_files(data_set: int, role: str, values: Values) -> dict[str, bytes]:
    return {
        f"test_data_set_{data_set}/{role}_{k}.pb": numpy_helper.from_array(value, name).SerializeToString()
        for k, (name, value) in enumerate(values.items())
    }


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def write_case(folder: Path, case: Case) -> None:
    half = any(value.dtype == np.float16 for _, outputs in case.data_sets for value in outputs.values())
    tolerance = {"rtol": 1e-2, "atol": 1e-2} if half else {"rtol": 1e-3, "atol": 1e-5}
    files = {"model.onnx": case.model.SerializeToString(), "data.json": json.dumps(tolerance).encode(), **case.files}
    for n, (inputs, outputs) in enumerate(case.data_sets):
        files |= tensor_files(n, "input", inputs) | tensor_files(n, "output", outputs)
    write_files(folder, files)


def seeded(name: str) -> Rng:
    return np.random.default_rng(zlib.crc32(name.encode()))


def write_cases(root: Path, rounds: int, only: str) -> None:
    cases = [make for make in CASES if only in make.__name__]
    families = [make for make in drawn.MAKERS if only in make.__name__]
    for make in cases:
        case = make(seeded(make.__name__))
        case.model.doc_string = make.__doc__ or ""
        write_case(root / make.__name__, case)
    for family, number in itertools.product(families, range(rounds)):
        name = f"drawn_{family.__name__}_{number}"
        write_case(root / name, drawn.case_of(family, seeded(name)))
    print(f"wrote {len(cases) + len(families) * rounds} models to {root}")


def write_bad_cases(root: Path) -> None:
    for make in refused.CASES:
        bad = make()
        files = {"model.onnx": bad.content, "must_mention.txt": f"{bad.must_mention}\n".encode(), **bad.files}
        write_files(root / make.__name__, files | tensor_files(0, "input", {"x": refused.BAD_INPUT}))
    print(f"wrote {len(refused.CASES)} files to refuse to {root}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bad", action="store_true", help="write the files that must be refused")
    parser.add_argument("--rounds", type=int, default=6, help="operators to draw from each family")
    parser.add_argument("--only", default="", metavar="TEXT", help="write the models whose name has this in it")
    parser.add_argument("dir", type=Path, metavar="DIR", help="folder to write into")
    args = parser.parse_args()
    if args.bad:
        write_bad_cases(args.dir)
    else:
        write_cases(args.dir, args.rounds, args.only)


if __name__ == "__main__":
    main()
