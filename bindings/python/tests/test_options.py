"""ONNX Runtime's options, providers and other ways to run."""

from __future__ import annotations

import copy
import json
import pickle
import queue
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_array_equal
from onnx import numpy_helper

import ferrule
from ferrule import DeviceError, InputError, ModelError, UnsupportedError, compat
from models import ARITHMETIC, COUNTER, UPSCALER, parse, profiling

ROW = np.ones((1, 3), np.float32)
FEED = {"a": ROW, "b": ROW}
both = pytest.mark.parametrize("ort", [ferrule, onnxruntime], ids=["ferrule", "onnxruntime"])

# Compiling ahead for plugin providers, packages of such models, writing adapters, and the classes beneath others.
ABSENT = ("AdapterFormat", "ModelCompiler", "ModelPackage", "OrtCompileApiFlags", "OrtEpContext", "OrtExternalInit")
INTERNAL = ("OrtSparseFormat", "OrtSyncStream", "SessionIOBinding")


def test_it_has_the_names_of_onnx_runtime() -> None:
    public = [name for name, item in vars(onnxruntime).items() if callable(item) and not name.startswith("_")]
    assert [name for name in public if not name.startswith(ABSENT + INTERNAL) and name not in ferrule.__all__] == []
    for kind in ("InferenceSession", "IOBinding", "OrtValue", "OrtDevice", "RunOptions", "SessionOptions"):
        lacking = set(dir(getattr(onnxruntime, kind))) - set(dir(getattr(ferrule, kind)))
        assert [name for name in lacking if not name.startswith("_") and "ep_context" not in name] == []
    for name in public:
        for member, value in getattr(getattr(onnxruntime, name), "__members__", {}).items():
            assert name not in ferrule.__all__ or getattr(ferrule, name)[member] == int(value)


