"""Random operators draw anew on each run, trip and call, and a seed makes that sequence repeat."""

import multiprocessing
import os
import pickle
import platform
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from paths import TESTS
from reference import Interpreted, parse
from small_network import with_weights

import tilewright as tw
from tilewright import te

ONES = np.ones(64, np.float32)
NOISE = "(float[n] x) => (float[n] y) { r = RandomUniformLike(x)  y = Mul(x, r) }"
OWN_SEED = NOISE.replace("Like(", "Like<seed=3.0>(")
DROPOUT = "(float[64] x) => (float[64] y) <float ratio = {0.5}, bool on = {1}> { y = Dropout(x, ratio, on) }"


def runs(model, count=3):
    return np.array([model(ONES) for _ in range(count)])


def assert_all_differ(rows):
    rows = np.reshape(rows, (-1, np.shape(rows)[-1]))
    assert len(rows) > 1 and len(np.unique(rows, axis=0)) == len(rows)


def loop_of(nodes, result="float[?]"):
    """A loop of `trips` trips that stacks the `r` of its nodes."""
    return f'Loop(trips, "") <body = b (int64 i, bool c) => (bool d, {result} r) {{ d = Identity(c)  {nodes} }}>'


def test_every_operator_draws_anew_on_each_run():
    model = tw.compile(
        parse("""(float[64] x) => (float[64] a, float[64] b, float[64] c, float[64] d, float[64] e, int32[1,64] f)
        <float half = {0.5}, bool on = {1}, float[1,3] logits = {0, 0, 0}> {
            a = RandomUniform<shape=[64]>()  b = RandomNormal<shape=[64], seed=1.0>()  c = RandomNormalLike(x)
            p = Mul(x, half)  d = Bernoulli(p)  e = Dropout<seed=5>(x, half, on)
            f = Multinomial<sample_size=64>(logits) }""")
    )
    for draws in zip(*(model(ONES) for _ in range(3)), strict=True):
        assert_all_differ(draws)
    assert [value.name for value in model.inputs] == ["x"]


def test_a_seed_repeats_the_sequence_and_the_cache_does_not():
    seven = runs(tw.compile(parse(NOISE), seed=7))
    assert (runs(tw.compile(parse(NOISE), seed=7, threads=1)) == seven).all()
    assert (runs(tw.compile(tw.from_onnx(parse(NOISE)), {"x": (64,)}, seed=7)) == seven).all()
    others = [runs(tw.compile(parse(NOISE), seed=seed)) for seed in (0, 8, 2**64 - 1, None, None)]
    assert_all_differ([seven, *others])


def test_a_nodes_own_seed_takes_the_place_of_the_models():
    first, second = (runs(tw.compile(parse(OWN_SEED), seed=seed)) for seed in (None, 7))
    assert (first == second).all()
    assert_all_differ(first)


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, "7", True])
def test_a_wrong_seed_is_refused(seed):
    with pytest.raises(tw.InputError, match="seed must be a whole number"):
        tw.compile(parse(NOISE), seed=seed)


def test_runs_and_neighbours_are_uncorrelated():
    draws = runs(tw.compile(parse(NOISE), seed=0), 2000)
    assert abs(np.corrcoef(draws.T) - np.eye(64)).max() < 0.11
    assert abs(np.corrcoef(draws[1:].ravel(), draws[:-1].ravel())[0, 1]) < 0.01


def test_concurrent_calls_share_out_the_sequence():
    model = tw.compile(parse(NOISE), seed=7)
    with ThreadPoolExecutor(4) as pool:
        draws = np.array(list(pool.map(model, [ONES] * 200)))
    assert_all_differ(draws)
    assert (np.unique(draws, axis=0) == np.unique(runs(tw.compile(parse(NOISE), seed=7), 200), axis=0)).all()


