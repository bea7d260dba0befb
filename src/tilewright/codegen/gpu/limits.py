"""Refuses the buffers, bindings and pipelines that a GPU cannot honour."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.errors import ScheduleError
from tilewright.ir.expr import index
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Buffer
from tilewright.schedule.bounds import Bounds
from tilewright.schedule.schedule import Axis, Schedule, Stage
from tilewright.target import Gpu

MAX_PRIVATE_BYTES = 16 << 10  # of one buffer in one thread


def check_private(buffer: Buffer) -> None:
    size = typical(buffer.size) * buffer.dtype.bytes
    if size > MAX_PRIVATE_BYTES:
        raise ScheduleError(
            f"{buffer} takes {size:,} bytes in each thread, and the limit is {MAX_PRIVATE_BYTES:,}: compute it at "
            "an inner loop, or with smaller tiles"
        )


def check_shared(buffers: Sequence[Buffer], shared_bytes: int, gpu: Gpu) -> None:
    if shared_bytes > gpu.shared_bytes:
        raise ScheduleError(
            f"{buffers} take {shared_bytes:,} bytes of shared memory, and a block of {gpu.name} has "
            f"{gpu.shared_bytes:,}: compute them at an inner loop, or with smaller tiles"
        )


def check_bindings(schedule: Schedule, bounds: Bounds, gpu: Gpu) -> None:
    for stage in bounds.nests:
        if stage.depth > 1 or _thread_loops(stage):
            _check_outside_threads(stage, bounds)
        _check_thread_count(stage, bounds, gpu)
        if stage.depth > 1:
            _check_pipeline(stage, schedule, bounds)


def _thread_loops(stage: Stage) -> list[Axis]:
    return [loop for loop in stage.loops if loop.kind == "thread"]


def _check_outside_threads(stage: Stage, bounds: Bounds) -> None:
    around = [level for level in bounds.loops_around(stage) if level.stage is not stage]
    outer_threads = [level for level in around if level.axis.kind == "thread"]
    if outer_threads:
        allowed = around[: around.index(outer_threads[0])]
        raise ScheduleError(
            f"{stage} is computed by each thread of {outer_threads} alone, so it cannot be bound to threads or "
            f"pipelined: compute it at one of {allowed}, or at the root"
        )


def _check_thread_count(stage: Stage, bounds: Bounds, gpu: Gpu) -> None:
    threads = _thread_loops(stage)
    sizes = [bounds.nests[stage].bounds[loop] for loop in threads]
    is_static = all(isinstance(size, int) for size in sizes)
    if not is_static or math.prod(index(size).hi for size in sizes) > gpu.max_threads:
        raise ScheduleError(
            f"{threads} have up to {sizes} steps, and a block of {gpu.name} has at most {gpu.max_threads} "
            "threads: split them, and bind the inner parts"
        )


def _check_pipeline(stage: Stage, schedule: Schedule, bounds: Bounds) -> None:
    level = stage.compute_level
    if level is None or level.axis.kind == "parallel" or stage.store_level not in (None, level):
        raise ScheduleError(f"{stage} must be computed and stored at a serial loop to be pipelined, not at {level}")
    if stage.compute.reducer or not all(isinstance(size, int) for size in bounds.nests[stage].bounds.values()):
        raise ScheduleError(f"{stage} is a reduction or has dynamic sizes, so it cannot be pipelined")
    inside = [source for source in schedule.producers(stage) if level in bounds.loops_around(source)]
    if inside:
        raise ScheduleError(f"{stage} cannot run ahead of {inside}, which it reads: inline those, or move them out")
