"""Gives each register tile a version for every shape that it can have, so that tails are exact and stay in registers."""

from __future__ import annotations

import math

import numpy as np

from tilewright.ir import loops, scalar
from tilewright.ir.evaluate import Evaluator, grids
from tilewright.ir.expr import ONE, Expr, index, walk
from tilewright.ir.kernel import is_flag
from tilewright.ir.loops import Allocate, Block, For, Statement, When
from tilewright.ir.rewrite import Rewriter

MAX_ENUMERATED = 1 << 16
MAX_VECTOR_VERSIONS = 3
MAX_UNROLLED_VERSIONS = 16


def specialize(block: Block, around: tuple[For, ...] = (), settled: frozenset[Expr] = frozenset()) -> Block:
    return tuple(new for statement in block for new in _specialize(statement, around, settled))


def _specialize(statement: Statement, around: tuple[For, ...], settled: frozenset[Expr]) -> Block:
    is_fixed_loop = isinstance(statement, For) and statement.kind in ("unrolled", "vector")
    if is_fixed_loop or (isinstance(statement, Allocate) and statement.buffer.scope == "stack"):
        inside = [inner for inner in loops.statements((statement,)) if isinstance(inner, For)]
        unknown = {loop.variable for loop in inside}
        for loop in inside:
            extent = loop.extent
            is_open = not (extent.is_const or extent in settled or extent.sources) and unknown.isdisjoint(
                extent.variables
            )
            if is_open and loop.kind in ("unrolled", "vector"):
                return _by_extent(statement, loop, around, settled)
    if isinstance(statement, For) and statement.kind == "vector":
        return _by_broadcast(statement)
    inner = (*around, statement) if isinstance(statement, For) else around
    return (loops.map_blocks(statement, lambda body: specialize(body, inner, settled)),)


def _by_extent(statement: Statement, loop: For, around: tuple[For, ...], settled: frozenset[Expr]) -> Block:
    def version(value: Expr) -> Block:
        return specialize(loops.map_expressions((statement,), Rewriter({extent: value})), around, settled | {value})

    extent, most = loop.extent, int(min(loop.extent.hi, loop.variable.hi + 1))
    values = _possible_values(extent, around, most)
    if len(values) <= (MAX_VECTOR_VERSIONS if loop.kind == "vector" else MAX_UNROLLED_VERSIONS):
        rest = version(index(values.pop(0))) if values else ()
    else:  # one full version, and one that masks or counts
        values, rest = [most], (When(extent > 0, version(scalar.maximum(extent, 1)), version(index(0))),)
    for value in values:
        rest = (When(scalar.eq(extent, value), version(index(value)), rest),)
    return loops.map_expressions(rest, lambda e: e)


def _possible_values(extent: Expr, around: tuple[For, ...], most: int) -> list[int]:
    """In rising order, found by trying every step of the loops that the extent depends on."""
    needed, used = set(extent.variables), []
    for loop in reversed(around):
        if loop.variable in needed:
            used.append(loop)
            needed |= loop.extent.variables
    sizes = tuple(loop.variable.hi + 1 for loop in used)
    if len(needed) > len(used) or math.prod(sizes) > MAX_ENUMERATED or any(loop.extent.sources for loop in used):
        return list(range(int(max(extent.lo, 0)), most + 1))
    at = Evaluator(grids(tuple(loop.variable for loop in used), tuple(map(int, sizes))))
    values, reached = np.broadcast_arrays(at(extent), at(scalar.all_of(loop.variable < loop.extent for loop in used)))
    return [int(value) for value in np.unique(np.maximum(values[reached], 0))]


def _by_broadcast(loop: For) -> Block:
    """Sizes that may broadcast mostly do not, and then a vector loop reads contiguous memory."""
    found = walk(*map(index, loops.expressions((loop,))))
    flags = list(
        dict.fromkeys(
            f for e in found if e.op == "product" and loop.variable in e.variables for f in e.args if is_flag(f)
        )
    )
    if not flags:
        return (loop,)
    plain = loops.map_expressions((loop,), Rewriter(dict.fromkeys(flags, ONE)))
    return (When(scalar.all_of(flag.args[0] for flag in flags), plain, (loop,)),)
