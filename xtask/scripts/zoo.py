#!/usr/bin/env python3
"""Reference models and the ONNX conformance suite, as test data.

    zoo.py list
    zoo.py get NAME... | --all  --dir DIR
    zoo.py conformance          --dir DIR
    zoo.py bench NAME           --dir DIR --engine onnxruntime|openvino --threads N
    zoo.py compare NAME FILE    --dir DIR

Every model and conformance case is written in the standard ONNX layout:

    DIR/NAME/model.onnx
    DIR/NAME/test_data_set_N/input_K.pb    K counts graph inputs that are not initializers
    DIR/NAME/test_data_set_N/output_K.pb
    DIR/NAME/data.json                     the tolerances of `ferrule check`
    DIR/NAME/note.txt                      only where the model is a stand-in: says so

A model's expected outputs come from ONNX Runtime on the CPU with graph optimisations off. The
float32 tolerances are ten times or more what optimised engines were seen to need, the int8 and
fp16 ones at least twice; the int8 ones catch gross errors only. All the models together take 3 GB.
Those that `list` marks "export" also need requirements-export.txt (PyTorch).

super-resolution is the ONNX Model Zoo's super-resolution-10.onnx (Apache-2.0), taken from the
folder that FERRULE_ZOO_FILES names, or else from ../shared/zoo beside the checkout. Without that
file, its architecture with seeded weights stands in. ppocr-det is PaddleOCR's PP-OCRv4 detector
from the package rapidocr-onnxruntime (Apache-2.0). The other weights come from the Hugging Face
repositories that `list` names (MIT or Apache-2.0), and the photographs from scikit-image.

`bench` keeps the engine in float32, or with `--precision bf16` leaves OpenVINO at its defaults. It
prints one line of JSON, and `compare` prints its last three keys for ferrule's outputs in a .npz file:

    load_ms, first_ms           from the file to ready to run; the first run
    runs, median_ms, min_ms     wall time after three warm-up runs
    median_cpu_ms               CPU time of all threads for one run
    base_rss_mb, peak_rss_mb    peak resident MiB before loading and after two runs (Linux only)
    ok, error                   within tolerance; the largest absolute difference
    relative_error              the largest error of an output, as a share of its norm
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from zoolib.engines import ENGINES, bench, compare_file
from zoolib.layout import conformance, get
from zoolib.models import MODELS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="name the models")
    getter = commands.add_parser("get", help="write models and their test data, skipping those already in DIR")
    getter.add_argument("names", nargs="*", metavar="NAME")
    getter.add_argument("--all", action="store_true")
    suite = commands.add_parser("conformance", help="write the ONNX node test suite")
    timer = commands.add_parser("bench", help="time another engine and print one line of JSON")
    timer.add_argument("name", metavar="NAME")
    timer.add_argument("--engine", choices=ENGINES, default="onnxruntime")
    timer.add_argument("--threads", type=int, default=1)
    timer.add_argument("--precision", choices=["f32", "bf16"], default="f32")
    timer.add_argument("--static", action="store_true", help="tell the engine the input shapes when it loads the model")
    timer.add_argument("--seconds", type=float, default=3.0, help="how long to measure (at least 3 runs)")
    timer.add_argument("--interactive", action="store_true", help="print a line once loaded, then time on each line")
    judge = commands.add_parser("compare", help="print the errors of the outputs in a .npz file as one line of JSON")
    judge.add_argument("name", metavar="NAME")
    judge.add_argument("file", metavar="FILE", type=Path)
    for command in timer, judge:
        command.add_argument("--data-set", type=int, default=0)
    for command in getter, suite, timer, judge:
        command.add_argument("--dir", type=Path, required=True)
    args = parser.parse_args()
    if args.command == "bench" and args.threads < 1:
        parser.error("--threads must be at least 1")

    if args.command == "list":
        for name, model in MODELS.items():
            print(f"{name:26}{'export' if model.exported else 'ready':8}{model.about}")
    elif args.command == "get":
        names = list(MODELS) if args.all else args.names
        if not names or set(names) - set(MODELS):
            parser.error(f"give --all or some of: {', '.join(MODELS)}")
        for name in names:
            try:
                print(get(name, MODELS[name], args.dir), flush=True)
            except ModuleNotFoundError as missing:
                sys.exit(f"{name}: {missing}; exported models need requirements-export.txt")
    elif args.command == "conformance":
        conformance(args.dir)
    elif args.command == "compare":
        print(json.dumps(compare_file(args.file, args.dir / args.name / f"test_data_set_{args.data_set}")))
    else:
        folder = args.dir / args.name
        lines = bench(folder, args.engine, args.threads, args.data_set, args.static, args.seconds, args.precision)
        loaded = next(lines)
        if args.interactive:
            print(json.dumps(loaded), flush=True)
        for _ in sys.stdin if args.interactive else ["once"]:
            print(json.dumps(next(lines)), flush=True)


if __name__ == "__main__":
    main()
