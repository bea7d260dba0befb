"""What the GPU's rules work with: a stage group, and the knobs that they ask for each choice."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tilewright.ir.loops import Buffer
from tilewright.schedule.gpu.spreading import next_power_of_two
from tilewright.schedule.gpu.tiles import MatmulProblem, MatmulTile, choose_tile
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.schedule import Stage
from tilewright.target import Gpu

BLOCK_SIZES = (32, 64, 128, 256, 512)  # in threads
FULL_BLOCK_THREADS = 256  # only the tuner tries more
BUSY_THREADS = 256  # enough to keep one multiprocessor busy
LARGER_BLOCK_BIAS = 0.3  # in powers of two: a size between two others leans to the larger
T = TypeVar("T")


@dataclass(frozen=True)
class GpuKnobs:
    """Asks for the choices of one kernel. Each knob is named after a stage, and its first option is the default."""

    knobs: Knobs
    gpu: Gpu

    def choice(self, stage: Stage, name: str, options: Sequence[T]) -> T:
        return self.knobs.choice(f"{stage}.{name}", options)

    def block_threads(self, stage: Stage, wanted: int) -> int:
        """Chooses the number of threads in a block, by default the nearest to `wanted`."""
        sizes = [size for size in BLOCK_SIZES if size <= self.gpu.max_threads]
        if not sizes:  # take the largest power of two that the device allows
            sizes = [next_power_of_two(self.gpu.max_threads + 1) // 2]
        wanted = min(max(wanted, 1), FULL_BLOCK_THREADS)
        sizes.sort(key=lambda size: abs(math.log2(size / wanted) - LARGER_BLOCK_BIAS))
        return self.choice(stage, "threads", sizes)

    def matmul_tile(self, stage: Stage, problem: MatmulProblem) -> MatmulTile:
        return choose_tile(problem, self.gpu, functools.partial(self.choice, stage))


@dataclass(frozen=True)
class GpuStageGroup:
    """A stage alone, or a reduction with its epilogue. It is one launch, unless its reduction is split."""

    consumer: Stage  # owns the loops over the blocks
    anchor: Stage  # the reduction that `consumer` is the epilogue of, or else `consumer` itself
    knobs: GpuKnobs
    feeders: Sequence[Buffer]  # the kernel's stages that a matmul computes as it copies them to shared memory

    @property
    def gpu(self) -> Gpu:
        return self.knobs.gpu

    def of(self, stage: Stage) -> GpuStageGroup:
        """Returns the group of another stage of the same kernel, alone."""
        return replace(self, consumer=stage, anchor=stage)

    def separate_anchor(self) -> Stage:
        """Returns the reduction as a stage of its own, which a reduction with no epilogue needs `cache_write` for."""
        return self.anchor.cache_write() if self.anchor is self.consumer else self.anchor
