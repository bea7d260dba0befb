"""Turns each stage at the root of a schedule into a nest of loops, with the stages computed inside it.

Take y[i, j] = sum of a[i, k] * b[k, j], with j split by 8, and the loops in the order i, j_outer, k, j_inner, of which
the last is a vector. The loops from k inwards accumulate in a register tile:

    for i in range(m):
        for j_outer in range(n // 8):
            allocate y_sums[8]
            for j_inner in vector(8): y_sums[j_inner] = 0
            for k in range(64):
                for j_inner in vector(8): y_sums[j_inner] += a[i, k] * b[k, j_outer * 8 + j_inner]
            for j_inner in vector(8): y[i, j_outer * 8 + j_inner] = y_sums[j_inner]

A stage that is computed at one of those loops gets its own nest, at the start of that loop's body.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.codegen.loops import long_sums
from tilewright.codegen.loops.marks import check_marks, is_long_product
from tilewright.codegen.loops.matrix_squares import tensorize_squares
from tilewright.codegen.loops.matrix_tiles import tensorize_tiles
from tilewright.codegen.loops.ordered import scan_loops, update_loops
from tilewright.codegen.loops.prefetches import place_prefetches
from tilewright.codegen.loops.reductions import TileAccumulators, first_in_registers, first_reduction, sequential_steps
from tilewright.codegen.loops.storage import Storage, local_buffer
from tilewright.codegen.loops.tensorize import (
    MatrixLoops,
    NoIntrinsicError,
    Tensorized,
    marked_product,
    tensorize_vector,
)
from tilewright.errors import ScheduleError
from tilewright.ir import scalar
from tilewright.ir.cost import gate_of
from tilewright.ir.expr import TRUE, ZERO, Expr
from tilewright.ir.guards import guarded
from tilewright.ir.loops import Allocate, Block, Buffer, For, If, Statement, Store, with_allocations, without_dead_code
from tilewright.ir.ordered import recurrence_of, update_of
from tilewright.ir.reducer import CustomReducer, Reducer
from tilewright.ir.rewrite import Rewriter
from tilewright.schedule.bounds import Bounds
from tilewright.schedule.nest import Nest
from tilewright.schedule.schedule import Axis, Level, Schedule, Stage
from tilewright.target import Target


class Nests:
    """Builds the loops of a schedule for a CPU. `GpuNests` overrides the methods at the end, and `_reduction`."""

    def __init__(self, schedule: Schedule, target: Target, debug: bool = False) -> None:
        self._schedule = schedule
        self._target = target
        self._debug = debug
        self._bounds = Bounds(schedule)
        self._refusals: dict[Axis, str | None] = {}  # why a marked loop is not tensorized, or None if it is
        self._gates: dict[Axis, Expr] = {}  # the condition under which the body of a loop is needed
        check_marks(schedule, self._bounds, target)
        self.storage = {
            stage.buffer: Storage(
                stage,
                self._bounds.stored[stage],
                functools.partial(self._memory_of, stage),
                target.lanes(stage.buffer.dtype.lane_bytes),
            )
            for stage in schedule.stages
        }
        for stage in schedule.stages:
            if (updater := stage.updater) is not None:
                self.storage[stage.buffer] = self.storage[updater.buffer]

    def build_loops(self, stage: Stage) -> Block:
        nest = self._bounds.nests[stage]
        compute = replace(stage.compute, body=nest.body())
        position = nest.position()
        axes = zip(compute.axes + compute.reduce_axes, position, strict=True)
        in_loops = Rewriter({axis: i for axis, i in axes if not axis.is_const}, self._read)

        target = self.storage[stage.buffer].load(position[: len(stage.axes)])
        if recurrence := recurrence_of(compute):
            return scan_loops(nest, recurrence, target, in_loops, self._loops, self._registers)
        if update := update_of(compute):
            return update_loops(nest, update, self.storage[stage.buffer].load, in_loops, self._loops)

        body = compute.body
        gate = gate_of(compute)
        if gate is not None:
            body = body.args[1]  # what the stage is where the gate holds; elsewhere it is undefined
            loop_gate = in_loops(gate)
            gated_loop = _loop_for_gate(nest, loop_gate)
            if gated_loop is not None and not self._debug:  # debugging insists on every write
                self._gates[gated_loop] = loop_gate

        value = in_loops(guarded(body))
        if compute.reducer is None:
            return self._loops(nest, stage.loops, (), (Store(target, value),), prefetches=self._prefetches(nest, value))
        block = self._reduction(nest, target, value, compute.reducer)
        self._require_tensorized(stage)
        return block

    def _read(self, source: Buffer, indices: list[Expr]) -> Expr:
        return self.storage[source].load(indices) if source in self.storage else scalar.load(source, indices)

    def _variable(self, level: Level) -> Expr:
        return self._bounds.nests[level.stage].variables[level.axis]

    def _loops(
        self,
        nest: Nest,
        loops: Sequence[Axis],
        outer: Sequence[Axis],
        body: Block,
        *,
        attach: bool = True,
        prefetches: Callable[[Axis], Block] = lambda _: (),
    ) -> Block:
        """Puts `body` inside `loops`, which will be inside `outer`. `attach` adds the stages computed at them."""
        for n, loop in reversed(list(enumerate(loops))):
            if loop in self._gates:
                body = (If(self._gates[loop], body),)
            if attach:
                body = self._with_stages_at(Level(nest.stage, loop), prefetches(loop) + body)
            body = _one_loop(nest, loop, [*outer, *loops[:n]], body)
        return body

    def _with_stages_at(self, level: Level, body: Block) -> Block:
        for stage in reversed(self._schedule.stages):
            if stage.compute_level == level:
                body = self.build_loops(stage) + body
            if (stage.store_level or stage.compute_level) == level:
                body = (Allocate(self.storage[stage.buffer].buffer, body),)
        return body

    def _reduction(self, nest: Nest, target: Expr, value: Expr, reducer: Reducer) -> Block:
        """Builds the nest that combines each `value` into `target`."""
        loops = nest.stage.loops
        first = first_reduction(loops)
        tile_start = first_in_registers(loops)
        outer = loops[:first]
        if tile_start == len(loops):
            update: Block = (Store(target, value, reducer),)
        else:
            is_whole = tile_start == first
            update = self._accumulate_in_registers(nest, tile_start, target, value, reducer, is_whole=is_whole)
            if is_whole:
                return self._loops(nest, outer, (), update)

        # Some reduction loops accumulate in the stage's own memory, which must be cleared before them.
        in_memory = loops[first:tile_start]
        spatial = [loop for loop in loops[first:] if not loop.is_reduction]
        clear = self._loops(nest, spatial, outer, (Store(target, reducer.identity(target.dtype)),), attach=False)
        if isinstance(reducer, CustomReducer) and tile_start == len(loops) and len(spatial) == len(in_memory) - 1:
            update = self._sparing_first_step(nest, first, Store(target, value, reducer))
        else:
            update = self._loops(nest, in_memory, outer, update)
        return self._loops(nest, outer, (), self._summed(nest, in_memory, clear, update))

    def _sparing_first_step(self, nest: Nest, position: int, update: Store) -> Block:
        """Builds the loops from the only reduction loop inwards. Its first step just stores, as a formula is costly."""
        loops = nest.stage.loops
        first, later = (
            self._loops(nest, loops[position + 1 :], loops[: position + 1], (store,))
            for store in (replace(update, reducer=None), update)
        )
        is_first = scalar.eq(nest.variables[loops[position]], 0)
        return self._loops(nest, [loops[position]], loops[:position], without_dead_code([If(is_first, first, later)]))

    def _accumulate_in_registers(
        self, nest: Nest, start: int, target: Expr, value: Expr, reducer: Reducer, *, is_whole: bool
    ) -> Block:
        """Builds the loops from `start` inwards. Unless they are the whole reduction, `target` has the total so far."""
        outer, inner = nest.stage.loops[:start], nest.stage.loops[start:]
        if (matrix := self._as_matrices(nest, inner, target, value, is_whole=is_whole)) is not None:
            left = [loop for loop in inner if loop.is_reduction and not loop.tensorization]
            steps = self._loops(nest, left, outer, matrix.step, prefetches=self._prefetches(nest, value))
            return with_allocations(matrix.buffers, matrix.before + steps + matrix.after)
        tile = TileAccumulators(nest, inner, target.dtype, self._registers)
        clear, finish = self._clear_and_finish(nest, tile, target, reducer, is_whole=is_whole)
        statement, remaining = self._update(nest, inner, tile.accumulator, value, reducer)
        update = self._loops(nest, remaining, outer, (statement,), prefetches=self._prefetches(nest, value))
        clear = self._loops(nest, tile.spatial_loops, outer, clear, attach=False)
        finish = self._loops(nest, tile.spatial_loops, outer, finish, attach=False)
        return (Allocate(tile.buffer, self._summed(nest, remaining, clear, update) + finish),)

    def _as_matrices(
        self, nest: Nest, inner: Sequence[Axis], target: Expr, term: Expr, *, is_whole: bool
    ) -> MatrixLoops | None:
        """Returns a register tile's loops for an instruction that takes several rows at once, if one is asked for."""
        marked = [loop for loop in inner if loop.tensorization]
        if not marked or self._target.gpu:
            return None
        try:
            product = marked_product(nest, term, self._target.intrinsics)
            if product.intrinsic.scope == "vector":
                return None
            tensorize = tensorize_tiles if product.intrinsic.scope == "tile" else tensorize_squares
            matrix = tensorize(nest, inner, target, product, is_whole=is_whole)
        except NoIntrinsicError as reason:
            self._refusals.update(dict.fromkeys(marked, str(reason)))
            return None
        self._refusals.update(dict.fromkeys(marked, None))
        return None if self._debug else matrix

    def _clear_and_finish(
        self, nest: Nest, tile: TileAccumulators, target: Expr, reducer: Reducer, *, is_whole: bool
    ) -> tuple[Block, Block]:
        """Returns what gives one accumulator its first value, and what takes its last value to `target`."""
        accumulator = tile.accumulator
        identity = reducer.identity(target.dtype)
        if tile.has_partial_results:
            finish = tile.combine_partial_results(target, reducer, self._lanes(tile.buffer))
            if is_whole:
                finish = (Store(target, identity), *finish)
            return (tile.clear_partial_results(identity),), finish
        if is_whole:
            return (Store(accumulator, identity),), (Store(target, accumulator),)
        if self._may_drift(nest, nest.stage.loops):  # these terms are summed apart from the large total so far
            return (Store(accumulator, identity),), (Store(target, accumulator, reducer),)
        return (Store(accumulator, target),), (Store(target, accumulator),)

    def _summed(self, nest: Nest, loops: Sequence[Axis], clear: Block, update: Block) -> Block:
        """Joins the clearing of accumulators to the `loops` that update them, compensating the sum if it is long."""
        if self._may_drift(nest, loops):
            return long_sums.compensated(clear, update, sequential_steps(nest, loops), self._spare_memory)
        return clear + update

    def _may_drift(self, nest: Nest, loops: Sequence[Axis]) -> bool:
        return long_sums.may_drift(nest.stage.compute, sequential_steps(nest, loops))

    def _update(
        self, nest: Nest, loops: Sequence[Axis], cell: Expr, term: Expr, reducer: Reducer
    ) -> tuple[Statement, Sequence[Axis]]:
        """Returns the statement that combines `term` into `cell`, and those of `loops` that must still go around it."""
        plain = Store(cell, reducer.combine(cell, term))
        marked = [loop for loop in loops if loop.tensorization]
        if not marked or marked[0] in self._refusals:  # which `_as_matrices` has settled
            return plain, loops
        try:
            tensorized, replaced = self._tensorize(nest, cell, term)
        except NoIntrinsicError as reason:
            self._refusals.update(dict.fromkeys(marked, str(reason)))
            return plain, loops
        self._refusals.update(dict.fromkeys(marked, None))
        if self._debug:  # keeps the loops, so as to check each read
            return plain, loops
        return tensorized, [loop for loop in loops if loop not in replaced]

    def _require_tensorized(self, stage: Stage) -> None:
        for loop in stage.loops:
            reason = self._refusals.get(loop, "only unrolled, vector and reduction loops may be inside it")
            if loop.tensorization == "required" and reason is not None:
                raise ScheduleError(f"{loop} of {stage} cannot be tensorized, as {reason}")

    # What differs on a GPU.

    def _memory_of(self, stage: Stage, buffer: Buffer) -> Buffer:
        """Gives the buffer of a stage that is computed inside another its scope and padding."""
        return self._registers(buffer)

    def _registers(self, buffer: Buffer) -> Buffer:
        return local_buffer(buffer, self._target)

    def _spare_memory(self, buffer: Buffer) -> Buffer:
        """Gives a scope to a buffer that is seldom touched, and so should take no registers."""
        return buffer._replace(scope="thread")

    def _lanes(self, sums: Buffer) -> int:
        return self._target.lanes(sums.dtype.lane_bytes)

    def _tensorize(self, nest: Nest, cell: Expr, term: Expr) -> Tensorized:
        return tensorize_vector(marked_product(nest, term, self._target.intrinsics), cell)

    def _prefetches(self, nest: Nest, value: Expr) -> Callable[[Axis], Block]:
        by_loop = place_prefetches(nest.stage, value, self._bounds, self.storage)
        return lambda loop: by_loop.get(loop, ())


