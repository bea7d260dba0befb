"""Gives a loop that reads padded data a version for the interior, where none of its reads is padding.

    for c in range(8):                                  if row > 0 and column > 0:
        y[c] = (x[row - 1, column, c] if row > 0 ...)       for c in range(8): y[c] = x[row - 1, column, c] + ...
             + (x[row, column - 1, c] if column > 0     else:
                ...)                                        the loop as it was

Most of an image is interior. There the loop needs no masks, which a 6 x 6 patch would not have the registers for.
The test goes around the outermost loop that does not change it, or else inside the innermost, around its body.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tilewright.ir import loops, polynomial, scalar
from tilewright.ir.conditions import conjuncts, room_of
from tilewright.ir.expr import FALSE, ONE, TRUE, Expr, index, walk
from tilewright.ir.loops import Block, For, If, Statement
from tilewright.ir.rewrite import Rewriter, substitute

MIN_GUARDED_LOADS = 4  # fewer do not repay the test and the code


def version_interior(block: Block) -> Block:
    return tuple(map(_version, block))


def _version(statement: Statement) -> Statement:
    guards = [e for e in walk(*map(index, loops.expressions((statement,))), only_reading=True) if _is_padded_load(e)]
    if len(guards) < MIN_GUARDED_LOADS:
        return statement
    conditions = list(dict.fromkeys(part for guard in guards for part in conjuncts(guard.args[0])))
    if isinstance(statement, If) and _separates_tails(statement.condition, conditions):
        return replace(statement, body=version_interior(statement.body))
    if not isinstance(statement, For) or statement.kind != "serial":
        return loops.map_blocks(statement, version_interior)
    inner_loops = [inner for inner in loops.statements(statement.body) if isinstance(inner, For)]
    lanes = {loop.variable for loop in inner_loops if loop.kind == "vector"}
    is_interior = _in_all_lanes(conditions, lanes)
    if is_interior is FALSE or any(loop.variable in is_interior.variables for loop in inner_loops):
        return loops.map_blocks(statement, version_interior)

    known = Rewriter({c.args[0] if c.op == "not" else c: FALSE if c.op == "not" else TRUE for c in conditions})
    if statement.variable not in is_interior.variables:
        return If(is_interior, loops.map_expressions((statement,), known), (statement,))
    return replace(statement, body=(If(is_interior, loops.map_expressions(statement.body, known), statement.body),))


def _separates_tails(test: Expr, conditions: Iterable[Expr]) -> bool:
    """Whether a test picks the full tiles along a padded axis. The short ones are mostly on the border."""
    counters = {variable for variable in test.variables if variable.op == "var"}
    return test.op == "eq" and any(not counters.isdisjoint(condition.variables) for condition in conditions)


def _is_padded_load(e: Expr) -> bool:
    return e.op == "guard" and e.args[1].op == "load" and not e.args[0].sources


def _in_all_lanes(conditions: Iterable[Expr], lanes: set[Expr]) -> Expr:
    """Returns a short test that the conditions all hold. It is FALSE if they are alternatives, as in a Concat."""
    others = []
    least_room: dict[Expr, int] = {}  # each key, plus its value, must be at least zero
    for condition in conditions:
        room = _room(condition, lanes)
        if room is None:
            others.append(condition)
        else:
            offset = polynomial.terms(room).get(ONE, 0)
            least_room[room - offset] = min(offset, least_room.get(room - offset, offset))
    if any(-e in least_room and offset + least_room[-e] < 0 for e, offset in least_room.items()):
        return FALSE
    if any(~condition in others for condition in others):
        return FALSE
    return scalar.all_of([*(e + offset >= 0 for e, offset in least_room.items()), *others])


def _room(condition: Expr, lanes: set[Expr]) -> Expr | None:
    """Returns an index that is at least zero just where a comparison holds in every lane, if there is one."""
    room = room_of(condition)
    if room is None:
        return None
    for lane in lanes & room.variables:
        step = polynomial.coefficient_of(room, lane)
        if step is None or not step.is_const:
            return None
        room = substitute(room, {lane: 0 if step.value > 0 else int(lane.hi)})
    return room
