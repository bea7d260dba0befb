"""A schedule, and the steps that change it. No step changes what is computed, beyond the order of a reduction."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tilewright.errors import ScheduleError
from tilewright.ir import scalar
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.expr import Expr, Size, as_size, loads, walk
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer, LoopKind
from tilewright.ir.rewrite import Rewriter, renaming
from tilewright.schedule.calls import Call, Naming, Step, script


@dataclass(eq=False)
class Axis:
    """An axis of a stage, or a part of one. Those that are not split further are the stage's loops."""

    name: str
    extent: Size
    is_reduction: bool
    parent: Axis | None = None
    parts: tuple[Axis, Axis] | None = None
    factor: int = 0  # the extent of the inner part
    kind: LoopKind = "serial"

    def __repr__(self) -> str:
        return self.name

    def leaves(self, stride: int = 1) -> Iterator[tuple[Axis, int]]:
        """The loops that make up this axis, each with how far a step of it moves the axis."""
        if self.parts is None:
            yield self, stride
        else:
            yield from self.parts[0].leaves(stride * self.factor)
            yield from self.parts[1].leaves(stride)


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

    def __post_init__(self) -> None:
        self.axes = tuple(Axis(f"{self.name}_i{n}", size, False) for n, size in enumerate(self.compute.shape))
        self.reduce_axes = tuple(
            Axis(f"{self.name}_r{n}", size, True) for n, size in enumerate(self.compute.reduce_shape)
        )
        self.loops = [*self.axes, *self.reduce_axes]

    def __repr__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return self.buffer.name

    def split(self, axis: Axis, factor: int) -> tuple[Axis, Axis]:
        """An outer loop, and an inner one of `factor` steps. The last tile is cut short where that does not divide."""
        at = self._position(axis)
        if not isinstance(factor, int) or factor < 1:
            raise ScheduleError(f"a split's factor must be a positive whole number, but is {factor!r}")
        if (
            axis.kind != "serial"
            or any(level.axis is axis for level in self.schedule.levels())
            or axis in (self.storage or ())
        ):
            raise ScheduleError(f"{axis} is already marked or used as a level: split it first")
        outer = Axis(f"{axis}o", as_size(scalar.ceildiv(axis.extent, factor)), axis.is_reduction, axis)
        axis.parts, axis.factor = (outer, Axis(f"{axis}i", factor, axis.is_reduction, axis)), factor
        self.loops[at : at + 1] = axis.parts
        self._record("split", axis, factor, results=axis.parts)
        return axis.parts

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
        """Shares a loop among the threads, together with the parallel loops around it."""
        if axis.is_reduction:
            raise ScheduleError(
                f"{axis} is a reduction, and only {[a for a in self.loops if not a.is_reduction]} can be parallel"
            )
        self._mark(axis, "parallel", "parallel")

    def unroll(self, axis: Axis) -> None:
        self._mark(axis, "unrolled", "unroll")

    def vectorize(self, axis: Axis) -> None:
        """Runs the innermost loop as vectors, as many as it takes. A reduction gets a partial result for each lane."""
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
        """Lays the stage out in memory with one dimension for each spatial loop. Tiles are padded with zeros."""
        spatial = [axis for axis in self.loops if not axis.is_reduction]
        self._refuse_result("change its layout")
        if len(axes) != len(spatial) or set(axes) != set(spatial):
            raise ScheduleError(f"the layout of {self} must list each of {spatial} once, but is {list(axes)}")
        self.storage = axes
        self._record("store_as", *axes)

    def compute_inline(self) -> None:
        """Substitutes the stage into its consumers."""
        self._refuse_result("be inlined")
        is_prefetched = any(source is self for stage in self.schedule.stages for source, _ in stage.prefetches)
        if self.compute.combiner or is_prefetched or any(level.stage is self for level in self.schedule.levels()):
            raise ScheduleError(f"{self} is a reduction, is prefetched or holds other stages, so it cannot be inlined")

        def read(source: Buffer, indices: list[Expr]) -> Expr:
            if source != self.buffer:
                return scalar.load(source, indices)
            return renaming(self.compute.axes, indices)(self.compute.body)

        for consumer in self.schedule.consumers(self):
            consumer._rewrite(Rewriter(read=read))
        self.schedule.stages.remove(self)
        self._record("compute_inline")

    def cache_read(self, read: int) -> Stage:
        """A new stage that copies what the body's `read`-th load takes, indexed by the axes that it uses, the reduced
        ones just before the last spatial one. Such a copy of weights is made once, at compile time."""
        self._refuse_inlined()
        compute = self.compute
        if (
            not isinstance(read, int)
            or not 0 <= read < len(compute.loads)
            or is_conditional(compute.body, load := compute.loads[read])
        ):
            raise ScheduleError(f"{self} has no unconditional load number {read} among {compute.loads}")
        spatial = [axis for axis in compute.axes if axis in load.variables]
        used = [*spatial[:-1], *(axis for axis in compute.reduce_axes if axis in load.variables), *spatial[-1:]]
        shape = tuple(axis.extent for axis in used)
        body = renaming(used, axes_of(shape))(load)
        name = f"{self.name}_in{sum(stage.name.startswith(f'{self.name}_in') for stage in self.schedule.stages)}"
        copy = Stage(self.schedule, Buffer(name, shape, load.dtype), _closed(Compute((), shape, body)))
        self.schedule.stages.insert(self.schedule.stages.index(self), copy)
        self._rewrite(Rewriter({load: copy.buffer.at(*used)}))
        self._record("cache_read", read, results=(copy,))
        return copy

    def prefetch(self, source: Stage, around: Stage, axis: Axis) -> None:
        """During each step of a loop, fetches bit by bit the part of `source` that follows what this stage reads."""
        self._refuse_inlined()
        source._refuse_inlined()
        around._position(axis)
        self.prefetches.append((source, Level(around, axis)))
        self._record("prefetch", source, around, axis)

    def _rewrite(self, change: Rewriter) -> None:
        old = self.compute
        self.compute = _closed(Compute((), old.shape, change(old.body), old.reduce_shape, old.combiner))

    def _position(self, axis: Axis) -> int:
        self._refuse_inlined()
        if axis not in self.loops:
            raise ScheduleError(f"{axis} is not a loop of {self}, whose loops are {self.loops}")
        return self.loops.index(axis)

    def _mark(self, axis: Axis, kind: LoopKind, step: str) -> None:
        self._position(axis)
        axis.kind = kind
        self._record(step, axis)

    def _level(self, consumer: Stage, axis: Axis) -> Level:
        self._refuse_result("move inside another")
        consumer._position(axis)
        return Level(consumer, axis)

    def _refuse_inlined(self) -> None:
        if self not in self.schedule.stages:
            raise ScheduleError(f"{self} is inlined, which leaves only {self.schedule.stages}")

    def _refuse_result(self, action: str) -> None:
        self._refuse_inlined()
        if self.buffer in self.schedule.kernel.results:
            raise ScheduleError(f"{self} is an output, so it cannot {action}")

    def _record(self, step: str, *arguments: object, results: Sequence[object] = ()) -> None:
        new_stage = next((made.naming() for made in results if isinstance(made, Stage)), None)
        self.schedule.calls.append(Call(self, step, arguments, results, new_stage))

    def naming(self) -> Naming:
        return Naming(self, self.axes, self.reduce_axes)


