"""ferrule as ONNX Runtime's execution provider, registered in the official way. `test_enable.py` has the other way."""

from __future__ import annotations

import ctypes
import functools
import gc
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import ferrule.provider
from models import ARITHMETIC, COUNTER, LOOKUP, UPSCALER

CPU = "CPUExecutionProvider"
ROWS = np.arange(300, dtype=np.float32).reshape(100, 3)


def parse(graph: str, **weights: np.ndarray) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]> {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


@functools.cache
def devices() -> dict[str, Any]:
    ort.register_execution_provider_library("ferrule", ferrule.provider.get_library_path())
    ours = [own for own in ort.get_ep_devices() if own.ep_name == ferrule.provider.get_ep_name()]
    return {own.ep_metadata["device"].removesuffix(":0"): own for own in ours}


def open_session(model: onnx.ModelProto | bytes | Path, selected: str, **options: object) -> Any:
    session_options = ort.SessionOptions()
    session_options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session_options.add_provider_for_devices([devices()[selected]], {key: str(own) for key, own in options.items()})
    content = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(content, session_options, enable_fallback=False)


def partitions(session: Any) -> list[list[str]]:
    """The operators of each of ferrule's partitions."""
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == ferrule.provider.NAME]
    return sorted([node.op_type for node in part.get_nodes()] for part in parts)


def assert_matches_onnxruntime(session: Any, model: onnx.ModelProto, feed: dict[str, Any]) -> None:
    expected = ort.InferenceSession(model.SerializeToString(), providers=[CPU]).run(None, feed)
    for got, want in zip(session.run(None, feed), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, strict=True)


def on_gpu(array: np.ndarray) -> Any:
    memory = devices()["vulkan"].memory_info(ort.OrtDeviceMemoryType.DEFAULT)
    return ort.OrtValue.ortvalue_from_numpy(array, "gpu", memory.device_id, memory.device_vendor_id)


