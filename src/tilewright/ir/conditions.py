"""Takes conditions on indices apart, and puts them together again in their shortest form."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from tilewright.ir import polynomial, scalar
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import FALSE, ONE, TRUE, Expr


def room_of(condition: Expr) -> Expr | None:
    """Returns an index that is at least zero just where a comparison of indices holds."""
    if condition.op == "optional":
        return room_of(condition.args[0])
    comparison = condition.args[0] if condition.op == "not" else condition
    if comparison.op != "lt" or comparison.args[0].dtype is not INDEX:
        return None
    left, right = comparison.args
    return left - right if condition.op == "not" else right - left - 1


def conjuncts(condition: Expr) -> Iterator[Expr]:
    """Yields conditions that all hold just where this one does, in the order in which they are evaluated."""
    if condition.op == "and" or (condition.op == "select" and condition.args[2] is FALSE):
        yield from conjuncts(condition.args[0])
        yield from conjuncts(condition.args[1])
    elif condition.op == "select" and condition.args[1] is FALSE:
        yield from conjuncts(~condition.args[0])
        yield from conjuncts(condition.args[2])
    elif condition.op == "not" and condition.args[0].op == "or":
        for part in condition.args[0].args:
            yield from conjuncts(~part)
    elif condition is not TRUE:
        yield condition


def tightest(condition: Expr) -> Expr:
    """Returns a condition that reads no memory, without the comparisons that others in it imply.

    The tests of each axis are put together, so that the pixels of one row or column can share theirs:

        (i < h + 2) & (j < w + 2) & (i - 1 < h) & (j >= 1)    ->    (i - 1 < h) & ((j < w + 2) & (j >= 1))
    """
    strictest: dict[Expr, tuple[int, Expr]] = {}  # by a comparison's room, less the constant in that
    for part in conjuncts(condition):
        room = room_of(part) if part.op != "optional" else None
        slack = 0 if room is None else polynomial.terms(room).get(ONE, 0)
        key = part if room is None else room - slack
        if key not in strictest or slack < strictest[key][0]:
            strictest[key] = slack, part
    by_axes: dict[frozenset[Expr], list[Expr]] = defaultdict(list)
    for _, part in strictest.values():
        by_axes[frozenset(v for v in part.variables if v.op == "var")].append(part)
    return scalar.all_of(map(scalar.all_of, by_axes.values()))
