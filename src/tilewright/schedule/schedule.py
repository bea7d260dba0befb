"""A schedule, and the steps that change it. No step changes what is computed, beyond the order of a reduction."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral

from tilewright.errors import ScheduleError
from tilewright.ir import scalar
from tilewright.ir.contraction import factors_of
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.expr import Expr, as_size, walk
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer, LoopKind
from tilewright.ir.reducer import SUM
from tilewright.ir.rewrite import Rewriter
from tilewright.schedule import derived
from tilewright.schedule.axes import Axis
from tilewright.schedule.calls import Naming, Step, StepCall, script

__all__ = ["Axis", "Level", "Schedule", "Stage", "is_conditional"]

MAX_FACTOR = 1 << 30
MAX_PADDING = 1024
MAX_PIPELINE_DEPTH = 8
BINDINGS: dict[str, LoopKind] = {
    **dict.fromkeys(("block", "blockIdx.x", "blockIdx.y", "blockIdx.z"), "parallel"),
    **dict.fromkeys(("thread", "threadIdx.x", "threadIdx.y", "threadIdx.z"), "thread"),
}
MAX_SPLITS = 48  # of a stage; lowering recurses on the depth of a nest


@dataclass(frozen=True)
class Level:
    """The inside of one loop of a stage."""

    stage: Stage
    axis: Axis

    def __repr__(self) -> str:
        return self.axis.name


@dataclass(eq=False, repr=False)
class Stage:
    """One compute of a kernel, with its loops and where it runs."""

    schedule: Schedule
    buffer: Buffer
    compute: Compute
    compute_level: Level | None = None  # None for the top of the kernel
    store_level: Level | None = None  # None for the same as `compute_level`
    storage: tuple[Axis, ...] | None = None
    prefetches: list[tuple[Stage, Level]] = field(default_factory=list)
    multiples: tuple[int, ...] = ()  # for each axis, what the regions that it computes are rounded to
    depth: int = 1  # how many steps of its level its memory holds

    def __post_init__(self) -> None:
        self.axes = tuple(Axis(f"{self.name}_i{n}", size, False) for n, size in enumerate(self.compute.shape))
        self.reduce_axes = tuple(
            Axis(f"{self.name}_r{n}", size, True) for n, size in enumerate(self.compute.reduce_shape)
        )
        self.loops = [*self.axes, *self.reduce_axes]
        self._splits = self._fusions = 0

    def __repr__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return self.buffer.name

    def split(self, axis: Axis, factor: int) -> tuple[Axis, Axis]:
        """An outer loop, and an inner one of `factor` steps. The last tile is cut short where that does not divide."""
        at = self._position(axis)
        if not isinstance(factor, Integral) or not 1 <= (factor := int(factor)) <= MAX_FACTOR:
            raise ScheduleError(f"a split's factor must be a positive whole number up to 2**30, but is {factor!r}")
        self._refuse_used([axis], "split it first")
        if self._splits == MAX_SPLITS:
            raise ScheduleError(f"{self} has been split {MAX_SPLITS} times, which is the limit")
        self._splits += 1
        outer = Axis(f"{axis}o", as_size(scalar.ceildiv(axis.extent, factor)), axis.is_reduction, axis)
        axis.parts, axis.factor = (outer, Axis(f"{axis}i", factor, axis.is_reduction, axis)), factor
        self.loops[at : at + 1] = axis.parts
        self._record("split", axis, factor, results=axis.parts)
        return axis.parts

    def fuse(self, *axes: Axis) -> Axis:
        """One loop in place of some neighbouring ones, given from the outermost."""
        places = [self._position(axis) for axis in axes]
        if len(axes) < 2 or places != list(range(places[0], places[0] + len(axes))):
            raise ScheduleError(f"only two or more neighbours in {self.loops} can be fused, not {list(axes)}")
        if len({axis.is_reduction for axis in axes}) > 1:
            raise ScheduleError(
                f"the loops to fuse must all be among {self._reductions()}, or none, but are {list(axes)}"
            )
        self._refuse_used(axes, "fuse it first")
        extent = scalar.product(axis.extent for axis in axes)
        fusion = Axis(f"{self}_f{self._fusions}", extent, axes[0].is_reduction, members=axes)
        self._fusions += 1
        for axis in axes:
            axis.fusion = fusion
        self.loops[places[0] : places[-1] + 1] = [fusion]
        self._record("fuse", *axes, results=(fusion,))
        return fusion

    def reorder(self, *axes: Axis) -> None:
        """Puts some loops in this order, in the places that they hold."""
        places = sorted(map(self._position, axes))
        if len(set(places)) < len(places):
            raise ScheduleError(f"a loop is repeated in {list(axes)}")
        if [self.loops[at] for at in places] != list(axes):
            for at, axis in zip(places, axes, strict=True):
                self.loops[at] = axis
            self._record("reorder", *axes)

    def parallel(self, axis: Axis) -> None:
        """Shares a loop among the threads, together with the parallel loops around it, which must be all of them."""
        self._refuse_reduction(axis)
        self._mark(axis, "parallel", "parallel")

    def bind(self, axis: Axis, index: str) -> None:
        """Shares a loop among a GPU's blocks ("block", which is `parallel`) or among a block's threads ("thread").

        CUDA's names, such as "threadIdx.x", mean the same: the loops bound either way count as one, the innermost
        fastest. A stage that is computed in a block, outside all thread loops, is kept in shared memory.
        """
        if not isinstance(index, str) or index not in BINDINGS:
            raise ScheduleError(f"a loop can be bound to one of {list(BINDINGS)}, not {index!r}")
        if BINDINGS[index] == "parallel":
            self._refuse_reduction(axis)
        self._mark(axis, BINDINGS[index], "bind", index)

    def unroll(self, axis: Axis) -> None:
        self._mark(axis, "unrolled", "unroll")

    def tensorize(self, axis: Axis) -> None:
        """Takes all the steps of a sum's loop with one matrix instruction of the target.

        On a CPU the loop goes just outside the vector loop. On a GPU it goes just outside a thread's two rows and two
        columns. If no instruction fits the loops, types and layouts, compiling fails with the reason.

        Example:
            steps, step = s[c].split(k, 4)
            s[c].reorder(steps, step, lanes)
            s[c].vectorize(lanes)
            s[c].tensorize(step)
        """
        self._mark_for_intrinsic(axis, "tensorize")
        axis.tensorization = "required"

    def dot(self, axis: Axis) -> None:
        """Does what `tensorize` does where an instruction fits, and otherwise unrolls the loop. It suits any target."""
        self._mark_for_intrinsic(axis, "dot")
        axis.tensorization = "optional"

    def vectorize(self, axis: Axis) -> None:
        """Runs the innermost loop as vectors, as many as it takes. A reduction gets a partial result for each lane."""
        self._position(axis)
        if any(level.axis is axis for level in self.schedule.levels()):
            raise ScheduleError(f"{axis} is used as a level, so it cannot be vectorised: use a loop around it for that")
        self._mark(axis, "vector", "vectorize")

    def compute_at(self, consumer: Stage, axis: Axis) -> None:
        """Computes, in each step of a consumer's loop, just what that step needs."""
        self.compute_level = self._level(consumer, axis)
        self._record("compute_at", consumer, axis)

    def store_at(self, consumer: Stage, axis: Axis) -> None:
        """Allocates the stage's memory at a level around the one where it is computed."""
        self.store_level = self._level(consumer, axis)
        self._record("store_at", consumer, axis)

    def store_as(self, *axes: Axis) -> None:
        """Lays the stage out in memory with one dimension for each part of each axis. Tiles are padded with zeros."""
        spatial = [leaf for axis in self.axes for leaf, _ in axis.leaves()]
        self._refuse_result("change its layout")
        if len(axes) != len(spatial) or set(axes) != set(spatial):
            raise ScheduleError(f"the layout of {self} must list each of {spatial} once, but is {list(axes)}")
        self.storage = axes
        self._record("store_as", *axes)

    def pad(self, *multiples: int) -> None:
        """Rounds a sum of products up to whole tiles, so that no loop is cut short. It takes a multiple for each axis,
        and then each reduction axis, and comes before the other steps. Reads beyond the old ends give zero."""
        self._refuse_result("be padded: call cache_write, and pad the new stage")
        roots = [*self.axes, *self.reduce_axes]
        if self.compute.reducer is not SUM or factors_of(self.compute.body) is None or self.multiples:
            raise ScheduleError(f"only a sum of products of two loads can be padded, and only once, not {self}")
        if set(self.loops) != set(roots) or self.storage:
            raise ScheduleError(f"{self} is already split, fused or laid out: pad it first")
        self._refuse_handing_over(roots, "pad")
        if len(multiples) != len(roots) or not all(type(n) is int and 1 <= n <= MAX_PADDING for n in multiples):
            raise ScheduleError(f"pad takes a number from 1 to {MAX_PADDING} for each of {roots}, not {multiples}")
        self.compute, self.multiples = derived.padded(self.compute, multiples), multiples[: len(self.axes)]
        for axis, size in zip(roots, self.compute.shape + self.compute.reduce_shape, strict=True):
            axis.extent = size
        larger = self.buffer._replace(shape=self.compute.shape)
        for consumer in self.schedule.consumers(self):
            consumer.compute = derived.redirected(consumer.compute, self.buffer, larger.at(*axes_of(self.buffer.shape)))
        self.buffer = larger
        self._record("pad", *multiples)

    def pipeline(self, depth: int = 2) -> None:
        """Has a GPU fill this stage's shared memory for later steps of its level while it works on the present one.
        The memory holds `depth` steps: 2 is double buffering."""
        self._refuse_result("be pipelined")
        if type(depth) is not int or not 1 <= depth <= MAX_PIPELINE_DEPTH:
            raise ScheduleError(f"a pipeline's depth must be from 1 to {MAX_PIPELINE_DEPTH}, but is {depth!r}")
        self.depth = depth
        self._record("pipeline", depth)

    def compute_inline(self) -> None:
        """Substitutes the stage into its consumers."""
        self._refuse_result("be inlined")
        is_prefetched = any(source is self for stage in self.schedule.stages for source, _ in stage.prefetches)
        if self.compute.reducer or is_prefetched or any(level.stage is self for level in self.schedule.levels()):
            raise ScheduleError(f"{self} is a reduction, is prefetched or holds other stages, so it cannot be inlined")
        for consumer in self.schedule.consumers(self):
            consumer.compute = derived.redirected(consumer.compute, self.buffer, self.compute.body)
        self.schedule.stages.remove(self)
        self._record("compute_inline")

    def cache_read(self, source: Stage | Buffer | str | int) -> Stage:
        """A new stage that copies a stage or an input, for this one to read instead.

        A number picks one of the body's loads, which is copied, with any padding, in the order that this stage's
        axes walk it.
        A copy of weights that stays at the top of the kernel is made once, at compile time.
        """
        self._refuse_inlined()
        compute = self.compute
        if isinstance(source, int):
            load = derived.with_padding(compute, compute.loads[source]) if 0 <= source < len(compute.loads) else None
            if load is None or is_conditional(compute.body, load):
                raise ScheduleError(f"{self} has no unconditional load number {source} among {compute.loads}")
            copied, indices = derived.copy_of_load(compute, load)
            copy = self._add_producer("in", copied)
            self.compute = derived.with_body(compute, Rewriter({load: copy.buffer.at(*indices)})(compute.body))
        else:
            buffer = self._operand(source)
            copy, source = self._add_producer("in", derived.copy_of(buffer)), buffer.name
            self.compute = derived.redirected(compute, buffer, copy.buffer.at(*copy.compute.axes))
        self._record("cache_read", source, results=(copy,))
        return copy

    def cache_write(self) -> Stage:
        """A new stage, of plain loops, that does this one's work. This one keeps its spatial loops, and only copies."""
        self._refuse_handing_over(self._reductions(), "cache_write")
        worker = self._add_producer("out", self.compute)
        self.compute, self.reduce_axes = derived.copy_of(worker.buffer), ()
        self.loops = [loop for loop in self.loops if not loop.is_reduction]
        self._record("cache_write", results=(worker,))
        return worker

    def rfactor(self, axis: Axis) -> Stage:
        """A new stage with a partial result for each step of a reduction's loop, along its first axis, which can be
        parallel. It takes over the other reduction loops, and leaves this stage `axis` to combine the results."""
        self._position(axis)
        if not axis.is_reduction:
            raise ScheduleError(f"{axis} is not a reduction, and only {self._reductions()} can be factored")
        others = [loop for loop in self._reductions() if loop is not axis]
        self._refuse_handing_over(others, "rfactor")
        partial = self._add_producer("part", derived.partial_results(self.compute, self.reduce_axes, axis, others))
        self.compute, self.reduce_axes = derived.combination_of(partial.buffer, self.compute.reducer), (axis,)
        axis.extent, axis.parent, axis.members = partial.buffer.shape[0], None, ()
        self.loops = [loop for loop in self.loops if loop not in others]
        self._record("rfactor", axis, results=(partial,))
        return partial

    def prefetch(self, source: Stage, around: Stage, axis: Axis) -> None:
        """During each step of a loop, fetches bit by bit the part of `source` that follows what this stage reads."""
        self._refuse_inlined()
        if source not in (producers := self.schedule.producers(self)):
            raise ScheduleError(f"{self} can prefetch only what it reads, of the stages {producers}, not {source}")
        level = self._level_among([self, *self.schedule.downstream(self)], around, axis)
        self.prefetches.append((source, level))
        self._record("prefetch", source, around, axis)

    def _reductions(self) -> list[Axis]:
        return [loop for loop in self.loops if loop.is_reduction]

    def _operand(self, source: Stage | Buffer | str) -> Buffer:
        name = source.name if isinstance(source, Stage | Buffer) else self.schedule.name_of(source)
        for operand in self.compute.operands:
            if operand.name == name:
                return operand
        raise ScheduleError(f"{self} does not read {name!r}, only {list(self.compute.operands)}")

    def _add_producer(self, role: str, compute: Compute) -> Stage:
        name = self.schedule.new_name(f"{self}_{role}")
        stage = Stage(self.schedule, Buffer(name, compute.shape, compute.dtype), compute)
        self.schedule.stages.insert(self.schedule.stages.index(self), stage)
        return stage

    def _position(self, axis: Axis) -> int:
        self._refuse_inlined()
        if axis not in self.loops:
            raise ScheduleError(f"{axis} is not a loop of {self}, whose loops are {self.loops}")
        return self.loops.index(axis)

    def _mark(self, axis: Axis, kind: LoopKind, step: str, *arguments: str) -> None:
        self._position(axis)
        axis.kind, axis.tensorization = kind, None
        self._record(step, axis, *arguments)

    def _mark_for_intrinsic(self, axis: Axis, step: str) -> None:
        self._position(axis)
        if not axis.is_reduction or self.compute.reducer is not SUM:
            sums = self._reductions() if self.compute.reducer is SUM else []
            raise ScheduleError(f"{axis} is not the loop of a sum, and only {sums} can be a dot product")
        self._mark(axis, "unrolled", step)

    def _level(self, consumer: Stage, axis: Axis) -> Level:
        self._refuse_result("move inside another")
        return self._level_among(self.schedule.downstream(self), consumer, axis)

    def _level_among(self, consumers: Sequence[Stage], consumer: Stage, axis: Axis) -> Level:
        """Refuses the levels that no later step could make legal. `Bounds` checks the rest."""
        legal = [Level(stage, loop) for stage in consumers for loop in stage.loops if loop.kind != "vector"]
        if Level(consumer, axis) not in legal:
            raise ScheduleError(
                f"{axis} of {consumer} is no level for {self}, which needs a loop of {list(consumers)} that is not "
                f"vectorised; the legal levels are {legal}"
            )
        return Level(consumer, axis)

    def _refuse_reduction(self, axis: Axis) -> None:
        self._position(axis)
        if axis.is_reduction:
            raise ScheduleError(
                f"{axis} is a reduction, and only {[a for a in self.loops if not a.is_reduction]} can be parallel"
            )

    def _refuse_used(self, loops: Sequence[Axis], advice: str) -> None:
        for loop in loops:
            if loop.kind != "serial" or any(level.axis is loop for level in self.schedule.levels()):
                raise ScheduleError(f"{loop} is already marked or used as a level: {advice}")

    def _refuse_handing_over(self, loops: Sequence[Axis], step: str) -> None:
        """A step that moves the body and some loops to a new stage would drop what was said about them."""
        self._refuse_inlined()
        self._refuse_used(loops, f"call {step} first")
        if self.prefetches or self.multiples:
            raise ScheduleError(f"{self} already prefetches or is padded: call {step} first")

    def _refuse_inlined(self) -> None:
        if self not in self.schedule.stages:
            raise ScheduleError(f"{self} is inlined, which leaves only {self.schedule.stages}")

    def _refuse_result(self, action: str) -> None:
        self._refuse_inlined()
        if self.buffer in self.schedule.kernel.results:
            raise ScheduleError(f"{self} is an output, so it cannot {action}")

    def _record(self, step: str, *arguments: object, results: Sequence[object] = ()) -> None:
        new_stage = next((made.naming() for made in results if isinstance(made, Stage)), None)
        self.schedule.calls.append(StepCall(self, step, arguments, results, new_stage))

    @property
    def is_packing(self) -> bool:
        """Whether it only rearranges weights, which is done once, at compile time."""
        is_inner = self.compute_level is None and self.buffer not in self.schedule.kernel.results
        return is_inner and derived.rearranges_weights(self.compute)

    def naming(self) -> Naming:
        return Naming(self, self.axes, self.reduce_axes)


