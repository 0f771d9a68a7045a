"""`OrtValue` and `IOBinding`, beside ONNX Runtime's and on a GPU."""

from __future__ import annotations

import gc
import multiprocessing
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from onnx import TensorProto

import ferrule
from ferrule import DeviceError, InputError, OrtValue, UnsupportedError
from models import ARITHMETIC, DECODER, identity, parse, profiling, transferred_bytes

CPU = ["CPUExecutionProvider"]


def rows(count: int = 2) -> Any:
    return np.arange(3 * count, dtype=np.float32).reshape(count, 3)


def describing(ort: Any) -> Any:
    array = rows()
    values = [
        ort.OrtValue.ortvalue_from_numpy(array),
        ort.OrtValue.ortvalue_from_numpy(array.T),
        ort.OrtValue.ortvalue_from_numpy(np.array(True)),
        ort.OrtValue.ortvalue_from_shape_and_type([2, 0], np.int64),
        ort.OrtValue.ortvalue_from_shape_and_type((5,), TensorProto.INT4),
        ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.ones(3, np.uint16), TensorProto.BFLOAT16),
    ]
    methods = "shape data_type element_type tensor_size_in_bytes device_name has_value is_tensor is_tensor_sequence"
    return [[getattr(value, method)() for method in methods.split()] for value in values]


def sharing(ort: Any) -> Any:
    array = rows()
    value = ort.OrtValue.ortvalue_from_numpy(array)
    array[0, 0] = 7
    seen = value.numpy().copy()
    value.update_inplace(np.arange(6, 0, -1, dtype=np.float32))
    np.array(value)[0, 0] = 100
    np.asarray(value)[1, 1] = 50
    return seen, array, value.data_ptr() == array.ctypes.data


def running_values(ort: Any) -> Any:
    session = ort.InferenceSession(ARITHMETIC, providers=CPU)
    feed = {"a": ort.OrtValue.ortvalue_from_numpy(rows()), "b": ort.OrtValue.ortvalue_from_numpy(rows() + 1)}
    product, total = session.run_with_ort_values(["product", "sum"], feed)
    return product.numpy(), total.data_type(), session.run(None, {"a": product, "b": total})


def running_sequences(ort: Any) -> Any:
    split = parse("g (float[2, 3] x) => (seq(float[1, 3]) items) { items = SplitToSequence(x) }")
    join = parse("g (seq(float[1, 3]) items) => (float[] y) { y = ConcatFromSequence<axis = 1>(items) }")
    feed = {"x": ort.OrtValue.ortvalue_from_numpy(rows())}
    (items,) = ort.InferenceSession(split, providers=CPU).run_with_ort_values(None, feed)
    (joined,) = ort.InferenceSession(join, providers=CPU).run_with_ort_values(None, {"items": items})
    return items.is_tensor(), items.is_tensor_sequence(), items.data_type(), joined.numpy()


def binding_pointers(ort: Any) -> Any:
    session = ort.InferenceSession(ARITHMETIC, providers=CPU)
    a, b, product = rows(), rows() + 1, np.zeros((2, 3), np.float32)
    binding = session.io_binding()
    binding.bind_input("a", "cpu", 0, np.float32, a.shape, a.ctypes.data)
    binding.bind_cpu_input("b", b)
    binding.bind_output("product", "cpu", 0, TensorProto.FLOAT, product.shape, product.ctypes.data)
    binding.bind_output("sum")
    before = [value.has_value() for value in binding.get_outputs()]
    session.run_with_iobinding(binding)
    first = product.copy()
    a += 1
    b *= 2
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return before, first, product, binding.copy_outputs_to_cpu()


@pytest.mark.parametrize("script", [describing, sharing, running_values, running_sequences, binding_pointers])
def test_a_script_gives_what_it_does_on_onnx_runtime(script: Callable[[Any], Any]) -> None:
    assert_equal(script(ferrule), script(onnxruntime))


@pytest.mark.parametrize("place", ["cpu", "vulkan"])
def test_values_in_any_place_serve_a_session_on_any_device(device: str, place: str) -> None:
    session = ferrule.InferenceSession(ARITHMETIC, device=device)
    a = OrtValue.ortvalue_from_numpy(rows(), place)
    b = OrtValue.ortvalue_from_numpy(rows(4), place)
    total = OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32, place)
    binding = session.io_binding()
    binding.bind_ortvalue_input("a", a)
    binding.bind_input("b", b.device_name(), 0, np.float32, [2, 3], b.data_ptr())
    binding.bind_output("sum", total.device_name(), 0, np.float32, total.shape(), total.data_ptr())
    binding.bind_output("product", place)
    for scale in (1, 2):
        a.update_inplace(scale * rows())
        session.run_with_iobinding(binding)
        assert_array_equal(total.numpy(), (scale + 1) * rows())
        assert [value.device_name() for value in binding.get_outputs()] == [place, place]
        assert_array_equal(binding.copy_outputs_to_cpu()[1], scale * rows() ** 2)


