"""From a session's options, providers and keywords to its settings."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import _native, compat, environment, ep_devices
from ._settings import Edits, Settings
from .errors import ModelError, UnsupportedError

_EXTERNAL_FOLDER = "session.model_external_initializers_file_folder_path"
_ORT_FORMAT = "the ORT format is ONNX Runtime's own: use the model's .onnx file, or a .ferrule module"


def from_options(model: bytes | Path | str, options: compat.SessionOptions) -> Settings:
    """The settings that follow from the options alone."""
    _check_supported(model, options)
    edits = options._edits
    if folder := options._entries.get(_EXTERNAL_FOLDER):
        edits = replace(edits, external_folder=Path(folder).absolute())
    threads = options.intra_op_num_threads if options.use_per_session_threads else environment.global_threads()
    return Settings(
        model,
        threads=threads or None,
        strict=options._entries.get("session.disable_cpu_ep_fallback") == "1",
        seed=compat.default_seed(),
        edits=None if edits == Edits() else edits,
    )


def _check_supported(model: bytes | Path | str, options: compat.SessionOptions) -> None:
    entries = options._entries
    is_ort = model[4:8] == b"ORTM" if isinstance(model, bytes) else os.fspath(model).endswith(".ort")
    if entries.get("session.load_model_format", "ORT" if is_ort else "ONNX") == "ORT":
        raise UnsupportedError(_ORT_FORMAT)
    if entries.get("ep.context_enable") == "1":
        raise UnsupportedError("ferrule writes no EPContext model: give optimized_model_filepath a .ferrule name")
    if not (saved := os.fspath(options.optimized_model_filepath)):
        return
    if entries.get("session.save_model_format", "ORT" if saved.endswith(".ort") else "ONNX") == "ORT":
        raise UnsupportedError(_ORT_FORMAT)
    if entries.get("session.optimized_model_external_initializers_file_name"):
        raise UnsupportedError("a model is saved with its weights inside: for over 2 GiB, give it a .ferrule name")


def with_model_config(options: compat.SessionOptions, settings: Settings) -> compat.SessionOptions:
    """The options with those that the model's property "ort_config" gives."""
    _, properties = _native.read_metadata(settings)
    try:
        stated = json.loads(properties.get("ort_config", "{}")).get("session_options", {})
        options.intra_op_num_threads = int(stated.get("intra_op_num_threads", options.intra_op_num_threads))
        options.enable_profiling = bool(stated.get("enable_profiling", options.enable_profiling))
    except (AttributeError, TypeError, ValueError) as error:
        raise ModelError(f"the model's ort_config is not valid: {error}") from None
    return options


def provider(
    settings: Settings,
    options: compat.SessionOptions,
    providers: Sequence[compat.Provider] | None,
    provider_options: Sequence[Mapping[str, Any]] | None,
) -> tuple[str, dict[str, str]]:
    """The provider that a session uses, with its options. Those of `options` count only if it is given none."""
    if providers:
        return compat.first_available(compat.with_options(providers, provider_options))
    if options._providers:
        return compat.first_available(compat.with_options(options._providers, None))
    if options._policy is not None:
        return ep_devices.select(options._policy, settings)
    return compat.FERRULE, {}
