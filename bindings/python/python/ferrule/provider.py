"""ferrule as an execution provider of ONNX Runtime 1.24 and newer.

`enable()` puts it under every session of the process, and so under any library that is written for ONNX Runtime.
To choose session by session, register `get_library_path()` with ONNX Runtime yourself.
"""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Sequence
from typing import Any

from . import _native
from .errors import FallbackWarning, UnsupportedError

__all__ = ["NAME", "enable", "get_ep_name", "get_ep_names", "get_library_path"]

NAME = "FerruleExecutionProvider"

_Choice = tuple[str, dict[str, str]]  # a provider's name and options

_lock = threading.Lock()
_options: dict[str, str] | None = None  # of the latest call of `enable`


def get_library_path() -> str:
    """The library to give `onnxruntime.register_execution_provider_library`. It loads only into a Python process."""
    return _native.__file__


def get_ep_name() -> str:
    """The `ep_name` of the provider's devices among `onnxruntime.get_ep_devices()`."""
    return NAME


def get_ep_names() -> list[str]:
    """The names of all providers in the library."""
    return [NAME]


def enable(device: str = "auto", **options: str | float | os.PathLike[str]) -> None:
    """Makes every later `onnxruntime.InferenceSession` of this process use ferrule first.

    The providers that a session asks for come next, and run what ferrule leaves. Calling it again changes the device
    and the options of later sessions.

    Args:
        device: `auto`, `cpu`, `vulkan`, `vulkan:N`, or several with commas.
        options: The provider's other options, such as `precision="f16"`. A wrong one fails each session.
            `threads` defaults to the session's `intra_op_num_threads`.
    """
    global _options
    import onnxruntime

    if _release(onnxruntime) < (1, 24):
        raise UnsupportedError(f"the provider needs ONNX Runtime 1.24 or newer, not {onnxruntime.__version__}")
    with _lock:
        if not _devices(onnxruntime):
            # Under such a name the provider lists no GPU, so that only a session which runs on one loads a driver.
            onnxruntime.register_execution_provider_library("ferrule.provider.cpu", get_library_path())
        is_first_call = _options is None
        _options = {"device": device} | {name: str(value) for name, value in options.items()}
        if is_first_call:
            _intercept_sessions(onnxruntime)


def _release(onnxruntime: Any) -> tuple[int, ...]:
    return tuple(int(number) for number in onnxruntime.__version__.split(".")[:2])


def _devices(onnxruntime: Any) -> list[Any]:
    """The first is the CPU. Its sessions take inputs and outputs in host memory, whichever device runs them."""
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == NAME]


def _intercept_sessions(onnxruntime: Any) -> None:
    """Changes the class in place, because a library may have imported or subclassed it already."""
    session = onnxruntime.InferenceSession
    create = session.__init__
    recreate = session.set_providers

    @functools.wraps(create)
    def __init__(
        self: Any,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        sess_options = sess_options or onnxruntime.SessionOptions()
        # Or else ONNX Runtime would answer an error of ours by running on its own CPU provider.
        kwargs.setdefault("enable_fallback", False)
        choices = _put_first(onnxruntime, sess_options, providers, provider_options)
        create(self, path_or_bytes, sess_options, choices, **kwargs)
        if self.get_providers()[0] != NAME:
            cause = "saves an optimised model" if sess_options.optimized_model_filepath else "has its own providers"
            warnings.warn(f"this session does not use ferrule first, since it {cause}", FallbackWarning, stacklevel=2)

    @functools.wraps(recreate)
    def set_providers(
        self: Any, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        recreate(self, _put_first(onnxruntime, self.get_session_options(), providers, provider_options))

    session.__init__ = __init__
    session.set_providers = set_providers


def _put_first(
    onnxruntime: Any, sess_options: Any, providers: Sequence[Any] | None, provider_options: Sequence[Any] | None
) -> list[_Choice] | None:
    """The `providers` argument of a session that is to use ferrule first. `None` takes those of `sess_options`."""
    asked = _choices(providers, provider_options)
    # ONNX Runtime cannot save a model of which a provider has compiled a part.
    if sess_options.optimized_model_filepath or (sess_options.has_providers() and not asked):
        return asked or None
    threads = sess_options.intra_op_num_threads
    ours = ({"threads": str(threads)} if threads > 0 else {}) | (_options or {}) | dict(asked).get(NAME, {})
    others = [choice for choice in asked if choice[0] != NAME]
    if _release(onnxruntime) >= (1, 25):
        return [(NAME, ours), *others]
    # This release finds a plugin only through the session's options, which keep it for their later sessions.
    if not sess_options.has_providers():
        sess_options.add_provider_for_devices(_devices(onnxruntime)[:1], ours)
        for name, options in others:
            if name != "CPUExecutionProvider" and name in onnxruntime.get_available_providers():
                sess_options.add_provider(name, options)
    return None


def _choices(providers: Sequence[Any] | None, provider_options: Sequence[Any] | None) -> list[_Choice]:
    """ONNX Runtime's two ways to give providers their options, as one."""
    if not providers:
        return []
    if provider_options is None:
        pairs = [provider if isinstance(provider, tuple) else (provider, {}) for provider in providers]
    elif len(providers) == len(provider_options):
        pairs = list(zip(providers, provider_options, strict=True))
    else:
        raise ValueError(f"there are {len(provider_options)} provider_options for {len(providers)} providers")
    return [(name, {str(key): str(value) for key, value in options.items()}) for name, options in pairs]
