"""Lowers a scheduled kernel or a routine to functions: nests of plain loops that the threads can share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.codegen.gpu.nests import GpuNests
from tilewright.codegen.gpu.pipeline import gpu_function
from tilewright.codegen.gpu.routines import over_threads
from tilewright.codegen.loops.checks import checked
from tilewright.codegen.loops.function import Function, Signature
from tilewright.codegen.loops.nests import Nests
from tilewright.codegen.loops.pipeline import cpu_function
from tilewright.codegen.loops.tuples import in_words, split_tuples
from tilewright.codegen.weights import Packing
from tilewright.ir import loops
from tilewright.ir.definitions import Routine
from tilewright.ir.guards import guarded
from tilewright.ir.instrument import run_pass
from tilewright.ir.loops import Block, Buffer
from tilewright.schedule.schedule import Schedule
from tilewright.target import Target


@dataclass(frozen=True)
class KernelInterface:
    """Functions to call in turn, on the operands and results of a node and on some memory of their own."""

    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    temporaries: tuple[Buffer, ...]
    packings: tuple[Packing, ...]
    signatures: tuple[Signature, ...]
    base_copy: int | None  # the function that copies a scatter's base, which a scatter in place does without


@dataclass(eq=False)
class Lowered:
    """A kernel as loops. The fields are those of its interface, with whole functions."""

    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    temporaries: tuple[Buffer, ...]
    packings: tuple[Packing, ...]
    functions: tuple[Function, ...]
    base_copy: int | None = None

    @property
    def interface(self) -> KernelInterface:
        signatures = tuple(function.signature for function in self.functions)
        return KernelInterface(self.operands, self.results, self.temporaries, self.packings, signatures, self.base_copy)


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
    own = [stage for stage in computed if stage.buffer not in kernel.results and stage.updater is None]
    temporaries = [in_words(nests.storage[stage.buffer].buffer) for stage in own]
    operands, results = (tuple(map(in_words, buffers)) for buffers in (kernel.operands, kernel.results))
    blocks = {stage: split_tuples(run_pass(nests.build_loops, stage)) for stage in computed}
    if debug and not target.gpu:
        checked_blocks, shadows = checked(list(blocks.values()), [*temporaries, *results], results)
        functions = _functions(checked_blocks, target)
        return Lowered(operands, results, (*temporaries, *shadows), tuple(packings), functions)

    def function_of(block: Block) -> Function:
        if isinstance(nests, GpuNests):
            return gpu_function(block, nests.depths, nests.gpu, debug)
        return cpu_function(block, target)

    by_stage = {stage: function_of(block) for stage, block in blocks.items() if block}
    base_copy = next((n for n, stage in enumerate(by_stage) if stage.updater is not None), None)
    return Lowered(operands, results, tuple(temporaries), tuple(packings), tuple(by_stage.values()), base_copy)


def check_schedule(schedule: Schedule, target: Target) -> None:
    """Raises ScheduleError for what shows only in a whole schedule, or only in a GPU's loops."""
    if target.gpu or any(loop.tensorization == "required" for stage in schedule.stages for loop in stage.loops):
        lower_schedule(schedule, target)
    else:
        Nests(schedule, target)


def lower_routine(routine: Routine, target: Target, debug: bool = False) -> Lowered:
    block = loops.map_expressions(routine.body, guarded)
    if target.gpu and routine.suits_gpu:
        functions = (gpu_function(over_threads(block, target.gpu), {}, target.gpu, debug),) if block else ()
        return Lowered(routine.operands, routine.results, (), (), functions)
    blocks, shadows = checked([block], written=routine.results, results=()) if debug else ([block], [])
    return Lowered(routine.operands, routine.results, tuple(shadows), (), _functions(blocks, target))


def _functions(blocks: Sequence[Block], target: Target) -> tuple[Function, ...]:
    return tuple(cpu_function(block, target) for block in blocks if block)
