"""Networks of many kinds, with seeded weights. Each takes one tensor and gives one."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Workload:
    network: Callable[[], nn.Module]
    shape: tuple[int, ...]
    has_tokens: bool = False

    def build(self, device: str) -> tuple[nn.Module, torch.Tensor]:
        """The network, ready for inference, and its input."""
        torch.manual_seed(0)
        with torch.device(device):
            net = self.network().eval()
            x = torch.randint(1000, 30000, self.shape) if self.has_tokens else torch.rand(self.shape)
        calibrate(net.to(device), x)
        return net, x


def calibrate(net: nn.Module, x: torch.Tensor) -> None:
    """Gives batch norms real statistics, without which seeded activations vanish or explode."""
    norms = [module for module in net.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train()
        norm.momentum = 1.0
        norm.weight.fill_(0.5)
    if norms:
        net(torch.cat([x[:1], 1 - x[:1], x[:1] ** 2]))
    net.eval()


class FirstResult(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x)[0]


class DiffusionUNet(nn.Module):
    """Stable Diffusion's U-Net with one layer to a block. Its text and its step are made from the input."""

    def __init__(self) -> None:
        from diffusers import UNet2DConditionModel

        super().__init__()
        channels = (320, 640, 960, 960)
        self.net = UNet2DConditionModel(cross_attention_dim=768, layers_per_block=1, block_out_channels=channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        text = x.repeat(1, 4, 1, 1).flatten(1)[:, : 77 * 768].unflatten(1, (77, 768))
        return self.net(x, x[:, 0, 0, 0] * 10, text)[0]


def super_resolution() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 64, 5, padding=2), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(),
        nn.Conv2d(64, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 9, 3, padding=1), nn.PixelShuffle(3),
    )  # fmt: skip


def from_timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name)


def from_torchvision(name: str) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name)


def from_transformers(name: str, **settings: Any) -> nn.Module:
    import transformers

    model = getattr(transformers, name)
    return model(model.config_class(**settings))


def encoder(name: str, **settings: Any) -> nn.Module:
    return FirstResult(from_transformers(name, **settings))


def minilm() -> nn.Module:
    return encoder("BertModel", hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)


def yolo() -> nn.Module:
    os.environ["YOLO_OFFLINE"] = "1"
    from ultralytics.nn.tasks import DetectionModel

    with torch.device("cpu"):
        return FirstResult(DetectionModel("yolo11n.yaml", verbose=False))


def vae_decoder() -> nn.Module:
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks).decoder


def long_bert() -> nn.Module:
    return encoder("BertModel", max_position_embeddings=4096, num_hidden_layers=4)


def lstm() -> nn.Module:
    return FirstResult(nn.LSTM(256, 256, 2, bidirectional=True))


PICTURE = (3, 224, 224)
WORKLOADS = {
    "superres-224": Workload(super_resolution, (1, 1, 224, 224)),
    "superres-720": Workload(super_resolution, (1, 1, 720, 720)),
    "resnet50-b1": Workload(partial(from_torchvision, "resnet50"), (1, *PICTURE)),
    "resnet50-b32": Workload(partial(from_torchvision, "resnet50"), (32, *PICTURE)),
    "resnext50-b8": Workload(partial(from_timm, "resnext50_32x4d"), (8, *PICTURE)),
    "densenet121-b1": Workload(partial(from_timm, "densenet121"), (1, *PICTURE)),
    "efficientnet-b0-b8": Workload(partial(from_timm, "efficientnet_b0"), (8, *PICTURE)),
    "convnext-t-b8": Workload(partial(from_timm, "convnext_tiny"), (8, *PICTURE)),
    "yolo11n": Workload(yolo, (1, 3, 640, 640)),
    "r3d-18": Workload(partial(from_torchvision, "r3d_18"), (1, 3, 16, 112, 112)),
    "vit-base-b1": Workload(partial(encoder, "ViTForImageClassification", num_labels=1000), (1, *PICTURE)),
    "vit-large-b8": Workload(partial(from_timm, "vit_large_patch14_clip_224"), (8, *PICTURE)),
    "swin-t-b8": Workload(partial(from_timm, "swin_tiny_patch4_window7_224"), (8, *PICTURE)),
    "segformer-b0": Workload(partial(encoder, "SegformerForSemanticSegmentation"), (1, 3, 512, 512)),
    "vae-decoder": Workload(vae_decoder, (1, 4, 64, 64)),
    "diffusion-unet": Workload(DiffusionUNet, (2, 4, 64, 64)),
    "minilm-b1": Workload(minilm, (1, 128), has_tokens=True),
    "minilm-b32": Workload(minilm, (32, 128), has_tokens=True),
    "bert-base-b16": Workload(partial(encoder, "BertModel"), (16, 384), has_tokens=True),
    "bert-4096": Workload(long_bert, (1, 4096), has_tokens=True),
    "wav2vec2-10s": Workload(partial(encoder, "Wav2Vec2Model"), (1, 160000)),
    "hifigan": Workload(partial(from_transformers, "SpeechT5HifiGan", initializer_range=0.03), (1, 400, 80)),
    "lstm-500": Workload(lstm, (500, 1, 256)),
}
