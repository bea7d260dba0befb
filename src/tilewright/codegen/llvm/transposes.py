"""Turns a square of gathers into contiguous loads and a transpose in registers, which is several times faster."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Container, Iterator, Sequence
from typing import NamedTuple

from tilewright.codegen.llvm.code import Value, element_type, vector_type
from tilewright.codegen.llvm.expressions import lane_count
from tilewright.codegen.llvm.memory import MemoryWriter
from tilewright.ir import loops, polynomial, scalar
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, index, walk
from tilewright.ir.indexing import offset_of
from tilewright.ir.loops import Buffer, For, If, Statement, Store
from tilewright.ir.rewrite import substitute

MIN_SHARE_OF_COLUMNS = 1 / 2  # of a square, for masked loads and a transpose to beat the gathers
MASKED_WIDTHS = (8, 16)  # whose gathers are slow, and whose squares fit in the registers


class VectorStep(NamedTuple):
    """A vector loop, and when it runs. The steps of a dynamic tail each have a condition."""

    loop: For
    condition: Expr


class _Gather(NamedTuple):
    load: Expr
    is_needed: Expr


def vector_step(statement: Statement) -> VectorStep | None:
    match statement:
        case For(kind="vector"):
            return VectorStep(statement, TRUE)
        case If(condition, (For(kind="vector") as loop,), ()) if not (condition.sources or loop.extent.sources):
            return VectorStep(loop, condition)
    return None


def preload_squares(memory: MemoryWriter, steps: Sequence[VectorStep], has_cheap_masks: bool) -> None:
    """Given neighbouring vector loops of one extent, remembers the value of each gather that belongs to a square.

    With cheap masks, a square may lack some of its columns.
    """
    lane, rows = steps[0].loop.variable, steps[0].loop.extent
    width = lane_count(lane)
    has_cheap_masks &= width in MASKED_WIDTHS
    least = int(width * MIN_SHARE_OF_COLUMNS) if has_cheap_masks else width
    usable = [step for step in steps if has_cheap_masks or step.condition is TRUE]
    if len(usable) < least:
        return
    written = {store.buffer for store in _stores(steps)}
    for (buffer, start), columns in _gathers(usable, written).items():
        for run in _runs(columns, least, width):
            like = Value("zeroinitializer", element_type(buffer.dtype), width)
            mask = _mask_of(memory, [columns[n].is_needed for n in run], width)
            square = [
                memory.contiguous(buffer, substitute(start, {lane: row}) + run.start, like, rows > row, mask)
                for row in range(width)
            ]
            for n, column in zip(run, _transposed(memory, square), strict=False):
                memory.remember(columns[n].load, column)


def _gathers(steps: Sequence[VectorStep], written: Container[Buffer]) -> dict[tuple[Buffer, Expr], dict[int, _Gather]]:
    """Groups the unguarded strided loads whose offsets differ only by a constant, which is the load's column."""
    lane = steps[0].loop.variable
    found: dict[tuple[Buffer, Expr], dict[int, _Gather]] = {}
    values = [[store.value for store in _stores([step])] for step in steps]
    guarded = {e.args[1] for e in walk(*itertools.chain(*values), only_reading=True) if e.op == "guard"}
    for step, stored in zip(steps, values, strict=True):
        for load in walk(*stored, only_reading=True):
            if load.op != "load" or load in guarded or load.value in written or load.dtype is BOOL:
                continue
            offset = offset_of(load)
            if not offset.sources and polynomial.coefficient_of(offset, lane) not in (ZERO, ONE):
                column = polynomial.terms(offset).get(ONE, 0)
                columns = found.setdefault((load.value, offset - column), {})
                earlier = columns[column].is_needed if column in columns else FALSE
                columns[column] = _Gather(load, earlier | step.condition)
    return found


def _stores(steps: Sequence[VectorStep]) -> list[Store]:
    return [store for store in loops.statements(tuple(step.loop for step in steps)) if isinstance(store, Store)]


def _runs(columns: Collection[int], least: int, most: int) -> Iterator[range]:
    """Yields runs of consecutive columns, which do not overlap."""
    free = min(columns)
    for first in sorted(columns):
        length = next((n for n in range(most) if first + n not in columns), most)
        if first >= free and length >= least:
            yield range(first, first + length)
            free = first + length


def _mask_of(memory: MemoryWriter, conditions: Sequence[Expr], width: int) -> Value | None:
    """A lane for each condition, and false for any further lanes. It is None if all the lanes are true."""
    if len(conditions) == width and all(condition is TRUE for condition in conditions):
        return None
    bits = sum((scalar.where(condition, index(1 << n), 0) for n, condition in enumerate(conditions)), ZERO)
    word = memory.convert("trunc", memory.value(bits), f"i{width}")
    return memory.code.at(word.depth, f"bitcast {word} to {vector_type('i1', width)}", "i1", width)


def _transposed(memory: MemoryWriter, rows: list[Value]) -> list[Value]:
    """Interleaving the two halves of a square, once for each bit of its side, transposes it."""
    side, half = len(rows), len(rows) // 2
    for _ in range(side.bit_length() - 1):
        rows = [
            memory.shuffle(a, b, [first + n // 2 + n % 2 * side for n in range(side)])
            for a, b in zip(rows[:half], rows[half:], strict=True)
            for first in (0, half)
        ]
    return rows
