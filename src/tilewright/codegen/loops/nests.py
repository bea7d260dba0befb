"""Turns each stage at the top of a schedule into a nest of loops, with the stages computed inside it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from tilewright.codegen.loops import long_sums
from tilewright.codegen.loops.guards import guarded
from tilewright.codegen.loops.marks import check_marks
from tilewright.codegen.loops.storage import Storage, local_buffer
from tilewright.codegen.loops.tensorize import NoIntrinsicError, Tensorized, tensorize_vector
from tilewright.errors import ScheduleError
from tilewright.ir import scalar
from tilewright.ir.cost import gate_of
from tilewright.ir.expr import TRUE, ZERO, Expr, index, loads, variable
from tilewright.ir.indexing import offset_of, typical
from tilewright.ir.loops import Allocate, Block, Buffer, For, If, Prefetch, Statement, Store
from tilewright.ir.reducer import Reducer
from tilewright.ir.rewrite import Rewriter, substitute
from tilewright.schedule.bounds import Bounds, Nest
from tilewright.schedule.schedule import Axis, Level, Schedule, Stage
from tilewright.target import Target

CACHE_LINE = 64
MAX_PREFETCHES = 8


def _is_plain_spatial(loop: Axis) -> bool:
    return not loop.is_reduction and loop.kind in ("serial", "parallel")


def _steps(nest: Nest, loops: Sequence[Axis]) -> list[Expr]:
    """The variables of those loops whose terms one accumulator takes in turn. Lanes and threads have one each."""
    return [nest.variables[loop] for loop in loops if loop.is_reduction and loop.kind in ("serial", "unrolled")]


class Nests:
    def __init__(self, schedule: Schedule, target: Target, debug: bool = False) -> None:
        self._schedule, self._target, self._debug = schedule, target, debug
        self._bounds = Bounds(schedule)
        self._refusals: dict[Axis, str | None] = {}  # why a marked loop is not tensorized, or None if it is
        self._gates: dict[Axis, Expr] = {}  # the condition under which the body of a loop is needed
        check_marks(schedule, self._bounds, target)
        self.storage = {
            stage.buffer: Storage(stage, self._bounds.stored[stage], functools.partial(self._memory_of, stage))
            for stage in schedule.stages
        }

    def build_loops(self, stage: Stage) -> Block:
        nest = self._bounds.nests[stage]
        compute, position = stage.compute, nest.position()
        axes = zip(compute.axes + compute.reduce_axes, position, strict=True)
        at_position = Rewriter({axis: i for axis, i in axes if not axis.is_const}, self._read)
        body = compute.body
        if (gate := gate_of(compute)) is not None:
            body = body.args[1]
            self._place_gate(nest, at_position(gate))
        value = at_position(guarded(body))
        target = self.storage[stage.buffer].load(position[: len(stage.axes)])
        if compute.reducer is None:
            return self._loops(nest, stage.loops, (), (Store(target, value),), prefetches=self._prefetches(nest, value))
        block = self._reduction(nest, target, value, compute.reducer)
        self._require_tensorized(stage)
        return block

    def _place_gate(self, nest: Nest, gate: Expr) -> None:
        """Finds the loop that a gated stage's test goes inside. Without one, the stage is computed everywhere."""
        outer = list(itertools.takewhile(_is_plain_spatial, nest.stage.loops))
        entered = {v for loop in outer for v in nest.variables[loop].variables}
        own = {v for loop in nest.stage.loops for v in nest.variables[loop].variables}
        if outer and (gate.variables & own) <= entered and not self._debug:  # debugging insists on every write
            deciding = [loop for loop in outer if loop.kind == "parallel" or nest.variables[loop] in gate.variables]
            self._gates[(deciding or outer[:1])[-1]] = gate

    def _memory_of(self, stage: Stage, buffer: Buffer) -> Buffer:
        return self._registers(buffer)

    def _registers(self, buffer: Buffer) -> Buffer:
        return local_buffer(buffer, self._target)

    def _lanes(self, sums: Buffer) -> int:
        return self._target.lanes(sums.dtype.bytes)

    def _read(self, source: Buffer, indices: list[Expr]) -> Expr:
        return self.storage[source].load(indices) if source in self.storage else scalar.load(source, indices)

    def _reduction(self, nest: Nest, target: Expr, value: Expr, reducer: Reducer) -> Block:
        """The innermost loops that are reductions, or short and fixed, accumulate in registers."""
        loops = nest.stage.loops
        start = len(loops)
        while start and (loops[start - 1].is_reduction or loops[start - 1].kind in ("unrolled", "vector")):
            start -= 1
        first = next((n for n, loop in enumerate(loops) if loop.is_reduction), len(loops))
        start = next((n for n in range(start, len(loops)) if loops[n].is_reduction), len(loops))
        identity = reducer.identity(target.dtype)
        if start == len(loops):
            update: Block = (Store(target, value, reducer),)
        else:
            update = self._accumulate(nest, start, target, value, reducer, is_first=start == first)
        if start == first < len(loops):
            return self._loops(nest, loops[:start], (), update)
        spatial = [loop for loop in loops[first:] if not loop.is_reduction]
        clear = self._loops(nest, spatial, loops[:first], (Store(target, identity),), attach=False)
        update = self._loops(nest, loops[first:start], loops[:first], update)
        return self._loops(nest, loops[:first], (), self._summed(nest, loops[first:start], clear, update))

    def _summed(self, nest: Nest, loops: Sequence[Axis], clear: Block, update: Block) -> Block:
        """Clears some accumulators, and runs the `loops` that update them."""
        if self._may_drift(nest, loops):
            return long_sums.compensated(clear, update, _steps(nest, loops), self._spare_memory)
        return clear + update

    def _may_drift(self, nest: Nest, loops: Sequence[Axis]) -> bool:
        compute = nest.stage.compute
        return long_sums.may_drift(compute.reducer, compute.dtype, _steps(nest, loops))

    def _spare_memory(self, buffer: Buffer) -> Buffer:
        """For a buffer that is seldom touched, and so should take no registers."""
        return buffer._replace(scope="thread")

    def _accumulate(self, nest: Nest, start: int, target: Expr, value: Expr, reducer: Reducer, is_first: bool) -> Block:
        outer, block = nest.stage.loops[:start], nest.stage.loops[start:]
        tile = [loop for loop in block if not loop.is_reduction]
        partial = block[-1:] if block[-1].is_reduction and block[-1].kind == "vector" else []
        # Even an empty reduction has one partial result to clear and fold.
        shape = tuple(1 if nest.bounds[loop] == 0 else nest.bounds[loop] for loop in tile + partial)
        sums = self._registers(Buffer(f"{nest.stage.name}_sums", shape, target.dtype))
        at = [nest.variables[loop] for loop in tile + partial]
        cell, identity = sums.at(*at), reducer.identity(target.dtype)
        if partial:
            every_lane = variable("partial", max(typical(sums.shape[-1]), 1))
            clear: Block = (
                For(every_lane, index(every_lane.extent), (Store(sums.at(*at[:-1], every_lane), identity),), "vector"),
            )
            start_afresh: Block = (Store(target, identity),) if is_first else ()
            finish: Block = (*start_afresh, self._fold(sums, at[:-1], target, reducer))
        elif is_first:
            clear, finish = (Store(cell, identity),), (Store(target, cell),)
        elif self._may_drift(nest, nest.stage.loops):  # these terms are summed apart from the large total so far
            clear, finish = (Store(cell, identity),), (Store(target, cell, reducer),)
        else:
            clear, finish = (Store(cell, target),), (Store(target, cell),)
        statement, remaining = self._update(nest, block, cell, value, reducer)
        update = self._loops(nest, remaining, outer, (statement,), prefetches=self._prefetches(nest, value))
        summed = self._summed(nest, remaining, self._loops(nest, tile, outer, clear, attach=False), update)
        return (Allocate(sums, summed + self._loops(nest, tile, outer, finish, attach=False)),)

    def _update(
        self, nest: Nest, loops: Sequence[Axis], cell: Expr, term: Expr, reducer: Reducer
    ) -> tuple[Statement, Sequence[Axis]]:
        """The statement that takes a term into an accumulator, and those of `loops` that must still go around it."""
        plain = Store(cell, reducer.combine(cell, term)), loops
        marked = [loop for loop in loops if loop.tensorization]
        if not marked:
            return plain
        try:
            statement, replaced = self._tensorize(nest, cell, term)
        except NoIntrinsicError as reason:
            self._refusals.update(dict.fromkeys(marked, str(reason)))
            return plain
        self._refusals.update(dict.fromkeys(marked, None))
        # Debugging keeps the loops, so as to check each read.
        return plain if self._debug else (statement, [loop for loop in loops if loop not in replaced])

    def _tensorize(self, nest: Nest, cell: Expr, term: Expr) -> Tensorized:
        return tensorize_vector(nest, cell, term, self._target.intrinsics)

    def _require_tensorized(self, stage: Stage) -> None:
        for loop in stage.loops:
            reason = self._refusals.get(loop, "only unrolled, vector and reduction loops may be inside it")
            if loop.tensorization == "required" and reason is not None:
                raise ScheduleError(f"{loop} of {stage} cannot be tensorized, as {reason}")

    def _fold(self, sums: Buffer, at: Sequence[Expr], target: Expr, reducer: Reducer) -> For:
        """Combines the vectors of partial results, and then the lanes of the one that is left."""
        count = max(typical(sums.shape[-1]), 1)
        lane = variable("partial", min(count, self._lanes(sums)))
        vectors = [sums.at(*at, lane + first) for first in range(0, count, typical(lane.extent))]
        return For(
            lane,
            index(lane.extent),
            (Store(target, functools.reduce(reducer.combine, vectors), reducer),),
            "vector",
        )

    def _loops(
        self,
        nest: Nest,
        loops: Sequence[Axis],
        outer: Sequence[Axis],
        body: Block,
        attach: bool = True,
        prefetches: Callable[[Axis], Block] = lambda _: (),
    ) -> Block:
        for n, loop in reversed(list(enumerate(loops))):
            if loop in self._gates:
                body = (If(self._gates[loop], body),)
            if attach:
                body = self._attached(Level(nest.stage, loop), prefetches(loop) + body)
            entered = [*outer, *loops[:n]]
            i, extent = nest.variables[loop], nest.extent(loop, entered)
            if (is_real := nest.guard(loop, entered)) is not TRUE:
                body = (If(is_real, body),)
            if extent.hi <= 0 or nest.bounds[loop] == 0:
                body = ()
            elif i is not ZERO:
                body = (For(i, extent, body, loop.kind),)
            elif not (is_entered := extent > 0).is_const:
                body = (If(is_entered, body),)
        return body

    def _attached(self, level: Level, body: Block) -> Block:
        for stage in reversed(self._schedule.stages):
            if stage.compute_level == level:
                body = self.build_loops(stage) + body
            if (stage.store_level or stage.compute_level) == level:
                body = (Allocate(self.storage[stage.buffer].buffer, body),)
        return body

    def _prefetches(self, nest: Nest, value: Expr) -> Callable[[Axis], Block]:
        """Spreads each prefetch evenly over the steps of the innermost loop that stays a loop."""
        around = self._bounds.loops_around(nest.stage)
        rolled = [
            level for level in around if level.axis.kind in ("serial", "parallel") and self._variable(level) is not ZERO
        ]
        found: list[Prefetch] = []
        for source, level in nest.stage.prefetches:
            buffer = self.storage[source.buffer].buffer
            reads = [load for load in loads(value) if load.value == buffer]
            if not reads or buffer.scope == "stack":  # simplified away, or as good as in registers
                continue
            inside = around[around.index(level) + 1 :]
            offset = offset_of(reads[0])
            first = substitute(offset, {v: 0 for v in map(self._variable, inside) if v is not ZERO})
            span = (offset - first).hi + 1
            step_number, steps = ZERO, 1
            for inner in (one for one in inside if one in rolled):
                count = typical(self._variable(inner).extent)
                step_number, steps = step_number * count + self._variable(inner), steps * count
            if math.isfinite(span) and steps > 1:
                pace, line = math.ceil(span / steps), CACHE_LINE // buffer.dtype.bytes
                found += [
                    Prefetch(buffer, first + int(span) + step_number * pace + n * line)
                    for n in range(min(math.ceil(pace / line), MAX_PREFETCHES))
                ]
        return lambda loop: tuple(found) if found and loop is rolled[-1].axis else ()

    def _variable(self, level: Level) -> Expr:
        return self._bounds.nests[level.stage].variables[level.axis]
