"""ferrule behind the `onnx.backend` interface. It needs the package `onnx`.

A device is "CPU", or any of ferrule's names. Other keywords of `prepare` go to `InferenceSession`.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from ferrule import InferenceSession, InputError, devices


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, model: onnx.ModelProto | None, session: InferenceSession) -> None:
        self.session = session
        if model is None:
            self._names = [port.name for port in session.get_inputs()]
        else:
            stored = {tensor.name for tensor in model.graph.initializer}
            self._names = [info.name for info in model.graph.input if info.name not in stored]
        self._outputs = base.namedtupledict("Outputs", [output.name for output in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes the inputs by name, in order, or as a single array. Index the result by position or by name."""
        if not isinstance(inputs, Mapping):
            values = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(values) > len(self._names):
                raise InputError(f"the model's inputs are {self._names}, but {len(values)} were given")
            inputs = dict(zip(self._names, values, strict=False))
        return self._outputs(*self.session.run(None, inputs))


Model = onnx.ModelProto | str | os.PathLike[str] | bytes | InferenceSession | BackendRep


class Backend(base.Backend):
    """The class that `onnx.backend.test.BackendTest` takes. This module has its methods as functions too."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        name = device.lower()
        if name.startswith("vulkan"):
            return any(name in (each.id, each.id.partition(":")[0]) for each in devices())
        return name in ("auto", "cpu", "reference")

    @classmethod
    def prepare(cls, model: Model, device: str | None = "CPU", **kwargs: Any) -> BackendRep:
        if isinstance(model, BackendRep):
            return model
        if isinstance(model, InferenceSession):
            return BackendRep(None, model)
        # The test runner passes its tolerances along.
        options = {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")}
        options["device"] = device and device.lower()
        if isinstance(model, onnx.ModelProto):
            return BackendRep(model, InferenceSession(model.SerializeToString(), **options))
        return BackendRep(None, InferenceSession(model, **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        given = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], node.op_type, given, results), opset_imports=[opset])
        return cls.run_model(model, feeds, device, **kwargs)


def run(model: Model, inputs: Any, device: str | None = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    """Prepares a model and runs it once."""
    return Backend.prepare(model, device, **kwargs).run(inputs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
