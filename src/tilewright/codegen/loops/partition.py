"""Cuts a loop over vectors into the ranges in which the conditions on their lanes are settled.

A Concat along the vector axis would otherwise compare, mask and blend in every step:

    for c in range(12):                                       for c in range(8):
        for i in vector(32):                           ->         for i in vector(32): y[c * 32 + i] = a[...]
            y[c * 32 + i] = (a[...] if c * 32 + i < 256       for c in range(4):
                             else b[...])                         for i in vector(32): y[c * 32 + i + 256] = b[...]
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from tilewright.ir import loops, polynomial
from tilewright.ir.expr import Expr, index, variable, walk
from tilewright.ir.loops import Block, For, Statement
from tilewright.ir.rewrite import Rewriter

MAX_RANGES = 8


def partition(block: Block) -> Block:
    return tuple(new for statement in block for new in _partition(statement))


def _partition(statement: Statement) -> Block:
    if isinstance(statement, For) and statement.kind == "serial" and statement.extent.is_const:
        bounds = sorted({0, *_turning_points(statement), statement.max_steps})
        if 1 < len(bounds) - 1 <= MAX_RANGES:
            return tuple(new for first, end in itertools.pairwise(bounds) for new in _part(statement, first, end))
    return (loops.map_blocks(statement, partition),)


def _turning_points(loop: For) -> set[int]:
    """Returns the steps at which a condition on the lanes starts or stops being the same for them all."""
    vectors = [inner for inner in loop.body if isinstance(inner, For) and inner.kind == "vector"]
    points = set()
    for vector in vectors:
        for e in walk(*map(index, loops.expressions(vector.body))):
            if e.op == "lt" and not e.sources and e.variables == {loop.variable, vector.variable}:
                points |= _turning_points_of(e, loop.variable)
    return {point for point in points if 0 < point < loop.max_steps}


def _turning_points_of(condition: Expr, counter: Expr) -> set[int]:
    left, right = condition.args
    if left.dtype is not counter.dtype:
        return set()
    margin = left - right  # the condition holds while this is negative
    step = polynomial.coefficient_of(margin, counter)
    if step is None or not step.is_const or step.value == 0:
        return set()
    by_lane = margin - step * counter
    if step.value > 0:  # each lane stops holding at some step
        return {-(int(offset) // step.value) for offset in (by_lane.lo, by_lane.hi)}
    return {int(offset) // -step.value + 1 for offset in (by_lane.lo, by_lane.hi)}


def _part(loop: For, first: int, end: int) -> Block:
    """Returns the loop over some of its steps. The narrower range of its variable lets the conditions simplify."""
    if end - first == 1:
        return loops.map_expressions(loop.body, Rewriter({loop.variable: index(first)}))
    counter = variable(loop.variable.name, end - first)
    body = loops.map_expressions(loop.body, Rewriter({loop.variable: counter + first}))
    return (replace(loop, variable=counter, extent=index(end - first), body=body),)
