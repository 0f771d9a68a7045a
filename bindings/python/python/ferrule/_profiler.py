"""The profile of all runs of a session, as the list of trace events that ONNX Runtime writes."""

from __future__ import annotations

import itertools
import json
import os
import threading
import time
from datetime import datetime
from pathlib import Path
from typing import Any

from . import compat
from .errors import InputError

# Later events are left out, as in ONNX Runtime.
_MAX_EVENTS = 1_000_000


class Profiler:
    def __init__(self, prefix: str, start_ns: int) -> None:
        self._start_ns = start_ns
        self._process = os.getpid()
        self._events: list[dict[str, Any]] = []
        self._name = _create(f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S}")
        self._path = Path(self._name).absolute()

    def record(self, name: str, begun_ns: int, kernels: list[dict[str, Any]]) -> None:
        """Adds a call that has just ended, with the events that the extension gave for it."""
        if len(self._events) >= _MAX_EVENTS:
            return
        start = (begun_ns - self._start_ns) / 1e3
        for kernel in kernels:
            arguments = {
                "op_name": "+".join(dict.fromkeys(operator for _, operator in kernel["nodes"])) or kernel["name"],
                "provider": compat.provider_of(kernel["device"]),
                "kernel": kernel["name"],
                "nodes": [node for node, _ in kernel["nodes"]],
                "flops": kernel["flops"],
                "bytes": kernel["bytes"],
            }
            label = kernel["nodes"][0][0] if kernel["nodes"] else kernel["name"]
            self._add("Node", f"{label}_kernel_time", start + kernel["start"], kernel["duration"], arguments)
        self._add("Session", name, start, (time.monotonic_ns() - begun_ns) / 1e3, {})

    def write(self) -> str:
        """Writes the file, and gives its name. A forked child leaves that to its parent."""
        if self._process != os.getpid():
            return ""
        self._path.write_text("[\n" + ",\n".join(map(json.dumps, self._events)) + "\n]\n")
        return self._name

    def _add(self, category: str, name: str, start: float, duration: float, arguments: dict[str, Any]) -> None:
        thread = threading.get_native_id()
        times = {"ts": round(start, 3), "dur": round(duration, 3)}
        self._events.append(
            {"cat": category, "name": name, "ph": "X", "pid": self._process, "tid": thread, **times, "args": arguments}
        )


def _create(stem: str) -> str:
    """Makes a file that no other profile has, and gives its name."""
    for number in itertools.count():
        name = f"{stem}_{number:03}.json"
        try:
            Path(name).touch(exist_ok=False)
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"cannot write the profile: {error}") from None
        break
    return name
