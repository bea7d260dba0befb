"""Tree ensembles, against ONNX Runtime."""

import numpy as np
import pytest
from ml_models import ORDERED_MODES, features, forest, listed, single
from onnx.numpy_helper import from_array
from onnx_cases import assert_same
from operator_checks import onnxruntime_answer
from reference import Interpreted

import tilewright as tw
from tilewright.operators.forests import MAX_GROUP_TREES, MAX_UNROLLED_STEPS

ALL_MODES = (*ORDERED_MODES, "BRANCH_EQ", "BRANCH_NEQ")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def agree(operator, x, engine=Interpreted, **attributes):
    model = single(operator, {"x": x}, **attributes)
    assert_same(engine(model).run({"x": x}), onnxruntime_answer(model, {"x": x}), atol=1e-5)


def test_one_compile_takes_any_number_of_rows(rng):
    attributes = forest(rng, "target", [0, 1], trees=19, depth=MAX_UNROLLED_STEPS, modes=ALL_MODES)
    model = single("TreeEnsembleRegressor", {"x": features(rng, 1)}, n_targets=2, base_values=[1.0, 2.0], **attributes)
    compiled = tw.compile(model)
    for rows in (1, 7, 8, 37, 1024, 2051):
        feeds = {"x": features(rng, rows)}
        assert_same(compiled.run(feeds), onnxruntime_answer(model, feeds), atol=1e-5)
    assert compiled(features(rng, 0)).shape == (0, 2)


@pytest.mark.parametrize("aggregate", ["AVERAGE", "MIN", "MAX"])
def test_aggregates(rng, aggregate):
    attributes = forest(rng, "target", [0, 2])  # nothing votes for target 1
    agree("TreeEnsembleRegressor", features(rng, 20), n_targets=3, aggregate_function=aggregate, **attributes)


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"])
def test_classes(rng, transform):
    attributes = forest(rng, "class", [0, 1, 3], weight=lambda: rng.random() / 5)
    attributes |= {"classlabels_strings": list("abcd"), "post_transform": transform}
    agree(
        "TreeEnsembleClassifier",
        features(rng, 20),
        base_values=[0.0, 0.0, 0.1 * (transform == "PROBIT"), 0.0],
        **attributes,
    )


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize("base", [{}, {"base_values": [0.05]}])
def test_two_classes_with_one_score(rng, transform, is_signed, base):
    attributes = forest(rng, "class", [0], weight=None if is_signed else lambda: rng.random() / 5)
    attributes |= {"classlabels_int64s": [3, 8], "post_transform": transform}
    agree("TreeEnsembleClassifier", features(rng, 20), **attributes, **base)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_other_types_of_feature(rng, dtype):
    attributes = forest(rng, "class", [0, 1, 2], modes=ALL_MODES)
    agree("TreeEnsembleClassifier", features(rng, 20, dtype), classlabels_int64s=[5, 6, 7], **attributes)


def test_thresholds_that_float32_cannot_hold():
    nodes = [(0, 0, "BRANCH_LEQ", 0, 0.0, 0, 1, 2), (0, 1, "LEAF", 0, 0.0, 0, 0, 0), (0, 2, "LEAF", 0, 0.0, 0, 0, 0)]
    attributes = listed("target", nodes, [(0, 1, 0, 1.0), (0, 2, 0, 2.0)])
    del attributes["nodes_values"]
    x = np.float32([[0.1], [np.nextafter(np.float32(0.1), np.float32(0))]])  # just above 0.1, and just below it
    thresholds = from_array(np.array([0.1, 0, 0]))
    model = single("TreeEnsembleRegressor", {"x": x}, n_targets=1, nodes_values_as_tensor=thresholds, **attributes)
    assert Interpreted(model).run({"x": x})[0].tolist() == [[2], [1]]


def test_a_very_deep_tree_beside_a_lone_leaf():
    nodes, votes = [], []
    for level in range(70):
        nodes.append((0, 2 * level, "BRANCH_LT", 0, float(level), 0, 2 * level + 1, 2 * level + 2))
        nodes.append((0, 2 * level + 1, "LEAF", 0, 0.0, 0, 0, 0))
        votes.append((0, 2 * level + 1, 0, float(level)))
    nodes += [(0, 140, "LEAF", 0, 0.0, 0, 0, 0), (1, 0, "LEAF", 0, 0.0, 0, 0, 0)]
    votes += [(0, 140, 0, -1.0), (1, 0, 0, 0.5)]
    x = np.arange(-1, 72, dtype=np.float32)[:, None]
    agree("TreeEnsembleRegressor", x, tw.compile, n_targets=1, **listed("target", nodes, votes))


def test_deep_trees_in_groups_of_which_the_last_is_short(rng):
    attributes = forest(rng, "target", [0, 1], trees=MAX_GROUP_TREES + 1, depth=MAX_UNROLLED_STEPS + 1)
    agree("TreeEnsembleRegressor", features(rng, 20), tw.compile, n_targets=2, **attributes)


def test_a_forest_with_no_branches(rng):
    agree("TreeEnsembleRegressor", features(rng, 3), n_targets=1, **forest(rng, "target", [0], depth=0))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sets_in_opset_5(rng, dtype):
    attributes = {
        "tree_roots": [0, 2],
        "nodes_modes": from_array(np.uint8([6, 1, 6])),
        "nodes_featureids": [0, 1, 2],
        "nodes_splits": from_array(dtype([0, 1, 0])),
        "nodes_missing_value_tracks_true": [1, 0, 0],
        "nodes_truenodeids": [1, 0, 3],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [2, 1, 4],
        "nodes_falseleafs": [1, 1, 1],
        "membership_values": from_array(dtype([1, 2, 3, np.nan, 2, np.nan])),
        "leaf_targetids": [0, 1, 0, 1, 0],
        "leaf_weights": from_array(dtype([1, 2, 4, 8, 16])),
    }
    agree("TreeEnsemble", features(rng, 60, dtype), version=5, n_targets=2, **attributes)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("nodes_truenodeids", 0, "form a cycle"),
        ("nodes_falsenodeids", 999, "tree 0 has no node 999"),
        ("nodes_featureids", 4, "feature 4, but the input has only 4"),
        ("nodes_featureids", -1, "feature -1"),
        ("nodes_nodeids", 1, "the same number"),
        ("nodes_modes", "BRANCH", "cannot be 'BRANCH'"),
        ("target_ids", 1, "no target 1"),
    ],
)
def test_a_damaged_forest_is_refused(rng, name, value, message):
    attributes = forest(rng, "target", [0])
    attributes[name][0] = value
    with pytest.raises(tw.ModelError, match=message):
        tw.compile(single("TreeEnsembleRegressor", {"x": features(rng, 1)}, n_targets=1, **attributes))
