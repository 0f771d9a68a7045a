"""File types, and scikit-learn pipelines."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from .harness import Result, job, open_session
from .samples import PAGE


@job(is_light=True)
def magika() -> Result:
    from magika import Magika

    samples = [
        b"import os\n\ndef main():\n    for name in os.listdir('.'):\n        print(name)\n" * 5,
        b'#include <stdio.h>\nint main(void) {\n  printf("hello\\n");\n  return 0;\n}\n' * 5,
        b"<html><head><title>A page</title></head><body><p>Some text</p></body></html>",
        "\n".join(PAGE).encode(),
    ]
    model = Magika()
    found = [model.identify_bytes(sample) for sample in samples * 10]
    return {"labels": [str(one.output.label) for one in found], "scores": np.array([one.score for one in found])}


def through_skl2onnx(estimator: Any) -> Result:
    from skl2onnx import to_onnx
    from sklearn.datasets import load_wine
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    features, labels = load_wine(return_X_y=True)
    features = features.astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        pipeline = make_pipeline(StandardScaler(), estimator).fit(features, labels)
        path.write_bytes(to_onnx(pipeline, features[:1]).SerializeToString())
        label, chances = open_session(path).run(None, {"X": features})
    return {"labels": label, "chances": np.array([[row[key] for key in sorted(row)] for row in chances])}


@job(is_light=True)
def sklearn_logistic() -> Result:
    from sklearn.linear_model import LogisticRegression

    return through_skl2onnx(LogisticRegression())


@job(is_light=True)
def sklearn_forest() -> Result:
    from sklearn.ensemble import RandomForestClassifier

    return through_skl2onnx(RandomForestClassifier(20, random_state=0))
