"""The analytic default schedule for a CPU, written with the same steps that a user has.

A kernel of several stage groups is cut into fusion tiles, which the threads share. A lone group shares out its own
outer loops. Within that, each group is arranged by the rule that is expected to be fastest. Each choice is a knob
whose first option is the analytic one, so the default is a point in the space that the tuner searches.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.ir.cost import arithmetic
from tilewright.ir.definitions import Compute
from tilewright.ir.indexing import typical
from tilewright.ir.kernel import Kernel
from tilewright.ir.ordered import is_ordered
from tilewright.ir.panels import multiplies_bfloat16
from tilewright.ir.ragged import contraction_within_bounds
from tilewright.ir.reductions import epilogues
from tilewright.schedule.cost.stages import stage_cycles, stage_model
from tilewright.schedule.cpu.fusion import fuse_groups
from tilewright.schedule.cpu.rules import apply_best_rule
from tilewright.schedule.cpu.stage_groups import HEAVY_BODY, StageGroup
from tilewright.schedule.cpu.streams import prefetch_keys, stream_groups
from tilewright.schedule.cpu.transposed_matmul import block_elements, is_transposed_a
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.redundancy import repeats_work
from tilewright.schedule.schedule import Schedule, Stage
from tilewright.schedule.streaming import has_few_rows, streamed_reduction
from tilewright.target import Target

MIN_PARALLEL_CYCLES = 4000  # less work does not repay waking the threads
ALWAYS_PARALLEL_CYCLES = 8 * MIN_PARALLEL_CYCLES  # from here on, the tuner is not offered a single thread
MAX_INLINED_READS = 9
SPLIT_K_TASKS_PER_THREAD = 4
VECTORS_PER_TASK = 8  # about what one task of a reduction keeps in registers


def cpu_schedule(kernel: Kernel, target: Target, knobs: Knobs) -> Schedule:
    schedule = _apply_rules(kernel, target, knobs, may_fuse=True)
    if repeats_work(schedule):  # which the choice of fusion tile avoids, in all the cases that it knows of
        return _apply_rules(kernel, target, Knobs(), may_fuse=False)
    return schedule


def _apply_rules(kernel: Kernel, target: Target, knobs: Knobs, *, may_fuse: bool) -> Schedule:
    schedule = Schedule(kernel)
    may_fuse = may_fuse and not any(is_ordered(compute) or multiplies_bfloat16(compute) for _, compute in kernel.stages)
    if _inline_one_stage(schedule, knobs):
        kernel = _current_kernel(schedule)
    threads = _choose_threads(kernel, target, knobs)
    is_streamed = may_fuse and streamed_reduction(kernel) is not None
    has_split_k = threads > 1 and not is_streamed and _split_long_reductions(schedule, threads, target, knobs)
    if has_split_k:
        kernel = _current_kernel(schedule)

    groups = _stage_groups(schedule, kernel, knobs, threads)
    if is_streamed:
        groups = stream_groups(kernel, groups, target, knobs)
    elif may_fuse and len(groups) > 1 and len(kernel.results) <= 1 and not has_split_k:
        fuse_groups(kernel, groups, target, knobs)
    for group in groups:
        apply_best_rule(group, target)
        if is_streamed and has_few_rows(kernel):
            prefetch_keys(group)
    return schedule


def _current_kernel(schedule: Schedule) -> Kernel:
    """Returns the kernel with the stages that the schedule has by now."""
    return replace(schedule.kernel, stages=tuple((stage.buffer, stage.compute) for stage in schedule.stages))


def _inline_one_stage(schedule: Schedule, knobs: Knobs) -> bool:
    """Offers to recompute one light stage where it is read, and returns whether one was inlined.

    By default none is, since the passes have inlined all that plainly pays.
    """
    candidates = [stage.name for stage in schedule.stages if _may_inline(schedule, stage)]
    name = knobs.choice("inline", [None, *candidates])
    if name is None:
        return False
    schedule[name].compute_inline()
    return True


def _may_inline(schedule: Schedule, stage: Stage) -> bool:
    if stage.compute.reducer or stage.buffer in schedule.kernel.results:
        return False
    if is_ordered(stage.compute) or stage.updater is not None:
        return False
    readers = [consumer.compute for consumer in schedule.consumers(stage)]
    reads = sum(load.value == stage.buffer for reader in readers for load in reader.loads)
    is_cheap = arithmetic(stage.compute.body) <= HEAVY_BODY and reads <= MAX_INLINED_READS
    return is_cheap and not any(contraction_within_bounds(reader) for reader in readers)


def _choose_threads(kernel: Kernel, target: Target, knobs: Knobs) -> int:
    cycles = sum(stage_cycles(compute, target) for _, compute in kernel.stages)
    is_dynamic = any(not isinstance(size, int) for _, compute in kernel.stages for size in compute.shape)
    is_parallel = cycles >= MIN_PARALLEL_CYCLES or is_dynamic
    if target.threads > 1 and cycles < ALWAYS_PARALLEL_CYCLES:
        is_parallel = knobs.choice("parallel", (is_parallel, not is_parallel))
    return target.threads if is_parallel else 1


def _split_long_reductions(schedule: Schedule, threads: int, target: Target, knobs: Knobs) -> bool:
    """Applies split-K to each long reduction that has too few results to share out. Returns whether any was split."""
    has_split = False
    for stage in list(schedule.stages):
        axis = next((axis for axis in stage.reduce_axes if axis.extent != 1), None)
        if axis is None or axis.is_ordered or not isinstance(axis.extent, int):
            continue
        options = _split_k_options(stage.compute, axis.extent, threads, target)
        if not options:
            continue
        count = knobs.choice(f"{stage.name}.parts", options)  # "parts" is the number of partial results
        if count > 1:
            parts, _ = stage.split(axis, axis.extent // count)
            stage.rfactor(parts)
            has_split = True
    return has_split


def _split_k_options(compute: Compute, length: int, threads: int, target: Target) -> list[int]:
    """Returns the numbers of parts that a reduction axis could be cut into, the default first, or none at all."""
    if not all(isinstance(size, int) for size in compute.shape):
        return []
    tasks = math.prod(map(typical, compute.shape)) / _results_per_task(compute, target)
    enough_tasks = SPLIT_K_TASKS_PER_THREAD * threads
    most = int(min(length, enough_tasks, stage_cycles(compute, target) // MIN_PARALLEL_CYCLES))
    # Parts of equal length need no guard on their reads.
    counts = [n for n in range(most, 1, -1) if length % n == 0]
    if not counts or tasks >= enough_tasks:
        return []
    default = counts[0] if tasks < threads else 1
    return [default, 1, *counts]


def _results_per_task(compute: Compute, target: Target) -> int:
    contraction = contraction_within_bounds(compute)
    if contraction is not None and is_transposed_a(compute, contraction):
        return block_elements(compute, target)
    if not stage_model(compute, target).has_spatial_vectors:
        return 1
    return VECTORS_PER_TASK * target.lanes(compute.dtype.lane_bytes)


def _stage_groups(schedule: Schedule, kernel: Kernel, knobs: Knobs, threads: int) -> list[StageGroup]:
    """Pairs each epilogue with its reduction, and leaves every other stage in a group of its own."""
    reduction_of = epilogues(kernel)
    groups = []
    for buffer, _ in kernel.stages:
        if buffer not in reduction_of.values():
            anchor = reduction_of.get(buffer, buffer)
            groups.append(StageGroup.whole(schedule[buffer.name], schedule[anchor.name], knobs, threads))
    return groups
