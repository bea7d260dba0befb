"""A user's schedule for one kernel of a model, and the ways in which steps may name stages and axes."""

import pickle

import numpy as np
import pytest
from reference import parse
from small_models import noise
from small_network import convolution_and_attention

import tilewright as tw
from tilewright import te
from tilewright.driver.records import Records
from tilewright.runtime.targets import parse_target

TWO_PRODUCTS = """(float[n,96] a, float[96] b, float[96] c) => (float[n] p, float[n] q, float[n,96] e)
    { p = MatMul(a, b)  q = MatMul(a, c)  e = Exp(a) }"""
FEEDS = {"a": noise(30, 96), "b": noise(96), "c": noise(96) + 1}


def product_task():
    return next(task for task in tw.tasks(parse(TWO_PRODUCTS), threads=1) if task.operators == ("MatMul",))


def in_lanes(task, lanes):
    s = task.schedule()
    (stage,) = s.stages
    stage.vectorize(stage.split(stage.reduce_axes[0], lanes)[1])
    return s


def assert_right(model):
    a, b, c = FEEDS.values()
    for got, want in zip(model.run(FEEDS), (a @ b, a @ c, np.exp(a)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


def test_every_kernel_like_the_task_takes_its_schedule_and_the_rest_keep_theirs(tmp_path):
    usual = tw.compile(parse(TWO_PRODUCTS), threads=1)
    for lanes in (3, 32):  # the cache must tell them apart
        model = tw.compile(parse(TWO_PRODUCTS), threads=1, schedule=[s := in_lanes(product_task(), lanes)])
        product, exponential = model.source("schedule").split("\n\n")
        assert product.endswith(str(s))
        assert usual.source("schedule").endswith(exponential)
        assert_right(pickle.loads(pickle.dumps(model)))
    model.save(tmp_path / "m.twm", targets=["cpu", "x86-64"])
    assert_right(tw.load(tmp_path / "m.twm"))


def test_the_printed_defaults_replay():
    model = convolution_and_attention()
    usual = tw.compile(model, threads=2)
    printed = {text.split()[1].rstrip(":"): text for text in usual.source("schedule").split("\n\n")}
    schedules = []
    for task in tw.tasks(model, threads=2):
        exec(printed[task.name], {"s": (s := task.schedule())})
        assert s.steps == task.schedule(default=True).steps
        schedules.append(s)
    assert tw.compile(model, threads=2, schedule=schedules).source("loops") == usual.source("loops")


def test_a_schedule_that_cannot_be_used_is_refused():
    s = in_lanes(product_task(), 8)
    with pytest.raises(tw.ScheduleError, match="no kernel of this model"):
        tw.compile(parse(TWO_PRODUCTS), {"a": (30, 96)}, threads=1, schedule=[s])
    with pytest.raises(tw.ScheduleError, match="same kernel"):
        tw.compile(parse(TWO_PRODUCTS), threads=1, schedule=[s, s])
    with pytest.raises(tw.InputError, match="not Task"):
        tw.compile(parse(TWO_PRODUCTS), threads=1, schedule=[product_task()])
    s["t0"].vectorize(s["t0"].axes[0])
    with pytest.raises(tw.ScheduleError, match="only the innermost"):
        tw.compile(parse(TWO_PRODUCTS), threads=1, schedule=[s])


def test_a_template_of_a_task_is_timed_against_the_default_and_recorded_for_the_model(tmp_path):
    task, path, seen = product_task(), tmp_path / "records.jsonl", []
    template = te.template(lambda knobs: in_lanes(task, knobs.choice("lanes", [4, 8, 0])))
    result = tw.tune(template, records=path, trials=9, strategy="grid", min_repeat_ms=0.1, callbacks=[seen.append])
    assert {trial.schedule for trial in seen} == {str(in_lanes(task, lanes)) for lanes in (4, 8)}
    assert result.invalid == 0
    assert_right(result.compile())
    assert tw.compile(parse(TWO_PRODUCTS), threads=1, records=path).tuned == (1, 2)

    records = Records(path, parse_target("cpu", 1))
    records.add("choice", records.all[0].kernel, records.all[0].steps)  # as if the first had won
    assert seen[0].schedule in tw.compile(parse(TWO_PRODUCTS), threads=1, records=path).source("schedule")


def window_sums():
    x = te.placeholder((20, 24), name="x")
    r, s = te.reduce_axis(3), te.reduce_axis((-1, 2))
    sums = te.compute((18, 22), lambda i, j: te.sum(x[i + r, j + 1 + s], axis=[s, r]), name="sums")
    y = te.compute((18, 22), lambda i, j: sums[i, j] + te.max(x[i + r, j], axis=r), name="y")
    return te.graph([x], [y]), sums, y, r, s


def test_steps_take_tensors_and_the_axes_of_the_formula():
    graph, sums, y, r, s = window_sums()
    schedule = te.Schedule(graph)
    row_tiles, *_ = schedule[y].tile(*schedule[y].axes, 4, 8)
    schedule[sums].compute_at(y, row_tiles)
    schedule[sums].reorder(r, s)
    schedule[sums].split(r, nparts=2)
    schedule[sums].unroll(s)
    (peak,) = (stage for stage in schedule.stages if stage.name not in ("sums", "y"))
    peak.cache_write().unroll(r)
    assert schedule.steps[3:7] == [
        ("sums", "compute_at", "y", "y_i0o"),
        ("sums", "reorder", "sums_r1", "sums_r0"),
        ("sums", "split", "sums_r1", 2),
        ("sums", "unroll", "sums_r0"),
    ]
    x = noise(20, 24)
    np.testing.assert_allclose(tw.compile(graph, schedule=schedule)(x), tw.compile(graph)(x), atol=1e-5)
    with pytest.raises(tw.ScheduleError, match="does not reduce over that axis"):
        schedule[y].split(r, 2)
    with pytest.raises(tw.ScheduleError, match=r"task\.schedule\(\)"):
        schedule["t0"]
