"""A function of a kernel: a nest of loops whose outermost steps are tasks that can run at the same time."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir import loops, scalar
from tilewright.ir.expr import Expr, Size, index, loads, symbols_in, walk
from tilewright.ir.intrinsics import INTRINSICS
from tilewright.ir.loops import Allocate, Block, Buffer, For, If, Instruction, Prefetch
from tilewright.runtime.memory import ALIGNMENT


class ScratchLayout(NamedTuple):
    """Where each buffer starts in a thread's scratch memory, and the size of all that, in bytes."""

    starts: dict[Buffer, Expr]
    size: Expr


class Signature(NamedTuple):
    """What its caller needs to know of a function."""

    buffers: tuple[Buffer, ...]
    symbols: tuple[Expr, ...]
    tasks: Expr
    scratch_bytes: Expr


@dataclass(eq=False)
class Function:
    """Runs `body` for each point of `grid`, in any order. It is passed `buffers`, then `symbols`."""

    outline: Block  # before unrolling, for people to read
    grid: tuple[Expr, ...]
    body: Block

    @functools.cached_property
    def buffers(self) -> list[Buffer]:
        used = [load.value for load in loads(*map(index, loops.expressions(self.outline)))]
        used += [statement.buffer for statement in loops.statements(self.outline) if isinstance(statement, Prefetch)]
        return [buffer for buffer in dict.fromkeys(used) if buffer.scope in ("global", "constant")]

    @functools.cached_property
    def symbols(self) -> list[Expr]:
        sizes = [size for buffer in self.buffers for size in buffer.shape] + [i.extent for i in self.grid]
        return symbols_in([*loops.expressions(self.outline), *sizes])

    @functools.cached_property
    def features(self) -> list[str]:
        """The extensions of the instruction set that it uses."""
        used = [e.value for e in walk(*map(index, loops.expressions(self.outline))) if e.op == "dot"]
        names = {statement.name for statement in loops.statements(self.outline) if isinstance(statement, Instruction)}
        used += [intrinsic for intrinsic in INTRINSICS if intrinsic.name in names]
        return list(dict.fromkeys(intrinsic.feature for intrinsic in used if intrinsic.feature))

    @property
    def tasks(self) -> Size:
        return scalar.product(i.extent for i in self.grid)

    @property
    def signature(self) -> Signature:
        return Signature(tuple(self.buffers), tuple(self.symbols), index(self.tasks), self.scratch.size)

    @functools.cached_property
    def scratch(self) -> ScratchLayout:
        allocated = [
            statement.buffer for statement in loops.statements(self.outline) if isinstance(statement, Allocate)
        ]
        starts = {}
        end = index(0)
        for buffer in dict.fromkeys(allocated):
            if buffer.scope == "thread":
                starts[buffer] = end
                end += scalar.ceildiv(buffer.size * buffer.dtype.bytes, ALIGNMENT) * ALIGNMENT
        slack = ALIGNMENT if starts else 0  # so that a whole vector fits at the last element
        return ScratchLayout(starts, end + slack)


@dataclass(eq=False)
class GpuFunction(Function):
    """Each point of the grid is a block of `threads`."""

    threads: int
    shared: Mapping[Buffer, int]  # where each buffer starts in the block's shared memory
    shared_bytes: int


def as_tasks(body: Block) -> tuple[tuple[Expr, ...], Block]:
    """Returns the variables of the outermost parallel loops, and what one step of them does."""
    grid: list[Expr] = []
    conditions = []  # under which a point of the grid has work to do
    while len(body) == 1:
        (outer,) = body
        if isinstance(outer, For) and _can_be_grid_axis(outer):
            grid.append(outer.variable)
            conditions.append(outer.variable < outer.extent)
        elif isinstance(outer, If) and not outer.otherwise and not outer.condition.sources:
            conditions.append(outer.condition)
        else:
            break
        body = outer.body
    return tuple(grid), (If(scalar.all_of(conditions), body),)


def _can_be_grid_axis(loop: For) -> bool:
    """The host program must be able to count the tasks from sizes alone."""
    return loop.kind == "parallel" and not loop.extent.sources and loop.variable.extent != loops.UNBOUNDED
