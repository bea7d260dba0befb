"""Gives each register tile a version for every shape it can have, so that tails are exact and stay in registers.

With 10 rows in tiles of 4, a tile has either 4 rows or 2:

    for outer in range(3):                              for outer in range(3):
        for i in unrolled(min(4, 10 - outer * 4)):  ->      if min(4, 10 - outer * 4) == 4:
            ...                                                 for i in unrolled(4): ...
                                                            else:
                                                                for i in unrolled(2): ...
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from tilewright.ir import loops, scalar
from tilewright.ir.evaluate import Evaluator, grids
from tilewright.ir.expr import ONE, Expr, index, loads, walk
from tilewright.ir.kernel import is_flag
from tilewright.ir.loops import Allocate, Block, For, If, Statement
from tilewright.ir.rewrite import Rewriter

MAX_ENUMERATED = 1 << 16  # steps of the enclosing loops that are tried, to find the values of an extent
MAX_VECTOR_VERSIONS = 3
MAX_UNROLLED_VERSIONS = 16
MAX_STATEMENTS = 1 << 13  # once unrolled; beyond that, tails are masked or tested at run time


@dataclass(frozen=True)
class _Surroundings:
    loops: tuple[For, ...] = ()  # outermost first
    settled: frozenset[Expr] = frozenset()  # the extents that get no more versions
    budget: int = MAX_STATEMENTS  # the share of them that the loops and versions around leave to a statement


def specialize(block: Block) -> Block:
    return _specialize_block(block, _Surroundings())


def _specialize_block(block: Block, around: _Surroundings) -> Block:
    return tuple(new for statement in block for new in _specialize(statement, around))


def _specialize(statement: Statement, around: _Surroundings) -> Block:
    is_register_tile = _is_register_tile(statement)
    if is_register_tile or _is_written_out(statement):
        loop = _loop_with_tail(statement, around.settled)
        if loop is not None and not is_register_tile and _has_dynamic_tail(loop):
            return _full_or_partial(statement, around)
        if loop is not None:
            return _versions_by_extent(statement, loop, around)
    if isinstance(statement, For):
        if statement.kind == "vector":
            return _versions_by_broadcast(statement)
        around = replace(around, loops=(*around.loops, statement), budget=around.budget // _copies(statement))
    return (loops.map_blocks(statement, lambda body: _specialize_block(body, around)),)


def _is_register_tile(statement: Statement) -> bool:
    """Whether a statement allocates a buffer that can stay in registers, as no loop is left in any of its indices."""
    if not isinstance(statement, Allocate) or statement.buffer.scope != "stack":
        return False
    inside = loops.statements(statement.body)
    counters = {loop.variable for loop in inside if isinstance(loop, For) and not _is_written_out(loop)}
    accesses = loads(*map(index, loops.expressions(statement.body)))
    return all(counters.isdisjoint(access.variables) for access in accesses if access.value == statement.buffer)


def _is_written_out(statement: Statement) -> bool:
    return isinstance(statement, For) and statement.kind in ("unrolled", "vector")


def _loop_with_tail(statement: Statement, settled: frozenset[Expr]) -> For | None:
    """Finds the first unrolled or vector loop whose extent varies, but is known on entering the statement."""
    inside = [inner for inner in loops.statements((statement,)) if isinstance(inner, For)]
    inner_variables = {loop.variable for loop in inside}
    for loop in filter(_is_written_out, inside):
        extent = loop.extent
        is_known_on_entry = not extent.sources and inner_variables.isdisjoint(extent.variables)
        if is_known_on_entry and not extent.is_const and extent not in settled:
            return loop
    return None


def _has_dynamic_tail(loop: For) -> bool:
    return loop.kind == "unrolled" and any(v.op == "symbol" for v in loop.extent.variables)


def _full_or_partial(statement: Statement, around: _Surroundings) -> Block:
    """Gives unrolled loops with dynamic tails two versions in all: a full tile, and one that tests each step.

    Such a tail can have any length. Unless sums must stay in registers, a version for each is not worth its code.
    """
    full_extents: dict[Expr, Expr] = {}
    while (loop := _loop_with_tail(statement, around.settled | set(full_extents))) and _has_dynamic_tail(loop):
        full_extents[loop.extent] = index(loop.max_steps)
    inside = replace(around, settled=around.settled | set(full_extents), budget=around.budget // 2)
    full = loops.map_expressions((statement,), Rewriter(full_extents))
    is_full = scalar.all_of(scalar.eq(extent, steps) for extent, steps in full_extents.items())
    return (If(is_full, _specialize_block(full, inside), _specialize(statement, inside)),)


def _versions_by_extent(statement: Statement, loop: For, around: _Surroundings) -> Block:
    extent = loop.extent
    values = _possible_values(extent, around.loops, loop.max_steps)
    has_few_values = len(values) <= (MAX_VECTOR_VERSIONS if loop.kind == "vector" else MAX_UNROLLED_VERSIONS)
    version_count = max(len(values), 1) if has_few_values else 2
    budget = around.budget // version_count
    if len(values) > 1 and _unrolled_size(statement) > budget:
        return _specialize(statement, replace(around, settled=around.settled | {extent}))

    def version(value: Expr) -> Block:
        block = loops.map_expressions((statement,), Rewriter({extent: value}))
        return _specialize_block(block, replace(around, settled=around.settled | {value}, budget=budget))

    if has_few_values:
        versions = version(index(values[0])) if values else ()
        tested = values[1:]
    else:  # one version for a full tile, and one that masks or counts
        versions = (If(extent > 0, version(scalar.maximum(extent, 1)), version(index(0))),)
        tested = [loop.max_steps // 2, loop.max_steps] if _repays_half_version(statement, loop) else [loop.max_steps]
    for value in tested:
        versions = (If(scalar.eq(extent, value), version(index(value)), versions),)
    return loops.without_dead_code(versions)


def _repays_half_version(statement: Statement, loop: For) -> bool:
    """Whether a tail would take many masked stores, as a transposed block does. Half a vector is a common tail."""
    return loop.kind == "vector" and _is_written_out(statement) and _unrolled_size(statement) >= loop.max_steps > 2


def _copies(statement: Statement) -> int:
    """Returns how many times a statement's body is written out, with a vector loop counted as one."""
    if isinstance(statement, For) and statement.kind == "unrolled":
        return max(statement.max_steps, 1)
    return 1


