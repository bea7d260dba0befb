"""Writes out unrolled loops, and cuts vector loops to the width of the target's vectors."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.ir import loops, scalar
from tilewright.ir.expr import FALSE, TRUE, Expr, index, variable
from tilewright.ir.loops import Block, For, If, Statement, Store
from tilewright.ir.rewrite import Rewriter
from tilewright.target import Target


def unroll(block: Block, target: Target) -> Block:
    return tuple(new for statement in block for new in _unroll(statement, target))


def width_of(loop: For, target: Target) -> int:
    """Returns how many steps of a loop one copy of its body takes."""
    if loop.kind != "vector":
        return 1
    element_bytes = [store.buffer.dtype.bytes for store in loop.body if isinstance(store, Store)]
    return target.lanes(max(element_bytes, default=1))


def _unroll(statement: Statement, target: Target) -> Iterator[Statement]:
    if not isinstance(statement, For) or statement.kind not in ("unrolled", "vector"):
        yield loops.map_blocks(statement, lambda body: unroll(body, target))
        return
    count = statement.max_steps
    width = width_of(statement, target)
    for first in range(0, count, width):
        lanes = min(width, count - first)
        # Every vector uses the same variable, so that the back end can share what they have in common.
        lane = variable("lane", lanes) if lanes > 1 else index(0)
        body = _body_at(statement, lane + first)
        if lanes > 1:
            yield For(lane, scalar.minimum(statement.extent - first, lanes), body, "vector")
        else:
            runs = statement.extent > first
            if runs is TRUE:
                yield from unroll(body, target)
            elif runs is not FALSE:
                yield If(runs, unroll(body, target))


def _body_at(loop: For, step: Expr) -> Block:
    return loops.map_expressions(loop.body, Rewriter({loop.variable: step}))
