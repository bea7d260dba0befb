"""At any sizes, a fused kernel's work and scratch memory stay in proportion to the unfused graph's.

The loops themselves are counted here, so nothing relies on the compiler's own estimates. Set RANDOM_CHAINS to try more
seeds.
"""

import math
import os
import random

import numpy as np
import pytest
from reference import parse
from small_network import built, with_weights

import tilewright as tw
from tilewright.codegen.kernels import lower_schedule
from tilewright.driver.recorded import Recorded
from tilewright.driver.records import kernel_key
from tilewright.ir.expr import index, symbols_in
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Allocate, For, Store, children
from tilewright.ir.rewrite import substitute
from tilewright.runtime.targets import parse_target
from tilewright.schedule.default import default_schedule
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.redundancy import repeats_work
from tilewright.schedule.schedule import Schedule

SEEDS = range(int(os.environ.get("RANDOM_CHAINS", "8")))
TARGET = parse_target("haswell", 2)
CHANNELS = 8
SMALL, LARGE = 1 << 9, 1 << 17
MAX_RISE = 3  # from the small sizes to the large, where work that is quadratic rises 256 times

# Each keeps the shape (n, CHANNELS, h, w), or scales the last two sizes.
LAYERS = [
    "{y} = Conv({x}, pointwise)",
    "{y} = Conv<pads=[1,1,1,1]>({x}, window)",
    "{y} = Conv<pads=[1,1,1,1], strides=[2,2]>({x}, window)",
    "{y} = MaxPool<kernel_shape=[2,2], strides=[2,2]>({x})",
    "{y} = InstanceNormalization({x}, gain, gain)",
    "{y} = Softmax<axis=2>({x})",
    "{y} = Softmax<axis=3>({x})",
    "{y}m = GlobalAveragePool({x})  {y}g = Conv({y}m, pointwise)  {y} = Mul({x}, {y}g)",
    "{y}m = ReduceMax({x}, first)  {y} = Sub({x}, {y}m)",
    "{y} = Transpose<perm=[0,1,3,2]>({x})",
    "{y}s = Sin({x})  {y} = Mul({y}s, {x})",
]


def chain(layers):
    nodes = "  ".join(layer.format(x=f"t{n}", y=f"t{n + 1}") for n, layer in enumerate(layers))
    model = parse(
        f"(float[n,{CHANNELS},h,w] t0) => (float[?,?,?,?] t{len(layers)}) <int64[1] first = {{0}}> {{ {nodes} }}"
    )
    rng = np.random.default_rng(0)
    shapes = {"pointwise": (CHANNELS, CHANNELS, 1, 1), "window": (CHANNELS, CHANNELS, 3, 3), "gain": (CHANNELS,)}
    return with_weights(model, **{name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()})


def value(size, known):
    return int(substitute(index(size), known).value)


def count_stores(block, known):
    """Takes the middle step of each loop to stand for them all."""
    total = 0
    for statement in block:
        if isinstance(statement, Store):
            total += 1
        elif isinstance(statement, For):
            steps = max(value(statement.extent, known), 0)
            total += steps * count_stores(statement.body, {**known, statement.variable: max(steps - 1, 0) // 2})
        elif isinstance(statement, Allocate) or children(statement):
            total += count_stores(children(statement), known)
    return total


def kernels_of(build):
    """Yields each kernel with the formulas of its symbols in the model's sizes."""
    for entry in build.library.entries:
        if isinstance(entry.definition, Kernel):
            yield entry.definition, build.library.uses[entry.nodes[0].definition].arguments


def shares(schedule, known):
    """Returns the schedule's work and scratch memory, each over what its stages would take by themselves."""
    functions = lower_schedule(schedule, TARGET).functions
    stages = schedule.kernel.stages
    work = sum(math.prod(value(size, known) for size in c.shape + c.reduce_shape) for _, c in stages)
    memory = sum(value(buffer.size, known) * buffer.dtype.bytes for buffer, _ in stages)
    return (
        sum(count_stores(function.outline, known) for function in functions) / work,
        max(value(function.scratch.size, known) for function in functions) / memory,
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_work_and_scratch_memory_grow_no_faster_than_unfused(seed):
    rng = random.Random(seed)
    build = built(chain(rng.choices(LAYERS, k=3)), "haswell")
    sizes = symbols_in(build.graph.inputs[0].shape)
    for kernel, arguments in kernels_of(build):
        knobs = Knobs(otherwise=rng.choice) if seed % 2 else Knobs()
        schedule = default_schedule(kernel, TARGET, knobs)

        def shares_at(grown, schedule=schedule, arguments=arguments):
            setting = {size: LARGE if size in grown else SMALL for size in sizes}
            return shares(schedule, {symbol: value(formula, setting) for symbol, formula in arguments.items()})

        small_work, small_scratch = shares_at(())
        for grown in [*([size] for size in sizes), sizes]:
            work, scratch = shares_at(grown)
            assert work <= MAX_RISE * small_work
            assert scratch <= MAX_RISE * small_scratch


def centred_rows():
    model = parse("(float[n,t] x) => (float[n,t] y) <int64[1] t = {1}> { m = ReduceMax(x, t)  y = Sub(x, m) }")
    ((kernel, _),) = kernels_of(built(model, "haswell"))
    return kernel


def tiled(kernel, axis):
    schedule = Schedule(kernel)
    maximum, result = schedule.stages
    tiles, _ = result.split(result.axes[axis], 64)
    maximum.compute_at(result, tiles)
    return schedule


def test_a_statistic_may_be_computed_by_rows_but_not_by_parts_of_a_row():
    assert not repeats_work(tiled(centred_rows(), axis=0))
    assert repeats_work(tiled(centred_rows(), axis=1))


def test_a_record_that_repeats_work_is_skipped():
    kernel = centred_rows()
    recorded = Recorded({kernel_key(kernel): tiled(kernel, axis=1).steps})
    with pytest.warns(UserWarning, match="repeats more and more work"):
        assert recorded(kernel, TARGET) is None and recorded.matched == [False]


def test_convolutions_of_a_dynamic_image_fuse_with_scratch_memory_for_a_few_rows():
    build = built(chain([LAYERS[0], LAYERS[1], LAYERS[0]]), "haswell")
    ((_, arguments),) = kernels_of(build)
    ((function,),) = (lowered.functions for lowered in build.kernels.values())
    assert {arguments[symbol].name for symbol in symbols_in([function.scratch.size])} <= {"w"}


def test_typical_sizes_change_the_plan_and_not_the_values():
    model = chain([LAYERS[0], LAYERS[4]])
    x = np.random.default_rng(0).standard_normal((2, CHANNELS, 9, 70), np.float32)
    small, large = (tw.compile(model, typical={"h": side, "w": [side, 2 * side]}) for side in (4, 2000))
    assert small.source("schedule") != large.source("schedule")
    np.testing.assert_allclose(small(x), large(x), atol=1e-4)


def test_a_size_that_went_through_int32_keeps_its_fusion():
    model = parse("""(float[n,t,32] x) => (float[?,?,32] y) <int64[1] two = {2}>
        { s = Shape(x)  i = Cast<to=6>(s)  j = Cast<to=7>(i)  r = Reshape(x, j)  y = Softmax(r) }""")
    assert "compute_at(t" in built(model, "haswell").text("schedule")
