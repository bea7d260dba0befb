"""Tasks, the spaces that the rules and templates span, and the search through them."""

import math
import random

import numpy as np
import onnx
import pytest
from onnx_cases import assert_same
from reference import Interpreted, parse
from small_models import noise
from small_network import convolution_and_attention

import tilewright as tw
from tilewright import te
from tilewright.api.model import prepare
from tilewright.driver.build import Build
from tilewright.driver.records import Record, Records, algorithm_steps
from tilewright.runtime.runner import Runner
from tilewright.runtime.targets import parse_target
from tilewright.schedule.default import default_schedule
from tilewright.schedule.knobs import Knobs
from tilewright.tuning.confirm import WholeModel
from tilewright.tuning.cost_model import CostModel
from tilewright.tuning.local import LocalDevice
from tilewright.tuning.search import Search
from tilewright.tuning.targets import TuningTarget

pytestmark = pytest.mark.long

PRODUCT = "(float[50,64] a, float[64,80] b) => (float[50,80] y) { y = MatMul(a, b) }"


def test_tasks_are_the_distinct_kernels_under_their_names_in_the_profile():
    model = parse("""(float[64,64] x, bool c) => (float[64,64] y, float[64,64] a, float[64,64] b)
        { a = MatMul(x, x) b = MatMul(a, x) d = MatMul(b, a)
          y = If(c) <then_branch = t () => (float[64,64] p) { p = Exp(d) },
                     else_branch = e () => (float[64,64] q) { q = Exp(b) }> }""")
    tasks = tw.tasks(model)
    products = [task for task in tasks if task.operators == ("MatMul",)]
    assert sum(task.count for task in products) == 3
    assert {task.flops for task in products} == {2 * 64**3}
    assert [task.count for task in tasks if task.operators == ("Exp",)] == [2]
    assert sum(task.weight for task in tasks) == pytest.approx(1)
    profile = tw.compile(model).profile({"x": np.zeros((64, 64), np.float32), "c": np.array(True)})
    assert {(kernel.name, kernel.operators) for kernel in profile} <= {(task.name, task.operators) for task in tasks}


@pytest.mark.parametrize("seed", range(6))
def test_any_setting_of_the_knobs_gives_the_same_values(seed):
    model, feeds = convolution_and_attention(), {"x": noise(1, 5, 13, 11)}
    compiler, request = prepare(model, None, "cpu", 2, None, False)
    rng = random.Random(seed)
    build = Build(
        compiler.program(request),
        compiler.target,
        debug=seed == 0,
        scheduler=lambda kernel, target: default_schedule(kernel, target, Knobs(otherwise=rng.choice)),
    )
    assert_same(Runner(build.executable()).run(feeds), Interpreted(model).run(feeds), 1e-3, 1e-4)


def matmul_rule(task):
    """The part of a product's space that the matmul rule spans."""

    def space(knobs):
        knobs.choice("t0.rule", ["matmul"])
        return task._space(knobs)

    return space


def searched(strategy, count, seed):
    """Searches a product's space, whose time is made up from each tile's shape. Returns each trial's."""
    (task,) = tw.tasks(parse(PRODUCT), target="skylake-avx512", threads=2)
    search, model, trials = Search(matmul_rule(task), task._target, strategy, random.Random(seed)), CostModel(0), []
    while len(trials) < count and (batch := search.propose(8, trials, model)):
        for candidate in batch:
            rows, columns = candidate.values["t0.tile"]
            seconds = 1 + abs(rows - 7) + abs(columns - 32) / 16 + candidate.values["t0.steps"] % 2
            trials.append(
                Record("trial", "", "", 2, candidate.steps, seconds, 10.0, None, candidate.values, candidate.features)
            )
        model.learn(trials)
    assert len({trial.steps for trial in trials}) == len(trials) == count
    return [trial.seconds for trial in trials]


def test_evolution_dwells_on_better_schedules_than_chance_does():
    pytest.importorskip("xgboost")
    evolved = [searched("evolution", 64, seed)[32:] for seed in range(6)]
    assert np.mean(evolved) < 0.6 * np.mean([searched("random", 64, seed) for seed in range(6)])


def doubling():
    x = te.placeholder((8, 96), name="x")
    y = te.compute((8, 96), lambda i, j: x[i, j] * 2, name="y")
    graph = te.graph([x], [y])

    @te.template
    def tiled(knobs):
        s = te.Schedule(graph)
        _, inner = s[y].split(s[y].axes[1], knobs.choice("width", [1, 16, 32, 0]))
        if knobs.choice("vectorize", [False, True]):
            s[y].vectorize(inner)
        return s

    return tiled


def test_a_grid_tries_each_legal_setting_of_a_template_and_stops(tmp_path):
    seen = []
    result = tw.tune(
        doubling(),
        records=tmp_path / "r.jsonl",
        trials=100,
        strategy="grid",
        threads=1,
        min_repeat_ms=0.1,
        callbacks=[seen.append],
    )
    assert len({trial.schedule for trial in seen}) == 5  # all but the default, and those with a width of 0
    assert (result.trials, result.invalid, result.threads) == (len(seen), 0, 1)
    assert {trial.task.name for trial in seen} == {"tiled"}
    x = np.arange(8 * 96, dtype=np.float32).reshape(8, 96)
    assert (result.compile()(x) == 2 * x).all()