def resident_mb() -> float:
    return int(re.findall(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def test_a_real_model_is_one_partition_at_any_size(device: str) -> None:
    session = open_session(UPSCALER, device, strict=True)
    assert len(session.get_provider_graph_assignment_info()) == len(partitions(session)) == 1
    for size in [(8, 9), (20, 5), (8, 9)]:
        image = np.random.default_rng(0).random((1, 3, *size), np.float32)
        assert_matches_onnxruntime(session, onnx.load(UPSCALER), {"image": image})


def test_an_unknown_operator_divides_the_graph_and_is_logged(device: str, capfd: pytest.CaptureFixture[str]) -> None:
    model = parse("""
        around (int32[n] x) => (float[n] y) {
            doubled = Add(x, x)
            beside = Cast<to = 1>(doubled)
            hashed = com.microsoft.MurmurHash3<positive = 0>(doubled)
            wide = Cast<to = 1>(hashed)
            y = Max(wide, beside)
        }""")
    session = open_session(model, device)
    assert partitions(session) == [["Add", "Cast"], ["Cast", "Max"]]
    for count in [100, 7, 100]:
        assert_matches_onnxruntime(session, model, {"x": np.arange(count, dtype=np.int32)})
    assert capfd.readouterr().err.count("ONNX Runtime runs some nodes itself: 1 MurmurHash3") == 1


def test_a_node_that_the_importer_refuses_is_left(device: str) -> None:
    model = parse(
        """
        refused (float[n, 32] x) => (float[n, 2] y) {
            a = Relu(x)
            b = com.microsoft.MatMulNBits<K = 32, N = 2, bits = 4, block_size = 16>(a, w, scales, "", groups)
            y = Neg(b)
        }""",
        w=np.arange(32, dtype=np.uint8).reshape(2, 2, 8),
        scales=np.array([1, 2, 3, 4], np.float32),
        groups=np.array([0] * 5 + [1] * 27, np.int32),  # ferrule takes only groups of the block's size
    )
    session = open_session(model, device)
    assert partitions(session) == [["Neg"], ["Relu"]]
    assert_matches_onnxruntime(session, model, {"x": ROWS.ravel()[:96].reshape(3, 32)})


def test_loops_and_branches_are_claimed_whole(device: str) -> None:
    counter = open_session(COUNTER, device)
    assert partitions(counter) == [["Loop"]]
    assert counter.run(None, {"passes": np.array(50), "start": np.array(2, np.float32)}) == [52]
    model = parse(
        """
        choose (bool first, float[n, 3] x, float[n, 3] only_captured) => (float[n, 3] y) {
            y = If(first) <
                then_branch = sum () => (float[n, 3] a) { a = Add(x, only_captured) },
                else_branch = scaled () => (float[n, 3] b) { b = Mul(x, scale) }>
        }""",
        scale=ROWS[1],
    )
    session = open_session(model, device)
    assert partitions(session) == [["If"]]
    for first in [True, False]:
        assert_matches_onnxruntime(session, model, {"first": np.array(first), "x": ROWS, "only_captured": -2 * ROWS})


def test_the_bodies_of_a_node_that_is_left_are_claimed(device: str) -> None:
    model = parse("""
        choose (bool first, int32[n] x) => (int32[n] y) {
            y = If(first) <
                then_branch = own () => (int32[n] a) { a = Add(x, x) },
                else_branch = other () => (int32[n] b) { b = com.microsoft.MurmurHash3<positive = 0>(x) }>
        }""")
    session = open_session(model, device)
    assert partitions(session) == [["Add"]]
    for first in [True, False]:
        assert_matches_onnxruntime(session, model, {"first": np.array(first), "x": np.arange(99, dtype=np.int32)})


def test_sizes_that_depend_on_data_and_strings(device: str) -> None:
    found = open_session(parse("find (float[n] x) => (int64[1, m] y) { y = NonZero(x) }"), device)
    for values, expected in [([0, 1, 1], [1, 2]), ([1, 0, 0], [0]), ([0, 0, 0], [])]:
        assert found.run(None, {"x": np.array(values, np.float32)})[0].tolist() == [expected]
    joined = open_session(parse("join (string[n] x) => (string[n] y) { y = StringConcat(x, x) }"), device)
    assert partitions(joined) == [["StringConcat"]]
    assert joined.run(None, {"x": np.array(["é", "", "long" * 9], object)})[0].tolist() == ["éé", "", "long" * 18]


def test_an_input_that_shapes_the_graph_may_be_overwritten(device: str) -> None:
    model = parse("total (float[2, 2] x, int64[1] axis) => (float[2] y) { y = ReduceSum<keepdims = 0>(x, axis) }")
    session = open_session(model, device)
    axis = np.zeros(1, np.int64)
    for value, expected in [(0, [4, 6]), (1, [3, 7]), (0, [4, 6])]:
        axis[0] = value
        assert session.run(None, {"x": np.array([[1, 2], [3, 4]], np.float32), "axis": axis})[0].tolist() == expected


def test_a_wrong_shape_that_the_model_states_is_tolerated(device: str) -> None:
    model = parse("""
        stale (int32[n] x) => (int32[m] y) <int32[5] hashed> {
            hashed = com.microsoft.MurmurHash3<positive = 0>(x)
            y = Abs(hashed)
        }""")
    session = open_session(model, device)
    for count in [5, 9]:
        assert_matches_onnxruntime(session, model, {"x": np.arange(count, dtype=np.int32)})


def test_a_weight_among_the_inputs_can_be_overridden(device: str) -> None:
    session = open_session(
        parse("add (float[100, 3] x, float[100, 3] w) => (float[100, 3] y) { y = Add(x, w) }", w=ROWS), device
    )
    own = ROWS.copy()
    for feed, factor in [({}, 2), ({"w": own}, 2), ({"w": own}, 4), ({}, 2), ({"w": own}, 4)]:
        own[...] = (factor - 1) * ROWS
        np.testing.assert_array_equal(session.run(None, {"x": ROWS, **feed})[0], factor * ROWS)


def test_outputs_may_be_bound_to_the_inputs(device: str) -> None:
    session = open_session(ARITHMETIC, device)
    place = on_gpu if device == "vulkan" else ort.OrtValue.ortvalue_from_numpy
    a = place(ROWS.copy())
    b = place(np.full_like(ROWS, 2))
    binding = session.io_binding()
    binding.bind_ortvalue_input("a", a)
    binding.bind_ortvalue_input("b", b)
    binding.bind_ortvalue_output("sum", b)
    binding.bind_ortvalue_output("product", a)
    for _ in range(2):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(a.numpy(), 2 * ROWS * (ROWS + 2))
    np.testing.assert_array_equal(b.numpy(), 3 * ROWS + 2)


def test_bound_values_stay_on_vulkan() -> None:
    session = open_session(ARITHMETIC, "vulkan")
    values = [on_gpu(ROWS), on_gpu(np.zeros_like(ROWS))]
    binding = session.io_binding()
    binding.bind_ortvalue_input("b", on_gpu(np.ones_like(ROWS)))
    for step in range(4):
        binding.bind_ortvalue_input("a", values[step % 2])
        binding.bind_ortvalue_output("sum", values[1 - step % 2])
        session.run_with_iobinding(binding)
    # The address of a value is host memory that a GPU tensor stands in for. A download would have filled it.
    behind = np.ctypeslib.as_array(ctypes.cast(values[0].data_ptr(), ctypes.POINTER(ctypes.c_float)), ROWS.shape)
    assert not np.array_equal(behind, ROWS + 4)
    np.testing.assert_array_equal(values[0].numpy(), ROWS + 4)


def test_parts_of_a_value_on_vulkan_can_be_read_and_written() -> None:
    session = open_session(ARITHMETIC, "vulkan")
    memory = devices()["vulkan"].memory_info(ort.OrtDeviceMemoryType.DEFAULT)
    gpu = ort.OrtDevice.make("gpu", memory.device_id, memory.device_vendor_id)._get_c_device()
    source = on_gpu(ROWS)
    target = on_gpu(-ROWS)
    binding = session.io_binding()
    # Python's public methods cannot name a vendor's memory by its address, as C's can.
    row = ROWS[0].nbytes
    binding._iobinding.bind_input("a", gpu, np.float32, (40, 3), source.data_ptr())
    binding._iobinding.bind_input("b", gpu, np.float32, (40, 3), source.data_ptr() + 60 * row)
    binding._iobinding.bind_output("sum", gpu, np.float32, (40, 3), target.data_ptr() + 10 * row)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(target.numpy(), np.concatenate([-ROWS[:10], ROWS[:40] + ROWS[60:], -ROWS[50:]]))
    np.testing.assert_array_equal(source.numpy(), ROWS)


def test_threads_share_a_session(device: str) -> None:
    session = open_session(ARITHMETIC, device)
    with ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(lambda n: session.run(None, {"a": ROWS[:n], "b": ROWS[:n]})[0], [100, 30, 1] * 20))
    assert all(np.array_equal(own, 2 * ROWS[: len(own)]) for own in sums)
    assert [len(own) for own in sums] == [100, 30, 1] * 20


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it reads Linux's figures")
@pytest.mark.parametrize("is_external", [False, True])
def test_weights_are_held_once_and_outlive_their_file(is_external: bool, tmp_path: Path) -> None:
    weights = np.random.default_rng(0).random((4096, 8192), np.float32)
    model = parse("layer (float[1, 4096] x) => (float[1, 8192] y) { y = MatMul(x, w) }", w=weights)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=is_external, location="weights")
    del model
    open_session(ARITHMETIC, "cpu")
    gc.collect()
    before = resident_mb()
    session = open_session(tmp_path / "model.onnx", "cpu", scratch_dir=tmp_path)
    feed = {"x": np.eye(1, 4096, 7, np.float32)}
    session.run(None, feed)
    assert resident_mb() - before < 1.3 * weights.nbytes / 2**20
    assert {path.name for path in tmp_path.iterdir()} <= {"model.onnx", "weights"}
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    np.testing.assert_array_equal(session.run(None, feed)[0][0], weights[7])


