"""Refuses the bindings and pipelines that a GPU cannot honour."""

from __future__ import annotations

import math

from tilewright.errors import ScheduleError
from tilewright.ir.expr import index
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Buffer
from tilewright.schedule.bounds import Bounds
from tilewright.schedule.schedule import Schedule, Stage
from tilewright.target import Gpu

MAX_PRIVATE_BYTES = 16 << 10


def check_private(buffer: Buffer) -> None:
    if (size := typical(buffer.size) * buffer.dtype.bytes) > MAX_PRIVATE_BYTES:
        raise ScheduleError(
            f"{buffer} takes {size:,} bytes in each thread, and the limit is {MAX_PRIVATE_BYTES:,}: compute it at "
            "an inner loop, or with smaller tiles"
        )


def check_bindings(schedule: Schedule, bounds: Bounds, gpu: Gpu) -> None:
    for stage, nest in bounds.nests.items():
        threads = [loop for loop in stage.loops if loop.kind == "thread"]
        around = [level for level in bounds.loops_around(stage) if level.stage is not stage]
        outer_threads = [level for level in around if level.axis.kind == "thread"]
        if outer_threads and (threads or stage.depth > 1):
            raise ScheduleError(
                f"{stage} is computed by each thread of {outer_threads} alone, so it cannot be bound to threads or "
                f"pipelined: compute it at one of {around[: around.index(outer_threads[0])]}, or at the root"
            )
        sizes = [nest.bounds[loop] for loop in threads]
        if not all(isinstance(n, int) for n in sizes) or math.prod(index(n).hi for n in sizes) > gpu.max_threads:
            raise ScheduleError(
                f"{threads} have up to {sizes} steps, and a block of {gpu.name} has at most {gpu.max_threads} "
                "threads: split them, and bind the inner parts"
            )
        if stage.depth > 1:
            _check_pipeline(stage, schedule, bounds)


def _check_pipeline(stage: Stage, schedule: Schedule, bounds: Bounds) -> None:
    level = stage.compute_level
    if level is None or level.axis.kind == "parallel" or stage.store_level not in (None, level):
        raise ScheduleError(f"{stage} must be computed and stored at a serial loop to be pipelined, not at {level}")
    if stage.compute.reducer or not all(isinstance(size, int) for size in bounds.nests[stage].bounds.values()):
        raise ScheduleError(f"{stage} is a reduction or has open sizes, so it cannot be pipelined")
    if inside := [source for source in schedule.producers(stage) if level in bounds.loops_around(source)]:
        raise ScheduleError(f"{stage} cannot run ahead of {inside}, which it reads: inline those, or move them out")
