"""Estimates the time of a reduction's loops from their strides and their reuse.

The model counts what a nest does, such as its loads and its misses in each cache, and gives each count a price.
`benchmarks/cost_model.py` fits the prices to the measured times of seeded random operators.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.ir.integers import ceil_div
from tilewright.schedule.cost.core_counts import CoreCounts, core_counts
from tilewright.schedule.cost.iteration_spaces import IterationSpace, Tiling
from tilewright.schedule.cost.memory_counts import MemoryCounts, memory_counts

OVERLAP = 3  # of the core's time and the memory's: 1 would add them, and infinity take the longer
LAST_TASK_SHARE = 0.1  # of a task, for which the other threads wait on the last

Cycles = Any  # a number, or an array of them for many cases at once

# In cycles, as fitted on Zen 3, and used for every processor.
CORE_PRICES = CoreCounts(
    busiest_unit=1,
    instructions=0.0072,
    loads=0.14,
    split_loads=0.34,
    masked_loads=0.075,
    guarded_loads=0.28,
    varying_guards=0.3,
    shuffled_loads=1.9,
    gathered_lanes=1,
    spills=0.27,
    crowded_instructions=0.018,
    steps=0.29,
    loop_entries=2.4,
    tiles=0.38,
    stores=1.1,
    masked_stores=6.5,
    scattered_lanes=2.4,
    horizontal_reductions=3,
    cold_lines=21,
    copied_vectors=11,
    copied_runs=17,
    transposed_vectors=8,
)
MEMORY_PRICES = MemoryCounts(
    l1_lines=2.2,
    l1_runs=0.77,
    l2_lines=1.2,
    l2_runs=2.2,
    l2_interleaved_runs=1.3,
    l2_bursts=0.55,
    memory_lines=5.5,
    memory_runs=20,
)


class Counts(NamedTuple):
    core: CoreCounts
    memory: MemoryCounts
    busiest_share: float  # of all the work, which the thread that finishes last does

    def cycles(self) -> float:
        cycles: float = overlapped(priced(self.core, CORE_PRICES), priced(self.memory, MEMORY_PRICES))
        return cycles * self.busiest_share


def overlapped(core_cycles: Cycles, memory_cycles: Cycles) -> Cycles:
    """The core and the memory work at once, but neither hides the other completely."""
    return (core_cycles**OVERLAP + memory_cycles**OVERLAP) ** (1 / OVERLAP)


def priced(counts: Sequence[float], prices: Sequence[float]) -> float:
    total: float = sum(map(operator.mul, counts, prices))
    return total


def counts_of(space: IterationSpace, tiling: Tiling) -> Counts:
    return Counts(core_counts(space, tiling), memory_counts(space, tiling), _busiest_share(space, tiling))


def _busiest_share(space: IterationSpace, tiling: Tiling) -> float:
    if space.threads == 1:
        return 1.0
    sizes = space.sizes[: space.rank]
    tasks = math.prod(map(ceil_div, sizes, tiling.block))
    task_share = math.prod(map(min, sizes, tiling.block)) / math.prod(sizes)
    rounds = ceil_div(tasks, space.threads)
    return min(max(rounds * task_share - (tasks * task_share - 1), 1 / space.threads) + LAST_TASK_SHARE * task_share, 1)