def test_it_needs_only_numpy() -> None:
    script = f"""
import sys
sys.modules.update(onnxruntime=None, onnx=None, ml_dtypes=None)
import ferrule
ferrule.InferenceSession({str(UPSCALER)!r}, device="cpu")
bf16 = ferrule.OrtValue.ortvalue_from_shape_and_type([2], 16)
print(ferrule.OrtValue.from_dlpack(bf16).data_type())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "tensor(bfloat16)"


@both
def test_free_dimensions_are_fixed(ort: Any) -> None:
    model = onnx.load_from_string(parse("g (float[n, m, 3] x) => (float[a, b, c] y) { y = Concat<axis = 0>(x, x) }"))
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_TIME"
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    options.add_free_dimension_override_by_name("absent", 9)
    options.add_free_dimension_override_by_denotation("data_time", 5)
    session = ort.InferenceSession(model.SerializeToString(), options)
    assert (session.get_inputs()[0].shape, session.get_outputs()[0].shape) == ([2, 5, 3], [4, 5, 3])
    with pytest.raises(Exception, match=r"Got: 1 Expected: 2|declares \[2, 5, 3\]"):
        session.run(None, {"x": np.ones((1, 5, 3), np.float32)})
    model.graph.input[0].type.tensor_type.shape.dim[2].denotation = "DATA_TIME"
    with pytest.raises(Exception, match="override"):
        ort.InferenceSession(model.SerializeToString(), options)


def adding(folder: Path) -> bytes:
    """A model that adds `[1, 2, 3]`, which is in the file `w.bin`."""
    model = onnx.load_from_string(parse("g (float[n, 3] x) => (float[n, 3] y) { y = Add(x, w) }"))
    model.graph.initializer.append(numpy_helper.from_array(np.array([1, 2, 3], np.float32), "w"))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    return (folder / "model.onnx").read_bytes()


@both
def test_weights_come_from_the_options(ort: Any, tmp_path: Path) -> None:
    model, other = adding(tmp_path), np.array([4, 5, 6], np.float32)
    value = ort.OrtValue.ortvalue_from_numpy(other)
    in_folder, in_memory, by_name, replaced = (ort.SessionOptions() for _ in range(4))
    in_folder.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    in_memory.add_external_initializers_from_files_in_memory(["w.bin"], [other], [other.nbytes])
    by_name.add_external_initializers(["w"], [value])
    replaced.add_initializer("w", value)
    replaced.add_initializer("of another model", value)
    for source, options, weight in [
        (model, in_folder, [1, 2, 3]),
        (model, in_memory, other),
        (model, by_name, other),
        (tmp_path / "model.onnx", replaced, other),
    ]:
        session = ort.InferenceSession(source, options)
        if ort is ferrule:
            session = pickle.loads(pickle.dumps(session))
        assert_array_equal(session.run(None, {"x": ROW})[0], ROW + np.asarray(weight))


def test_options_that_cannot_be_met_are_refused(tmp_path: Path) -> None:
    model, module = adding(tmp_path), tmp_path / "a.ferrule"
    ferrule.InferenceSession(ARITHMETIC, ferrule.SessionOptions(optimized_model_filepath=module))
    wide = ferrule.OrtValue.ortvalue_from_numpy(np.ones(4, np.float32))
    cases: list[tuple[Any, str, tuple[Any, ...], type[Exception], str]] = [
        (model, "add_external_initializers", (["w"], [wide]), ModelError, r"f32 \[4\] was given"),
        (model, "add_external_initializers_from_files_in_memory", (["w.bin"], [b"12"], [2]), ModelError, "truncated"),
        (tmp_path / "model.onnx", "add_initializer", ("w", wide), ModelError, r"not f32 \[4\]"),
        (module, "add_free_dimension_override_by_name", ("n", 1), UnsupportedError, "not a module"),
        (ARITHMETIC, "add_free_dimension_override_by_name", ("n", -1), InputError, "negative"),
        (ARITHMETIC, "add_session_config_entry", ("session.load_model_format", "ORT"), UnsupportedError, "ORT format"),
        (ARITHMETIC, "add_session_config_entry", ("ep.context_enable", "1"), UnsupportedError, "EPContext"),
        (ARITHMETIC, "register_custom_ops_library", ("libops.so",), UnsupportedError, "libops"),
        (ARITHMETIC, "set_load_cancellation_flag", (True,), ferrule.CancelledError, "cancel"),
        (ARITHMETIC, "add_provider", (compat.FERRULE, {"colour": "red"}), InputError, "no option 'colour'"),
        (ARITHMETIC, "add_provider", (compat.FERRULE, {"threads": "many"}), InputError, "cannot be 'many'"),
    ]
    for source, method, arguments, error, cause in cases:
        options = ferrule.SessionOptions()
        with pytest.raises(error, match=cause):
            getattr(options, method)(*arguments)
            ferrule.InferenceSession(source, options)


@both
def test_config_entries_are_kept(ort: Any) -> None:
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    session = ort.InferenceSession(ARITHMETIC, options)
    assert session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert run_options.get_run_config_entry("memory.enable_memory_arena_shrinkage") == "cpu:0"
    assert session.run(["sum"], FEED, run_options)[0].tolist() == [[2, 2, 2]]
    with pytest.raises(RuntimeError, match="absent"):
        options.get_session_config_entry("absent")


def test_an_entry_forbids_the_fallback_from_vulkan(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("FERRULE_VULKAN_MASK", "i16")
    model = parse("g (int16[2] x) => (int16[2] y) { y = Abs(x) }")
    with pytest.warns(ferrule.FallbackWarning, match="Abs") as caught:
        session = ferrule.InferenceSession(model, device="vulkan")
    assert caught[0].filename == __file__
    (part,) = session.get_provider_graph_assignment_info()
    assert (part.ep_name, [node.op_type for node in part.get_nodes()]) == (compat.CPU, ["Abs"])
    options = ferrule.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(UnsupportedError, match="Abs"):
        ferrule.InferenceSession(model, copy.deepcopy(options), device="vulkan")


def test_providers_are_changed_to_vulkan_and_back() -> None:
    session = ferrule.InferenceSession(ARITHMETIC, providers=[compat.CPU], provider_options=[{"use_arena": 1}])
    assert session.get_provider_options() == {compat.CPU: {"use_arena": "1"}}
    session.set_providers([(compat.FERRULE, {"device": "vulkan", "threads": 3})])
    assert session.get_providers() == [compat.VULKAN, compat.CPU] and "3 threads" in session.devices()[1].features
    with pytest.raises(DeviceError, match="tpu"):
        session.set_providers([compat.FERRULE], [{"device": "tpu"}])
    assert session.profile(FEED).kernels[0].device.startswith("vulkan")
    session.set_providers([(compat.CPU, {"gpu_mem_limit": 100_000})])
    with pytest.raises(ferrule.BudgetError):
        session.run(None, dict.fromkeys("ab", np.ones((100_000, 3), np.float32)))
    assert session.get_providers() == [compat.CPU]


def test_policies_and_devices_choose_a_provider(monkeypatch: pytest.MonkeyPatch) -> None:
    # A discrete GPU that cannot be opened tells which device a session has asked for.
    gpus = [ferrule.Device(f"vulkan:{n}", "", True, [], None, None, n == 99) for n in (98, 99)]
    monkeypatch.setattr(compat, "devices", lambda: gpus)
    cpu, discrete, _ = ferrule.get_ep_devices()
    assert (cpu.ep_name, discrete.device.type) == (compat.CPU, ferrule.OrtHardwareDeviceType.GPU)
    by_device, by_delegate, by_policy = (ferrule.SessionOptions() for _ in range(3))
    assert not by_device.has_providers()
    by_device.add_provider_for_devices([discrete], {})
    by_delegate.set_provider_selection_policy_delegate(
        lambda devices, model, *_: devices[1:] if model["graph.name"] == "arithmetic" else []
    )
    for options in (by_device, by_delegate):
        with pytest.raises(DeviceError, match="vulkan:99"):
            ferrule.InferenceSession(ARITHMETIC, options)
    by_policy.set_provider_selection_policy(ferrule.OrtExecutionProviderDevicePolicy.PREFER_CPU)
    assert by_policy.has_providers() and ferrule.InferenceSession(ARITHMETIC, by_policy).devices()[0].id == "cpu"


def test_a_fallback_must_be_asked_for() -> None:
    with pytest.warns(ferrule.FallbackWarning, match="vulkan:99"):
        session = ferrule.InferenceSession(ARITHMETIC, device="vulkan:99", enable_fallback=1)

    class Lost:
        def run(self, *arguments: Any) -> None:
            raise ferrule.DeviceLostError("the device was lost")

    session._session = Lost()
    with pytest.raises(ferrule.DeviceLostError):
        session.run(None, FEED)
    session.enable_fallback()
    with pytest.warns(ferrule.FallbackWarning, match="was lost"):
        assert session.run(["sum"], FEED)[0].tolist() == [[2, 2, 2]]


def test_threads_come_from_the_model_or_the_process() -> None:
    config = json.dumps(json.dumps({"session_options": {"intra_op_num_threads": 3}}))
    model = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }", f', metadata_props: ["ort_config": {config}]')
    with pytest.warns(UserWarning, match="no keyword provider"):
        session = ferrule.InferenceSession(model, device="cpu", read_config_from_model=1, provider="a misspelling")
    assert "3 threads" in session.devices()[0].features
    ferrule.set_global_thread_pool_sizes(5)
    session = ferrule.InferenceSession(model, ferrule.SessionOptions(use_per_session_threads=False), device="cpu")
    ferrule.set_global_thread_pool_sizes(0)
    assert "5 threads" in session.devices()[0].features


@both
def test_a_profile_has_the_nodes_of_each_run(ort: Any, tmp_path: Path) -> None:
    options = ort.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "a")
    session = ort.InferenceSession(ARITHMETIC, options, providers=[compat.CPU])
    for _ in range(2):
        session.run(None, FEED)
    path = Path(session.end_profiling())
    events = json.loads(path.read_text())
    runs = [event for event in events if event["name"] == "model_run"]
    nodes = [event for event in events if event["cat"] == "Node" and event["name"].endswith("_kernel_time")]
    assert sorted("+".join(node["args"]["op_name"] for node in nodes).split("+")) == ["Add", "Add", "Mul", "Mul"]
    assert all(node["args"]["provider"] == compat.CPU for node in nodes)
    assert len(runs) == 2 and runs[0]["ts"] <= nodes[0]["ts"] <= runs[1]["ts"] <= nodes[-1]["ts"]
    assert path.name.startswith("a_") and session.end_profiling() == "" and session.get_profiling_start_time_ns() > 0


def test_a_profile_that_is_not_ended_is_written_too(tmp_path: Path) -> None:
    for _ in range(2):
        ferrule.InferenceSession(ARITHMETIC, profiling(tmp_path)).run(None, FEED)
    assert [json.loads(path.read_text())[-1]["name"] for path in tmp_path.iterdir()] == ["model_run"] * 2
    with pytest.raises(InputError, match="cannot write the profile"):
        ferrule.InferenceSession(ARITHMETIC, profiling(tmp_path / "absent"))


@both
def test_an_asynchronous_run_calls_back_from_another_thread(ort: Any) -> None:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(ARITHMETIC, options)
    calls: queue.Queue[Any] = queue.Queue()
    session.run_async(["sum"], FEED, lambda *given: calls.put((threading.get_ident(), *given)), "mine")
    thread, (total,), user_data, error = calls.get(timeout=60)
    assert (total.tolist(), user_data, error) == ([[2, 2, 2]], "mine", "") and thread != threading.get_ident()
    session.run_async(None, {"a": ROW, "b": ROW.astype(int)}, lambda *given: calls.put(given), None)
    outputs, _, error = calls.get(timeout=60)
    assert outputs == [] and "64" in error
    with pytest.raises(ValueError, match="missing"):
        session.run_async(None, {"a": ROW}, print, None)


def test_an_asynchronous_run_is_terminated() -> None:
    request = ferrule.RunOptions()
    errors: queue.Queue[str] = queue.Queue()
    endless = {"passes": 2**62, "start": 0}
    ferrule.InferenceSession(COUNTER).run_async(None, endless, lambda *given: errors.put(given[2]), None, request)
    request.terminate = True
    assert "cancel" in errors.get(timeout=60)


def test_an_adapter_feeds_its_parameters(tmp_path: Path, device: str) -> None:
    model = parse("""
        lora (float[n, 3] x, float[3, rank] down, float[rank, 3] up) => (float[n, 3] y)
            <float[3, 1] down = {0, 0, 0}, float[1, 3] up = {0, 0, 0}> {
            low = MatMul(x, down)
            change = MatMul(low, up)
            y = Add(x, change)
        }""")
    down, path = np.arange(6, dtype=np.float32).reshape(3, 2), tmp_path / "a.onnx_adapter"
    parameters = {"down": down, "up": down.T.copy()}
    writer = onnxruntime.AdapterFormat()
    writer.set_parameters({name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in parameters.items()})
    writer.export_adapter(str(path))
    adapter, request = ferrule.LoraAdapter(), ferrule.RunOptions()
    adapter.Load(path)
    request.add_active_adapter(adapter)
    session = ferrule.InferenceSession(model, device=device)
    assert_array_equal(session.run(None, {"x": ROW}, request)[0], ROW + ROW @ down @ down.T)
    assert_array_equal(session.run(None, {"x": ROW})[0], ROW)
    whole = path.read_bytes()
    for length in range(0, len(whole) - 8, 8):
        path.write_bytes(whole[:length])
        with pytest.raises(ModelError, match="no readable adapter"):
            adapter.Load(path)


def test_tuning_results_pass_to_another_session(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))
    model = parse("g (float[64, 64] a, float[64, 64] b) => (float[64, 64] y) { y = MatMul(a, b) }")
    tuned, other = (ferrule.InferenceSession(model, device="cpu", tune=tune) for tune in ("quick", "off"))
    tuned.run(None, dict.fromkeys("ab", np.ones((64, 64), np.float32)))
    assert other.get_tuning_results() == []
    other.set_tuning_results(json.loads(json.dumps(tuned.get_tuning_results())))
    assert other.get_tuning_results() == tuned.get_tuning_results() != []


def test_a_name_on_the_hub_is_read_from_its_cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    repository, commit = tmp_path / "models--ann--adder", "0" * 40
    for folder in (repository / "refs", repository / "snapshots" / commit):
        folder.mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    adding(repository / "snapshots" / commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    options = ferrule.SessionOptions()
    options.add_free_dimension_override_by_name("n", 1)
    for session in (
        ferrule.InferenceSession("hf:ann/adder"),
        ferrule.InferenceSession("hf:ann/adder/model.onnx", options),
    ):
        assert pickle.loads(pickle.dumps(session)).run(None, {"x": ROW})[0].tolist() == [[2, 3, 4]]
    with pytest.raises(ModelError, match=r"hf:ann/absent.*HF_HUB_OFFLINE"):
        ferrule.InferenceSession("hf:ann/absent")
