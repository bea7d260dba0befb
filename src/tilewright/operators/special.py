"""Special functions, from their series and continued fractions. Each takes and gives float64.

They are built from the IR's own operations, so their gradients follow. Most are good to about eleven digits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.ir import scalar
from tilewright.ir.expr import Expr, Value
from tilewright.ir.graph import Tensor
from tilewright.operators.arithmetic import is_infinite
from tilewright.operators.elementwise import elementwise

BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
ASYMPTOTIC_FROM = 10  # the series in Bernoulli numbers hold from here, and a recurrence takes smaller arguments there
ERFC_TAIL = 3  # from here, 1 - erf(x) has lost too many digits
ERFC_FRACTION_DEPTH = 10
HUGE = 1e8  # from here, 1 + 1 / x ** 2 is 1
NEWTON_STEPS = 4
BESSEL_TAIL = 14  # where the asymptotic series takes over from the power series
BESSEL_POWER_TERMS = 28
BESSEL_TAIL_TERMS = 18


def log_gamma(x: Expr) -> Expr:
    """The logarithm of |gamma(x)|, by Stirling's series. Below zero, gamma(x) gamma(1 - x) = pi / sin(pi x)."""
    positive = scalar.where(x < 0, 1 - x, x)
    is_small = positive < ASYMPTOTIC_FROM
    z = scalar.where(is_small, positive + ASYMPTOTIC_FROM, positive)
    series = _polynomial([b / (k * (k - 1)) for k, b in BERNOULLI.items()], 1 / (z * z)) / z
    stirling = (z - 0.5) * scalar.log(z) - z + math.log(math.tau) / 2 + series
    factors = math.prod((positive + k for k in range(1, ASYMPTOTIC_FROM)), start=positive)
    value = stirling - scalar.where(is_small, scalar.log(factors), 0)
    reflected = scalar.log(math.pi / scalar.absolute(scalar.unary("sin", _angle(x)))) - value
    return scalar.where(is_infinite(x), math.inf, scalar.where(x < 0, reflected, value))


def digamma(x: Expr) -> Expr:
    """The derivative of `log_gamma`."""
    positive = scalar.where(x < 0, 1 - x, x)
    z = positive + ASYMPTOTIC_FROM
    series = _polynomial([0, *(b / k for k, b in BERNOULLI.items())], 1 / (z * z))
    value = (
        scalar.log(z) - 0.5 / z - series - sum((1 / (positive + k) for k in range(1, ASYMPTOTIC_FROM)), 1 / positive)
    )
    reflected = scalar.where(_is_whole(x), math.nan, value - math.pi / scalar.unary("tan", _angle(x)))
    return scalar.where(x < 0, reflected, value)


def zeta(s: Expr, q: Expr) -> Expr:
    """Hurwitz's: the sum of (q + k) ** -s over all k from 0. A negative `q` needs a whole `s`."""
    # The terms with negative bases are the difference of two sums with positive ones.
    fraction = q - scalar.floor(q)
    below = _zeta_of_positive(s, 1 - fraction) - _zeta_of_positive(s, 1 - q)
    signed = scalar.where(_is_whole(s), scalar.where(_is_whole(s / 2), below, -below), math.nan)
    value = _zeta_of_positive(s, scalar.where(q < 0, fraction, q)) + scalar.where(q < 0, signed, 0)
    is_pole = scalar.eq(s, 1) | ((q <= 0) & _is_whole(q))
    return scalar.where(s < 1, math.nan, scalar.where(is_pole, math.inf, value))


def _zeta_of_positive(s: Expr, q: Expr) -> Expr:
    """The first terms are added up, and the rest come from the Euler-Maclaurin formula."""
    z = q + ASYMPTOTIC_FROM
    corrections, rising = scalar.const(0.5, s.dtype), s / z
    for k, b in BERNOULLI.items():
        corrections += rising * (b / math.factorial(k))
        rising *= (s + (k - 1)) * (s + k) / (z * z)
    rest = scalar.power(z, 1 - s) / (s - 1) + scalar.power(z, -s) * corrections
    return sum((scalar.power(q + k, -s) for k in reversed(range(ASYMPTOTIC_FROM))), rest)


def erfc(x: Expr) -> Expr:
    return scalar.where(x < ERFC_TAIL, 1 - scalar.erf(x), _scaled_tail(x) * scalar.exp(-x * x))


