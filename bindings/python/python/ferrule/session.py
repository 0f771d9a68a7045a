"""A model that is ready to run."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from numpy.typing import ArrayLike

from . import _native, compat
from ._settings import Settings, locate
from .errors import FallbackWarning, InputError
from .reports import Device, Kernel, ModelMetadata, NodeArg, Profile, Split


class InferenceSession:
    """An ONNX model or a `.ferrule` module, compiled for a device. Any number of threads may run it at once.

    Its pickle holds the model's path or bytes and these arguments, and compiles again as it is loaded.

    Args:
        path_or_bytes: The model's file, or its content.
        sess_options: ONNX Runtime's way to give `threads`, and to have the model written to a file.
        providers: ONNX Runtime's way to give `device`: the first one that is available is used.
        provider_options: The options of each provider. Only `device_id` is read.
        device: "auto" (the default: the best real GPU, else the CPU), "cpu", "vulkan", "vulkan:N" or "reference".
            Several, with commas between, are an order of fallbacks or the devices of a `split`.
        threads: For each CPU device. The default is its share of the physical cores.
        precision: "auto" rounds only what a quantised format's own runtime does, and "f32" nothing. "f16" and "bf16"
            let matmuls, convolutions and attention use operands of that type.
        strict: Makes it an error, not a warning, if work would fall back to another device.
        tune: How thoroughly to autotune kernels, in the first run with new sizes. Results are cached on disk.
        split: Splits the model over the devices: "pipeline", "tensor", "data", "auto", or a mesh such as
            "data=2,tensor=2".
        micro_batches: The number of micro-batches in a pipeline.
        function: The function of a module that has several.
        memory_budget: The most bytes that the session may allocate, on the host and its devices together.
        timeout: The most seconds that compiling may take, and each run.
        seed: Seeds the random operators, so that results are reproducible. The default is that of `set_seed`.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: compat.SessionOptions | None = None,
        providers: Sequence[compat.Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        device: str | None = None,
        threads: int | None = None,
        precision: Literal["auto", "f32", "f16", "bf16"] = "auto",
        strict: bool = False,
        tune: Literal["off", "quick", "exhaustive"] = "off",
        split: str | None = None,
        micro_batches: int | None = None,
        function: str | None = None,
        memory_budget: int | None = None,
        timeout: float | None = None,
        seed: int | None = None,
    ) -> None:
        if isinstance(providers, str):
            providers = [providers]
        if providers and provider_options and len(providers) != len(provider_options):
            raise InputError("provider_options must have one entry for each provider")
        if device is None:
            device = compat.device_for(providers, provider_options) if providers else "auto"
        if threads is None and sess_options is not None:
            threads = sess_options.intra_op_num_threads or None
        settings = Settings(
            model=locate(path_or_bytes),
            function=function,
            device=device,
            threads=threads,
            split=split,
            micro_batches=micro_batches,
            precision=precision,
            strict=strict,
            tune=tune,
            memory_budget=memory_budget,
            timeout=timeout,
            seed=compat.default_seed() if seed is None else seed,
        )
        self.__setstate__(settings)
        if sess_options is not None and sess_options.optimized_model_filepath:
            self._session.save(os.fspath(sess_options.optimized_model_filepath))

    def __getstate__(self) -> Settings:
        return self._settings

    def __setstate__(self, settings: Settings) -> None:
        self._settings = settings
        self._session = _native.Session(settings)
        self._warn_about_fallbacks(stacklevel=4)

    def _warn_about_fallbacks(self, stacklevel: int) -> None:
        # A model whose graph depends on its inputs is compiled in its first run.
        self._checked_fallbacks = self._session.is_compiled()
        fallbacks = [split for split in self.splits() if split.is_fallback]
        if fallbacks:
            operators = sum((Counter(split.operators) for split in fallbacks), Counter[str]())
            listed = ", ".join(f"{name} ({count})" for name, count in operators.items())
            warnings.warn(f"falling back to {fallbacks[0].device} for {listed}", FallbackWarning, stacklevel=stacklevel)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: compat.RunOptions | None = None,
        *,
        keep: Sequence[str] = (),
        timeout: float | None = None,
    ) -> list[Any]:
        """Computes the named outputs, or all of them, as new arrays. Those in `keep` stay on the device, as `Value`s.

        A feed is an array of the model's type, a `Value`, or Python's numbers. A sequence is a list of those, and
        an empty optional is None. A contiguous array is read in place, so do not change it until the run ends.
        `timeout`, in seconds, and `run_options.terminate` stop this run and no other.
        """
        feeds = input_feed if type(input_feed) is dict else dict(input_feed)
        cancel = None if run_options is None else run_options._interrupt
        outputs = self._session.run(output_names or (), feeds, keep, cancel, timeout)
        if not self._checked_fallbacks:
            self._warn_about_fallbacks(stacklevel=3)
        return outputs

    def upload(self, array: ArrayLike) -> _native.Value:
        """Copies an array to the session's device, where it can feed many runs."""
        return self._session.upload(array)

    def profile(self, input_feed: Mapping[str, Any]) -> Profile:
        """Runs the model a few times, and times each kernel and transfer."""
        fields = self._session.profile(dict(input_feed))
        fields["kernels"] = [Kernel(**kernel) for kernel in fields["kernels"]]
        return Profile(**fields)

    def splits(self) -> list[Split]:
        """The partitions in execution order: one if a single device runs everything, perhaps none before a run."""
        return [Split(**split) for split in self._session.splits()]

    def devices(self) -> list[Device]:
        """The session's device, then those that it may fall back to."""
        return [Device(**device) for device in self._session.devices()]

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run needs."""
        return [NodeArg(**port) for port in self._session.ports()[0] if not port["optional"]]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a run may leave out."""
        return [NodeArg(**port) for port in self._session.ports()[0] if port["optional"]]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which a run gives them."""
        return [NodeArg(**port) for port in self._session.ports()[1]]

    def get_modelmeta(self) -> ModelMetadata:
        """What the model's file says about itself."""
        header, properties = self._session.metadata()
        return ModelMetadata(
            producer_name=header.get("producer_name", ""),
            graph_name=header.get("graph.name", ""),
            domain=header.get("domain", ""),
            description=header.get("doc_string", ""),
            graph_description=header.get("graph.doc_string", ""),
            version=int(header.get("model_version", 0)),
            custom_metadata_map=properties,
        )

    def get_providers(self) -> list[str]:
        """The session's devices, under the names of providers."""
        return [compat.VULKAN, compat.CPU] if "vulkan" in self.devices()[0].id else [compat.CPU]
