"""Recognises a contraction by how it reads, whatever operator it came from."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir import polynomial
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import Expr
from tilewright.ir.indexing import offset_of, typical
from tilewright.ir.reducer import SUM

MIN_COLUMNS = 8  # fewer leave a vector partly empty


@dataclass(frozen=True)
class Contraction:
    """A sum of left * right, where each element of `left` serves every column and each of `right` every row."""

    left: Expr
    right: Expr  # the weights, if either is
    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]
    columns: tuple[Expr, ...]  # never empty

    @property
    def has_weights(self) -> bool:
        return is_weight(self.right)

    @property
    def swapped(self) -> Contraction:
        return Contraction(self.right, self.left, self.batch, self.columns, self.rows)


def is_weight(load: Expr) -> bool:
    return bool(load.value.scope == "constant")


def factors_of(term: Expr) -> tuple[Expr, Expr] | None:
    """Returns the two loads of a multiplication, each of which may be cast."""
    if term.op != "mul":
        return None
    left, right = (factor.args[0] if factor.op == "cast" else factor for factor in term.args)
    if left.op != "load" or right.op != "load" or left is right or any(i.sources for i in left.args + right.args):
        return None
    return left, right


def contraction_of(compute: Compute) -> Contraction | None:
    """Returns the compute as a contraction, if it is one. Each pattern of reads is matched only once."""
    factors = factors_of(compute.body) if compute.reducer is SUM and compute.reduce_shape else None
    if factors is None:
        return None
    roles = match_contraction(compute.axes, *(_Read(load.variables, is_weight(load)) for load in factors))
    if roles is None:
        return None
    left, right = reversed(factors) if roles.is_swapped else factors
    return Contraction(left, right, roles.batch, roles.rows, roles.columns)


class _Read(NamedTuple):
    variables: frozenset[Expr]
    is_weight: bool


class _Roles(NamedTuple):
    is_swapped: bool  # whether the first factor is the right operand
    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]
    columns: tuple[Expr, ...]


@functools.lru_cache(maxsize=4096)
def match_contraction(axes: tuple[Expr, ...], first: _Read, second: _Read) -> _Roles | None:
    """An axis that just one factor uses is a row or a column, and any other is a batch axis.

    The right operand, whose axes are the columns, is the weights. Failing that, it is the one that has the last of
    those axes.
    """
    axes = tuple(axis for axis in axes if not axis.is_const)
    unshared = [axis for axis in axes if (axis in first.variables) != (axis in second.variables)]
    if not unshared:
        return None
    is_swapped = first.is_weight if first.is_weight != second.is_weight else unshared[-1] in first.variables
    right = first if is_swapped else second
    columns = tuple(axis for axis in unshared if axis in right.variables)
    if not columns:
        return None
    batch = tuple(axis for axis in axes if axis not in unshared)
    rows = tuple(axis for axis in unshared if axis not in columns)
    return _Roles(is_swapped, batch, rows, columns)


def best_way_round(contraction: Contraction) -> Contraction:
    """Where neither operand is a weight, puts on the right the one that is best treated as the weights.

    That is the one that no window slides over, or else the one with fewer axes of its own.
    """
    if contraction.has_weights or max((typical(axis.extent) for axis in contraction.rows), default=0) < MIN_COLUMNS:
        return contraction
    return min(contraction, contraction.swapped, key=lambda way: (_is_read_again(way.right), len(way.columns)))


def is_windowed(load: Expr, *taps: Expr) -> bool:
    """Says whether one of the reduction axes `taps` slides along an index of a load, as in x[i + tap]."""
    for i in load.args:
        variables = {term for term in polynomial.terms(i) if term.op == "var"}
        if len(variables) > 1 and not variables.isdisjoint(taps):
            return _is_read_again(load)
    return False


def _is_read_again(load: Expr) -> bool:
    return math.prod(typical(v.extent) for v in load.variables if v.op == "var") > typical(load.value.size)


def stride(load: Expr, axis: Expr) -> Expr | None:
    """Returns how far a load moves in memory for a step along an axis, or None if that varies."""
    return polynomial.coefficient_of(offset_of(load), axis)
