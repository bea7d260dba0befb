"""The steps `bind`, `pad` and `pipeline`: what they make and refuse, and their use by the rules and the tuner."""

import re

import numpy as np
import pytest
from gpu.samples import SAMPLES
from paths import ROOT
from replays import assert_replays
from small_models import noise

import tilewright as tw
from tilewright import te
from tilewright.runtime.targets import parse_target

X, W = noise(24, 40), noise(40, 36)
# In each block, 4 x 4 threads take a tile of 8 x 8 through steps of 16.
TILED = """
sums = c.cache_write(); sums.pad(8, 8, 16); tiles = [sums.cache_read(0), sums.cache_read(1)]
(down, i), (across, j) = c.split(c.axes[0], 8), c.split(c.axes[1], 8)
c.reorder(down, across, i, j); c.bind(down, "blockIdx.y"); c.bind(across, "blockIdx.x"); c.bind(j, "threadIdx.x")
sums.compute_at(c, across)
steps, step = sums.split(sums.reduce_axes[0], 16)
(i, ii), (j, jj) = sums.split(sums.axes[0], 2), sums.split(sums.axes[1], 2)
sums.reorder(steps, i, j, step, ii, jj); sums.bind(i, "thread"); sums.bind(j, "thread")
for tile in tiles:
    tile.compute_at(sums, steps); tile.bind(tile.axes[0], "thread"); tile.vectorize(tile.axes[1]); tile.pipeline(3)
"""


def scheduled(steps, rows=24, names="bc"):
    """`b` is x + 1, and `c` its product with w."""
    x, w = te.placeholder((rows, 40), name="x"), te.placeholder((40, 36), name="w")
    b, k = te.compute(x.shape, lambda i, j: x[i, j] + 1, name=names[0]), te.reduce_axis(40, name="k")
    c = te.compute((rows, 36), lambda i, j: te.sum(b[i, k] * w[k, j], axis=k), name=names[1])
    s = te.Schedule(te.graph([x, w], [c]))
    exec(steps, {"s": s, "b": s[b], "c": s[c]})
    return s


def check(s, target):
    model = tw.compile(s.graph, schedule=s, target=target)
    np.testing.assert_allclose(model(X, W), (X + 1) @ W, atol=1e-4)
    return model


@pytest.mark.parametrize("rows", [24, "n"])
def test_tiles_by_hand(card, rows):
    check(scheduled(TILED, rows), card)


def test_tiles_by_hand_on_each_api(target):
    check(scheduled(TILED + "b.compute_inline()"), target)


def test_on_a_cpu_a_thread_loop_is_a_plain_one():
    check(scheduled(TILED), "cpu")


def test_threads_share_a_sum(card):
    check(scheduled("c.bind(c.axes[0], 'block'); c.bind(c.split(c.reduce_axes[0], 32)[1], 'thread')"), card)


def test_an_unrolled_loop_with_barriers_ends_with_its_short_tile(target):
    steps = """
_, rows = c.split(c.axes[0], 5); c.unroll(rows); c.bind(c.axes[1], "thread")
b.compute_at(c, rows); b.bind(b.axes[1], "thread")"""
    assert "break;" in check(scheduled(steps), target).source(target)


def test_threads_share_a_sum_that_has_no_results(card):
    s = scheduled("c.reorder(*c.reduce_axes, *c.axes); c.bind(c.reduce_axes[0], 'thread')", 0)
    assert tw.compile(s.graph, schedule=s, target=card)(X[:0], W).shape == (0, 36)


def test_a_stage_in_a_thread_loop_of_one_step_reaches_the_threads_inside(card):
    steps = "_, one = c.split(c.axes[0], 1); c.bind(one, 'thread'); c.bind(c.axes[1], 'thread'); b.compute_at(c, one)"
    check(scheduled(steps), card)


def test_a_pipeline_at_a_loop_of_one_step_does_not_run_ahead_of_the_loop_around(card):
    steps = """
copy = c.cache_read(b); rows, one = c.split(c.axes[0], 1); c.bind(c.axes[1], "thread")
b.compute_at(c, rows); copy.compute_at(c, one); copy.bind(copy.axes[1], "thread"); copy.pipeline(2)"""
    check(scheduled(steps), card)


@pytest.mark.parametrize("names", [("this_thread", "turn"), ("c_parts", "c"), ("s0", "thread"), ("read_0", "int")])
def test_a_tensor_may_have_a_name_that_the_kernel_also_uses(card, names):
    steps = "c.bind(c.split(c.reduce_axes[0], 5)[1], 'thread'); b.vectorize(b.split(b.axes[1], 4)[1])"
    check(scheduled(steps, "n", names), card)


@pytest.mark.parametrize("level", ["rows", "across"])
def test_tensor_cores_are_not_given_what_a_thread_holds_alone(card, level):
    a, b = (te.placeholder(shape, "float16", name=name) for name, shape in (("a", (16, 16)), ("b", (16, 8))))
    k = te.reduce_axis(16, name="k")
    c = te.compute((16, 8), lambda i, j: te.sum(te.cast(a[i, k], "float32") * te.cast(b[k, j], "float32"), axis=k))
    s = te.Schedule(te.graph([a, b], [c]))
    copy, (rows, step) = s[c].cache_read(b), s[c].split(s[c].reduce_axes[0], 16)
    (row, down), (across, column) = s[c].split(s[c].axes[0], 8), s[c].split(s[c].axes[1], 2)
    s[c].reorder(rows, down, across, step, row, column)
    s[c].bind(down, "thread")
    s[c].bind(across, "thread")
    s[c].dot(step)
    copy.compute_at(s[c], {"rows": rows, "across": across}[level])
    left, right = noise(16, 16).astype(np.float16), noise(16, 8).astype(np.float16)
    got = tw.compile(s.graph, schedule=s, target=card)(left, right)
    np.testing.assert_allclose(got, np.float32(left) @ np.float32(right), atol=1e-4)
    source = tw.compile(s.graph, schedule=s, target="cuda:sm_80").source("cuda").partition("__launch_bounds__")[2]
    assert ("multiply_float16(" in source) == (level == "rows")


