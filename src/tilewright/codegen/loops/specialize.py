"""Gives each register tile a version for every shape it can have, so that tails are exact and stay in registers."""

from __future__ import annotations

import math

import numpy as np

from tilewright.ir import loops, scalar
from tilewright.ir.evaluate import Evaluator, grids
from tilewright.ir.expr import ONE, Expr, index, walk
from tilewright.ir.kernel import is_flag
from tilewright.ir.loops import Allocate, Block, For, If, Statement
from tilewright.ir.rewrite import Rewriter

MAX_ENUMERATED = 1 << 16
MAX_VECTOR_VERSIONS = 3
MAX_UNROLLED_VERSIONS = 16
MAX_STATEMENTS = 1 << 13  # once unrolled; beyond that, tails are masked or tested at run time


def specialize(
    block: Block, around: tuple[For, ...] = (), settled: frozenset[Expr] = frozenset(), room: int = MAX_STATEMENTS
) -> Block:
    """`room` is the share of `MAX_STATEMENTS` that the versions around leave to each statement."""
    return tuple(new for statement in block for new in _specialize(statement, around, settled, room))


def _specialize(statement: Statement, around: tuple[For, ...], settled: frozenset[Expr], room: int) -> Block:
    is_fixed_loop = isinstance(statement, For) and statement.kind in ("unrolled", "vector")
    if is_fixed_loop or (isinstance(statement, Allocate) and statement.buffer.scope == "stack"):
        inside = [inner for inner in loops.statements((statement,)) if isinstance(inner, For)]
        unknown = {loop.variable for loop in inside}
        for loop in inside:
            extent = loop.extent
            is_dynamic = not (extent.is_const or extent in settled or extent.sources) and unknown.isdisjoint(
                extent.variables
            )
            if is_dynamic and loop.kind in ("unrolled", "vector"):
                return _by_extent(statement, loop, around, settled, room)
    if isinstance(statement, For) and statement.kind == "vector":
        return _by_broadcast(statement)
    inner = (*around, statement) if isinstance(statement, For) else around
    return (loops.map_blocks(statement, lambda body: specialize(body, inner, settled, room // _steps(statement))),)


def _by_extent(statement: Statement, loop: For, around: tuple[For, ...], settled: frozenset[Expr], room: int) -> Block:
    extent, most = loop.extent, int(min(loop.extent.hi, loop.variable.hi + 1))
    values = _possible_values(extent, around, most)
    are_few = len(values) <= (MAX_VECTOR_VERSIONS if loop.kind == "vector" else MAX_UNROLLED_VERSIONS)
    share = room // max(len(values) if are_few else 2, 1)
    if len(values) > 1 and _unrolled_size(statement) > share:
        return _specialize(statement, around, settled | {extent}, room)

    def version(value: Expr) -> Block:
        block = loops.map_expressions((statement,), Rewriter({extent: value}))
        return specialize(block, around, settled | {value}, share)

    if are_few:
        rest = version(index(values.pop(0))) if values else ()
    else:  # one full version, and one that masks or counts
        values, rest = [most], (If(extent > 0, version(scalar.maximum(extent, 1)), version(index(0))),)
    for value in values:
        rest = (If(scalar.eq(extent, value), version(index(value)), rest),)
    return loops.without_dead_code(rest)


def _steps(statement: Statement) -> int:
    """How many times a statement's body is written out, with a vector loop counted as one."""
    if isinstance(statement, For) and statement.kind == "unrolled":
        return max(int(min(statement.extent.hi, statement.variable.hi + 1)), 1)
    return 1


def _unrolled_size(statement: Statement) -> int:
    if isinstance(statement, loops.Leaf):
        return 1
    inside = statement.body + (statement.otherwise if isinstance(statement, If) else ())
    return _steps(statement) * sum(map(_unrolled_size, inside))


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
    return (If(scalar.all_of(flag.args[0] for flag in flags), plain, (loop,)),)
