"""Arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.frontends.onnx.operators.operands import optional_single
from tilewright.ir import scalar
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators import arithmetic
from tilewright.operators.elementwise import as_real, average, divide, elementwise, fold
from tilewright.operators.sizes import normalize_axis, require_rank
from tilewright.operators.views import unsqueeze

_PLAIN: dict[str, Callable[..., Expr]] = {
    "Add": scalar.add,
    "Sub": scalar.sub,
    "Mul": scalar.mul,
    "Pow": arithmetic.power,
    "Reciprocal": lambda x: 1 / x,
    "Neg": scalar.neg,
    "Abs": scalar.absolute,
    "Sign": arithmetic.sign,
    "IsNaN": scalar.is_nan,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "Not": scalar.invert,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "BitwiseNot": scalar.invert,
    "Equal": scalar.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Where": scalar.where,
}
_VARIADIC = {"Sum": scalar.add, "Min": scalar.minimum, "Max": scalar.maximum}
_SHIFTS = {"LEFT": arithmetic.shift_left, "RIGHT": arithmetic.shift_right}


def _aligned(call: OnnxCall) -> list[Tensor]:
    """Before opset 7, an attribute may say at which axis of the first operand those of the second start."""
    if not call.attribute("broadcast", 0) or "axis" not in call.attributes or call[1].size == 1:
        return call.tensors
    a, b = call.tensors
    rank = a.rank - normalize_axis(call.attribute("axis"), a.rank)
    require_rank(b, "the second operand", 0, rank)
    return [a, unsqueeze(b, range(b.rank, rank))]


@handles(*_PLAIN)
def plain(call: OnnxCall) -> Tensor:
    return elementwise(_PLAIN[call.operator], *_aligned(call))


@handles("Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf", "Floor", "Ceil", "Round")
@handles("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")
def math_function(call: OnnxCall) -> Tensor:
    function = functools.partial(scalar.unary, call.operator.lower())
    return as_real(lambda x: elementwise(function, x), call[0])


@handles(*_VARIADIC)
def variadic(call: OnnxCall) -> Tensor:
    return fold(_VARIADIC[call.operator], call.tensors)


@handles("Mean")
def mean(call: OnnxCall) -> Tensor:
    return average(call.tensors)


@handles("Div")
def div(call: OnnxCall) -> Tensor:
    return divide(*_aligned(call))


@handles("Mod")
def mod(call: OnnxCall) -> Tensor:
    return elementwise(arithmetic.remainder if call.attribute("fmod", 0) else arithmetic.modulo, call[0], call[1])


@handles("BitShift")
def bit_shift(call: OnnxCall) -> Tensor:
    if (direction := call.attribute("direction")) not in _SHIFTS:
        raise ModelError(f"the direction must be LEFT or RIGHT, but is {direction!r}")
    return elementwise(_SHIFTS[direction], call[0], call[1])


@handles("IsInf")
def is_inf(call: OnnxCall) -> Tensor:
    signs = [bool(call.attribute(name, 1)) for name in ("detect_positive", "detect_negative")]
    return elementwise(lambda v: arithmetic.is_infinite(v, *signs), call[0])


@handles("Clip")
def clip(call: OnnxCall) -> Tensor:
    def bounded(value: Expr) -> Expr:
        for position, name, limit in ((1, "min", scalar.maximum), (2, "max", scalar.minimum)):
            bound = call.attribute(name, optional_single(call, position, f"the bound {name!r}"))
            value = value if bound is None else limit(value, bound)
        return value

    return elementwise(bounded, call[0])
