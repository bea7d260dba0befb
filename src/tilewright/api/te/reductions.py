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


Axes = SymbolicExpr | Sequence[SymbolicExpr]


def fresh_axis(name: str, extent: expr.Size) -> expr.Expr:
    """A variable unlike any other, so that one which strays from its place is noticed."""
    return expr.variable(f"{name}#{next(_numbers)}", extent)


def reduce_axis(extent: Size | tuple[Size, Size], name: str = "k") -> SymbolicExpr:
    """An index from 0 up to `extent`, or over a pair (start, stop), for `sum`, `max`, `min` and `prod`."""
    ends = list(extent) if isinstance(extent, tuple | list) and len(extent) == 2 else [0, extent]
    with blaming(f"the reduce axis {name!r}"), building(Origin(name, "reduce_axis"), contexts_of(ends)) as context:
        start, stop = map(size_of, ends)
        (count,) = builder.checked_shape([stop - start])
    return ReduceAxis(fresh_axis(name, count), start, context)


def sum(value: Value, axis: Axes) -> SymbolicExpr:
    """The sum of `value` over one reduce axis, or a list of them."""
    return _reduce(SUM, value, axis)


def prod(value: Value, axis: Axes) -> SymbolicExpr:
    return _reduce(PRODUCT, value, axis)


def max(value: Value, axis: Axes) -> SymbolicExpr:
    return _reduce(MAXIMUM, value, axis)


def min(value: Value, axis: Axes) -> SymbolicExpr:
    return _reduce(MINIMUM, value, axis)


def _reduce(reducer: Reducer, value: Value, axis: Axes) -> SymbolicExpr:
    axes = listed(axis)
    if not all(isinstance(k, ReduceAxis) for k in axes):
        raise ModelError(f"a reduction runs over axes from te.reduce_axis, but is given {axis!r}")
    # Each reduction gets variables of its own, so any of the user's that remain are outside their reduction.
    own = {k._variable: expr.ZERO if k._variable.extent == 1 else builder.reduce_axis(k._variable.extent) for k in axes}
    if len(own) < len(axes):
        raise ModelError(f"an axis is repeated in {axis!r}")
    over = [k for k in own.values() if not k.is_const]
    reduced = combine(lambda v: builder.reduce(reducer, substitute(v, own), over), value)
    return SymbolicExpr(lifted(reduced), contexts_of([reduced, *axes]))
