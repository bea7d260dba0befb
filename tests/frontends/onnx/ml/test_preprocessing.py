"""The operators that prepare features, against ONNX Runtime."""

import numpy as np
import pytest
from ml_models import single
from onnx_cases import assert_same
from operator_checks import onnxruntime_answer
from reference import Interpreted

import tilewright as tw

X = np.float32([[1, -2, 3], [0, 0, 0], [-4, -5, -0.5]])
GAPS = np.float32([[np.nan, 2, 7], [1, np.nan, -0.0]])
INTEGERS = np.int64([[7, -1, 3], [0, 2**40, 7]])
WORDS = np.array([["cat", "emu"], ["", "dog"]], object)
MANY = np.random.default_rng(0).permutation(300).tolist()
CASES = [
    ("Scaler", [X], {"offset": [1.0, 2.0, 3.0], "scale": [2.0, 0.5, -1.0]}),
    ("Scaler", [INTEGERS], {"offset": [1.0], "scale": [2.0]}),
    *[("Normalizer", [X], {"norm": norm}) for norm in ("MAX", "L1", "L2")],
    ("Binarizer", [X], {"threshold": -0.5}),
    ("Imputer", [GAPS], {"imputed_value_floats": [4.0, 5.0, 6.0], "replaced_value_float": float("nan")}),
    ("Imputer", [INTEGERS], {"imputed_value_int64s": [9], "replaced_value_int64": 7}),
    ("ArrayFeatureExtractor", [X, np.int64([[2], [0]])], {}),
    ("ArrayFeatureExtractor", [WORDS[0], np.int64([1, 1, 0])], {}),
    ("FeatureVectorizer", [X, X[:, :1].copy()], {"inputdimensions": [2, 3]}),
    ("OneHotEncoder", [WORDS], {"cats_strings": ["dog", "cat", "ant"]}),
    ("OneHotEncoder", [X], {"cats_int64s": [3, 0, -4]}),
    ("CategoryMapper", [WORDS], {"cats_strings": ["dog", "cat"], "cats_int64s": [4, 5], "default_int64": 9}),
    ("CategoryMapper", [INTEGERS], {"cats_strings": ["dog", "cat"], "cats_int64s": [7, 2**40]}),
    ("LabelEncoder", [WORDS], {"version": 1, "classes_strings": ["dog", "cat"]}),
    ("LabelEncoder", [GAPS], {"version": 4, "keys_floats": [2.0, float("nan"), 0.0], "values_strings": list("abc")}),
    ("LabelEncoder", [np.arange(-2, 303)], {"keys_int64s": MANY, "values_floats": [float(n) for n in range(300)]}),
]


@pytest.mark.parametrize(("operator", "inputs", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_agrees(operator, inputs, attributes):
    feeds = {f"x{n}": x for n, x in enumerate(inputs)}
    model = single(operator, feeds, **attributes)
    for engine in (Interpreted, tw.compile):
        assert_same(engine(model).run(feeds), onnxruntime_answer(model, feeds))


def test_an_unknown_category_can_be_an_error():
    model = tw.compile(single("OneHotEncoder", {"x": WORDS}, cats_strings=["dog", "cat"], zeros=0))
    assert model([["cat", "dog"]]).tolist() == [[[0, 1], [1, 0]]]
    with pytest.raises(tw.InputError, match="not among the categories"):
        model(WORDS)


def test_keys_must_suit_the_input():
    with pytest.raises(tw.ModelError, match="the input is int64, but the keys are string"):
        tw.compile(single("LabelEncoder", {"x": INTEGERS}, keys_strings=["a"], values_int64s=[1]))
