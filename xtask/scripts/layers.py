#!/usr/bin/env python3
"""What PyTorch and transformers compute for each layer of `nn`, forwards and backwards, as a fixture for the tests.

    layers.py api/tests/pytorch-layers.safetensors

For each CASE, the file has the weights `CASE.NAME`, the input `CASE.x`, the result `output.CASE`, and
`gradient.CASE.NAME` for the sum of that result times `seed.CASE`. Needs requirements-export.txt.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils import rnn
from transformers import LlamaConfig, Qwen3Config
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen

Call = Callable[[Any, Tensor], Tensor]
LENGTHS = [40, 17]
SIZES: dict[str, Any] = {
    "hidden_size": 8,
    "intermediate_size": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "rope_theta": 100.0,
    "attn_implementation": "eager",
}


def plain(layer: nn.Module, x: Tensor) -> Tensor:
    result: Tensor = layer(x)
    return result


def decoder_attention(window: int) -> Call:
    def call(layer: Any, x: Tensor) -> Tensor:
        positions = torch.arange(x.shape[1])
        distance = positions[:, None] - positions
        mask = torch.where((distance >= 0) & (distance < window), 0.0, -torch.inf)[None, None]
        result: Tensor = layer(x, llama.LlamaRotaryEmbedding(LlamaConfig(**SIZES))(x, positions[None]), mask)[0]
        return result

    return call


def padded_attention(layer: Any, x: Tensor) -> Tensor:
    """The first two positions attend to all, of which the second sequence has three."""
    is_padding = torch.arange(5) >= torch.tensor([[5], [3]])
    result: Tensor = layer(x[:, :2], x, x, key_padding_mask=is_padding)[0]
    return result


def joined(outputs: Tensor, states: Tensor | tuple[Tensor, ...]) -> Tensor:
    return torch.cat([part.flatten() for part in (outputs, *(states if isinstance(states, tuple) else [states]))])


def recurrent(layer: Any, x: Tensor) -> Tensor:
    return joined(*layer(x))


def packed(layer: Any, x: Tensor) -> Tensor:
    outputs, states = layer(rnn.pack_padded_sequence(x, LENGTHS, batch_first=True))
    return joined(rnn.pad_packed_sequence(outputs, batch_first=True)[0], states)


def from_a_state(layer: Any, x: Tensor) -> Tensor:
    return joined(*layer(x, x[None, :, 0]))


def adapted(layer: Any, x: Tensor) -> Tensor:
    result: Tensor = layer(x) + layer.lora_B(layer.lora_A(x)) * (3 / 2)
    return result


def with_adapter() -> nn.Module:
    layer = nn.Linear(4, 5).requires_grad_(False)
    layer.add_module("lora_A", nn.Linear(4, 2, bias=False))
    layer.add_module("lora_B", nn.Linear(2, 5, bias=False))
    return layer


def cases() -> dict[str, tuple[nn.Module, tuple[int, ...], Call]]:
    return {
        "linear": (nn.Linear(4, 5), (2, 3, 4), plain),
        "lora": (with_adapter(), (3, 4), adapted),
        "embedding": (nn.Embedding(6, 4), (2, 2, 4), lambda layer, x: layer(torch.tensor([[5, 0], [5, 2]])) * x),
        "conv1d": (nn.Conv1d(4, 6, 3, dilation=2, groups=2, bias=False), (2, 4, 9), plain),
        "conv2d": (nn.Conv2d(3, 4, (3, 2), stride=2, padding=(1, 0)), (2, 3, 6, 7), plain),
        "conv3d": (nn.Conv3d(2, 2, 2), (1, 2, 3, 3, 4), plain),
        "conv_transpose": (nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), (1, 4, 3, 3), plain),
        "layer_norm": (nn.LayerNorm(6), (3, 6), plain),
        "rms_norm": (nn.RMSNorm(6, 1e-5), (3, 6), plain),
        "group_norm": (nn.GroupNorm(2, 6), (2, 6, 3), plain),
        "batch_norm": (nn.BatchNorm2d(3), (4, 3, 2, 2), plain),
        "frozen_batch_norm": (nn.BatchNorm1d(3).requires_grad_(False).eval(), (4, 3), plain),
        "gated_mlp": (llama.LlamaMLP(LlamaConfig(**SIZES)), (2, 3, 8), plain),
        "causal_attention": (llama.LlamaAttention(LlamaConfig(**SIZES), 0), (2, 5, 8), decoder_attention(5)),
        "window_attention": (qwen.Qwen3Attention(Qwen3Config(**SIZES), 0), (1, 7, 8), decoder_attention(3)),
        "cross_attention": (nn.MultiheadAttention(8, 2, batch_first=True), (2, 5, 8), padded_attention),
        "lstm": (nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), (2, 40, 3), packed),
        "projected_lstm": (nn.LSTM(3, 4, batch_first=True, proj_size=2, bias=False), (2, 5, 3), recurrent),
        "gru": (nn.GRU(3, 3, batch_first=True), (2, 40, 3), from_a_state),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    torch.manual_seed(0)
    tensors = {}
    for case, (layer, shape, call) in cases().items():
        # Ones and zeros would hide a weight that is not used.
        for name, weight in layer.state_dict().items():
            if weight.is_floating_point():
                tensors[f"{case}.{name}"] = weight.add_(0.3 * torch.rand_like(weight)).clone()
        x = torch.randn(shape, requires_grad=True)
        output = call(layer, x)
        seed = torch.randn_like(output)
        output.backward(seed)
        tensors |= {f"{case}.x": x, f"output.{case}": output, f"seed.{case}": seed}
        for name, weight in [("x", x), *layer.named_parameters()]:
            if weight.grad is not None:
                tensors[f"gradient.{case}.{name}"] = weight.grad
        for name, statistic in layer.named_buffers():
            if name.startswith("running"):
                tensors[f"next.{case}.{name}"] = statistic
    save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, parser.parse_args().output)


if __name__ == "__main__":
    main()
