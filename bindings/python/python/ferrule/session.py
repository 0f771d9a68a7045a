"""A model that is ready to run."""

from __future__ import annotations

import copy
import os
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from numpy.typing import ArrayLike, DTypeLike

from . import _background, _configuration, _native, compat, ep_devices
from ._profiler import Profiler
from ._settings import Settings, locate
from .errors import DeviceError, FallbackWarning, InputError
from .io_binding import IOBinding
from .memory import OrtDevice, OrtDeviceMemoryType, OrtMemoryInfo, memory_info
from .ort_value import OrtValue
from .reports import Device, Kernel, ModelMetadata, NodeArg, OrtEpAssignedNode, OrtEpAssignedSubgraph, Profile, Split
from .stream import State, Stream, is_tied, parse_ties

# A call into the extension, which takes the feeds, the cancel handle and the list for a profile's events.
_NativeRun = Callable[[dict[str, Any], _native.Interrupt | None, list[dict[str, Any]] | None], list[Any]]


class InferenceSession:
    """An ONNX model or a `.ferrule` module, compiled for a device. Any number of threads may run it at once.

    Its pickle holds the model's path or bytes and these arguments, and compiles again as it is loaded.

    Args:
        path_or_bytes: The model's file, its content, or "hf:OWNER/REPO[@REVISION][/FILE]".
        sess_options: ONNX Runtime's options.
        providers: ONNX Runtime's way to give `device`: the first one that is available is used.
        provider_options: The options of each provider. Those of ferrule's own are the keywords below, which go first.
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
        enable_fallback: Moves to the CPU, with a warning, if the device cannot be opened or fails in a run.
        read_config_from_model: Takes the threads and profiling from the model's property "ort_config".
        disabled_optimizers: Has no effect, since ferrule runs none of ONNX Runtime's optimisers.
        kwargs: Ignored, as in ONNX Runtime, but with a warning.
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
        enable_fallback: bool | int = False,
        read_config_from_model: bool | int = False,
        disabled_optimizers: Iterable[str] | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs:
            warnings.warn(f"InferenceSession has no keyword {', '.join(kwargs)}, and ignores it", stacklevel=2)
        if not isinstance(sess_options, compat.SessionOptions | None):
            raise TypeError(f"sess_options must be ferrule's SessionOptions, not {type(sess_options)}")
        model = locate(path_or_bytes)
        options = compat.SessionOptions() if sess_options is None else copy.copy(sess_options)
        settings = replace(_configuration.from_options(model, options), function=function)
        if int(read_config_from_model):
            options = _configuration.with_model_config(options, settings)
            settings = replace(_configuration.from_options(model, options), function=function)
        keywords = {
            "threads": threads,
            "precision": precision,
            "strict": strict,
            "tune": tune,
            "split": split,
            "micro_batches": micro_batches,
            "memory_budget": memory_budget,
            "timeout": timeout,
            "seed": seed,
        }
        self._start(settings, options)
        self._keywords = {name: value for name, value in keywords.items() if value != getattr(Settings, name)}
        self._falls_back = bool(int(enable_fallback))
        if device is None:
            provider = _configuration.provider(settings, options, providers, provider_options)
        else:
            provider = (compat.FERRULE, {"device": device})
        try:
            self._open(*provider)
        except DeviceError as error:
            self._fall_back(error)
        if options.optimized_model_filepath:
            self._session.save(os.fspath(options.optimized_model_filepath))
        if options.enable_profiling:
            self._start_profiling(options.profile_file_prefix)

    def __getstate__(self) -> Settings:
        return self._settings

    def __setstate__(self, settings: Settings) -> None:
        self._start(settings, compat.SessionOptions())
        self._open(compat.FERRULE, {"device": settings.device})

    def _start(self, settings: Settings, options: compat.SessionOptions) -> None:
        """Sets what outlasts a change of providers."""
        self._base = settings
        self._options = options
        self._keywords = {}
        self._falls_back = False
        self._profiler: Profiler | None = None
        self._started_ns = time.monotonic_ns()
        # Libraries look for a model's other files beside this.
        self._model_path = None if isinstance(settings.model, bytes) else os.fspath(settings.model)

    def _open(self, provider: str, options: dict[str, str]) -> None:
        """Compiles the model for a provider. An error changes nothing."""
        keywords = {**compat.keywords_for(provider, options), **self._keywords}
        settings = replace(self._base, device=compat.device_for([(provider, options)], None), **keywords)
        self._session = _native.Session(settings, self._options._load.interrupt)
        self._settings = settings
        self._provider_options = options
        self._device = self.devices()[0].id
        inputs, outputs = self._session.ports()
        self._input_names = dict.fromkeys(port["name"] for port in inputs).keys()
        self._output_types: dict[str, str] = {port["name"]: port["type"] for port in outputs}
        self._warn_about_fallbacks(stacklevel=4)

    def _fall_back(self, error: DeviceError) -> None:
        """Moves to the CPU if that is allowed, once, and else raises the error."""
        if not self._falls_back:
            raise error
        self._falls_back = False
        warnings.warn(f"falling back to cpu: {error}", FallbackWarning, stacklevel=3)
        self.set_providers([compat.CPU])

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

        A feed is an array or any DLPack tensor of the model's type, a `Value`, an `OrtValue`, or Python's numbers.
        A sequence is a list of those, and an empty optional is None. A contiguous array is read in place, so do not
        change it until the run ends.
        `timeout`, in seconds, and `run_options.terminate` stop this run and no other.
        """
        return self._run(output_names or (), input_feed, run_options, keep, None, timeout)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: compat.RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, but gives `OrtValue`s on the CPU, which any library can take over through DLPack."""
        names = list(output_names or self._output_types)
        outputs = self._run(names, input_dict_ort_values, run_options, (), {}, None)
        return [OrtValue(output, None, self._output_types[name]) for name, output in zip(names, outputs, strict=True)]

    def run_with_iobinding(self, iobinding: IOBinding, run_options: compat.RunOptions | None = None) -> None:
        """Computes the bound outputs from the bound inputs."""
        if iobinding._session is not self:
            raise InputError("the binding belongs to another session")
        iobinding._run(run_options)

    def run_with_ortvaluevector(
        self,
        run_options: compat.RunOptions | None,
        feed_names: Sequence[str],
        feeds: Sequence[OrtValue],
        fetch_names: Sequence[str],
        fetches: list[OrtValue],
        fetch_devices: Sequence[OrtDevice],
    ) -> None:
        """Fills the values of `fetches` with the named outputs. If it is empty, it gains new ones on these devices."""
        if len(feed_names) != len(feeds) or len(fetch_names) != len(fetches or fetch_devices):
            raise InputError("there must be one value or device for each name")
        binding = self.io_binding()
        for name, value in zip(feed_names, feeds, strict=True):
            binding.bind_ortvalue_input(name, value)
        for position, name in enumerate(fetch_names):
            if fetches:
                binding.bind_ortvalue_output(name, fetches[position])
            else:
                binding.bind_output(name, fetch_devices[position]._name, fetch_devices[position].device_id())
        self.run_with_iobinding(binding, run_options)
        fetches[:] = binding.get_outputs()

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: _background.Callback,
        user_data: Any,
        run_options: compat.RunOptions | None = None,
    ) -> None:
        """Starts a `run` on another thread, which then calls `callback(outputs, user_data, error)`.

        `error` is empty after a success, and else `outputs` is.
        """
        if not callable(callback):
            raise TypeError(f"the callback must be a function, not {type(callback).__name__}")
        names = list(output_names or ())
        feeds = dict(input_feed)
        if missing := [port.name for port in self.get_inputs() if port.name not in feeds]:
            raise InputError(f"inputs are missing: {missing}")
        _background.start(lambda: self._run(names, feeds, run_options, (), None, None), callback, user_data)

    def _run(
        self,
        names: Sequence[str],
        input_feed: Mapping[str, Any],
        run_options: compat.RunOptions | None,
        keep: Sequence[str],
        buffers: dict[str, _native.Buffer] | None,
        timeout: float | None,
    ) -> list[Any]:
        def run(feeds: dict[str, Any], cancel: _native.Interrupt | None, events: list[Any] | None) -> list[Any]:
            try:
                return self._session.run(names, feeds, keep, buffers, cancel, timeout, events)
            except DeviceError as error:
                self._fall_back(error)
            return self._session.run(names, feeds, keep, buffers, cancel, timeout, events)

        return self._call(run, input_feed, run_options)

    def _call(self, run: _NativeRun, input_feed: Mapping[str, Any], run_options: compat.RunOptions | None) -> list[Any]:
        """What every kind of run does around the extension."""
        feeds = _unwrapped(input_feed)
        cancel = None
        if run_options is not None:
            if not isinstance(run_options, compat.RunOptions):
                raise TypeError(f"run_options must be ferrule's RunOptions, not {type(run_options)}")
            cancel = run_options._runs.interrupt
            for adapter in run_options._adapters:
                feeds = {**adapter._parameters, **feeds}
        profiler = self._profiler
        if profiler is None:
            outputs = run(feeds, cancel, None)
        else:
            events: list[dict[str, Any]] = []
            begun_ns = time.monotonic_ns()
            outputs = run(feeds, cancel, events)
            profiler.record("model_run", begun_ns, events)
        if run_options is not None and run_options._entries.get("memory.enable_memory_arena_shrinkage"):
            _native.free_idle_memory()
        if not self._checked_fallbacks:
            self._warn_about_fallbacks(stacklevel=5)
        return outputs

    def stream(self, state: State, *, keep: Sequence[str] = ()) -> Stream:
        """Starts a series of runs in which some outputs stay on the device, as inputs of the next.

        Args:
            state: "OUTPUT=INPUT", several of those, or a dict from outputs to inputs. A `*` stands for the same text
                in both names, as in "present.*=past_key_values.*".
            keep: Other outputs that stay on the device, and which each step gives as `Value`s.
        """
        ties = parse_ties(state)
        results = [name for name in self._output_types if name in keep or not is_tied(name, ties)]
        return Stream(self, self._session.stream(ties, keep), results)

    def io_binding(self) -> IOBinding:
        """A new binding, with nothing bound."""
        return IOBinding(self)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: int | DTypeLike,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """A tensor of zeros, which any session may use."""
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def upload(self, array: ArrayLike) -> _native.Value:
        """Copies an array to the session's device, where it can feed many runs."""
        return self._session.upload(array)

    def profile(self, input_feed: Mapping[str, Any]) -> Profile:
        """Runs the model a few times, and times each kernel and transfer."""
        fields = self._session.profile(_unwrapped(input_feed))
        fields["kernels"] = [Kernel(**kernel) for kernel in fields["kernels"]]
        return Profile(**fields)

    def _start_profiling(self, prefix: str) -> None:
        self._profiler = Profiler(prefix, self._started_ns)
        self._profiler.record("session_initialization", self._started_ns, [])
        self._write_profile = weakref.finalize(self, self._profiler.write)

    def end_profiling(self) -> str:
        """Writes the profile that `enable_profiling` asks for, and gives its file's name. Later runs are not timed.

        Without a profile, the name is empty. One that is never ended is written when the session is dropped.
        """
        if self._profiler is None:
            return ""
        self._profiler = None
        return self._write_profile() or ""

    def get_profiling_start_time_ns(self) -> int:
        """The `time.monotonic_ns` from which the profile's times count, or 0 without a profile."""
        return self._started_ns if self._options.enable_profiling else 0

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
        return list(dict.fromkeys([compat.provider_of(self._device), compat.CPU]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """For each of those, the options that it was given."""
        first, *others = self.get_providers()
        given = {key: value for key, value in self._provider_options.items() if key != "device"}
        return {first: given, **{name: {} for name in others}}

    def set_providers(
        self,
        providers: Sequence[compat.Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Compiles the model again, for the first of these that is available. Streams stay where they are."""
        provider = _configuration.provider(self._base, self._options, providers, provider_options)
        self._open(*provider)

    def enable_fallback(self) -> None:
        """Lets the next run in which the device fails move the session to the CPU, with a warning."""
        self._falls_back = True

    def disable_fallback(self) -> None:
        """Makes a device's failure a `DeviceError`, as it is at first."""
        self._falls_back = False

    def get_session_options(self) -> compat.SessionOptions:
        """A copy of the options that it was made with."""
        return copy.copy(self._options)

    def get_provider_graph_assignment_info(self) -> list[OrtEpAssignedSubgraph]:
        """The nodes of each of `splits`."""
        return [
            OrtEpAssignedSubgraph(compat.provider_of(device), [OrtEpAssignedNode(*node) for node in nodes])
            for device, nodes in self._session.assignments()
        ]

    def get_input_epdevices(self) -> list[ep_devices.OrtEpDevice]:
        """For each input, the session's first device."""
        return [ep_devices.describe(self.devices()[0])] * len(self.get_inputs())

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        """For each input, the memory from which it is read without a copy."""
        return self._memory_infos(self.get_inputs())

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        """For each output, the memory in which it can stay without a copy."""
        return self._memory_infos(self.get_outputs())

    def _memory_infos(self, ports: list[NodeArg]) -> list[OrtMemoryInfo]:
        own = ep_devices.describe(self.devices()[0]).memory_info(OrtDeviceMemoryType.DEFAULT)
        is_numeric = [port.type.startswith("tensor(") and port.type != "tensor(string)" for port in ports]
        return [own if numeric else memory_info(None) for numeric in is_numeric]

    def get_tuning_results(self) -> list[dict[str, Any]]:
        """What `tune` has found, in a form that JSON can hold."""
        results = dict(self._session.tunings())
        return [{"ep": compat.FERRULE, "validators": {}, "results": results}] if results else []

    def set_tuning_results(self, results: Sequence[Mapping[str, Any]], *, error_on_invalid: bool = False) -> None:
        """Uses them for sizes that have not run yet. Those of another device or version are never used."""
        for entry in results:
            if entry.get("ep") == compat.FERRULE:
                self._session.add_tunings(list(entry["results"].items()))
            elif error_on_invalid:
                raise InputError(f"the results of {entry.get('ep')} are not ferrule's")

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Has no effect: those options are hints for NPUs."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Has no effect: no run depends on the buffers of an earlier one."""


def _unwrapped(input_feed: Mapping[str, Any]) -> dict[str, Any]:
    return {name: feed._content if isinstance(feed, OrtValue) else feed for name, feed in input_feed.items()}
