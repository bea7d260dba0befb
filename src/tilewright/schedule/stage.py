"""A stage of a schedule, and the steps that change it. No step changes the values, beyond the order of a reduction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING

from tilewright.errors import ScheduleError
from tilewright.ir import scalar
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.expr import Expr, as_size
from tilewright.ir.integers import ceil_div
from tilewright.ir.loops import Buffer, LoopKind
from tilewright.ir.ordered import is_ordered, recurrence_of, update_of
from tilewright.ir.reducer import SUM
from tilewright.ir.rewrite import Rewriter
from tilewright.schedule import derived
from tilewright.schedule.axes import Axis
from tilewright.schedule.calls import StageDeclaration, StepCall

if TYPE_CHECKING:
    from tilewright.schedule.schedule import Schedule

MAX_FACTOR = 1 << 30
MAX_PREFETCHED_ROWS = 4096
MAX_PADDING = 1024
MAX_PIPELINE_DEPTH = 8
MAX_SPLITS = 48  # of a stage; lowering recurses on the depth of a nest
BINDINGS: dict[str, LoopKind] = {
    **dict.fromkeys(("block", "blockIdx.x", "blockIdx.y", "blockIdx.z"), "parallel"),
    **dict.fromkeys(("thread", "threadIdx.x", "threadIdx.y", "threadIdx.z"), "thread"),
}


@dataclass(frozen=True)
class Level:
    """The inside of one loop of a stage, where another stage can be computed or stored."""

    stage: Stage
    axis: Axis

    def __repr__(self) -> str:
        return self.axis.name


@dataclass(eq=False, repr=False)
class Stage:
    """One compute of a schedule, with its loops and where it runs.

    `s[tensor]` gives the stage of a tensor. Each method takes one step, and raises `ScheduleError` if that step is not
    legal. The examples schedule `c[i, j] = sum of a[i, k] * b[k, j]` and its consumer `d[i, j] = max(c[i, j], 0)`.

    Attributes:
        axes: The spatial axes, one for each dimension of the result.
        reduce_axes: The axes that the stage reduces over.
        loops: Its loops as they now stand, from the outermost.

    Example:
        s = te.Schedule(te.graph([a, b], [d]))
        i, j = s[c].axes
        (k,) = s[c].reduce_axes
    """

    schedule: Schedule
    buffer: Buffer
    compute: Compute
    compute_level: Level | None = None  # None for the top of the kernel
    store_level: Level | None = None  # None for the same as `compute_level`
    storage: tuple[Axis, ...] | None = None  # the dimensions of its memory, if `store_as` has set them
    dense_axis: Axis | None = None  # shares a dimension with the axis before it, if `store_densely` has said so
    prefetches: list[tuple[Stage, Level]] = field(default_factory=list)
    lookaheads: dict[Buffer, int] = field(default_factory=dict)  # by operand, how many rows ahead it is prefetched
    multiples: tuple[int, ...] = ()  # for each axis, what `pad` rounds the computed regions up to
    depth: int = 1  # of its pipeline: how many steps of its level its memory holds

    def __post_init__(self) -> None:
        self.axes, self.reduce_axes = _axes_of(self.name, self.compute)
        # A scatter's updates go outside its scattered axes, which then need no loops.
        first_scattered = next((n for n, axis in enumerate(self.axes) if axis.is_scattered), len(self.axes))
        self.loops = [*self.axes[:first_scattered], *self.reduce_axes, *self.axes[first_scattered:]]
        self._split_count = 0
        self._fuse_count = 0

    def __repr__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        """The stage's name, which its axes' names begin with."""
        return self.buffer.name

    @property
    def is_packing(self) -> bool:
        """Whether the stage only rearranges weights, which is done once, at compile time."""
        if self.compute_level is not None or self.buffer in self.schedule.kernel.results:
            return False
        return derived.rearranges_weights(self.compute) and self.updater is None

    @property
    def updater(self) -> Stage | None:
        """The second stage of a scatter, if this is its first. The two share their memory."""
        updates = ((stage, update_of(stage.compute)) for stage in self.schedule.stages)
        return next((stage for stage, update in updates if update and update.base.value == self.buffer), None)

    # Steps that arrange the loops

    def split(self, axis: Axis, factor: int | None = None, *, nparts: int | None = None) -> tuple[Axis, Axis]:
        """Splits a loop in two. Where the factor does not divide its extent, the last tile is cut short.

        Args:
            axis: A loop of this stage that is not yet marked or used as a level.
            factor: The extent of the inner loop.
            nparts: In place of a factor, the most steps that the outer loop is to take. The extent must be fixed.

        Returns:
            The outer loop and the inner loop.

        Example:
            panels, columns = s[c].split(j, 16)
        """
        axis = self._loop(axis)
        if nparts is not None:
            factor = _factor_for(axis, nparts, factor)
        if isinstance(factor, Integral):
            factor = int(factor)
        if not isinstance(factor, int) or not 1 <= factor <= MAX_FACTOR:
            raise ScheduleError(f"a split's factor must be a positive whole number up to 2**30, but is {factor!r}")
        self._refuse_used([axis], "split it first")
        if self._split_count == MAX_SPLITS:
            raise ScheduleError(f"{self} has been split {MAX_SPLITS} times, which is the limit")
        self._split_count += 1
        outer = axis.part("o", as_size(scalar.ceildiv(axis.extent, factor)))
        inner = axis.part("i", factor)
        axis.parts = (outer, inner)
        axis.factor = factor
        position = self.loops.index(axis)
        self.loops[position : position + 1] = [outer, inner]
        self._record("split", axis, factor, results=(outer, inner))
        return outer, inner

    def tile(self, rows: Axis, columns: Axis, height: int, width: int) -> tuple[Axis, Axis, Axis, Axis]:
        """Splits two loops, and puts both outer parts around both inner ones.

        Args:
            rows: The loop to split by `height`.
            columns: The loop to split by `width`.
            height: The steps of `rows` in a tile.
            width: The steps of `columns` in a tile.

        Returns:
            The four loops, in their new order: over the tiles of each axis, and then within a tile.

        Example:
            row_tiles, panels, rows, columns = s[c].tile(i, j, 6, 16)
        """
        row_tiles, tile_rows = self.split(rows, height)
        column_tiles, tile_columns = self.split(columns, width)
        self.reorder(row_tiles, column_tiles, tile_rows, tile_columns)
        return row_tiles, column_tiles, tile_rows, tile_columns

    def fuse(self, *axes: Axis) -> Axis:
        """Replaces some neighbouring loops with one.

        Args:
            *axes: Two or more loops, from the outermost. Either all or none of them must be reductions.

        Returns:
            The new loop, whose extent is the product of theirs.

        Example:
            elements = s[c].fuse(i, j)
        """
        axes = tuple(map(self._loop, axes))
        positions = [self.loops.index(axis) for axis in axes]
        if len(axes) < 2 or positions != list(range(positions[0], positions[0] + len(axes))):
            raise ScheduleError(f"only two or more neighbours in {self.loops} can be fused, not {list(axes)}")
        if len({axis.is_reduction for axis in axes}) > 1:
            raise ScheduleError(
                f"the loops to fuse must all be among {self._reduction_loops()}, or none, but are {list(axes)}"
            )
        self._refuse_used(axes, "fuse it first")
        for axis in axes:
            if axis.is_ordered or axis.is_scattered:
                raise ScheduleError(f"{axis} is an ordered or a scattered loop of {self}, so it cannot be fused")
        extent = scalar.product(axis.extent for axis in axes)
        fused = Axis(f"{self}_f{self._fuse_count}", extent, axes[0].is_reduction, members=axes)
        self._fuse_count += 1
        for axis in axes:
            axis.fused_into = fused
        self.loops[positions[0] : positions[-1] + 1] = [fused]
        self._record("fuse", *axes, results=(fused,))
        return fused

    def reorder(self, *axes: Axis) -> None:
        """Puts some loops in a new order, within the places that they hold. The other loops do not move.

        Args:
            *axes: The loops, from the outermost.

        Example:
            s[c].reorder(i, k, j)
        """
        axes = tuple(map(self._loop, axes))
        positions = sorted(self.loops.index(axis) for axis in axes)
        if len(set(positions)) < len(positions):
            raise ScheduleError(f"a loop is repeated in {list(axes)}")
        if [self.loops[position] for position in positions] == list(axes):
            return
        loops = list(self.loops)
        for position, axis in zip(positions, axes, strict=True):
            loops[position] = axis
        ordered = [loop for loop in self.loops if loop.is_ordered]
        if [loop for loop in loops if loop.is_ordered] != ordered:
            raise ScheduleError(f"the steps of {self} must run in turn, so {ordered} must stay in that order")
        self.loops[:] = loops
        self._record("reorder", *axes)

    # Steps that say how a loop runs

    def parallel(self, axis: Axis) -> None:
        """Shares a loop among the threads. Several parallel loops are shared out together, as if they were fused.

        Args:
            axis: A spatial loop. All the loops around it must be parallel too.

        Example:
            s[c].parallel(i)
        """
        self._refuse_reduction(axis)
        self._mark(axis, "parallel", "parallel")

    def bind(self, axis: Axis, index: str) -> None:
        """Shares a loop among a GPU's blocks, or among the threads of a block.

        Loops that are bound in the same way count as one, the innermost fastest. A stage that is computed in a block,
        outside all thread loops, is kept in shared memory.

        Args:
            axis: The loop.
            index: "block", which is the same as `parallel`, or "thread". CUDA's names, such as "blockIdx.y" and
                "threadIdx.x", mean the same.

        Example:
            s[c].bind(i, "block")
            s[c].bind(j, "thread")
        """
        if not isinstance(index, str) or index not in BINDINGS:
            raise ScheduleError(f"a loop can be bound to one of {list(BINDINGS)}, not {index!r}")
        if BINDINGS[index] == "parallel":
            self._refuse_reduction(axis)
        self._mark(axis, BINDINGS[index], "bind", index)

    def unroll(self, axis: Axis) -> None:
        """Replaces a loop with a copy of its body for each step.

        Args:
            axis: A loop of small extent.

        Example:
            blocks, steps = s[c].split(k, 4)
            s[c].unroll(steps)
        """
        self._mark(axis, "unrolled", "unroll")

    def vectorize(self, axis: Axis) -> None:
        """Runs a loop as vectors, as many as its extent takes. A reduction gets a partial result for each lane.

        Args:
            axis: The innermost loop.

        Example:
            panels, columns = s[c].split(j, 16)
            s[c].reorder(k, columns)
            s[c].vectorize(columns)
        """
        axis = self._loop(axis)
        if self._is_level(axis):
            raise ScheduleError(f"{axis} is used as a level, so it cannot be vectorised: use a loop around it for that")
        self._mark(axis, "vector", "vectorize")

    def tensorize(self, axis: Axis) -> None:
        """Takes all the steps of a sum's loop with one matrix instruction of the target.

        If no instruction fits the loops, types and layouts, compiling fails with the reason.

        Args:
            axis: A loop of a sum. On a CPU it goes just outside the vector loop, and its length picks the instruction.
                One that takes several rows at once takes them from the unrolled loops. On a GPU it goes just outside
                a thread's two rows and two columns.

        Example:
            steps, step = s[c].split(k, 4)
            s[c].reorder(steps, step, lanes)
            s[c].vectorize(lanes)
            s[c].tensorize(step)
        """
        self._mark_for_intrinsic(axis, "tensorize").tensorization = "required"

    def dot(self, axis: Axis) -> None:
        """Does what `tensorize` does where an instruction fits, and otherwise unrolls the loop. It suits any target.

        Args:
            axis: A loop of a sum, placed as for `tensorize`.

        Example:
            steps, step = s[c].split(k, 4)
            s[c].dot(step)
        """
        self._mark_for_intrinsic(axis, "dot").tensorization = "optional"

    # Steps that say where a stage is computed and how it is stored

    def compute_at(self, consumer: Stage, axis: Axis) -> None:
        """Moves this stage inside a consumer's loop, where it computes just what each step needs.

        Args:
            consumer: A stage that reads this one, directly or not, or the tensor of that stage.
            axis: One of its loops. It must enclose every stage that reads this one, and must not be vectorised.

        Example:
            rows, columns = s[d].axes
            s[c].compute_at(s[d], rows)
        """
        level = self.compute_level = self._level(consumer, axis)
        self._record("compute_at", level.stage, level.axis)

    def store_at(self, consumer: Stage, axis: Axis) -> None:
        """Allocates this stage's memory further out than where it is computed.

        If what each step needs moves forwards along one axis, it is then a sliding window: the step computes only the
        part that the step before did not.

        Args:
            consumer: A stage that reads this one, directly or not, or the tensor of that stage.
            axis: One of its loops. It must enclose where this stage is computed, with no parallel loop between.

        Example:
            rows, columns = s[d].axes
            s[c].compute_at(s[d], columns)
            s[c].store_at(s[d], rows)
        """
        level = self.store_level = self._level(consumer, axis)
        self._record("store_at", level.stage, level.axis)

    def compute_inline(self) -> None:
        """Substitutes this stage's formula into its consumers, and removes the stage.

        A reduction or an output cannot be inlined.

        Example:
            s[scaled].compute_inline()
        """
        self._refuse_result("be inlined")
        is_prefetched = any(source is self for stage in self.schedule.stages for source, _ in stage.prefetches)
        holds_stages = any(level.stage is self for level in self.schedule.levels())
        self._refuse_ordered("compute_inline")
        if self.compute.reducer or is_prefetched or holds_stages:
            raise ScheduleError(f"{self} is a reduction, is prefetched or holds other stages, so it cannot be inlined")
        for consumer in self.schedule.consumers(self):
            consumer.compute = derived.redirected(consumer.compute, self.buffer, self.compute.body)
        self.schedule.stages.remove(self)
        self._record("compute_inline")

    def store_as(self, *axes: Axis) -> None:
        """Lays this stage out in memory with a dimension for each part of each axis. Short tiles are padded with zeros.

        Args:
            *axes: Every spatial axis, or else the parts that it was split into, from the outermost dimension.

        Example:
            packed = s[c].cache_read(b)
            rows, column = packed.axes
            panels, columns = packed.split(column, 16)
            packed.store_as(panels, rows, columns)
        """
        spatial = [leaf for axis in self.axes for leaf, _ in axis.leaves()]
        self._refuse_result("change its layout")
        if self.dense_axis is not None:
            raise ScheduleError(f"{self} is stored densely, which rules out any other layout")
        if len(axes) != len(spatial) or set(axes) != set(spatial):
            raise ScheduleError(f"the layout of {self} must list each of {spatial} once, but is {list(axes)}")
        self.storage = axes
        self._record("store_as", *axes)

    def store_densely(self, axis: Axis) -> None:
        """Leaves no gap in memory where a tile is cut short along an axis.

        A loop that fuses the axis with the one before it then walks memory in order, and needs no division.

        Args:
            axis: A spatial axis, other than the first and the last.
        """
        self._refuse_result("change its layout")
        if axis not in self.axes[1:-1] or self.storage is not None:
            raise ScheduleError(f"only one of {list(self.axes[1:-1])} can be stored densely, and not after store_as")
        self.dense_axis = axis
        self._record("store_densely", axis)

    def pad(self, *multiples: int) -> None:
        """Rounds a sum of products up to whole tiles, so that no loop is cut short.

        Reads beyond the old ends give zero. This must come before the stage's other steps.

        Args:
            *multiples: What to round each spatial axis up to, and then each reduction axis.

        Example:
            s[c].pad(16, 8, 16)
        """
        self._refuse_padding(multiples)
        self.compute = derived.padded(self.compute, multiples)
        self.multiples = multiples[: len(self.axes)]
        for axis, size in zip(
            self.axes + self.reduce_axes, self.compute.shape + self.compute.reduce_shape, strict=True
        ):
            axis.extent = size
        larger = self.buffer._replace(shape=self.compute.shape)
        for consumer in self.schedule.consumers(self):
            consumer.compute = derived.redirected(consumer.compute, self.buffer, larger.at(*axes_of(self.buffer.shape)))
        self.buffer = larger
        self._record("pad", *multiples)

    def pipeline(self, depth: int = 2) -> None:
        """Has a GPU fill this stage's shared memory for later steps of its level while it works on the present one.

        Args:
            depth: How many steps the memory holds, up to 8. Two is double buffering.

        Example:
            tile = s[c].cache_read(a)
            tile.compute_at(s[c], k_blocks)
            tile.pipeline(3)
        """
        self._refuse_result("be pipelined")
        if type(depth) is not int or not 1 <= depth <= MAX_PIPELINE_DEPTH:
            raise ScheduleError(f"a pipeline's depth must be from 1 to {MAX_PIPELINE_DEPTH}, but is {depth!r}")
        self.depth = depth
        self._record("pipeline", depth)

    def prefetch(self, source: Stage, around: Stage, axis: Axis) -> None:
        """Fetches into cache, bit by bit during each step of a loop, the part of a stage after what this one reads.

        Args:
            source: A stage that this one reads.
            around: This stage, or one that it is computed in.
            axis: The loop of `around`.

        Example:
            s[c].prefetch(packed, s[c], panels)
        """
        self._refuse_inlined()
        source = self.schedule.stage_of(source)
        producers = self.schedule.producers(self)
        if source not in producers:
            raise ScheduleError(f"{self} can prefetch only what it reads, of the stages {producers}, not {source}")
        level = self._level_among([self, *self.schedule.downstream(self)], around, axis)
        self.prefetches.append((source, level))
        self._record("prefetch", source, level.stage, level.axis)

    def prefetch_rows(self, source: Buffer | str, distance: int) -> None:
        """Fetches into cache, along with each read of an input, the same place some rows further on.

        A processor does not foresee reads that skip, as those of one head in a cache of keys do.

        Args:
            source: An input that this stage reads, or its name.
            distance: How far ahead, along the input's first axis.

        Example:
            s[scores].prefetch_rows(keys, 16)
        """
        self._refuse_inlined()
        buffer = self._operand(source)
        if buffer not in self.schedule.kernel.operands or not buffer.shape:
            raise ScheduleError(f"{self} can prefetch the rows of an input, and {buffer} is a stage or has none")
        if not isinstance(distance, int) or not 0 < distance <= MAX_PREFETCHED_ROWS:
            raise ScheduleError(f"the distance must be from 1 to {MAX_PREFETCHED_ROWS} rows, not {distance!r}")
        self.lookaheads[buffer] = distance
        self._record("prefetch_rows", buffer.name, distance)

    # Steps that add a stage

    def cache_read(self, source: Stage | Buffer | str | int) -> Stage:
        """Adds a stage that copies an input or another stage, and has this one read the copy.

        A copy of weights that stays at the top of the kernel is made once, at compile time.

        Args:
            source: What to copy: a tensor, a stage, or the name of either. A number picks one of the body's loads
                instead, which is copied, with any padding, in the order that this stage's axes walk it.

        Returns:
            The new stage.

        Example:
            panel = s[c].cache_read(b)
            panel.compute_at(s[c], panels)
        """
        self._refuse_inlined()
        if isinstance(source, int):
            copy = self._copy_load(source)
            self._record("cache_read", source, results=(copy,))
            return copy
        buffer = self._operand(source)
        if (update := update_of(self.compute)) and buffer == update.base.value:
            raise ScheduleError(f"{self} updates {buffer} where it lies, so it cannot read a copy of that")
        copy = self._add_producer("in", derived.copy_of(buffer))
        self.compute = derived.redirected(self.compute, buffer, copy.buffer.at(*copy.compute.axes))
        self._record("cache_read", buffer.name, results=(copy,))
        return copy

    def cache_factor(self, position: int) -> Stage:
        """Adds a stage that computes one factor of a sum of products, short of any widening, and has this one read it.

        Args:
            position: 0 for the first factor, or 1 for the second.

        Returns:
            The new stage. Its axes are those that the factor uses. The sum's come last, but for the result's last axis.

        Example:
            unpacked = s[c].cache_factor(1)
            unpacked.compute_at(s[c], panels)
        """
        self._refuse_inlined()
        body = self.compute.body
        if self.compute.reducer is not SUM or body.op != "mul" or position not in (0, 1):
            raise ScheduleError(f"{self} must be a sum of products, and the position 0 or 1, not {position!r}")
        factor = body.args[position]
        factor = factor.args[0] if factor.op == "cast" else factor
        copy = self._read_instead(factor, *derived.copy_of_factor(self.compute, factor))
        self._record("cache_factor", position, results=(copy,))
        return copy

    def cache_write(self) -> Stage:
        """Adds a stage that does this one's work. This one keeps its spatial loops, and only copies the result.

        Returns:
            The new stage, which starts with plain loops.

        Example:
            sums = s[c].cache_write()
            sums.compute_at(s[c], i)
        """
        self._refuse_handing_over(self._reduction_loops(), "cache_write")
        worker = self._add_producer("out", self.compute)
        self.compute = derived.copy_of(worker.buffer)
        self.reduce_axes = ()
        self.loops = self._spatial_loops()
        self._record("cache_write", results=(worker,))
        return worker

    def rfactor(self, axis: Axis) -> Stage:
        """Adds a stage that computes a partial result for each step of a reduction's loop.

        The new stage takes over the other reduction loops. This one keeps `axis`, to combine the partial results.

        Args:
            axis: A reduction loop.

        Returns:
            The new stage. Its first axis goes through the partial results, and can be parallel.

        Example:
            k_blocks, steps = s[c].split(k, 1024)
            partial = s[c].rfactor(k_blocks)
            partial.parallel(partial.axes[0])
        """
        axis = self._loop(axis)
        if not axis.is_reduction:
            raise ScheduleError(f"{axis} is not a reduction, and only {self._reduction_loops()} can be factored")
        others = [loop for loop in self._reduction_loops() if loop is not axis]
        self._refuse_handing_over(others, "rfactor")
        partial = self._add_producer("part", derived.partial_results(self.compute, self.reduce_axes, axis, others))
        self.compute = derived.combination_of(partial.buffer, self.compute.reducer)
        self.reduce_axes = (axis,)
        self.loops = [loop for loop in self.loops if loop not in others]
        # The loop is now an axis in its own right, whatever it was made from.
        axis.extent = partial.buffer.shape[0]
        axis.parent = None
        axis.members = ()
        self._record("rfactor", axis, results=(partial,))
        return partial

    def _copy_load(self, number: int) -> Stage:
        compute = self.compute
        load = derived.with_padding(compute, compute.loads[number]) if 0 <= number < len(compute.loads) else None
        if load is None or not derived.can_copy(compute, load):
            raise ScheduleError(f"{self} has no unconditional load number {number} among {compute.loads}")
        return self._read_instead(load, *derived.copy_of_load(compute, load))

    def _read_instead(self, part: Expr, copied: Compute, indices: Sequence[Expr]) -> Stage:
        """Adds a stage that computes a part of the body, which then reads that at `indices`."""
        copy = self._add_producer("in", copied)
        self.compute = derived.with_body(self.compute, Rewriter({part: copy.buffer.at(*indices)})(self.compute.body))
        return copy

    def _add_producer(self, role: str, compute: Compute) -> Stage:
        name = self.schedule.new_name(f"{self}_{role}")
        stage = Stage(self.schedule, Buffer(name, compute.shape, compute.dtype), compute)
        self.schedule.stages.insert(self.schedule.stages.index(self), stage)
        return stage

    def _mark(self, axis: Axis, kind: LoopKind, step: str, *arguments: str) -> None:
        axis = self._loop(axis)
        if axis.is_ordered and kind != "unrolled":
            raise ScheduleError(f"the steps of {axis} must run in turn, so it can be split or unrolled, but no more")
        axis.kind = kind
        axis.tensorization = None
        self._record(step, axis, *arguments)

    def _mark_for_intrinsic(self, axis: Axis, step: str) -> Axis:
        axis = self._loop(axis)
        sums = self._reduction_loops() if self.compute.reducer is SUM else []
        if axis not in sums:
            raise ScheduleError(f"{axis} is not the loop of a sum, and only {sums} can be a dot product")
        self._mark(axis, "unrolled", step)
        return axis

    def _record(self, step: str, *arguments: object, results: Sequence[object] = ()) -> None:
        new_stages = [StageDeclaration.of(result) for result in results if isinstance(result, Stage)]
        self.schedule.calls.append(StepCall(self, step, arguments, results, new_stages))

    # Look-ups

    def _spatial_loops(self) -> list[Axis]:
        return [loop for loop in self.loops if not loop.is_reduction]

    def _reduction_loops(self) -> list[Axis]:
        return [loop for loop in self.loops if loop.is_reduction]

    def _loop(self, key: Axis) -> Axis:
        """Returns the loop that a step names. Users may name a reduction's by its axis in the formula."""
        self._refuse_inlined()
        axis = self.schedule.axis_of(self, key)
        if axis not in self.loops:
            raise ScheduleError(f"{axis} is not a loop of {self}, whose loops are {self.loops}")
        return axis

    def _is_level(self, axis: Axis) -> bool:
        return any(level.axis is axis for level in self.schedule.levels())

    def _operand(self, source: Stage | Buffer | str) -> Buffer:
        name = source.name if isinstance(source, Stage | Buffer) else self.schedule.name_of(source)
        for operand in self.compute.operands:
            if operand.name == name:
                return operand
        raise ScheduleError(f"{self} does not read {name!r}, only {list(self.compute.operands)}")

    def _level(self, consumer: Stage, axis: Axis) -> Level:
        self._refuse_result("move inside another")
        return self._level_among(self.schedule.downstream(self), consumer, axis)

    def _level_among(self, consumers: Sequence[Stage], consumer: Stage, axis: Axis) -> Level:
        """Returns a level, unless no later step could make it legal. Bound inference checks the rest."""
        consumer = self.schedule.stage_of(consumer)
        axis = self.schedule.axis_of(consumer, axis)
        legal = [Level(stage, loop) for stage in consumers for loop in stage.loops if loop.kind != "vector"]
        if Level(consumer, axis) not in legal:
            raise ScheduleError(
                f"{axis} of {consumer} is no level for {self}, which needs a loop of {list(consumers)} that is not "
                f"vectorised; the legal levels are {legal}"
            )
        return Level(consumer, axis)

    # Checks

    def _refuse_reduction(self, axis: Axis) -> None:
        if self._loop(axis).is_reduction:
            raise ScheduleError(f"{axis} is a reduction, and only {self._spatial_loops()} can be parallel")

    def _refuse_used(self, loops: Sequence[Axis], advice: str) -> None:
        for loop in loops:
            if loop.kind != "serial" or self._is_level(loop):
                raise ScheduleError(f"{loop} is already marked or used as a level: {advice}")

    def _refuse_handing_over(self, loops: Sequence[Axis], step: str) -> None:
        """Refuses a step that replaces the body and some loops, if it would drop what earlier steps said about them."""
        self._refuse_inlined()
        self._refuse_ordered(step)
        self._refuse_used(loops, f"call {step} first")
        if self.prefetches or self.lookaheads or self.multiples:
            raise ScheduleError(f"{self} already prefetches or is padded: call {step} first")

    def _refuse_padding(self, multiples: tuple[int, ...]) -> None:
        self._refuse_result("be padded: call cache_write, and pad the new stage")
        roots = [*self.axes, *self.reduce_axes]
        if not derived.can_pad(self.compute) or self.multiples:
            raise ScheduleError(f"only a sum of products of two loads can be padded, and only once, not {self}")
        if set(self.loops) != set(roots) or self.storage or self.dense_axis:
            raise ScheduleError(f"{self} is already split, fused or laid out: pad it first")
        self._refuse_handing_over(roots, "pad")
        if len(multiples) != len(roots) or not all(type(n) is int and 1 <= n <= MAX_PADDING for n in multiples):
            raise ScheduleError(f"pad takes a number from 1 to {MAX_PADDING} for each of {roots}, not {multiples}")

    def _refuse_ordered(self, step: str) -> None:
        if is_ordered(self.compute):
            raise ScheduleError(f"{self} is a scan or a scatter, which {step} does not apply to")

    def _refuse_inlined(self) -> None:
        if self not in self.schedule.stages:
            raise ScheduleError(f"{self} is inlined, which leaves only {self.schedule.stages}")

    def _refuse_result(self, action: str) -> None:
        self._refuse_inlined()
        if self.buffer in self.schedule.kernel.results:
            raise ScheduleError(f"{self} is an output, so it cannot {action}")
        if update_of(self.compute) or self.updater is not None:
            raise ScheduleError(f"{self} is a part of a scatter, which works on a whole tensor, so it cannot {action}")


def _axes_of(name: str, compute: Compute) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """Returns the spatial axes and the reduction axes of a new stage."""
    axes = tuple(Axis(f"{name}_i{n}", size, is_reduction=False) for n, size in enumerate(compute.shape))
    reduce_axes = tuple(Axis(f"{name}_r{n}", size, is_reduction=True) for n, size in enumerate(compute.reduce_shape))
    if recurrence := recurrence_of(compute):
        axes[recurrence.axis].is_ordered = True
    if update := update_of(compute):
        for n in update.scattered_axes:
            axes[n].is_scattered = True
        for axis in reduce_axes:
            axis.is_ordered = True
    return axes, reduce_axes


def _factor_for(axis: Axis, nparts: int, factor: int | None) -> int:
    if factor is not None or not isinstance(nparts, Integral) or int(nparts) < 1:
        raise ScheduleError(f"a split takes either a factor or a positive nparts, but has {factor!r} and {nparts!r}")
    if not isinstance(axis.extent, int):
        raise ScheduleError(f"{axis} has the dynamic extent {axis.extent}, so split it by a factor, not by nparts")
    return max(ceil_div(axis.extent, int(nparts)), 1)
