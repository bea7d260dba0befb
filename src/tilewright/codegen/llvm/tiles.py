"""Writes the instructions on tile registers that `codegen/loops/matrix_tiles.py` defines, as Intel's AMX.

A thread's tiles belong to no one between calls. So each function configures them before its first use and releases
them as it returns, and is safe on any thread and beside any other library. To configure them takes as long as a dozen
multiplications, so a function remembers the shapes that they have.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.codegen.llvm.code import Value, integer
from tilewright.codegen.llvm.memory import MemoryWriter
from tilewright.codegen.loops.matrix_tiles import CONFIGURE, LOAD_TILE, STORE_TILE, ZERO_TILE, written_by
from tilewright.ir.expr import Expr
from tilewright.ir.indexing import offset_of
from tilewright.ir.loops import Instruction

# The operand of LDTILECFG, as words of 64 bits: the palette, each register's bytes in 16 bits, and its rows in 8.
CONFIGURATION_WORDS = 8
PALETTE = 1
FIRST_BYTES_WORD, BYTES_BITS = 2, 16
ROWS_WORD, ROWS_BITS = 6, 8
WORD_BITS = 64

_TRANSFERS = {LOAD_TILE: "tileloadd64", STORE_TILE: "tilestored64"}


class TileWriter:
    """Writes one function's use of the tile registers. It must be made at the start of the function."""

    def __init__(self, writer: MemoryWriter) -> None:
        self._writer, self._code = writer, writer.code
        self._configuration = self._code.allocate(CONFIGURATION_WORDS * WORD_BITS // 8)
        for n in range(CONFIGURATION_WORDS):
            self._code.line(f"store {integer(PALETTE if n == 0 else 0)}, {self._word(n)}")

    def write(self, instruction: Instruction) -> None:
        name, args = instruction.name, instruction.args
        if name == CONFIGURE:
            self._configure(rows=args[::2], row_bytes=args[1::2])
        elif name in _TRANSFERS:
            register, first, stride = args
            address = self._writer.address(first.value, offset_of(first))
            self._call(_TRANSFERS[name], _number(register), address, self._writer.value(stride * first.dtype.bytes))
            self._writer.forget(written_by(instruction))
        else:
            self._call("tilezero" if name == ZERO_TILE else name, *map(_number, args))

    def release(self) -> None:
        self._call("tilerelease")

    def _configure(self, rows: Sequence[Expr], row_bytes: Sequence[Expr]) -> None:
        per_word = WORD_BITS // BYTES_BITS
        wanted = {
            ROWS_WORD: self._packed(rows, ROWS_BITS),
            FIRST_BYTES_WORD: self._packed(row_bytes[:per_word], BYTES_BITS),
            FIRST_BYTES_WORD + 1: self._packed(row_bytes[per_word:], BYTES_BITS),
        }
        differs = integer(0, "i1")
        for n, word in wanted.items():
            present = self._code.here(f"load i64, {self._word(n)}", "i64")
            differs = self._writer.instruction("or", differs, self._writer.instruction("icmp ne", present, word, "i1"))
        stores = [f"store {word}, {self._word(n)}" for n, word in wanted.items()]
        load = self._code.call("llvm.x86.ldtilecfg", "void", self._configuration)
        self._code.if_else(differs, [*stores, load], [], is_unlikely=True)

    def _packed(self, fields: Sequence[Expr], bits: int) -> Value:
        word = integer(0)
        for n, field in enumerate(fields):
            shifted = self._writer.instruction("shl", self._writer.value(field), integer(n * bits))
            word = self._writer.instruction("or", word, shifted)
        return word

    def _word(self, n: int) -> Value:
        return self._code.pure(f"getelementptr i64, {self._configuration}, i64 {n}", "ptr", 1)

    def _call(self, name: str, *arguments: Value) -> None:
        self._code.line(self._code.call(f"llvm.x86.{name}", "void", *arguments))


def _number(register: Expr) -> Value:
    return integer(register.value, "i8")
