"""The rules that schedule one stage group as a launch. The first in `RULES` that applies is the one that is used."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilewright.schedule.gpu import elementwise, matmul, ordered, reductions
from tilewright.schedule.gpu.stage_groups import GpuStageGroup


class GpuRule(NamedTuple):
    applies: Callable[[GpuStageGroup], bool]
    apply: Callable[[GpuStageGroup], None]  # takes schedule steps, and asks the group's knobs for each choice


RULES = (
    GpuRule(ordered.is_scan_or_scatter, ordered.schedule_ordered),
    GpuRule(elementwise.is_elementwise, elementwise.schedule_per_thread),
    GpuRule(matmul.is_tiled_matmul, matmul.schedule_tiled_matmul),
    GpuRule(reductions.is_reduction, reductions.schedule_reduction),
)
