"""Threads, signals and forks."""

from __future__ import annotations

import faulthandler
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest

import ferrule
from models import ARITHMETIC, COUNTER, parse


@pytest.fixture(autouse=True)
def _no_hang() -> Iterator[None]:
    faulthandler.dump_traceback_later(120, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


def press_ctrl_c_during(session: ferrule.InferenceSession, feeds: dict[str, Any]) -> None:
    """Another thread raises the signal, which it can do only if the run has released the GIL."""
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            session.run(None, feeds)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_ctrl_c_stops_an_endless_loop(device: str) -> None:
    session = ferrule.InferenceSession(COUNTER, device=device)
    press_ctrl_c_during(session, {"passes": 2**62, "start": 0})
    assert session.run(None, {"passes": 5, "start": 1})[0] == 6


def test_ctrl_c_stops_the_cpu_between_kernels() -> None:
    # Thousands of products, which would take far longer than this test may.
    products = "\n".join(f"x{i + 1} = MatMul(x{i}, x0)" for i in range(2000))
    session = ferrule.InferenceSession(
        parse(f"power (float[n, n] x0) => (float[n, n] x2000) {{ {products} }}"), device="cpu", threads=1
    )
    press_ctrl_c_during(session, {"x0": np.eye(2048, dtype=np.float32)})
    assert session.run(None, {"x0": [[-1]]})[0] == -1


def test_threads_share_a_session(device: str) -> None:
    session = ferrule.InferenceSession(ARITHMETIC, device=device)

    def agrees(number: int) -> bool:
        array = np.full((1 + number % 5, 3), number, np.float32)
        return np.array_equal(session.run(["product"], {"a": array, "b": array})[0], array * array)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(200)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the system cannot fork")
def test_after_a_fork_the_cpu_runs_and_a_gpu_refuses(device: str) -> None:
    sessions, feeds = [ferrule.InferenceSession(COUNTER, device=device, threads=2)], {"passes": 2, "start": 1}

    def child() -> None:
        if device == "cpu":
            assert sessions[0].run(None, feeds)[0] == 3
        else:
            with pytest.raises(ferrule.DeviceError, match="fork"):
                sessions[0].run(None, feeds)
        sys.unraisablehook = lambda _: os._exit(1)
        sessions.clear()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the system cannot fork")
def test_a_child_is_not_kept_waiting_by_a_variant_that_its_parent_builds() -> None:
    steps = "\n".join(f"x{i + 1} = Sin(x{i})" for i in range(300))
    graph = f"slow (float[n] x0, float[1] scales) => (float[m] y) {{ {steps} y = Resize(x300, , scales) }}"
    session, is_done = ferrule.InferenceSession(parse(graph), device="cpu"), threading.Event()

    def build_variants() -> None:
        for scale in itertools.takewhile(lambda _: not is_done.is_set(), itertools.cycle(range(1, 20))):
            session.run(None, {"x0": [1], "scales": [scale]})

    def child() -> None:
        signal.alarm(20)
        assert session.run(None, {"x0": [1], "scales": [30]})[0].size == 30

    with ThreadPoolExecutor(1) as pool:
        builder = pool.submit(build_variants)
        children = [multiprocessing.get_context("fork").Process(target=child) for _ in range(5)]
        for process in children:
            process.start()
            process.join()
        is_done.set()
        builder.result()
    assert [process.exitcode for process in children] == [0] * 5
