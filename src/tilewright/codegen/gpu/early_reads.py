"""Reads global memory into registers well before the values are needed, so that other work hides the wait.

A matmul's epilogue, for example, would otherwise stall on its bias:

    sums = matmul(...)                 ahead = bias[j]
    y[i, j] = sums + bias[j]    ->     sums = matmul(...)
                                       y[i, j] = sums + ahead
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection

from tilewright.codegen.gpu.instructions import may_fail, touched, written
from tilewright.codegen.gpu.vectors import reads_in
from tilewright.ir import loops
from tilewright.ir.expr import FAILURE, Expr
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Allocate, Block, Buffer, For, Statement, Store, with_allocations
from tilewright.ir.rewrite import Rewriter

MAX_EARLY_BYTES = 96  # of one thread's registers


def with_early_reads(block: Block) -> Block:
    """Moves the reads of a block's last nest ahead of the nests before it."""
    nests = block
    while nests and isinstance(nests[-1], Allocate):
        nests = nests[-1].body
    if len(nests) < 2 or not _is_straight_line(nests[-1]):
        return block

    changing = set(written(block))
    registers: list[Buffer] = []
    weight_reads, last = _split_off_unchanging((nests[-1],), "constant", changing, registers)
    input_reads, last = _split_off_unchanging(last, "global", changing, registers)
    # Weights come first, as they need not wait for the kernel before this one.
    block = weight_reads + _replace_last_nest(insert_before_inputs(block, input_reads), last)
    return with_allocations(registers[::-1], block)


def _is_straight_line(nest: Statement) -> bool:
    """Whether a nest is only stores, in loops that are unrolled or shared among threads."""
    return not any(
        isinstance(statement, Allocate | loops.Instruction)
        or (isinstance(statement, For) and statement.kind == "serial")
        for statement in loops.statements((nest,))
    )


def _split_off_unchanging(
    block: Block, scope: str, changing: Collection[Buffer], registers: list[Buffer]
) -> tuple[Block, Block]:
    """Splits off the reads of one scope that the kernel does not write, unless they take too many registers."""

    def is_unchanging(read: Expr) -> bool:
        return all(source != FAILURE and source.scope == scope and source not in changing for source in read.sources)

    extended = list(registers)
    reads, rest = split_off_reads(block, extended, is_unchanging)
    if sum(typical(buffer.size) * buffer.dtype.bytes for buffer in extended) > MAX_EARLY_BYTES:
        return (), block
    registers[:] = extended
    return reads, rest


def _replace_last_nest(block: Block, replacement: Block) -> Block:
    *others, last = block
    if isinstance(last, Allocate):
        return (*others, Allocate(last.buffer, _replace_last_nest(last.body, replacement)))
    return (*others, *replacement)


def split_off_reads(
    block: Block, registers: list[Buffer], is_wanted: Callable[[Expr], bool] = lambda _: True
) -> tuple[Block, Block]:
    """Splits nests of stores in two: nests that only read into registers, and nests that do the rest.

    The new buffers of registers are appended to `registers`.
    """
    cells_of: dict[Statement, dict[Expr, Expr]] = {}  # for each store, the register that holds each of its reads

    def reads_of(store: Statement, loop_variables: tuple[Expr, ...]) -> Block:
        assert isinstance(store, Store)
        cells = {}
        for read in filter(is_wanted, reads_in(store.value)):
            indices = [variable for variable in loop_variables if variable in read.variables]
            shape = tuple(variable.extent for variable in indices)
            buffer = Buffer(f"{store.buffer}_ahead{len(registers)}", shape, read.dtype, "stack")
            registers.append(buffer)
            cells[read] = buffer.at(*indices)
        cells_of[store] = cells
        return tuple(Store(cell, read) for read, cell in cells.items())

    def rest_of(store: Statement, _: tuple[Expr, ...]) -> Block:
        assert isinstance(store, Store)
        return (Store(store.target, Rewriter(cells_of[store])(store.value), store.reducer),)

    return map_leaves(block, reads_of), map_leaves(block, rest_of)


def map_leaves(
    block: Block, change: Callable[[Statement, tuple[Expr, ...]], Block], loop_variables: tuple[Expr, ...] = ()
) -> Block:
    """Replaces each leaf statement by what `change` makes of it, and drops the loops that this empties.

    `change` is also given the variables of the loops around the leaf, other than thread loops.
    """
    changed: list[Statement] = []
    for statement in block:
        if isinstance(statement, loops.Leaf):
            changed += change(statement, loop_variables)
            continue
        inner_variables = loop_variables
        if isinstance(statement, For) and statement.kind != "thread":
            inner_variables += (statement.variable,)
        new = loops.map_blocks(statement, functools.partial(map_leaves, change=change, loop_variables=inner_variables))
        if any(isinstance(inner, loops.Leaf) for inner in loops.statements((new,))):
            changed.append(new)
    return tuple(changed)


def insert_before_inputs(block: Block, inserted: Block) -> Block:
    """Inserts statements just before the first that needs what other kernels write, or else at the end."""
    for position, statement in enumerate(block):
        if not _needs_inputs(statement):
            continue
        before, after = block[:position], block[position + 1 :]
        if isinstance(statement, Allocate):
            return (*before, Allocate(statement.buffer, insert_before_inputs(statement.body, inserted)), *after)
        return (*before, *inserted, statement, *after)
    return block + inserted


def _needs_inputs(statement: Statement) -> bool:
    # Other kernels write the record of failures too.
    return may_fail((statement,)) or any(buffer.scope == "global" for buffer in touched((statement,)))
