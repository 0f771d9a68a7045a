#!/usr/bin/env python3
"""Compare ten AdamW steps of the example `train_steps` with eager PyTorch's: losses, time and memory.

    training.py PROGRAM [--device D] [--threads N] [--dir DIR] [TASK...]

Each engine runs in a process of its own. PyTorch's memory is its peak less what Python and its libraries took before
the model was made. MiniLM has its trained weights if the hub can be reached, and else seeded ones.
Needs requirements-export.txt.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

UPSCALER = Path(__file__).parents[2] / "assets/upscaler.onnx"
STEPS = 10
TOLERANCE = 1e-3
# At 1e-4, ResNet memorises its batch within three steps, and PyTorch's own losses in f32 and f64 differ by 5e-4.
RATES = {"upscaler": 1e-4, "minilm": 1e-4, "resnet18": 1e-5}
Batch = dict[str, torch.Tensor]


class Upscaler(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        stored = [numpy_helper.to_array(tensor) for tensor in onnx.load(UPSCALER).graph.initializer]
        self.weights = nn.ParameterList(torch.tensor(array) for array in stored if array.ndim)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        *layers, copies = self.weights
        x = image
        for index in range(0, len(layers), 2):
            x = functional.conv2d(x.relu() if index else x, layers[index], layers[index + 1], padding=1)
        return functional.pixel_shuffle((x + functional.conv2d(image, copies)).clamp(0, 1), 3)


class Classifier(nn.Module):
    """MiniLM, the mean of its tokens and a linear head."""

    def __init__(self) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
        self.encoder = BertModel(config, add_pooling_layer=False)
        self.head = nn.Linear(384, 4)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(words)[0].mean(1))


def residual() -> nn.Module:
    """Batch norms in training, strides and pools."""
    import torchvision

    return torchvision.models.resnet18(num_classes=4)


MODELS = {"upscaler": Upscaler, "minilm": Classifier, "resnet18": residual}


def draw_batch(task: str) -> Batch:
    if task == "upscaler":
        target = functional.interpolate(torch.rand(8, 3, 48, 48), scale_factor=2, mode="bilinear")
        return {"image": functional.avg_pool2d(target, 3), "target": target}
    if task == "minilm":
        return {"words": torch.randint(1000, 30000, (16, 64)), "labels": torch.randint(4, (16,))}
    return {"x": torch.randn(8, 3, 96, 96), "labels": torch.randint(4, (8,))}


def prepare(task: str, folder: Path) -> Path:
    """Writes the batch and the weights, and gives the ONNX file."""
    torch.manual_seed(0)
    model = MODELS[task]().eval()
    batch = draw_batch(task)
    if task == "minilm":
        try:
            trained = model.encoder.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
            model.encoder.load_state_dict(trained.state_dict())
        except OSError:
            print("minilm has seeded weights", file=sys.stderr)
    # The exporter would merge tensors that are equal.
    for tensor in [*model.parameters(), *model.buffers()]:
        if task != "upscaler" and tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor.data += 0.01 * torch.rand_like(tensor)
    save_file(batch, folder / "batch.safetensors")
    save_file(model.state_dict(), folder / "weights.safetensors")
    if task == "upscaler":
        return UPSCALER
    name, example = next(iter(batch.items()))
    path = folder / "model.onnx"
    # Folding would merge each batch norm into its convolution.
    options: dict[str, Any] = {"dynamo": False, "do_constant_folding": task == "minilm", "opset_version": 17}
    torch.onnx.export(model, (example,), path, input_names=[name], dynamic_axes={name: {0: "rows"}}, **options)
    return path


def memory(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def peer(task: str, folder: Path, device: str, threads: int) -> dict[str, Any]:
    torch.set_num_threads(threads)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    with torch.device("meta"):
        torch.optim.AdamW(MODELS[task]().parameters())
    base = memory("VmRSS")
    model = MODELS[task]()
    batch = load_file(folder / "batch.safetensors")
    model.load_state_dict(load_file(folder / "weights.safetensors"))
    # MiniLM is exported without its dropout.
    model.to(device).train(task != "minilm")
    optimiser = torch.optim.AdamW(model.parameters(), RATES[task])
    losses = []
    times = []
    truth = batch.pop("target" if "target" in batch else "labels")
    criterion = functional.mse_loss if truth.is_floating_point() else functional.cross_entropy
    for _ in range(STEPS):
        started = time.perf_counter()
        optimiser.zero_grad()
        loss = criterion(model(*(tensor.to(device) for tensor in batch.values())), truth.to(device))
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        times.append((time.perf_counter() - started) * 1e3)
    return {"losses": losses, "median_ms": statistics.median(times), "peak_memory_bytes": memory("VmHWM") - base}


def compare(task: str, args: argparse.Namespace) -> bool:
    folder = args.dir / task
    folder.mkdir(parents=True, exist_ok=True)
    model = prepare(task, folder)
    flags = ["--device", args.device, "--threads", str(args.threads)]
    commands = (
        [args.program, model, folder / "batch.safetensors", "--steps", str(STEPS), "--rate", str(RATES[task]), *flags],
        [sys.executable, __file__, "--peer", args.program, task, "--dir", args.dir, *flags],
    )
    ours, theirs = (json.loads(subprocess.check_output(command)) for command in commands)
    error = max(abs(own / other - 1) for own, other in zip(ours["losses"], theirs["losses"], strict=True))
    speed = theirs["median_ms"] / ours["median_ms"]
    print(
        f"{task}: losses from {ours['losses'][0]:.4g} to {ours['losses'][-1]:.4g}, off by {error:.1e}; "
        f"{ours['median_ms']:.2f} ms against {theirs['median_ms']:.2f} ({speed:.2f}x); "
        f"{ours['peak_memory_bytes'] >> 20} MiB against {theirs['peak_memory_bytes'] >> 20}",
        flush=True,
    )
    return bool(error <= TOLERANCE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--dir", type=Path, default=Path("target/training"))
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        device = "cuda" if args.device.startswith("vulkan") and torch.cuda.is_available() else "cpu"
        print(json.dumps(peer(args.tasks[0], args.dir / args.tasks[0], device, args.threads)))
    else:
        results = [compare(task, args) for task in args.tasks or MODELS]
        sys.exit(not all(results))


if __name__ == "__main__":
    main()
