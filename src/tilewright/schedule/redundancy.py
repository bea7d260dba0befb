"""Tells whether a schedule repeats more and more work as its dynamic sizes grow.

A stage that is computed inside a tile may overlap its neighbours, which costs a fixed factor. But a mean that is
computed in each of the `n / 64` tiles of its row reads all `n` elements each time. At a typical size that may look
cheap, and yet it is quadratic. So the rules and the tuner may write only schedules that pass this check.

Work is a polynomial in the sizes, so it is enough to count it at a large size and at a vastly larger one.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction

from tilewright.ir.expr import Expr, Size, symbols_in
from tilewright.ir.rewrite import substitute
from tilewright.schedule.bounds import Bounds
from tilewright.schedule.schedule import Schedule, Stage

LARGE_SIZE = 1 << 36  # far above any tile, and above what a size that went through int32 is offset by
VAST_SIZE = 1 << 60
MAX_RISE = 64  # of the repeated share between the two. It allows for stages whose weight in the total shifts.

Sizes = Mapping[Expr, int]

_OPERATIONS: dict[str, Callable[[list[int]], int]] = {
    "product": math.prod,
    "min": min,
    "max": max,
    "floordiv": lambda pair: pair[0] // max(pair[1], 1),
    "mod": lambda pair: pair[0] % max(pair[1], 1),
}


def repeats_work(schedule: Schedule) -> bool:
    """Whether the schedule's work grows faster than that of its stages would if each were computed once."""
    symbols = symbols_in(schedule.kernel.uses)
    if not symbols or all(stage.compute_level is None for stage in schedule.stages):
        return False
    bounds = Bounds(schedule)
    large = dict.fromkeys(symbols, LARGE_SIZE)
    allowed = MAX_RISE * _redundancy(schedule, bounds, large)
    return any(_redundancy(schedule, bounds, sizes) > allowed for sizes in _vast_sizes(large))


def _vast_sizes(large: Sizes) -> Iterator[Sizes]:
    """Yields the sizes with each made vast alone, and then with all of them vast."""
    for symbol in large if len(large) > 1 else ():
        yield {**large, symbol: VAST_SIZE}
    yield dict.fromkeys(large, VAST_SIZE)


def _redundancy(schedule: Schedule, bounds: Bounds, sizes: Sizes) -> Fraction:
    """Returns how many times the kernel evaluates a term, over how many distinct terms those are."""
    counts = [_count_terms(stage, bounds, sizes) for stage in schedule.stages]
    return Fraction(sum(evaluated for evaluated, _ in counts), max(sum(distinct for _, distinct in counts), 1))


def _count_terms(stage: Stage, bounds: Bounds, sizes: Sizes) -> tuple[int, int]:
    """Returns the number of terms that a stage evaluates, and the number of distinct ones.

    A kernel does not know how its sizes are related, so the latter is not taken from the stage's shape, but from how
    far its region moves between the first step of the loops around it and the last.
    """
    nest = bounds.nests[stage]
    around = [level for level in bounds.loops_around(stage) if level.stage is not stage]
    trip_counts = [_value(bounds.nests[level.stage].bounds[level.axis], sizes) for level in around]
    variables = [bounds.nests[level.stage].variables[level.axis] for level in around]
    last_step = {v: max(count - 1, 0) for v, count in zip(variables, trip_counts, strict=True) if v.op == "var"}
    first_step = dict.fromkeys(last_step, 0)

    evaluated, distinct = math.prod(trip_counts), 1
    for axis, interval in zip(stage.axes, nest.region, strict=True):
        extent = _value(nest.bounds[axis], sizes)
        if not interval.extent.sources:  # that bound may be far too high, where a mask cuts the region short
            extent = min(extent, max(_value(interval.extent, {**sizes, **step}) for step in (first_step, last_step)))
        evaluated *= extent
        travel = _value(interval.first, {**sizes, **last_step}) - _value(interval.first, {**sizes, **first_step})
        distinct *= extent + abs(travel)
    terms_per_element = math.prod(_value(size, sizes) for size in stage.compute.reduce_shape)
    return evaluated * terms_per_element, min(distinct, evaluated) * terms_per_element


def _value(size: Size, known: Sizes) -> int:
    """Works out an index in Python's integers, which do not overflow."""
    if isinstance(size, int):
        return size
    if size.is_const:
        return int(size.value)
    if size in known:
        return known[size]
    if size.op not in _OPERATIONS and size.op != "sum":
        found = substitute(size, known)
        return int(found.value) if found.is_const else 0  # an index that data decides may not move at all
    arguments = [_value(argument, known) for argument in size.args]
    if size.op == "sum":
        constant, coefficients = size.value
        return int(constant + sum(map(operator.mul, coefficients, arguments)))
    return _OPERATIONS[size.op](arguments)
