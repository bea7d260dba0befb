"""The rule for a reduction that runs along memory, as in softmax: each lane of a few vectors keeps a partial result."""

from __future__ import annotations

from tilewright.ir.indexing import typical
from tilewright.ir.reductions import is_row_reduction
from tilewright.schedule.cpu.stage_groups import StageGroup
from tilewright.target import Target

MIN_STEPS = 4  # along a row, to repay combining several vectors at its end


def reduces_rows(group: StageGroup) -> bool:
    return is_row_reduction(group.anchor.compute)


def schedule_row_reduction(group: StageGroup, target: Target) -> None:
    consumer, anchor = group.consumer, group.anchor
    if anchor.reduce_axes:
        lanes = group.vector_lanes(target)
        _, vector = anchor.split(anchor.reduce_axes[-1], lanes * _vectors_per_step(group, lanes))
        anchor.vectorize(vector)
    if anchor is not consumer:
        if group.loops:
            anchor.compute_at(consumer, group.loops[-1])
        elif consumer.compute_level is not None:  # a scalar has no loop of its own
            anchor.compute_at(consumer.compute_level.stage, consumer.compute_level.axis)
    group.parallelize_outermost(group.loops)


def _vectors_per_step(group: StageGroup, lanes: int) -> int:
    """Chooses how many vectors accumulate independently. Four are enough to hide the latency of an addition."""
    row_vectors = typical(group.anchor.compute.reduce_shape[-1]) // lanes
    default = max((n for n in (2, 4) if row_vectors >= MIN_STEPS * n), default=1)
    return group.choice("vectors", default, *(n for n in (1, 2, 4, 8) if row_vectors >= n))
