"""Reductions whose bounds depend on an index or on data.

Such a bound is a condition around the term, and the axis is as long as the longest of the runs:

    y[i] = sum over k < longest of (x[starts[i] + k] if k < counts[i] else 0)

So every pass, the interpreter and the gradients see a plain reduction, and are right. Bound inference then turns the
condition into the extent of the loop, so that the other steps never run. A mask such as `k <= i` is the same thing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from tilewright.ir import polynomial, scalar
from tilewright.ir.conditions import conjuncts, room_of
from tilewright.ir.contraction import Contraction, contraction_of
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import FAILURE, FALSE, TRUE, Expr, index, loads
from tilewright.ir.guards import guarded
from tilewright.ir.indexing import Interval, interval_of, is_in_range
from tilewright.ir.ordered import update_of
from tilewright.ir.reducer import CustomReducer
from tilewright.ir.rewrite import Rewriter

MAX_WINDOW = 16  # steps. So short an axis is better unrolled, with its condition, than given a varying extent.


class Limit(NamedTuple):
    """What a condition says about an axis: that it is at least `value`, or else at most that."""

    value: Expr
    is_lower: bool


class Narrowed(NamedTuple):
    interval: Interval
    settled: list[Expr]  # the conditions that hold throughout it


def limit_of(condition: Expr, axis: Expr) -> Limit | None:
    room = room_of(condition)
    step = None if room is None or axis not in room.variables else polynomial.coefficient_of(room, axis)
    if room is None or step is None or not step.is_const:
        return None
    rest = room - step * axis
    if step.value > 0:
        return Limit(scalar.ceildiv(-rest, step), is_lower=True)
    return Limit(rest // -step, is_lower=False)


def conditions_around(term: Expr, idle: Expr) -> tuple[list[Expr], Expr]:
    """Returns the conditions without which a term is `idle`, from the outermost, and what it is with them."""
    conditions: list[Expr] = []
    while (choice := _choice_in(term)) and idle in choice[1:]:
        condition, then, otherwise = choice
        conditions += conjuncts(condition if otherwise is idle else ~condition)
        term = then if otherwise is idle else otherwise
    return conditions, term


def _choice_in(term: Expr) -> tuple[Expr, ...] | None:
    """Returns the operands of a select. One between two indices stands inside its cast."""
    if term.op == "cast" and term.args[0].op == "select":
        condition, *branches = term.args[0].args
        return condition, *(scalar.cast(branch, term.dtype) for branch in branches)
    return term.args if term.op == "select" else None


def conditions_of(compute: Compute) -> list[Expr]:
    """Returns the conditions without which a step of a reduction or of a scatter does nothing."""
    if update := update_of(compute):
        return list(conjuncts(update.condition))
    if compute.reducer is None:
        return []
    return conditions_around(compute.body, compute.reducer.identity(compute.dtype))[0]


def ragged_axes(compute: Compute) -> dict[Expr, list[Limit]]:
    """Returns the axes whose loops are worth narrowing, each with its limits."""
    return _ragged_axes(compute) if compute.body.op == "update" or _choice_in(compute.body) else {}


@functools.lru_cache(maxsize=1024)
def _ragged_axes(compute: Compute) -> dict[Expr, list[Limit]]:
    conditions, update = conditions_of(compute), update_of(compute)
    free_axes = [compute.axes[n] for n in update.free_axes] if update else []
    has_costly_steps = update is not None or isinstance(compute.reducer, CustomReducer)
    found = {}
    for axis in (*free_axes, *compute.reduce_axes):
        limits = [limit for condition in conditions if (limit := limit_of(condition, axis))]
        if limits and (axis.hi >= MAX_WINDOW or has_costly_steps or any(limit.value.sources for limit in limits)):
            found[axis] = limits
    return found


def axes_that_pick_bounds(compute: Compute) -> frozenset[Expr]:
    """Returns the axes at which the bounds are read from data. Steps of those cannot share a loop of the reduction."""
    values = [limit.value for limits in ragged_axes(compute).values() for limit in limits]
    return frozenset(axis for load in loads(*values) for axis in load.variables if axis.op == "var")


def tests_within_loops(compute: Compute) -> list[Expr]:
    """Returns the conditions that may be left, whatever the loops, once those on a single axis are settled."""
    conditions = conditions_of(compute)
    for n, condition in enumerate(conditions):
        axes = [variable for variable in condition.variables if variable.op == "var"]
        if (
            condition.sources
            or len(axes) != 1
            or axes[0] not in ragged_axes(compute)
            or not limit_of(condition, axes[0])
        ):
            return conditions[n:]
    return []


def without_bounds(compute: Compute) -> Compute:
    """Returns a reduction as its loops see it, once they keep to its bounds. It is only for judging schedules."""
    axes = ragged_axes(compute)
    if not axes or compute.reducer is None:
        return compute
    conditions, term = conditions_around(compute.body, compute.reducer.identity(compute.dtype))
    are_bounds = all(any(limit_of(condition, axis) for axis in axes) for condition in conditions)
    return replace(compute, body=term) if are_bounds else compute


def contraction_within_bounds(compute: Compute) -> Contraction | None:
    """Does what `contraction_of` does, for a rule that only arranges loops, and so cannot lose the bounds."""
    contraction = contraction_of(without_bounds(compute))
    if contraction is None or axes_that_pick_bounds(compute).difference(contraction.batch):
        return None
    return contraction


def narrowed(
    compute: Compute, axis: Expr, ranges: Mapping[Expr, Interval], can_read: Callable[[Expr], bool]
) -> Narrowed:
    """Returns the part of an axis's range outside which nothing happens, while the other axes stay in theirs.

    `can_read` says whether a load may be moved out to the start of the axis's loops.
    """
    others = {other: interval for other, interval in ranges.items() if other is not axis}
    varying = {other: interval for other, interval in others.items() if interval.first is not interval.last}
    at_points = Rewriter({other: interval.first for other, interval in others.items() if other not in varying})
    first, last = ranges[axis]
    settled = []
    is_reached: Expr | None = TRUE  # whether the conditions so far let any step through, as long as that is known
    for condition in conditions_of(compute):
        is_fixed = condition.variables.isdisjoint(varying) and all(map(can_read, loads(condition)))
        limit = limit_of(condition, axis)
        if is_fixed and axis not in condition.variables and is_reached is not None:
            is_reached = scalar.where(is_reached, at_points(condition), FALSE)
            continue
        end = None
        if limit is not None and _is_safe(limit.value) and all(map(can_read, loads(condition))):
            end = _outermost(limit._replace(value=at_points(limit.value)), varying)
        elif limit is not None and is_fixed and is_reached is not None:
            nothing = index(axis.extent) if limit.is_lower else index(-1)
            has_steps = TRUE if (first, last) == ranges[axis] else first <= last
            end = scalar.where(scalar.where(is_reached, has_steps, FALSE), at_points(limit.value), nothing)
        if limit is not None and end is not None:
            first, last = (scalar.maximum(first, end), last) if limit.is_lower else (first, scalar.minimum(last, end))
        if end is not None and is_fixed:
            settled.append(condition)
        elif FAILURE in condition.sources:  # it must run for every step that reaches it
            break
        else:
            is_reached = None
    return Narrowed(Interval(guarded(first), guarded(last)), settled)


def _is_safe(e: Expr) -> bool:
    """Whether an expression can be evaluated without the conditions that come before it."""
    return FAILURE not in e.sources and all(map(is_in_range, loads(e)))


def _outermost(limit: Limit, varying: Mapping[Expr, Interval]) -> Expr | None:
    """Returns the least that a lower limit can be, or the most that an upper one can."""
    data = [term for term in polynomial.terms(limit.value) if term.sources and term.variables.isdisjoint(varying)]
    hull = interval_of(limit.value, {**varying, **{term: Interval(term, term) for term in data}})
    if hull is None:
        return None
    return hull.first if limit.is_lower else hull.last
