"""Keeps a function small enough to compile in seconds.

Unrolled loops multiply with those of the stages inside them, and with the versions for tails, which no schedule asks
for and so cannot be refused for. Where the product is too much, the outermost of them stay loops.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.codegen.loops.unroll import width_of
from tilewright.ir import loops, polynomial
from tilewright.ir.expr import ONE, ZERO, Expr, walk
from tilewright.ir.indexing import offset_of
from tilewright.ir.loops import Block, For, If, Statement, Store
from tilewright.target import Target

MAX_COST = 64_000  # operations; the largest functions of the benchmark models have under half as many
GATHER_COST = 100  # many processors take a branch for each lane
MASK_COST = 20
MAX_SHORT_VECTORS = 8


def is_affordable(code: Block) -> bool:
    return _cost(code, None) <= MAX_COST


def rolled(block: Block, target: Target) -> Block:
    """The block with its outermost unrolled loops, or long vector loops, made serial."""

    def roll(statement: Statement) -> Statement:
        if isinstance(statement, For):
            is_long = statement.variable.hi >= MAX_SHORT_VECTORS * width_of(statement, target)
            if statement.kind == "unrolled" or (statement.kind == "vector" and is_long):
                return replace(statement, kind="serial")
        return loops.map_blocks(statement, lambda body: rolled(body, target))

    return tuple(map(roll, block))


def _cost(block: Block, vector: For | None) -> int:
    total = 0
    for statement in block:
        if isinstance(statement, Store):
            parts = list(walk(statement.target, statement.value))
            in_words = {e.args[0] for e in parts if e.op == "word"}
            total += sum(_weight(e, vector) if vector and e not in in_words else 1 for e in parts)
        elif not isinstance(statement, loops.Leaf):
            inner = statement if isinstance(statement, For) and statement.kind == "vector" else None
            total += _cost(statement.body + (statement.otherwise if isinstance(statement, If) else ()), inner)
    return total


def _weight(e: Expr, vector: For) -> int:
    step = polynomial.coefficient_of(offset_of(e), vector.variable) if e.op == "load" else ZERO
    is_half_word = e.op == "load" and e.dtype.bytes == 2 and e.value.scope == "constant" and step is ONE * 2
    if step is not ZERO and step is not ONE and not is_half_word:
        return GATHER_COST
    return MASK_COST if e.op == "guard" or (step is ONE and not vector.extent.is_const) else 1
