"""Timing llama.cpp through its C interface."""

from __future__ import annotations

import ctypes
import os
import statistics
import sys
import time
from pathlib import Path

from .networks import CONTEXT

PROMPT = 512
STEPS = 64
SEQUENCES = 16
# Seconds, in which a GPU raises its clock.
WARM_UP = 1.0


class Parameters(ctypes.Structure):
    """Room for either of llama.cpp's structs of settings.

    A context's begins with its length and its batch. A model's has two pointers, and then the layers on the GPU.
    """

    _fields_ = (("words", ctypes.c_uint32 * 256),)


class Batch(ctypes.Structure):
    _fields_ = (
        ("count", ctypes.c_int32),
        *((name, ctypes.POINTER(ctypes.c_int32)) for name in ("token", "embedding", "position", "sequences")),
        ("sequence", ctypes.POINTER(ctypes.POINTER(ctypes.c_int32))),
        ("logits", ctypes.POINTER(ctypes.c_int8)),
    )


def time_llama(
    libraries: Path, file: Path, threads: int, depth: int, gpu_layers: int | None = None
) -> dict[str, float]:
    """With only some `gpu_layers`, it times only decoding."""
    ggml = ctypes.CDLL(str(next(libraries.glob("libggml.*so*"))), ctypes.RTLD_GLOBAL)
    llama = ctypes.CDLL(str(next(libraries.glob("libllama.*so*"))))
    ggml.ggml_backend_load_all_from_path(bytes(libraries))
    llama.llama_model_default_params.restype = llama.llama_context_default_params.restype = Parameters
    llama.llama_batch_init.restype = Batch
    for function in llama.llama_model_load_from_file, llama.llama_init_from_model, llama.llama_get_memory:
        function.restype = ctypes.c_void_p
    start = time.perf_counter()
    placement = llama.llama_model_default_params()
    if gpu_layers is not None:
        placement.words[4] = gpu_layers
    model = ctypes.c_void_p(llama.llama_model_load_from_file(bytes(file), placement))
    batch = llama.llama_batch_init(PROMPT, 0, 1)

    def context(sequences: int) -> ctypes.c_void_p:
        settings = llama.llama_context_default_params()
        settings.words[0], settings.words[3] = CONTEXT, sequences
        made = ctypes.c_void_p(llama.llama_init_from_model(model, settings))
        llama.llama_set_n_threads(made, threads, threads)
        return made

    def step(on: ctypes.c_void_p, at: int, tokens: int, sequences: int = 1) -> float:
        if at == 0:
            llama.llama_memory_clear(ctypes.c_void_p(llama.llama_get_memory(on)), False)
        batch.count = tokens * sequences
        for i in range(batch.count):
            batch.token[i], batch.position[i], batch.sequences[i] = (at + i) * 7919 % 40000, at + i % tokens, 1
            batch.sequence[i][0], batch.logits[i] = i // tokens, i % tokens == tokens - 1
        began = time.perf_counter()
        if llama.llama_decode(on, batch):
            sys.exit("llama_decode failed")
        llama.llama_synchronize(on)
        return time.perf_counter() - began

    def decode(on: ctypes.c_void_p, start: int, sequences: int = 1) -> float:
        return sequences / statistics.median(step(on, start + i, 1, sequences) for i in range(STEPS))

    passes = 1 if os.environ.get("VK_DRIVER_FILES") == os.devnull else 3
    one = context(1)
    step(one, 0, 1)
    row = {"first token, s": time.perf_counter() - start}
    while time.perf_counter() < start + row["first token, s"] + WARM_UP:
        step(one, 0, 1)
    row["decode"] = decode(one, 0)
    if gpu_layers is not None:
        return row
    row["prompt"] = PROMPT / statistics.median([step(one, 0, PROMPT) for _ in range(4 * passes)][-3:])
    for at in range(PROMPT, depth, PROMPT):
        step(one, at, PROMPT)
    row["deep"] = decode(one, depth)
    many = context(SEQUENCES)
    return row | {"16 at once": max(decode(many, 0, SEQUENCES) for _ in range(passes))}
