"""Reduce axes, and the reductions over them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.api.symbolic.build_context import BuildContext, blaming, building
from tilewright.api.symbolic.ragged import RAGGED
from tilewright.api.symbolic.ranges import only_if
from tilewright.api.symbolic.values import (
    Size,
    SymbolicExpr,
    Value,
    combine,
    contexts_of,
    is_size,
    lifted,
    listed,
    size_of,
)
from tilewright.errors import ModelError
from tilewright.ir import builder, expr, scalar
from tilewright.ir.dtypes import INDEX, INT64, DType
from tilewright.ir.graph import Origin
from tilewright.ir.reducer import MAXIMUM, MINIMUM, PRODUCT, SUM, CustomReducer, Reducer
from tilewright.ir.rewrite import substitute

_numbers = itertools.count()


class ReduceAxis(SymbolicExpr):
    """An index that a reduction runs over."""

    __slots__ = ("_count", "_variable")

    def __init__(self, variable: expr.Expr, start: expr.Size, count: expr.Size, context: BuildContext) -> None:
        super().__init__(variable + start, [context])
        self._variable = variable
        self._count = count  # of its steps, which is the variable's extent unless the axis is ragged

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
    """Returns an index for `sum`, `prod`, `max`, `min` or a reducer of your own to run over.

    Args:
        extent: The number of steps, or a pair (start, stop). Inside a compute's formula, these may depend on its
            indices and on data. There are then no steps wherever stop is not above start.
        name: What error messages call the axis.

    Example:
        tap = te.reduce_axis((-1, 2))  # takes the values -1, 0 and 1
    """
    ends = list(extent) if isinstance(extent, tuple | list) and len(extent) == 2 else [0, extent]
    with blaming(f"the reduce axis {name!r}"), building(Origin(name, "reduce_axis"), contexts_of(ends)) as context:
        start, stop = map(_bound, ends)
        if is_size(start) and is_size(stop):
            (count,) = builder.checked_shape([stop - start])
            return ReduceAxis(fresh_axis(name, count), start, count, context)
    return ReduceAxis(fresh_axis(name, RAGGED), start, scalar.maximum(stop - start, 0), context)


def _bound(value: Size) -> expr.Expr:
    if not isinstance(value, SymbolicExpr):
        return expr.index(size_of(value))
    if not value._ir.dtype.is_integer:
        raise ModelError(f"a size must be a whole number, but {value} is {value._ir.dtype}")
    return scalar.cast(value._ir, INDEX)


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


def comm_reducer(combine: Callable[[Any, Any], Any], identity: Value | Sequence[Value]) -> Callable[..., Any]:
    """Returns a reduction of your own, which may carry several values.

    Schedules take the terms in any order and grouping, so `combine` must be associative and commutative. Such a
    reduction has no gradient.

    Args:
        combine: A function from two values to one, or from two tuples of values to a tuple. It reads no tensor.
        identity: A number that changes nothing when it is combined, or a tuple of them. They take the values' types.

    Returns:
        A function like `sum`, of a value or a tuple of values, and of `axis`.

    Example:
        >>> def larger(a, b):
        ...     first = (a[1] > b[1]) | (te.equal(a[1], b[1]) & (a[0] < b[0]))
        ...     return te.where(first, a[0], b[0]), te.where(first, a[1], b[1])
        >>> argmax = te.comm_reducer(larger, (-1, -np.inf))
        >>> x, k = te.placeholder((2, 3), name="x"), te.reduce_axis(3)
        >>> index, value = te.compute((2,), lambda i: argmax((k, x[i, k]), axis=k))
    """
    if not callable(combine):
        raise ModelError(f"a reducer combines values with a function, not with {type(combine).__name__}")
    name = getattr(combine, "__name__", "combine")
    is_single = not isinstance(identity, tuple | list)

    def reduction(value: Value | Sequence[Value], axis: Axes) -> Any:
        with blaming(f"the reducer {name!r}"):
            terms = _typed(_as_many(value, identity, "it is given"))
            reducer = _custom_reducer(name, combine, identity, [term.dtype for term in terms])
        term = SymbolicExpr(terms[0] if is_single else scalar.packed(terms), contexts_of(listed(value)))
        result = _reduce(reducer, term, axis)
        return result if is_single else tuple(SymbolicExpr(e, result._contexts) for e in scalar.fields(result._ir))

    return reduction


def _custom_reducer(
    name: str, combine: Callable[[Any, Any], Any], identity: Value | Sequence[Value], dtypes: Sequence[DType]
) -> CustomReducer:
    is_single = not isinstance(identity, tuple | list)

    def joined(values: Sequence[Value]) -> expr.Expr:
        parts = [lifted(value, dtype) for value, dtype in zip(values, dtypes, strict=True)]
        if (found := [part.dtype for part in parts]) != dtypes:
            raise ModelError(f"its values have the types {dtypes}, and so it cannot give {found}: use te.cast")
        if any(part.sources or part.variables for part in parts):
            raise ModelError("it must not read a tensor, use an index or a size, or divide integers")
        return parts[0] if is_single else scalar.packed(parts)

    def formula(*operands: expr.Expr) -> expr.Expr:
        given = [SymbolicExpr(x) if is_single else tuple(map(SymbolicExpr, scalar.fields(x))) for x in operands]
        return joined(_as_many(combine(*given), identity, "its function gives"))

    return CustomReducer.of(name, joined(listed(identity)), formula)


def _as_many(values: Any, identity: Value | Sequence[Value], what: str) -> list[Value]:
    count = len(listed(identity))
    if len(listed(values)) != count or not count:
        raise ModelError(f"{what} {len(listed(values))} values, but it has {count} identities")
    return listed(values)


def _typed(values: Sequence[Value]) -> list[expr.Expr]:
    """A plain float takes the type of the first float beside it, and an index or a plain integer is an int64."""
    floats = [value._ir.dtype for value in values if isinstance(value, SymbolicExpr) and value._ir.dtype.is_float]
    terms = [lifted(value, floats[0] if floats and isinstance(value, float) else None) for value in values]
    return [scalar.cast(term, INT64) if term.dtype is INDEX else term for term in terms]


def _reduce(reducer: Reducer, value: Value, axis: Axes) -> SymbolicExpr:
    axes = listed(axis)
    if not all(isinstance(k, ReduceAxis) for k in axes):
        raise ModelError(f"a reduction runs over axes from te.reduce_axis, but is given {axis!r}")
    if len({k._variable for k in axes}) < len(axes):
        raise ModelError(f"an axis is repeated in {axis!r}")
    ragged = sorted((k for k in axes if k._variable.extent is RAGGED), key=lambda k: _number_of(k._variable))
    # Each reduction gets variables of its own, so any of the user's that remain are outside their reduction.
    own = {k._variable: k._own_variable() for k in [*(k for k in axes if not any(k is r for r in ragged)), *ragged]}
    over = [k for k in own.values() if not k.is_const]

    def reduced(term: expr.Expr) -> expr.Expr:
        wide = scalar.cast(term, builder.accumulator_type(reducer, term.dtype))
        for k in reversed(ragged):  # the bounds of an axis may depend on those that were made before it
            is_step = k._variable < k._count
            wide = scalar.where(is_step, only_if(is_step, wide), reducer.identity(wide.dtype))
        return scalar.cast(builder.reduce(reducer, substitute(wide, own), over), term.dtype)

    result = combine(reduced, value)
    return SymbolicExpr(lifted(result), contexts_of([result, *axes]))


def _number_of(variable: expr.Expr) -> int:
    return int(variable.name.rpartition("#")[2])
