"""Moves each `unlikely` condition out of the loops that it does not depend on, and leaves two versions of them.

    for f in range(8):                                    if unsafe[tile]:
        for i in unrolled(4):                       ->        for f in range(8): for i in range(4): y[i, f] = a[i, f]
            y[i, f] = a[i, f] if unlikely(unsafe[tile])   else:
                      else b[i, f]                            for f in range(8): for i in unrolled(4): y[i, f] = b[i, f]

The usual version then costs what it would without the condition. The other seldom runs, so it is not unrolled.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir import loops
from tilewright.ir.expr import FALSE, TRUE, Expr, walk
from tilewright.ir.loops import Allocate, Block, For, If, Statement, Store
from tilewright.ir.rewrite import Rewriter


def unswitch(block: Block) -> Block:
    return tuple(new for statement in block for new in _unswitch(statement))


def _unswitch(statement: Statement) -> Block:
    inside = list(loops.statements((statement,)))
    stores = [inner for inner in inside if isinstance(inner, Store)]
    hints = [e for e in walk(*(store.value for store in stores)) if e.op == "unlikely"]
    if not hints:
        return (statement,)
    varying = {inner.variable for inner in inside if isinstance(inner, For)}
    written = {inner.buffer for inner in inside if isinstance(inner, Store | Allocate)}
    invariant = [hint for hint in hints if varying.isdisjoint(hint.variables) and written.isdisjoint(hint.sources)]
    if isinstance(statement, For) and statement.kind != "parallel" and invariant:
        hint = invariant[0]
        seldom = _rolled(_assuming(statement, {hint: TRUE}))
        usual = _assuming(statement, {hint: FALSE})
        return (If(hint.args[0], unswitch(seldom), unswitch(usual)),)
    if isinstance(statement, Store) or (isinstance(statement, For) and statement.kind == "vector"):
        return _assuming(statement, {hint: hint.args[0] for hint in hints})  # an ordinary select, lane by lane
    return (loops.map_blocks(statement, unswitch),)


def _assuming(statement: Statement, values: dict[Expr, Expr]) -> Block:
    return loops.map_expressions((statement,), Rewriter(values))


def _rolled(block: Block) -> Block:
    def roll(statement: Statement) -> Statement:
        statement = loops.map_blocks(statement, _rolled)
        if isinstance(statement, For) and statement.kind == "unrolled":
            return replace(statement, kind="serial")
        return statement

    return tuple(map(roll, block))
