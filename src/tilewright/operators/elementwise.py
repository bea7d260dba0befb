"""Operators that work on each element alone, with NumPy's broadcasting."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.dtypes import FLOAT64, STRING, DType
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators import activations
from tilewright.operators.sizes import broadcast_read, broadcast_shapes, require_broadcasts_to

FOLD_WIDTH = 8


def elementwise(function: Callable[..., Expr], *tensors: Tensor) -> Tensor:
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return compute(shape, lambda *i: function(*(broadcast_read(x, i) for x in tensors)))


def widened(function: Callable[..., Expr], *tensors: Tensor) -> Tensor:
    """Like `elementwise`, but a minifloat is rounded once, at the end, to the type of the first tensor."""

    def element(*values: Expr) -> Expr:
        return scalar.cast(function(*(scalar.cast(v, v.dtype.working) for v in values)), tensors[0].dtype)

    return elementwise(element, *tensors)


def onto(function: Callable[..., Expr], x: Tensor, *others: Tensor, what: str) -> Tensor:
    """Like `elementwise`, but the result has the shape of `x`, which the others must broadcast to."""
    for other in others:
        require_broadcasts_to(other, x.shape, what)
    return compute(x.shape, lambda *i: function(x[i], *(broadcast_read(other, i) for other in others)))


def as_real(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A function of floats, which integers also pass through: as doubles, truncated at the end."""
    return cast(function(cast(x, FLOAT64 if x.dtype.is_integer else x.dtype.working)), x.dtype)


def cast(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype is dtype:
        return x
    if STRING in (x.dtype, dtype):
        raise TypeError(f"{x.dtype} cannot serve as {dtype}")
    return elementwise(lambda v: scalar.cast(v, dtype), x)


def unless_zero(divisor: Expr, result: Expr) -> Expr:
    """`result`, but an error if an integer divisor is zero."""
    if divisor.dtype.is_float:
        return result
    return scalar.where(scalar.eq(divisor, 0), scalar.fail("integer division by zero", result.dtype), result)


def divide(a: Tensor, b: Tensor) -> Tensor:
    return elementwise(lambda x, y: unless_zero(y, x / y), a, b)


def relu(x: Tensor) -> Tensor:
    return elementwise(activations.relu, x)


def average(tensors: Sequence[Tensor]) -> Tensor:
    sums = fold(scalar.add, [cast(x, x.dtype.working) for x in tensors])
    return elementwise(lambda v: scalar.cast(v / len(tensors), tensors[0].dtype), sums)


def fold(function: Callable[[Expr, Expr], Expr], tensors: Sequence[Tensor]) -> Tensor:
    """Any number of tensors combined in order, a few to a node so that no expression grows deep."""
    result = cast(tensors[0], tensors[0].dtype.working)
    for start in range(1, len(tensors), FOLD_WIDTH):
        result = widened(lambda *v: functools.reduce(function, v), result, *tensors[start : start + FOLD_WIDTH])
    return cast(result, tensors[0].dtype)