def test_an_interrupted_run_keeps_its_trials_and_the_next_goes_on_from_them(tmp_path):
    def interrupt(trial):
        if len(Records(path, parse_target("cpu", 1)).all) == 3:
            raise KeyboardInterrupt

    path = tmp_path / "r.jsonl"
    model = parse(PRODUCT.replace("50", "rows"))
    options = {"records": path, "threads": 1, "min_repeat_ms": 0.1, "typical": {"rows": [1, 30]}}
    with pytest.raises(KeyboardInterrupt):
        tw.tune(model, trials=50, callbacks=[interrupt], **options)
    kept = path.read_text()
    result = tw.tune(tw.tasks(model, threads=1), trials=5, **options)
    assert path.read_text().startswith(kept)
    assert [r.kind for r in Records(path, parse_target("cpu", 1)).all] == ["trial"] * 8 + ["choice"]
    assert result.invalid == 0
    assert 0 < result.after <= result.before < math.inf
    tuned = result.compile()
    assert tuned.tuned == (1, 2)  # the version for a few rows got no trial
    assert (tuned(np.ones((7, 64), np.float32), np.ones((64, 80), np.float32)) == 64).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 0}, "trials"),
        ({"seconds": "1"}, "seconds"),
        ({"strategy": "best"}, "evolution"),
        ({"typical": {"n": 1}}, "'n'"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.tune(parse(PRODUCT), **options)


LONG_PRODUCT = "(float[40,512] a, float[512,40] b) => (float[40,40] y) { y = MatMul(a, b) }"
LONG_LAYER = "(float[40,512] a, float[512,40] b) => (float[40,40] y) { p = MatMul(a, b) y = Relu(p) }"


@pytest.mark.parametrize(
    ("text", "rule", "knob"),
    [
        (LONG_PRODUCT, "matmul", "depth"),
        (LONG_LAYER, "matmul", "depth"),
        (LONG_PRODUCT, "tiling", "k block"),
        (LONG_LAYER, "tiling", "k block"),
        ("(float[600,1000] a) => (float[1,1] y) { y = ReduceMean(a) }", None, "parts"),
        ("(float[1,40000] a, float[40000,16] b) => (float[1,16] y) { y = MatMul(a, b) }", None, "parts"),
        ("(float[1,400000] a) => (float[1,400000] y) { y = Softmax(a) }", None, "parts"),
    ],
)
def test_each_way_to_split_a_reduction_gives_the_same_values(text, rule, knob):
    model = parse(text)
    feeds = {value.name: noise(*value.shape) for value in tw.from_onnx(model).inputs}
    compiler, request = prepare(model, None, "cpu", 2, None, False)
    fixed = {"t0.rule": rule, "t1.rule": rule} if rule else {}  # the default rule depends on the processor
    offered = {}
    for task in tw.tasks(model, threads=2):
        task._space(knobs := Knobs(fixed))
        offered |= {name: asked.options for name, asked in knobs.asked.items() if name.endswith(knob)}
    assert any(len(options) > 1 for options in offered.values())
    for at in (0, 1, -1):
        chosen = fixed | {name: options[at % len(options)] for name, options in offered.items()}
        build = Build(
            compiler.program(request),
            compiler.target,
            debug=at == 1,
            scheduler=lambda kernel, target, chosen=chosen: default_schedule(kernel, target, Knobs(chosen)),
        )
        assert_same(Runner(build.executable()).run(feeds), Interpreted(model).run(feeds), 1e-3, 2e-3)


def test_a_recorded_algorithm_is_applied_and_not_tried_again(tmp_path):
    model = parse("(float[1,32,8,8] x) => (float[1,32,6,6] y) { y = Conv(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(noise(32, 32, 3, 3), "w"))
    tuning_target = TuningTarget(*prepare(model, None, "cpu", 1, None, False))
    name, knob = next(iter(tuning_target.algorithms.items()))
    others = dict.fromkeys(list(tuning_target.algorithms)[1:])
    whole = WholeModel(tuning_target, LocalDevice("cpu", tuning_target.compiler.threads), {}, 0)
    assert list(whole.choose_algorithms(others, math.inf)) == [name]
    assert whole.choose_algorithms({name: None, **others}, math.inf) == {}
    Records(path := tmp_path / "r.jsonl", tuning_target.compiler.target).add(
        "choice", name, algorithm_steps(knob.options[1])
    )
    usual, recorded = tw.compile(model, threads=1), tw.tune(model, threads=1, records=path, trials=1).compile()
    assert usual.source("graph") != recorded.source("graph")
    assert_same([recorded(x := noise(1, 32, 8, 8))], [usual(x)], 1e-3, 1e-3)


@pytest.mark.parametrize("kind", ["layout", "grouping"])
def test_each_option_of_a_graph_pass_changes_the_kernels_and_keeps_the_values(kind):
    model = parse("""(float[1,8,40,48] x) => (float[1,24,40,48] y)
        { p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)  c = Conv<pads=[1,1,1,1]>(p, w)  y = Relu(c) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(noise(24, 8, 3, 3), "w"))
    compiler, request = prepare(model, None, "haswell", 2, None, False)
    usual = Build(compiler.program(request), compiler.target)
    graphs = {usual.text("graph")}
    name, knob = next((n, k) for n, k in usual.algorithms.asked.items() if n.startswith(kind) and len(k.options) > 1)
    feeds = {"x": noise(1, 8, 40, 48)}
    for option in knob.options[1:]:
        graphs.add(Build(compiler.program(request), compiler.target, algorithms=Knobs({name: option})).text("graph"))
        here = Build(compiler.program(request), parse_target("cpu", 2), algorithms=Knobs({name: option}))
        assert_same(Runner(here.executable()).run(feeds), Interpreted(model).run(feeds), 1e-3, 1e-3)
    assert len(graphs) == len(knob.options)
