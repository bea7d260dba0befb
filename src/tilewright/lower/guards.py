"""Makes selects safe to evaluate on both sides, by moving their conditions onto the loads and failures beneath."""

from __future__ import annotations

import functools

from tilewright.ir import scalar
from tilewright.ir.expr import FAILURE, TRUE, Expr, loads
from tilewright.ir.indexing import is_in_range
from tilewright.ir.rewrite import rebuild


def guarded(root: Expr) -> Expr:
    is_safe = functools.cache(is_in_range)

    @functools.cache
    def is_risky(e: Expr) -> bool:
        return bool(e.sources) and (FAILURE in e.sources or not all(map(is_safe, loads(e))))

    done: dict[tuple[Expr, Expr], Expr] = {}

    def visit(e: Expr, live: Expr) -> Expr:
        if not is_risky(e):
            return e
        if (e, live) not in done:
            if e.op == "select":
                condition = visit(e.args[0], live)
                args = [condition, visit(e.args[1], live & condition), visit(e.args[2], live & ~condition)]
            else:
                args = [visit(arg, live) for arg in e.args]
            new = rebuild(e, args) if args else e
            has_effect = e.op == "fail" or (e.op == "load" and not is_safe(e))
            done[e, live] = scalar.guard(live, new) if has_effect else new
        return done[e, live]

    return visit(root, TRUE)
