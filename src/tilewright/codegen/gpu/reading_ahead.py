"""Reads global memory into registers well before the values are needed, so that other work hides the wait."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tilewright.codegen.gpu.instructions import touched, written
from tilewright.codegen.gpu.vectors import reads_in
from tilewright.ir import loops
from tilewright.ir.expr import FAILURE, Expr, index
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Allocate, Block, Buffer, For, Statement, Store
from tilewright.ir.rewrite import Rewriter

MAX_EARLY_BYTES = 96  # for each thread


def through_registers(
    block: Block, registers: list[Buffer], is_taken: Callable[[Expr], bool] = lambda _: True
) -> tuple[Block, Block]:
    """Loops that only read, and loops that do the rest. The memory between them is added to `registers`."""
    cells: dict[Statement, dict[Expr, Expr]] = {}

    def fetch(store: Statement, around: tuple[Expr, ...]) -> Block:
        assert isinstance(store, Store)
        own = cells[store] = {}
        for read in filter(is_taken, reads_in(store.value)):
            at = [variable for variable in around if variable in read.variables]
            name = f"{store.buffer}_ahead{len(registers)}"
            registers.append(Buffer(name, tuple(variable.extent for variable in at), read.dtype, "stack"))
            own[read] = registers[-1].at(*at)
        return tuple(Store(cell, read) for read, cell in own.items())

    def finish(store: Statement, _: tuple[Expr, ...]) -> Block:
        assert isinstance(store, Store)
        return (Store(store.target, Rewriter(cells[store])(store.value), store.reducer),)

    return with_leaves(block, fetch), with_leaves(block, finish)


def with_early_reads(block: Block) -> Block:
    """A block that works in several steps starts by reading what its last one needs, such as a bias."""
    inside = block
    while inside and isinstance(inside[-1], Allocate):
        inside = inside[-1].body
    return _read_early(block, inside[-1]) if len(inside) > 1 and _is_written_out(inside[-1]) else block


def before_inputs(block: Block, inserted: Block) -> Block:
    """Inserts statements as late as it can before the first that needs what other kernels write."""
    for n, statement in enumerate(block):
        if isinstance(statement, Allocate) and _needs_inputs(statement):
            return (*block[:n], Allocate(statement.buffer, before_inputs(statement.body, inserted)), *block[n + 1 :])
        if _needs_inputs(statement):
            return (*block[:n], *inserted, *block[n:])
    return block + inserted


def with_leaves(
    block: Block, change: Callable[[Statement, tuple[Expr, ...]], Block], around: tuple[Expr, ...] = ()
) -> Block:
    """`change` is also given the variables of the loops that each thread goes through. Emptied loops are dropped."""
    changed: list[Statement] = []
    for statement in block:
        if isinstance(statement, loops.Leaf):
            changed += change(statement, around)
            continue
        own = (statement.variable,) if isinstance(statement, For) and statement.kind != "thread" else ()
        new = loops.map_blocks(statement, functools.partial(with_leaves, change=change, around=around + own))
        changed += [new] if any(isinstance(inner, loops.Leaf) for inner in loops.statements((new,))) else []
    return tuple(changed)


def _is_written_out(nest: Statement) -> bool:
    inside = list(loops.statements((nest,)))
    is_plain = not any(isinstance(s, Allocate | loops.Instruction) for s in inside)
    return is_plain and all(s.kind != "serial" for s in inside if isinstance(s, For))


def _read_early(block: Block, last: Statement) -> Block:
    """Weights come first, as they need not wait for the kernel before this one."""
    fetches: list[Block] = []
    registers: list[Buffer] = []
    rest: Block = (last,)
    changing = set(written(block))
    for scope in ("constant", "global"):

        def is_settled(read: Expr, scope: str = scope) -> bool:
            return all(
                source != FAILURE and source.scope == scope and source not in changing for source in read.sources
            )

        more = list(registers)
        fetch, finish = through_registers(rest, more, is_settled)
        fits = sum(typical(buffer.size) * buffer.dtype.bytes for buffer in more) <= MAX_EARLY_BYTES
        fetches.append(fetch if fits else ())
        rest, registers = (finish, more) if fits else (rest, registers)
    block = fetches[0] + _with_last(before_inputs(block, fetches[1]), rest)
    for buffer in registers:
        block = (Allocate(buffer, block),)
    return block


def _with_last(block: Block, new: Block) -> Block:
    last = block[-1]
    return (
        (*block[:-1], Allocate(last.buffer, _with_last(last.body, new)))
        if isinstance(last, Allocate)
        else block[:-1] + new
    )


def _needs_inputs(statement: Statement) -> bool:
    """The record of failures is an input too."""
    may_fail = any(FAILURE in index(e).sources for e in loops.expressions((statement,)))
    return may_fail or any(buffer.scope == "global" for buffer in touched((statement,)))