def _one_loop(nest: Nest, loop: Axis, outer: Sequence[Axis], body: Block) -> Block:
    """Puts `body` inside one loop. A loop of at most one step has zero for its variable, and needs no `For`."""
    variable = nest.variables[loop]
    extent = nest.extent(loop, outer)
    is_in_range = nest.guard(loop, outer)
    if is_in_range is not TRUE:
        body = (If(is_in_range, body),)
    if extent.hi <= 0 or nest.bounds[loop] == 0:
        return ()
    if variable is not ZERO:
        return (For(variable, extent, body, "serial" if is_long_product(loop) else loop.kind),)
    has_a_step = extent > 0
    return body if has_a_step.is_const else (If(has_a_step, body),)


def _loop_for_gate(nest: Nest, gate: Expr) -> Axis | None:
    """Finds the loop that a gated stage's test goes inside. Without one, the stage is computed everywhere."""

    def is_plain_spatial(loop: Axis) -> bool:
        return not loop.is_reduction and loop.kind in ("serial", "parallel")

    def variables_of(loops: Sequence[Axis]) -> set[Expr]:
        return {variable for loop in loops for variable in nest.variables[loop].variables}

    outer = list(itertools.takewhile(is_plain_spatial, nest.stage.loops))
    needed = gate.variables & variables_of(nest.stage.loops)
    if not outer or not needed <= variables_of(outer):
        return None
    must_enclose = [loop for loop in outer if loop.kind == "parallel" or nest.variables[loop] in gate.variables]
    return must_enclose[-1] if must_enclose else outer[0]
