"""Functions of the elements of two or more tensors, which broadcast."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.frontends.tflite.call import TfliteCall, handles
from tilewright.frontends.tflite.fixed_point import Multiplier, rescaled
from tilewright.frontends.tflite.model import TensorInfo
from tilewright.frontends.tflite.operators.options import fused_bounds
from tilewright.frontends.tflite.quantized import from_real, real_of, requantized, steps_of
from tilewright.ir import scalar
from tilewright.ir.dtypes import INT16
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators import arithmetic
from tilewright.operators.elementwise import elementwise, fold, unless_zero
from tilewright.operators.views import reshape

# The bits of fraction that quantised operands get before they are brought to one scale.
SUM_EXTRA_BITS = 20
SHORT_SUM_EXTRA_BITS = 15
SQUARE_EXTRA_BITS = 7
COMPARISON_EXTRA_BITS = 8

Function = Callable[[Expr, Expr], Expr]

# These see the integers of a quantised tensor, whose scale all their operands share.
_FUNCTIONS: dict[str, Function] = {
    "ATAN2": arithmetic.atan2,
    "BITWISE_XOR": lambda a, b: a ^ b,
    "FLOOR_DIV": arithmetic.floor_divide,
    "FLOOR_MOD": arithmetic.modulo,
    "LOGICAL_AND": lambda a, b: a & b,
    "LOGICAL_OR": lambda a, b: a | b,
    "MAXIMUM": scalar.maximum,
    "MINIMUM": scalar.minimum,
    "POW": arithmetic.power,
    "RIGHT_SHIFT": lambda a, b: a >> scalar.clamp(b, 0, a.dtype.bits - 1),
}
_COMPARISONS: dict[str, Function] = {
    "EQUAL": scalar.eq,
    "GREATER": lambda a, b: a > b,
    "GREATER_EQUAL": lambda a, b: a >= b,
    "LESS": scalar.lt,
    "LESS_EQUAL": scalar.le,
    "NOT_EQUAL": scalar.ne,
}


@handles(*_FUNCTIONS)
def function(call: TfliteCall) -> Tensor:
    return elementwise(_FUNCTIONS[call.kind], call[0], call[1])


@handles(*_COMPARISONS)
def comparison(call: TfliteCall) -> Tensor:
    compare, left, right = _COMPARISONS[call.kind], call.info(0), call.info(1)
    # On 16 bits, TFLite takes the scales into account only to test for equality.
    if not left.is_quantized or (left.dtype is INT16 and call.kind not in ("EQUAL", "NOT_EQUAL")):
        return elementwise(compare, call[0], call[1])

    def element(a: Expr, b: Expr) -> Expr:
        return compare(_in_units(a, left, 1, COMPARISON_EXTRA_BITS), _in_units(b, right, 1, COMPARISON_EXTRA_BITS))

    return elementwise(element, call[0], call[1])


@handles("ADD", "SUB")
def add_or_subtract(call: TfliteCall) -> Tensor:
    combine, bounds = scalar.add if call.kind == "ADD" else scalar.sub, fused_bounds(call)
    call.redundant("pot_scale_int16")  # a shortcut for scales that are powers of two
    left, right, result = call.info(0), call.info(1), call.result
    if not result.is_quantized:
        return elementwise(lambda a, b: bounds.clamp(combine(a, b)), call[0], call[1])
    unit, bits = _common_unit(left, right), SHORT_SUM_EXTRA_BITS if result.dtype is INT16 else SUM_EXTRA_BITS

    def element(a: Expr, b: Expr) -> Expr:
        total = combine(_in_units(a, left, unit, bits), _in_units(b, right, unit, bits))
        return requantized(total, unit / 2**bits / float(result.scale), result, bounds)

    return elementwise(element, call[0], call[1])


@handles("SQUARED_DIFFERENCE")
def squared_difference(call: TfliteCall) -> Tensor:
    left, right, result = call.info(0), call.info(1), call.result
    if not result.is_quantized:
        return elementwise(lambda a, b: (a - b) * (a - b), call[0], call[1])
    unit, bits = _common_unit(left, right), 0 if result.dtype is INT16 else SQUARE_EXTRA_BITS

    def element(a: Expr, b: Expr) -> Expr:
        difference = _in_units(a, left, unit, bits) - _in_units(b, right, unit, bits)
        return requantized(difference * difference, (unit / 2**bits) ** 2 / float(result.scale), result)

    return elementwise(element, call[0], call[1])


def _common_unit(left: TensorInfo, right: TensorInfo) -> float:
    """It is large enough that a sum of two operands cannot overflow."""
    return 2 * float(max(left.scale, right.scale))


def _in_units(value: Expr, info: TensorInfo, unit: float, bits: int) -> Expr:
    """Returns a quantised value as a multiple of `unit`, with some bits of fraction."""
    return rescaled(steps_of(value, info) << bits, Multiplier.of(float(info.scale) / unit))


@handles("MUL")
def multiply(call: TfliteCall) -> Tensor:
    left, right, result, bounds = call.info(0), call.info(1), call.result, fused_bounds(call)
    if not result.is_quantized:
        return elementwise(lambda a, b: bounds.clamp(a * b), call[0], call[1])
    factor = float(left.scale * right.scale / result.scale)
    return elementwise(
        lambda a, b: requantized(steps_of(a, left) * steps_of(b, right), factor, result, bounds), call[0], call[1]
    )


@handles("DIV")
def divide(call: TfliteCall) -> Tensor:
    left, right, result, bounds = call.info(0), call.info(1), call.result, fused_bounds(call)
    if not result.is_quantized:
        return elementwise(lambda a, b: bounds.clamp(unless_zero(b, a / b)), call[0], call[1])
    return elementwise(lambda a, b: from_real(real_of(a, left) / real_of(b, right), result, bounds), call[0], call[1])


@handles("ADD_N")
def add_all(call: TfliteCall) -> Tensor:
    return fold(scalar.add, call.tensors)


@handles("SELECT", "SELECT_V2")
def select(call: TfliteCall) -> Tensor:
    condition, then, otherwise = call.tensors
    if call.kind == "SELECT" and condition.rank == 1 and then.rank > 1:  # it chooses whole rows
        condition = reshape(condition, [condition.size, *[1] * (then.rank - 1)])
    return elementwise(scalar.where, condition, then, otherwise)
