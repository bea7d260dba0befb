"""What each step of a schedule makes, what it refuses, and steps as data."""

import numpy as np
import pytest
from compiled_graphs import compiled

import tilewright as tw
from tilewright.codegen.kernels import lower_schedule
from tilewright.codegen.loops.code_size import is_affordable
from tilewright.codegen.loops.nests import Nests
from tilewright.ir import builder, loops
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.graph import Graph
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.ir.reducer import SUM
from tilewright.runtime.targets import parse_target
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.trace import replay

TARGET = parse_target("haswell", 2)


def diamond():
    """`a` feeds `b` and the reduction `c`, which both feed the output `d`."""
    x, a, b, c, d = (Buffer(name, (8, 9000), FLOAT32) for name in "xabcd")
    (i, j), (k,) = axes_of(x.shape), axes_of((8,), "r")
    stages = (
        (a, Compute((x,), x.shape, x.at(i, j) + 1)),
        (b, Compute((a,), x.shape, a.at(i, j) * 2)),
        (c, Compute((a,), x.shape, a.at(k, j), (8,), SUM)),
        (d, Compute((b, c), x.shape, b.at(i, j) + c.at(i, j))),
    )
    return Schedule(Kernel((x,), stages, (d,)))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("s['e']", r"only \[a, b, c, d\]"),
        ("d.split(a_i0, 2)", r"loops are \[d_i0, d_i1\]"),
        ("d.split(0, 2)", r"0 is not a loop of d"),
        ("d.split(d_i0, 2, nparts=2)", "either a factor or a positive nparts"),
        ("d.split(d_i0)", "positive whole number"),
        ("d.split(d_i0, 0)", "positive whole number"),
        ("d.split(d_i0, 2); d.unroll(d_i0)", r"loops are \[d_i0o, d_i0i, d_i1\]"),
        ("d.parallel(d_i0); d.split(d_i0, 2)", "split it first"),
        ("d.reorder(d_i0, d_i0)", "repeated"),
        ("c.parallel(c_r0)", r"only \[c_i0, c_i1\]"),
        ("d.vectorize(d_i0)", "which is d_i1"),
        ("d.unroll(d_i1)", "too many to unroll"),
        ("c.compute_inline()", "cannot be inlined"),
        ("d.compute_inline()", "is an output"),
        ("d.compute_at(c, c_i0)", "is an output"),
        ("a.compute_at(b, b_i0)", "as c reads it too, .* at the root: leave a at the root"),
        (
            "b.compute_at(d, d_i1); c.compute_at(d, d_i0); a.compute_at(d, d_i1)",
            r"as c reads it too, .* at d_i0: call c.compute_at\(d, d_i1\) as well, or .* \[d_i0\]",
        ),
        ("b.compute_at(b, b_i0)", r"legal levels are \[d_i0, d_i1\]"),
        ("b.compute_at(d, d_i0); b.store_at(d, d_i1)", r"legal levels are \[d_i0\]"),
        ("d.parallel(d_i1); b.compute_at(d, d_i1); b.store_at(d, d_i0)", r"legal levels are \[d_i1\]"),
        ("b.store_at(d, d_i0)", r"legal levels are \[\]"),
        ("b.store_as(b_i0)", r"each of \[b_i0, b_i1\]"),
        ("b.store_densely(b_i1)", r"only one of \[\] can be stored densely"),
        ("d.split(d_i0, 2**40)", "positive whole number"),
        ("for _ in range(49): d.split(d.loops[0], 1)", "split 48 times"),
        ("d.fuse(d_i1, d_i0)", r"neighbours in \[d_i0, d_i1\]"),
        ("d.fuse(d_i0)", "two or more"),
        ("c.fuse(c_i1, c_r0)", r"among \[c_r0\], or none"),
        ("d.parallel(d_i0); d.fuse(d_i0, d_i1)", "fuse it first"),
        ("d.vectorize(d.fuse(*d.split(d_i0, 3))); d.reorder(d_i1, d.loops[0])", "tiles that may be cut short"),
        ("c.rfactor(c_i0)", r"only \[c_r0\] can be factored"),
        ("o, i = c.split(c_r0, 2); c.unroll(i); c.rfactor(o)", "call rfactor first"),
        ("c.unroll(c_r0); c.cache_write()", "call cache_write first"),
        ("d.cache_read(a)", r"only \[b, c\]"),
        ("d.parallel(d_i1)", r"inside \[d_i0\]: reorder"),
        ("b.compute_at(d, d_i0); b.parallel(b_i1)", "b is computed inside d"),
        ("d.parallel(d_i0); d.parallel(d_i1); b.compute_at(d, d_i0)", r"root or to one of \[d_i1\]"),
        ("d.unroll(d_i0); b.compute_at(d, d_i0); b.unroll(b.split(b_i1, 200)[1])", "too many to unroll"),
        ("b.compute_at(d, d_i1); d.vectorize(d_i1)", "used as a level"),
        ("d.cache_read(2)", "no unconditional load number 2"),
        ("c.prefetch(b, c, c_i0)", "only what it reads"),
        ("c.prefetch_rows(a, 4)", "the rows of an input"),
        ("c.prefetch(a, c, c_i0); a.compute_inline()", "cannot be inlined"),
        ("b.compute_inline(); b.compute_inline()", r"only \[a, c, d\]"),
        ("b.compute_inline(); b.cache_read(0)", r"only \[a, c, d\]"),
    ],
)
def test_illegal_steps_name_the_choices(steps, message):
    schedule = diamond()
    with pytest.raises(tw.ScheduleError, match=message):
        exec(f"{schedule}\n{steps}", {"s": schedule})
        lower_schedule(schedule, TARGET)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (None, "must be a list"),
        ("d.split", "must be a list"),
        ([None], "step 0, None: a step must list"),
        ([["d"]], "a step must list"),
        ([["d", "split", "d_i0", 2.0]], "a step must list"),
        ([["d", "split", "d_i0", True]], "a step must list"),
        ([["d", "reorder", ["d_i0"]]], "a step must list"),
        ([["d", "__init__"]], "the methods are"),
        ([["d", "naming"]], "the methods are"),
        ([["e", "cache_write"]], "no stage 'e'"),
        ([["d", "split", "d_i0"]], "the arguments of split"),
        ([["d", "cache_write", 1]], "the arguments of cache_write"),
        ([["d", "split", "d_i0", "2"]], "positive whole number"),
        ([["d", "split", 0, 2]], "0 is not a loop of d"),
        ([["b", "compute_at", "d", "b_i0"]], "'b_i0' is not a loop of d"),
        ([["d", "split", "d_i0", 2], ["d", "unroll", "d_i0"]], r"step 1, .* loops are \[d_i0o, d_i0i, d_i1\]"),
    ],
)
def test_malformed_steps_are_refused(steps, message):
    with pytest.raises(tw.ScheduleError, match=message):
        replay(diamond().kernel, steps)


