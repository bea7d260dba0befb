"""Special functions. They are computed in float64, and rounded once to the type of the result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tilewright.frontends.torch.call import HANDLERS, Operand, TorchCall, handles, tensor_of
from tilewright.frontends.torch.operators.elementwise import Formula, pointwise
from tilewright.ir import scalar
from tilewright.ir.dtypes import FLOAT64
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators import orthogonal_polynomials as polynomials
from tilewright.operators import special
from tilewright.operators.elementwise import cast, elementwise


def _bessel(order: int, *, scaled: bool) -> Formula:
    return functools.partial(special.bessel_i, order, scaled=scaled)


_FORMULAS: dict[str, Formula] = {
    "lgamma": special.log_gamma,
    "digamma": special.digamma,
    "erfc": special.erfc,
    "special_erfcx": special.scaled_erfc,
    "special_log_ndtr": special.log_normal_distribution,
    "special_zeta": special.zeta,
    "special_spherical_bessel_j0": special.spherical_bessel_j0,
    "i0": _bessel(0, scaled=False),
    "special_i1": _bessel(1, scaled=False),
    "special_i0e": _bessel(0, scaled=True),
    "special_i1e": _bessel(1, scaled=True),
    "special_modified_bessel_i0": _bessel(0, scaled=False),
    "special_modified_bessel_i1": _bessel(1, scaled=False),
}
_INVERSES: dict[str, Callable[[Tensor], Tensor]] = {
    "erfinv": special.inverse_erf,
    "special_ndtri": special.normal_quantile,
}
_POLYNOMIALS = {
    **{f"special_chebyshev_polynomial_{kind}": family for kind, family in polynomials.CHEBYSHEV.items()},
    **{f"special_shifted_chebyshev_polynomial_{kind}": family for kind, family in polynomials.CHEBYSHEV.items()},
    "special_hermite_polynomial_h": polynomials.HERMITE,
    "special_hermite_polynomial_he": polynomials.PROBABILISTS_HERMITE,
    "special_laguerre_polynomial_l": polynomials.LAGUERRE,
    "special_legendre_polynomial_p": polynomials.LEGENDRE,
}


@handles(*_FORMULAS, "special_zeta.self_scalar", "special_zeta.other_scalar")
def by_formula(call: TorchCall, *operands: Operand) -> Tensor:
    return pointwise(_FORMULAS[call.name], FLOAT64, *operands)


@handles(*_INVERSES)
def inverse(call: TorchCall, x: Tensor) -> Tensor:
    return _INVERSES[call.name](cast(x, FLOAT64))


@handles("polygamma")
def polygamma(call: TorchCall, order: int, x: Tensor) -> Tensor:
    def trigamma(v: Expr) -> Expr:
        """Eager mode takes this sine in the result's own type, and so stays finite at most poles."""
        sine = scalar.cast(scalar.unary("sin", scalar.cast(v, call.dtype.working) * math.pi), FLOAT64)
        value = special.zeta(scalar.const(2, FLOAT64), scalar.where(v < 0.5, 1 - v, v))
        return scalar.where(v < 0.5, math.pi**2 / (sine * sine) - value, value)

    def higher(v: Expr) -> Expr:
        return special.zeta(scalar.const(order + 1, FLOAT64), v) * scalar.exp(log_factorial) * (1 if order % 2 else -1)

    log_factorial = scalar.const(math.lgamma(order + 1), FLOAT64)
    return elementwise({0: special.digamma, 1: trigamma}.get(order, higher), cast(x, FLOAT64))


def polynomial(call: TorchCall, x: Operand, degrees: Operand) -> Tensor:
    points = cast(tensor_of(x), call.dtype.working)
    if "shifted" in call.name:
        points = elementwise(lambda v: 2 * v - 1, points)
    return polynomials.evaluate(_POLYNOMIALS[call.name], points, tensor_of(degrees))


HANDLERS.update((name + overload, polynomial) for name in _POLYNOMIALS for overload in ("", ".x_scalar", ".n_scalar"))
