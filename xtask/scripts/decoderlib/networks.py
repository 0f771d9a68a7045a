"""The networks' sizes, and their GGUF files."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

CONTEXT = 8192
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Network:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head: int
    hidden: int
    vocabulary: int
    experts: int = 0
    chosen_experts: int = 0

    def products(self) -> dict[str, Shape]:
        """The shape of each of a layer's weights, by its name in GGUF."""
        w, q, kv, h = self.width, self.heads * self.head, self.kv_heads * self.head, self.hidden
        attention: dict[str, Shape] = {"attn_q": (q, w), "attn_k": (kv, w), "attn_v": (kv, w), "attn_output": (w, q)}
        mlp: dict[str, Shape] = {"ffn_gate": (h, w), "ffn_up": (h, w), "ffn_down": (w, h)}
        if self.experts:
            mlp = {f"{name}_exps": (self.experts, *shape) for name, shape in mlp.items()}
        return attention | mlp

    def tensors(self, file_type: str) -> dict[str, tuple[str, Shape]]:
        """The type and shape of each tensor. Q4_K_M is llama.cpp's mix."""
        usual = file_type.removesuffix("_M")
        better = "Q6_K" if file_type.endswith("_M") else usual
        table = (self.vocabulary, self.width)
        tensors: dict[str, tuple[str, Shape]] = {"token_embd": (usual, table), "output": (better, table)}
        tensors["output_norm"] = "F32", (self.width,)
        for layer in range(self.layers):
            first = self.layers // 8
            is_sensitive = layer < first or layer >= 7 * self.layers // 8 or (layer - first) % 3 == 2
            for name, shape in self.products().items():
                needs_more = is_sensitive and name.startswith(("attn_v", "ffn_down"))
                tensors[f"blk.{layer}.{name}"] = better if needs_more else usual, shape
            floats: dict[str, Shape] = {"attn_norm": (self.width,), "ffn_norm": (self.width,)}
            if self.experts:
                floats |= {"attn_q_norm": (self.head,), "attn_k_norm": (self.head,)}
                floats["ffn_gate_inp"] = (self.experts, self.width)
            tensors |= {f"blk.{layer}.{name}": ("F32", shape) for name, shape in floats.items()}
        return tensors

    def bytes_a_step(self, file_type: str) -> float:
        """Of the weights that one token reads."""
        total = 0.0
        for name, (kind, shape) in self.tensors(file_type).items():
            share = self.chosen_experts / self.experts if name.endswith("_exps") else name != "token_embd"
            total += share * stored_bytes(kind, shape)
        return total


NETWORKS = {
    "1b": Network(16, 2048, 32, 8, 64, 8192, 128256),
    "8b": Network(32, 4096, 32, 8, 128, 14336, 128256),
    "70b": Network(80, 8192, 64, 8, 128, 28672, 128256),
    "30b-moe": Network(48, 2048, 32, 4, 128, 768, 151936, experts=128, chosen_experts=8),
}


def stored_bytes(kind: str, shape: Shape) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return int(np.prod(shape) // weights * size)


def random_bytes(rng: np.random.Generator, *shape: int) -> NDArray[np.uint8]:
    count = int(np.prod(shape))
    return np.asarray(rng.bit_generator.random_raw(count // 8 + 1)).view(np.uint8)[:count].reshape(shape)


def scales(rng: np.random.Generator, count: int, size: float) -> NDArray[np.float16]:
    return np.asarray(rng.choice(np.array([-size, size], np.float16), (count, 1)))


@functools.cache
def random_blocks(kind: str, shape: Shape) -> NDArray[np.uint8]:
    """Weights around 0, with which a product keeps the size of its input."""
    rng = np.random.default_rng(0)
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    blocks = random_bytes(rng, stored_bytes(kind, shape) // size, size)
    unit = shape[-1] ** -0.5
    if kind == "Q4_0":
        blocks[:, :2] = scales(rng, len(blocks), 0.1 * unit).view(np.uint8)
    elif kind == "Q4_K":
        blocks[:, :4] = (scales(rng, len(blocks), 0.004 * unit) * np.array([1, 7.5], np.float16)).view(np.uint8)
    else:
        blocks[:, 192:208] &= 3
        blocks[:, 208:] = scales(rng, len(blocks), 0.02 * unit).view(np.uint8)
    return blocks


def tensor_data(rng: np.random.Generator, kind: str, shape: Shape) -> NDArray[Any]:
    if kind != "F32":
        # Layers differ in one code, which is quick to write and leaves an engine nothing to share.
        blocks = random_blocks(kind, shape)
        blocks[rng.integers(len(blocks)), 17] ^= 1
        return blocks
    return (rng.uniform(0.9, 1.1, shape) if len(shape) == 1 else rng.normal(0, 0.02, shape)).astype(np.float32)


def write_gguf(path: Path, net: Network, file_type: str, is_hollow: bool = False) -> None:
    """A hollow file is sparse: its weights are zeros, which take no room on most file systems."""
    out = gguf.GGUFWriter(path, "qwen3moe" if net.experts else "llama")
    out.add_context_length(CONTEXT)
    out.add_embedding_length(net.width)
    out.add_block_count(net.layers)
    out.add_feed_forward_length(net.hidden)
    out.add_head_count(net.heads)
    out.add_head_count_kv(net.kv_heads)
    out.add_key_length(net.head)
    out.add_value_length(net.head)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_rope_dimension_count(net.head)
    out.add_vocab_size(net.vocabulary)
    out.add_tokenizer_model("none")
    if net.experts:
        out.add_expert_count(net.experts)
        out.add_expert_used_count(net.chosen_experts)
        out.add_expert_feed_forward_length(net.hidden)
    tensors = net.tensors(file_type)
    for name, (kind, shape) in tensors.items():
        stored = gguf.GGMLQuantizationType[kind]
        out.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), stored_bytes(kind, shape), stored)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    if is_hollow:
        out.close()
        padded = sum(stored_bytes(kind, shape) + gguf.GGUF_DEFAULT_ALIGNMENT for kind, shape in tensors.values())
        os.truncate(path, path.stat().st_size + padded)
        return
    rng = np.random.default_rng(0)
    for kind, shape in tensors.values():
        out.write_tensor_data(tensor_data(rng, kind, shape))
    out.close()
    random_blocks.cache_clear()
