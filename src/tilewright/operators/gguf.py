"""Decodes GGUF's block formats. Each is a formula for element `j` of a block, in the block's bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.errors import ModelError, UnsupportedError
from tilewright.ir import scalar
from tilewright.ir.builder import checked_shape, compute, constant, require
from tilewright.ir.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT16
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.operators.sizes import require_rank, same_size
from tilewright.operators.views import reshape

Codebooks = Callable[[str], np.ndarray]  # the table, [entries, values], that goes by a name such as "iq2xs"

_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class _Block:
    """Reads the fields of one block. Integers come as int32."""

    data: Tensor
    start: Expr
    codebooks: Codebooks

    def byte(self, offset: Size) -> Expr:
        return scalar.cast(self.data[self.start + offset], INT32)

    def signed(self, offset: Size) -> Expr:
        return scalar.cast(scalar.bitcast(self.data[self.start + offset], INT8), INT32)

    def short(self, offset: Size) -> Expr:
        return self.byte(offset) | self.byte(offset + 1) << 8

    def word(self, offset: Size) -> Expr:
        return self.short(offset) | self.short(offset + 2) << 16

    def half(self, offset: Size) -> Expr:
        return _half(self.short(offset))

    def code(self, offset: Size, j: Expr, bits: int, run: int = 1) -> Expr:
        """Code `j` of an array in which each `run` of bytes fills its lowest bits first, then the next ones up."""
        planes = 8 // bits
        return _field(self.byte(offset + j // (run * planes) * run + j % run), j // run % planes * bits, bits)

    def entry(self, codebook: str, number: Expr, j: Expr) -> Expr:
        table = constant(self.codebooks(codebook), FLOAT32)
        return table[number, j % table.shape[1]]


class _BlockFormat(NamedTuple):
    elements: int
    bytes: int
    decode: Callable[[_Block, Expr], Expr]


def dequantize_blocks(data: Tensor, name: str, shape: Sequence[Size], codebooks: Codebooks) -> Tensor:
    """The floats that a vector of bytes holds in a format such as "q4_k"."""
    if name not in _FORMATS:
        raise UnsupportedError(f"the format {name!r} is not one of {', '.join(_FORMATS)}")
    if data.dtype is not UINT8 or not shape:
        raise ModelError(f"blocks must be uint8 and fill at least one axis, but are {data.dtype} and fill {len(shape)}")
    require_rank(data, "the packed data", 1, 1)
    elements, size, decode = _FORMATS[name]
    require(scalar.eq(shape[-1] % elements, 0), "a row of {} does not divide into blocks of {}", shape[-1], elements)
    count = scalar.product(checked_shape(shape)) // elements
    same_size(data.shape[0], count * size, "the number of bytes and what the shape needs")
    return reshape(compute((count, elements), lambda n, j: decode(_Block(data, n * size, codebooks), j)), shape)


def _field(value: Expr, start: Size, bits: int) -> Expr:
    return value >> scalar.cast(start, INT32) & (1 << bits) - 1


def _real(whole: Expr) -> Expr:
    return scalar.cast(whole, FLOAT32)


def _half(bits: Expr) -> Expr:
    return _real(scalar.bitcast(scalar.cast(bits, UINT16), FLOAT16))


def _level(levels: Sequence[int], code: Expr) -> Expr:
    return constant(levels, FLOAT32)[code]


def _negated_if(bit: Expr, value: Expr) -> Expr:
    return scalar.where(scalar.eq(bit, 0), value, -value)


def _sign_bit(seven: Expr, j: Expr) -> Expr:
    """One of eight signs, of which the last makes their parity even."""
    parity = seven
    for shift in (4, 2, 1):
        parity ^= parity >> shift
    return _field(seven | parity << 7, j % 8, 1)


def _five_bits(b: _Block, offset: int, j: Expr) -> Expr:
    return b.code(offset + 4, j, 4, 16) | b.code(offset, j, 1) << 4


def _q2_k(b: _Block, j: Expr) -> Expr:
    pair = b.byte(j // 16)
    return b.half(80) * _real(pair & 15) * _real(b.code(16, j, 2, 32)) - b.half(82) * _real(pair >> 4)


def _q3_k(b: _Block, j: Expr) -> Expr:
    scale = b.code(96, j // 16, 4, 8) | b.code(104, j // 16, 2, 4) << 4
    return b.half(108) * _real(scale - 32) * _real((b.code(32, j, 2, 32) | b.code(0, j, 1, 32) << 2) - 4)


def _with_six_bit_ranges(b: _Block, j: Expr, code: Expr) -> Expr:
    """Eight scales and eight offsets: the first four whole, the others split among the bits left over."""

    def six_bits(which: int) -> Expr:
        own, shared = b.byte(4 + 4 * which + j // 32 % 4), b.byte(12 + j // 32 % 4)
        return _real(scalar.where(j < 128, own & 63, _field(shared, 4 * which, 4) | own >> 6 << 4))

    return b.half(0) * six_bits(0) * _real(code) - b.half(2) * six_bits(1)


def _q6_k(b: _Block, j: Expr) -> Expr:
    return b.half(208) * _real(b.signed(192 + j // 16)) * _real((b.code(0, j, 4, 64) | b.code(128, j, 2, 32) << 4) - 32)


def _iq1_s(b: _Block, j: Expr) -> Expr:
    extra = b.short(34 + j // 32 * 2)
    entry = b.entry("iq1s", b.byte(2 + j // 8) | _field(extra, j // 8 % 4 * 3, 3) << 8, j)
    return _shifted_ternary(b.half(0), _field(extra, 12, 3), entry, extra >> 15)


def _iq1_m(b: _Block, j: Expr) -> Expr:
    first, second, third, fourth = (b.byte(49 + 2 * n) >> 4 << 4 * n for n in range(4))
    extra = b.code(32, j // 8, 4)
    entry = b.entry("iq1s", b.byte(j // 8) | (extra & 7) << 8, j)
    scale = _field(b.short(48 + j // 64 * 2), j // 16 % 4 * 3, 3)
    return _shifted_ternary(_half(first | second | third | fourth), scale, entry, extra >> 3)


def _shifted_ternary(unit: Expr, scale: Expr, entry: Expr, downward: Expr) -> Expr:
    return _odd_multiple(unit, scale) * (entry + _negated_if(downward, scalar.const(0.125, FLOAT32)))


def _odd_multiple(unit: Expr, scale: Expr) -> Expr:
    return unit * _real(scale * 2 + 1)


def _with_packed_signs(b: _Block, j: Expr, extra: Expr, entry: Expr) -> Expr:
    """For 32 elements, one word holds four groups of signs and a scale."""
    sign = _sign_bit(_field(extra, j // 8 % 4 * 7, 7), j)
    return _negated_if(sign, _odd_multiple(b.half(0), _field(extra, 28, 4)) * entry)


def _iq2_xxs(b: _Block, j: Expr) -> Expr:
    entry = b.entry("iq2xxs", b.byte(2 + j // 32 * 8 + j // 8 % 4), j)
    return _with_packed_signs(b, j, b.word(6 + j // 32 * 8), entry) / 8


def _iq3_xxs(b: _Block, j: Expr) -> Expr:
    return _with_packed_signs(b, j, b.word(66 + j // 32 * 4), b.entry("iq3xxs", b.byte(2 + j // 4), j)) / 4


def _iq2_xs(b: _Block, j: Expr) -> Expr:
    code = b.short(2 + j // 8 * 2)
    magnitude = _odd_multiple(b.half(0), b.code(66, j // 16, 4)) * b.entry("iq2xs", code & 511, j) / 8
    return _negated_if(_sign_bit(code >> 9, j), magnitude)


def _iq2_s(b: _Block, j: Expr) -> Expr:
    entry = b.entry("iq2s", b.byte(2 + j // 8) | b.code(66, j // 8, 2) << 8, j)
    return _negated_if(b.code(34, j, 1), _odd_multiple(b.half(0), b.code(74, j // 16, 4)) * entry / 8)


def _iq3_s(b: _Block, j: Expr) -> Expr:
    entry = b.entry("iq3s", b.byte(2 + j // 4) | b.code(66, j // 4, 1) << 8, j)
    return _negated_if(b.code(74, j, 1), _odd_multiple(b.half(0), b.code(106, j // 32, 4)) * entry)


def _iq4_xs(b: _Block, j: Expr) -> Expr:
    scale = b.code(4, j // 32, 4) | b.code(2, j // 32, 2) << 4
    return b.half(0) * _real(scale - 32) * _level(_NONLINEAR_LEVELS, b.code(8, j, 4, 16))


def _tq1_0(b: _Block, j: Expr) -> Expr:
    """A byte is a fraction in base three, so multiplying brings each digit to the top."""

    def digit(offset: int, run: int, digits: int) -> Expr:
        power = scalar.choose(j // run % digits, [scalar.const(3**n, INT32) for n in range(digits)])
        return (b.byte(offset + j % run) * power & 255) * 3 >> 8

    code = scalar.where(j < 160, digit(0, 32, 5), scalar.where(j < 240, digit(32, 16, 5), digit(48, 4, 4)))
    return b.half(52) * _real(code - 1)


def _mxfp4(b: _Block, j: Expr) -> Expr:
    exponent = b.byte(0)
    half_scale = scalar.bitcast(scalar.where(exponent < 2, exponent + 1 << 21, exponent - 1 << 23), FLOAT32)
    return half_scale * _level(_DOUBLED_FLOAT4, b.code(1, j, 4, 16))


def _nvfp4(b: _Block, j: Expr) -> Expr:
    scale = b.byte(j // 16)
    exponent, fraction = _field(scale, 3, 4), scale & 7
    units = scalar.where(scalar.eq(exponent, 0), fraction * 2, fraction + 8 << exponent)
    half_scale = _real(scalar.where(scalar.eq(scale, 127), 0, units)) / 2048
    return half_scale * _level(_DOUBLED_FLOAT4, b.code(4, j, 4, 8))


_FORMATS = {
    "q1_0": _BlockFormat(128, 18, lambda b, j: b.half(0) * _real(b.code(2, j, 1) * 2 - 1)),
    "q2_0": _BlockFormat(64, 18, lambda b, j: b.half(0) * _real(b.code(2, j, 2) - 1)),
    "q4_0": _BlockFormat(32, 18, lambda b, j: b.half(0) * _real(b.code(2, j, 4, 16) - 8)),
    "q4_1": _BlockFormat(32, 20, lambda b, j: b.half(0) * _real(b.code(4, j, 4, 16)) + b.half(2)),
    "q5_0": _BlockFormat(32, 22, lambda b, j: b.half(0) * _real(_five_bits(b, 2, j) - 16)),
    "q5_1": _BlockFormat(32, 24, lambda b, j: b.half(0) * _real(_five_bits(b, 4, j)) + b.half(2)),
    "q8_0": _BlockFormat(32, 34, lambda b, j: b.half(0) * _real(b.signed(2 + j))),
    "q8_1": _BlockFormat(32, 36, lambda b, j: b.half(0) * _real(b.signed(4 + j))),
    "q2_k": _BlockFormat(256, 84, _q2_k),
    "q3_k": _BlockFormat(256, 110, _q3_k),
    "q4_k": _BlockFormat(256, 144, lambda b, j: _with_six_bit_ranges(b, j, b.code(16, j, 4, 32))),
    "q5_k": _BlockFormat(
        256, 176, lambda b, j: _with_six_bit_ranges(b, j, b.code(48, j, 4, 32) | b.code(16, j, 1, 32) << 4)
    ),
    "q6_k": _BlockFormat(256, 210, _q6_k),
    "q8_k": _BlockFormat(256, 292, lambda b, j: scalar.bitcast(b.word(0), FLOAT32) * _real(b.signed(4 + j))),
    "iq1_s": _BlockFormat(256, 50, _iq1_s),
    "iq1_m": _BlockFormat(256, 56, _iq1_m),
    "iq2_xxs": _BlockFormat(256, 66, _iq2_xxs),
    "iq2_xs": _BlockFormat(256, 74, _iq2_xs),
    "iq2_s": _BlockFormat(256, 82, _iq2_s),
    "iq3_xxs": _BlockFormat(256, 98, _iq3_xxs),
    "iq3_s": _BlockFormat(256, 110, _iq3_s),
    "iq4_nl": _BlockFormat(32, 18, lambda b, j: b.half(0) * _level(_NONLINEAR_LEVELS, b.code(2, j, 4, 16))),
    "iq4_xs": _BlockFormat(256, 136, _iq4_xs),
    "tq1_0": _BlockFormat(256, 54, _tq1_0),
    "tq2_0": _BlockFormat(256, 66, lambda b, j: b.half(64) * _real(b.code(0, j, 2, 32) - 1)),
    "mxfp4": _BlockFormat(32, 17, _mxfp4),
    "nvfp4": _BlockFormat(64, 36, _nvfp4),
}
