#!/usr/bin/env python3
"""What transformers computes for a small model of each architecture, as a fixture for the tests.

    architectures.py api/tests/transformers-logits.json

Each case has its `config.json`, the shapes of its checkpoint's tensors, and the first logits after some of `TOKENS`.
The weights follow from their names by `seeded`, which the tests have too. Needs requirements-export.txt.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

TOKENS = [position * 37 % 256 for position in range(1, 81)]
POSITIONS = [0, 9, 40, 79]
LOGITS = 12

COMMON: dict[str, Any] = {
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 64}
HYBRID = {
    "head_dim": 32,
    "num_hidden_layers": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}


def rope(kind: str, **settings: float) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
        | {"tie_word_embeddings": True},
    ),
    "llama-linear": ("llama", rope("linear", factor=4.0)),
    "mistral": ("mistral", {"sliding_window": 24, "head_dim": 32}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "qwen2": ("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=64)),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}),
    "qwen2-moe": ("qwen2_moe", SHARED),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3-next": ("qwen3_next", HYBRID | SHARED),
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID | SHARED),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16},
    ),
    "gpt-oss": ("gpt_oss", {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16}),
}


def seeded(name: str, shape: list[int]) -> torch.Tensor:
    """Uniform around 0, or around 1 for a norm, from a hash of each element's place."""
    state = np.arange(np.prod(shape), dtype=np.uint32) + np.uint32(zlib.adler32(name.encode()) * 40503 % 2**32)
    for _ in range(2):
        state = (state ^ (state >> 15)) * np.uint32(0x2C1B3C6D)
    values = ((state >> 24).astype(np.float32) - 128) / 512 + ("norm" in name)
    return torch.from_numpy(values.reshape(shape))


def write_checkpoint(folder: Path, model_type: str, settings: dict[str, Any]) -> dict[str, list[int]]:
    """Gives the shapes of the tensors."""
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **(COMMON | settings))).save_pretrained(folder)
    file = folder / "model.safetensors"
    shapes = {name: list(tensor.shape) for name, tensor in load_file(file).items()}
    save_file({name: seeded(name, shape) for name, shape in shapes.items()}, file, {"format": "pt"})
    return shapes


def all_logits(folder: Path, tokens: list[int]) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        logits: torch.Tensor = model(torch.tensor([tokens])).logits[0]
    return logits


def case(model_type: str, settings: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shapes = write_checkpoint(folder, model_type, settings)
        logits = all_logits(folder, TOKENS)[POSITIONS, :LOGITS].flatten().tolist()
        config = json.loads((folder / "config.json").read_text())
    return {"config": config, "shapes": shapes, "logits": [round(logit, 5) for logit in logits]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    lines = [f"{json.dumps(name)}: {json.dumps(case(*own), separators=(',', ':'))}" for name, own in CASES.items()]
    parser.parse_args().output.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
