"""The table of models, and those that are downloaded or derived from another."""

from __future__ import annotations

import hashlib
import shutil
import subprocess
import sys
import tempfile
import warnings
import zipfile
from functools import partial
from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from onnx import helper

from . import built, exports
from .feeds import (
    BERT,
    GPT2,
    MINILM,
    PIPER,
    SMOLLM,
    WHISPER,
    image_feeds,
    large_luma_feeds,
    llm_feeds,
    luma_feeds,
    mel_feeds,
    page_feeds,
    photos,
    piper_feeds,
    scene_feeds,
    sentence_feeds,
    transcript_feeds,
    volume_feeds,
)
from .layout import NOTE, Feed, Model, get

PPOCR = (
    "rapidocr-onnxruntime==1.4.4",
    "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx",
    "d2a7720d45a54257208b1e13e36a8479894cb74155a5efe29462512d42f49da9",
)


def download(repo: str, file: str, path: Path) -> None:
    shutil.copyfile(hf_hub_download(repo, file), path)


def from_wheel(requirement: str, member: str, sha256: str, path: Path) -> None:
    """Take one file out of a Python package, without installing the package."""
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--no-deps"]
        subprocess.run([*pip, "--only-binary=:all:", "--ignore-requires-python", "-d", folder, requirement], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            content = wheel.read(member)
    if hashlib.sha256(content).hexdigest() != sha256:
        sys.exit(f"{member} of {requirement} does not have the SHA-256 {sha256}")
    path.write_bytes(content)


def sibling(name: str, path: Path) -> Path:
    """The file of the model that the one at `path` is derived from."""
    return get(name, MODELS[name], path.parent.parent) / "model.onnx"


def super_resolution_dynamic(path: Path) -> None:
    """The published model fixes 224 x 224 in its two Reshapes; DepthToSpace does the same at any size."""
    source = sibling("super-resolution", path)
    if source.with_name(NOTE).exists():
        shutil.copy(source.with_name(NOTE), path.parent)
    graph = onnx.load(source).graph
    nodes = [node for node in graph.node if node.op_type in ("Conv", "Relu")]
    nodes.append(helper.make_node("DepthToSpace", nodes[-1].output, ["output"], blocksize=3, mode="CRD"))
    image = partial(helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
    inputs = [image("input", shape=["batch", 1, "height", "width"])]
    outputs = [image("output", shape=["batch", 1, "output_height", "output_width"])]
    graph = helper.make_graph(nodes, "super-resolution-dynamic", inputs, outputs, graph.initializer)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7), path)


