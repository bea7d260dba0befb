"""Nests for a GPU: stages lie in shared memory or in registers, and the threads of a block may share a reduction."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.codegen.gpu.accumulators import ThreadAccumulators
from tilewright.codegen.gpu.limits import check_bindings, check_private
from tilewright.codegen.gpu.tensor_cores import tensorize_warp
from tilewright.codegen.loops.nests import Nests
from tilewright.codegen.loops.tensorize import Tensorized
from tilewright.errors import ScheduleError
from tilewright.ir.expr import ZERO, Expr
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Allocate, Block, Buffer
from tilewright.ir.reducer import Reducer
from tilewright.schedule.gpu.shared_memory import padded_shape
from tilewright.schedule.nest import Nest
from tilewright.schedule.schedule import Axis, Level, Schedule, Stage
from tilewright.target import Target


class GpuNests(Nests):
    def __init__(self, schedule: Schedule, target: Target, debug: bool = False) -> None:
        assert target.gpu is not None
        self.gpu = target.gpu
        super().__init__(schedule, target, debug)
        check_bindings(schedule, self._bounds, self.gpu)
        self.depths = {
            self.storage[stage.buffer].buffer: stage.depth
            for stage in schedule.stages
            if stage.depth > 1 and stage.compute_level and self._is_loop(stage.compute_level)
        }

    def _is_loop(self, level: Level) -> bool:
        """Whether a level becomes a loop, which one of a single step does not."""
        return self._variable(level) is not ZERO

    def _memory_of(self, stage: Stage, buffer: Buffer) -> Buffer:
        around = self._bounds.loops_around(stage)
        if any(level.axis.kind == "thread" and level.stage is not stage and self._is_loop(level) for level in around):
            return self._registers(buffer)
        return buffer._replace(shape=padded_shape(_fixed_shape(buffer), buffer.dtype), scope="shared")

    def _registers(self, buffer: Buffer) -> Buffer:
        buffer = buffer._replace(shape=_fixed_shape(buffer), scope="stack")
        check_private(buffer)
        return buffer

    def _spare_memory(self, buffer: Buffer) -> Buffer:
        return self._registers(buffer)

    def _prefetches(self, nest: Nest, value: Expr) -> Callable[[Axis], Block]:
        return lambda _: ()

    def _lanes(self, sums: Buffer) -> int:
        return max(typical(sums.shape[-1]), 1)

    def _tensorize(self, nest: Nest, cell: Expr, term: Expr) -> Tensorized:
        return tensorize_warp(nest, cell, term, self.gpu.intrinsics)

    def _reduction(self, nest: Nest, target: Expr, value: Expr, reducer: Reducer) -> Block:
        """Lowers a reduction. If threads begin at or inside its first reduction loop, each has accumulators."""
        loops = nest.stage.loops
        first_reduction = next((n for n, loop in enumerate(loops) if loop.is_reduction), len(loops))
        if not any(loop.kind == "thread" for loop in loops[first_reduction:]):
            return super()._reduction(nest, target, value, reducer)
        start = next(n for n, loop in enumerate(loops) if loop.is_reduction or loop.kind == "thread")
        outer, inner = loops[:start], loops[start:]
        accumulators = ThreadAccumulators(nest, start, self._registers, reducer, target.dtype)
        update, remaining = self._update(nest, inner, accumulators.cell, value, reducer)
        summed = self._summed(nest, remaining, accumulators.cleared(), self._loops(nest, remaining, outer, (update,)))
        body = summed + accumulators.combined(target, self.gpu.warp)
        return self._loops(nest, outer, (), (Allocate(accumulators.cell.value, body),))


def _fixed_shape(buffer: Buffer) -> tuple[int, ...]:
    if not all(isinstance(size, int) for size in buffer.shape):
        raise ScheduleError(
            f"{buffer} has the dynamic shape {list(buffer.shape)}, and the memory of a block or a thread must be of "
            "fixed size: split the dynamic axes, and compute it inside their outer loops"
        )
    return tuple(max(typical(size), 1) for size in buffer.shape)
