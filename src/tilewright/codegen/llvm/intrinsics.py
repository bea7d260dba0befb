"""Writes a matrix instruction from its row in the table. Each operand is a word: k small elements in one integer."""

from __future__ import annotations

from tilewright.codegen.llvm.arithmetic import ArithmeticWriter
from tilewright.codegen.llvm.code import Value, integer, vector_type
from tilewright.ir.dtypes import BFLOAT16, DType
from tilewright.ir.intrinsics import PMADDWD, Intrinsic


def write_intrinsic(
    writer: ArithmeticWriter, intrinsic: Intrinsic, total: Value, left: Value, right: Value, lanes: int
) -> Value:
    """Returns `total` plus the products. The instruction takes whole vectors of `lanes` sums, even for a short tail."""
    width = max(total.width, right.width)

    def whole_vector(x: Value) -> Value:
        if x.width in (1, lanes):
            return writer.splat(x, lanes)
        return writer.shuffle(x, x, list(range(x.width)) * (lanes // x.width))

    def elements(words: Value, dtype: DType) -> Value:
        words, count = whole_vector(words), intrinsic.k * lanes
        element = "bfloat" if dtype is BFLOAT16 else f"i{dtype.bits}"
        return writer.code.pure(f"bitcast {words} to {vector_type(element, count)}", element, count, words)

    def call(row: Intrinsic, result_like: Value, *operands: Value) -> Value:
        name = dict(row.llvm_names)[lanes * row.accumulator.bits]
        text = writer.code.call(f"llvm.{name}", result_like.type, *operands)
        return writer.code.pure(text, result_like.element, result_like.width, *operands)

    total = whole_vector(total)
    a, b = elements(left, intrinsic.left), elements(right, intrinsic.right)
    b = writer.convert("sext", b, a.element)  # weights may be stored in fewer bits than the instruction takes
    operands = (b, a) if intrinsic.broadcasts_last else (a, b)
    if intrinsic.accumulates:
        total = call(intrinsic, total, total, *operands)
    elif intrinsic.sums_pairs_to_16_bits:
        ones = writer.splat(integer(1, "i16"), PMADDWD.k * lanes)
        total = writer.instruction("add", total, call(PMADDWD, total, call(intrinsic, ones, *operands), ones))
    else:
        total = writer.instruction("add", total, call(intrinsic, total, *operands))
    return total if width == lanes else writer.lanes(total, range(width))
