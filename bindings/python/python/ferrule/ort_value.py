"""ONNX Runtime's values: tensors that may be written, on the host or on a GPU."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _arrays, _dlpack, _native, memory
from ._native import Buffer, Value
from .errors import InputError, UnsupportedError

_STRING = 8

# Vulkan's buffers have no addresses that others could use, so a value on a GPU has a handle, which is no host address.
HANDLES = range(2**62, 2**63, 2**32)
_handles = itertools.count(HANDLES.start, HANDLES.step)
_by_handle: weakref.WeakValueDictionary[int, OrtValue] = weakref.WeakValueDictionary()


class OrtValue:
    """An input or an output: a tensor, a sequence, or an empty optional. Its class methods and runs make one.

    A tensor on the CPU shares its memory with the array that it came from, and with those that it gives. One on a GPU
    stays there from run to run. A `device_type` is "cpu", or "cuda", "dml", "webgpu" or "gpu" for a real GPU, or
    "vulkan" for any Vulkan device. An `element_type` is NumPy's type or ONNX's code.
    """

    def __init__(self, content: Any, place: memory.Place | None = None, declared: str = "") -> None:
        # A `Buffer` on the host, a `Value` in a `place`, an array of strings, a list, or None.
        self._content = content
        self._place = place
        self._declared = declared
        self._handle: int | None = None

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: NDArray[Any], /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """Shares a contiguous array on the CPU, and copies any other, or to a GPU."""
        if place := memory.place(device_type, device_id):
            return cls(place.gpu.upload(numpy_obj), place)
        array = _arrays.dense(numpy_obj, None)
        return cls(array if array.dtype == object else Buffer.of_array(array, None))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray[Any], /, onnx_element_type: int) -> OrtValue:
        """Shares an array whose elements hold the bits of another type of their size, such as bfloat16."""
        return cls(Buffer.of_array(_arrays.dense(data, None), onnx_element_type))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: int | DTypeLike,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: memory.OrtMemoryInfo | None = None,
    ) -> OrtValue:
        """A tensor of zeros."""
        if memory_info is not None:
            device_type = memory_info._device_type
            device_id = memory_info.device_id
        place = memory.place(device_type, device_id)
        zeros = Buffer.zeros(element_type, _arrays.sizes(shape))
        return cls(place.gpu.upload(zeros) if place else zeros, place)

    @classmethod
    def from_dlpack(cls, data: object, /) -> OrtValue:
        """Shares the host memory of a contiguous tensor of PyTorch, JAX or any other library, or of a capsule."""
        return cls(Buffer.of_dlpack(data))

    @classmethod
    def ort_value_from_sparse_tensor(cls, sparse_tensor: SparseTensor) -> NoReturn:
        _refuse_sparse()

    def as_sparse_tensor(self) -> NoReturn:
        raise InputError("the value is no sparse tensor")

    def has_value(self) -> bool:
        """False for an empty optional, and for a bound output before its first run."""
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, (Buffer, Value, np.ndarray))

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return self._declared.startswith("seq(tensor") and self.has_value()

    def device_name(self) -> str:
        """The `device_type` that it was made with."""
        return self._place.device_type if self._place else "cpu"

    def shape(self) -> list[int]:
        return self._describe()[0]

    def element_type(self) -> int:
        """ONNX's code for the type of the elements."""
        return self._describe()[1]

    def data_type(self) -> str:
        """Such as "tensor(float)"."""
        return f"tensor({self._describe()[2]})" if self.is_tensor() else self._declared

    def tensor_size_in_bytes(self) -> int:
        return _native.describe(self._numbers())[3]

    def data_ptr(self) -> int:
        """The address of the elements. On a GPU it is a handle, which only `IOBinding` can use."""
        tensor = self._numbers()
        if isinstance(tensor, Buffer):
            return tensor.address
        if self._handle is None:
            self._handle = next(_handles)
            _by_handle[self._handle] = self
        return self._handle

    def numpy(self) -> NDArray[Any]:
        """An array that shares the memory of a tensor on the CPU, and is a copy of one on a GPU or of a packed one."""
        return self._content if isinstance(self._content, np.ndarray) else self._numbers().numpy()

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        """Gives it the elements of another tensor, which has as many of the same type. Its bindings see them."""
        tensor = self._numbers()
        source: Any = data._content if isinstance(data, OrtValue) else data
        if self._place is None:
            assert isinstance(tensor, Buffer)
            tensor.write(source)
            return
        gpu = self._place.gpu
        is_there = isinstance(data, OrtValue) and data._place is not None and data._place.gpu.id == gpu.id
        value = source if is_there else gpu.upload(source)
        shape, element_type, name, _ = _native.describe(value)
        if element_type != self.element_type() or math.prod(shape) != math.prod(self.shape()):
            raise InputError(f"tensor({name}) {shape} does not fit {self.data_type()} {self.shape()}")
        self._content = gpu.prefix(value, self.shape())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy()
        if copy is False and (self._place is not None or (dtype is not None and array.dtype != dtype)):
            raise ValueError("this value reaches NumPy only as a copy")
        return np.array(array, dtype) if copy else np.asarray(array, dtype)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A capsule that shares the memory. A value on a GPU gives only a copy, and only if asked for one."""
        if not isinstance(self._content, (Buffer, Value)):
            raise BufferError(f"DLPack has no type for {self.data_type() or 'an empty value'}")
        if self._place is not None and dl_device is None and not copy:
            raise BufferError("a GPU's memory cannot be shared: ask for a copy on the CPU, or call numpy()")
        return _dlpack.export(self._content, stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_dlpack.VULKAN, self._place.device_id) if self._place else _dlpack.CPU

    def __repr__(self) -> str:
        shape = f" {self.shape()}" if self.is_tensor() else ""
        return f"<ferrule.OrtValue {self.data_type() or 'empty'}{shape} on {self.device_name()}>"

    def _get_c_value(self) -> OrtValue:
        """What callers hand to `from_dlpack`, because ONNX Runtime's own class long lacked `__dlpack__`."""
        return self

    def _numbers(self) -> Buffer | Value:
        if isinstance(self._content, (Buffer, Value)):
            return self._content
        raise InputError(f"the value is {self.data_type() if self.has_value() else 'empty'}, and no tensor of numbers")

    def _describe(self) -> tuple[list[int], int, str]:
        if isinstance(self._content, np.ndarray):
            return list(self._content.shape), _STRING, "string"
        return _native.describe(self._numbers())[:3]


def by_handle(handle: int) -> OrtValue | None:
    """The living value on a GPU whose `data_ptr` this is."""
    return _by_handle.get(handle)


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Gives each tensor of `dst` the elements of its counterpart, between any devices."""
    if len(src) != len(dst):
        raise InputError("there must be one destination for each source")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)


class SparseTensor:
    """No model that ferrule runs takes or gives one, so none can be made."""

    @classmethod
    def sparse_coo_from_numpy(cls, dense_shape: Any, values: Any, coo_indices: Any, ort_device: Any) -> NoReturn:
        _refuse_sparse()

    @classmethod
    def sparse_csr_from_numpy(
        cls, dense_shape: Any, values: Any, inner_indices: Any, outer_indices: Any, ort_device: Any
    ) -> NoReturn:
        _refuse_sparse()


def _refuse_sparse() -> NoReturn:
    raise UnsupportedError("sparse inputs and outputs are not supported")
