"""Lowers a scheduled kernel, a routine or a scatter to functions: nests of plain loops that the threads can share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.codegen.gpu.nests import GpuNests
from tilewright.codegen.gpu.pipeline import gpu_function
from tilewright.codegen.loops.checks import checked
from tilewright.codegen.loops.function import Function
from tilewright.codegen.loops.guards import guarded
from tilewright.codegen.loops.nests import Nests
from tilewright.codegen.loops.pipeline import cpu_function
from tilewright.codegen.weights import Packing
from tilewright.ir import loops
from tilewright.ir.definitions import Routine, Scatter, axes_of
from tilewright.ir.instrument import run_pass
from tilewright.ir.loops import Block, Buffer, If, Store
from tilewright.schedule.schedule import Schedule
from tilewright.target import Target


@dataclass(eq=False)
class Lowered:
    """Functions to call in turn, on the operands and results of a node and on some memory of their own."""

    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    temporaries: tuple[Buffer, ...]
    packings: tuple[Packing, ...]
    functions: tuple[Function, ...]


def lower_schedule(schedule: Schedule, target: Target, debug: bool = False) -> Lowered:
    kernel = schedule.kernel
    nests = GpuNests(schedule, target, debug) if target.gpu else Nests(schedule, target, debug)
    at_root = [stage for stage in schedule.stages if stage.compute_level is None]
    packings = []
    for stage in at_root:
        if stage.is_packing:  # it is computed at compile time, and so is one more weight
            storage = nests.storage[stage.buffer]
            storage.buffer = storage.buffer._replace(scope="constant")
            packings.append(Packing.of(stage, storage.buffer))
    computed = [stage for stage in at_root if not stage.is_packing]
    temporaries = [nests.storage[stage.buffer].buffer for stage in computed if stage.buffer not in kernel.results]
    blocks = [run_pass(nests.build_loops, stage) for stage in computed]
    functions: tuple[Function, ...]
    if isinstance(nests, GpuNests):
        functions = tuple(gpu_function(block, nests.depths, nests.gpu, debug) for block in blocks if block)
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
    """Lowers a routine. With `updates`, its results hold values from the start, as a scatter's do."""
    blocks = [loops.map_expressions(routine.body, guarded)]
    shadows: list[Buffer] = []
    if debug:
        blocks, shadows = checked(blocks, written=() if updates else routine.results, results=())
    return Lowered(routine.operands, routine.results, tuple(shadows), (), _functions(blocks, target))


def scatter_routine(scatter: Scatter) -> Routine:
    """Returns a routine that applies the updates to a result that starts as a copy of the first operand."""
    result = scatter.operands[0]._replace(name="y0", scope="global")
    body: Block = (If(scatter.condition, (Store(result.at(*scatter.indices), scatter.value, scatter.reducer),)),)
    return Routine(scatter.operands, (result,), loops.over(axes_of(scatter.domain), body))


def _functions(blocks: Sequence[Block], target: Target) -> tuple[Function, ...]:
    return tuple(cpu_function(block, target) for block in blocks if block)
