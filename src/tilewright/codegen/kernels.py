"""Lowers a scheduled kernel, a routine or a scatter to functions: nests of plain loops that the threads can share."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.codegen.gpu.blocks import for_one_block
from tilewright.codegen.gpu.nests import GpuNests
from tilewright.codegen.loops.checks import checked
from tilewright.codegen.loops.code_size import is_affordable, rolled
from tilewright.codegen.loops.guards import guarded
from tilewright.codegen.loops.math_functions import with_plain_arithmetic
from tilewright.codegen.loops.nests import Nests
from tilewright.codegen.loops.specialize import specialize
from tilewright.codegen.loops.unroll import unroll
from tilewright.codegen.loops.unswitch import unswitch
from tilewright.codegen.weights import Packing
from tilewright.ir import loops, scalar
from tilewright.ir.definitions import Routine, Scatter, axes_of
from tilewright.ir.expr import Expr, Size, index, loads, symbols_in, walk
from tilewright.ir.loops import Allocate, Block, Buffer, For, If, Prefetch, Store
from tilewright.runtime.memory import ALIGNMENT
from tilewright.schedule.schedule import Schedule
from tilewright.target import Target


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
        used = (e.value for e in walk(*map(index, loops.expressions(self.outline))) if e.op == "dot")
        return list(dict.fromkeys(intrinsic.feature for intrinsic in used if intrinsic.feature))

    @property
    def tasks(self) -> Size:
        return scalar.product(i.extent for i in self.grid)

    @functools.cached_property
    def scratch(self) -> tuple[dict[Buffer, Expr], Expr]:
        """Where each buffer starts in a thread's scratch memory, and the size of all that, in bytes."""
        starts, end = {}, index(0)
        for statement in loops.statements(self.outline):
            if (
                isinstance(statement, Allocate)
                and statement.buffer.scope == "thread"
                and statement.buffer not in starts
            ):
                starts[statement.buffer] = end
                end += scalar.ceildiv(statement.buffer.size * statement.buffer.dtype.bytes, ALIGNMENT) * ALIGNMENT
        return starts, end


@dataclass(eq=False)
class GpuFunction(Function):
    """Each point of the grid is a block of `threads`."""

    threads: int
    shared: Mapping[Buffer, int]  # where each buffer starts in the block's shared memory
    shared_bytes: int


@dataclass(eq=False)
class Lowered:
    """Functions to call in turn, on the operands and results of a node and on some memory of their own."""

    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    temporaries: tuple[Buffer, ...]
    packings: tuple[Packing, ...]
    functions: tuple[Function, ...]


def lower_schedule(schedule: Schedule, target: Target, debug: bool = False) -> Lowered:
    nests, kernel = (GpuNests if target.gpu else Nests)(schedule, target, debug), schedule.kernel
    top = [stage for stage in schedule.stages if stage.compute_level is None]
    packings = []
    for stage in (stage for stage in top if stage.is_packing):
        storage = nests.storage[stage.buffer]
        storage.buffer = storage.buffer._replace(scope="constant")
        packings.append(Packing.of(stage, storage.buffer))
    computed = [stage for stage in top if not stage.is_packing]
    temporaries = [nests.storage[stage.buffer].buffer for stage in computed if stage.buffer not in kernel.results]
    blocks = [nests.produce(stage) for stage in computed]
    functions: tuple[Function, ...]
    if isinstance(nests, GpuNests):
        functions = tuple(_gpu_function(block, nests, debug) for block in blocks if block)
    else:
        if debug:
            blocks, shadows = checked(blocks, [*temporaries, *kernel.results], kernel.results)
            temporaries += shadows
        functions = _functions(blocks, target)
    return Lowered(kernel.operands, kernel.results, tuple(temporaries), tuple(packings), functions)


def check_schedule(schedule: Schedule, target: Target) -> None:
    """Raises ScheduleError for what shows only in a whole schedule, or only in a GPU's loops."""
    if target.gpu or any(loop.tensorization == "required" for stage in schedule.stages for loop in stage.loops):
        lower_schedule(schedule, target)
    else:
        Nests(schedule, target)


def lower_routine(routine: Routine, target: Target, debug: bool = False, updates: bool = False) -> Lowered:
    """With `updates`, the results hold values from the start."""
    blocks, shadows = [loops.map_expressions(routine.body, guarded)], list[Buffer]()
    if debug:
        fresh = () if updates else routine.results
        blocks, shadows = checked(blocks, fresh, ())
    return Lowered(routine.operands, routine.results, tuple(shadows), (), _functions(blocks, target))


def scatter_routine(scatter: Scatter) -> Routine:
    """Applies the updates to a result that starts as a copy of the first operand."""
    result = scatter.operands[0]._replace(name="y0", scope="global")
    body: Block = (If(scatter.condition, (Store(result.at(*scatter.indices), scatter.value, scatter.reducer),)),)
    return Routine(scatter.operands, (result,), loops.over(axes_of(scatter.domain), body))


def _functions(blocks: Sequence[Block], target: Target) -> tuple[Function, ...]:
    return tuple(_function(block, target) for block in blocks if block)


def _function(outline: Block, target: Target) -> Function:
    function = _written_out(outline, target)
    while (outline := rolled(outline, target)) != function.outline and not is_affordable(function.body):
        function = _written_out(outline, target)
    return function


def _written_out(outline: Block, target: Target) -> Function:
    grid, body = _as_tasks(specialize(unswitch(outline)))
    return Function(outline, grid, unroll(with_plain_arithmetic(body), target))


def _gpu_function(outline: Block, nests: GpuNests, debug: bool) -> GpuFunction:
    grid, body = _as_tasks(outline)
    return GpuFunction(outline, grid, *for_one_block(body, nests.depths, nests.gpu, debug))


def _as_tasks(body: Block) -> tuple[tuple[Expr, ...], Block]:
    """The variables of the outermost parallel loops, and what one step of them does."""
    grid: list[Expr] = []
    entered = []
    while len(body) == 1:
        (outer,) = body
        if (
            isinstance(outer, For)
            and outer.kind == "parallel"
            and not outer.extent.sources
            and outer.variable.extent != loops.UNBOUNDED
        ):
            grid.append(outer.variable)
            entered.append(outer.variable < outer.extent)
        elif isinstance(outer, If) and not outer.otherwise and not outer.condition.sources:
            entered.append(outer.condition)
        else:
            break
        body = outer.body
    return tuple(grid), (If(scalar.all_of(entered), body),)
