"""The two kinds of stage whose steps must run in order: a scan, and the updates of a scatter.

Each is a compute whose body is one special operation, so schedules, bound inference and records treat it as any other.
A running sum along the last axis, with the state p0, is:

    y[i, t] = scan(0, p0 + x[i, t], p0, axis=1)

A scatter is two stages. One copies the base, and the other then updates that copy where it lies. Adding rows is:

    t0[i, j] = x[i, j]
    t1[i, j] = update(t0[i, j], True, u[r, j], rows[r], j, by=SUM)    for each r in turn

There `j` is a *free* axis: updates for different `j` never meet, so its loops may be parallel or vectors. `i` is
*scattered*: data decides it, so it needs no loop at all. If it is given one, each step of that loop applies only the
updates that fall in its own part, which lets threads share the result and still take the updates in order.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright.ir import polynomial, scalar
from tilewright.ir.definitions import Compute, Scatter, axes_of
from tilewright.ir.expr import FAILURE, FALSE, ONE, TRUE, Expr, Shape, intern, loads
from tilewright.ir.loops import Buffer
from tilewright.ir.reducer import Reducer
from tilewright.ir.rewrite import Rewriter


class Recurrence(NamedTuple):
    """The parts of a scan."""

    initial: Expr  # a constant: the state before the first step
    step: Expr  # the next state
    output: Expr  # the element of the result, from that next state
    axis: int
    is_reversed: bool  # whether the steps go from the end of the axis to its start

    @property
    def state(self) -> Expr:
        """What stands for the state in `step` and in `output`."""
        return scalar.parameter(0, self.initial.dtype)

    @property
    def body(self) -> Expr:
        return intern("scan", self.output.dtype, (self.initial, self.step, self.output), (self.axis, self.is_reversed))


class Update(NamedTuple):
    """The parts of a scatter's second stage, whose reduce axes count the updates."""

    base: Expr  # the load of the first stage, at this stage's axes
    condition: Expr
    value: Expr
    indices: tuple[Expr, ...]
    reducer: Reducer | None

    @property
    def body(self) -> Expr:
        parts = (self.base, self.condition, self.value, *self.indices)
        return intern("update", self.base.dtype, parts, (self.reducer,))

    @property
    def free_axes(self) -> list[int]:
        return [n for n, axis in enumerate(self.base.args) if self.indices[n] is axis]

    @property
    def scattered_axes(self) -> list[int]:
        return [n for n, axis in enumerate(self.base.args) if self.indices[n] is not axis]


def recurrence_of(compute: Compute) -> Recurrence | None:
    body = compute.body
    return Recurrence(body.args[0], body.args[1], body.args[2], *body.value) if body.op == "scan" else None


def update_of(compute: Compute) -> Update | None:
    body = compute.body
    return Update(body.args[0], body.args[1], body.args[2], body.args[3:], *body.value) if body.op == "update" else None


def is_ordered(compute: Compute) -> bool:
    return compute.body.op in ("scan", "update")


def ordered_shape(compute: Compute) -> Shape:
    """Returns the sizes of the axes whose steps must run in order."""
    if recurrence := recurrence_of(compute):
        return (compute.shape[recurrence.axis],)
    return compute.reduce_shape if is_ordered(compute) else ()


def scatter_stages(scatter: Scatter, copy: Buffer) -> tuple[Compute, Compute]:
    """Returns the stage that copies a scatter's base into the buffer `copy`, and the stage that updates it."""
    base = scatter.operands[0]
    axes = axes_of(base.shape)
    renamed: dict[Expr, Expr] = {}  # each axis of the scatter's domain, in the axes of the stage
    is_in_domain = TRUE
    indices = list(scatter.indices)
    free = set()
    for n, i in enumerate(indices):
        axis = _shifted_axis(i)
        if axis is not None and axis not in renamed:
            renamed[axis] = axes[n] - (i - axis)
            is_in_domain &= scalar.within(renamed[axis], axis.extent)
            free.add(n)
        elif base.shape[n] == 1 and FAILURE not in i.sources:
            free.add(n)
    ordered = [axis for axis in axes_of(scatter.domain) if not axis.is_const and axis not in renamed]
    reduce_shape = tuple(axis.extent for axis in ordered)
    rename = Rewriter(renamed | dict(zip(ordered, axes_of(reduce_shape, "r"), strict=True)))
    update = Update(
        base=copy.at(*axes),
        condition=scalar.where(is_in_domain, rename(scatter.condition), FALSE),
        value=rename(scatter.value),
        indices=tuple(axes[n] if n in free else rename(i) for n, i in enumerate(indices)),
        reducer=scatter.reducer,
    )
    operands = tuple(dict.fromkeys(load.value for load in loads(update.body)))
    return Compute((base,), base.shape, base.at(*axes)), Compute(operands, base.shape, update.body, reduce_shape)


def _shifted_axis(i: Expr) -> Expr | None:
    """Returns the axis of an index that is just that axis, plus a number or a size."""
    axes = [variable for variable in i.variables if variable.op == "var"]
    return axes[0] if len(axes) == 1 and not i.sources and polynomial.coefficient_of(i, axes[0]) is ONE else None
