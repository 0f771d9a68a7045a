"""`ferrule.provider.enable` changes the whole process, so each test is a program of its own."""

from __future__ import annotations

import subprocess
import sys
import textwrap
from pathlib import Path

PRELUDE = """
import numpy as np
import pytest
import onnxruntime as ort
from onnxruntime import InferenceSession
import ferrule.provider
from ferrule.provider import NAME, enable
from models import ARITHMETIC

CPU = "CPUExecutionProvider"
x = np.ones((2, 3), np.float32)
"""


def run(program: str, prelude: str = PRELUDE) -> str:
    """The program's standard error. It must end well, exit handlers included."""
    command = [sys.executable, "-c", prelude + textwrap.dedent(program)]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_every_later_session_uses_ferrule_first(device: str) -> None:
    log = run(f"""
        earlier = InferenceSession(ARITHMETIC)
        enable("{device}", strict=True)
        ort.set_default_logger_severity(1)
        shared = ort.SessionOptions()
        sessions = [
            InferenceSession(ARITHMETIC),
            InferenceSession(ARITHMETIC, shared, [CPU], [{{}}]),
            InferenceSession(path_or_bytes=ARITHMETIC, sess_options=shared, providers=[(CPU, {{}})]),
        ]
        sessions[0].set_providers([CPU])
        for session in sessions:
            assert session.get_providers() == [NAME, CPU]
            assert session.run(None, {{"a": x, "b": x}})[0].tolist() == [[2] * 3] * 2
        assert NAME not in earlier.get_providers()
        assert not shared.has_providers()
    """)
    assert log.count(f"running on {device}") == 4


def test_options_come_from_the_session_the_latest_call_and_the_provider_list() -> None:
    run("""
        def options(providers=None):
            session_options = ort.SessionOptions()
            session_options.intra_op_num_threads = 3
            return InferenceSession(ARITHMETIC, session_options, providers).get_provider_options()[NAME]

        enable("cpu")
        assert options() == {"device": "cpu", "threads": "3"}
        enable("reference", threads=1)
        assert options() == {"device": "reference", "threads": "1"}
        assert options([CPU, (NAME, {"threads": 2})]) == {"device": "reference", "threads": "2"}
    """)


def test_a_missing_device_is_an_error_and_no_reason_to_fall_back() -> None:
    run("""
        enable("vulkan:99")
        with pytest.raises(Exception, match="vulkan:99"):
            InferenceSession(ARITHMETIC)
    """)


def test_a_session_that_cannot_use_ferrule_warns(tmp_path: Path) -> None:
    saved = tmp_path / "optimised.onnx"
    run(f"""
        enable("cpu")
        options = ort.SessionOptions()
        options.optimized_model_filepath = {str(saved)!r}
        with pytest.warns(ferrule.FallbackWarning, match="saves an optimised model"):
            InferenceSession(ARITHMETIC, options)
    """)
    assert saved.exists()


def test_the_library_can_be_registered_again() -> None:
    run("""
        for _ in range(2):
            ort.register_execution_provider_library("own", ferrule.provider.get_library_path())
            session = InferenceSession(ARITHMETIC, providers=[NAME], enable_fallback=False)
            assert session.run(None, {"a": x, "b": x})[1].tolist() == x.tolist()
            del session
            ort.unregister_execution_provider_library("own")
    """)


def test_importing_needs_no_onnxruntime() -> None:
    program = """
        import os, sys
        sys.modules["onnxruntime"] = None
        import ferrule, ferrule.provider
        assert os.path.isfile(ferrule.provider.get_library_path())
    """
    run(program, prelude="")