@pytest.mark.parametrize(
    ("steps", "rows", "message"),
    [
        ("c.bind(c.axes[0], 'vthread')", 24, r"one of \['block', 'blockIdx.x'.*not 'vthread'"),
        ("c.bind(c.reduce_axes[0], 'block')", 24, r"is a reduction, and only \[c_i0, c_i1\]"),
        ("c.bind(c.axes[1], 'block')", 24, r"cannot be parallel inside \[c_i0\]"),
        ("c.bind(c.axes[0], 'thread'); c.split(c.axes[0], 2)", 24, "split it first"),
        ("c.bind(c.axes[0], 'thread'); c.bind(c.axes[1], 'thread')", 100, r"\[100, 36\] steps.*at most 1024 threads"),
        ("c.bind(c.axes[0], 'thread')", "n", "split them, and bind the inner parts"),
        ("c.bind(c.axes[0], 'thread'); b.compute_at(c, c.axes[0]); b.bind(b.axes[1], 'thread')", 24, "each thread of"),
        ("b.compute_at(c, c.split(c.axes[0], 400)[0])", 800, "70,400 bytes of shared memory.* has 49,152"),
        ("c.reorder(*c.axes[::-1]); b.compute_at(c, c.axes[1])", "n", "must be of fixed size"),
        ("c.reorder(*c.axes[::-1]); c.bind(c.axes[1], 'thread'); b.compute_at(c, c.axes[1])", 200, "in each thread"),
        ("c.bind(c.axes[1], 'thread'); b.compute_at(c, c.axes[1]); b.store_at(c, c.axes[0])", 24, "cannot be stored"),
        ("c.pad(2, 2, 2)", 24, "is an output, so it cannot be padded"),
        ("b.pad(2, 2)", 24, "only a sum of products"),
        ("c.cache_write().pad(2, 2)", 24, "a number from 1 to 1024 for each"),
        ("d = c.cache_write(); d.pad(2, 2, 2); d.pad(3, 3, 3)", 24, "only once"),
        ("d = c.cache_write(); d.split(d.axes[0], 2); d.pad(2, 2, 2)", 24, "pad it first"),
        ("c.pipeline()", 24, "is an output"),
        ("b.pipeline(9)", 24, "from 1 to 8, but is 9"),
        ("b.pipeline()", 24, "at a serial loop"),
        ("d = c.cache_write(); d.compute_at(c, c.axes[0]); d.pipeline()", 24, "is a reduction"),
        (
            "d = c.cache_read(b); d.compute_at(c, c.axes[0]); b.compute_at(c, c.axes[0]); d.pipeline()",
            24,
            r"cannot run ahead of \[b\]",
        ),
        (
            "b.compute_at(c, c.split(c.axes[0], 110)[0]); b.pipeline(); c.bind(c.axes[1], 'thread')",
            800,
            "17,600 bytes in each thread",
        ),
    ],
)
def test_what_a_gpu_cannot_do_is_refused(steps, rows, message):
    with pytest.raises(tw.ScheduleError, match=message):
        tw.compile((s := scheduled(steps, rows)).graph, schedule=s, target="cuda:sm_61")


@pytest.mark.parametrize("name", ["a split sum", "a convolution in groups", "attention", "a long sum"])
def test_a_schedule_replays_from_its_printed_form(name):
    build = SAMPLES[name].build("cuda:sm_90")
    assert "'thread')" in build.text("schedule")
    for schedule in build.schedules.values():
        assert_replays(schedule, parse_target("cuda:sm_90"))


def test_opencl_runs_the_gpu_rules(opencl):
    model = tw.compile(scheduled("").graph, target=opencl)
    np.testing.assert_allclose(model(X, W), (X + 1) @ W, atol=1e-4)
    assert all(step in model.source("schedule") for step in ("'block')", "'thread')", ".pad(", ".cache_read("))
    kernels = model.source("opencl").partition("__kernel")[2]
    assert all(word in kernels for word in ("BLOCK", "THREAD", "STATIC_SHARED", "barrier(CLK_LOCAL_MEM_FENCE)"))
    assert "reqd_work_group_size(1," not in kernels
    assert "fma" not in model.source("llvm")  # none of the arithmetic is left to the host


def test_the_tuner_searches_among_bindings(target):
    trials, quick = [], {"min_repeat_ms": 0.1, "repeat": 1, "builders": 1, "timeout": 60}
    result = tw.tune(scheduled("").graph, target=target, trials=3, seed=0, callbacks=[trials.append], **quick)
    assert (result.trials, result.invalid) == (3, 0)
    assert len({trial.schedule for trial in trials}) == 3
    assert all("'block')" in trial.schedule and "'thread')" in trial.schedule for trial in trials)
    np.testing.assert_allclose(result.compile()(X, W), (X + 1) @ W, atol=1e-4)


def test_the_manual(opencl):
    page = (ROOT / "docs/gpu.md").read_text()
    (example,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "te.Schedule" in code)
    exec(example, names := {"tw": tw})
    x, y = (np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32) for shape in ((100, 200), (200, 300)))
    np.testing.assert_array_equal(names["model"](x, y), x @ y)
