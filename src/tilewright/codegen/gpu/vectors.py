"""What a vector loop becomes: a thread has no vector arithmetic, but reads and writes up to 16 bytes at once."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from tilewright.codegen.gpu.instructions import COPY, access_width, as_padded_load
from tilewright.ir import loops, polynomial
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import TRUE, Expr, index
from tilewright.ir.indexing import is_in_range
from tilewright.ir.loops import Allocate, Block, Buffer, For, If, Instruction, Statement, Store
from tilewright.ir.rewrite import Rewriter, expand, substitute


def without_needless_guards(block: Block) -> Block:
    """Packed weights and shared tiles have room for their padding, so they can be read whatever the condition."""

    def rule(e: Expr) -> Expr:
        is_safe = e.op == "guard" and e.args[1].op == "load" and is_in_range(e.args[1])
        return e.args[1] if is_safe else e

    return loops.map_expressions(block, functools.partial(expand, rule=rule, done={}))


def with_wide_accesses(block: Block) -> Block:
    return tuple(new for statement in block for new in _widened(statement))


def reads_in(value: Expr) -> Iterator[Expr]:
    """The outermost loads, each with its guard."""
    seen, waiting = set[Expr](), [value]
    while waiting:
        if (e := waiting.pop()).sources and e not in seen:
            seen.add(e)
            if e.op == "load" or (e.op == "guard" and e.args[1].op == "load"):
                yield e
            else:
                waiting += e.args


def _widened(statement: Statement) -> Block:
    if not isinstance(statement, For) or statement.kind != "vector":
        return (loops.map_blocks(statement, with_wide_accesses),)
    lane, extent = statement.variable, statement.extent
    plain = For(lane, extent, statement.body, "unrolled")
    count, stores = index(int(lane.hi) + 1), [store for store in statement.body if isinstance(store, Store)]
    if len(stores) < len(statement.body):
        return (plain,)
    limits = extent.args if extent.op == "min" else (extent,)
    is_all_or_nothing = all(polynomial.exact_quotient(limit, count) is not None for limit in limits)
    wide = tuple(new for store in stores for new in _whole(store, lane))
    return (If(extent >= count, wide, () if is_all_or_nothing else (plain,)),)


def _whole(store: Store, lane: Expr) -> Block:
    """Reads into registers, works lane by lane, and writes from registers."""
    target, count = store.target, int(lane.hi) + 1
    value = store.reducer.combine(target, store.value) if store.reducer else store.value
    value = expand(value, functools.partial(_alike_in_all_lanes, lane=lane), {})
    if access_width(target, lane) > 1 and (source := _wide_load(value, lane)):
        return _copies(target, *source, lane)
    is_wide = target.value.scope != "stack" and access_width(target, lane) > 1
    registers: dict[Expr, Expr] = {}
    body: Block = ()
    for read in reads_in(value):
        if source := _wide_load(read, lane):
            registers[read] = Buffer(f"read {len(registers)}", (count,), read.dtype, "stack").at(lane)
            body += _copies(registers[read], *source, lane)
    result = Buffer("the result", (count,), target.dtype, "stack").at(lane) if is_wide else target
    body += (For(lane, index(count), (Store(result, Rewriter(registers)(value)),), "unrolled"),)
    if is_wide:
        body = (Allocate(result.value, body + _copies(target, result, TRUE, lane)),)
    for register in registers.values():
        body = (Allocate(register.value, body),)
    return body


def _alike_in_all_lanes(e: Expr, lane: Expr) -> Expr:
    """A comparison without the lane, if its bound lies between vectors."""
    if e.op != "lt" or e.args[0].dtype is not INDEX or lane not in e.variables or e.sources:
        return e
    vectors = (e.args[0] - e.args[1]) // (int(lane.hi) + 1)
    return e if lane in vectors.variables else vectors < 0


def _wide_load(value: Expr, lane: Expr) -> tuple[Expr, Expr] | None:
    found = as_padded_load(value)
    if found is None or found[0].value.scope == "stack" or lane in found[1].variables:
        return None
    return found if access_width(found[0], lane) > 1 else None


def _copies(target: Expr, source: Expr, condition: Expr, lane: Expr) -> Block:
    width = min(access_width(target, lane), access_width(source, lane))
    return tuple(
        Instruction(COPY, (*(substitute(end, {lane: first}) for end in (target, source)), condition, index(width)))
        for first in range(0, int(lane.hi) + 1, width)
    )
