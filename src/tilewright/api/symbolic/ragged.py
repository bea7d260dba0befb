"""Gives each ragged reduce axis of a formula its extent: the most steps that any of its reductions takes.

Until then the axis has the extent `RAGGED`, and its term stands under the condition `k < count`. Where the counts come
from data, the longest is found on each run, by a reduction of its own.
"""

from __future__ import annotations

from tilewright.ir import builder, scalar
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import Expr, Size, as_size, intern, symbol, variable, walk
from tilewright.ir.ragged import conditions_around
from tilewright.ir.reducer import MAXIMUM
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.upper_bounds import upper_bound

RAGGED = symbol("?ragged")


def is_bound(condition: Expr) -> bool:
    """Whether a condition is the `k < count` of a ragged axis."""
    return condition.op == "lt" and condition.args[0].op == "var" and condition.args[0].extent is RAGGED


def with_extents(body: Expr) -> Expr:
    """Outer reductions go first, as the counts of inner ones may range over their axes."""
    while ragged := [e for e in walk(body) if e.op == "reduce" and any(k.extent is RAGGED for k in e.value[1])]:
        reduction = ragged[-1]
        reducer, axes = reduction.value
        axis = next(k for k in axes if k.extent is RAGGED)
        bounded = variable(axis.name, _longest(reduction, axis))
        rename = Rewriter({axis: bounded})
        replacement = intern(
            "reduce", reduction.dtype, (rename(reduction.args[0]),), (reducer, tuple(map(rename, axes)))
        )
        body = Rewriter({reduction: replacement})(body)
    return body


def _longest(reduction: Expr, axis: Expr) -> Size:
    conditions, _ = conditions_around(reduction.args[0], reduction.value[0].identity(reduction.dtype))
    position = next((n for n, e in enumerate(conditions) if is_bound(e) and e.args[0] is axis), None)
    if position is None:
        assert axis not in reduction.args[0].variables, "only a term that is the identity can lose its bound"
        return 0
    count = conditions[position].args[1]
    if not count.sources and (most := upper_bound(count)) is not None:
        return as_size(scalar.maximum(most, 0))
    for condition in reversed(conditions[:position]):
        count = scalar.where(condition, count, 0)
    inner_axes = {k for e in walk(count) if e.op == "reduce" for k in e.value[1]}
    outer_axes = sorted((v for v in count.variables - inner_axes if v.op == "var"), key=lambda v: v.name)
    longest = builder.reduce(MAXIMUM, scalar.cast(count, INT64), outer_axes)
    return builder.bind_size(builder.compute((), lambda: scalar.maximum(longest, 0))[()])
