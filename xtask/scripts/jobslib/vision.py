"""Reading text, and detecting objects."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from .harness import Array, Result, fixture, job
from .samples import PAGE


def page() -> Array:
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (1000, 760), "white")
    for row, line in enumerate(PAGE):
        ImageDraw.Draw(image).text((50, 50 + 85 * row), line, "black", ImageFont.load_default(32))
    return np.array(image)


@job(1e-3)
def rapidocr() -> Result:
    from rapidocr import RapidOCR

    read: Any = RapidOCR()(page())
    return {"text": list(read.txts), "boxes": np.array(read.boxes, float), "scores": np.array(read.scores)}


@job(1e-3)
def rapidocr_onnxruntime() -> Result:
    from rapidocr_onnxruntime import RapidOCR

    boxes, text, scores = zip(*RapidOCR()(page())[0], strict=True)
    return {"text": list(text), "boxes": np.array(boxes, float), "scores": np.array(scores, float)}


@fixture
def yolo_exports(folder: Path) -> None:
    import torch
    from PIL import Image
    from ultralytics import YOLO
    from ultralytics.utils import ASSETS

    picture = torch.from_numpy(np.array(Image.open(ASSETS / "bus.jpg").resize((640, 640)))).permute(2, 0, 1) / 255
    os.chdir(folder)
    variants: dict[str, dict[str, Any]] = {"plain": {}, "nms": {"nms": True, "conf": 0.001}, "free": {"dynamic": True}}
    for name, options in variants.items():
        torch.manual_seed(0)
        model: Any = YOLO("yolo11n.yaml")
        for layer in model.model.modules():  # Without statistics, random weights give every box the same score.
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        with torch.no_grad():
            model.model.train()(torch.stack([picture, picture.flip(2)]))
        Path(model.export(format="onnx", simplify=False, **options)).rename(f"{name}.onnx")


def detect(name: str) -> Result:
    folder = yolo_exports()
    from ultralytics import YOLO
    from ultralytics.utils import ASSETS

    model: Any = YOLO(folder / f"{name}.onnx", task="detect")
    pictures = ["bus.jpg", "zidane.jpg"] * 3
    found = {file: model.predict(ASSETS / file, conf=0.001, device="cpu")[0].boxes.data[:10] for file in pictures}
    boxes = np.concatenate(list(found.values()))
    return {"boxes": boxes[:, :4], "scores": boxes[:, 4], "classes": boxes[:, 5].astype(int)}


@job(1e-3)
def yolo() -> Result:
    return detect("plain")


@job(1e-3)
def yolo_nms() -> Result:
    return detect("nms")


@job(1e-3)
def yolo_dynamic() -> Result:
    return detect("free")