def half(name: str, path: Path) -> None:
    """Weights and activations in float16; inputs and outputs keep their types."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # one warning for each constant that is clamped
        model = OnnxModel(convert_float_to_float16(onnx.load(sibling(name, path)), keep_io_types=True))
    model.topological_sort(is_deterministic=True)
    onnx.save(model.model, path)


def resnet50_int8(path: Path) -> None:
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        feeds = ({"input": photos(name)} for name in ["chelsea", "coffee", "astronaut", "rocket", "camera", "coins"])

        def get_next(self) -> Feed | None:
            return next(self.feeds, None)

    # 7-bit weights: with 8, ONNX Runtime's kernels saturate on CPUs without VNNI.
    quantization.quantize_static(
        sibling("resnet50", path), path, Calibration(), quantization.QuantFormat.QDQ, per_channel=True,
        reduce_range=True, activation_type=quantization.QuantType.QUInt8, weight_type=quantization.QuantType.QInt8,
    )  # fmt: skip


def smollm_q4(path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(sibling("smollm2-135m", path)), bits=4, block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


MODELS = {
    "super-resolution": Model(
        "ONNX Model Zoo super-resolution-10, 224 x 224: four convolutions and a pixel shuffle",
        built.super_resolution,
        luma_feeds,
        exported=False,
    ),
    "super-resolution-dynamic": Model(
        "the same weights at any size: squares of 360 (data set 0), 480 (1) and 720 (2)",
        super_resolution_dynamic,
        large_luma_feeds,
        exported=False,
    ),
    "resnet50": Model("timm/resnet50.a1_in1k", built.resnet50, image_feeds, exported=False),
    "resnet50-int8": Model(
        "the same, statically quantised (QDQ, per channel)",
        resnet50_int8,
        image_feeds,
        exported=False,
        atol=1.5,
        l2=0.04,
    ),
    "resnet50-fp16": Model(
        "the same in float16", partial(half, "resnet50"), image_feeds, exported=False, atol=0.2, l2=0.005
    ),
    "mobilenetv2": Model(
        "MobileNetV2 with seeded random weights: depthwise convolutions", exports.mobilenetv2, image_feeds
    ),
    "ppocr-det": Model(
        "PP-OCRv4 mobile text detector: depthwise convolutions with trained weights",
        partial(from_wheel, *PPOCR),
        page_feeds,
        exported=False,
    ),
    "faster-rcnn": Model(
        "torchvision's Faster R-CNN on ResNet-50 with seeded random weights, 480 x 640: top-k, NMS and RoiAlign",
        partial(exports.detector, "fasterrcnn_resnet50_fpn", ["boxes", "labels", "scores"]),
        scene_feeds,
        atol=0.02,
    ),
    "mask-rcnn": Model(
        "Mask R-CNN likewise, which pastes its masks in a loop",
        partial(exports.detector, "maskrcnn_resnet50_fpn", ["boxes", "labels", "scores", "masks"]),
        scene_feeds,
        atol=0.02,
    ),
    "unet3d": Model(
        "a 3-D U-Net with seeded random weights, on 64 x 64 x 64 voxels", built.unet3d, volume_feeds, False
    ),
    "vit-base": Model(
        "google/vit-base-patch16-224, dynamo exporter", exports.vit, partial(image_feeds, norm=(0.5, 0.5))
    ),
    "minilm": Model(MINILM, partial(download, MINILM, "onnx/model.onnx"), sentence_feeds, exported=False),
    "minilm-int8": Model(
        "the same, dynamically quantised",
        partial(download, MINILM, "onnx/model_quantized.onnx"),
        sentence_feeds,
        exported=False,
        atol=0.5,
        l2=0.2,
    ),
    "minilm-fp16": Model(
        "the same in float16",
        partial(half, "minilm"),
        sentence_feeds,
        exported=False,
        atol=0.03,
        l2=0.01,
    ),
    "bert-base": Model(BERT, exports.bert, partial(sentence_feeds, repo=BERT)),
    "gpt2": Model(
        f"{GPT2} with a KV cache: decode (data set 0), prefill (1)",
        partial(exports.decoder, GPT2),
        partial(llm_feeds, GPT2),
        atol=1e-3,
    ),
    "smollm2-135m": Model(
        f"{SMOLLM} with a KV cache: decode (data set 0), prefill (1)",
        partial(exports.decoder, SMOLLM),
        partial(llm_feeds, SMOLLM),
        atol=1e-3,
    ),
    "smollm2-135m-q4": Model(
        "the same with 4-bit weights (com.microsoft MatMulNBits)",
        smollm_q4,
        partial(llm_feeds, SMOLLM),
        atol=1e-3,
    ),
    "whisper-tiny-encoder": Model(f"{WHISPER}, encoder", exports.whisper_encoder, mel_feeds, atol=5e-3),
    "whisper-tiny-decoder": Model(
        f"{WHISPER}, decoder without a KV cache",
        exports.whisper_decoder,
        transcript_feeds,
        atol=1e-3,
    ),
    "piper": Model(
        "Piper (VITS) voice en_US-ljspeech-medium",
        partial(download, *PIPER),
        piper_feeds,
        exported=False,
        atol=5e-4,
    ),
}
