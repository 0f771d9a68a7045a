"""Text from a language model, as an iterator."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._settings import Settings, locate
from .errors import InputError


class Generation(Iterator[str]):
    """The pieces of one text, as they are drawn. Dropping it, or `close`, cancels the rest.

    Attributes:
        tokens: The new tokens so far.
        finish: Once the text has ended, why: "end", "stop" or "length".
    """

    def __init__(self, request: _native.Generation) -> None:
        self._request: _native.Generation | None = request
        self.tokens: list[int] = []
        self.finish: str | None = None

    def __next__(self) -> str:
        while self._request is not None and (piece := self._request.next_piece()) is not None:
            token, text, self.finish = piece
            if token is not None:
                self.tokens.append(token)
            if text:
                return text
        raise StopIteration

    def close(self) -> None:
        """Cancels the rest of the text."""
        self._request = None


class LanguageModel:
    """A language model on a device. All its unfinished texts are drawn in one batch, from any number of threads.

    Args:
        model: A GGUF file, a checkpoint's folder, an ONNX decoder, or "hf:OWNER/REPO[@REVISION][/FILE]".
        device, threads, precision, memory_budget: As for `InferenceSession`.
        cache: The type of the KV cache. The default is "f16" for a GGUF file, and else "f32".
        context: The most tokens in a sequence. The default, and the limit, is the model's own.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        threads: int | None = None,
        precision: Literal["auto", "f32", "f16", "bf16"] = "auto",
        cache: Literal["f32", "f16", "bf16", "i8"] | None = None,
        context: int | None = None,
        memory_budget: int | None = None,
    ) -> None:
        if context is not None and context <= 0:
            raise InputError(f"context must be a positive count, not {context}")
        settings = Settings(
            locate(model), device=device, threads=threads, precision=precision, memory_budget=memory_budget
        )
        self._model = _native.LanguageModel(settings, cache, context)

    @property
    def context(self) -> int:
        """The most tokens in a sequence. One that needs more raises `InputError`."""
        return self._model.context

    def encode(self, text: str) -> list[int]:
        """The tokens of a text, with any that the model expects before each."""
        return self._model.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of some tokens, without the special ones."""
        return self._model.decode(tokens)

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """The logits of the token after each of `tokens`, as `[tokens, vocabulary]`."""
        return self._model.logits(tokens)

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, str]] | Sequence[int],
        *,
        raw: bool = False,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        schema: Mapping[str, Any] | str | None = None,
    ) -> Generation:
        """Starts an answer.

        Args:
            prompt: What the user says, or a conversation of `{"role": ..., "content": ...}`, or tokens to continue.
            raw: Continues a text as it is, without the chat template. A model that has none always does.
            max_tokens: The most new tokens. The default is until the model ends.
            temperature: What the logits are divided by. 0 takes the likeliest token.
            top_k: Draws only among so many of the likeliest tokens.
            top_p: Draws only among the likeliest tokens whose probabilities add up to this.
            min_p: Draws only among the tokens with at least this share of the highest probability.
            repetition_penalty: Above 1, tokens of the prompt and the answer are less likely to come again.
            presence_penalty: Subtracted from the logit of each token of the answer.
            frequency_penalty: Likewise, for each time that it is there.
            seed: Makes the draws the same in every run.
            stop: The text ends before the first of these.
            schema: A JSON schema that the text must be an instance of.
        """
        arguments = {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "repetition_penalty": repetition_penalty,
            "presence_penalty": presence_penalty,
            "frequency_penalty": frequency_penalty,
            "seed": seed,
            "stop": [stop] if isinstance(stop, str) else list(stop),
            "schema": json.dumps(schema) if isinstance(schema, Mapping) else schema,
        }
        return Generation(self._model.submit(self._tokens_of(prompt, raw), arguments))

    def _tokens_of(self, prompt: str | Sequence[Any], raw: bool) -> list[int]:
        if isinstance(prompt, str):
            if raw or not self._model.has_chat_template():
                return self.encode(prompt)
            return self._model.encode_chat([("user", prompt)])
        items: list[Any] = list(prompt)
        if not any(isinstance(item, Mapping) for item in items):
            return items
        if not all(isinstance(item, Mapping) and "role" in item and "content" in item for item in items):
            raise InputError('each message needs a "role" and a "content"')
        return self._model.encode_chat([(message["role"], message["content"]) for message in items])
