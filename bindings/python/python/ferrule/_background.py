"""The threads on which `run_async` runs."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Callback = Callable[[list[Any], Any, str], object]


def start(run: Callable[[], list[Any]], callback: Callback, user_data: Any) -> None:
    """Calls `run` on another thread, and then `callback` with its outputs or with the text of its error."""
    _pool(os.getpid()).submit(_run, run, callback, user_data)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Each process has its own, since a forked child lacks its parent's threads."""
    return ThreadPoolExecutor(thread_name_prefix="ferrule")


def _run(run: Callable[[], list[Any]], callback: Callback, user_data: Any) -> None:
    try:
        outputs = run()
        message = ""
    except Exception as error:
        outputs = []
        message = str(error) or type(error).__name__
    try:
        callback(outputs, user_data, message)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
