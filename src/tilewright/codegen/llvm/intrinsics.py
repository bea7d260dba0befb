"""Writes a matrix instruction from its row in the table. Each operand is a word: k small elements in one integer."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright.codegen.llvm.arithmetic import ArithmeticWriter
from tilewright.codegen.llvm.code import Value, integer, vector_type
from tilewright.ir.dtypes import BFLOAT16, DType
from tilewright.ir.intrinsics import PMADDWD, Intrinsic


def write_intrinsic(
    writer: ArithmeticWriter, intrinsic: Intrinsic, total: Value, pairs: Sequence[tuple[Value, Value]], lanes: int
) -> Value:
    """Returns `total` plus the products of pairs of words. The instruction takes `lanes` sums, even in a tail."""
    width = max(total.width, *(word.width for pair in pairs for word in pair))

    def whole_vector(x: Value) -> Value:
        if x.width in (1, lanes):
            return writer.splat(x, lanes)
        return writer.shuffle(x, x, list(range(x.width)) * (lanes // x.width))

    def elements(words: Value, dtype: DType) -> Value:
        return _as_elements(writer, whole_vector(words), dtype, intrinsic.k * lanes)

    call = functools.partial(_call, writer, lanes)

    def operands(left: Value, right: Value) -> tuple[Value, Value]:
        a, b = elements(left, intrinsic.left), elements(right, intrinsic.right)
        b = writer.convert("sext", b, a.element)  # weights may be stored in fewer bits than the instruction takes
        return (b, a) if intrinsic.broadcasts_last else (a, b)

    total = whole_vector(total)
    if intrinsic.sums_in_16_bits:
        ones = writer.splat(integer(1, "i16"), PMADDWD.k * lanes)
        products = [call(intrinsic, ones, *operands(*pair)) for pair in pairs]
        halves = functools.reduce(functools.partial(writer.instruction, "add"), products)
        total = writer.instruction("add", total, call(PMADDWD, total, halves, ones))
    elif intrinsic.accumulates:
        total = call(intrinsic, total, total, *operands(*pairs[0]))
    else:
        total = writer.instruction("add", total, call(intrinsic, total, *operands(*pairs[0])))
    return total if width == lanes else writer.lanes(total, range(width))


def write_square(
    writer: ArithmeticWriter, intrinsic: Intrinsic, total: Value, upper: Value, lower: Value, right: Value
) -> Value:
    """Returns a square of sums plus the products of two rows, which are a word each, and two columns."""
    rows = writer.shuffle(writer.splat(upper, 2), writer.splat(lower, 2), [0, 2])
    a = _as_elements(writer, rows, intrinsic.left, intrinsic.m * intrinsic.k)
    b = _as_elements(writer, right, intrinsic.right, a.width)
    return _call(writer, total.width, intrinsic, total, total, a, b)


def _as_elements(writer: ArithmeticWriter, words: Value, dtype: DType, count: int) -> Value:
    element = "bfloat" if dtype is BFLOAT16 else f"i{8 * dtype.bytes}"
    return writer.code.pure(f"bitcast {words} to {vector_type(element, count)}", element, count, words)


def _call(writer: ArithmeticWriter, lanes: int, intrinsic: Intrinsic, result_like: Value, *operands: Value) -> Value:
    name = dict(intrinsic.llvm_names)[lanes * intrinsic.accumulator.bits]
    text = writer.code.call(f"llvm.{name}", result_like.type, *operands)
    return writer.code.pure(text, result_like.element, result_like.width, *operands)