def test_without_a_scratch_folder_the_weights_stay_in_memory(tmp_path: Path, capfd: pytest.CaptureFixture[str]) -> None:
    weights = np.arange(2**19, dtype=np.float32)
    model = parse("add (float[1] x) => (float[524288] y) { y = Add(x, w) }", w=weights)
    session = open_session(model, "cpu", scratch_dir=tmp_path / "missing")
    np.testing.assert_array_equal(session.run(None, {"x": np.ones(1, np.float32)})[0], weights + 1)
    assert "the weights are held twice" in capfd.readouterr().err


def test_a_failed_run_names_its_node_and_harms_nothing(device: str) -> None:
    session = open_session(LOOKUP, device)
    with pytest.raises(Exception, match=r"ferrule: .*Gather"):
        session.run(None, {"index": np.array([3])})
    assert session.run(None, {"index": np.array([2])})[0].tolist() == [30]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"thread": 1}, "there is no such option"),
        ({"precision": "f8"}, "expected one of auto"),
        ({"device": "tpu"}, "expected auto, cpu"),
        ({"device": "vulkan:99"}, "vulkan:99"),
        ({"memory_budget": 100}, "budget"),
    ],
)
def test_a_session_that_cannot_be_made_says_why(options: dict[str, object], cause: str) -> None:
    with pytest.raises(Exception, match=cause):
        open_session(UPSCALER, "cpu", **options)


def test_options_take_effect() -> None:
    noise = parse("noise (float[8] x) => (float[8] y) { y = RandomUniformLike(x) }")
    draws = [open_session(noise, "cpu", seed=seed).run(None, {"x": ROWS.ravel()[:8]})[0].tolist() for seed in [1, 1, 2]]
    assert draws[0] == draws[1] != draws[2]
    with pytest.raises(Exception, match="deadline"):
        open_session(COUNTER, "cpu", timeout=1).run(None, {"passes": np.array(2**40), "start": np.array(0, np.float32)})
    split = open_session(ARITHMETIC, "cpu", device="cpu,cpu", split="data")
    np.testing.assert_array_equal(split.run(None, {"a": ROWS, "b": ROWS})[1], ROWS * ROWS)
