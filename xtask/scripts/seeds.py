#!/usr/bin/env python3
"""Writes the first corpus of each fuzz target, as DIR/TARGET/NAME.

    python seeds.py --ferrule PROGRAM DIR FOLDER...

Each FOLDER holds ONNX test cases, as cases.py writes them. The small ones become the models,
the modules and the .pb files. A model carries its inputs in a field that ONNX does not use.
"""

from __future__ import annotations

import argparse
import io
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from onnx import numpy_helper
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# The fuzzer spends its time better on many small files than on a few large ones.
MAX_BYTES = 24_000
# `INPUTS` of fuzz/src/mutate/protobuf.
INPUTS = 999

Seeds = Iterator[tuple[str, bytes]]

CLUSTER = """nodes = 2
devices_per_node = 2
inside = { gbps = 20, latency_us = 20 }
between = { gbps = 10, latency_us = 50.5 }

[device]
name = "a GPU"
gflops = 30000
conv_gflops = 2e4
attention_gflops = 9000
gbps = 2500
memory_gib = 80
host_gbps = 20
kernel_us = 3
call_us = 30
"""


def varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def with_inputs(case: Path) -> bytes:
    content = (case / "model.onnx").read_bytes()
    for file in sorted(case.glob("test_data_set_0/input_*.pb")):
        try:
            tensor = onnx.load_tensor(file)
            # Raw bytes are the one form whose values the mutator changes.
            encoded = numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name).SerializeToString()
        except Exception:  # It is a sequence or an optional.
            continue
        content += varint(INPUTS << 3 | 2) + varint(len(encoded)) + encoded
    return content


def modules(cases: list[Path], ferrule: Path, folder: Path) -> Seeds:
    draft = folder / "draft.ferrule"
    for case in cases:
        command = [ferrule, "compile", case / "model.onnx", "--data", case / "test_data_set_0", "--output", draft]
        if subprocess.run([*map(str, command), "--device", "cpu"], capture_output=True).returncode == 0:
            yield case.name, draft.read_bytes()
            draft.unlink()


def tensor_files(cases: list[Path]) -> Seeds:
    ramp = np.arange(24).reshape(2, 3, 4)
    arrays = {code: ramp.astype(code) for code in ["f4", "f8", "f2", "i8", "i1", "u2", "?"]}
    others = {"big": ramp.astype(">i4"), "fortran": np.asfortranarray(ramp), "scalar": np.array(1.0), "no": ramp[:0]}
    for number, array in enumerate([*arrays.values(), *others.values(), np.zeros(2, "i4,f4"), np.array(["a"])]):
        np.save(out := io.BytesIO(), array)
        yield f"{number}.npy", out.getvalue()
        yield f"{number}.pb", numpy_helper.from_array(np.resize(ramp, array.shape).astype("f4")).SerializeToString()
    for save in [np.savez, np.savez_compressed]:
        save(out := io.BytesIO(), big=others["big"], fortran=others["fortran"])
        yield f"{save.__name__}.npz", out.getvalue()
    yield "all.safetensors", safetensors.numpy.save(arrays, {"purpose": "a seed"})
    yield "one.safetensors", safetensors.numpy.save({"x": arrays["f4"]})
    for case in cases[::10] + [case for case in cases if "sequence" in case.name or "optional" in case.name]:
        for file in case.glob("test_data_set_0/input_0.pb"):
            yield f"{case.name}.pb", file.read_bytes()


def gguf_files(ferrule: Path) -> Seeds:
    """A model of each architecture, with the shapes of the tests'."""
    fixture = Path(__file__).parents[2] / "api" / "tests" / "transformers-logits.json"
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({text: token for token, text in enumerate([*alphabet, "th"])}, [("t", "h")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    rng = np.random.default_rng(0)
    for name, case in json.loads(fixture.read_text()).items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            weights = {key: rng.uniform(-0.2, 0.2, shape).astype("f4") for key, shape in case["shapes"].items()}
            safetensors.numpy.save_file(weights, folder / "model.safetensors")
            tokenizer.save(str(folder / "tokenizer.json"))
            (folder / "config.json").write_text(json.dumps(case["config"]))
            (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
            command = [str(ferrule), "quantize", scratch, "--to=Q4_0", f"--output={folder / 'model.gguf'}"]
            if subprocess.run(command, capture_output=True, check=False).returncode == 0:
                yield name, (folder / "model.gguf").read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ferrule", type=Path, required=True, metavar="PROGRAM", help="what compiles the modules")
    parser.add_argument("dir", type=Path, metavar="DIR", help="folder to write into")
    parser.add_argument("folders", type=Path, nargs="+", metavar="FOLDER", help="folder of test cases")
    args = parser.parse_args()

    # An expanded node test is a long chain of operators that have tests of their own.
    found = (model.parent for folder in args.folders for model in sorted(folder.glob("*/model.onnx")))
    models = {case: with_inputs(case) for case in found if "_expanded" not in case.name}
    cases = [case for case, content in models.items() if len(content) <= MAX_BYTES]
    some = [case for number, case in enumerate(cases) if not case.name.startswith("test_") or number % 4 == 0]
    targets: dict[str, Seeds] = {
        "onnx": ((case.name, models[case]) for case in cases),
        "module": modules(some, args.ferrule, args.dir),
        "gguf": gguf_files(args.ferrule),
        "tensors": tensor_files(cases),
        "cache": iter([("slab", b"128 KiB"), ("rows", b"256 KiB by 6 rows"), ("whole", bytes(46))]),
        "cluster": iter([("nodes", CLUSTER.encode())]),
    }
    for target, seeds in targets.items():
        (args.dir / target).mkdir(parents=True, exist_ok=True)
        small = [(name, content) for name, content in seeds if len(content) <= MAX_BYTES or target == "gguf"]
        for name, content in small:
            (args.dir / target / name).write_bytes(content)
        print(f"wrote {len(small)} seeds for {target}")


if __name__ == "__main__":
    main()
