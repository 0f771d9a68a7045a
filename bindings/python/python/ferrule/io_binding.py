"""Inputs and outputs that are tied to their memory for many runs."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike, DTypeLike

from . import _arrays, _native, compat, memory
from ._native import Buffer, Value
from .errors import InputError, UnsupportedError
from .ort_value import HANDLES, OrtValue, by_handle

if TYPE_CHECKING:
    from .session import InferenceSession


@dataclass(frozen=True)
class _Window:
    """The first elements of a value on a GPU, in a shape of their own."""

    value: OrtValue
    place: memory.Place
    shape: list[int]


class IOBinding:
    """The inputs and the outputs of `run_with_iobinding`. `OrtValue` says what the device types mean.

    A run reads each input as it is then. An output that has no memory is a new value after each run, of any shape.
    """

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        # An output's memory, or else the place for a new value.
        self._outputs: dict[str, OrtValue | _Window | memory.Place | None] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: ArrayLike) -> None:
        """Binds anything that `run` takes."""
        self._inputs[self._known(name, self._session._input_names, "input")] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[self._known(name, self._session._input_names, "input")] = _checked(ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: int | DTypeLike,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds host memory that the caller keeps alive, or on a GPU the `data_ptr` of an `OrtValue`."""
        bound = _at(buffer_ptr, device_type, device_id, element_type, shape)
        self._inputs[self._known(name, self._session._input_names, "input")] = bound

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: int | DTypeLike | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Asks for an output on a device, or in the memory at `buffer_ptr`, which is as for `bind_input`."""
        if buffer_ptr is None:
            self._bind_output(name, memory.place(device_type, device_id))
            return
        if element_type is None or shape is None:
            raise InputError("a buffer_ptr needs an element_type and a shape")
        bound = _at(buffer_ptr, device_type, device_id, element_type, shape)
        if isinstance(bound, _Window) and math.prod(bound.shape) != math.prod(bound.value.shape()):
            raise UnsupportedError(f"on a GPU an output must fill its value, which {bound.shape} does not")
        self._bind_output(name, bound)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Asks for an output in a value of its type and shape, which may be bound to an input too."""
        _checked(ortvalue)._numbers()
        place = ortvalue._place
        self._bind_output(name, _Window(ortvalue, place, ortvalue.shape()) if place else ortvalue)

    def get_outputs(self) -> list[OrtValue]:
        """The outputs of the last run, in the order in which they were first bound."""
        return [self._results[name] for name in self._outputs]

    def get_outputs_as_ortvaluevector(self) -> list[OrtValue]:
        """The same list, which serves wherever ONNX Runtime takes a vector."""
        return self.get_outputs()

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Copies of them, as `run` gives them."""
        return [_copy(value._content) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Has nothing to wait for: every copy has ended when its call returns."""

    def synchronize_outputs(self) -> None:
        """Has nothing to wait for: a run has ended when it returns."""

    @staticmethod
    def _known(name: str, names: Any, role: str) -> str:
        if name not in names:
            raise InputError(f"the model has no {role} {name!r}; its {role}s are {list(names)}")
        return name

    def _bind_output(self, name: str, bound: OrtValue | _Window | memory.Place | None) -> None:
        self._known(name, self._session._output_types, "output")
        self._outputs[name] = bound
        value = bound.value if isinstance(bound, _Window) else bound
        self._results[name] = value if isinstance(value, OrtValue) else OrtValue(None)

    def _run(self, run_options: compat.RunOptions | None) -> None:
        if not self._outputs:
            raise InputError("no output is bound")
        session = self._session
        feeds = {name: _feed(bound) for name, bound in self._inputs.items()}
        buffers = {name: bound._content for name, bound in self._outputs.items() if isinstance(bound, OrtValue)}
        keep = []
        for name, bound in self._outputs.items():
            place = bound.place if isinstance(bound, _Window) else bound
            is_tensor = session._output_types[name].startswith("tensor(")
            if is_tensor and isinstance(place, memory.Place) and place.gpu.id == session._device:
                keep.append(name)
        outputs = session._run(list(self._outputs), feeds, run_options, keep, buffers, None)
        for (name, bound), content in zip(self._outputs.items(), outputs, strict=True):
            self._results[name] = self._deliver(name, bound, content)

    def _deliver(self, name: str, bound: OrtValue | _Window | memory.Place | None, content: Any) -> OrtValue:
        """The value of an output. Only tensors of numbers go to a GPU."""
        if isinstance(bound, OrtValue):
            return bound
        place = bound.place if isinstance(bound, _Window) else bound
        if place is None or not isinstance(content, (Buffer, Value)):
            result = OrtValue(content, None, self._session._output_types[name])
        else:
            result = OrtValue(place.gpu.upload(content) if isinstance(content, Buffer) else content, place)
        if not isinstance(bound, _Window):
            return result
        if result.data_type() != bound.value.data_type() or result.shape() != bound.shape:
            raise InputError(f"output {name!r} is {result}, but is bound to {bound.value.data_type()} {bound.shape}")
        bound.value.update_inplace(result)
        return bound.value if bound.shape == bound.value.shape() else result


def _checked(value: OrtValue) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise TypeError(f"expected an OrtValue, not {type(value).__name__}")
    return value


def _at(
    pointer: int, device_type: str, device_id: int, element_type: int | DTypeLike, shape: Sequence[int]
) -> OrtValue | _Window:
    """What a pointer stands for."""
    pointer = operator.index(pointer)
    sizes = _arrays.sizes(shape)
    if device_type.lower() == "cpu":
        if not 0 <= pointer < 2**64 or HANDLES.start <= pointer < HANDLES.stop:
            raise InputError(f"{pointer:#x} is no address on the CPU")
        return OrtValue(Buffer.at(pointer, element_type, sizes))
    value = by_handle(pointer)
    if value is None or value._place is None:
        raise UnsupportedError(
            f"{pointer:#x} is not the data_ptr of a living OrtValue, and Vulkan cannot use another library's GPU memory"
        )
    if _native.element_type(element_type) != value.element_type() or math.prod(sizes) > math.prod(value.shape()):
        raise InputError(f"the pointer is that of {value}, which does not hold {element_type} {sizes}")
    return _Window(value, value._place, sizes)


def _feed(bound: Any) -> Any:
    return bound.place.gpu.prefix(bound.value._content, bound.shape) if isinstance(bound, _Window) else bound


def _copy(content: Any) -> Any:
    if isinstance(content, list):
        return [_copy(item) for item in content]
    if isinstance(content, (Buffer, Value)):
        return content.numpy() if isinstance(content, Value) else content.numpy().copy()
    return None if content is None else content.copy()
