"""Random operators, with and without seeds."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

import ferrule
from models import parse

UNSEEDED = parse("noise () => (float[2000] y) { y = RandomNormal<shape = [2000]>() }")
SEEDED = parse("noise () => (float[2000] y) { y = RandomNormal<shape = [2000], seed = 3.0>() }")


def two_calls(model: bytes | Path, **settings: Any) -> Any:
    session = ferrule.InferenceSession(model, **settings)
    draws = np.stack([session.run(None, {})[0] for _ in range(2)])
    assert abs(np.corrcoef(draws)[0, 1]) < 0.15 and abs(draws.std() - 1) < 0.1
    return draws


def test_without_a_seed_each_session_draws_afresh(device: str) -> None:
    assert not np.allclose(two_calls(UNSEEDED, device=device), two_calls(UNSEEDED, device=device))


def test_a_seed_repeats_the_sequence_of_calls(device: str) -> None:
    assert (two_calls(SEEDED, device=device) == two_calls(SEEDED, device=device)).all()
    first = two_calls(UNSEEDED, device=device, seed=7)
    assert not np.allclose(first, two_calls(UNSEEDED, device=device, seed=8))
    ferrule.set_seed(7)
    try:
        assert (two_calls(UNSEEDED, device=device) == first).all()
    finally:
        ferrule.set_seed(None)


def test_a_module_draws_as_its_model_does(tmp_path: Path) -> None:
    options = ferrule.SessionOptions(optimized_model_filepath=tmp_path / "noise.ferrule")
    expected = two_calls(UNSEEDED, sess_options=options, device="cpu", seed=1)
    assert (two_calls(tmp_path / "noise.ferrule", device="cpu", seed=1) == expected).all()
    assert not np.allclose(two_calls(tmp_path / "noise.ferrule", device="cpu"), expected)


def test_a_size_may_be_drawn() -> None:
    model = parse("""
        some () => (int64[1, n] y) {
            noise = RandomUniform<shape = [400], low = -1.0>()
            kept = Relu(noise)
            y = NonZero(kept)
        }""")
    session = ferrule.InferenceSession(model, device="cpu", seed=0)
    assert len({session.run(None, {})[0].size for _ in range(6)}) > 1
