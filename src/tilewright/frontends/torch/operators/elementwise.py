"""Operators on each element alone. Most compute in the type of their result, widened if that is a minifloat."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.call import HANDLERS, Operand, TorchCall, handles, number
from tilewright.frontends.torch.operators.numbers import COMPARISONS
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.dtypes import BOOL, FLOAT64, INT64, DType
from tilewright.ir.expr import Expr, Value
from tilewright.ir.graph import Tensor
from tilewright.ir.semantics import MATH
from tilewright.operators import activations, arithmetic
from tilewright.operators.complex_numbers import hypotenuse
from tilewright.operators.elementwise import cast, elementwise, unless_zero
from tilewright.operators.sizes import broadcast_read, broadcast_shapes

Formula = Callable[..., Expr]


def pointwise(formula: Formula, dtype: DType, *operands: Operand) -> Tensor:
    """Tensors are converted to `dtype`. They and the numbers reach the formula in its working type."""
    return _in_working_type(formula, dtype, [_rounded(x, dtype) if isinstance(x, Tensor) else x for x in operands])


def _in_working_type(formula: Formula, dtype: DType, operands: Sequence[Operand]) -> Tensor:
    def element(*i: Expr) -> Expr:
        values = (broadcast_read(x, i) if isinstance(x, Tensor) else x for x in operands)
        return formula(*(number(value, dtype.working) for value in values))

    return compute(broadcast_shapes((), *(x.shape for x in operands if isinstance(x, Tensor))), element)


def _rounded(x: Operand, dtype: DType) -> Operand:
    return cast(x, dtype) if isinstance(x, Tensor) else number(x, dtype)


def _add(a: Expr, b: Expr, alpha: Expr) -> Expr:
    return a | (b & alpha) if a.dtype is BOOL else a + b * alpha


def _power(base: Expr, exponent: Expr) -> Expr:
    if base.dtype.is_float and exponent.is_const and exponent.value in (0.5, -0.5, -1, -2):
        size = abs(exponent.value)
        positive = scalar.sqrt(base) if size == 0.5 else scalar.power(base, size)
        return positive if exponent.value > 0 else 1 / positive
    if base.dtype.is_signed:  # a fraction is truncated, and zero to a negative power is zero
        is_fraction = (exponent < 0) & scalar.ne(scalar.absolute(base), 1)
        return scalar.where(is_fraction, 0, arithmetic.power(base, exponent))
    return arithmetic.power(base, exponent)


def _times_logarithm(name: str, x: Expr, y: Expr) -> Expr:
    """Zero times any logarithm is zero, unless `y` is NaN."""
    logarithm = scalar.unary(name, y)
    is_dropped = scalar.eq(x, 0) & ~arithmetic.is_finite(logarithm) & ~scalar.is_nan(y)
    return scalar.where(is_dropped, 0, x * logarithm)


def _softplus(x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return scalar.where(x * beta > threshold, x, activations.softplus(x * beta) / beta)


def _times_power_of_two(x: Expr, exponent: Expr) -> Expr:
    """In two steps, as the whole power may overflow where the product does not."""
    half = scalar.where(arithmetic.is_finite(exponent), scalar.floor(exponent / 2), 0)
    return x * scalar.power(2, half) * scalar.power(2, exponent - half)


def _interpolate(start: Expr, end: Expr, weight: Expr) -> Expr:
    """From the nearer end, so that both ends come out exactly."""
    gap = end - start
    return scalar.where(scalar.absolute(weight) < 0.5, start + weight * gap, end + (weight - 1) * gap)


def _of_floats(rounding: Formula) -> Formula:
    return lambda x: rounding(x) if x.dtype.is_float else x


def _ignoring_nan(formula: Formula) -> Formula:
    return lambda a, b: scalar.where(scalar.is_nan(a), b, scalar.where(scalar.is_nan(b), a, formula(a, b)))


def _overloads(formulas: dict[str, Formula], *overloads: str) -> dict[str, Formula]:
    return {f"{name}.{overload}": formula for name, formula in formulas.items() for overload in overloads}


_BITWISE: dict[str, Formula] = {"bitwise_and": Expr.__and__, "bitwise_or": Expr.__or__, "bitwise_xor": Expr.__xor__}
# Each takes all the arguments of its schema, in order.
_FORMULAS: dict[str, Formula] = {
    **{name: functools.partial(scalar.unary, name) for name in MATH},
    "floor": _of_floats(scalar.floor),
    "ceil": _of_floats(scalar.ceil),
    "round": _of_floats(scalar.round_even),
    "trunc": _of_floats(arithmetic.truncate),
    "abs": scalar.absolute,
    "neg": scalar.neg,
    "sign": lambda x: x if x.dtype is BOOL else arithmetic.sign_or_zero(x),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": arithmetic.inverse_root,
    "exp2": lambda x: scalar.power(2, x),
    "ldexp.Tensor": _times_power_of_two,
    "log2": arithmetic.log2,
    "log10": arithmetic.log10,
    "atan2": arithmetic.atan2,
    "hypot": hypotenuse,
    "angle": lambda x: scalar.where(scalar.is_nan(x), x, scalar.cast(x < 0, x.dtype) * math.pi),
    "maximum": scalar.maximum,
    "minimum": scalar.minimum,
    "fmax": _ignoring_nan(scalar.maximum),
    "fmin": _ignoring_nan(scalar.minimum),
    "relu": activations.relu,
    "sigmoid": activations.sigmoid,
    "log_sigmoid": activations.log_sigmoid,
    "softplus": _softplus,
    "celu": activations.celu,
    "sinc": lambda x: scalar.where(scalar.eq(x, 0), 1, scalar.unary("sin", x * math.pi) / (x * math.pi)),
    "silu": activations.swish,
    "mish": activations.mish,
    "hardsigmoid": lambda x: activations.hard_sigmoid(x, 1 / 6),
    "hardswish": activations.hard_swish,
    "hardtanh": scalar.clamp,
    "leaky_relu": activations.leaky_relu,
    "elu": lambda x, alpha, scale, rate: scalar.where(x > 0, x, scalar.unary("expm1", x * rate) * alpha) * scale,
    "bitwise_not": scalar.invert,
    "logical_not": scalar.invert,
    "_neg_view": scalar.neg,
    "lerp.Tensor": _interpolate,
    "prims::fma": lambda a, b, c: a * b + c,
}
_SHIFTS: dict[str, Formula] = {
    "bitwise_left_shift": arithmetic.shift_left,
    "bitwise_right_shift": arithmetic.shift_right,
}
# These take a number as a tensor of rank 0, which is converted to the type of the result like any other.
_ARITHMETIC: dict[str, Formula] = {
    **_overloads({"pow": _power}, "Tensor_Tensor", "Tensor_Scalar", "Scalar"),
    **_overloads({"xlogy": functools.partial(_times_logarithm, "log")}, "Tensor", "Scalar_Self", "Scalar_Other"),
    "special_xlog1py": functools.partial(_times_logarithm, "log1p"),
    **_overloads({"special_xlog1py": functools.partial(_times_logarithm, "log1p")}, "self_scalar", "other_scalar"),
    **_overloads(_SHIFTS, "Tensor", "Tensor_Scalar", "Scalar_Tensor"),
    **_overloads({**_BITWISE, "remainder": arithmetic.modulo}, "Tensor", "Scalar", "Scalar_Tensor"),
    **_overloads(
        {
            "add": _add,
            "sub": lambda a, b, alpha: a - b * alpha,
            "copysign": arithmetic.copy_sign,
            "fmod": arithmetic.remainder,
            "__lshift__": arithmetic.shift_left,
            "__rshift__": arithmetic.shift_right,
        },
        "Tensor",
        "Scalar",
    ),
}
_SCALINGS: dict[str, Formula] = {
    **_overloads({"mul": lambda a, b: a & b if a.dtype is BOOL else a * b}, "Tensor", "Scalar"),
    **_overloads({"div": scalar.div, "true_divide": scalar.div}, "Tensor", "Scalar"),
    "floor_divide": arithmetic.floor_divide,
}
_LOGICAL: dict[str, Formula] = {"logical_and": Expr.__and__, "logical_or": Expr.__or__, "logical_xor": Expr.__xor__}
_DIVISIONS: dict[str | None, Formula] = {
    None: scalar.div,
    "trunc": lambda a, b: arithmetic.truncate(a / b) if a.dtype.is_float else unless_zero(b, a / b),
    "floor": arithmetic.floor_divide,
}


def _by_formula(formula: Formula, call: TorchCall, *operands: Operand, **named: Operand) -> Tensor:
    return pointwise(formula, call.dtype, *operands, *named.values())


def _by_arithmetic(formula: Formula, call: TorchCall, *operands: Operand, **named: Operand) -> Tensor:
    return _in_working_type(formula, call.dtype, [_rounded(x, call.dtype) for x in (*operands, *named.values())])


def _by_scaling(formula: Formula, call: TorchCall, x: Operand, factor: Operand) -> Tensor:
    """A single factor or divisor is not rounded to a minifloat, so 1e5 can scale a float16."""
    is_single = not isinstance(factor, Tensor) or factor.size == 1
    operands = [_rounded(x, call.dtype), factor if is_single else _rounded(factor, call.dtype)]
    return _in_working_type(formula, call.dtype, operands)


for _handler, _formulas in ((_by_formula, _FORMULAS), (_by_arithmetic, _ARITHMETIC), (_by_scaling, _SCALINGS)):
    HANDLERS.update((name, functools.partial(_handler, formula)) for name, formula in _formulas.items())


@handles(*_LOGICAL)
def logical(call: TorchCall, a: Tensor, b: Tensor) -> Tensor:
    common = call.promoted()
    return pointwise(_LOGICAL[call.name], BOOL, cast(a, common), cast(b, common))


@handles(*_overloads(COMPARISONS, "Tensor", "Scalar"))
def compare(call: TorchCall, a: Tensor, b: Operand) -> Tensor:
    common = call.promoted()
    return pointwise(COMPARISONS[call.name], common, a, b if isinstance(b, Tensor) else number(b, common))


@handles("div.Tensor_mode", "div.Scalar_mode")
def divide(call: TorchCall, a: Operand, b: Operand, rounding_mode: str | None) -> Tensor:
    return _by_scaling(_DIVISIONS[rounding_mode], call, a, b)


@handles("gelu")
def gelu(call: TorchCall, x: Tensor, approximate: str) -> Tensor:
    if approximate not in activations.GELUS:
        raise UnsupportedError(f"approximate={approximate!r}")
    return pointwise(activations.GELUS[approximate], call.dtype, x)


@handles("round.decimals")
def round_to(call: TorchCall, x: Tensor, decimals: int) -> Tensor:
    unit = 10.0 ** abs(decimals)
    there, back = (scalar.mul, scalar.div) if decimals >= 0 else (scalar.div, scalar.mul)
    return pointwise(lambda v: back(scalar.round_even(there(v, unit)), unit), call.dtype, x)


@handles("clamp", "clamp.Tensor")
def clamp(call: TorchCall, x: Tensor, lowest: Operand | None, highest: Operand | None) -> Tensor:
    for formula, bound in ((scalar.maximum, lowest), (scalar.minimum, highest)):
        if bound is not None:
            x = pointwise(formula, call.dtype, x, bound)
    return x


@handles("isnan", "isinf")
def classify(call: TorchCall, x: Tensor) -> Tensor:
    test: Formula = scalar.is_nan if call.name == "isnan" else arithmetic.is_infinite
    return elementwise(lambda v: test(v) if v.dtype.is_float else scalar.const(False, BOOL), x)


@handles("signbit")
def sign_bit(call: TorchCall, x: Tensor) -> Tensor:
    if not x.dtype.is_float:
        return elementwise(lambda v: scalar.cast(v, INT64) < 0, x)
    return elementwise(lambda v: scalar.bitcast(scalar.cast(v, FLOAT64), INT64) < 0, x)


@handles("where.self")
def where(call: TorchCall, condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return elementwise(scalar.where, cast(condition, BOOL), cast(then, call.dtype), cast(otherwise, call.dtype))


@handles("masked_fill.Scalar")
def masked_fill(call: TorchCall, x: Tensor, mask: Tensor, value: Value) -> Tensor:
    return elementwise(lambda v, masked: scalar.where(masked, number(value, x.dtype), v), x, mask)