def row_sums(name="y"):
    """Of twice a 6 by 37 matrix."""
    x, twice, y = Buffer("x", (6, 37), FLOAT32), Buffer("twice", (6, 37), FLOAT32), Buffer(name, (6,), FLOAT32)
    term = twice.at(*axes_of((6,)), *axes_of((37,), "r"))
    stages = (
        (twice, Compute((x,), x.shape, x.at(*axes_of(x.shape)) * 2)),
        (y, Compute((twice,), y.shape, term, (37,), SUM)),
    )
    return Schedule(Kernel((x,), stages, (y,)))


@pytest.mark.parametrize(
    ("steps", "tasks"),
    [
        ("p = y.rfactor(y.split(y_r0, 8)[0]); p.parallel(p.axes[0])", [1, 5, 1]),
        ("p = y.rfactor(y.split(y_r0, 8)[1]); p.parallel(p.fuse(*p.axes))", [1, 48, 1]),
        ("w = y.cache_write(); y.parallel(y_i0); w.compute_at(y, y_i0); twice.compute_at(w, w.reduce_axes[0])", [6]),
        ("o, i = twice.split(twice.fuse(twice_i0, twice_i1), 16); twice.parallel(o); twice.vectorize(i)", [14, 1]),
        ("twice.cache_read('x').compute_at(twice, twice_i0); y.cache_read(twice).compute_at(y, y_i0)", [1, 1]),
    ],
)
def test_steps_that_make_stages_and_loops(steps, tasks):
    schedule = row_sums()
    exec(f"{schedule}\n{steps}", {"s": schedule})
    assert [function.tasks for function in lower_schedule(schedule, TARGET).functions] == tasks
    with builder.scope():
        fed = builder.placeholder("x", (6, 37), FLOAT32)
        run = compiled(Graph((fed,), builder.emit(schedule.kernel, [fed]).outputs), scheduler=lambda *_: schedule)
    x = np.arange(6 * 37, dtype=np.float32).reshape(6, 37)
    np.testing.assert_array_equal(run(x)[0], 2 * x.sum(1))


def test_a_level_that_cuts_a_fused_loop_keeps_only_the_rows_that_it_touches():
    schedule = diamond()
    b, d = schedule["b"], schedule["d"]
    b.compute_at(d, d.split(d.fuse(*d.axes), 64)[0])
    assert Nests(schedule, TARGET).storage[b.buffer].buffer.shape == (2, 9000)


@pytest.mark.parametrize("name", ["s", "class", "9 lives", "twice_i0", "y')\nraise SystemExit('"])
def test_any_name_prints_as_python(name):
    schedule, fresh = row_sums(name), row_sums(name)
    stage = schedule[name]
    schedule["twice"].compute_at(stage, stage.split(stage.axes[0], 2)[0])
    stage.cache_read("twice")
    exec(str(schedule), {"s": fresh})
    assert fresh.steps == schedule.steps


def test_unrolled_loops_stay_loops_where_their_code_would_be_too_long():
    x, y = Buffer("x", (1000, 1000), FLOAT32), Buffer("y", (1000, 1000), FLOAT32)
    i, j = axes_of(y.shape)
    schedule = Schedule(Kernel((x,), ((y, Compute((x,), y.shape, x.at(j, i) + x.at(999 - j, i))),), (y,)))
    stage = schedule["y"]
    (rows, row), (columns, column) = stage.split(stage.axes[0], 300), stage.split(stage.axes[1], 16)
    stage.reorder(rows, columns, row, column)
    stage.unroll(row)
    stage.vectorize(column)
    (function,) = lower_schedule(schedule, TARGET).functions
    assert {s.kind for s in loops.statements(function.outline) if isinstance(s, loops.For)} == {"serial", "vector"}
    assert is_affordable(function.body)
