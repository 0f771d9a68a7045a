#!/usr/bin/env python3
"""Compare ten AdamW steps of the example `train_steps` with eager PyTorch's: losses, time and memory.

    training.py PROGRAM [--device D] [--threads N] [--mixed-precision] [--dir DIR] [TASK...]

Each engine runs in a process of its own. PyTorch's memory is its peak less what Python and its libraries took before
the model was made. MiniLM has its trained weights if the hub can be reached, and else seeded ones. `lora` is a Llama
of the sizes of SmolLM2-135M with seeded bf16 weights. In mixed precision, PyTorch uses autocast to f16 and a
gradient scaler.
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
# A GPU raises its clock only after a while, so it takes more steps. The first losses are compared.
GPU_STEPS = 150
TOLERANCE = 1e-3
MIXED_TOLERANCE = 5e-2
# At 1e-4, ResNet memorises its batch within three steps, and PyTorch's own losses in f32 and f64 differ by 5e-4.
RATES = {"upscaler": 1e-4, "minilm": 1e-4, "resnet18": 1e-5, "lstm": 1e-3, "lora": 1e-4}
LLAMA: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e5,
    "tie_word_embeddings": True,
}
LORA_RANK = 8
LORA_ALPHA = 16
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


class Recurrent(nn.Module):
    """An LSTM, and a linear head on the mean of its outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(64, 256, batch_first=True)
        self.head = nn.Linear(256, 4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x)[0].mean(1))