def test_bound_values_stay_on_the_vulkan_device(tmp_path: Path) -> None:
    # The values are there before the session, which names the device in another way.
    total, step = (OrtValue.ortvalue_from_numpy(rows(), "vulkan") for _ in range(2))
    session = ferrule.InferenceSession(ARITHMETIC, profiling(tmp_path), device="vulkan")
    binding = session.io_binding()
    binding.bind_ortvalue_input("a", total)
    binding.bind_ortvalue_input("b", step)
    binding.bind_ortvalue_output("sum", total)
    binding.bind_output("product", "vulkan")
    for _ in range(2):
        session.run_with_iobinding(binding)
    assert_array_equal(total.numpy(), 3 * rows())
    binding.bind_cpu_input("b", rows())
    binding.bind_output("product")
    session.run_with_iobinding(binding)
    assert transferred_bytes(session) == [0, 0, 2 * rows().nbytes]


def test_a_decoder_binds_its_kv_cache_back(device: str, tmp_path: Path) -> None:
    session = ferrule.InferenceSession(DECODER, profiling(tmp_path), device=device)
    tokens = np.random.default_rng(0).random((1, 6, 4), np.float32)
    cache = [OrtValue.ortvalue_from_shape_and_type([1, 0, 4], np.float32, device)] * 2
    binding = session.io_binding()
    for name in ("y", "present_key", "present_value"):
        binding.bind_output(name, "cpu" if name == "y" else device)
    for position in range(6):
        binding.bind_cpu_input("x", tokens[:, position : position + 1])
        binding.bind_ortvalue_input("past_key", cache[0])
        binding.bind_ortvalue_input("past_value", cache[1])
        session.run_with_iobinding(binding)
        y, *cache = binding.get_outputs()
    past = {"past_key": tokens[:, :5], "past_value": np.tanh(tokens[:, :5])}
    assert_allclose(y, onnxruntime.InferenceSession(DECODER).run(["y"], {"x": tokens[:, 5:], **past})[0], atol=1e-6)
    assert_array_equal(cache[0], tokens)
    assert transferred_bytes(session) == [32 if device == "vulkan" else 0] * 6


@pytest.mark.parametrize("device", ["cpu", "vulkan", "reference"])
def test_outputs_may_overwrite_inputs(device: str) -> None:
    model = parse(
        "g (float[2, 2] a, float[2, 2] b) => (float[2, 2] c, float[2, 2] d) { c = Transpose(b) d = Identity(a) }"
    )
    session = ferrule.InferenceSession(model, device=device)
    a, b = np.arange(8, dtype=np.float32).reshape(2, 2, 2)
    binding = session.io_binding()
    for source, target, array in [("a", "c", a), ("b", "d", b)]:
        binding.bind_cpu_input(source, array)
        binding.bind_ortvalue_output(target, OrtValue.ortvalue_from_numpy(array))
    session.run_with_iobinding(binding)
    assert (a.tolist(), b.tolist()) == ([[4, 6], [5, 7]], [[0, 1], [2, 3]])


@pytest.mark.parametrize("element", ["bfloat16", "float8e4m3fn", "int4", "string"])
def test_values_hold_the_types_that_numpy_lacks(element: str, device: str) -> None:
    dtype: Any = {"bfloat16": ml_dtypes.bfloat16, "float8e4m3fn": ml_dtypes.float8_e4m3fn, "int4": ml_dtypes.int4}
    array = np.array([1, -2, 3]).astype(dtype[element]) if element in dtype else np.array(["a", "bc"], object)
    feed = {"x": OrtValue.ortvalue_from_numpy(array, device)}
    (output,) = ferrule.InferenceSession(identity(element), device=device).run_with_ort_values(None, feed)
    assert output.data_type() == feed["x"].data_type() == f"tensor({element})"
    assert_array_equal(output.numpy(), array, strict=True)


def test_tensors_are_copied_to_vulkan_and_back() -> None:
    chain = [OrtValue.ortvalue_from_numpy(rows())]
    for shape, place in [([6], "vulkan"), ([3, 2], "vulkan"), ([2, 3], "cpu")]:
        chain.append(OrtValue.ortvalue_from_shape_and_type(shape, np.float32, place))
    ferrule.copy_tensors(chain[:-1], chain[1:])
    chain[1].update_inplace(np.zeros(6, np.float32))
    assert_array_equal(chain[2], rows().reshape(3, 2))
    assert_array_equal(chain[3], rows())


