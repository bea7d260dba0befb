"""The operators that skl2onnx takes from ONNX Runtime's domain."""

import numpy as np
import pytest
from microsoft_checks import check_node, floats, node_model

import tilewright as tw

TEXTS = np.array(["The cat, it sat.", "", "über  alles\n3%", "abcd ab"], object)
TOKENIZER = {"mark": 0, "mincharnum": 1, "pad_value": "#"}


@pytest.mark.parametrize(
    "rule",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": "a|ab|(?P<long>abc)"},
        {"tokenexp": "t*"},
        {"tokenexp": "never"},
        {"tokenexp": "."},
        {"separators": [""]},
        {"separators": [" ", "(?P<mark>[,.])", "a|at"]},
    ],
    ids=str,
)
def test_tokens(rule):
    check_node("Tokenizer", [TEXTS], **TOKENIZER, **rule)


def test_tokens_of_a_matrix():
    check_node("Tokenizer", [TEXTS.reshape(2, 2)], compiled=True, separators=[" "], **TOKENIZER)


def test_hashes():
    texts = np.array(["", "a", "ab", "abc", "abcd", "über alles"], object)
    check_node("MurmurHash3", [texts], compiled=True, positive=0)
    check_node("MurmurHash3", [texts.reshape(2, 3)], seed=-7)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances(metric):
    check_node("CDist", [floats(5, 7), floats(9, 7)], metric=metric)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "message"),
    [
        ("Tokenizer", [TEXTS], TOKENIZER, "exactly one of"),
        ("Tokenizer", [TEXTS], TOKENIZER | {"tokenexp": "("}, "regular expression"),
        ("Tokenizer", [TEXTS], TOKENIZER | {"tokenexp": "a", "mark": 1}, "mark=1"),
        ("MurmurHash3", [floats(3)], {}, "only strings"),
        ("CDist", [floats(2, 3), floats(2, 3)], {"metric": "cosine"}, "'cosine'"),
        ("CDist", [floats(2, 3), floats(2, 4)], {}, "coordinates"),
    ],
)
def test_refusals(operator, inputs, attributes, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(node_model(operator, inputs, **attributes)[0])