class Adapted(nn.Module):
    """A frozen linear layer with a low-rank adapter."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = layer.weight
        self.lora_A = nn.Linear(layer.in_features, LORA_RANK, bias=False)
        self.lora_B = nn.Linear(LORA_RANK, layer.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, self.weight) + self.lora_B(self.lora_A(x)) * (LORA_ALPHA / LORA_RANK)


class Llama(nn.Module):
    """A Llama with adapters on its queries and values."""

    def __init__(self) -> None:
        from transformers import LlamaConfig, LlamaModel

        super().__init__()
        self.model = LlamaModel(LlamaConfig(**LLAMA)).requires_grad_(False)
        for layer in self.model.layers:
            layer.self_attn.q_proj = Adapted(layer.self_attn.q_proj)
            layer.self_attn.v_proj = Adapted(layer.self_attn.v_proj)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return functional.linear(self.model(tokens, use_cache=False)[0], self.model.embed_tokens.weight)


MODELS = {"upscaler": Upscaler, "minilm": Classifier, "resnet18": residual, "lstm": Recurrent, "lora": Llama}


def draw_batch(task: str) -> Batch:
    if task == "upscaler":
        target = functional.interpolate(torch.rand(8, 3, 48, 48), scale_factor=2, mode="bilinear")
        return {"image": functional.avg_pool2d(target, 3), "target": target}
    if task == "minilm":
        return {"words": torch.randint(1000, 30000, (16, 64)), "labels": torch.randint(4, (16,))}
    if task == "lstm":
        return {"x": torch.randn(16, 512, 64), "labels": torch.randint(4, (16,))}
    if task == "lora":
        return {name: torch.randint(LLAMA["vocab_size"], (2, 128)) for name in ("tokens", "labels")}
    return {"x": torch.randn(8, 3, 96, 96), "labels": torch.randint(4, (8,))}


def prepare(task: str, folder: Path) -> Path:
    """Writes the batch and the weights, and gives the model for ferrule."""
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
        if task not in ("upscaler", "lora") and tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor.data += 0.01 * torch.rand_like(tensor)
    save_file(batch, folder / "batch.safetensors")
    if task == "lora":
        # As in a real checkpoint. Both engines compute in f32.
        for tensor in model.parameters():
            tensor.data = tensor.data if tensor.requires_grad else tensor.data.bfloat16()
    save_file(model.state_dict(), folder / "model.safetensors")
    if task == "upscaler":
        return UPSCALER
    if task == "lora":
        (folder / "config.json").write_text(json.dumps(LLAMA))
        return folder
    name, example = next(iter(batch.items()))
    path = folder / "model.onnx"
    # Folding would merge each batch norm into its convolution.
    options: dict[str, Any] = {"dynamo": False, "do_constant_folding": task != "resnet18", "opset_version": 17}
    torch.onnx.export(model, (example,), path, input_names=[name], dynamic_axes={name: {0: "rows"}}, **options)
    return path


def memory(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def criterion(output: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    if truth.is_floating_point():
        return functional.mse_loss(output, truth)
    return functional.cross_entropy(output.flatten(0, -2), truth.flatten())


def peer(task: str, folder: Path, device: str, threads: int, is_mixed: bool) -> dict[str, Any]:
    torch.set_num_threads(threads)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    with torch.device("meta"):
        torch.optim.AdamW(MODELS[task]().parameters())
    base = memory("VmRSS")
    model = MODELS[task]()
    batch = load_file(folder / "batch.safetensors")
    model.load_state_dict(load_file(folder / "model.safetensors"))
    # Loading held the weights twice, which is no part of training.
    Path("/proc/self/clear_refs").write_text("5")
    # MiniLM is exported without its dropout.
    model.to(device).train(task != "minilm")
    optimiser = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], RATES[task])
    scaler = torch.amp.GradScaler(device, enabled=is_mixed)
    losses = []
    times = []
    truth = batch.pop("target" if "target" in batch else "labels")
    for _ in range(STEPS if device == "cpu" else GPU_STEPS):
        started = time.perf_counter()
        optimiser.zero_grad()
        with torch.autocast(device, torch.float16, enabled=is_mixed):
            output = model(*(tensor.to(device) for tensor in batch.values()))
            loss = criterion(output, truth.to(device))
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        losses.append(loss.item())
        times.append((time.perf_counter() - started) * 1e3)
    return {"losses": losses, "median_ms": statistics.median(times), "peak_memory_bytes": memory("VmHWM") - base}


def compare(task: str, args: argparse.Namespace) -> bool:
    folder = args.dir / task
    folder.mkdir(parents=True, exist_ok=True)
    model = prepare(task, folder)
    flags = ["--device", args.device, "--threads", str(args.threads), *["--mixed-precision"] * args.mixed_precision]
    steps = GPU_STEPS if args.device.startswith("vulkan") and torch.cuda.is_available() else STEPS
    commands = (
        [args.program, model, folder / "batch.safetensors", "--steps", str(steps), "--rate", str(RATES[task]), *flags],
        [sys.executable, __file__, "--peer", args.program, task, "--dir", args.dir, *flags],
    )
    ours, theirs = (json.loads(subprocess.check_output(command)) for command in commands)
    error = max(
        abs(own / other - 1) for own, other in zip(ours["losses"][:STEPS], theirs["losses"][:STEPS], strict=True)
    )
    speed = theirs["median_ms"] / ours["median_ms"]
    print(
        f"{task}: losses from {ours['losses'][0]:.4g} to {ours['losses'][STEPS - 1]:.4g}, off by {error:.1e}; "
        f"{ours['median_ms']:.2f} ms against {theirs['median_ms']:.2f} ({speed:.2f}x); "
        f"{ours['peak_memory_bytes'] >> 20} MiB against {theirs['peak_memory_bytes'] >> 20}",
        flush=True,
    )
    return bool(error <= (MIXED_TOLERANCE if args.mixed_precision else TOLERANCE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--mixed-precision", action="store_true")
    parser.add_argument("--dir", type=Path, default=Path("target/training"))
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        device = "cuda" if args.device.startswith("vulkan") and torch.cuda.is_available() else "cpu"
        print(json.dumps(peer(args.tasks[0], args.dir / args.tasks[0], device, args.threads, args.mixed_precision)))
    else:
        results = [compare(task, args) for task in args.tasks or MODELS]
        sys.exit(not all(results))


if __name__ == "__main__":
    main()
