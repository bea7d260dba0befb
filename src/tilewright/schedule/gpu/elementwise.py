"""The rule by which each thread computes one result, or one vector of results, from start to finish."""

from __future__ import annotations

from tilewright.ir.definitions import Compute
from tilewright.ir.indexing import typical
from tilewright.schedule.gpu.spreading import VECTOR_BYTES, mark, pack_weights, reduction_extent, vector_width
from tilewright.schedule.gpu.stage_groups import BUSY_THREADS, GpuStageGroup
from tilewright.schedule.schedule import Axis

BLOCK_THREADS = 128
MIN_VECTOR_THREADS = BUSY_THREADS // 4  # for each multiprocessor; vectors that leave fewer are not used
SHORT_REDUCTION = 32  # terms, which one thread takes in an unrolled loop


def is_elementwise(group: GpuStageGroup) -> bool:
    return not group.anchor.compute.reducer


def schedule_per_thread(group: GpuStageGroup) -> None:
    """Flattens the results and deals them out to threads. If they come from a reduction, each thread runs its own."""
    consumer, anchor = group.consumer, group.anchor
    if not consumer.axes:
        return
    results = typical(consumer.buffer.size)
    width = _choose_width(group, results)
    if anchor.compute.reducer:
        pack_weights(anchor)

    loops = list(consumer.axes)
    vector: list[Axis] = []
    if width > 1:
        loops[-1], lanes = consumer.split(loops[-1], width)
        vector = [lanes]
    flattened = consumer.fuse(*loops) if len(loops) > 1 else loops[0]
    thread_count = group.knobs.block_threads(consumer, min(results // width, BLOCK_THREADS))
    blocks, threads = consumer.split(flattened, thread_count)
    consumer.reorder(blocks, threads, *consumer.reduce_axes, *vector)
    consumer.bind(blocks, "block")
    mark(consumer, threads=[threads], vector=vector)

    if anchor is not consumer:
        anchor.compute_at(consumer, threads)
        anchor.reorder(*anchor.axes[:-1], *anchor.reduce_axes, anchor.axes[-1])
        if vector:
            anchor.vectorize(anchor.axes[-1])
    if _is_short(anchor.compute):
        mark(anchor, unrolled=anchor.reduce_axes)


def _choose_width(group: GpuStageGroup, results: int) -> int:
    compute = group.anchor.compute
    widest = vector_width(compute, compute.axes[-1], VECTOR_BYTES)
    fills_gpu = results >= widest * MIN_VECTOR_THREADS * group.gpu.multiprocessors
    return group.knobs.choice(group.consumer, "vector", [widest if fills_gpu else 1, widest, 1])


def _is_short(reduction: Compute) -> bool:
    is_static = all(isinstance(size, int) and size > 0 for size in reduction.reduce_shape)
    return is_static and reduction_extent(reduction) <= SHORT_REDUCTION
