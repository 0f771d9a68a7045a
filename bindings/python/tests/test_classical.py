"""Models of scikit-learn, XGBoost and LightGBM, as their converters write them, beside ONNX Runtime."""

from __future__ import annotations

from typing import Any

import lightgbm
import numpy as np
import onnxmltools
import onnxruntime as ort
import pytest
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from skl2onnx.common import data_types
from sklearn import (
    cluster,
    decomposition,
    ensemble,
    feature_extraction,
    impute,
    linear_model,
    mixture,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import ferrule

pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
TRAIN, TEST = RNG.standard_normal((2, 200, 6)).astype(np.float32)
TARGET = TRAIN[:, 0] * TRAIN[:, 1] + TRAIN[:, 2]
LABELS = {"two": (TARGET > 0).astype(np.int64), "named": np.array(["low", "mid", "süd"])[np.digitize(TARGET, [-1, 1])]}

CLASSIFIERS = [
    tree.DecisionTreeClassifier(),
    ensemble.RandomForestClassifier(11),
    ensemble.GradientBoostingClassifier(n_estimators=10),
    ensemble.AdaBoostClassifier(n_estimators=5),
    make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()),
    linear_model.RidgeClassifier(),
    svm.LinearSVC(),
    svm.SVC(),
    svm.SVC(kernel="poly", probability=True),
    naive_bayes.GaussianNB(),
    neighbors.KNeighborsClassifier(),
    neural_network.MLPClassifier((8,), max_iter=20),
]
OTHERS = [
    ensemble.ExtraTreesRegressor(7),
    ensemble.GradientBoostingRegressor(n_estimators=10),
    linear_model.Ridge(),
    svm.SVR(kernel="sigmoid"),
    svm.OneClassSVM(),
    ensemble.IsolationForest(n_estimators=3),
    cluster.KMeans(3),
    mixture.GaussianMixture(2),
    make_pipeline(impute.SimpleImputer(), preprocessing.Normalizer(), decomposition.PCA(3), preprocessing.Binarizer()),
    preprocessing.KBinsDiscretizer(encode="onehot-dense"),
    preprocessing.PolynomialFeatures(),
]


def name_of(estimator: Any) -> str:
    return type(estimator).__name__


def fitted(estimator: Any, *data: Any) -> Any:
    estimator = clone(estimator)
    seeds = {name: 0 for name in estimator.get_params() if name.endswith("random_state")}
    return estimator.set_params(**seeds).fit(*data)


def assert_agrees(model: Any, device: str, *inputs: Any) -> None:
    ours = ferrule.InferenceSession(model.SerializeToString(), device=device)
    theirs = ort.InferenceSession(model.SerializeToString())
    for value in inputs:
        feeds = {theirs.get_inputs()[0].name: value}
        for got, expected in zip(ours.run(None, feeds), theirs.run(None, feeds), strict=True):
            if isinstance(expected, list):
                assert got == [pytest.approx(row, abs=1e-4) for row in expected]
            elif expected.dtype.kind == "f":
                np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, strict=True)
            else:
                np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("estimator", CLASSIFIERS, ids=name_of)
def test_classifiers(estimator: Any, labels: str, device: str) -> None:
    assert_agrees(to_onnx(fitted(estimator, TRAIN, LABELS[labels]), TRAIN), device, TEST, TEST[:1])


@pytest.mark.parametrize("estimator", OTHERS, ids=name_of)
def test_regressors_and_transformers(estimator: Any, device: str) -> None:
    model = to_onnx(fitted(estimator, TRAIN, TARGET), TRAIN, target_opset={"": 18, "ai.onnx.ml": 3})
    assert_agrees(model, device, TEST)


@pytest.mark.parametrize("classes", [0, 2, 3], ids=["regression", "two classes", "three classes"])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosted_trees_with_missing_values(library: str, classes: int, device: str) -> None:
    train, test = (np.where(abs(x) < 0.1, np.float32("nan"), x) for x in (TRAIN, TEST))
    target = np.digitize(TARGET, [0, 1][: classes - 1]) if classes else TARGET
    if library == "xgboost":
        estimator = (xgboost.XGBClassifier if classes else xgboost.XGBRegressor)(n_estimators=20)
    else:
        estimator = (lightgbm.LGBMClassifier if classes else lightgbm.LGBMRegressor)(n_estimators=20, verbose=-1)
    convert = getattr(onnxmltools, f"convert_{library}")
    model = convert(estimator.fit(train, target), initial_types=[("x", FloatTensorType([None, 6]))])
    assert_agrees(model, device, test)


def test_text_is_classified(device: str) -> None:
    texts = np.array(["The cat sat down", "a dog barked at the cat", "Rain fell all day", "no rain, no snow"])
    vectoriser = feature_extraction.text.TfidfVectorizer(ngram_range=(1, 2), stop_words=["all"])
    pipeline = make_pipeline(vectoriser, linear_model.LogisticRegression()).fit(texts, ["pets", "pets", "sky", "sky"])
    options = {id(vectoriser): {"locale": "C"}}
    model = to_onnx(pipeline, initial_types=[("x", data_types.StringTensorType([None]))], options=options)
    assert_agrees(model, device, texts.astype(object), np.array(["THE CAT in the rain", "?"], object))


@pytest.mark.parametrize(
    "encoder", [preprocessing.OneHotEncoder(handle_unknown="ignore"), preprocessing.OrdinalEncoder()], ids=name_of
)
def test_categories_are_encoded(encoder: Any, device: str) -> None:
    table = np.array([["red", "S"], ["green", "M"], ["blue", "S"]], object)
    model = to_onnx(fitted(encoder, table), initial_types=[("x", data_types.StringTensorType([None, 2]))])
    assert_agrees(model, device, table, np.array([["pink", "M"]], object))


def test_a_dict_is_an_input(device: str) -> None:
    rows = [{"age": 3.0, "size": 1.5}, {"age": 1.0, "weight": 4.0}]
    pipeline = make_pipeline(feature_extraction.DictVectorizer(), linear_model.Ridge()).fit(rows, [1, 2])
    mapping = data_types.DictionaryType(data_types.StringTensorType([1]), data_types.FloatTensorType([1]))
    assert_agrees(to_onnx(pipeline, initial_types=[("x", mapping)]), device, *rows, {"height": 2.0})
