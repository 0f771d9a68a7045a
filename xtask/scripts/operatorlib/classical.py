"""The operators of classical machine learning."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from .case import ML, Case, integers, normal, scaled

FEATURES = 32


@cache
def forest(trees: int, depth: int, targets: int, kind: str) -> dict[str, Any]:
    """Random trees, some of whose branches end early. `kind` is "target" or "class"."""
    rng = np.random.default_rng(0)
    nodes = []
    leaves = []
    for tree in range(trees):
        depths = [0]
        for node, level in enumerate(depths):
            if level == depth or (level > 3 and rng.random() < 0.3):
                nodes.append((tree, node, 0, "LEAF", 0.0, 0, 0))
                leaves += [(tree, node, target, rng.random() / trees) for target in range(targets)]
            else:
                feature = int(rng.integers(FEATURES))
                nodes.append((tree, node, feature, "BRANCH_LEQ", rng.normal(0, 0.5), len(depths), len(depths) + 1))
                depths += [level + 1] * 2
    of_nodes = ["treeids", "nodeids", "featureids", "modes", "values", "truenodeids", "falsenodeids"]
    names = [f"nodes_{name}" for name in of_nodes]
    names += [f"{kind}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, [*zip(*nodes, strict=True), *zip(*leaves, strict=True)], strict=True))


def numbers(count: int, deviation: float = 1.0) -> list[float]:
    return [float(value) for value in np.random.default_rng(count).normal(0, deviation, count)]


def models(scale: float) -> Iterator[Case]:
    rows = normal(scaled(1000, scale), FEATURES)
    one_row = normal(1, FEATURES)
    classes = {"classlabels_int64s": [0, 1, 2]}
    boosted = forest(100, 6, 1, "target") | {"n_targets": 1}
    yield Case("TreeEnsembleRegressor", "100 trees of depth 6", [rows], boosted, domain=ML)
    many = forest(scaled(100, scale), 6, 1, "target") | {"n_targets": 1}
    yield Case("TreeEnsembleRegressor", "one row", [one_row], many, domain=ML)
    deep = forest(30, 18, 3, "class") | classes
    yield Case("TreeEnsembleClassifier", "30 trees of depth 18", [rows], deep, outputs=2, domain=ML)

    table = normal(scaled(12_000, scale), FEATURES)
    linear = {"coefficients": numbers(3 * FEATURES), "intercepts": numbers(3)}
    yield Case("LinearRegressor", "3 targets", [table], linear | {"targets": 3}, domain=ML)
    logistic = linear | {"classlabels_ints": [0, 1, 2], "post_transform": "SOFTMAX"}
    yield Case("LinearClassifier", "3 classes", [table], logistic, outputs=2, domain=ML)
    kernel = {"kernel_type": "RBF", "kernel_params": [0.03, 0.0, 3.0], "support_vectors": numbers(300 * FEATURES)}
    regressor = kernel | {"n_supports": 300, "coefficients": numbers(300), "rho": [0.5]}
    yield Case("SVMRegressor", "RBF", [rows], regressor, domain=ML)
    pairs = {"vectors_per_class": [100] * 3, "coefficients": numbers(600), "rho": numbers(3)}
    yield Case("SVMClassifier", "RBF", [rows], kernel | pairs | {"classlabels_ints": [0, 1, 2]}, outputs=2, domain=ML)


def preprocessing(scale: float) -> Iterator[Case]:
    count = scaled(12_000, scale)
    table = normal(count, FEATURES)
    yield Case("Scaler", "table", [table], {"offset": numbers(FEATURES), "scale": numbers(FEATURES)}, domain=ML)
    yield Case("Normalizer", "table", [table], {"norm": "L2"}, domain=ML)
    yield Case("Binarizer", "table", [table], domain=ML)
    missing = {"imputed_value_floats": numbers(FEATURES), "replaced_value_float": float("nan")}
    yield Case("Imputer", "table", [table], missing, domain=ML)
    yield Case("ArrayFeatureExtractor", "columns", [table, np.arange(0, FEATURES, 2)], domain=ML)
    yield Case("FeatureVectorizer", "two tables", [table] * 2, {"inputdimensions": [FEATURES] * 2}, domain=ML)
    yield Case("OneHotEncoder", "integers", [integers(0, 32, count)], {"cats_int64s": list(range(32))}, domain=ML)
    codes = {"keys_int64s": list(range(0, 3000, 3)), "values_floats": numbers(1000)}
    yield Case("LabelEncoder", "integers", [integers(0, 3000, 8 * count)], codes, domain=ML)


FAMILIES = [models, preprocessing]
