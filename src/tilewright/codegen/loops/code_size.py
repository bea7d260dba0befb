"""Keeps a function small enough to compile in seconds.

Unrolled loops multiply with those of the stages inside them, and with the versions for tails, which no schedule asks
for and so cannot be refused for. Where that comes to too much, the outermost of them stay loops.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from tilewright.codegen.loops.unroll import width_of
from tilewright.ir import loops, polynomial
from tilewright.ir.expr import ONE, ZERO, Expr, index, walk
from tilewright.ir.indexing import offset_of
from tilewright.ir.loops import Block, For, Statement, Store
from tilewright.target import Target

MAX_COST = 64_000  # operations; the largest functions of the benchmark models have under half as many
GATHER_COST = 100  # many processors take a branch for each lane
MASK_COST = 20  # of a masked load or store
MAX_SHORT_VECTORS = 8  # a vector loop of more vectors than this is long


def is_affordable(code: Block) -> bool:
    """Unrolled copies of a store cost about the same, so only the first of each kind is looked into."""
    costs: dict[Hashable, int] = {}

    def cost(statement: Statement, vector: For | None) -> int:
        if isinstance(statement, Store):
            lanes = vector and (vector.variable, vector.extent.is_const)
            kind = (statement.buffer, statement.value.depth, statement.value.sources, lanes)
            if kind not in costs:
                costs[kind] = _store_cost(statement, vector)
            return costs[kind]
        vector = statement if isinstance(statement, For) and statement.kind == "vector" else None
        return sum(cost(inner, vector) for inner in loops.children(statement))

    return sum(cost(statement, vector=None) for statement in code) <= MAX_COST


def rolled(block: Block, target: Target) -> Block:
    """Returns the block with its outermost unrolled loops, or long vector loops, made serial."""

    def roll(statement: Statement) -> Statement:
        if isinstance(statement, For):
            is_long = statement.variable.hi >= MAX_SHORT_VECTORS * width_of(statement, target)
            if statement.kind == "unrolled" or (statement.kind == "vector" and is_long):
                return replace(statement, kind="serial")
        return loops.map_blocks(statement, lambda body: rolled(body, target))

    return tuple(map(roll, block))


def _store_cost(store: Store, vector: For | None) -> int:
    """Counts its operations. `vector` is the vector loop around it, if any."""
    parts = list(walk(store.target, store.value))
    if vector is None:
        return len(parts)
    read_as_words = {e.args[0] for e in parts if e.op == "word"}  # which are contiguous, though they look strided
    return sum(1 if e in read_as_words else _vector_cost(e, vector) for e in parts)


def _vector_cost(e: Expr, vector: For) -> int:
    if e.op == "guard":
        return MASK_COST
    if e.op != "load":
        return 1
    stride = polynomial.coefficient_of(offset_of(e), vector.variable)
    if stride is ONE:
        return 1 if vector.extent.is_const else MASK_COST
    is_half_of_word = e.dtype.bytes == 2 and e.value.scope == "constant" and stride is index(2)
    return 1 if stride is ZERO or is_half_of_word else GATHER_COST
