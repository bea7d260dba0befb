"""Seeded random kernels of several stages, and random legal schedules for them.

Every value is a whole number that float32 holds exactly, so any order of summing gives the same bits.
"""

import contextlib
import math

import numpy as np

from tilewright.codegen.kernels import lower_schedule
from tilewright.errors import ScheduleError
from tilewright.ir import builder, scalar
from tilewright.ir.definitions import Compute, axes_of, operand
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INDEX, INT8, INT32
from tilewright.ir.expr import TRUE, index, loads, symbol
from tilewright.ir.graph import Graph
from tilewright.ir.kernel import Kernel, reading
from tilewright.ir.loops import Buffer
from tilewright.ir.reducer import MAXIMUM, SUM
from tilewright.schedule.bounds import Bounds
from tilewright.schedule.derived import is_conditional
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.trace import replay

SYMBOLS = symbol("n"), symbol("m")
LARGEST_INPUT = 3
LARGEST_READ = 40
MAX_COPIES = 12  # of a body, by unrolling
MAX_LANES = 40


class RandomKernel:
    """`graph` has the kernel as its one node, and `ungrouped` has a node for each stage."""

    def __init__(self, rng):
        self._rng = rng
        self._dtype = rng.choice([FLOAT32, FLOAT32, FLOAT32, INT32, FLOAT64])
        choices = [1, 2, 3, 5, 7, 13, 16, 17, 37, *SYMBOLS * rng.choice([0, 0, 3]), *[0] * (rng.random() < 0.3)]
        self._extents = rng.choices(choices, k=3)
        operands = [Buffer(f"a{n}", self._shape(), self._dtype) for n in range(2)]
        known = tuple(size if isinstance(size, int) else 5 for size in self._shape())
        operands.append(Buffer("a2", known, self._dtype, "constant"))
        self._largest = dict.fromkeys(operands, LARGEST_INPUT)
        stages = tuple(self._stage(f"t{n}") for n in range(rng.randint(2, 5)))
        read = {source for _, compute in stages for source in compute.operands}
        results = tuple(buffer for buffer, _ in stages if buffer not in read or rng.random() < 0.1)
        self.kernel = Kernel(tuple(operands), stages, results)
        with builder.scope() as scope:
            fed = [builder.placeholder(b.name, b.shape, b.dtype) for b in operands[:2]]
            inputs = (*fed, builder.placeholder("sizes", SYMBOLS, INT8))
            tensors = dict(zip(operands, [*fed, builder.constant(self._values(known))], strict=True))
            self.graph = Graph(inputs, builder.emit(self.kernel, list(tensors.values())).outputs, tuple(scope.effects))
            for buffer, compute in stages:
                sources = [tensors[source] for source in compute.operands]
                closed = reading(compute, [operand(n, tensor) for n, tensor in enumerate(sources)])
                tensors[buffer] = builder.emit(closed, sources).output
            self.ungrouped = Graph(inputs, tuple(tensors[result] for result in results), tuple(scope.effects))

    def feeds(self):
        sizes = {size: self._rng.choice([0, 1, 2, 5, 8, 19, 33]) for size in SYMBOLS}
        shapes = [[sizes.get(size, size) for size in tensor.shape] for tensor in self.graph.inputs]
        return [*map(self._values, shapes[:2]), np.zeros(shapes[2], np.int8)]

    def _values(self, shape):
        values = np.random.default_rng(self._rng.getrandbits(32)).integers(-LARGEST_INPUT, LARGEST_INPUT + 1, shape)
        return values.astype(self._dtype.numpy)

    def _shape(self, ranks=(1, 2, 2, 2, 3)):
        return tuple(self._rng.sample(self._extents, self._rng.choice(ranks)))

    def _stage(self, name):
        rng, shape = self._rng, self._shape((0, 1, 1, 2, 2, 2, 2, 3, 3))
        reducer = rng.choice([None, None, None, SUM, SUM, MAXIMUM])
        reduce_shape = (*self._shape((1,)), *[3] * (rng.random() < 0.3)) if reducer else ()
        axes = list(zip(axes_of(shape) + axes_of(reduce_shape, "r"), shape + reduce_shape, strict=True))
        sources = [list(self._largest)[-1], *rng.choices(list(self._largest), k=rng.choice([0, 1, 1, 2]))]
        (body, largest), *others = (self._read(source, axes) for source in sources)
        for n, (value, most) in enumerate(others):
            is_product = n == 0 and rng.random() < 0.5
            body, largest = (body * value, largest * most) if is_product else (body - value, largest + most)
        buffer = Buffer(name, shape, self._dtype)
        self._largest[buffer] = math.inf if reducer is MAXIMUM else largest * self._count(reduce_shape)
        operands = tuple(dict.fromkeys(load.value for load in loads(body)))
        return buffer, Compute(operands, shape, body, reduce_shape, reducer)

    def _count(self, shape):
        return math.prod(size if isinstance(size, int) else 33 for size in shape)

    def _read(self, source, axes):
        """An element of `source`, or padding, and a bound on its magnitude."""
        indices = [self._index(size, axes) for size in source.shape]
        value = scalar.where(scalar.all_of(map(scalar.within, indices, source.shape)), source.at(*indices), 1)
        if self._largest[source] > LARGEST_READ:
            return scalar.clamp(value, -LARGEST_READ, LARGEST_READ), LARGEST_READ
        return value, max(self._largest[source], 1)

    def _index(self, size, axes):
        rng = self._rng
        matching = [axis for axis, extent in axes if extent == size]
        if matching and rng.random() < 0.65:
            return rng.choice(matching)
        anything = [axis for axis, _ in axes] or [index(0)]
        i, j, shift = rng.choice(matching or anything), rng.choice(anything), rng.randint(-2, 2)
        table = next(iter(self._largest))
        looked_up = scalar.cast(table.at(*[j] * len(table.shape)), INDEX)
        return rng.choice(
            [
                i + shift,
                i * 2 + shift,
                i + j - 1,
                size - 1 - i,
                i // 2,
                (i + shift) % 3,
                scalar.clamp(i + shift, 0, size - 1),
                index(abs(shift)),
                scalar.where(scalar.all_of(j < extent for extent in table.shape), looked_up, 0),
            ]
        )


