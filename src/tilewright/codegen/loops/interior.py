"""Gives a loop that reads padded data a version for the interior, where none of its reads is padding.

    for c in range(8):                                  if row > 0 and column > 0:
        y[c] = (x[row - 1, column, c] if row > 0 ...)       for c in range(8): y[c] = x[row - 1, column, c] + ...
             + (x[row, column - 1, c] if column > 0     else:
                ...)                                        the loop as it was

Most of an image is interior. There the loop needs no masks, which a 6 x 6 patch would not have the registers for.
"""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.ir import loops, scalar
from tilewright.ir.expr import FALSE, TRUE, Expr, index, walk
from tilewright.ir.loops import Block, For, If, Statement
from tilewright.ir.rewrite import Rewriter

MIN_GUARDED_LOADS = 4  # fewer do not repay the test and the code


def version_interior(block: Block) -> Block:
    return tuple(map(_version, block))


def _version(statement: Statement) -> Statement:
    guards = [e for e in walk(*map(index, loops.expressions((statement,)))) if _is_padded_load(e)]
    if len(guards) < MIN_GUARDED_LOADS:
        return statement
    conditions = list(dict.fromkeys(part for guard in guards for part in _conjuncts(guard.args[0])))
    counters = {inner.variable for inner in loops.statements((statement,)) if isinstance(inner, For)}
    is_invariant = all(counters.isdisjoint(condition.variables) for condition in conditions)
    if not isinstance(statement, For) or statement.kind != "serial" or not is_invariant:
        return loops.map_blocks(statement, version_interior)
    is_interior = scalar.all_of(conditions)
    known = {c.args[0] if c.op == "not" else c: FALSE if c.op == "not" else TRUE for c in conditions}
    if is_interior is FALSE or len(known) < len(conditions):  # the reads are alternatives, as in a Concat
        return statement
    return If(is_interior, loops.map_expressions((statement,), Rewriter(known)), (statement,))


def _is_padded_load(e: Expr) -> bool:
    return e.op == "guard" and e.args[1].op == "load" and not e.args[0].sources


def _conjuncts(condition: Expr) -> Iterator[Expr]:
    if condition.op == "and":
        for part in condition.args:
            yield from _conjuncts(part)
    else:
        yield condition
