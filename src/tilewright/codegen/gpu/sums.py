"""The partial results that the threads of a block keep in registers, and how they come together.

Neighbours in a warp exchange registers. The parts that then remain go to shared memory, where they are halved until
they are few, and all the threads finish them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tilewright.ir import scalar
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import ZERO, Expr, index, variable
from tilewright.ir.indexing import flatten, typical, unflatten
from tilewright.ir.loops import Allocate, Block, Buffer, For, If, LoopKind, Store
from tilewright.ir.reducer import Reducer
from tilewright.ir.rewrite import renaming
from tilewright.schedule.bounds import Nest
from tilewright.schedule.schedule import Axis

FEW_PARTS = 8
MAX_UNROLLED = 256


class Sums:
    def __init__(
        self, nest: Nest, start: int, registers: Callable[[Buffer], Buffer], reducer: Reducer, dtype: DType
    ) -> None:
        """They are for the loops from `start` inwards."""
        self._nest, self._outer, inner = nest, nest.stage.loops[:start], nest.stage.loops[start:]
        self._combine, self._identity = reducer.combine, reducer.identity(dtype)
        self._threads = [loop for loop in inner if loop.kind == "thread"]
        self._spatial = [loop for loop in inner if not loop.is_reduction]
        self._own = [loop for loop in self._spatial if loop.kind != "thread"]
        buffer = registers(Buffer(f"{nest.stage}_sums", tuple(nest.bounds[loop] for loop in self._own), dtype))
        self.cell = buffer.at(*self._variables(self._own))

    def cleared(self) -> Block:
        return self._everywhere((Store(self.cell, self._identity),))

    def combined(self, target: Expr, warp: int) -> Block:
        cell, parts = self.cell, [loop for loop in self._threads if loop.is_reduction]
        lanes = self._lanes(warp)
        part, count = flatten(self._variables(parts), self._sizes(parts)), math.prod(self._sizes(parts)) // lanes
        distances = (lanes >> n for n in range(1, lanes.bit_length()))
        exchange = tuple(Store(cell, self._combine(cell, scalar.shuffle(cell, n))) for n in distances)
        is_first, is_real = scalar.eq(part % lanes, 0), self._is_real()
        if count == 1:
            return self._everywhere((*exchange, If(is_first & is_real, (Store(target, cell),))))
        # In this order neighbouring threads write neighbouring elements, or neighbouring vectors.
        order = [*self._own[:-1], *(loop for loop in self._threads if not loop.is_reduction), *self._own[-1:]]
        variables, sizes = self._variables(order), self._sizes(order)
        results = math.prod(sizes)
        staged = Buffer(f"{self._nest.stage}_parts", (count * results,), cell.dtype, "shared")
        place = staged.at(part // lanes * results + flatten(variables, sizes))
        body = self._everywhere((*exchange, If(is_first, (Store(place, cell),))))
        while count > FEW_PARTS and results < self._thread_count:
            moved, count = count // 2, count - count // 2
            body += self._each(moved * results, functools.partial(self._halving, staged, count * results))

        def finish(n: Expr) -> Block:
            total = functools.reduce(self._combine, [staged.at(n + p * results) for p in range(count)])
            at = renaming(variables, unflatten(n, sizes))
            return (If(at(is_real), (Store(at(target), total),)),)

        return (Allocate(staged, body + self._each(results, finish)),)

    @property
    def _thread_count(self) -> int:
        return math.prod(self._sizes(self._threads))

    def _lanes(self, warp: int) -> int:
        """How many parts can be combined within a warp."""
        last = self._threads[-1]
        if not last.is_reduction or self._thread_count % warp or self.cell.dtype.bytes < 4:
            return 1
        return math.gcd(self._sizes([last])[0], warp)

    def _halving(self, staged: Buffer, distance: int, n: Expr) -> Block:
        return (Store(staged.at(n), self._combine(staged.at(n), staged.at(n + distance))),)

    def _is_real(self) -> Expr:
        """Whether a sum is one of the stage's results, and not beyond the end of a tile that is cut short."""
        nest, conditions = self._nest, []
        for n, loop in enumerate(self._spatial):
            entered = [*self._outer, *self._spatial[:n]]
            conditions += [nest.variables[loop] < nest.extent(loop, entered), nest.guard(loop, entered)]
        return scalar.all_of(conditions)

    def _everywhere(self, body: Block) -> Block:
        """For every sum of every thread, real or not."""
        own: LoopKind = "unrolled" if typical(self.cell.value.size) <= MAX_UNROLLED else "serial"
        for loop in reversed(self._threads + self._own):
            if (i := self._nest.variables[loop]) is not ZERO:
                body = (For(i, index(i.extent), body, "thread" if loop.kind == "thread" else own),)
        return body

    def _each(self, count: int, action: Callable[[Expr], Block]) -> Block:
        """Shares some elements among the threads."""
        threads = min(count, self._thread_count)
        thread, turn = variable("thread", threads), variable("turn", -(-count // threads))
        n = turn * threads + thread
        turns = For(turn, index(turn.extent), (If(n < count, action(n)),), "unrolled")
        return (For(thread, index(threads), (turns,), "thread"),)

    def _variables(self, loops: Sequence[Axis]) -> list[Expr]:
        return [self._nest.variables[loop] for loop in loops]

    def _sizes(self, loops: Sequence[Axis]) -> list[int]:
        return [max(typical(self._nest.bounds[loop]), 1) for loop in loops]
