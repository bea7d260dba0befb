"""Reduce axes, and the reductions over them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tilewright.api.symbolic.build_context import BuildContext, blaming, building
from tilewright.api.symbolic.values import Size, SymbolicExpr, Value, combine, contexts_of, lifted, listed, size_of
from tilewright.errors import ModelError
from tilewright.ir import builder, expr
from tilewright.ir.graph import Origin
from tilewright.ir.reducer import MAXIMUM, MINIMUM, PRODUCT, SUM, Reducer
from tilewright.ir.rewrite import substitute

_numbers = itertools.count()


class ReduceAxis(SymbolicExpr):
    """An index that a reduction runs over."""

    __slots__ = ("_variable",)

    def __init__(self, variable: expr.Expr, start: expr.Size, context: BuildContext) -> None:
        super().__init__(variable + start, [context])
        self._variable = variable

    @property
    def _name(self) -> str:
        return self._variable.name

    def _own_variable(self) -> expr.Expr:
        """Returns a variable for one reduction, whose name starts with this axis's."""
        extent = self._variable.extent
        return expr.ZERO if extent == 1 else fresh_axis(self._name, extent)


Axes = SymbolicExpr | Sequence[SymbolicExpr]


def fresh_axis(name: str, extent: expr.Size) -> expr.Expr:
    """A variable unlike any other, so that one which strays from its place is noticed."""
    return expr.variable(f"{name}#{next(_numbers)}", extent)


def axis_names(reduction: expr.Expr) -> tuple[str, ...]:
    """Returns the names of the user's axes that a reduction runs over."""
    _, axes = reduction.value
    return tuple(axis.name.rpartition("#")[0] for axis in axes)


def reduce_axis(extent: Size | tuple[Size, Size], name: str = "k") -> SymbolicExpr:
    """Returns an index for `sum`, `prod`, `max` or `min` to run over.

    Args:
        extent: The number of steps, or a pair (start, stop).
        name: What error messages call the axis.

    Example:
        tap = te.reduce_axis((-1, 2))  # takes the values -1, 0 and 1
    """
    ends = list(extent) if isinstance(extent, tuple | list) and len(extent) == 2 else [0, extent]
    with blaming(f"the reduce axis {name!r}"), building(Origin(name, "reduce_axis"), contexts_of(ends)) as context:
        start, stop = map(size_of, ends)
        (count,) = builder.checked_shape([stop - start])
    return ReduceAxis(fresh_axis(name, count), start, context)


def sum(value: Value, axis: Axes) -> SymbolicExpr:
    """Returns the sum of a formula over one or more reduce axes.

    Args:
        value: The formula.
        axis: An index from `reduce_axis`, or a list of them.

    Example:
        >>> x, k = te.placeholder((2, 3), name="x"), te.reduce_axis(3)
        >>> row_sums = te.compute((2,), lambda i: te.sum(x[i, k], axis=k))
    """
    return _reduce(SUM, value, axis)


def prod(value: Value, axis: Axes) -> SymbolicExpr:
    """Returns the product of `value` over `axis`. The arguments are those of `sum`."""
    return _reduce(PRODUCT, value, axis)


def max(value: Value, axis: Axes) -> SymbolicExpr:
    """Returns the greatest `value` over `axis`. The arguments are those of `sum`."""
    return _reduce(MAXIMUM, value, axis)


def min(value: Value, axis: Axes) -> SymbolicExpr:
    """Returns the least `value` over `axis`. The arguments are those of `sum`."""
    return _reduce(MINIMUM, value, axis)


def _reduce(reducer: Reducer, value: Value, axis: Axes) -> SymbolicExpr:
    axes = listed(axis)
    if not all(isinstance(k, ReduceAxis) for k in axes):
        raise ModelError(f"a reduction runs over axes from te.reduce_axis, but is given {axis!r}")
    # Each reduction gets variables of its own, so any of the user's that remain are outside their reduction.
    own = {k._variable: k._own_variable() for k in axes}
    if len(own) < len(axes):
        raise ModelError(f"an axis is repeated in {axis!r}")
    over = [k for k in own.values() if not k.is_const]
    reduced = combine(lambda v: builder.reduce(reducer, substitute(v, own), over), value)
    return SymbolicExpr(lifted(reduced), contexts_of([reduced, *axes]))
