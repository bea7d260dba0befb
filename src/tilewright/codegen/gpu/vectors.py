"""Lowers vector loops. A thread has no vector arithmetic, but it reads and writes up to 16 bytes in one access.

For example, where `x` and `y` are aligned:

    for lane in 4 (vector):                  copy(read[0], x[i], count=4)
        y[i + lane] = exp(x[i + lane])  ->   for lane in 4 (unrolled): result[lane] = exp(read[lane])
                                             copy(y[i], result[0], count=4)
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from tilewright.codegen.gpu.instructions import COPY, access_width, as_padded_load, lane_count
from tilewright.ir import loops, polynomial
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import TRUE, Expr, index
from tilewright.ir.indexing import is_in_range
from tilewright.ir.loops import Allocate, Block, Buffer, For, If, Instruction, Statement, Store, with_allocations
from tilewright.ir.rewrite import Rewriter, expand, substitute


def without_needless_guards(block: Block) -> Block:
    """Unguards the loads that are always in range, as those of packed weights and padded shared tiles are."""

    def unguard(e: Expr) -> Expr:
        return e.args[1] if _is_guarded_load(e) and is_in_range(e.args[1]) else e

    return loops.map_expressions(block, functools.partial(expand, rule=unguard, done={}))


def with_wide_accesses(block: Block) -> Block:
    """Replaces each vector loop by wide copies and an unrolled loop."""
    return tuple(new for statement in block for new in _lower_statement(statement))


def reads_in(value: Expr) -> Iterator[Expr]:
    """Yields the outermost loads of an expression, each with its guard."""
    seen: set[Expr] = set()
    pending = [value]
    while pending:
        e = pending.pop()
        if not e.sources or e in seen:
            continue
        seen.add(e)
        if e.op == "load" or _is_guarded_load(e):
            yield e
        else:
            pending += e.args


def _is_guarded_load(e: Expr) -> bool:
    return e.op == "guard" and e.args[1].op == "load"


def _lower_statement(statement: Statement) -> Block:
    if not isinstance(statement, For) or statement.kind != "vector":
        return (loops.map_blocks(statement, with_wide_accesses),)
    lane, extent = statement.variable, statement.extent
    lane_by_lane = For(lane, extent, statement.body, "unrolled")
    stores = [store for store in statement.body if isinstance(store, Store)]
    if len(stores) < len(statement.body):
        return (lane_by_lane,)
    lanes = index(lane_count(lane))
    full_vector = tuple(new for store in stores for new in _lower_store(store, lane))
    limits = extent.args if extent.op == "min" else (extent,)
    is_full_or_empty = all(polynomial.exact_quotient(limit, lanes) is not None for limit in limits)
    tail = () if is_full_or_empty else (lane_by_lane,)
    return (If(extent >= lanes, full_vector, tail),)


def _lower_store(store: Store, lane: Expr) -> Block:
    """Lowers the store of a full vector: it reads into registers, works lane by lane, and writes from registers."""
    target = store.target
    value = store.reducer.combine(target, store.value) if store.reducer else store.value
    value = expand(value, functools.partial(_compared_by_vector, lane=lane), {})
    is_wide_target = access_width(target, lane) > 1
    if is_wide_target and (wide_load := _as_wide_load(value, lane)):
        return _copies(target, *wide_load, lane)

    lanes = lane_count(lane)
    cells: dict[Expr, Expr] = {}  # the register that holds each wide read
    body: Block = ()
    for read in reads_in(value):
        if wide_load := _as_wide_load(read, lane):
            cells[read] = Buffer(f"read {len(cells)}", (lanes,), read.dtype, "stack").at(lane)
            body += _copies(cells[read], *wide_load, lane)
    value = Rewriter(cells)(value)

    if is_wide_target and target.value.scope != "stack":
        result = Buffer("the result", (lanes,), target.dtype, "stack")
        arithmetic = For(lane, index(lanes), (Store(result.at(lane), value),), "unrolled")
        body = (Allocate(result, (*body, arithmetic, *_copies(target, result.at(lane), TRUE, lane))),)
    else:
        body += (For(lane, index(lanes), (Store(target, value),), "unrolled"),)
    return with_allocations([cell.value for cell in reversed(cells.values())], body)


def _compared_by_vector(e: Expr, lane: Expr) -> Expr:
    """Drops the lane from a comparison whose bound falls between vectors: `4 * i + lane < 12` is `i < 3`."""
    if e.op != "lt" or e.args[0].dtype is not INDEX or lane not in e.variables or e.sources:
        return e
    difference = (e.args[0] - e.args[1]) // lane_count(lane)
    return e if lane in difference.variables else difference < 0


def _as_wide_load(value: Expr, lane: Expr) -> tuple[Expr, Expr] | None:
    """Returns the load and its condition, if `value` can be read from memory several lanes at a time."""
    padded_load = as_padded_load(value)
    if padded_load is None:
        return None
    load, condition = padded_load
    if load.value.scope == "stack" or lane in condition.variables or access_width(load, lane) <= 1:
        return None
    return load, condition


def _copies(target: Expr, source: Expr, condition: Expr, lane: Expr) -> Block:
    """Copies a vector in the widest accesses that both ends allow."""
    width = min(access_width(target, lane), access_width(source, lane))
    copies = []
    for first in range(0, lane_count(lane), width):
        at_first = {lane: first}
        args = (substitute(target, at_first), substitute(source, at_first), condition, index(width))
        copies.append(Instruction(COPY, args))
    return tuple(copies)
