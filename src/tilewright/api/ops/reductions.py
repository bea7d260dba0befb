"""Reductions, running sums and sorting, along axes."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from tilewright.api.ops.arguments import Axes, axes_of
from tilewright.api.symbolic.tensors import Operand, SymbolicTensor, apply, apply_for_several
from tilewright.api.symbolic.values import Size, size_of
from tilewright.ir import builder, graph
from tilewright.ir.reducer import MAXIMUM, MINIMUM, PRODUCT, SUM
from tilewright.operators import (
    cumulative,
    reduction,
    sorting,
)
from tilewright.operators.sizes import normalize_axis


def sum(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> SymbolicTensor:
    """Returns the sum over some axes, in the type of `x`.

    Args:
        x: A tensor.
        axis: An axis, or a list of them. The default is all.
        keepdims: Whether to keep those axes, with a size of 1.

    Example:
        >>> ops.sum(te.placeholder((2, 3)), axis=1, keepdims=True).shape
        (2, 1)
    """
    return apply("sum", lambda t: reduction.reduce(SUM, t, axes_of(t, axis), keepdims), x)


def mean(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> SymbolicTensor:
    """Returns the mean of a tensor of floats over some axes. The arguments are those of `sum`."""
    return apply("mean", lambda t: reduction.mean(t, axes_of(t, axis), keepdims), x, floats=True)


def max(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> SymbolicTensor:
    """Returns the greatest element over some axes. The arguments are those of `sum`."""
    return apply("max", lambda t: reduction.reduce(MAXIMUM, t, axes_of(t, axis), keepdims), x)


def min(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> SymbolicTensor:
    """Returns the least element over some axes. The arguments are those of `sum`."""
    return apply("min", lambda t: reduction.reduce(MINIMUM, t, axes_of(t, axis), keepdims), x)


def prod(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> SymbolicTensor:
    """Returns the product over some axes. The arguments are those of `sum`."""
    return apply("prod", lambda t: reduction.reduce(PRODUCT, t, axes_of(t, axis), keepdims), x)


def argmax(x: Operand, axis: int = -1, *, keepdims: bool = False) -> SymbolicTensor:
    """Returns the position of the first greatest element along an axis, as int64. A NaN counts as the greatest.

    Args:
        x: A tensor.
        axis: The axis, which must not be empty.
        keepdims: Whether to keep it, with a size of 1.

    Example:
        >>> ops.argmax(te.placeholder((2, 10))).shape
        (2,)
    """
    return apply("argmax", lambda t: reduction.arg_extremum(MAXIMUM, t, operator.index(axis), keepdims), x)


def argmin(x: Operand, axis: int = -1, *, keepdims: bool = False) -> SymbolicTensor:
    """Returns the position of the first least element, or of a NaN. The arguments are those of `argmax`."""
    return apply("argmin", lambda t: reduction.arg_extremum(MINIMUM, t, operator.index(axis), keepdims), x)


def cumsum(x: Operand, axis: int = -1, *, exclusive: bool = False, reverse: bool = False) -> SymbolicTensor:
    """Returns the running sum along an axis, in the type of `x`.

    Args:
        x: A tensor.
        axis: The axis.
        exclusive: Whether each sum leaves out the element at its own position.
        reverse: Whether to start from the end.

    Example:
        >>> ops.cumsum(te.placeholder((2, 3)), axis=0).shape
        (2, 3)
    """
    return apply("cumsum", lambda t: cumulative.cumulative(SUM, t, operator.index(axis), exclusive, reverse), x)


def cumprod(x: Operand, axis: int = -1, *, exclusive: bool = False, reverse: bool = False) -> SymbolicTensor:
    """Returns the running product along an axis. The arguments are those of `cumsum`."""
    return apply("cumprod", lambda t: cumulative.cumulative(PRODUCT, t, operator.index(axis), exclusive, reverse), x)


def top_k(x: Operand, k: Size, axis: int = -1, *, largest: bool = True) -> tuple[SymbolicTensor, SymbolicTensor]:
    """Returns the `k` greatest elements along an axis, from the greatest, and their positions as int64.

    Equal elements keep their order, and a NaN counts as the greatest.

    Args:
        x: A tensor.
        k: How many to take. It may be a dynamic size.
        axis: The axis.
        largest: False takes the least instead, from the least.

    Example:
        >>> values, positions = ops.top_k(te.placeholder((2, 10)), 3)
        >>> positions.shape
        (2, 3)
    """

    def build(t: graph.Tensor) -> Sequence[graph.Tensor]:
        (count,) = builder.checked_shape([size_of(k)])
        return sorting.top_k(t, count, operator.index(axis), largest)

    values, positions = apply_for_several("top_k", build, x, uses=[k])
    return values, positions


def sort(x: Operand, axis: int = -1, *, descending: bool = False) -> tuple[SymbolicTensor, SymbolicTensor]:
    """Returns the elements in order along an axis, and their old positions. It is `top_k` of them all."""

    def build(t: graph.Tensor) -> Sequence[graph.Tensor]:
        position = normalize_axis(operator.index(axis), t.rank)
        return sorting.top_k(t, t.shape[position], position, descending)

    values, positions = apply_for_several("sort", build, x)
    return values, positions
