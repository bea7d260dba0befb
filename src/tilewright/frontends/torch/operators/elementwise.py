"""Operators on each element alone. Most compute in the type of their result, widened if that is a narrow float."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.call import HANDLERS, Call, Operand, handles, number
from tilewright.frontends.torch.operators.numbers import COMPARISONS
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.dtypes import BOOL, DType
from tilewright.ir.expr import Expr, Value
from tilewright.ir.graph import Tensor
from tilewright.ir.semantics import MATH
from tilewright.ops import activations, arithmetic
from tilewright.ops.elementwise import cast, elementwise, unless_zero
from tilewright.ops.sizes import broadcast_read, broadcast_shapes

Formula = Callable[..., Expr]


def pointwise(formula: Formula, dtype: DType, *operands: Operand) -> Tensor:
    """Tensors are converted to `dtype`. They and the numbers reach the formula in its working type."""

    def element(*i: Expr) -> Expr:
        values = (scalar.cast(broadcast_read(x, i), dtype) if isinstance(x, Tensor) else x for x in operands)
        return formula(*(number(value, dtype.working) for value in values))

    return compute(broadcast_shapes((), *(x.shape for x in operands if isinstance(x, Tensor))), element)


def _add(a: Expr, b: Expr, alpha: Expr) -> Expr:
    return a | (b & alpha) if a.dtype is BOOL else a + b * alpha


def _power(base: Expr, exponent: Expr) -> Expr:
    if base.dtype.is_float and exponent.is_const and exponent.value in (0.5, -0.5, -1, -2):
        size = abs(exponent.value)
        positive = scalar.sqrt(base) if size == 0.5 else scalar.power(base, size)
        return positive if exponent.value > 0 else 1 / positive
    return arithmetic.power(base, exponent)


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
    "log2": arithmetic.log2,
    "log10": arithmetic.log10,
    "atan2": arithmetic.atan2,
    "maximum": scalar.maximum,
    "minimum": scalar.minimum,
    "fmax": _ignoring_nan(scalar.maximum),
    "fmin": _ignoring_nan(scalar.minimum),
    "relu": activations.relu,
    "sigmoid": activations.sigmoid,
    "silu": activations.swish,
    "mish": activations.mish,
    "hardsigmoid": lambda x: activations.hard_sigmoid(x, 1 / 6),
    "hardswish": activations.hard_swish,
    "hardtanh": scalar.clamp,
    "leaky_relu": activations.leaky_relu,
    "elu": lambda x, alpha, scale, rate: scalar.where(x > 0, x, scalar.unary("expm1", x * rate) * alpha) * scale,
    "bitwise_not": scalar.invert,
    "logical_not": scalar.invert,
    "logical_and": Expr.__and__,
    "logical_or": Expr.__or__,
    "logical_xor": Expr.__xor__,
    **_overloads({"pow": _power}, "Tensor_Tensor", "Tensor_Scalar", "Scalar"),
    **_overloads(
        {"bitwise_left_shift": arithmetic.shift_left, "bitwise_right_shift": arithmetic.shift_right},
        "Tensor",
        "Tensor_Scalar",
    ),
    **_overloads(
        {
            "add": _add,
            "sub": lambda a, b, alpha: a - b * alpha,
            "mul": lambda a, b: a & b if a.dtype is BOOL else a * b,
            "div": scalar.div,
            "true_divide": scalar.div,
            "copysign": arithmetic.copy_sign,
            "fmod": arithmetic.remainder,
            "remainder": arithmetic.modulo,
            "__lshift__": arithmetic.shift_left,
            "__rshift__": arithmetic.shift_right,
            **_BITWISE,
        },
        "Tensor",
        "Scalar",
    ),
    "remainder.Scalar_Tensor": arithmetic.modulo,
    "floor_divide": arithmetic.floor_divide,
    "prims::fma": lambda a, b, c: a * b + c,
}
_DIVISIONS: dict[str | None, Formula] = {
    None: scalar.div,
    "trunc": lambda a, b: arithmetic.truncate(a / b) if a.dtype.is_float else unless_zero(b, a / b),
    "floor": arithmetic.floor_divide,
}


def _by_formula(formula: Formula, call: Call, *operands: Operand, **named: Operand) -> Tensor:
    return pointwise(formula, call.dtype, *operands, *named.values())


HANDLERS.update((name, functools.partial(_by_formula, formula)) for name, formula in _FORMULAS.items())


@handles(*_overloads(COMPARISONS, "Tensor", "Scalar"))
def compare(call: Call, a: Tensor, b: Operand) -> Tensor:
    common = call.promoted()
    return pointwise(COMPARISONS[call.name], common, a, b if isinstance(b, Tensor) else number(b, common))


@handles("div.Tensor_mode", "div.Scalar_mode")
def divide(call: Call, a: Operand, b: Operand, rounding_mode: str | None) -> Tensor:
    return pointwise(_DIVISIONS[rounding_mode], call.dtype, a, b)


@handles("gelu")
def gelu(call: Call, x: Tensor, approximate: str) -> Tensor:
    if approximate not in activations.GELUS:
        raise UnsupportedError(f"approximate={approximate!r}")
    return pointwise(activations.GELUS[approximate], call.dtype, x)


@handles("round.decimals")
def round_to(call: Call, x: Tensor, decimals: int) -> Tensor:
    unit = 10.0 ** abs(decimals)
    there, back = (scalar.mul, scalar.div) if decimals >= 0 else (scalar.div, scalar.mul)
    return pointwise(lambda v: back(scalar.round_even(there(v, unit)), unit), call.dtype, x)


@handles("clamp", "clamp.Tensor")
def clamp(call: Call, x: Tensor, lowest: Operand | None, highest: Operand | None) -> Tensor:
    for formula, bound in ((scalar.maximum, lowest), (scalar.minimum, highest)):
        if bound is not None:
            x = pointwise(formula, call.dtype, x, bound)
    return x


@handles("isnan", "isinf")
def classify(call: Call, x: Tensor) -> Tensor:
    test: Formula = scalar.is_nan if call.name == "isnan" else arithmetic.is_infinite
    return elementwise(lambda v: test(v) if v.dtype.is_float else scalar.const(False, BOOL), x)


@handles("where.self")
def where(call: Call, condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return elementwise(scalar.where, cast(condition, BOOL), cast(then, call.dtype), cast(otherwise, call.dtype))


@handles("masked_fill.Scalar")
def masked_fill(call: Call, x: Tensor, mask: Tensor, value: Value) -> Tensor:
    return elementwise(lambda v, masked: scalar.where(masked, number(value, x.dtype), v), x, mask)
