"""Makes selects safe to evaluate on both sides, by moving their conditions onto the loads and failures beneath."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from tilewright.ir import scalar
from tilewright.ir.expr import FAILURE, TRUE, Expr, loads
from tilewright.ir.indexing import is_in_range
from tilewright.ir.rewrite import rebuild


def guarded(root: Expr) -> Expr:
    is_safe = functools.cache(is_in_range)

    @functools.cache
    def is_risky(e: Expr) -> bool:
        return bool(e.sources) and (FAILURE in e.sources or not all(map(is_safe, loads(e))))

    @functools.cache
    def always_needed(e: Expr) -> frozenset[Expr]:
        parts = [always_needed(arg) | {arg} if is_risky(arg) else frozenset() for arg in e.args]
        return parts[0] | (parts[1] & parts[2]) if e.op == "select" else frozenset().union(*parts)

    done: dict[tuple[Expr, Expr], Expr] = {}

    # What a select needs whichever way it goes keeps the condition around it. Else a chain would double at each link.
    def visit(e: Expr, live: Expr, shared: Mapping[Expr, Expr]) -> Expr:
        if not is_risky(e):
            return e
        live = shared.get(e, live)
        if (e, live) not in done:
            if e.op == "select":
                shared = {**dict.fromkeys(always_needed(e), live), **shared}
                test = visit(e.args[0], live, shared)
                args = [test, visit(e.args[1], live & test, shared), visit(e.args[2], live & ~test, shared)]
            else:
                args = [visit(arg, live, shared) for arg in e.args]
            new = rebuild(e, args) if args else e
            has_effect = e.op == "fail" or (e.op == "load" and not is_safe(e))
            done[e, live] = scalar.guard(live, new) if has_effect else new
        return done[e, live]

    return visit(root, TRUE, {})
