"""Functions of single values."""

from __future__ import annotations

import functools
from collections.abc import Callable

from numpy.typing import DTypeLike

from tilewright.api.symbolic.ranges import only_if
from tilewright.api.symbolic.values import SymbolicExpr, Value, combine, contexts_of, element_type, lifted
from tilewright.errors import ModelError
from tilewright.ir import expr, scalar
from tilewright.ir.dtypes import BOOL, FLOAT32, INDEX
from tilewright.operators import activations


def where(condition: Value, then: Value, otherwise: Value) -> SymbolicExpr:
    """Returns one of two values. The other is not evaluated, so it may read out of range.

    Args:
        condition: A bool, such as a comparison.
        then: The value where it holds.
        otherwise: The value where it does not.

    Example:
        >>> x = te.placeholder((4,), name="x")
        >>> shifted = te.compute((4,), lambda i: te.where(i >= 1, x[i - 1], 0))
    """
    test = lifted(condition)
    if test.dtype is not BOOL:
        raise ModelError(f"the condition of te.where must be bool, not {test.dtype}")
    chosen = combine(lambda a, b: scalar.where(test, only_if(test, a), only_if(~test, b)), then, otherwise)
    return SymbolicExpr(lifted(chosen), contexts_of([condition, chosen]))


def cast(x: Value, dtype: DTypeLike) -> SymbolicExpr:
    """Converts a value to another type. A float becomes an integer by dropping its fraction.

    Args:
        x: The value.
        dtype: The new type, as NumPy spells it.

    Example:
        >>> pixels = te.placeholder((4,), "uint8", name="pixels")
        >>> scaled = te.compute((4,), lambda i: te.cast(pixels[i], "float32") / 255)
    """
    wanted = element_type(dtype)
    return SymbolicExpr(scalar.cast(lifted(x, wanted if wanted.is_float else None), wanted), contexts_of([x]))


def equal(a: Value, b: Value) -> SymbolicExpr:
    """Returns whether `a` equals `b`. It stands in for `==`, which does not build a formula."""
    return combine(scalar.eq, a, b)


def isnan(x: Value) -> SymbolicExpr:
    """Returns whether `x` is NaN."""
    return combine(scalar.is_nan, x)


def maximum(a: Value, b: Value) -> SymbolicExpr:
    """Returns the greater of `a` and `b`."""
    return combine(scalar.maximum, a, b)


def minimum(a: Value, b: Value) -> SymbolicExpr:
    """Returns the lesser of `a` and `b`."""
    return combine(scalar.minimum, a, b)


def abs(x: Value) -> SymbolicExpr:
    """Returns the absolute value of `x`."""
    return combine(scalar.absolute, x)


def power(base: Value, exponent: Value) -> SymbolicExpr:
    """Returns `base ** exponent`. The exponent of an integer must be a number from 0 to 63."""
    return combine(lambda a, b: lifted(SymbolicExpr(a) ** SymbolicExpr(b)), base, exponent)


def exp(x: Value) -> SymbolicExpr:
    """Returns e to the power of `x`."""
    return _apply_to_float(scalar.exp, x)


def log(x: Value) -> SymbolicExpr:
    """Returns the natural logarithm of `x`."""
    return _apply_to_float(scalar.log, x)


def sqrt(x: Value) -> SymbolicExpr:
    """Returns the square root of `x`."""
    return _apply_to_float(scalar.sqrt, x)


def tanh(x: Value) -> SymbolicExpr:
    """Returns the hyperbolic tangent of `x`."""
    return _apply_to_float(scalar.tanh, x)


def erf(x: Value) -> SymbolicExpr:
    """Returns the error function of `x`."""
    return _apply_to_float(scalar.erf, x)


def sigmoid(x: Value) -> SymbolicExpr:
    """Returns `1 / (1 + exp(-x))`."""
    return _apply_to_float(activations.sigmoid, x)


def sin(x: Value) -> SymbolicExpr:
    """Returns the sine of `x` radians."""
    return _apply_to_float(functools.partial(scalar.unary, "sin"), x)


def cos(x: Value) -> SymbolicExpr:
    """Returns the cosine of `x` radians."""
    return _apply_to_float(functools.partial(scalar.unary, "cos"), x)


def floor(x: Value) -> SymbolicExpr:
    """Returns `x` rounded down, as a float."""
    return _apply_to_float(scalar.floor, x)


def ceil(x: Value) -> SymbolicExpr:
    """Returns `x` rounded up, as a float."""
    return _apply_to_float(scalar.ceil, x)


def round(x: Value) -> SymbolicExpr:
    """Returns `x` rounded to the nearest whole number, as a float. A tie goes to the even one."""
    return _apply_to_float(scalar.round_even, x)


def _apply_to_float(function: Callable[[expr.Expr], expr.Expr], x: Value) -> SymbolicExpr:
    """Applies a function of floats, which takes an index or a size as a float32."""
    return combine(lambda value: function(scalar.cast(value, FLOAT32) if value.dtype is INDEX else value), x)