def test_vectors_of_values_are_filled(device: str) -> None:
    session = ferrule.InferenceSession(ARITHMETIC, device=device)
    fetches: list[OrtValue] = []
    for count in (1, 2):
        feeds = [OrtValue.ortvalue_from_numpy(count * rows())] * 2
        session.run_with_ortvaluevector(None, ["a", "b"], feeds, ["sum"], fetches, [ferrule.OrtDevice.make(device, 0)])
        assert fetches[0].device_name() == device
        assert_array_equal(fetches[0], 2 * count * rows())
    info = session.get_output_memory_infos()[0]
    assert OrtValue.ortvalue_from_shape_and_type([1], np.float32, memory_info=info).device_name() == device


def test_a_bound_output_must_fit(device: str) -> None:
    session = ferrule.InferenceSession(ARITHMETIC, device=device)
    binding = session.io_binding()
    with pytest.raises(InputError, match="no output is bound"):
        session.run_with_iobinding(binding)
    for name in "ab":
        binding.bind_cpu_input(name, rows())
    for shape, dtype in [([3, 2], np.float32), ([1, 3], np.float32), ([3, 3], np.float32), ([2, 3], np.int32)]:
        binding.bind_ortvalue_output("sum", OrtValue.ortvalue_from_shape_and_type(shape, dtype, device))
        with pytest.raises(InputError, match=r"output .sum."):
            session.run_with_iobinding(binding)
    frozen = np.frombuffer(bytes(24), np.float32).reshape(2, 3)
    binding.bind_ortvalue_output("sum", OrtValue.ortvalue_from_numpy(frozen))
    with pytest.raises(InputError, match="read-only"):
        session.run_with_iobinding(binding)
    with pytest.raises(InputError, match="another session"):
        ferrule.InferenceSession(ARITHMETIC).run_with_iobinding(binding)


def test_mistakes_with_vulkan_values_are_named() -> None:
    binding = ferrule.InferenceSession(ARITHMETIC).io_binding()
    value = OrtValue.ortvalue_from_numpy(rows(), "vulkan")
    handle = value.data_ptr()
    mistakes: list[tuple[Callable[[], object], type[Exception], str]] = [
        (lambda: binding.bind_cpu_input("c", rows()), InputError, "no input 'c'"),
        (lambda: binding.bind_output("a"), InputError, "no output 'a'"),
        (lambda: binding.bind_output("sum", "npu"), DeviceError, "npu"),
        (lambda: binding.bind_output("sum", "vulkan", 99), DeviceError, "device_id 99"),
        (lambda: binding.bind_output("sum", buffer_ptr=64), InputError, "needs an element_type"),
        (lambda: binding.bind_output("sum", "vulkan", 0, np.float32, [1, 3], handle), UnsupportedError, "must fill"),
        (lambda: binding.bind_input("a", "cpu", 0, np.float32, [2, 3], 0), InputError, "null"),
        (lambda: binding.bind_input("a", "cpu", 0, np.float32, [2, 3], handle), InputError, "no address on the CPU"),
        (lambda: binding.bind_input("a", "cuda", 0, np.float32, [2, 3], 4096), UnsupportedError, "another library"),
        (lambda: binding.bind_input("a", "vulkan", 0, np.float32, [3, 3], handle), InputError, "does not hold"),
        (lambda: binding.bind_input("a", "vulkan", 0, np.int32, [2, 3], handle), InputError, "does not hold"),
        (lambda: value.update_inplace(rows(3)), InputError, "does not fit"),
        (lambda: OrtValue.ortvalue_from_numpy(rows()).update_inplace(rows().astype(int)), InputError, "does not fit"),
        (lambda: OrtValue.ortvalue_from_shape_and_type([-1], np.float32), InputError, "negative"),
        (lambda: OrtValue.ortvalue_from_shape_and_type([1], 99), InputError, "element type 99"),
        (lambda: OrtValue.ortvalue_from_shape_and_type([2**50], np.float32), MemoryError, "memory"),
        (lambda: OrtValue.ortvalue_from_numpy_with_onnx_type(rows(), TensorProto.BFLOAT16), InputError, "in size"),
    ]
    for mistake, error, cause in mistakes:
        with pytest.raises(error, match=cause):
            mistake()


def test_an_array_outlives_its_value() -> None:
    session = ferrule.InferenceSession(ARITHMETIC, device="cpu")
    total = session.run_with_ort_values(["sum"], {"a": rows(99_999), "b": rows(99_999)})[0].numpy()
    gc.collect()
    session.run(None, {"a": -rows(99_999), "b": -rows(99_999)})
    assert_array_equal(total, 2 * rows(99_999))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the system cannot fork")
def test_a_child_cannot_read_a_vulkan_value() -> None:
    values = [OrtValue.ortvalue_from_numpy(rows(), "vulkan")]

    def child() -> None:
        with pytest.raises(DeviceError, match="fork"):
            values.pop().numpy()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert_array_equal(values[0], rows())
