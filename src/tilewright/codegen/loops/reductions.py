"""Says which loops of a reduction accumulate in registers, and what those registers hold."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, index, variable
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Block, Buffer, For, Statement, Store
from tilewright.ir.reducer import CustomReducer, Reducer
from tilewright.schedule.nest import Nest
from tilewright.schedule.schedule import Axis


def first_reduction(loops: Sequence[Axis], start: int = 0) -> int:
    """Returns the position of the first reduction loop from `start` on, or the number of loops if there is none."""
    return next((n for n in range(start, len(loops)) if loops[n].is_reduction), len(loops))


def first_in_registers(loops: Sequence[Axis]) -> int:
    """Returns the position of the outermost reduction loop that has only reduction, unrolled and vector loops in it."""
    start = len(loops)
    while start > 0 and (loops[start - 1].is_reduction or loops[start - 1].kind in ("unrolled", "vector")):
        start -= 1
    return first_reduction(loops, start)


def sequential_steps(nest: Nest, loops: Sequence[Axis]) -> list[Expr]:
    """Returns the variables of the loops whose terms one accumulator takes in turn. Lanes and threads have one each."""
    return [nest.variables[loop] for loop in loops if loop.is_reduction and loop.kind in ("serial", "unrolled")]


class TileAccumulators:
    """The accumulators of the innermost loops of a reduction: one for each step of the spatial loops among them.

    If the reduction itself is vectorised, each of those has a partial result for each lane, and they are combined last.
    """

    def __init__(self, nest: Nest, loops: Sequence[Axis], dtype: DType, allocate: Callable[[Buffer], Buffer]) -> None:
        self.spatial_loops = [loop for loop in loops if not loop.is_reduction]
        self.has_partial_results = loops[-1].is_reduction and loops[-1].kind == "vector"
        axes = [*self.spatial_loops, loops[-1]] if self.has_partial_results else self.spatial_loops
        # Even an empty reduction has one partial result to clear and combine.
        shape = tuple(1 if nest.bounds[loop] == 0 else nest.bounds[loop] for loop in axes)
        has_spare_lanes = loops[-1].kind == "vector" and not self.has_partial_results
        self.buffer = allocate(Buffer(f"{nest.stage.name}_sums", shape, dtype, has_spare_lanes=has_spare_lanes))
        self.accumulator = self.buffer.at(*(nest.variables[loop] for loop in axes))
        self._position = [nest.variables[loop] for loop in self.spatial_loops]

    def clear_partial_results(self, identity: Expr) -> Statement:
        lane = variable("partial", self._partial_count)
        return _vector_loop(lane, Store(self.buffer.at(*self._position, lane), identity))

    def combine_partial_results(self, target: Expr, reducer: Reducer, lanes: int) -> Block:
        """Combines the vectors of partial results, and then merges the lanes of the one that is left into `target`."""
        if isinstance(reducer, CustomReducer):
            return self._combine_by_halves(target, reducer)
        width = min(self._partial_count, lanes)
        lane = variable("partial", width)
        vectors = [self.buffer.at(*self._position, lane + first) for first in range(0, self._partial_count, width)]
        return (_vector_loop(lane, Store(target, functools.reduce(reducer.combine, vectors), reducer)),)

    def _combine_by_halves(self, target: Expr, reducer: Reducer) -> Block:
        """A back end can merge lanes only by a built-in operation, so a formula takes a loop for each halving."""
        halvings = []
        count = self._partial_count
        while count > 1:
            lane = variable("partial", count // 2)
            count -= count // 2
            kept, folded = (self.buffer.at(*self._position, lane + first) for first in (0, count))
            halvings.append(_vector_loop(lane, Store(kept, reducer.combine(kept, folded))))
        return (*halvings, Store(target, self.buffer.at(*self._position, 0), reducer))

    @property
    def _partial_count(self) -> int:
        return max(typical(self.buffer.shape[-1]), 1)


def _vector_loop(lane: Expr, store: Store) -> For:
    return For(lane, index(lane.extent), (store,), "vector")
