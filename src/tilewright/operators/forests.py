"""Ensembles of decision trees, as computes with no branches.

Every test becomes "is this column of integer keys above this bound?". The nodes lie in a table of slots, with the two
children of each side by side, so one step down a tree is the same for every node:

    slot = first_child[slot] + (keys[row, column[slot]] > bound[slot])

A leaf is its own first child, and tests a column that is above no bound. So each row takes as many steps as the tree
has levels, and either rows or trees can be the lanes of a vector.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tilewright.errors import ModelError
from tilewright.ir import builder, control, scalar
from tilewright.ir.builder import bind_size, compute, constant, reduce_axis, require
from tilewright.ir.dtypes import BOOL, FLOAT32, INDEX, INT32, INT64, DType
from tilewright.ir.expr import TRUE, Expr, index
from tilewright.ir.graph import Tensor
from tilewright.ir.integers import ceil_div
from tilewright.ir.reducer import MAXIMUM, Reducer
from tilewright.operators.elementwise import elementwise
from tilewright.operators.joining import concat
from tilewright.operators.sorting import rising_key, rising_keys

MAX_UNROLLED_STEPS = 6  # deeper trees are walked by a loop, in groups that stay in the cache
STEPS_PER_TRIP = 2  # of that loop; a longer chain of dependent loads leaves the core waiting
MAX_GROUP_TREES = 64
HALF_WORD_BITS = 32
LEAF_COLUMN = 0  # which holds the lowest key in every row

_LoopResults = tuple[Expr, list[Tensor], list[Tensor]]


class Test(enum.IntEnum):
    """How a branch compares a feature with its threshold. The numbers are ONNX's."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5
    MEMBER = 6


@dataclass(frozen=True)
class Forest:
    """The branches of some trees. A root or a child is the number of a branch, or `~n` for leaf number n."""

    roots: np.ndarray
    features: np.ndarray
    tests: np.ndarray
    thresholds: np.ndarray
    is_nan_true: np.ndarray
    if_true: np.ndarray
    if_false: np.ndarray
    members: Mapping[int, Sequence[float]]  # for each branch whose test is MEMBER

    def depths(self) -> np.ndarray:
        """Returns the most branches on any path, for each tree. Raises an error if a path never ends."""
        heights = np.zeros(len(self.tests) + 1, np.int64)  # the last stands for every leaf
        pending, level = np.arange(len(self.tests)), 1
        while pending.size:
            children = np.stack([self.if_true[pending], self.if_false[pending]])
            is_ready = ((children < 0) | (heights[np.maximum(children, -1)] > 0)).all(axis=0)
            if not is_ready.any():
                raise ModelError("the nodes of a tree form a cycle")
            heights[pending[is_ready]] = level
            pending, level = pending[~is_ready], level + 1
        depths: np.ndarray = heights[np.maximum(self.roots, -1)]
        return depths


class _Splits(NamedTuple):
    """For each branch: it takes its second child if the key in its column is above its bound."""

    columns: np.ndarray
    bounds: np.ndarray
    is_true_second: np.ndarray


