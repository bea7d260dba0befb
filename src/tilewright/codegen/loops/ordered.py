"""The loops of a scan, and of a scatter's updates.

A scan keeps a state for each step of the other loops that are inside its first ordered loop:

    for j_outer in parallel(2):
        allocate state[512]
        for j_inner in vector(512): state[j_inner] = 0
        for t in range(n):
            for j_inner in vector(512): state[j_inner] += x[t, j]; y[t, j] = state[j_inner]

A scatter tests its condition outside as many loops as it can:

    for r in range(n):
        if is_valid(rows[r]):
            for j in vector(64): y[rows[r], j] += u[r, j]
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from tilewright.errors import ScheduleError
from tilewright.ir import loops, scalar
from tilewright.ir.expr import TRUE, ZERO, Expr
from tilewright.ir.guards import guarded
from tilewright.ir.loops import Allocate, Block, Buffer, If, Store
from tilewright.ir.ordered import Recurrence, Update
from tilewright.ir.rewrite import Rewriter
from tilewright.schedule.nest import Nest
from tilewright.schedule.schedule import Axis, Level, Stage


class InLoops(Protocol):
    def __call__(self, nest: Nest, loops: Sequence[Axis], outer: Sequence[Axis], body: Block, *, attach: bool) -> Block:
        """Puts `body` inside `loops`, which will be inside `outer`. `attach` adds the stages computed at them."""


def scan_loops(
    nest: Nest,
    recurrence: Recurrence,
    target: Expr,
    lowered: Rewriter,
    in_loops: InLoops,
    allocate: Callable[[Buffer], Buffer],
) -> Block:
    """`lowered` rewrites a formula of the stage's axes in terms of its loops."""
    first = next(n for n, loop in enumerate(nest.stage.loops) if loop.is_ordered)
    outer, inner = nest.stage.loops[:first], nest.stage.loops[first:]
    lanes = [loop for loop in inner if not loop.is_ordered]
    shape = tuple(1 if nest.bounds[loop] == 0 else nest.bounds[loop] for loop in lanes)
    states = allocate(Buffer(f"{nest.stage}_state", shape, recurrence.state.dtype))
    state = states.at(*(nest.variables[loop] for loop in lanes))
    with_state = Rewriter({recurrence.state: state})
    step = Store(state, with_state(lowered(guarded(recurrence.step))))
    output = Store(target, with_state(recurrence.output))
    clear = in_loops(nest, lanes, outer, (Store(state, recurrence.initial),), attach=False)
    steps = in_loops(nest, inner, outer, (step, output), attach=True)
    return in_loops(nest, outer, (), (Allocate(states, clear + steps),), attach=True)


def update_loops(
    nest: Nest, update: Update, element_at: Callable[[list[Expr]], Expr], lowered: Rewriter, in_loops: InLoops
) -> Block:
    stage = nest.stage
    indices = [lowered(guarded(i)) for i in update.indices]
    conditions = [lowered(guarded(update.condition)), _is_owned(nest, indices)]
    body: Block = (Store(element_at(indices), lowered(guarded(update.value)), update.reducer),)
    real_loops = [loop for loop in stage.loops if not _is_solved(stage, loop)]
    split = max((n + 1 for n, loop in enumerate(real_loops) if _must_enclose(nest, loop, conditions)), default=0)
    body = in_loops(nest, real_loops[split:], real_loops[:split], body, attach=True)
    for condition in reversed(conditions):
        body = loops.without_dead_code([If(condition, body)])
    return in_loops(nest, real_loops[:split], (), body, attach=True)


def check_update(nest: Nest, update: Update) -> None:
    """Refuses the schedules of a scatter's updates that `update_loops` cannot build."""
    stage = nest.stage
    solved = [loop for loop in stage.loops if _is_solved(stage, loop)]
    for level in stage.schedule.levels():
        if level.axis in solved:
            raise ScheduleError(f"{level} is no level, as data decides its index and so it never becomes a loop")
    if not stage.loops or stage.loops[-1].kind != "vector" or stage.loops[-1] in solved:
        return
    vector = stage.loops[-1]
    is_shared_out = any(loop.is_scattered and loop not in solved for loop in stage.loops)
    tested = [update.condition, *(update.indices[n] for n in update.scattered_axes if is_shared_out)]
    for root, axis in zip(stage.axes, stage.compute.axes, strict=True):
        if vector in root.loops() and any(axis in e.variables for e in tested):
            raise ScheduleError(f"{vector} cannot be vectorised, as its steps differ in whether they update anything")


def _is_solved(stage: Stage, loop: Axis) -> bool:
    """Whether a loop is of a scattered axis and has no updates inside it, so that the index gives its one step."""
    inside = stage.loops[stage.loops.index(loop) :]
    return (
        loop.is_scattered and not any(other.is_ordered for other in inside) and loop.kind not in ("parallel", "thread")
    )


def _is_owned(nest: Nest, indices: Sequence[Expr]) -> Expr:
    """Returns whether an update falls in the part of the result that this step of the scattered loops stands for."""
    is_owned = TRUE
    for axis, i in zip(nest.stage.axes, indices, strict=True):
        for leaf, digit in axis.digits(i, ()) if axis.is_scattered else ():
            if not _is_solved(nest.stage, leaf):
                is_owned &= scalar.eq(digit, nest.variables[leaf])
    return is_owned


def _must_enclose(nest: Nest, loop: Axis, conditions: Sequence[Expr]) -> bool:
    """Whether the conditions must be tested inside a loop."""
    variable = nest.variables[loop]
    if loop.kind == "vector":
        return False
    may_have_no_step = variable is ZERO and nest.extent(loop, nest.stage.loops[: nest.stage.loops.index(loop)]).lo <= 0
    is_level = Level(nest.stage, loop) in nest.stage.schedule.levels()
    return loop.kind == "parallel" or may_have_no_step or is_level or any(variable in e.variables for e in conditions)
