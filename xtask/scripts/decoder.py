#!/usr/bin/env python3
"""A real decoder with a KV cache, and what ONNX Runtime generates with it.

It writes SmolLM2-135M-Instruct (Apache-2.0) as an ONNX graph from its safetensors, without PyTorch:

    DIR/model.onnx, tokenizer.json, config.json    what the example `generate` takes as --model DIR
    DIR/test_data_set_N                            prefill, then decode steps, for `ferrule check --state`
    DIR/prompt.txt, answer.txt                     a question, and ONNX Runtime's greedy answer

Only the first data set holds the KV cache as an input, so the later ones pass only if the cache is carried over.
"""

from __future__ import annotations

import argparse
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors import deserialize
from tokenizers import Tokenizer

from zoolib.built import Net
from zoolib.feeds import SMOLLM
from zoolib.layout import RTOL, Feed, Model, session, write_values
from zoolib.models import download

PROMPT = "What is the capital of France?"
# ferrule and ONNX Runtime run the same graph, so only a sensible answer shows that the graph is SmolLM2.
EXPECTED_WORD = "Paris"
MAX_TOKENS = 16
# The data sets: the prefill and three decode steps. A software Vulkan driver takes seconds for each.
CHECKED_STEPS = 4
# The tolerance of the zoo's other decoders.
ATOL = 1e-3


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def read_weights(path: Path) -> dict[str, np.ndarray]:
    """The bfloat16 tensors of a safetensors file, as float32."""
    bfloat16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
    tensors = deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
    return {
        name: np.frombuffer(tensor["data"], bfloat16).reshape(tensor["shape"]).astype(np.float32)
        for name, tensor in tensors
    }


class Llama(Net):
    """The Llama architecture in standard operators: RMSNorm, RoPE, grouped-query attention and SwiGLU."""

    def __init__(self, config: dict[str, Any], saved: dict[str, np.ndarray]) -> None:
        super().__init__()
        self.config = config
        self.saved = saved
        self.heads = config["num_attention_heads"]
        self.kv_heads = config["num_key_value_heads"]
        self.head_size = config["hidden_size"] // self.heads

    def linear(self, name: str, x: str) -> str:
        return self.add("MatMul", name, x, np.ascontiguousarray(self.saved[f"{name}.weight"].T))

    def rms_norm(self, name: str, x: str) -> str:
        return self.add("RMSNormalization", name, x, self.saved[f"{name}.weight"], epsilon=self.config["rms_norm_eps"])

    def split_heads(self, name: str, x: str, heads: int) -> str:
        """Project x, and give it the axes (batch, heads, sequence, head size)."""
        projected = self.add("Reshape", f"{name}.split", self.linear(name, x), ints(0, 0, heads, self.head_size))
        return self.add("Transpose", f"{name}.heads", projected, perm=[0, 2, 1, 3])

    def rope_tables(self) -> None:
        """Add the values `cos` and `sin`, with the axes (batch, sequence, half a head)."""
        exponents = np.arange(0, self.head_size, 2) / self.head_size
        frequencies = (float(self.config["rope_theta"]) ** -exponents).astype(np.float32)
        positions = self.add("Cast", "positions", "position_ids", to=TensorProto.FLOAT)
        angles = self.add("Mul", "angles", self.add("Unsqueeze", "positions.column", positions, ints(2)), frequencies)
        self.add("Cos", "cos", angles)
        self.add("Sin", "sin", angles)

    def causal_mask(self) -> None:
        """Add the value `mask`, which lets a query see the unmasked keys up to its own position."""
        counts = self.add("CumSum", "keys.count", "attention_mask", np.array(1, np.int64))
        keys = self.add("Unsqueeze", "keys.position", self.add("Sub", "keys.index", counts, ints(1)), ints(1, 2))
        queries = self.add("Unsqueeze", "queries.position", "position_ids", ints(1, 3))
        kept = self.add("Cast", "keys.kept", "attention_mask", to=TensorProto.BOOL)
        kept = self.add("Unsqueeze", "keys.kept.row", kept, ints(1, 2))
        self.add("And", "mask", self.add("LessOrEqual", "causal", keys, queries), kept)

    def attention(self, layer: int, x: str) -> str:
        name = f"model.layers.{layer}.self_attn"
        q = self.split_heads(f"{name}.q_proj", x, self.heads)
        k = self.split_heads(f"{name}.k_proj", x, self.kv_heads)
        v = self.split_heads(f"{name}.v_proj", x, self.kv_heads)
        q = self.add("RotaryEmbedding", f"{name}.q_rope", q, "cos", "sin")
        k = self.add("RotaryEmbedding", f"{name}.k_rope", k, "cos", "sin")
        k = self.add("Concat", f"present.{layer}.key", f"past_key_values.{layer}.key", k, axis=2)
        v = self.add("Concat", f"present.{layer}.value", f"past_key_values.{layer}.value", v, axis=2)
        y = self.add("Transpose", f"{name}.tokens", self.add("Attention", name, q, k, v, "mask"), perm=[0, 2, 1, 3])
        y = self.add("Reshape", f"{name}.merged", y, ints(0, 0, self.config["hidden_size"]))
        return self.linear(f"{name}.o_proj", y)

    def mlp(self, name: str, x: str) -> str:
        gate = self.linear(f"{name}.gate_proj", x)
        gate = self.add("Mul", f"{name}.silu", gate, self.add("Sigmoid", f"{name}.sigmoid", gate))
        gated = self.add("Mul", f"{name}.gated", gate, self.linear(f"{name}.up_proj", x))
        return self.linear(f"{name}.down_proj", gated)

    def build(self) -> onnx.ModelProto:
        """The model, with the inputs and outputs of a Hugging Face export."""
        embeddings = self.saved["model.embed_tokens.weight"]
        layers = range(self.config["num_hidden_layers"])
        self.rope_tables()
        self.causal_mask()
        x = self.add("Gather", "embedded", embeddings, "input_ids")
        for layer in layers:
            name = f"model.layers.{layer}"
            attended = self.attention(layer, self.rms_norm(f"{name}.input_layernorm", x))
            x = self.add("Add", f"{name}.attended", x, attended)
            transformed = self.mlp(f"{name}.mlp", self.rms_norm(f"{name}.post_attention_layernorm", x))
            x = self.add("Add", name, x, transformed)
        # The output layer shares the embeddings' weights.
        self.add("MatMul", "logits", self.rms_norm("model.norm", x), np.ascontiguousarray(embeddings.T))

        info = helper.make_tensor_value_info
        inputs = [
            info("input_ids", TensorProto.INT64, ["batch", "sequence"]),
            info("attention_mask", TensorProto.INT64, ["batch", "total"]),
            info("position_ids", TensorProto.INT64, ["batch", "sequence"]),
        ]
        outputs = [info("logits", TensorProto.FLOAT, ["batch", "sequence", len(embeddings)])]
        for slot in [f"{layer}.{kind}" for layer in layers for kind in ("key", "value")]:
            past = ["batch", self.kv_heads, "past", self.head_size]
            present = ["batch", self.kv_heads, "total", self.head_size]
            inputs.append(info(f"past_key_values.{slot}", TensorProto.FLOAT, past))
            outputs.append(info(f"present.{slot}", TensorProto.FLOAT, present))
        graph = helper.make_graph(self.nodes, "llama", inputs, outputs, self.weights)
        return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 23)])


