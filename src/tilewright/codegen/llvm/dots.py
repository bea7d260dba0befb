"""Dot-product instructions. Their operands are words: integers that each hold a few narrow elements."""

from __future__ import annotations

from tilewright.codegen.llvm.arithmetic import ArithmeticWriter
from tilewright.codegen.llvm.code import Value, integer, vector_type

_OF_WORDS = {128: "x86.sse2.pmadd.wd", 256: "x86.avx2.pmadd.wd", 512: "x86.avx512.pmaddw.d.512"}
_OF_BYTES = {128: "x86.ssse3.pmadd.ub.sw.128", 256: "x86.avx2.pmadd.ub.sw", 512: "x86.avx512.pmaddubs.w.512"}


def dot(writer: ArithmeticWriter, name: str, total: Value, left: Value, right: Value, lanes: int) -> Value:
    """Works on whole vectors of `lanes` sums, whatever the width of the operands."""
    code, width, bits = writer.code, max(total.width, right.width), 32 * lanes

    def whole(x: Value) -> Value:
        return (
            writer.splat(x, lanes)
            if x.width in (1, lanes)
            else writer.shuffle(x, x, [*range(x.width)] * (lanes // x.width))
        )

    def elements(words: Value, element: str, count: int) -> Value:
        words = whole(words)
        return code.pure(f"bitcast {words} to {vector_type(element, count * lanes)}", element, count * lanes, words)

    def call(intrinsic: str, *operands: Value, like: Value | None = None) -> Value:
        like = like or total
        return code.pure(code.call(f"llvm.{intrinsic}", like.type, *operands), like.element, like.width, *operands)

    total = whole(total)
    match name:
        case "pmaddwd":
            pairs = writer.convert("sext", elements(right, "i8" if right.element == "i16" else "i16", 2), "i16")
            total = writer.instruction("add", total, call(_OF_WORDS[bits], elements(left, "i16", 2), pairs))
        case "pmaddubsw":
            ones = writer.splat(integer(1, "i16"), 2 * lanes)
            pairs = call(_OF_BYTES[bits], elements(left, "i8", 4), elements(right, "i8", 4), like=ones)
            total = writer.instruction("add", total, call(_OF_WORDS[bits], pairs, ones))
        case "vpdpbusd":
            total = call(f"x86.avx512.vpdpbusd.{bits}", total, elements(left, "i8", 4), elements(right, "i8", 4))
        case "vdpbf16ps":
            pairs, others = (elements(words, "bfloat", 2) for words in (left, right))
            total = call(f"x86.avx512bf16.dpbf16ps.{bits}", total, pairs, others)
        case _:
            assert name == "sdot"
            total = call("aarch64.neon.sdot.v4i32.v16i8", total, elements(right, "i8", 4), elements(left, "i8", 4))
    return total if width == lanes else writer.lanes(total, range(width))
