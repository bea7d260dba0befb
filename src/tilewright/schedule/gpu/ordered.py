"""The rules for a scan and for a scatter's updates. A thread takes all the ordered steps of one position.

Where a scatter has too few free positions to fill the GPU, its scattered axis is dealt out too. Each thread then reads
all the indices, and applies the updates that are its own.
"""

from __future__ import annotations

import math

from tilewright.ir.indexing import typical
from tilewright.ir.ordered import is_ordered, ordered_shape
from tilewright.schedule.gpu.elementwise import BLOCK_THREADS
from tilewright.schedule.gpu.spreading import READS_IN_FLIGHT, WARP_THREADS
from tilewright.schedule.gpu.stage_groups import BUSY_THREADS, GpuStageGroup
from tilewright.schedule.schedule import Axis

MIN_OWNED_UPDATES = 4  # for each owner, on average
MAX_OWNERS = 4096


def is_scan_or_scatter(group: GpuStageGroup) -> bool:
    return is_ordered(group.anchor.compute)


def schedule_ordered(group: GpuStageGroup) -> None:
    stage = group.consumer
    ordered = [loop for loop in stage.loops if loop.is_ordered]
    scattered = [loop for loop in stage.loops if loop.is_scattered]
    free = [loop for loop in stage.loops if loop not in ordered + scattered]
    stage.reorder(*free, *ordered, *scattered)
    positions = math.prod(typical(loop.extent) for loop in free)
    blocks: list[Axis] = []
    threads: list[Axis] = []
    if free:
        flattened = stage.fuse(*free) if len(free) > 1 else free[0]
        is_one = all(loop.extent == 1 for loop in free)
        count = 1 if is_one else group.knobs.block_threads(stage, min(positions, BLOCK_THREADS))
        block, thread = stage.split(flattened, count)
        blocks, threads = [block], [thread]

    owners = _choose_owners(group, positions) if scattered and ordered else 1
    if owners > 1:
        scattered[0], owner = stage.split(scattered[0], owners)
        if all(loop.extent == 1 for loop in threads):
            owner, thread = stage.split(owner, min(WARP_THREADS, group.gpu.max_threads))
            threads.append(thread)
        blocks.append(owner)
    if ordered and not scattered:
        ordered[-1:] = stage.split(ordered[-1], READS_IN_FLIGHT)
        stage.unroll(ordered[-1])
    stage.reorder(*blocks, *threads, *ordered, *scattered)
    for loop in blocks:
        stage.bind(loop, "block")
    for loop in threads:
        stage.bind(loop, "thread")


def _choose_owners(group: GpuStageGroup, positions: int) -> int:
    """Chooses how many ways to deal out the first scattered axis."""
    stage = group.consumer
    updates = math.prod(map(typical, ordered_shape(stage.compute)))
    to_fill_gpu = BUSY_THREADS * group.gpu.multiprocessors // max(positions, 1)
    most = max(min(to_fill_gpu, updates // MIN_OWNED_UPDATES, MAX_OWNERS), 1)
    owners = 1 << most.bit_length() - 1  # a power of two, so that the test of each index is a mask
    return group.knobs.choice(stage, "owners", [owners, 1, max(owners // 4, 1)])
