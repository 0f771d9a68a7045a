"""DLPack in and out, against two other implementations: NumPy's and ONNX Runtime's."""

from __future__ import annotations

import gc
import weakref
from typing import Any

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto

import ferrule
from ferrule import InputError, OrtValue, UnsupportedError
from models import identity, parse

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


class Foreign:
    """Another library's tensor, which has DLPack and nothing else."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __dlpack__(self, **keywords: Any) -> Any:
        return self.tensor.__dlpack__(**keywords)

    def __dlpack_device__(self) -> Any:
        return self.tensor.__dlpack_device__()


class Legacy(Foreign):
    """One from before DLPack had versions."""

    def __dlpack__(self, stream: None = None) -> Any:
        return self.tensor.__dlpack__()


class Negated(Foreign):
    """Like PyTorch's `x.conj().imag`."""

    def is_neg(self) -> bool:
        return True


class OnCuda(Foreign):
    def __dlpack_device__(self) -> Any:
        return 2, 0


@pytest.mark.parametrize("library", [Foreign, Legacy])
@pytest.mark.parametrize("dtype", ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
def test_memory_is_shared_both_ways(library: type[Foreign], dtype: str) -> None:
    array = GRID.astype(dtype)
    value = OrtValue.from_dlpack(library(array))
    back = np.from_dlpack(library(value))
    assert value.data_ptr() == back.ctypes.data == array.ctypes.data
    assert_array_equal(back, array, strict=True)


@pytest.mark.parametrize("name", ["BFLOAT16", "FLOAT8E4M3FN", "FLOAT8E5M2", "INT4", "UINT4"])
def test_narrow_types_pass_to_and_from_onnx_runtime(name: str) -> None:
    theirs = onnxruntime.OrtValue.ortvalue_from_shape_and_type([2, 4], getattr(TensorProto, name))
    ours = OrtValue.from_dlpack(theirs)
    for value in (ours, onnxruntime.OrtValue.from_dlpack(ours)):
        assert (value.data_type(), value.shape(), value.data_ptr()) == (theirs.data_type(), [2, 4], theirs.data_ptr())


def test_bf16_goes_through_a_run(device: str) -> None:
    session = ferrule.InferenceSession(parse("g (bfloat16[n] x) => (bfloat16[n] y) { y = Add(x, x) }"), device=device)
    bits = np.array([1.5, -3], ml_dtypes.bfloat16).view(np.uint16)
    theirs = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, TensorProto.BFLOAT16)
    (output,) = session.run_with_ort_values(None, {"x": Foreign(theirs)})
    assert output.numpy().tolist() == [3, -6]
    assert onnxruntime.OrtValue.from_dlpack(output._get_c_value()).data_ptr() == output.data_ptr()


@pytest.mark.parametrize(
    "array",
    [
        GRID,
        GRID[2:],
        GRID.T,
        GRID[::-1, ::-2],
        GRID[:0],
        GRID[1, 1, ...],
        GRID[:, 1:2],
        np.broadcast_to(GRID[0], (2, 6)),
    ],
)
def test_a_feed_may_have_any_strides(array: Any) -> None:
    session = ferrule.InferenceSession(identity(), device="cpu")
    for feed in (Foreign(array), array.__dlpack__(max_version=(1, 0)), session.upload(Foreign(array))):
        assert_array_equal(session.run(None, {"x": feed})[0], array, strict=True)


def test_memory_lives_as_long_as_its_last_user_and_no_longer() -> None:
    array = GRID.copy()
    alive = weakref.ref(array)
    ferrule.InferenceSession(identity()).run(None, {"x": Foreign(array)})
    value = OrtValue.from_dlpack(array)
    users = [value.__dlpack__(), value.__dlpack__(max_version=(1, 0)), np.from_dlpack(value)]
    del array, value
    while users:
        gc.collect()
        assert alive() is not None
        users.pop()
    assert alive() is None


def test_read_only_memory_stays_so() -> None:
    array = np.frombuffer(GRID.tobytes(), np.float32)
    value = OrtValue.from_dlpack(array)
    assert not value.numpy().flags.writeable and not np.from_dlpack(value).flags.writeable
    assert not np.shares_memory(np.from_dlpack(Legacy(value)), array)
    with pytest.raises(InputError, match="read-only"):
        value.update_inplace(GRID)


def test_a_copy_is_made_when_asked_for_or_needed(device: str) -> None:
    value = OrtValue.ortvalue_from_numpy(GRID.copy(), device)
    kept = ferrule.InferenceSession(identity(), device=device).upload(GRID)
    for copy in (np.from_dlpack(value, device="cpu", copy=True), np.from_dlpack(kept)):
        assert_array_equal(copy, GRID)
        copy[:] = 0
    assert_array_equal(value, GRID)
    assert_array_equal(kept, GRID)
    with pytest.raises(BufferError, match="only as a copy"):
        np.from_dlpack(kept, copy=False)


def test_vulkan_memory_is_not_shared() -> None:
    with pytest.raises(BufferError, match="GPU's memory"):
        np.from_dlpack(OrtValue.ortvalue_from_numpy(GRID, "vulkan"))


def test_what_cannot_be_shared_is_refused() -> None:
    capsule = GRID.__dlpack__()
    OrtValue.from_dlpack(capsule)
    for tensor, error, cause in [
        (capsule, InputError, "taken already"),
        (GRID.T, InputError, "contiguous"),
        (GRID.astype(np.complex64), InputError, "type 5"),
        (Negated(GRID), BufferError, "resolve_neg"),
        (OnCuda(GRID), UnsupportedError, "only host memory"),
        ([1.0], TypeError, "list does not support DLPack"),
    ]:
        with pytest.raises(error, match=cause):
            OrtValue.from_dlpack(tensor)
    with pytest.raises(UnsupportedError, match=r'input "x".*only host memory'):
        ferrule.InferenceSession(identity()).run(None, {"x": OnCuda(GRID)})


def test_a_library_may_copy_a_feed_from_its_device() -> None:
    class Copying(OnCuda):
        def __array__(self, dtype: None = None, copy: None = None) -> Any:
            return self.tensor

    assert_array_equal(ferrule.InferenceSession(identity()).run(None, {"x": Copying(GRID)})[0], GRID)
