"""Speech synthesis, and voice activity detection."""

from __future__ import annotations

import subprocess
import tarfile
from pathlib import Path
from typing import Any

import numpy as np

from .harness import Array, Result, download, fixture, job
from .samples import PAGE, SENTENCE


def piper_voice() -> Any:
    from piper import PiperVoice

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return PiperVoice.load(download("rhasspy/piper-voices", name), download("rhasspy/piper-voices", f"{name}.json"))


def say(voice: Any, text: str, noise: float | None) -> Array:
    from piper import SynthesisConfig

    chunks = voice.synthesize(text, SynthesisConfig(noise_scale=noise, noise_w_scale=noise))
    return np.concatenate([chunk.audio_float_array for chunk in chunks])


@fixture
def recording(folder: Path) -> None:
    from scipy.signal import resample_poly

    voice, pause = piper_voice(), np.zeros(22050 * 3, np.float32)
    parts = [pause, say(voice, SENTENCE, 0.0), pause, say(voice, PAGE[3], 0.0), pause]
    np.save(folder / "speech.npy", resample_poly(np.concatenate(parts), 320, 441).astype(np.float32))


def speech() -> Array:
    """Two sentences between pauses, at 16 kHz."""
    return np.asarray(np.load(recording() / "speech.npy"))


@job(1e-3)
def piper() -> Result:
    return {"audio": say(piper_voice(), SENTENCE, 0.0)}


@job()
def piper_twice() -> Result:
    voice = piper_voice()
    return {"two takes are the same": np.array_equal(say(voice, SENTENCE, None), say(voice, SENTENCE, None))}


@fixture
def kokoro_voices(folder: Path) -> None:
    """A real voice, from the makers' npm package. With a made-up one the model is unstable on any engine."""
    subprocess.run(["npm", "pack", "--silent", "--no-update-notifier", "kokoro-js@1.2.1"], cwd=folder, check=True)
    with tarfile.open(folder / "kokoro-js-1.2.1.tgz") as archive:
        voice = archive.extractfile("package/voices/af_heart.bin")
        assert voice is not None
        np.savez(folder / "voices.npz", af_heart=np.frombuffer(voice.read(), np.float32).reshape(-1, 1, 256))


def kokoro_says(file: str) -> Array:
    """Waveforms cannot be compared, as the model magnifies rounding errors in the phase. Their loudness can."""
    from kokoro_onnx import Kokoro

    model = Kokoro(download("onnx-community/Kokoro-82M-v1.0-ONNX", file), str(kokoro_voices() / "voices.npz"))
    return np.asarray(model.create(SENTENCE, "af_heart", trim=False)[0]).ravel()


@job(0.1)  # ONNX Runtime's own envelope moves by 0.004 when the voice changes in its last bit.
def kokoro() -> Result:
    audio = kokoro_says("onnx/model.onnx")
    return {"envelope": audio[: len(audio) // 2400 * 2400].reshape(-1, 2400).std(axis=1)}


@job(0.1)
def kokoro_int8() -> Result:
    audio = kokoro_says("onnx/model_quantized.onnx")
    return {"loudness": audio.std(keepdims=True), "seconds": np.array([len(audio) / 24000])}


@job()
def silero_vad() -> Result:
    import torch
    from silero_vad import VADIterator, load_silero_vad

    chunks = torch.from_numpy(speech()).split(512)[:-1]
    model = load_silero_vad(onnx=True)
    stream = VADIterator(model)
    events = [event for chunk in chunks if (event := stream(chunk))]
    model.reset_states()
    wide = [model(chunk, 16000).item() for chunk in chunks]
    narrow = [model(chunk[::2], 8000).item() for chunk in chunks]
    return {"events": events, "16 kHz": np.array(wide), "8 kHz": np.array(narrow)}


@job()
def faster_whisper_vad() -> Result:
    from faster_whisper.vad import get_speech_timestamps

    audio = speech()
    return {"speech": [get_speech_timestamps(np.tile(audio, times)) for times in (1, 2, 20)]}
