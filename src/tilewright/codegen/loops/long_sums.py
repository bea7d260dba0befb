"""Keeps a long sum of float32 from drifting, whatever its schedule.

An accumulator that has grown large drops the low digits of each new term, and stops moving at all after 2**24 equal
ones. So a loop that may be long is cut into blocks, and after each block the sum moves into a second accumulator:

    sum = 0                        sum = 0; high = 0
    for k in range(n):      ->     for block in range(ceil(n / 1024)):
        sum += x[k]                    for step in range(min(1024, n - block * 1024)):
                                           sum += x[block * 1024 + step]
                                       high, sum = high + sum, what that addition rounded away
                                   sum += high

That is Kahan's compensated summation with blocks for terms, so the error does not grow with the length, and the
innermost loop is as it was.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from tilewright.ir import loops, scalar
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import ZERO, Expr, as_size, index, variable
from tilewright.ir.indexing import flatten
from tilewright.ir.loops import Allocate, Block, Buffer, For, If, Statement, Store
from tilewright.ir.reducer import SUM
from tilewright.ir.rewrite import Rewriter

MAX_PLAIN_STEPS = 1 << 11
MAX_PLAIN_PRODUCTS = 1 << 13  # as a matmul would feel the cost; equal terms, the worst, drift by 1e-4 over so many
BLOCK_STEPS = 1 << 10


def may_drift(compute: Compute, steps: Sequence[Expr]) -> bool:
    """`steps` are the variables of the loops whose terms one accumulator takes in turn."""
    limit = MAX_PLAIN_PRODUCTS if len(compute.loads) > 1 else MAX_PLAIN_STEPS
    return compute.reducer is SUM and compute.dtype is FLOAT32 and _most_steps(steps) > limit


def compensated(clear: Block, update: Block, steps: Sequence[Expr], local: Callable[[Buffer], Buffer]) -> Block:
    """Does what `clear + update` does, without the drift.

    clear: loops around one store, which sets each accumulator to zero.
    update: the loops that add the terms. `steps` are the variables of those that each accumulator goes through.
    local: gives a new buffer its memory.
    """
    steps = [step for step in steps if step is not ZERO]
    stores = [statement for statement in loops.statements(clear) if isinstance(statement, Store)]
    if not stores:  # there are no results
        return clear + update
    cell = stores[0].target
    own = [loop.variable for loop in loops.statements(clear) if isinstance(loop, For) and loop.kind != "thread"]
    buffer = local(Buffer(f"{cell.value.name}_high", (2, *(v.extent for v in own)), FLOAT32))
    high, saved = buffer.at(0, *own), buffer.at(1, *own)
    # The loop to cut is the innermost one that is too long together with those inside it.
    position = max(n for n in range(len(steps)) if _most_steps(steps[n:]) > BLOCK_STEPS)
    length = 1 << int(math.log2(BLOCK_STEPS / _most_steps(steps[position + 1 :])))

    def rewrite(block: Block, entered: frozenset[Expr]) -> Block:
        return tuple(rewrite_statement(statement, entered) for statement in block)

    def rewrite_statement(statement: Statement, entered: frozenset[Expr]) -> Statement:
        if isinstance(statement, For):
            if statement.variable is steps[position]:
                carry = _for_each_cell(clear, entered, _carry(cell, high, saved))
                return _in_blocks(statement, steps[:position], length, carry)
            entered = entered | {statement.variable}
        return loops.map_blocks(statement, lambda body: rewrite(body, entered))

    # A dynamic sum is mostly shorter than one block, and then leaves the second accumulators alone.
    may_carry = index(scalar.product(step.extent for step in steps[: position + 1])) >= length
    start = If(may_carry, _for_each_cell(clear, (), (Store(high, scalar.const(0, FLOAT32)),)))
    finish = If(may_carry, _for_each_cell(clear, (), (Store(cell, cell + high),)))
    block = (Allocate(buffer, loops.without_dead_code((*clear, start, *rewrite(update, frozenset()), finish))),)
    outermost = update[0] if update else None
    if isinstance(outermost, For) and outermost.variable is steps[position] and outermost.extent.sources:
        # The runs of a ragged sum are mostly so short that even the loop over their one block would show.
        return (If(outermost.extent <= length, clear + update, block),)
    return block


def _most_steps(steps: Sequence[Expr]) -> float:
    return math.prod(step.hi + 1 for step in steps)


def _carry(cell: Expr, high: Expr, saved: Expr) -> Block:
    """Adds `cell` to `high`, and leaves in it what was rounded away. An infinite sum has no such remainder."""
    remainder = scalar.where(scalar.absolute(high) < math.inf, cell - (high - saved), 0)
    return Store(saved, high), Store(high, high + cell), Store(cell, remainder)


def _in_blocks(loop: For, outer_steps: Sequence[Expr], length: int, carry: Block) -> For:
    """Carries whenever the count of steps, through the outer loops too, passes a multiple of `length`."""
    name, bound = loop.variable.name, loop.variable.extent
    block = variable(f"{name}_block", as_size(scalar.ceildiv(bound, length)))
    step = variable(f"{name}_step", min(length, bound) if isinstance(bound, int) else length)
    count = scalar.minimum(loop.extent - block * length, length)
    body = loops.map_expressions(loop.body, Rewriter({loop.variable: block * length + step}))
    before = flatten(outer_steps, [outer.extent for outer in outer_steps]) * loop.extent
    is_due = before % length + count >= length
    steps = replace(loop, variable=step, extent=count, body=body)
    return For(block, scalar.ceildiv(loop.extent, length), (steps, If(is_due, carry)))


def _for_each_cell(clear: Block, entered: Collection[Expr], body: Block) -> Block:
    """`body` in place of the store of `clear`, without the loops that have been entered already."""
    result: Block = ()
    for statement in clear:
        if isinstance(statement, Store):
            result += body
        elif isinstance(statement, For) and statement.variable in entered:
            result += _for_each_cell(statement.body, entered, body)
        else:
            result += (loops.map_blocks(statement, lambda inner: _for_each_cell(inner, entered, body)),)
    return result
