"""What goes in, what comes out, and who shares memory with whom."""

from __future__ import annotations

import gc
import sys
import tracemalloc
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ferrule
from models import ARITHMETIC, LOOKUP, identity, parse

GRID = np.arange(48, dtype=np.float32).reshape(8, 6)
VIEWS = {
    "stepped": GRID[::2, ::2],
    "reversed": GRID[::-1, 2::-1],
    "transposed": GRID[:3].T,
    "broadcast": np.broadcast_to(GRID[1, :3], (5, 3)),
    "big-endian": GRID[:, :3].astype(">f4"),
    "misaligned": np.frombuffer(b"." + GRID.tobytes(), np.float32, offset=1).reshape(-1, 3),
    "read-only": np.frombuffer(GRID.tobytes(), np.float32).reshape(-1, 3),
    "empty": GRID[:0, :3],
}
TYPES = {name: np.dtype(name) for name in "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bool".split()}  # noqa: SIM905
TYPES |= {"float": np.dtype("float32"), "double": np.dtype("float64")}
TYPES |= {name: np.dtype(getattr(ml_dtypes, name)) for name in ("bfloat16", "int4", "uint4")}
TYPES |= {"float8e5m2": np.dtype(ml_dtypes.float8_e5m2)}


@pytest.mark.parametrize("view", VIEWS)
def test_any_strides_go_in(view: str, device: str) -> None:
    array = VIEWS[view]
    total, product = ferrule.InferenceSession(ARITHMETIC, device=device).run(None, {"a": array, "b": array})
    assert_array_equal(total, array + array, strict=True)
    assert_array_equal(product, array * array, strict=True)


@pytest.mark.parametrize("element", TYPES)
@pytest.mark.parametrize("values", [3, [[1, 0, 7], [6, 2, 0]]])
def test_each_type_comes_back(element: str, values: Any) -> None:
    session, array = ferrule.InferenceSession(identity(element), device="cpu"), np.array(values).astype(TYPES[element])
    assert session.get_inputs()[0].type == f"tensor({element})"
    (result,) = session.run(None, {"x": array})
    assert (result.dtype, result.shape, result.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_numbers_and_lists_take_the_declared_type() -> None:
    (scalar,) = ferrule.InferenceSession(identity()).run(None, {"x": 2})
    assert_array_equal(scalar, np.array(2, np.float32), strict=True)
    assert ferrule.InferenceSession(LOOKUP).run(None, {"index": [2, 0]})[0].tolist() == [30, 10]


def test_sequences_are_lists_and_an_empty_optional_is_none() -> None:
    model = parse("""
        grow (seq(float[]) items, float[] item, optional(float[1]) extra) => (seq(float[]) more, bool has) {
            more = SequenceInsert(items, item)
            has = OptionalHasElement(extra)
        }""")
    session = ferrule.InferenceSession(model)
    more, has = session.run(None, {"items": [GRID[0], GRID[1, :2]], "item": GRID[2], "extra": None})
    assert [item.tolist() for item in more] == [GRID[0].tolist(), GRID[1, :2].tolist(), GRID[2].tolist()]
    assert not has
    more, has = session.run(None, {"items": [], "item": GRID[2], "extra": [1.0]})
    assert len(more) == 1 and has


def allocated_by_numpy(work: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_only_an_array_that_is_not_contiguous_is_copied() -> None:
    session, array = ferrule.InferenceSession(ARITHMETIC, device="cpu"), np.ones((100_000, 3), np.float32)
    assert allocated_by_numpy(lambda: session.run(None, {"a": array, "b": array})) < array.nbytes / 10
    assert allocated_by_numpy(lambda: session.run(None, {"a": array[::-1], "b": array})) >= array.nbytes


@pytest.mark.parametrize("device", ["cpu", "vulkan", "reference"])
def test_outputs_are_writable_and_share_nothing(device: str) -> None:
    model = parse("""
        echo (float[2] x) => (float[2] same, float[2] again, float[2] fixed) <float[2] stored = {5, 6}> {
            same = Identity(x)
            again = Identity(x)
            fixed = Identity(stored)
        }""")
    session, x = ferrule.InferenceSession(model, device=device), np.array([1, 2], np.float32)
    for _ in range(2):
        outputs = session.run(["same", "again", "same", "fixed"], {"x": x})
        for output in outputs:
            output += 1
        assert [output.tolist() for output in outputs] == [[2, 3], [2, 3], [2, 3], [6, 7]]
    del session
    gc.collect()
    assert x.tolist() == [1, 2] and outputs[3].tolist() == [6, 7]


def test_a_large_output_takes_the_memory_of_a_dropped_one_and_of_no_other(device: str) -> None:
    session = ferrule.InferenceSession(parse("twice (float[n] x) => (float[n] y) { y = Add(x, x) }"), device=device)

    def twice(value: float, size: int = 100_000) -> np.ndarray:
        return session.run(None, {"x": np.full(size, value, np.float32)})[0]

    view = twice(1)[5:]
    second = twice(2)
    address = second.ctypes.data
    del second
    # Had that memory been freed, one of these would probably take it.
    others = [np.zeros(100_016, np.float32) for _ in range(4)]
    third = twice(3)
    assert third.ctypes.data == address and third.flags.writeable
    assert (view == 2).all() and (third == 6).all() and not np.any(others)
    del third
    assert_array_equal(twice(4, 100_001), np.full(100_001, 8))


def test_an_input_that_shapes_the_graph_may_be_changed_in_place() -> None:
    model = parse("fold (float[8, 6] x, int64[1] axes) => (float[] y) { y = ReduceSum<keepdims = 0>(x, axes) }")
    session, axes = ferrule.InferenceSession(model), np.array([0])
    for axis in (0, 1, 0):
        axes[0] = axis
        assert_array_equal(session.run(None, {"x": GRID, "axes": axes})[0], GRID.sum(axis))


def test_a_run_lets_go_of_its_inputs(device: str) -> None:
    session, array = ferrule.InferenceSession(ARITHMETIC, device=device), np.ones((4, 3), np.float32)
    before = sys.getrefcount(array)
    session.run(None, {"a": array, "b": array}, keep=["sum"])
    assert sys.getrefcount(array) == before


def test_values_stay_on_the_device_from_run_to_run(device: str) -> None:
    session, array = ferrule.InferenceSession(ARITHMETIC, device=device), np.ones((2, 3), np.float32)
    total = step = session.upload(array)
    array[:] = 100
    for count in range(1, 4):
        total, product = session.run(None, {"a": total, "b": step}, keep=["sum"])
        assert isinstance(total, ferrule.Value) and (product == count).all()
    del session
    total.numpy()[:] = 0
    assert total.shape == (2, 3) and total.dtype == np.float32
    assert_array_equal(np.asarray(total, np.int8), np.full((2, 3), 4, np.int8), strict=True)
    assert (ferrule.InferenceSession(identity(), device="cpu").run(None, {"x": total})[0] == 4).all()


def test_a_kept_output_does_not_follow_its_input() -> None:
    x = np.array([1, 2], np.float32)
    (kept,) = ferrule.InferenceSession(identity(), device="reference").run(None, {"x": x}, keep=["y"])
    x[:] = 0
    assert kept.numpy().tolist() == [1, 2]