def _unrolled_size(statement: Statement) -> int:
    if isinstance(statement, loops.Leaf):
        return 1
    return _copies(statement) * sum(map(_unrolled_size, loops.children(statement)))


def _possible_values(extent: Expr, enclosing: tuple[For, ...], highest: int) -> list[int]:
    """Returns the values of an extent in rising order, found by trying every step of the loops that it depends on."""
    variables = set(extent.variables)
    deciding = []
    for loop in reversed(enclosing):
        if loop.variable in variables:
            deciding.append(loop)
            variables |= loop.extent.variables
    sizes = [loop.variable.hi + 1 for loop in deciding]
    depends_on_run = len(variables) > len(deciding) or any(loop.extent.sources for loop in deciding)
    if depends_on_run or math.prod(sizes) > MAX_ENUMERATED:
        return list(range(int(max(extent.lo, 0)), highest + 1))
    evaluate = Evaluator(grids(tuple(loop.variable for loop in deciding), tuple(map(int, sizes))))
    is_reached = scalar.all_of(loop.variable < loop.extent for loop in deciding)
    values, reached = np.broadcast_arrays(evaluate(extent), evaluate(is_reached))
    return [int(value) for value in np.unique(np.maximum(values[reached], 0))]


def _versions_by_broadcast(loop: For) -> Block:
    """Adds a version for when no dynamic size broadcasts, which is usual, and in which a vector reads contiguously.

    An index into an axis that may broadcast is multiplied by a flag, which is one unless it does.
    """
    parts = walk(*map(index, loops.expressions((loop,))))
    lane_terms = [e for e in parts if e.op == "product" and loop.variable in e.variables]
    flags = {factor: ONE for term in lane_terms for factor in term.args if is_flag(factor)}
    if not flags:
        return (loop,)
    contiguous = loops.map_expressions((loop,), Rewriter(flags))
    return (If(scalar.all_of(flag.args[0] for flag in flags), contiguous, (loop,)),)