class LeafFinder:
    """The tables of a forest, for features of type float32 or float64."""

    def __init__(self, forest: Forest, dtype: DType) -> None:
        if forest.features.min(initial=0) < 0:
            raise ModelError(f"a tree tests feature {forest.features.min()}")
        self._last_feature = int(forest.features.max(initial=-1))
        depths = forest.depths()
        order = np.argsort(depths, kind="stable")
        self._depths, self._roots = depths[order], forest.roots[order]
        if self._depths[-1]:
            self._keys = _Keys(forest, dtype)
            self._table = _SlotTable(replace(forest, roots=self._roots), self._keys.splits)

    def leaves(self, x: Tensor) -> Tensor:
        """Returns the number of the leaf that each row of `x` reaches, as [trees, rows], from the shallowest tree."""
        too_few = f"a tree tests feature {self._last_feature}, but the input has only {{}} features"
        require(index(x.shape[1]) > self._last_feature, too_few, x.shape[1])
        shape, depth = (len(self._roots), x.shape[0]), int(self._depths[-1])
        if depth == 0:
            leaves = constant(~self._roots, INT32)
            return compute(shape, lambda tree, _: leaves[tree])
        if depth > MAX_UNROLLED_STEPS:
            return self._leaves_by_groups(self._keys.of(x))
        roots = compute(shape, lambda tree, _: scalar.cast(tree, INT32))
        return self._numbers(self._descended(roots, self._keys.of(x), depth))

    def _leaves_by_groups(self, keys: Tensor) -> Tensor:
        """Takes a group of trees at a time, so that its slots stay in the cache and it stops at its own depth."""
        trees, rows = len(self._roots), keys.shape[0]
        count = ceil_div(trees, MAX_GROUP_TREES)
        size = ceil_div(trees, count)
        # The last group is filled up with copies of the last tree.
        members = np.minimum(np.arange(count * size), trees - 1).reshape(count, size)
        trips = constant(np.ceil(self._depths[members[:, -1]] / STEPS_PER_TRIP), INT64)

        def trip(_: Tensor, carried: list[Tensor]) -> _LoopResults:
            return TRUE, [self._descended(carried[0], keys, STEPS_PER_TRIP)], []

        def walk_group(number: Tensor, _: list[Tensor]) -> _LoopResults:
            group = scalar.cast(number[()], INDEX)
            roots = compute((size, rows), lambda n, _: scalar.cast(scalar.minimum(group * size + n, trees - 1), INT32))
            (slots,), _ = control.loop(bind_size(trips[group]), TRUE, [roots], trip)
            return TRUE, [], [self._numbers(slots)]

        _, (groups,) = control.loop(count, TRUE, [], walk_group)
        return compute((trees, rows), lambda tree, row: groups[tree // size, tree % size, row])

    def _numbers(self, slots: Tensor) -> Tensor:
        return elementwise(lambda slot: scalar.cast(self._table.read(slot).bound, INT32), slots)

    def _descended(self, slots: Tensor, keys: Tensor, levels: int) -> Tensor:
        def child(parents: Tensor, tree: Expr, row: Expr) -> Expr:
            first_child, column, bound = self._table.read(parents[tree, row])
            return first_child + scalar.cast(keys[row, column] > bound, INT32)

        for _ in range(levels):
            slots = compute(slots.shape, functools.partial(child, slots))
        return slots


def combine_leaves(reducer: Reducer, leaves: Tensor, values: Tensor, dtype: DType) -> Tensor:
    """Combines the rows of `values` that the leaves choose, over the trees, as [rows, targets] of type `dtype`."""
    tree = reduce_axis(leaves.shape[0])

    def element(row: Expr, target: Expr) -> Expr:
        return builder.reduce(reducer, scalar.cast(values[leaves[tree, row], target], dtype), [tree])

    return compute((leaves.shape[1], values.shape[1]), element)


class _Slot(NamedTuple):
    first_child: Expr
    column: Expr
    bound: Expr  # of a leaf, its number


class _SlotTable:
    """The roots, and then the two children of each branch. Where a slot fits in 64 bits, one load reads it all."""

    def __init__(self, forest: Forest, splits: _Splits) -> None:
        first = np.where(splits.is_true_second, forest.if_false, forest.if_true)
        second = np.where(splits.is_true_second, forest.if_true, forest.if_false)
        nodes = np.concatenate([forest.roots, np.stack([first, second], axis=1).ravel()])
        is_leaf, branches = nodes < 0, np.maximum(nodes, 0)
        first_children = np.where(is_leaf, np.arange(len(nodes)), len(forest.roots) + 2 * branches)
        columns = np.where(is_leaf, LEAF_COLUMN, splits.columns[branches])
        bounds = np.where(is_leaf, ~nodes, splits.bounds[branches]).astype(splits.bounds.dtype)

        self._column_bits = int(columns.max()).bit_length()
        links = (first_children << self._column_bits) | columns
        if bounds.dtype == np.int32 and links.max() <= INT32.highest:
            self._fields = [constant((bounds.astype(np.int64) << HALF_WORD_BITS) | links, INT64)]
        else:
            self._fields = [constant(first_children, INT32), constant(columns, INT32), constant(bounds)]

    def read(self, slot: Expr) -> _Slot:
        if len(self._fields) > 1:
            return _Slot(*(field[slot] for field in self._fields))
        word = self._fields[0][slot]
        link, bound = scalar.cast(word, INT32), scalar.cast(word >> HALF_WORD_BITS, INT32)
        return _Slot(link >> self._column_bits, link & ((1 << self._column_bits) - 1), bound)


class _Keys:
    """The columns of keys: one for each way in which the trees look at a feature.

    A feature that is compared by order has a column in which NaN is lowest, or highest, or both. Each set that a
    feature is tested against has a column of ones and zeros.
    """

    def __init__(self, forest: Forest, dtype: DType) -> None:
        self._type = INT32 if dtype is FLOAT32 else INT64
        is_ordered = forest.tests <= Test.GT
        is_true_second = ~np.isin(forest.tests, [Test.LEQ, Test.LT, Test.NEQ])
        is_nan_second = (forest.is_nan_true | (forest.tests == Test.NEQ)) == is_true_second
        columns = np.zeros(len(forest.tests), np.int64)

        uses, numbers = np.unique((2 * forest.features + is_nan_second)[is_ordered], return_inverse=True)
        columns[is_ordered] = LEAF_COLUMN + 1 + numbers
        self._features, self._is_nan_high = np.divmod(np.append(0, uses), 2)

        self._sets: dict[_Set, int] = {}
        for branch in np.flatnonzero(~is_ordered).tolist():
            members = tuple(forest.members.get(branch, [forest.thresholds[branch]]))
            tested = _Set(int(forest.features[branch]), members, bool(is_nan_second[branch]))
            columns[branch] = len(self._features) + self._sets.setdefault(tested, len(self._sets))

        # Nothing compares as true with a threshold that is NaN.
        never = np.where(is_true_second, self._type.highest - 1, self._type.lowest)
        bounds = np.where(is_ordered, np.where(np.isnan(forest.thresholds), never, _bounds(forest, dtype)), 0)
        self.splits = _Splits(columns, bounds.astype(self._type.numpy), is_true_second)

    def of(self, x: Tensor) -> Tensor:
        ordered = _ordered_keys(x, self._features, self._is_nan_high, self._type)
        return concat([ordered, _membership_keys(x, list(self._sets), self._type)], 1) if self._sets else ordered


def _bounds(forest: Forest, dtype: DType) -> np.ndarray:
    """Returns the key of the greatest value of a type that is below each threshold, or for some tests equal to it."""
    with np.errstate(over="ignore"):
        rounded = forest.thresholds.astype(dtype.numpy)
    is_strict = np.isin(forest.tests, [Test.LT, Test.GTE])
    is_too_high = (rounded > forest.thresholds) | (is_strict & (rounded == forest.thresholds))
    bounds: np.ndarray = rising_keys(rounded) - is_too_high
    return bounds


def _ordered_keys(x: Tensor, features: np.ndarray, is_nan_high: np.ndarray, key_type: DType) -> Tensor:
    chosen = constant(features, INT32)
    nan_keys = constant(np.where(is_nan_high, key_type.highest, key_type.lowest), key_type)

    def key(row: Expr, column: Expr) -> Expr:
        value = x[row, chosen[column]]
        is_replaced = scalar.is_nan(value) | scalar.eq(column, LEAF_COLUMN)
        return scalar.where(is_replaced, nan_keys[column], rising_key(value))

    return compute((x.shape[0], len(features)), key)


class _Set(NamedTuple):
    feature: int
    members: tuple[float, ...]
    has_nan: bool


def _membership_keys(x: Tensor, sets: Sequence[_Set], key_type: DType) -> Tensor:
    """Returns 1 where a row's feature is in a set, and otherwise 0."""
    padded = np.full((len(sets), max(1, *(len(one.members) for one in sets))), np.nan)
    for row, one in zip(padded, sets, strict=True):
        row[: len(one.members)] = one.members
    with np.errstate(over="ignore"):
        rounded = padded.astype(x.dtype.numpy)
    members = constant(np.where(rounded == padded, rounded, np.nan), x.dtype)
    features, has_nan = constant([one.feature for one in sets], INT32), constant([one.has_nan for one in sets], BOOL)
    k = reduce_axis(padded.shape[1])

    def key(row: Expr, column: Expr) -> Expr:
        value = x[row, features[column]]
        is_member = scalar.eq(value, members[column, k]) | (scalar.is_nan(value) & has_nan[column])
        return builder.reduce(MAXIMUM, scalar.cast(is_member, key_type), [k])

    return compute((x.shape[0], len(sets)), key)
