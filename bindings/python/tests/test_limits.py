"""Budgets, timeouts and cancelling."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ferrule
from models import COUNTER, UPSCALER, parse

ENDLESS, SHORT = {"passes": 2**62, "start": 0}, {"passes": 5, "start": 1}

OUTER = parse("outer (float[n, 1] a, float[1, n] b) => (float[n, n] y) { y = Mul(a, b) }")


def test_a_run_ends_for_its_own_timeout_or_options(device: str) -> None:
    session, options = ferrule.InferenceSession(COUNTER, device=device), ferrule.RunOptions()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(session.run, None, ENDLESS, options)
        try:
            with pytest.raises(ferrule.DeadlineError):
                session.run(None, ENDLESS, timeout=0.05)
            assert not other.done()
        finally:
            options.terminate = True
        assert isinstance(other.exception(), ferrule.CancelledError)
    options.terminate = False
    assert session.run(None, SHORT, options)[0] == 6


def test_a_sessions_timeout_holds_for_each_run_and_is_pickled() -> None:
    session = pickle.loads(pickle.dumps(ferrule.InferenceSession(COUNTER, device="cpu", timeout=1)))
    with pytest.raises(TimeoutError):
        session.run(None, ENDLESS)
    assert session.run(None, SHORT)[0] == 6


def test_a_run_over_the_budget_is_refused(device: str) -> None:
    session = ferrule.InferenceSession(OUTER, device=device, memory_budget=32 << 20)
    column = np.ones((4000, 1), np.float32)
    with pytest.raises(ferrule.BudgetError, match="memory budget of 33554432 bytes"):
        session.run(None, {"a": column, "b": column.T})
    assert session.run(None, {"a": column[:100], "b": column[:100].T})[0].sum() == 100 * 100


def test_limits_must_be_positive() -> None:
    with pytest.raises(ferrule.InputError, match="memory_budget"):
        ferrule.InferenceSession(COUNTER, device="cpu", memory_budget=-1)
    with pytest.raises(ferrule.InputError, match="timeout"):
        ferrule.InferenceSession(COUNTER, device="cpu").run(None, SHORT, timeout=float("nan"))


def test_weights_that_do_not_fit_on_vulkan_are_mentioned() -> None:
    command = [sys.executable, "-c", "import ferrule, sys; ferrule.InferenceSession(sys.argv[1], device='vulkan')"]
    environment = os.environ | {"FERRULE_VULKAN_MEMORY_MB": "0.01"}
    done = subprocess.run([*command, UPSCALER], env=environment, capture_output=True, text=True, check=True)
    assert "the model's weights do not fit vulkan:0" in done.stderr
