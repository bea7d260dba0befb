"""Writes exp, log, erf, tanh and roots of float32, and conversions of minifloats, as arithmetic that vectorises.

The worst errors found, in units in the last place, with FMA and without: exp 0.96 and 1.24, log 0.96 and 0.97, erf 5.8
and 6.6, tanh 3.3 for both. exp gives zero for results under 1.7e-38. erf and tanh never pass 1, and are exactly 1 from
4.1 and 9.02 on; just short of that they waver within their error.
`tools/fit_functions.py` finds the coefficients.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.codegen.loops import minifloats
from tilewright.ir import loops, scalar
from tilewright.ir.dtypes import FLOAT32, INT32, DType
from tilewright.ir.expr import Expr
from tilewright.ir.loops import Block, Store
from tilewright.ir.rewrite import expand

_EXP = (0.499999996, 0.166665772, 0.0416668536, 0.00836316214, 0.00139012939)
_LOG = (
    -0.499999976,
    0.333333254,
    -0.250007787,
    0.200016363,
    -0.166270934,
    0.141961457,
    -0.131140373,
    0.127773348,
    -0.0777803916,
)
_ERF = (
    (1.12837914, 0.193547198, 0.0531020018, 0.00388342504, 0.000284566085, 1.98674737e-06),
    (1.0, 0.504859294, 0.115350858, 0.0152074189, 0.00118558745, 3.74198149e-05),
)
_LN2_HIGH = 0.693359375  # so short that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_FRACTION_BITS = 23
_ROOT_EXPONENTS = (0.25, 0.5, 0.75)  # powers that take at most two square roots, and are within 3 units


def with_plain_arithmetic(block: Block, native: DType | None = None) -> Block:
    """Conversions to and from `native` are left to the hardware."""
    done: dict[Expr, Expr] = {}

    def rule(e: Expr) -> Expr:
        return e if e.op == "cast" and native in (e.dtype, e.args[0].dtype) else _plain(e)

    return loops.map_expressions(_without_narrow_reducers(block), lambda e: expand(e, rule, done))


def plain_arithmetic(e: Expr) -> Expr:
    return expand(e, _plain, {}) if e.args else e


def _without_narrow_reducers(block: Block) -> Block:
    return tuple(
        Store(s.target, s.reducer.combine(s.target, s.value))
        if isinstance(s, Store) and s.reducer and s.value.dtype.working is not s.value.dtype
        else loops.map_blocks(s, _without_narrow_reducers)
        for s in block
    )


def _plain(e: Expr) -> Expr:
    if e.op in _FUNCTIONS and e.dtype is FLOAT32:
        return _FUNCTIONS[e.op](e.args[0])
    if e.op == "pow" and e.dtype is FLOAT32 and e.args[1].is_const and abs(e.args[1].value) in _ROOT_EXPONENTS:
        return _by_square_roots(e.args[0], e.args[1].value)
    if e.op == "cast":
        (x,) = e.args
        if x.dtype.working is not x.dtype:
            return minifloats.decode(scalar.bitcast(x, minifloats.storage(x.dtype)), x.dtype)
        if e.dtype.working is not e.dtype:
            return scalar.bitcast(minifloats.encode(x, e.dtype), e.dtype)
    return e


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = scalar.const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _reduced(x: Expr, power: int) -> tuple[Expr, Expr]:
    """r, and 2 ** (n + power), where x = n * ln(2) + r and r is small."""
    rounder = 1.5 * 2**_FRACTION_BITS + 127 + power  # adding it leaves the biased exponent in the low bits
    shifted = x * (1 / math.log(2)) + rounder
    n = shifted - rounder
    r = n * -_LN2_LOW + (n * -_LN2_HIGH + x)
    return r, scalar.bitcast(scalar.bitcast(shifted, INT32) << _FRACTION_BITS, FLOAT32)


def _exp(x: Expr) -> Expr:
    """With half the scale, so that it is zero at the low end and still finite at the high end."""
    r, scale = _reduced(scalar.clamp(x, -87.5, 89.0), -1)
    return _polynomial(r, [2 * c for c in (1, 1, *_EXP)]) * scale


def _tanh(x: Expr) -> Expr:
    """From exp(2x) - 1, which stays precise both near zero and where the result nears 1."""
    r, scale = _reduced(scalar.minimum(scalar.absolute(x) * 2.0, 20.0), 0)
    grown = (r * scale) * _polynomial(r, (1, *_EXP)) + (scale - 1.0)
    is_small = grown < 2.0
    ratio = scalar.where(is_small, grown, 2.0) / (grown + 2.0)
    size = scalar.bitcast(scalar.where(is_small, ratio, 1.0 - ratio), INT32)
    return scalar.bitcast(size | (scalar.bitcast(x, INT32) & INT32.lowest), FLOAT32)


def _log(x: Expr) -> Expr:
    is_subnormal = x < 2.0**-126
    bits = scalar.bitcast(scalar.where(is_subnormal, x * 2.0**_FRACTION_BITS, x), INT32)
    exponent = (bits - scalar.bitcast(scalar.const(math.sqrt(0.5), FLOAT32), INT32)) >> _FRACTION_BITS
    f = scalar.bitcast(bits - (exponent << _FRACTION_BITS), FLOAT32) - 1.0
    n = scalar.cast(exponent, FLOAT32) - scalar.where(is_subnormal, float(_FRACTION_BITS), 0.0)
    value = n * _LN2_HIGH + (f * f * _polynomial(f, _LOG) + n * _LN2_LOW + f)
    special = scalar.where(scalar.eq(x, 0), -math.inf, scalar.where(x < 0, math.nan, x))
    return scalar.where((x > 0) & (x < math.inf), value, special)


def _by_square_roots(x: Expr, exponent: float) -> Expr:
    """A power of minus infinity or of minus zero is that of its magnitude, which a square root does not give."""
    root = scalar.absolute(scalar.sqrt(scalar.where(scalar.eq(x, -math.inf), math.inf, x)))
    fourth_root = scalar.sqrt(root)
    power = {0.25: fourth_root, 0.5: root, 0.75: root * fourth_root}[abs(exponent)]
    return power if exponent > 0 else 1.0 / power


def _erf(x: Expr) -> Expr:
    """An odd ratio of polynomials, which passes 1 just beyond the range that it was fitted to, and stops there."""
    if x.op == "div" and x.args[1].is_const and 2**-8 < x.args[1].value < 2**8:  # as in GELU; well within erf's error
        x = x.args[0] * (1 / x.args[1].value)
    x = scalar.clamp(x, -4.5, 4.5)
    numerator, denominator = (_polynomial(x * x, coefficients) for coefficients in _ERF)
    return scalar.clamp(x * numerator / denominator, -1.0, 1.0)


_FUNCTIONS = {"exp": _exp, "log": _log, "erf": _erf, "tanh": _tanh}
