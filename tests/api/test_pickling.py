"""Models and graphs survive pickling and copying, as workers receive them that way."""

import copy
import os
import pickle
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from reference import parse
from small_network import PIXELS, WEIGHTS, assert_dense, dense, saved_with_external_data, with_weights

import tilewright as tw
from tilewright import te
from tilewright.driver.build import Build
from tilewright.runtime.memory import ALIGNMENT

WITH_DEFAULT = "(float[rows,256] x, float gain) => (float[rows,256] y) { t = MatMul(x, w)  y = Mul(t, gain) }"
LOOP = """(float[n] x, int64 times) => (float[k] y) <bool yes = {1}, float[1] two = {2}> {
    z = Loop(times, yes, x) <body = step (int64 i, bool go, float[m] a) => (bool on, float[p] b)
        { on = Identity(go)  c = Mul(a, two)  b = Concat<axis=0>(a, c) }>
    y = Neg(z) }"""


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


def with_default(folder):
    source = with_weights(parse(WITH_DEFAULT), w=WEIGHTS, gain=np.float32(1))
    return tw.compile(saved_with_external_data(source, folder / "model.onnx"))


def custom(function):
    source = parse("(float[3] x) => (float[3] y) { y = my.Op(x) }")
    source.opset_import.add(domain="my", version=1)
    return tw.compile(source, ops={"my::Op": function})


@pytest.mark.parametrize("duplicate", [round_trip, copy.deepcopy, copy.copy])
@pytest.mark.parametrize("kind", ["compiled", "loaded", "mapped"])
def test_a_copy_outlives_the_model_and_its_files(tmp_path, monkeypatch, kind, duplicate):
    model = tw.compile(saved_with_external_data(dense(), tmp_path / "gone" / "model.onnx"))
    if kind != "compiled":
        model.save(tmp_path / "gone" / "m.twm")
        model = tw.load(tmp_path / "gone" / "m.twm", mmap=kind == "mapped")
    model(PIXELS)
    shutil.rmtree(tmp_path / "gone", ignore_errors=True)  # Windows keeps a mapped file
    monkeypatch.delattr(Build, "__init__")
    model = duplicate(duplicate(model))
    assert model._variants.usual.executable.weights.ctypes.data % ALIGNMENT == 0
    assert_dense(model(PIXELS))
    model.save(tmp_path / "again.twm")
    assert_dense(tw.load(tmp_path / "again.twm")(PIXELS))


def test_a_pickle_brings_the_source_that_variants_need(tmp_path):
    data = pickle.dumps(with_default(tmp_path / "gone"))
    shutil.rmtree(tmp_path / "gone")
    assert_dense(pickle.loads(data)(PIXELS, gain=np.float32(-1)), weights=-WEIGHTS)


def test_variants_come_along_when_the_source_has_changed(tmp_path):
    model = with_default(tmp_path)
    model(PIXELS, gain=np.float32(1))
    (tmp_path / "weights.bin").write_bytes(bytes(WEIGHTS.nbytes))
    twin = round_trip(model)
    assert_dense(twin(PIXELS, gain=np.float32(-1)), weights=-WEIGHTS)
    with pytest.raises(tw.ModelError, match="has changed"):
        twin.source()


def test_another_process_runs_and_compiles_from_pickles(tmp_path):
    tw.compile(dense()).save(tmp_path / "m.twm")
    by_axes = parse("(float[2,3] x, int64[n] axes) => (float[] y) { y = ReduceSum<keepdims=0>(x, axes) }")
    graph = tw.from_onnx(parse(LOOP))
    things = tw.load(tmp_path / "m.twm"), tw.compile(by_axes), tw.compile(graph), graph, custom(lambda x: x)
    script = """if True:
        import pickle, sys, numpy as np, tilewright as tw
        (loaded, by_axes, looping, graph, same), pixels = pickle.load(sys.stdin.buffer)
        x = np.ones(3, np.float32)
        looping.source("graph"), same.source("graph")
        results = loaded(pixels), by_axes([x, x], [0]), looping(x[:1], 2), tw.compile(graph)(x[:1], 2), same(x)
        pickle.dump(results, sys.stdout.buffer)
    """
    data = pickle.dumps((things, PIXELS))
    done = subprocess.run([sys.executable, "-c", script], input=data, stdout=subprocess.PIPE, check=True)
    product, *others = pickle.loads(done.stdout)
    assert_dense(product)
    assert [y.tolist() for y in others] == [[2, 2, 2], [-1, -2, -2, -4], [-1, -2, -2, -4], [1, 1, 1]]


def test_a_deep_graph_keeps_its_order_and_names():
    nodes = " ".join(f"x{n + 1} = Add(x{n}, w)" for n in range(1500))
    graph = tw.from_onnx(with_weights(parse(f"(float[n,256] x0) => (float[n,256] x1500) {{ {nodes} }}"), w=WEIGHTS[0]))
    for twin in (round_trip(graph), copy.deepcopy(graph)):
        assert str(twin) == str(graph)
        np.testing.assert_array_equal(twin.weights["w"], WEIGHTS[0])


def test_a_schedule_by_hand_comes_along():
    x = te.placeholder(("n", 8), name="x")
    y = te.compute(x.shape, lambda i, j: x[i, j] * 2)
    s = te.Schedule(graph := te.graph([x], [y]))
    s[y].vectorize(s[y].axes[1])
    twin = round_trip(model := tw.compile(graph, schedule=s))
    assert twin.source("loops") == model.source("loops")
    assert (twin(PIXELS[:, :8]) == 2 * PIXELS[:, :8]).all()


def test_a_source_that_cannot_be_pickled_leaves_the_code():
    lock = threading.Lock()
    twin = round_trip(custom(lambda x: lock and te.compute(x.shape, lambda i: x[i] + 1)))
    assert twin([1, 2, 3]).tolist() == [2, 3, 4]
    with pytest.raises(tw.UnsupportedError, match="cannot be pickled"):
        twin.source()


@pytest.mark.parametrize("target", ["cuda:sm_90", "neoverse-n1"])
def test_code_for_another_device_comes_along(tmp_path, target):
    model = tw.compile(parse("(float[4] x) => (float[4] y) { y = Relu(x) }"), target=target)
    model.save(tmp_path / "a.twm")
    round_trip(model).save(tmp_path / "b.twm")
    assert (tmp_path / "a.twm").read_bytes() == (tmp_path / "b.twm").read_bytes()


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
def test_a_worker_is_not_pinned_to_cores_that_it_lacks():
    first, *others = allowed = sorted(os.sched_getaffinity(0))
    data = pickle.dumps(tw.compile(dense(), cores=[first]))
    assert pickle.loads(data)._variants.threads.cores == (first,)
    os.sched_setaffinity(0, others)
    try:
        twin = pickle.loads(data)
        assert twin._variants.threads.cores == ()
        assert_dense(twin(PIXELS))
    finally:
        os.sched_setaffinity(0, allowed)
