"""Lowers a scheduled kernel, a routine or a scatter to functions: nests of plain loops that the threads can share."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir import loops, scalar
from tilewright.ir.definitions import Routine, Scatter, axes_of
from tilewright.ir.expr import FAILURE, Expr, Size, index, loads, symbols_in
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Allocate, Block, Buffer, For, Prefetch, Store, When
from tilewright.lower.checks import checked
from tilewright.lower.functions import with_plain_arithmetic
from tilewright.lower.growth import is_affordable, rolled
from tilewright.lower.guards import guarded
from tilewright.lower.nests import Nests
from tilewright.lower.specialize import specialize
from tilewright.lower.unroll import unroll
from tilewright.lower.weights import Packing
from tilewright.runtime.memory import ALIGNMENT
from tilewright.schedule.schedule import Schedule, Stage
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
class Lowered:
    """Functions to call in turn, on the operands and results of a node and on some memory of their own."""

    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    temporaries: tuple[Buffer, ...]
    packings: tuple[Packing, ...]
    functions: tuple[Function, ...]


def lower_schedule(schedule: Schedule, target: Target, debug: bool = False) -> Lowered:
    nests, kernel = Nests(schedule, target, debug), schedule.kernel
    top = [stage for stage in schedule.stages if stage.compute_level is None]
    packings = []
    for stage in filter(_is_packing, top):
        storage = nests.storage[stage.buffer]
        storage.buffer = storage.buffer._replace(scope="constant")
        packings.append(Packing.of(stage, storage.buffer))
    computed = [stage for stage in top if not _is_packing(stage)]
    temporaries = [nests.storage[stage.buffer].buffer for stage in computed if stage.buffer not in kernel.results]
    blocks = [nests.produce(stage) for stage in computed]
    if debug:
        blocks, shadows = checked(blocks, [*temporaries, *kernel.results], kernel.results)
        temporaries += shadows
    return Lowered(kernel.operands, kernel.results, tuple(temporaries), tuple(packings), _functions(blocks, target))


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
    body: Block = (When(scatter.condition, (Store(result.at(*scatter.indices), scatter.value, scatter.combiner),)),)
    return Routine(scatter.operands, (result,), loops.over(axes_of(scatter.domain), body))


def _is_packing(stage: Stage) -> bool:
    """Whether a stage only rearranges weights, which is done once, at compile time."""
    compute = stage.compute
    if compute.body.op != "load" or compute.combiner or stage.buffer in stage.schedule.kernel.results:
        return False
    if FAILURE in compute.body.sources or symbols_in([*compute.shape, compute.body]):
        return False
    is_stored = all(source.scope == "constant" for source in compute.operands)
    return is_stored and typical(stage.buffer.size) <= sum(typical(source.size) for source in compute.operands)


def _functions(blocks: Sequence[Block], target: Target) -> tuple[Function, ...]:
    return tuple(_function(block, target) for block in blocks if block)


def _function(outline: Block, target: Target) -> Function:
    function = _written_out(outline, target)
    while (outline := rolled(outline, target)) != function.outline and not is_affordable(function.body):
        function = _written_out(outline, target)
    return function


def _written_out(outline: Block, target: Target) -> Function:
    body = specialize(outline)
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
        elif isinstance(outer, When) and not outer.otherwise and not outer.condition.sources:
            entered.append(outer.condition)
        else:
            break
        body = outer.body
    body = with_plain_arithmetic((When(scalar.all_of(entered), body),))
    return Function(outline, tuple(grid), unroll(body, target))