def random_schedule(kernel, rng):
    schedule = Schedule(kernel)
    for stage in list(schedule.stages):
        _restructure(stage, rng)
    for stage in reversed(schedule.stages):
        is_inner = stage.buffer not in kernel.results
        around = _place(stage, rng) if is_inner else []
        _reshape(stage, rng)
        _mark(stage, rng, around)
        if is_inner and rng.random() < 0.3:
            spatial = [leaf for axis in stage.axes for leaf, _ in axis.leaves()]
            stage.store_as(*rng.sample(spatial, len(spatial)))
        elif is_inner and len(stage.axes) > 2 and rng.random() < 0.5:
            stage.store_densely(rng.choice(stage.axes[1:-1]))
        loops = [loop for loop in stage.loops if loop.kind != "vector"]
        if loops and (sources := schedule.producers(stage)) and rng.random() < 0.2:
            stage.prefetch(rng.choice(sources), stage, rng.choice(loops))
    return schedule


def disturbed(schedule, rng, target):
    """The schedule with whichever of some blind changes to its steps are accepted."""
    for _ in range(10):
        steps, stage, other = schedule.steps, *rng.choices(schedule.stages, k=2)
        mine, theirs = ([loop.name for loop in one.loops] or [""] for one in (stage, other))
        step = rng.choice(
            [
                (rng.choice(["parallel", "vectorize", "rfactor"]), rng.choice(mine)),
                (rng.choice(["cache_write", "compute_inline"]),),
                (rng.choice(["compute_at", "store_at"]), other.name, rng.choice(theirs)),
                ("split", rng.choice(mine), 3),
                ("fuse", *mine[rng.randrange(len(mine)) :][:2]),
                ("reorder", *rng.sample(mine, len(mine))),
                ("cache_read", rng.choice([other.name, 0])),
                ("prefetch", rng.choice(schedule.stages).name, other.name, rng.choice(theirs)),
            ]
        )
        if steps and rng.random() < 0.3:
            del steps[rng.randrange(len(steps))]
        with contextlib.suppress(ScheduleError):
            lower_schedule(changed := replay(schedule.kernel, [*steps, (stage.name, *step)]), target)
            schedule = changed
    return schedule


def _restructure(stage, rng):
    """Takes the steps that remove or add stages."""
    compute = stage.compute
    if stage.buffer not in stage.schedule.kernel.results and not compute.reducer and rng.random() < 0.15:
        stage.compute_inline()
        return
    plain = [n for n, load in enumerate(compute.loads) if not is_conditional(compute.body, load)]
    if compute.operands and rng.random() < 0.3:
        stage.cache_read(rng.choice([*plain, *compute.operands]))
    while rng.random() < 0.25:
        _reshape(stage, rng)
        reductions = [loop for loop in stage.loops if loop.is_reduction]
        made = stage.rfactor(rng.choice(reductions)) if reductions and rng.random() < 0.7 else stage.cache_write()
        stage = rng.choice([stage, made])


def _place(stage, rng):
    """Perhaps moves a stage inside a loop around all its consumers. Returns the loops that it is then in."""
    bounds = Bounds(stage.schedule)
    first, *others = [bounds.loops_around(consumer) for consumer in stage.schedule.consumers(stage)] or [[]]
    legal = [level for level in first if all(level in path for path in others) and level.axis.kind != "vector"]
    if not legal or rng.random() < 0.2:
        return []
    outermost = max((n for n, level in enumerate(legal) if level.axis.kind == "parallel"), default=0)
    path = legal[: rng.randint(outermost + 1, len(legal))]
    stage.compute_at(path[-1].stage, path[-1].axis)
    if rng.random() < 0.3:
        level = rng.choice(path[outermost:])
        stage.store_at(level.stage, level.axis)
    return path


def _reshape(stage, rng):
    for _ in range(rng.randrange(5) if stage.loops else 0):
        at = rng.randrange(len(stage.loops))
        neighbours = stage.loops[at : at + rng.choice([2, 2, 3])]
        if len(neighbours) > 1 and len({loop.is_reduction for loop in neighbours}) == 1 and rng.random() < 0.5:
            stage.fuse(*neighbours)
        else:
            stage.split(stage.loops[at], rng.choice([1, 2, 3, 4, 5, 8, 16, 24]))
        if rng.random() < 0.4:
            stage.reorder(*rng.sample(stage.loops, len(stage.loops)))


def _mark(stage, rng, around):
    nest = Bounds(stage.schedule).nests[stage]
    copies = math.prod(max(level.axis.extent, 1) for level in around if level.axis.kind == "unrolled")
    can_share = not around
    for loop in stage.loops:
        is_short = isinstance(loop.extent, int) and loop.extent <= MAX_LANES
        can_share = can_share and not loop.is_reduction and rng.random() < 0.5
        if can_share:
            stage.parallel(loop)
        elif is_short and loop is stage.loops[-1] and nest.guard(loop, stage.loops[:-1]) is TRUE and rng.random() < 0.6:
            stage.vectorize(loop)
        elif is_short and copies * loop.extent <= MAX_COPIES and rng.random() < 0.3:
            stage.unroll(loop)
            copies *= max(loop.extent, 1)
