"""Writes out unrolled loops, and cuts vector loops to the width of the target's vectors."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.ir import loops, scalar
from tilewright.ir.expr import Expr, index, variable
from tilewright.ir.loops import Block, For, If, Statement, Store
from tilewright.ir.rewrite import Rewriter
from tilewright.target import Target


def unroll(block: Block, target: Target) -> Block:
    return tuple(new for statement in block for new in _unroll(statement, target))


def width_of(loop: For, target: Target) -> int:
    """How many steps of a loop one copy of its body takes."""
    if loop.kind != "vector":
        return 1
    return target.lanes(max((s.buffer.dtype.bytes for s in loop.body if isinstance(s, Store)), default=1))


def _unroll(statement: Statement, target: Target) -> Iterator[Statement]:
    if not isinstance(statement, For) or statement.kind not in ("unrolled", "vector"):
        yield loops.map_blocks(statement, lambda body: unroll(body, target))
        return
    count = int(min(statement.extent.hi, statement.variable.hi + 1))
    width = width_of(statement, target)
    for first in range(0, count, width):
        lanes = min(width, count - first)
        # Every vector uses the same variable, so that the back end can share what they have in common.
        lane = variable("lane", lanes) if lanes > 1 else index(0)
        body = _at(statement, lane + first)
        if lanes > 1:
            yield For(lane, scalar.minimum(statement.extent - first, lanes), body, "vector")
        else:
            yield from loops.without_dead_code([If(statement.extent > first, unroll(body, target))])


def _at(loop: For, step: Expr) -> Block:
    return loops.map_expressions(loop.body, Rewriter({loop.variable: step}))
