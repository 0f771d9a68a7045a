"""Sessions beside ONNX Runtime's, and what they add."""

from __future__ import annotations

import json
import multiprocessing
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import ferrule
from ferrule import compat
from models import ARITHMETIC, UPSCALER, parse

IMAGE = np.random.default_rng(0).random((2, 3, 9, 7), np.float32)


def typical_script(ort: Any) -> Any:
    ort.set_default_logger_severity(3)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(str(UPSCALER), sess_options=options, providers=["CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]
    names = [output.name for output in session.get_outputs()]
    return session.run(output_names=names, input_feed={session.get_inputs()[0].name: IMAGE})[0]


def test_a_script_changes_only_its_import() -> None:
    assert_allclose(typical_script(ferrule), typical_script(onnxruntime), atol=1e-5, strict=True)


def test_a_model_is_described_as_onnx_runtime_does() -> None:
    header = ', producer_name: "maker", producer_version: "2", domain: "org.test", model_version: 7, doc_string: "why"'
    graph = "named (float[n, ?, 3] x, int64 k, float[1] w) => (float[n, ?, 3] y) <float[1] w = {2}> { y = Mul(x, w) }"
    model = parse(graph, header + ', metadata_props: ["labels": "cat, dog"]')
    ours, theirs = ferrule.InferenceSession(model), onnxruntime.InferenceSession(model)
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        own, other = ([(port.name, port.type, port.shape) for port in getattr(s, method)()] for s in (ours, theirs))
        assert own == other
    for name, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), name)
    assert (ours.run(None, {"x": IMAGE[0].T, "k": 0, "w": [3]})[0] == 3 * IMAGE[0].T).all()


def test_threads_come_from_either_argument() -> None:
    options = ferrule.SessionOptions(intra_op_num_threads=3)
    assert "3 threads" in ferrule.InferenceSession(ARITHMETIC, options, device="cpu").devices()[0].features
    assert "1 thread" in ferrule.InferenceSession(ARITHMETIC, options, device="cpu", threads=1).devices()[0].features


def test_options_have_the_names_of_onnx_runtime_and_no_others() -> None:
    for kind in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(ferrule, kind)(), getattr(onnxruntime, kind)
        for name in (name for name in dir(theirs) if isinstance(getattr(theirs, name), property)):
            setattr(ours, name, getattr(ours, name))
        with pytest.raises(AttributeError, match="intra_op_threads"):
            ours.intra_op_threads = 1


def test_providers_choose_among_real_gpus(monkeypatch: pytest.MonkeyPatch) -> None:
    listed = [ferrule.Device(f"vulkan:{n}", "", n > 0, [], None, None) for n in range(3)]
    monkeypatch.setattr(compat, "devices", lambda: listed)
    cuda = "CUDAExecutionProvider"
    assert ferrule.get_available_providers() == [compat.VULKAN, compat.CPU]
    assert compat.device_for([cuda, compat.CPU], None) == "auto"
    assert compat.device_for([compat.CPU, cuda], None) == "cpu"
    assert compat.device_for([(cuda, {"device_id": 1})], None) == "vulkan:2"
    assert compat.device_for([cuda], [{"device_id": "0"}]) == "vulkan:1"
    with pytest.raises(ferrule.DeviceError, match="device_id 2"):
        compat.device_for([(cuda, {"device_id": 2})], None)

    del listed[1:]
    with pytest.warns(ferrule.FallbackWarning, match=cuda):
        assert ferrule.InferenceSession(ARITHMETIC, providers=[cuda, compat.CPU]).devices()[0].id == "cpu"


def upscale(session: ferrule.InferenceSession) -> Any:
    return session.run(None, {"image": IMAGE})[0]


@pytest.mark.parametrize("model", [UPSCALER.name, UPSCALER.read_bytes()], ids=["path", "bytes"])
def test_a_pickle_keeps_the_model_and_the_settings(model: Any, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(UPSCALER.parent)
    session = ferrule.InferenceSession(model, device="cpu", threads=3)
    monkeypatch.chdir(tmp_path)
    copy = pickle.loads(pickle.dumps(session))
    assert "3 threads" in copy.devices()[0].features and (upscale(copy) == upscale(session)).all()


def test_a_session_travels_to_another_process() -> None:
    session = ferrule.InferenceSession(UPSCALER, device="cpu")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert (pool.apply(upscale, [session]) == upscale(session)).all()


def test_a_profile_times_the_kernels_of_the_split(device: str) -> None:
    session = ferrule.InferenceSession(UPSCALER, device=device, strict=True)
    profile, (split,) = session.profile({"image": IMAGE}), session.splits()
    assert split.device.startswith(device) and not split.is_fallback and split.operators["Conv"] > 1
    assert (compat.VULKAN in session.get_providers()) == (device == "vulkan")
    assert profile.kernels and all(kernel.device == split.device and kernel.nodes for kernel in profile.kernels)
    assert profile.ms > 0 and profile.diagnosis
    traced = {event["name"] for event in json.loads(profile.trace)["traceEvents"]}
    assert traced >= {kernel.name for kernel in profile.kernels}


@pytest.mark.parametrize("split", ["pipeline", "tensor", "data"])
def test_a_split_gives_the_same_answer(split: str) -> None:
    session = ferrule.InferenceSession(UPSCALER, device="cpu,cpu", split=split)
    assert_allclose(upscale(session), upscale(ferrule.InferenceSession(UPSCALER, device="cpu")), atol=1e-5)
    assert len({part.device for part in session.splits()}) == 2