def scaled_erfc(x: Expr) -> Expr:
    """exp(x ** 2) erfc(x)."""
    return scalar.where(x < ERFC_TAIL, scalar.exp(x * x) * (1 - scalar.erf(x)), _scaled_tail(x))


def _scaled_tail(x: Expr) -> Expr:
    """`scaled_erfc` of a large argument, by the even part of Laplace's continued fraction."""
    denominator = x * x + (2 * ERFC_FRACTION_DEPTH + 0.5)
    for k in range(ERFC_FRACTION_DEPTH, 0, -1):
        denominator = x * x + (2 * k - 1.5) - k * (k - 0.5) / denominator
    return scalar.where(x > HUGE, 1 / x, x / denominator) / math.sqrt(math.pi)


def log_normal_distribution(x: Expr) -> Expr:
    """The logarithm of the standard normal distribution function."""
    t = x * math.sqrt(0.5)
    return scalar.where(x < 0, scalar.log(scaled_erfc(-t) / 2) - t * t, scalar.unary("log1p", -erfc(t) / 2))


def inverse_erf(y: Tensor) -> Tensor:
    root = _inverse_log_erfc(elementwise(lambda v: scalar.unary("log1p", scalar.where(v < 0, v, -v)), y))
    return elementwise(lambda v, x: scalar.where(v < 0, -x, x), y, root)


def normal_quantile(chances: Tensor) -> Tensor:
    """The inverse of the standard normal distribution function."""
    root = _inverse_log_erfc(elementwise(lambda p: scalar.log(2 * scalar.where(p < 0.5, p, 1 - p)), chances))
    return elementwise(lambda p, x: scalar.where(p < 0.5, -x, x) * math.sqrt(2), chances, root)


def _inverse_log_erfc(logarithms: Tensor) -> Tensor:
    """By Newton's method, which is quick as log(erfc(x)) is nearly a parabola. Each step is a node of its own."""

    def guess(target: Expr) -> Expr:
        """It has the right slope at zero, and the right growth."""
        return -target / (scalar.sqrt(1 / math.pi - target) + math.sqrt(1 / math.pi))

    def improved(x: Expr, target: Expr) -> Expr:
        scaled = scaled_erfc(x)
        found = scalar.where(x < ERFC_TAIL, scalar.unary("log1p", -scalar.erf(x)), scalar.log(scaled) - x * x)
        return x + (found - target) * scaled * (math.sqrt(math.pi) / 2)

    root = elementwise(guess, logarithms)
    for _ in range(NEWTON_STEPS):
        root = elementwise(improved, root, logarithms)
    return elementwise(lambda x, target: scalar.where(is_infinite(target), math.inf, x), root, logarithms)


def bessel_i(order: int, x: Expr, *, scaled: bool) -> Expr:
    """The modified Bessel function of the first kind, of order 0 or 1. If `scaled`, it is divided by exp(|x|)."""
    size = scalar.absolute(x)
    powers = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(BESSEL_POWER_TERMS)]
    near = _polynomial(powers, x * x / 4) * (x / 2 if order else 1)
    inverse_powers = [1.0]
    for k in range(1, BESSEL_TAIL_TERMS):
        inverse_powers.append(inverse_powers[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    far = _polynomial(inverse_powers, 1 / size) / scalar.sqrt(size * math.tau)
    if order:
        far = scalar.where(x < 0, -far, far)
    if scaled:
        return scalar.where(size < BESSEL_TAIL, near * scalar.exp(-size), far)
    return scalar.where(size < BESSEL_TAIL, near, far * scalar.exp(size))


def spherical_bessel_j0(x: Expr) -> Expr:
    return scalar.where(scalar.eq(x, 0), 1, scalar.where(is_infinite(x), 0, scalar.unary("sin", x) / x))


def _polynomial(coefficients: Sequence[Value], x: Expr) -> Expr:
    """By Horner's rule. The constant term comes first."""
    value = scalar.expression(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + coefficient
    return value


def _angle(x: Expr) -> Expr:
    """pi x, less the nearest multiple of pi, so that it is exactly zero for a whole number."""
    return (x - scalar.round_even(x)) * math.pi


def _is_whole(x: Expr) -> Expr:
    return scalar.eq(x, scalar.floor(x))
