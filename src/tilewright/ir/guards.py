"""Makes selects safe to evaluate on both sides, by moving their conditions onto the loads and failures beneath.

    select(i < n, x[i] * 2, 0)    ->    select(i < n, guard(i < n, x[i]) * 2, 0)

A vector computes both sides and blends them, and the guard becomes the mask of its load. A load that is always in
range needs no guard.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

from tilewright.ir import scalar
from tilewright.ir.conditions import tightest
from tilewright.ir.expr import FAILURE, TRUE, Expr, loads
from tilewright.ir.indexing import is_in_range
from tilewright.ir.rewrite import rebuild


def guarded(root: Expr) -> Expr:
    is_safe = functools.cache(is_in_range)

    @functools.cache
    def is_risky(e: Expr) -> bool:
        """Says whether evaluating `e` may fail, or read out of range."""
        return bool(e.sources) and (FAILURE in e.sources or not all(map(is_safe, loads(e))))

    @functools.cache
    def always_needed(e: Expr) -> frozenset[Expr]:
        """Returns the risky parts of `e` that are evaluated whichever way its selects go."""
        needed = [always_needed(arg) | {arg} if is_risky(arg) else frozenset() for arg in e.args]
        if e.op == "select":
            by_condition, by_then, by_otherwise = needed
            return by_condition | (by_then & by_otherwise)
        return frozenset().union(*needed)

    done: dict[tuple[Expr, Expr], Expr] = {}

    def visit(e: Expr, live: Expr, shared: Mapping[Expr, Expr]) -> Expr:
        """`live` is the condition under which `e` is evaluated.

        What both sides of a select need keeps the condition around that select, which `shared` records. Otherwise a
        chain of selects would double in size at each link.
        """
        if not is_risky(e):
            return e
        live = shared.get(e, live)
        if (e, live) not in done:
            if e.op == "select":
                shared = {**dict.fromkeys(always_needed(e), live), **shared}
                condition, then, otherwise = _as_one_select(e)
                condition = visit(condition, live, shared)
                args = [condition, visit(then, live & condition, shared), visit(otherwise, live & ~condition, shared)]
            else:
                args = [visit(arg, live, shared) for arg in e.args]
            rebuilt = rebuild(e, args) if args else e
            has_effect = e.op == "fail" or (e.op == "load" and not is_safe(e))
            done[e, live] = scalar.guard(live, rebuilt) if has_effect else rebuilt
        return done[e, live]

    return visit(root, TRUE, {})


def _as_one_select(select: Expr) -> tuple[Expr, Expr, Expr]:
    """Returns a select's operands. It takes in inner selects on indices, as where a padded tensor is padded again."""
    condition, then, otherwise = select.args
    while then.op == "select" and then.args[2] is otherwise and not (condition.sources or then.args[0].sources):
        condition, then = tightest(condition & then.args[0]), then.args[1]
    return condition, then, otherwise
