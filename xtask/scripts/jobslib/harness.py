"""What a job is, and the engine beneath it."""

from __future__ import annotations

import functools
import importlib
import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import NDArray

from .samples import CPU

Result = dict[str, Any]
Work = Callable[[], Result]
Array: TypeAlias = NDArray[Any]

PROVIDER = "FerruleExecutionProvider"


@dataclass(frozen=True)
class Job:
    work: Work
    tolerance: float  # its float arrays may differ by this share of their norm; all else must be equal
    is_light: bool  # it needs only requirements.txt, and a few seconds
    private_module: str  # what its library imports of ONNX Runtime that ferrule's package does not imitate


@dataclass(frozen=True)
class Assignment:
    """Who runs the nodes of one session."""

    ours: int
    left: Counter[str]  # by operator


@dataclass
class Outcome:
    result: Result = field(default_factory=dict)
    error: str = ""
    load_s: float = 0.0
    run_s: float = 0.0
    assignments: list[Assignment] = field(default_factory=list)


JOBS: dict[str, Job] = {}
OUTCOME = Outcome()


def job(tolerance: float = 1e-4, is_light: bool = False, private_module: str = "") -> Callable[[Work], Work]:
    def register(function: Work) -> Work:
        JOBS[function.__name__] = Job(function, tolerance, is_light, private_module)
        return function

    return register


def work() -> Path:
    return Path(os.environ["JOBS_WORK"])


def fixture(build: Callable[[Path], None]) -> Callable[[], Path]:
    """A folder that is filled once, in ONNX Runtime's run, which always comes first."""

    def folder() -> Path:
        path = work() / "models" / build.__name__
        if not (path / ".done").exists():
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir(parents=True)
            build(path)
            (path / ".done").touch()
            OUTCOME.load_s = OUTCOME.run_s = 0.0
        return path

    return folder


def assignment(session: Any) -> Assignment:
    parts = session.get_provider_graph_assignment_info()
    nodes = [(part.ep_name, node.op_type) for part in parts for node in part.get_nodes()]
    left = Counter(operator for provider, operator in nodes if provider != PROVIDER)
    return Assignment(len(nodes) - left.total(), left)


def stand_in(engine: str, device: str) -> None:
    """Makes `engine` answer to `import onnxruntime`, gives its sessions one thread by default, and times them."""
    if engine == "provider":
        importlib.import_module("ferrule.provider").enable(device)
    module = sys.modules["onnxruntime"] = importlib.import_module("onnxruntime" if engine == "provider" else engine)
    session = module.InferenceSession
    create = session.__init__

    def on_one_thread(self: Any, path_or_bytes: Any, sess_options: Any = None, *args: Any, **kwargs: Any) -> None:
        sess_options = sess_options or module.SessionOptions()
        sess_options.intra_op_num_threads = sess_options.intra_op_num_threads or 1
        if engine == "provider":
            sess_options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        create(self, path_or_bytes, sess_options, *args, **kwargs)
        if engine == "provider":
            OUTCOME.assignments.append(assignment(self))

    def timed(method: Callable[..., Any], total: str) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.process_time()
            try:
                return method(*args, **kwargs)
            finally:
                setattr(OUTCOME, total, getattr(OUTCOME, total) + time.process_time() - start)

        return call

    session.__init__ = timed(on_one_thread, "load_s")
    for name in ("run", "run_with_iobinding"):
        if hasattr(session, name):
            setattr(session, name, timed(getattr(session, name), "run_s"))


def open_session(path: Path | str) -> Any:
    import onnxruntime

    return onnxruntime.InferenceSession(str(path), providers=CPU)


def download(repo: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    return str(hf_hub_download(repo, name))