def test_variants_share_the_sequence():
    source = parse("(float[64] x, float gain) => (float[64] y) { r = RandomUniformLike(x)  y = Mul(r, gain) }")
    with_weights(source, gain=np.array(1, np.float32))
    model = tw.compile(source, seed=7)
    assert_all_differ([model(ONES), model(ONES, gain=np.float32(1))])


@pytest.mark.parametrize("attributes", ["", ", seed=2.0"])
def test_each_trip_of_nested_loops_and_branches_draws_anew(attributes):
    arm = f"a () => (float[8] v) {{ v = RandomUniform<shape=[8]{attributes}>() }}"
    inner = loop_of(f"r = If(flag) <then_branch = {arm}, else_branch = {arm}>")
    outer = loop_of("r = " + inner.replace("i, bool c) => (bool d", "j, bool e) => (bool f"), "float[?,?]")
    outer = outer.replace("d = Identity(c)  r = If", "f = Identity(e)  s = If").replace("float[?] r", "float[?] s")
    source = parse(f"(int64 trips, bool flag) => (float[?,?,8] y) {{ y = {outer} }}")
    model, feeds = tw.compile(source, seed=0), {"trips": np.int64(3), "flag": np.True_}
    draws = [model.run(feeds)[0] for _ in range(2)]
    assert np.shape(draws) == (2, 3, 3, 8)
    assert_all_differ(draws)
    assert (Interpreted(source).run(feeds)[0] == draws[0]).all()


def test_a_draw_outside_a_loop_is_the_same_in_each_trip():
    text = (
        f"(int64 trips) => (float[8] z, float[?,8] y) {{ z = RandomNormal<shape=[8]>()  y = {loop_of('r = Neg(z)')} }}"
    )
    z, y = tw.compile(parse(text))(3)
    assert (y == -z).all()


def test_each_step_of_scan_and_sequence_map_draws_anew():
    body = "b (float[8] v) => (float[8] r) { r = RandomUniformLike(v) }"
    source = parse(f"""(float[n,8] x, seq(float[8]) s) => (float[n,8] y, seq(float[8]) t) {{
        y = Scan<num_scan_inputs=1, body = {body}>(x)  t = SequenceMap<body = {body}>(s) }}""")
    y, t = tw.compile(source)(x := np.ones((3, 8), np.float32), list(x))
    assert_all_differ([y, t])


