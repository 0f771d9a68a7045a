"""Embeddings, and generation by optimum and by hand."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from .harness import Result, fixture, job, open_session, work
from .samples import MINILM, SMOLLM, TEXTS, WHISPER
from .speech import speech


@job(is_light=True, private_module="onnxruntime.capi")
def fastembed() -> Result:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import snapshot_download

    folder = snapshot_download(MINILM, allow_patterns=["*.json", "onnx/model.onnx"])
    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), 384, "onnx/model.onnx")
    model = TextEmbedding(MINILM, cache_dir=str(work() / "fastembed"), specific_model_path=folder, threads=1)
    return {"vectors": np.array(list(model.embed(TEXTS, batch_size=8)))}


@job(private_module="onnxruntime.transformers")
def sentence_transformers() -> Result:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM, backend="onnx", device="cpu", model_kwargs={"file_name": "onnx/model.onnx"})
    return {"vectors": model.encode(TEXTS, batch_size=8)}


@job(private_module="onnxruntime.transformers")
def optimum_features() -> Result:
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    model = ORTModelForFeatureExtraction.from_pretrained(MINILM, subfolder="onnx", file_name="model.onnx")
    batch = AutoTokenizer.from_pretrained(MINILM)(TEXTS[:16], padding=True, return_tensors="pt")
    return {"hidden": model(**batch).last_hidden_state.numpy()}


@fixture
def smollm_by_optimum(folder: Path) -> None:
    from optimum.exporters.onnx import main_export

    main_export(SMOLLM, folder, task="text-generation-with-past", do_validation=False)


@fixture
def whisper_by_optimum(folder: Path) -> None:
    from optimum.exporters.onnx import main_export

    main_export(WHISPER, folder, task="automatic-speech-recognition-with-past", do_validation=False)


@fixture
def smollm_by_genai(folder: Path) -> None:
    from huggingface_hub import snapshot_download

    source = snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    options = ["-i", source, "-o", str(folder), "-p", "int4", "-e", "cpu", "-c", str(folder / "cache")]
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    subprocess.run([*builder, *options, "--extra_options", "hf_token=false"], check=True)


def chat_prompt() -> tuple[Any, Any]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    return tokenizer, prompt


def generate(io_binding: bool) -> Result:
    from optimum.onnxruntime import ORTModelForCausalLM

    model = ORTModelForCausalLM.from_pretrained(smollm_by_optimum(), use_io_binding=io_binding)
    tokenizer, prompt = chat_prompt()
    return {"text": tokenizer.decode(model.generate(**prompt, max_new_tokens=48, do_sample=False)[0, -48:])}


@job(private_module="onnxruntime.transformers")
def optimum_generate() -> Result:
    return generate(io_binding=False)


@job(private_module="onnxruntime.transformers")
def optimum_generate_bound() -> Result:
    return generate(io_binding=True)


def transcribe(io_binding: bool) -> Result:
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    folder, audio = whisper_by_optimum(), speech()
    model = ORTModelForSpeechSeq2Seq.from_pretrained(folder, use_merged=True, use_io_binding=io_binding)
    processor = AutoProcessor.from_pretrained(folder)
    features = processor(audio, sampling_rate=16000, return_tensors="pt").input_features
    return {"text": processor.batch_decode(model.generate(features, language="en"), skip_special_tokens=True)}


@job(private_module="onnxruntime.transformers")
def optimum_whisper() -> Result:
    return transcribe(io_binding=False)


@job(private_module="onnxruntime.transformers")
def optimum_whisper_bound() -> Result:
    return transcribe(io_binding=True)


@job()
def genai_model() -> Result:
    """The builder's int4 model, in a loop by hand: onnxruntime-genai's own loop links ONNX Runtime's C library."""
    session = open_session(smollm_by_genai() / "model.onnx")
    tokenizer, prompt = chat_prompt()
    tokens: list[int] = prompt["input_ids"][0].tolist()
    names = [output.name for output in session.get_outputs()]
    feed = {port.name: np.zeros((1, 3, 0, 64), np.float32) for port in session.get_inputs() if "past" in port.name}
    fresh = list(tokens)
    for _ in range(48):
        step = {"input_ids": np.array([fresh]), "attention_mask": np.ones((1, len(tokens)), np.int64)}
        outputs = dict(zip(names, session.run(None, {**feed, **step}), strict=True))
        fresh = [int(outputs.pop("logits")[0, -1].argmax())]
        tokens += fresh
        feed = {name.replace("present", "past_key_values"): value for name, value in outputs.items()}
    print(tokenizer.decode(tokens))
    return {"first words": tokenizer.decode(tokens[-48:-40])}  # Later ones depend on how activations are rounded.