class Schedule:
    """Starts as plain loops, one stage after another. It prints as the Python that rebuilds it from such an `s`."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.stages = [Stage(self, buffer, compute) for buffer, compute in kernel.stages]
        self.calls: list[StepCall] = []
        self._names = {buffer.name for buffer in (*kernel.operands, *dict(kernel.stages))}
        self._namings = [stage.naming() for stage in self.stages]

    @property
    def steps(self) -> list[Step]:
        """The schedule as JSON can hold it, for `trace.replay`."""
        return [call.step for call in self.calls]

    def name_of(self, key: str) -> str:
        """The name of the buffer that a user means. `te.Schedule` also knows them by their tensors."""
        return key

    def __getitem__(self, name: str) -> Stage:
        for stage in self.stages:
            if stage.name == name:
                return stage
        raise ScheduleError(f"there is no stage {name!r}, only {self.stages}")

    def __str__(self) -> str:
        return script(self._namings, self.calls)

    def consumers(self, producer: Stage) -> list[Stage]:
        return [stage for stage in self.stages if producer.buffer in stage.compute.body.sources]

    def producers(self, consumer: Stage) -> list[Stage]:
        return [stage for stage in self.stages if stage.buffer in consumer.compute.body.sources]

    def downstream(self, producer: Stage) -> list[Stage]:
        """The stages that read one, directly or not."""
        reached = {producer.buffer}
        for stage in self.stages:
            if not reached.isdisjoint(stage.compute.body.sources):
                reached.add(stage.buffer)
        return [stage for stage in self.stages if stage.buffer in reached and stage is not producer]

    def new_name(self, stem: str) -> str:
        name = next(f"{stem}{n}" for n in itertools.count() if f"{stem}{n}" not in self._names)
        self._names.add(name)
        return name

    def levels(self) -> Iterator[Level]:
        for stage in self.stages:
            yield from filter(None, (stage.compute_level, stage.store_level))
            yield from (level for _, level in stage.prefetches)


def is_conditional(body: Expr, load: Expr) -> bool:
    """Whether a load stands under a `where`, which may be all that keeps it in range."""
    return any(load in walk(*e.args[1:]) for e in walk(body) if e.op == "select")
