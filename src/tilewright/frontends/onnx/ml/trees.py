"""Tree ensembles: the regressor and classifier of opsets 1 and 3, and the `TreeEnsemble` of opset 5."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.ml.domain import as_rows, handles, numbers, one_of
from tilewright.frontends.onnx.ml.scores import (
    best_label,
    choice,
    for_two_classes,
    label_by_threshold,
    transform_of,
    transformed,
)
from tilewright.ir import scalar
from tilewright.ir.builder import constant
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT32, DType
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM, SUM
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.forests import Forest, LeafFinder, Test, combine_leaves
from tilewright.operators.row_blocks import in_row_blocks

AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # in the order of their numbers in opset 5
_LEAF = -1
_MODES = {"LEAF": _LEAF} | {f"BRANCH_{test.name}": test.value for test in Test if test is not Test.MEMBER}


class _Votes(NamedTuple):
    """Each vote is a weight that a leaf gives to a target."""

    leaf_count: int
    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


@handles("TreeEnsembleRegressor")
def tree_ensemble_regressor(call: OnnxCall) -> Tensor:
    forest, votes = _listed_nodes(call, "target")
    count = call.attribute("n_targets")
    scores = _scores(call, forest, votes, count, numbers(call, "base_values", np.float64, count, default=0))
    return cast(transformed(scores, transform_of(call)), FLOAT32)


@handles("TreeEnsembleClassifier")
def tree_ensemble_classifier(call: OnnxCall) -> tuple[Tensor, Tensor]:
    forest, votes = _listed_nodes(call, "class")
    labels = one_of(call, classlabels_int64s=np.int64, classlabels_strings=object)
    bases = numbers(call, "base_values", np.float64, default=0)
    _require_within(votes.targets, len(labels), "class")
    if len(labels) == 2 and len(bases) == 1 and len(np.unique(votes.targets)) == 1:
        # Whichever class the votes name, they are for the second.
        score = _scores(call, forest, votes._replace(targets=np.zeros_like(votes.targets)), 1, bases)
        is_signed = bool((votes.weights < 0).any())
        both = for_two_classes(score, transform_of(call), is_signed=is_signed)
        return label_by_threshold(call, labels, score, 0 if is_signed else 0.5), cast(both, FLOAT32)
    if len(bases) > len(labels):
        raise ModelError(f"there are {len(bases)} base values for {len(labels)} classes")
    scores = _scores(call, forest, votes, len(labels), np.pad(bases, (0, len(labels) - len(bases))))
    return best_label(call, labels, scores), cast(transformed(scores, transform_of(call)), FLOAT32)


@handles("TreeEnsemble")
def tree_ensemble(call: OnnxCall) -> Tensor:
    tests, weights = numbers(call, "nodes_modes", np.int64), numbers(call, "leaf_weights", np.float64)
    _require_within(tests, len(Test), "mode")

    def children(side: str) -> np.ndarray:
        targets = numbers(call, f"nodes_{side}nodeids", np.int64, len(tests))
        is_leaf = numbers(call, f"nodes_{side}leafs", bool, len(tests))
        _require_within(targets[is_leaf], len(weights), "leaf")
        _require_within(targets[~is_leaf], len(tests), "node")
        return np.where(is_leaf, ~targets, targets)

    roots = numbers(call, "tree_roots", np.int64)
    _require_within(roots, len(tests), "node")
    forest = Forest(
        roots=roots,
        features=numbers(call, "nodes_featureids", np.int64, len(tests)),
        tests=tests,
        thresholds=numbers(call, "nodes_splits", np.float64, len(tests)),
        is_nan_true=numbers(call, "nodes_missing_value_tracks_true", bool, len(tests), default=0),
        if_true=children("true"),
        if_false=children("false"),
        members=_members(call, np.flatnonzero(tests == Test.MEMBER).tolist()),
    )
    targets = numbers(call, "leaf_targetids", np.int64, len(weights))
    votes = _Votes(len(weights), np.arange(len(weights)), targets, weights)
    scores = _scores(call, forest, votes, call.attribute("n_targets"), np.zeros(1))
    return cast(transformed(scores, transform_of(call)), call[0].dtype)


def _members(call: OnnxCall, branches: list[int]) -> dict[int, list[float]]:
    """Returns the set that each of some branches tests. In the attribute, a NaN ends each set."""
    values = numbers(call, "membership_values", np.float64)
    if values.size and not np.isnan(values[-1]):
        values = np.append(values, np.nan)
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)[:-1]
    if len(sets) != len(branches):
        raise ModelError(f"membership_values has {len(sets)} sets for {len(branches)} nodes that test one")
    return {branch: members[:-1].tolist() for branch, members in zip(branches, sets, strict=True)}


class _NodeIndex:
    """Finds the position of a node in the attributes, from the number of its tree and its number in that tree."""

    def __init__(self, trees: np.ndarray, nodes: np.ndarray) -> None:
        self._trees, self._nodes = trees, nodes
        self._stride = int(nodes.max()) - int(nodes.min()) + 1
        self._keys, self._positions = np.unique(trees * self._stride + nodes, return_index=True)
        if len(self._keys) < len(nodes):
            raise ModelError("two nodes of a tree have the same number")

    def find(self, trees: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        nearest = np.searchsorted(self._keys, trees * self._stride + nodes)
        found: np.ndarray = self._positions[np.minimum(nearest, len(self._keys) - 1)]
        missing = np.flatnonzero((self._trees[found] != trees) | (self._nodes[found] != nodes))
        if missing.size:
            raise ModelError(f"tree {trees[missing[0]]} has no node {nodes[missing[0]]}")
        return found


def _listed_nodes(call: OnnxCall, prefix: str) -> tuple[Forest, _Votes]:
    """Reads the older form, which lists branches and leaves together. The first node of each tree is its root."""
    names = call.attribute("nodes_modes")
    if not names:
        raise ModelError("there are no trees")
    if unknown := set(names) - set(_MODES):
        raise ModelError(f"the mode of a node cannot be {min(unknown)!r}")
    modes = np.array([_MODES[name] for name in names])
    is_branch = modes != _LEAF
    trees = numbers(call, "nodes_treeids", np.int64, len(modes))
    nodes = _NodeIndex(trees, numbers(call, "nodes_nodeids", np.int64, len(modes)))
    renumbered = np.where(is_branch, np.cumsum(is_branch) - 1, ~(np.cumsum(~is_branch) - 1))

    def of_branches(name: str, dtype: type, default: float | None = None) -> np.ndarray:
        values: np.ndarray = numbers(call, name, dtype, len(modes), default)[is_branch]
        return values

    forest = Forest(
        roots=renumbered[np.unique(trees, return_index=True)[1]],
        features=of_branches("nodes_featureids", np.int64),
        tests=modes[is_branch],
        thresholds=of_branches("nodes_values", np.float64),
        is_nan_true=of_branches("nodes_missing_value_tracks_true", bool, default=0),
        if_true=renumbered[nodes.find(trees[is_branch], of_branches("nodes_truenodeids", np.int64))],
        if_false=renumbered[nodes.find(trees[is_branch], of_branches("nodes_falsenodeids", np.int64))],
        members={},
    )
    weights = numbers(call, f"{prefix}_weights", np.float64)
    voting_trees, voting_nodes, targets = (
        numbers(call, f"{prefix}_{name}", np.int64, len(weights)) for name in ("treeids", "nodeids", "ids")
    )
    voters = renumbered[nodes.find(voting_trees, voting_nodes)]
    is_leaf = voters < 0  # some converters also give weights to branches, which never count
    return forest, _Votes(int((~is_branch).sum()), ~voters[is_leaf], targets[is_leaf], weights[is_leaf])


def _scores(call: OnnxCall, forest: Forest, votes: _Votes, target_count: int, bases: np.ndarray) -> Tensor:
    """Returns the raw scores, as doubles if the input is and else as float32."""
    if target_count < 1 or forest.roots.size == 0:
        raise ModelError(f"there are {forest.roots.size} trees and {target_count} targets")
    _require_within(votes.targets, target_count, "target")
    dtype = FLOAT64 if call[0].dtype is FLOAT64 else FLOAT32
    finder = LeafFinder(forest, dtype)
    aggregate = choice(call, "aggregate_function", AGGREGATES, "SUM")
    if aggregate in ("MIN", "MAX"):
        of_leaves = _extreme_vote(votes, target_count, dtype, is_least=aggregate == "MIN")
    else:
        of_leaves = _sum_of_votes(votes, target_count, dtype)
    scores = in_row_blocks(lambda rows: of_leaves(finder.leaves(rows)), as_rows(call[0], dtype))
    divisor = len(forest.roots) if aggregate == "AVERAGE" else 1
    return elementwise(lambda score, base: scalar.cast(score / divisor + base, dtype), scores, constant(bases))


def _sum_of_votes(votes: _Votes, target_count: int, dtype: DType) -> Callable[[Tensor], Tensor]:
    """Summed as doubles, classes with equal votes tie exactly, in whatever order the schedule adds them."""
    sums = np.zeros((votes.leaf_count, target_count))
    np.add.at(sums, (votes.leaves, votes.targets), votes.weights)
    values = constant(sums, dtype)
    return lambda leaves: combine_leaves(SUM, leaves, values, FLOAT64)


def _extreme_vote(votes: _Votes, target_count: int, dtype: DType, *, is_least: bool) -> Callable[[Tensor], Tensor]:
    """A target that no tree votes for gets zero."""
    reducer, extremum = (MINIMUM, np.minimum) if is_least else (MAXIMUM, np.maximum)
    extremes = np.full((votes.leaf_count, target_count), reducer.identity(FLOAT64).value)
    extremum.at(extremes, (votes.leaves, votes.targets), votes.weights)
    has_vote = np.zeros(extremes.shape, bool)
    has_vote[votes.leaves, votes.targets] = True
    values, flags = constant(extremes, dtype), constant(has_vote)
    return lambda leaves: elementwise(
        lambda extreme, is_voted: scalar.where(is_voted > 0, extreme, 0),
        combine_leaves(reducer, leaves, values, FLOAT64),
        combine_leaves(MAXIMUM, leaves, flags, INT32),
    )


def _require_within(found: np.ndarray, count: int, what: str) -> None:
    if (outside := found[(found < 0) | (found >= count)]).size:
        raise ModelError(f"there is no {what} {outside[0]}, as there are only {count}")