@pytest.mark.parametrize("attributes", ["", "<seed=2.0>"])
def test_each_call_of_a_function_draws_anew(attributes):
    source = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 18, "my" : 1]>
        main (float[64] x) => (float[64] a, float[64] b) {{ a = my.Noise(x)  b = my.Noise(x) }}
        <domain: "my", opset_import: ["" : 18]> Noise (v) => (r) {{ r = RandomUniformLike{attributes}(v) }}""")
    assert_all_differ(runs(tw.compile(source)))


@pytest.mark.parametrize("text", [NOISE, OWN_SEED])
def test_each_call_of_a_graph_draws_anew(text):
    graph = tw.from_onnx(parse(text))

    def called_twice():
        x = te.placeholder((64,), name="x")
        return te.graph([x], [graph(x), te.compute((64,), lambda i: graph(x)[i], name="again")])

    draws = runs(tw.compile(called_twice(), seed=7))
    assert_all_differ(draws)
    assert (runs(tw.compile(pickle.loads(pickle.dumps(called_twice())).simplify(), seed=7)) == draws).all()
    assert [value.name for value in called_twice().inputs] == ["x"]


def test_a_graph_that_defines_an_operator_draws_anew_in_each_trip():
    source = parse(f"(int64 trips, float[64] x) => (float[?,64] y) {{ y = {loop_of('r = Noise(x)')} }}")
    assert_all_differ(tw.compile(source, ops={"Noise": tw.from_onnx(parse(NOISE))})(3, ONES))


def test_a_graph_that_draws_can_be_scheduled_by_hand():
    graph = tw.from_onnx(parse(DROPOUT))
    assert (runs(tw.compile(graph, schedule=te.Schedule(graph), seed=7)) == runs(tw.compile(graph, seed=7))).all()


def test_a_gradient_sees_the_mask_of_its_own_run():
    graph = tw.from_onnx(parse(DROPOUT))
    y, slope = runs(tw.compile(tw.grad(graph, wrt="x", value=True), seed=7)).swapaxes(0, 1)
    assert (slope == y).all() and (y == runs(tw.compile(graph, seed=7))).all()
    assert_all_differ(y)


def test_the_gradient_of_a_loop_sees_the_mask_of_each_trip():
    body = "b (int64 i, bool c, float[64] a) => (bool d, float[64] r) { d = Identity(c)  r = Dropout(a, ratio, on) }"
    source = parse(f"""(float[64] x) => (float[64] y) <float ratio = {{0.25}}, bool on = {{1}}, int64 trips = {{4}}> {{
        y = Loop(trips, "", x) <body = {body}> }}""")
    y, slope = runs(tw.compile(tw.grad(tw.from_onnx(source), wrt="x", value=True), seed=7)).swapaxes(0, 1)
    np.testing.assert_allclose(slope, y, 1e-6)
    assert 0.2 < (y > 0).mean() < 0.45  # four masks keep 32%, where one would keep 75%


def test_accuracy_compares_runs_that_draw_alike():
    source = parse("(float[4,64] x) => (float[4,64] y) { r = RandomNormalLike(x)  s = Add(x, r)  y = MatMul(s, w) }")
    with_weights(source, w=np.random.default_rng(0).standard_normal((64, 64), np.float32))
    accuracy = tw.compile(source, precision="bf16").accuracy({"x": np.ones((4, 64), np.float32)})
    assert 0 < accuracy.outputs["y"] < 0.01


def test_a_saved_model_keeps_its_seed_unless_given_another(tmp_path):
    model = tw.compile(parse(NOISE), seed=7)
    model.save(tmp_path / "seeded.twm")
    tw.compile(parse(NOISE)).save(tmp_path / "unseeded.twm")
    seven = runs(model)
    assert (runs(tw.load(tmp_path / "seeded.twm")) == seven).all()
    assert (runs(tw.load(tmp_path / "unseeded.twm", seed=7)) == seven).all()
    others = [tw.load(tmp_path / "seeded.twm", seed=8), *(tw.load(tmp_path / "unseeded.twm") for _ in range(2))]
    assert_all_differ([seven, *map(runs, others)])


# samples/model-v2.twm is NOISE as a release saved it, with seed=7, for x86-64 and AArch64 Linux.
# Never write it again.
@pytest.mark.skipif(sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"), reason="no code for it")
def test_a_file_of_version_2_still_draws():
    path = TESTS / "samples" / "model-v2.twm"
    seven = runs(tw.load(path))
    assert (runs(tw.load(path, seed=7)) == seven).all() and 0.4 < seven.mean() < 0.6
    assert_all_differ([seven, runs(tw.load(path, seed=8))])


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_pickled_copy_goes_its_own_way_unless_it_is_seeded(is_loaded, tmp_path):
    for seed in (None, 7):
        model = tw.compile(parse(NOISE), seed=seed)
        if is_loaded:
            model.save(tmp_path / "model.twm")
            model = tw.load(tmp_path / "model.twm")
        model(ONES)
        copy = pickle.loads(pickle.dumps(model))
        assert (runs(copy) == runs(model)).all() == (seed is not None)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")
def test_a_forked_child_goes_its_own_way_unless_it_is_seeded():
    unseeded, seeded = tw.compile(parse(NOISE)), tw.compile(parse(NOISE), seed=7)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    for _ in range(2):
        context.Process(target=lambda: results.put((unseeded(ONES), seeded(ONES)))).start()
    own, shared = zip(results.get(timeout=60), results.get(timeout=60), (unseeded(ONES), seeded(ONES)), strict=True)
    assert_all_differ(own)
    assert (np.array(shared) == shared[0]).all()
