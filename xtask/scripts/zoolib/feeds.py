"""The models' inputs: photographs, prose and speech."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

from .layout import Feed, session

PROSE = (
    "The lighthouse stood at the end of a narrow spit of land, and for ninety years its keepers "
    "climbed the same two hundred steps every evening to light the lamp. They wrote the weather in a "
    "ledger, counted the passing ships, and mended whatever the salt had eaten during the winter. When "
    "the light was finally automated, the last keeper packed his books, locked the door, and rowed "
    "across the bay to the village where he had been born. Visitors still ask him what he misses most. "
    "He tells them that it is not the view or the silence, but the feeling that somebody far out at sea "
    "was looking for him in the dark. On clear nights he walks down to the harbour, sits on the wall, "
    "and counts the seconds between the flashes, just to be sure that the machine is keeping good time."
)
# "The quick brown fox jumps over the lazy dog." and "Hello world, this is a test."
PHONEMES = ("ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ.", "həlˈoʊ wˈɜːld, ðɪs ɪz ɐ tˈɛst.")
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

BERT = "google-bert/bert-base-uncased"
GPT2 = "openai-community/gpt2"
MINILM = "Xenova/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"
PIPER = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def photos(names: str, height: int = 224, width: int = 224, norm: tuple[Any, Any] = IMAGENET) -> np.ndarray:
    """scikit-image's sample photographs as an NCHW batch, normalised by (mean, deviation)."""
    from skimage import color, data, transform

    images = [getattr(data, name)() for name in names.split()]
    batch = np.stack([transform.resize(i if i.ndim == 3 else color.gray2rgb(i), (height, width)) for i in images])
    return np.ascontiguousarray(((batch - norm[0]) / norm[1]).transpose(0, 3, 1, 2), np.float32)


def image_feeds(_: Path, norm: tuple[Any, Any] = IMAGENET) -> list[Feed]:
    return [{"input": photos(names, norm=norm)} for names in ("chelsea", "coffee astronaut")]


def luma(names: str, side: int) -> Feed:
    weights = np.array([0.299, 0.587, 0.114], np.float32).reshape(3, 1, 1)
    return {"input": (photos(names, side, side, (0, 1)) * weights).sum(1, keepdims=True)}


def luma_feeds(_: Path) -> list[Feed]:
    return [luma("chelsea", 224), luma("coffee astronaut", 224)]


def large_luma_feeds(_: Path) -> list[Feed]:
    return [luma("astronaut", side) for side in (360, 480, 720)]


def page_feeds(_: Path) -> list[Feed]:
    return [{"x": photos("page", 320, 640, (0.5, 0.5))}, {"x": photos("page text", 192, 384, (0.5, 0.5))}]


def volume_feeds(_: Path) -> list[Feed]:
    rng = np.random.default_rng(0)
    return [{"input": rng.standard_normal(shape, np.float32)} for shape in [(1, 1, 64, 64, 64), (2, 1, 16, 40, 24)]]


def scene_feeds(_: Path | None = None) -> list[Feed]:
    return [{"image": photos(name, 480, 640, (0, 1))[0]} for name in ("coffee", "astronaut")]


def tokens(repo: str, texts: Sequence[str], limit: int) -> Feed:
    """Token ids and attention mask, cut to `limit` and padded to the longest text."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    tokenizer.enable_truncation(limit)
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(list(texts))
    return {
        "input_ids": np.array([row.ids for row in rows], np.int64),
        "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
    }


def sentence_feeds(_: Path | None = None, repo: str = MINILM) -> list[Feed]:
    """Data set 0 is 128 tokens; data set 1 is a padded batch of three sentences."""
    batches = tokens(repo, [PROSE], 128), tokens(repo, PROSE.split(". ")[:3], 128)
    return [batch | {"token_type_ids": np.zeros_like(batch["input_ids"])} for batch in batches]


def llm_feeds(repo: str, path: Path) -> list[Feed]:
    """Data set 0 decodes one token after 127 cached ones; data set 1 prefills 64 with an empty cache."""
    ids = tokens(repo, [PROSE], 128)["input_ids"]
    model = session(path)
    caches = [i for i in model.get_inputs() if i.name.startswith("past")]
    empty = [np.zeros((1, i.shape[1], 0, i.shape[3]), np.float32) for i in caches]

    def step(start: int, end: int, past: Sequence[np.ndarray]) -> Feed:
        return {
            "input_ids": ids[:, start:end],
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(start, end, dtype=np.int64)[None],
        } | {i.name: value for i, value in zip(caches, past, strict=True)}

    return [step(127, 128, model.run(None, step(0, 127, empty))[1:]), step(0, 64, empty)]


def piper_feeds(_: Path | None = None) -> list[Feed]:
    config = Path(hf_hub_download(PIPER[0], PIPER[1] + ".json")).read_text(encoding="utf-8")
    table = json.loads(config)["phoneme_id_map"]
    rows = [[table[symbol][0] for symbol in "_".join(f"^{text}$")] for text in PHONEMES]
    scales = np.array([0, 1, 0], np.float32)  # noise, length, duration noise: no noise, so deterministic
    return [
        {"input": np.array([row], np.int64), "input_lengths": np.array([len(row)], np.int64), "scales": scales}
        for row in rows
    ]


@cache
def speech() -> list[np.ndarray]:
    """The two PHONEMES sentences spoken by the Piper voice, at 16 kHz."""
    from scipy.signal import resample_poly

    voice = session(hf_hub_download(*PIPER))
    clips = [voice.run(None, feed)[0].ravel() for feed in piper_feeds()]
    return [resample_poly(clip, 16000, 22050).astype(np.float32) for clip in clips]


def mel_feeds(_: Path | None = None) -> list[Feed]:
    from transformers import WhisperFeatureExtractor

    extract = WhisperFeatureExtractor.from_pretrained(WHISPER)
    mel = extract(speech(), sampling_rate=16000, return_tensors="np")["input_features"]
    return [{"input_features": mel[:1]}, {"input_features": mel}]


def transcript_feeds(_: Path) -> list[Feed]:
    import torch
    from tokenizers import Tokenizer

    from .exports import whisper

    prompt = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    tokenizer = Tokenizer.from_file(hf_hub_download(WHISPER, "tokenizer.json"))
    ids = tokenizer.encode(prompt + " The quick brown fox jumps over the lazy", add_special_tokens=False).ids
    with torch.no_grad():
        heard = whisper().model.encoder(torch.from_numpy(mel_feeds()[1]["input_features"]))[0].numpy()
    return [
        {"input_ids": np.array([ids], np.int64), "encoder_hidden_states": heard[:1]},
        {"input_ids": np.array([ids[:4]] * 2, np.int64), "encoder_hidden_states": heard},
    ]
