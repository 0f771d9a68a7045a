#!/usr/bin/env python3
"""Check `ferrule export`: each case's model becomes a module, and that an ONNX file again. The file must pass ONNX's
checker, and give the case's expected outputs in ONNX Runtime. Where ONNX Runtime rounds too coarsely for those even
with the original file, the export must give what the original does.

    exports.py PROGRAM CASE...              folders in the ONNX layout, or folders of those
    exports.py --sample FILE.npz MODEL      run MODEL on the arrays that name its inputs, and compare with the others
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper


def load(path: Path) -> ort.InferenceSession:
    onnx.checker.check_model(path, full_check=True)
    return start(path)


def start(path: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def values(folder: Path, stem: str) -> list[onnx.TensorProto]:
    return [onnx.load_tensor(folder / f"{stem}_{k}.pb") for k in range(len(list(folder.glob(f"{stem}_*.pb"))))]


def compare(name: str, got: np.ndarray, expected: np.ndarray, tolerance: dict[str, float]) -> None:
    if got.shape != expected.shape or got.dtype != expected.dtype:
        raise AssertionError(f"{name} is {got.dtype} {got.shape}, not {expected.dtype} {expected.shape}")
    if got.dtype.kind == "f":
        rtol, atol = tolerance.get("rtol", 1e-3), tolerance.get("atol", 1e-7)
        np.testing.assert_allclose(got.astype(np.float64), expected.astype(np.float64), rtol, atol, err_msg=name)
    else:
        np.testing.assert_array_equal(got, expected, err_msg=name)


def check(program: str, case: Path, scratch: Path) -> None:
    data_sets = sorted(case.glob("test_data_set_*"))
    module, exported = scratch / "model.ferrule", scratch / "model.onnx"
    examples = [f"--data={folder}" for folder in data_sets]
    compiling = ["compile", str(case / "model.onnx"), f"--output={module}", "--device=cpu", "--threads=1", *examples]
    for arguments in compiling, ["export", str(module), f"--output={exported}"]:
        result = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
        if result.returncode:
            raise AssertionError(result.stderr)
    session = load(exported)
    settings = case / "data.json"
    tolerance = json.loads(settings.read_text()) if settings.exists() else {}
    for folder in data_sets:
        feed = {tensor.name: numpy_helper.to_array(tensor) for tensor in values(folder, "input")}
        expected = values(folder, "output")
        names = [tensor.name for tensor in expected]
        for position, (tensor, got) in enumerate(zip(expected, session.run(names, feed), strict=True)):
            try:
                compare(tensor.name, got, numpy_helper.to_array(tensor), tolerance)
            except AssertionError:
                compare(tensor.name, got, start(case / "model.onnx").run(names, feed)[position], tolerance)


def failure(program: str, case: Path) -> str | None:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            check(program, case, Path(scratch))
        except Exception as error:  # ONNX Runtime's errors share no other base class.
            return f"{case.name}: {' '.join(str(error).split())[:400]}"
    return None


def check_sample(model: Path, sample: Path) -> None:
    session = load(model)
    arrays = np.load(sample)
    results = session.run(None, {port.name: arrays[port.name] for port in session.get_inputs()})
    for port, got in zip(session.get_outputs(), results, strict=True):
        compare(port.name, got, arrays[port.name], {"atol": 1e-4})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", metavar="PROGRAM|MODEL")
    parser.add_argument("cases", nargs="*", type=Path, metavar="CASE")
    parser.add_argument("--sample", type=Path)
    args = parser.parse_args()
    if args.sample:
        check_sample(Path(args.program), args.sample)
        return
    cases = [model.parent for folder in args.cases for model in sorted(folder.glob("**/model.onnx"))]
    with ThreadPoolExecutor(2) as pool:
        failures = [text for text in pool.map(lambda case: failure(args.program, case), cases) if text]
    print(*failures, f"{len(cases) - len(failures)} of {len(cases)} exports pass", sep="\n")
    sys.exit(bool(failures) or not cases)


if __name__ == "__main__":
    main()
