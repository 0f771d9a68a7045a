"""Models that are exported from PyTorch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from .feeds import (
    BERT,
    WHISPER,
    mel_feeds,
    photos,
    scene_feeds,
    sentence_feeds,
)
from .layout import Feed

Axes = Mapping[str, Mapping[int, str]]  # tensor name -> {axis: name of the dynamic dimension}


def export(
    path: Path,
    net: Any,
    example: Feed,
    outputs: Sequence[str],
    axes: Axes,
    forward: Callable[..., Any] | None = None,
    dynamo: bool = False,
    opset: int = 17,
) -> None:
    """Export `forward(*example)`, by default `net` itself, with the TorchScript or the dynamo exporter."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def forward(self, *args: torch.Tensor) -> Any:
            return (forward or self.net)(*args)

    options: dict[str, Any] = {"dynamic_axes": axes}
    if dynamo:
        shapes = tuple(dict(axes.get(name, {})) for name in example)
        options = {"dynamic_shapes": (shapes,), "external_data": False, "verbose": False}
    args = tuple(torch.from_numpy(value) for value in example.values())
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Wrapper().eval(), args, str(path), input_names=list(example), output_names=list(outputs),
            dynamo=dynamo, opset_version=opset, **options,
        )  # fmt: skip


def pretrained(kind: str, repo: str, **options: Any) -> Any:
    import transformers

    options = {"dtype": "float32", "attn_implementation": "eager"} | options
    return getattr(transformers, kind).from_pretrained(repo, **options).eval()


def untrained(make: Callable[[], Any], batch: np.ndarray) -> Any:
    """A network with seeded random weights. Its batch norms are fitted to `batch`, so that
    activations keep a trained network's scale instead of vanishing."""
    import torch

    torch.manual_seed(0)
    net = make().train()
    for layer in net.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            torch.nn.init.uniform_(layer.weight, 0.5, 1.0)
            torch.nn.init.normal_(layer.bias, 0.5, 0.2)
    with torch.no_grad():
        net(torch.from_numpy(batch))
    return net.eval()


def export_classifier(path: Path, net: Any, **options: Any) -> None:
    axes = {"input": {0: "batch"}, "logits": {0: "batch"}}
    export(path, net, {"input": photos("chelsea coffee")}, ["logits"], axes, **options)


def mobilenetv2(path: Path) -> None:
    import timm

    batch = photos("chelsea coffee astronaut rocket")
    export_classifier(path, untrained(partial(timm.create_model, "mobilenetv2_100"), batch))


def detector(name: str, outputs: Sequence[str], path: Path) -> None:
    """One of torchvision's two-stage detectors. Its random scores are spread out, so that rounding decides no ranks."""
    import torch
    import torchvision

    torch.manual_seed(0)
    make = getattr(torchvision.models.detection, name)
    net = make(weights=None, weights_backbone=None, min_size=480, max_size=640, box_detections_per_img=20).eval()
    net.backbone = untrained(lambda: net.backbone, photos("coffee astronaut", 480, 640))
    torch.nn.init.normal_(net.rpn.head.cls_logits.weight, 0, 0.1)
    torch.nn.init.normal_(net.roi_heads.box_predictor.cls_score.weight, 0, 0.1)

    def forward(image: Any) -> Any:
        found = net([image])[0]
        return tuple(found[output] for output in outputs)

    export(path, net, scene_feeds()[0], outputs, {output: {0: "detections"} for output in outputs}, forward)


def vit(path: Path) -> None:
    net = pretrained("ViTForImageClassification", "google/vit-base-patch16-224", attn_implementation="sdpa")
    export_classifier(path, net, forward=lambda x: net(x).logits, dynamo=True, opset=20)


def bert(path: Path) -> None:
    net = pretrained("BertModel", BERT)

    def forward(ids: Any, mask: Any, types: Any) -> Any:
        return net(input_ids=ids, attention_mask=mask, token_type_ids=types).to_tuple()[:2]

    example = sentence_feeds(repo=BERT)[1]
    axes = {name: {0: "batch", 1: "sequence"} for name in (*example, "last_hidden_state")}
    export(path, net, example, ["last_hidden_state", "pooler_output"], axes | {"pooler_output": {0: "batch"}}, forward)


def decoder(repo: str, path: Path) -> None:
    import torch
    from transformers import DynamicCache

    net = pretrained("AutoModelForCausalLM", repo)
    config = net.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    slots = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]

    def forward(ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
        keys = torch.arange(mask.shape[1])
        visible = (keys <= keys[past[0].shape[2] :, None]) & mask[:, None, None, :].bool()
        bias = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
        kv = DynamicCache(zip(past[::2], past[1::2], strict=True))
        for layer, key, value in zip(kv.layers, past[::2], past[1::2], strict=True):
            layer.keys = key
            layer.values = value  # the inputs themselves, not the constructor's copies
        logits = net(ids, attention_mask=bias, position_ids=positions, past_key_values=kv, use_cache=True).logits
        return logits, *(t for layer in kv.layers for t in (layer.keys, layer.values))

    past = np.zeros((2, heads, 5, config.hidden_size // config.num_attention_heads), np.float32)
    ones = partial(np.ones, dtype=np.int64)
    example = {"input_ids": ones((2, 3)), "attention_mask": ones((2, 8)), "position_ids": ones((2, 3))}
    example |= {f"past_key_values.{slot}": past.copy() for slot in slots}
    axes = {name: {0: "batch", 1: "sequence"} for name in ("input_ids", "position_ids", "logits")}
    axes["attention_mask"] = {0: "batch", 1: "total"}
    axes |= {f"past_key_values.{slot}": {0: "batch", 2: "past"} for slot in slots}
    axes |= {f"present.{slot}": {0: "batch", 2: "total"} for slot in slots}
    export(path, net, example, ["logits", *(f"present.{slot}" for slot in slots)], axes, forward)


@cache
def whisper() -> Any:
    return pretrained("WhisperForConditionalGeneration", WHISPER)


def whisper_encoder(path: Path) -> None:
    net = whisper().model.encoder
    axes = {"input_features": {0: "batch"}, "last_hidden_state": {0: "batch"}}
    export(path, net, mel_feeds()[0], ["last_hidden_state"], axes, lambda mel: net(mel)[0])


def whisper_decoder(path: Path) -> None:
    import torch

    net = whisper()

    def forward(ids: Any, heard: Any) -> Any:
        steps = torch.arange(ids.shape[1])  # the library's own causal mask cannot be traced
        bias = torch.where(steps <= steps[:, None], 0.0, torch.finfo(torch.float32).min)[None, None]
        return net.proj_out(net.model.decoder(ids, bias, encoder_hidden_states=heard, use_cache=False)[0])

    example: Feed = {"input_ids": np.ones((2, 3), np.int64), "encoder_hidden_states": np.zeros((2, 1500, 384), "f4")}
    axes = {name: {0: "batch", 1: "sequence"} for name in ("input_ids", "logits")}
    export(path, net, example, ["logits"], axes | {"encoder_hidden_states": {0: "batch"}}, forward)