class Schedule:
    """Starts as plain loops, one stage after another. It prints as the Python that rebuilds it from such an `s`."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.stages = [Stage(self, buffer, compute) for buffer, compute in kernel.stages]
        self.calls: list[Call] = []
        self._namings = [stage.naming() for stage in self.stages]

    @property
    def steps(self) -> list[Step]:
        """The schedule as JSON can hold it, for `trace.replay`."""
        return [call.step for call in self.calls]

    def __getitem__(self, name: str) -> Stage:
        for stage in self.stages:
            if stage.name == name:
                return stage
        raise ScheduleError(f"there is no stage {name!r}, only {self.stages}")

    def __str__(self) -> str:
        return script(self._namings, self.calls)

    def consumers(self, producer: Stage) -> list[Stage]:
        return [stage for stage in self.stages if producer.buffer in stage.compute.body.sources]

    def levels(self) -> Iterator[Level]:
        for stage in self.stages:
            yield from filter(None, (stage.compute_level, stage.store_level))
            yield from (level for _, level in stage.prefetches)


def is_conditional(body: Expr, load: Expr) -> bool:
    """Whether a load stands under a `where`, which may be all that keeps it in range."""
    return any(load in loads(*e.args[1:]) for e in walk(body) if e.op == "select")


def _closed(compute: Compute) -> Compute:
    operands = tuple(dict.fromkeys(load.value for load in compute.loads))
    return Compute(operands, compute.shape, compute.body, compute.reduce_shape, compute.combiner)
