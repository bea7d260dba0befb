"""The accumulators that the threads of a block keep in registers, and how they are combined into results.

Suppose that 128 threads share one sum. Five shuffles combine the 32 accumulators of each warp, and the first thread of
each warp writes its partial result to shared memory. One thread then adds up those four. Where more than a few partial
results remain, they are first halved in parallel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tilewright.ir import scalar
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import ZERO, Expr, index, variable
from tilewright.ir.indexing import flatten, typical, unflatten
from tilewright.ir.integers import ceil_div
from tilewright.ir.loops import Allocate, Block, Buffer, For, If, LoopKind, Store
from tilewright.ir.reducer import CustomReducer, Reducer
from tilewright.ir.rewrite import renaming
from tilewright.schedule.nest import Nest
from tilewright.schedule.schedule import Axis

MAX_SERIAL_PARTIALS = 8  # that one thread combines by itself
MAX_UNROLLED = 256  # accumulators of one thread
MIN_SHUFFLE_BYTES = 4  # a shuffle exchanges whole registers


class ThreadAccumulators:
    """The accumulators for the loops of a nest from position `start` inwards. `cell` is the current one."""

    def __init__(
        self, nest: Nest, start: int, in_registers: Callable[[Buffer], Buffer], reducer: Reducer, dtype: DType
    ) -> None:
        inner = nest.stage.loops[start:]
        self._nest = nest
        self._combine = reducer.combine
        self._is_built_in = not isinstance(reducer, CustomReducer)
        self._identity = reducer.identity(dtype)
        self._outer_loops = nest.stage.loops[:start]
        self._thread_loops = [loop for loop in inner if loop.kind == "thread"]
        self._result_loops = [loop for loop in inner if not loop.is_reduction]
        self._private_loops = [loop for loop in self._result_loops if loop.kind != "thread"]  # over a thread's results
        shape = tuple(nest.bounds[loop] for loop in self._private_loops)
        buffer = in_registers(Buffer(f"{nest.stage}_sums", shape, dtype))
        self.cell = buffer.at(*self._variables(self._private_loops))

    def cleared(self) -> Block:
        return self._for_each_accumulator((Store(self.cell, self._identity),))

    def combined(self, target: Expr, warp: int) -> Block:
        """Returns the statements that combine the threads' accumulators, and store each result to `target`."""
        cooperating = [loop for loop in self._thread_loops if loop.is_reduction]
        rank = flatten(self._variables(cooperating), self._sizes(cooperating))  # among the threads of one result
        lanes = self._shuffle_lanes(warp)
        partials = math.prod(self._sizes(cooperating)) // lanes  # of each result, after the shuffles
        shuffles = self._shuffles(lanes)
        is_first_lane = scalar.eq(rank % lanes, 0)
        if partials == 1:
            store = If(is_first_lane & self._is_in_range(), (Store(target, self.cell),))
            return self._for_each_accumulator((*shuffles, store))

        # In this order, neighbouring threads write neighbouring elements or neighbouring vectors.
        result_threads = [loop for loop in self._thread_loops if not loop.is_reduction]
        order = [*self._private_loops[:-1], *result_threads, *self._private_loops[-1:]]
        results = math.prod(self._sizes(order))
        shared = Buffer(f"{self._nest.stage}_parts", (partials * results,), self.cell.dtype, "shared")
        slot = shared.at(rank // lanes * results + flatten(self._variables(order), self._sizes(order)))
        write = self._for_each_accumulator((*shuffles, If(is_first_lane, (Store(slot, self.cell),))))
        return (Allocate(shared, write + self._combine_partials(shared, partials, order, target)),)

    def _shuffle_lanes(self, warp: int) -> int:
        """Returns how many neighbouring threads can combine their accumulators by shuffles."""
        innermost = self._thread_loops[-1]
        if not innermost.is_reduction or self._thread_count % warp or self.cell.dtype.bytes < MIN_SHUFFLE_BYTES:
            return 1
        if not self._is_built_in:  # its formula may shuffle under a condition, which some threads would skip
            return 1
        return math.gcd(self._size(innermost), warp)

    def _shuffles(self, lanes: int) -> Block:
        """Returns a butterfly, after which each of the lanes holds the combination of them all."""
        stores = []
        distance = lanes // 2
        while distance:
            stores.append(Store(self.cell, self._combine(self.cell, scalar.shuffle(self.cell, distance))))
            distance //= 2
        return tuple(stores)

    def _combine_partials(self, shared: Buffer, partials: int, order: Sequence[Axis], target: Expr) -> Block:
        """`shared` has a row for each of the partials. Along a row, the results follow the loops in `order`."""
        results = math.prod(self._sizes(order))

        def fold(distance: int, n: Expr) -> Block:
            return (Store(shared.at(n), self._combine(shared.at(n), shared.at(n + distance))),)

        halvings: Block = ()
        while partials > MAX_SERIAL_PARTIALS and results < self._thread_count:
            folded = partials // 2
            partials -= folded
            halvings += self._spread(folded * results, functools.partial(fold, partials * results))

        def finish(n: Expr) -> Block:
            total = functools.reduce(self._combine, [shared.at(n + row * results) for row in range(partials)])
            for_result = renaming(self._variables(order), unflatten(n, self._sizes(order)))
            return (If(for_result(self._is_in_range()), (Store(for_result(target), total),)),)

        return halvings + self._spread(results, finish)

    def _is_in_range(self) -> Expr:
        """Whether an accumulator is one of the stage's results, and not beyond the end of a tile that is cut short."""
        nest = self._nest
        conditions = []
        for position, loop in enumerate(self._result_loops):
            entered = [*self._outer_loops, *self._result_loops[:position]]
            conditions += [nest.variables[loop] < nest.extent(loop, entered), nest.guard(loop, entered)]
        return scalar.all_of(conditions)

    def _for_each_accumulator(self, body: Block) -> Block:
        """Runs `body` for every accumulator of every thread, whether it is in range or not."""
        private_kind: LoopKind = "unrolled" if typical(self.cell.value.size) <= MAX_UNROLLED else "serial"
        for loop in reversed(self._thread_loops + self._private_loops):
            i = self._nest.variables[loop]
            if i is not ZERO:
                body = (For(i, index(i.extent), body, "thread" if loop.kind == "thread" else private_kind),)
        return body

    def _spread(self, count: int, action: Callable[[Expr], Block]) -> Block:
        """Runs `action` for each number below `count`, with the numbers dealt out to the threads."""
        threads = min(count, self._thread_count)
        thread = variable("thread", threads)
        turn = variable("turn", ceil_div(count, threads))
        n = turn * threads + thread
        turns = For(turn, index(turn.extent), (If(n < count, action(n)),), "unrolled")
        return (For(thread, index(threads), (turns,), "thread"),)

    @property
    def _thread_count(self) -> int:
        return math.prod(self._sizes(self._thread_loops))

    def _variables(self, loops: Sequence[Axis]) -> list[Expr]:
        return [self._nest.variables[loop] for loop in loops]

    def _sizes(self, loops: Sequence[Axis]) -> list[int]:
        return [self._size(loop) for loop in loops]

    def _size(self, loop: Axis) -> int:
        return max(typical(self._nest.bounds[loop]), 1)
