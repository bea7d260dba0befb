"""Turns a square of gathers into contiguous loads and a transpose in registers, which is several times faster."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright.codegen.llvm.code import Value, element_type
from tilewright.codegen.llvm.expressions import lane_count
from tilewright.codegen.llvm.memory import MemoryWriter
from tilewright.ir import loops, polynomial
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import ONE, ZERO, Expr, walk
from tilewright.ir.indexing import offset_of
from tilewright.ir.loops import Buffer, For, Store
from tilewright.ir.rewrite import substitute


def preload_squares(memory: MemoryWriter, vectors: Sequence[For]) -> None:
    """Given neighbouring vector loops of one extent, remembers the value of each gather that fills a square."""
    lane, rows = vectors[0].variable, vectors[0].extent
    width = lane_count(lane)
    for (buffer, start), columns in _gathers(vectors).items():
        for first in _runs(columns, width):
            like = Value("zeroinitializer", element_type(buffer.dtype), width)
            square = [
                memory.contiguous(buffer, substitute(start, {lane: row}) + first, like, condition=rows > row)
                for row in range(width)
            ]
            for n, column in enumerate(_transposed(memory, square)):
                memory.remember(columns[first + n], column)


def _gathers(vectors: Sequence[For]) -> dict[tuple[Buffer, Expr], dict[int, Expr]]:
    """Groups the unguarded strided loads whose offsets differ only by a constant, which is the load's column."""
    lane = vectors[0].variable
    stores = [store for store in loops.statements(tuple(vectors)) if isinstance(store, Store)]
    written = {store.buffer for store in stores}
    found: dict[tuple[Buffer, Expr], dict[int, Expr]] = {}
    parts = list(walk(*(store.value for store in stores), only_reading=True))
    guarded = {e.args[1] for e in parts if e.op == "guard"}
    for load in parts:
        if load.op == "load" and load not in guarded and load.value not in written and load.dtype is not BOOL:
            offset = offset_of(load)
            if not offset.sources and polynomial.coefficient_of(offset, lane) not in (ZERO, ONE):
                column = polynomial.terms(offset).get(ONE, 0)
                found.setdefault((load.value, offset - column), {})[column] = load
    return found


def _runs(columns: dict[int, Expr], width: int) -> Iterator[int]:
    """Yields the start of each run of `width` consecutive columns. The runs do not overlap."""
    free = min(columns)
    for first in sorted(columns):
        if first >= free and all(first + n in columns for n in range(width)):
            yield first
            free = first + width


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
