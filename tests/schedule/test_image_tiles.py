"""Fusion tiles of images: they stay in cache however large the image is, and fill registers however narrow."""

import numpy as np
import pytest
from reference import parse
from small_network import built, with_weights

import tilewright as tw
from tilewright.codegen.kernels import lower_schedule
from tilewright.ir import loops
from tilewright.ir.expr import index, loads, walk
from tilewright.ir.indexing import typical
from tilewright.runtime.targets import parse_target

MAX_SCRATCH_BYTES = 6 << 20  # for each thread, with the results of the direct method, which are seldom touched


def filters(inputs, outputs, side=3):
    return np.random.default_rng(inputs).standard_normal((outputs, inputs, side, side), np.float32) / inputs


def convolutions(channels, sizes):
    model = parse(f"""(float[{sizes}] x) => (float[] y) {{
        a = Conv<pads=[1,1,1,1]>(x, first)  b = Relu(a)  c = Conv<pads=[1,1,1,1]>(b, second)  y = Conv(c, last) }}""")
    weights = {"first": filters(3, channels), "second": filters(channels, channels), "last": filters(channels, 24, 1)}
    return with_weights(model, **weights)


def convolve(x, weights):
    side = weights.shape[-1]
    padded = np.pad(x, [(0, 0), (0, 0), *[(side // 2, side // 2)] * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (side, side), (2, 3))
    return np.einsum("nchwij,fcij->nfhw", windows, weights.astype(np.float64), optimize=True)


def expected(x, channels):
    hidden = np.maximum(convolve(x, filters(3, channels)), 0)
    return convolve(convolve(hidden, filters(channels, channels)), filters(channels, 24, 1))


def statements_of(schedule, target):
    lowered = lower_schedule(schedule, parse_target(target, 2))
    return [statement for function in lowered.functions for statement in loops.statements(function.outline)]


@pytest.mark.parametrize("target", ["haswell", "skylake-avx512"])
@pytest.mark.parametrize(("channels", "sizes"), [(128, "n,3,h,w"), (64, "1,3,512,512"), (32, "1,3,1080,1920")])
def test_a_large_image_is_cut_into_tiles_that_stay_in_cache(channels, sizes, target):
    for schedule in built(convolutions(channels, sizes), target).schedules.values():
        buffers = [s.buffer for s in statements_of(schedule, target) if isinstance(s, loops.Allocate)]
        assert sum(typical(buffer.size) * buffer.dtype.bytes for buffer in buffers) <= MAX_SCRATCH_BYTES


@pytest.mark.parametrize("target", ["haswell", "skylake-avx512"])
def test_joined_rows_need_no_division(target):
    schedules = built(convolutions(96, "n,3,h,w"), target).schedules.values()
    joined = [schedule for schedule in schedules if any(stage.dense_axis for stage in schedule.stages)]
    assert joined
    for schedule in joined:
        accesses = loads(*map(index, loops.expressions(tuple(statements_of(schedule, target)))))
        indices = walk(*(i for access in accesses for i in access.args))
        assert all(e.args[1].is_const for e in indices if e.op in ("floordiv", "mod"))


@pytest.mark.parametrize("debug", [False, True])
def test_joined_rows_are_right_at_any_size(debug):
    model = tw.compile(convolutions(48, "n,3,h,w"), threads=2, debug=debug)
    assert "store_densely" in model.source("schedule")
    for shape in [(1, 3, 1, 1), (2, 3, 12, 12), (1, 3, 37, 3), (1, 3, 2, 131), (1, 3, 70, 53), (0, 3, 5, 5)]:
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        np.testing.assert_allclose(model(x), expected(x, 48), atol=1e-4)


def test_long_fixed_rows_are_right():
    x = np.random.default_rng(0).standard_normal((2, 3, 9, 701), np.float32)
    np.testing.assert_allclose(tw.compile(convolutions(48, "2,3,9,701"))(x), expected(x, 48), atol=1e-4)