def write_model(folder: Path) -> None:
    for name in "config.json", "tokenizer.json", "model.safetensors":
        download(SMOLLM, name, folder / name)
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    onnx.save(Llama(config, read_weights(folder / "model.safetensors")).build(), folder / "model.onnx")
    (folder / "model.safetensors").unlink()


def write_data_set(folder: Path, inputs: Feed, logits: np.ndarray) -> None:
    write_values(folder, "input", [numpy_helper.from_array(value, name) for name, value in inputs.items()])
    write_values(folder, "output", [numpy_helper.from_array(logits, "logits")])


def generate(folder: Path) -> str:
    """Answer the prompt greedily with ONNX Runtime, and write the first steps as data sets."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference = session(folder / "model.onnx")
    pasts = [i for i in reference.get_inputs() if i.name.startswith("past")]
    cache = {i.name: np.zeros((1, i.shape[1], 0, i.shape[3]), np.float32) for i in pasts}
    tokens = tokenizer.encode(f"<|im_start|>user\n{PROMPT}<|im_end|>\n<|im_start|>assistant\n").ids
    length = 0
    answer = []
    for step in range(MAX_TOKENS):
        inputs = {
            "input_ids": ints(*tokens)[None],
            "attention_mask": np.ones((1, length + len(tokens)), np.int64),
            "position_ids": np.arange(length, length + len(tokens), dtype=np.int64)[None],
        }
        logits, *presents = reference.run(None, inputs | cache)
        if step < CHECKED_STEPS:
            write_data_set(folder / f"test_data_set_{step}", inputs | cache if step == 0 else inputs, logits)
        cache = dict(zip(cache, presents, strict=True))
        length += len(tokens)
        tokens = [int(logits[0, -1].argmax())]
        if tokens == [config["eos_token_id"]]:
            break
        answer += tokens
    return str(tokenizer.decode(answer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dir", type=Path, metavar="DIR", help="a new folder, which appears only once it is complete")
    folder = parser.parse_args().dir
    scratch = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    write_model(scratch)
    answer = generate(scratch)
    if EXPECTED_WORD not in answer:
        sys.exit(f"the graph is not {SMOLLM}: ONNX Runtime answers {PROMPT!r} with {answer!r}")
    (scratch / "prompt.txt").write_text(PROMPT, encoding="utf-8")
    (scratch / "answer.txt").write_text(answer, encoding="utf-8")
    (scratch / "data.json").write_text(json.dumps({"rtol": RTOL, "atol": ATOL, "l2": Model.l2}))
    print(scratch.rename(folder))


if __name__ == "__main__":
    main()
